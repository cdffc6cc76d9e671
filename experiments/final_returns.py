"""The Markdown table of final returns."""

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

NOTES = """
The interval is a percentile bootstrap of the mean over seeds. With few seeds it is too narrow: with three, it
is only their range. The share on max is the part of a bandit's training that it spent on that arm."""


def interval(returns: np.ndarray) -> str:
    if len(returns) < 3:
        return "too few seeds"
    low, high = bootstrap((returns,), np.mean, method="percentile", rng=0).confidence_interval
    return f"{low:.1f} to {high:.1f}"


def summarise(runs: pd.DataFrame) -> dict[str, str]:
    """The cells for the finished seeds of one variant on one environment."""
    step = runs["global_step"].max()
    final = runs[runs["global_step"] == step]
    returns, bias = final["episodic_return"].to_numpy(), final["q_bias"].mean()
    spread = f" ± {returns.std(ddof=1):.1f}" if len(returns) > 1 else ""
    max_share = runs["max_share"].mean()
    return {
        "Step": f"{step:,}",
        "Seeds": str(len(returns)),
        "Final return ± sd": f"{returns.mean():.1f}{spread}",
        "95% interval": interval(returns),
        "Mean over training": f"{runs['episodic_return'].mean():.1f}",
        "Final bias": "not measured" if np.isnan(bias) else f"{bias:+.1f}",
        "Share on max": "" if np.isnan(max_share) else f"{max_share:.0%}",
        "Final return by seed": ", ".join(f"{value:.1f}" for value in returns),
    }


def returns_table(table: pd.DataFrame) -> str:
    evaluations = table.dropna(subset="episodic_return")
    finished = evaluations[evaluations["finished"]].groupby(["env_id", "label", "total_timesteps"])
    rows = [{"Environment": key[0], "Variant": key[1]} | summarise(runs) for key, runs in finished]
    lines = ["No run has finished."]
    if rows:
        alignment = ["---", "---", *["--:"] * (len(rows[0]) - 2)]
        lines = [f"| {' | '.join(cells)} |" for cells in [rows[0], alignment, *map(dict.values, rows)]]
        lines.append(NOTES)
    unfinished = evaluations[~evaluations["finished"]].groupby(["env_id", "label", "seed"]).last()
    if not unfinished.empty:
        lines += ["", "Unfinished, and not in the table:", ""]
        for run in unfinished.reset_index().itertuples():
            steps = f"step {run.global_step:,} of {run.total_timesteps:,}"
            lines.append(f"- {run.label} on {run.env_id}, seed {run.seed}: {steps}")
    return "\n".join(lines) + "\n"
