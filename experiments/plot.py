"""Draw learning curves, the critic's bias and the bandit's choices, and tabulate final returns.

python experiments/plot.py grid --out figures
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import tyro
from colours import variant_colours
from curves import read_curves, with_labels, write_csv
from final_returns import returns_table
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter


def by_seed(runs: pd.DataFrame, metric: str, smoothing: int) -> pd.DataFrame:
    """[step, seed]. Each seed is smoothed on its own, and ends where its run does."""
    seeds = runs.pivot(index="global_step", columns="seed", values=metric)
    seeds = seeds.dropna(how="all").dropna(how="all", axis="columns")
    return seeds.rolling(smoothing, center=True, min_periods=1).mean().where(seeds.notna())


def draw_curve(axes: Axes, runs: pd.DataFrame, metric: str, smoothing: int, colour: str, label: str) -> None:
    seeds = by_seed(runs, metric, smoothing)
    mean, half_sd = seeds.mean(axis="columns"), seeds.std(axis="columns") / 2
    complete = seeds.notna().all(axis="columns")
    unfinished = runs.loc[~runs["finished"], "seed"].nunique()
    count = f"{seeds.shape[1]} seed{'s' * (seeds.shape[1] != 1)}"
    count += f", {unfinished} unfinished" if unfinished else ""
    marker = "o" if len(mean) < 3 else None
    axes.plot(mean.where(complete), color=colour, marker=marker, label=f"{label} ({count})")
    if not complete.all():
        axes.plot(mean, color=colour, linestyle=":")
    axes.fill_between(mean.index, mean - half_sd, mean + half_sd, color=colour, alpha=0.2, linewidth=0)


def draw_figure(
    table: pd.DataFrame,
    metric: str,
    y_label: str,
    smoothing: int,
    colours: dict[str, str],
    decorate: Callable[[Axes, pd.DataFrame], Any] = lambda axes, runs: None,
) -> Figure | None:
    """One panel for each environment, and one curve for each label."""
    panels = table.dropna(subset=metric).groupby("env_id")
    if not len(panels):
        return None
    columns = 2 if len(panels) == 4 else min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(
        figsize=(max(6.4, 4.6 * columns), (3.6 + 0.1 * table["label"].nunique()) * rows + 0.5),
        layout="constrained",
    )
    for index, (env_id, env_runs) in enumerate(panels, start=1):
        axes = figure.add_subplot(
            rows, columns, index, title=env_id, xlabel="Environment steps", ylabel=y_label
        )
        for label, runs in env_runs.groupby("label"):
            draw_curve(axes, runs, metric, smoothing, colours[str(label)], str(label))
        decorate(axes, env_runs)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        axes.legend(fontsize="x-small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2))
    smoothed = f"moving average over {smoothing} evaluations" if smoothing > 1 else "no smoothing"
    caption = (
        f"Mean over seeds ± half a standard deviation; {smoothed}.\nDotted where some seeds have no value."
    )
    figure.supxlabel(caption, fontsize="small", color="dimgray")
    return figure


def plot(
    sources: tuple[Path, ...],
    /,
    out: Path = Path("figures"),
    smoothing: int = 5,
    variants: tuple[str, ...] = (),
    from_step: int = 0,
) -> None:
    """Draw the figures of a set of runs, and write their table and their CSV.

    Args:
        sources: Folders that hold run directories, or CSV files that this tool wrote.
        out: The folder to write to.
        smoothing: Evaluations in the centred moving average; 1 for none.
        variants: Draw only these; the table and the CSV still hold every run.
        from_step: Draw only from this step on, so that the untrained policy does not set the scale.
    """
    if smoothing < 1:
        sys.exit("error: --smoothing must be at least 1")
    table = with_labels(read_curves(sources))
    if missing := set(variants) - set(table["variant"]):
        sys.exit(f"error: no runs of {', '.join(missing)}; there are {', '.join(table['variant'].unique())}")
    drawn = table[table["variant"].isin(variants)] if variants else table
    if from_step > (last_step := drawn["global_step"].max()):
        sys.exit(f"error: --from-step {from_step} is after the last evaluation, at step {last_step}")
    drawn = drawn[drawn["global_step"] >= from_step]
    colours = variant_colours(table["label"])

    def add_zero(axes: Axes, _runs: pd.DataFrame) -> None:
        axes.axhline(0, color="black", linewidth=0.8)

    def add_epsilon(axes: Axes, env_runs: pd.DataFrame) -> None:
        for label, runs in env_runs.groupby("label"):
            epsilon = by_seed(runs, "epsilon", 1).mean(axis="columns")
            axes.plot(
                epsilon, "--", color=colours[str(label)], linewidth=1, label=f"ε of {label}, unsmoothed"
            )
        axes.set_ylim(-0.03, 1.03)

    out.mkdir(parents=True, exist_ok=True)
    write_csv(table, out / "curves.csv")
    (out / "returns.md").write_text(returns_table(table), encoding="utf-8")
    figures = {
        "returns": draw_figure(drawn, "episodic_return", "Noise-free return", smoothing, colours),
        "bias": draw_figure(drawn, "q_bias", "Critic − Monte Carlo return", smoothing, colours, add_zero),
        "bandit": draw_figure(
            drawn, "max_share", "Share of episodes on max", smoothing, colours, add_epsilon
        ),
    }
    for name, figure in figures.items():
        if figure:
            figure.savefig(out / f"{name}.png", dpi=120)
        else:
            (out / f"{name}.png").unlink(missing_ok=True)  # it would show other runs
    pictures = [f"{name}.png" for name, figure in figures.items() if figure]
    print(f"Wrote {', '.join(pictures)}, returns.md and curves.csv in {out}")


if __name__ == "__main__":
    tyro.cli(plot)
