"""Our returns beside published ones."""

from collections.abc import Iterator

import pandas as pd

from toolkit import markdown
from toolkit.curves import RESULTS

RANDOM_STEPS = 25_000  # ours count them, and Tianshou's do not
NAMES = {"td3": "TD3", "be_td3": "BE-TD3", "expd3": "ExpD3"}


def matches(runs: pd.DataFrame) -> Iterator[tuple[dict, pd.DataFrame]]:
    """Each published point, with our evaluations after as many updates, if there are any."""
    for point in pd.read_csv(RESULTS / "published.csv").to_dict("records"):
        same_step = runs["global_step"] == point["updates"] + RANDOM_STEPS
        if not (ours := runs[same_step & (runs["env_id"] == point["env_id"])]).empty:
            yield point, ours


def cell(point: dict, returns: pd.Series | None = None) -> str:
    """Mean ± sd of `returns`, or else of the point, to the point's digits."""
    mean, sd = (point["mean"], point["sd"]) if returns is None else (returns.mean(), returns.std())
    digits = markdown.decimals([point["sd"]])
    return f"{mean:.{digits}f}" + ("" if pd.isna(sd) else f" ± {sd:.{digits}f}")


def published_table(studies: dict[str, pd.DataFrame]) -> str:
    """TD3, with a row for each study and point: the same seed in two studies is not two seeds."""
    rows = [
        {
            "Environment": point["env_id"],
            "Study": study,
            "Updates": f"{point['updates']:,}",
            "Our seeds": str(len(ours)),
            "Ours ± sd": cell(point, ours["episodic_return"]),
            "Tianshou ± sd": cell(point),
            "Gap, in its sd": f"{(ours['episodic_return'].mean() - point['mean']) / point['sd']:+.1f}",
        }
        for study, runs in studies.items()
        for point, ours in matches(runs.query("variant == 'td3'"))
    ]
    return markdown.table(sorted(rows, key=lambda row: row["Environment"]), text_columns=2)


def headline_table(runs: pd.DataFrame) -> str:
    """Each algorithm's last evaluation, with its seeds counted in brackets."""
    rows = []
    for point, ours in matches(runs.query("global_step == total_timesteps")):
        row = {"Environment": point["env_id"]}
        for variant, name in NAMES.items():
            returns = ours.loc[ours["variant"] == variant, "episodic_return"]
            row[name] = "" if returns.empty else f"{cell(point, returns)} ({len(returns)})"
        rows.append(row | {"Tianshou's TD3": f"{cell(point)} (10)"})
    return markdown.table(rows, text_columns=1)
