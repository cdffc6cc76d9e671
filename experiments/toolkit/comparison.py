"""Is a variant better than the baseline? On each environment, and over all of them."""

import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd

from toolkit import markdown
from toolkit.intervals import Estimate, probability_of_improvement, stratified_bootstrap, sum_of_means, terms

NOTES = """
The score is a run's mean over the steps given. Its difference from the baseline is paired by seed where both
have the same seeds (Student's t), and else unpaired (Welch's). P(higher) is the chance that one of the
variant's runs beats one of the baseline's. Where nothing differs, one row in twenty is settled all the same.
"""
AGGREGATE_NOTES = """
On each environment, 0 is the lowest evaluation of any run here and 1 the highest. The difference is the mean
over the environments, and its interval a stratified bootstrap of the seeds, widened for their small number.
"""


@dataclass
class Contest:
    """The scores on one environment."""

    env_id: str
    window: tuple[int, int]  # after the first step, up to and with the second
    scores: dict[str, pd.Series]  # by label, and then by seed
    baseline: str
    span: float  # from the lowest evaluation to the highest
    left_out: list[str]

    def terms(self, label: str) -> list[np.ndarray]:
        return terms(self.scores[label], self.scores[self.baseline])

    @property
    def rivals(self) -> list[str]:
        return [label for label in self.scores if label != self.baseline]


def contest(runs: pd.DataFrame, baseline: str, metric: str, window: tuple[int, int] | None) -> Contest | None:
    env_id = runs["env_id"].iloc[0]
    named = runs["label"] == baseline
    candidates = runs.loc[named if named.any() else runs["variant"] == baseline, "label"].unique()
    if len(candidates) > 1:
        sys.exit(f"error: on {env_id}, --baseline {baseline} could be: {'; '.join(candidates)}")
    each = runs.groupby(["label", "seed"])
    reached, finished = each["global_step"].max(), each["finished"].all()
    if not window:
        end = int(reached[finished].min() if finished.any() else reached.min())
        window = end * 4 // 5, end
    inside = runs[(runs["global_step"] > window[0]) & (runs["global_step"] <= window[1])]
    # A run counts if no evaluation of the window is still to come.
    planned = each["total_timesteps"].max()
    whole = (reached >= window[1]) | (finished & (planned >= window[1]))
    means = inside.groupby(["label", "seed"])[metric].mean().reindex(whole.index).where(whole)
    scores = {str(label): seeds.droplevel("label") for label, seeds in means.dropna().groupby("label")}
    if not len(candidates) or candidates[0] not in scores:
        return None
    left_out = [f"{label} on {env_id}, seed {seed}" for label, seed in means.index[means.isna()]]
    return Contest(env_id, window, scores, candidates[0], float(np.ptp(runs[metric])) or 1.0, left_out)


def contests(
    table: pd.DataFrame, baseline: str, metric: str = "episodic_return", window: tuple[int, int] | None = None
) -> list[Contest]:
    if baseline not in {*table["variant"], *table["label"]}:
        sys.exit(f"error: no runs of --baseline {baseline}; there are {', '.join(table['label'].unique())}")
    found = []
    for env_id, runs in table.dropna(subset=metric).groupby("env_id"):
        if result := contest(runs, baseline, metric, window):
            found.append(result)
        else:
            print(f"note: {env_id} is not compared, since no run of {baseline} there covers the window")
    if not any(result.rivals for result in found):
        sys.exit(f"error: no run of another variant covers the same steps as {baseline}; see --window")
    return found


def verdict(difference: Estimate) -> dict[str, str]:
    settled = "**higher**" if difference.value > 0 else "**lower**"
    return {"Verdict": settled if difference.is_settled else "not settled"}


def rows_of(result: Contest) -> list[dict[str, str]]:
    baseline = result.scores[result.baseline]
    differences = {label: sum_of_means(result.terms(label)) for label in result.rivals}
    sizes = [np.fmax(difference.margin, abs(difference.value)) for difference in differences.values()]
    largest = max(abs(scores.mean()) for scores in result.scores.values())
    digits = markdown.decimals([*sizes, largest / 10])
    rows = []
    for label in [result.baseline, *result.rivals]:
        scores = result.scores[label]
        spread = f" ± {scores.std():.{digits}f}" if len(scores) > 1 else ""
        row = {"Environment": markdown.literal(result.env_id), "Variant": markdown.literal(label)}
        row |= {"Seeds": str(len(scores)), "Score ± sd": f"{scores.mean():.{digits}f}{spread}"}
        if label in differences:
            first, *unpaired = result.terms(label)
            row["Difference"] = f"{differences[label].value:+.{digits}f}"
            row["95% interval"] = markdown.interval(differences[label], digits, "+")
            row["Seeds ahead"] = "unpaired" if unpaired else f"{(first > 0).sum()} of {len(first)}"
            row["P(higher)"] = f"{probability_of_improvement(scores, baseline):.2f}"
            row |= verdict(differences[label])
        rows.append(row)
    return rows


def comparison_table(results: list[Contest], metric: str = "episodic_return") -> str:
    windows: dict[tuple[int, int], list[str]] = {}
    for result in results:
        windows.setdefault(result.window, []).append(result.env_id)
    steps = [
        f"steps {start + 1:,} to {end:,}" + (f" on {', '.join(env_ids)}" if len(windows) > 1 else "")
        for (start, end), env_ids in windows.items()
    ]
    text = markdown.literal(f"Mean {metric} over {'; '.join(steps)}, against {results[0].baseline}:") + "\n\n"
    text += markdown.table([row for result in results for row in rows_of(result)])
    if left_out := [markdown.literal(run) for result in results for run in result.left_out]:
        text += f"\nLeft out, for ending too soon: {'; '.join(left_out)}.\n"
    return text


def aggregates(results: list[Contest]) -> dict[str, tuple[Estimate, list[str]]]:
    """The normalised difference, and the environments behind it, for each variant that has two or more."""
    found = {}
    for label in sorted({label for result in results for label in result.rivals}):
        if len(shared := [result for result in results if label in result.rivals]) > 1:
            samples = [term / result.span / len(shared) for result in shared for term in result.terms(label)]
            found[label] = stratified_bootstrap(samples), [result.env_id for result in shared]
    return found


def aggregate_table(results: list[Contest]) -> str:
    found = aggregates(results)
    digits = markdown.decimals(np.fmax(total.margin, abs(total.value)) for total, _ in found.values())
    rows = [
        {"Variant": markdown.literal(label), "Environments": markdown.literal(", ".join(env_ids))}
        | {"Normalised difference": f"{total.value:+.{digits}f}"}
        | {"95% interval": markdown.interval(total, digits, "+"), **verdict(total)}
        for label, (total, env_ids) in found.items()
    ]
    return markdown.table(rows) if rows else ""
