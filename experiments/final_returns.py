"""The Markdown table of final returns."""

import numpy as np
import pandas as pd
from scipy.stats import bootstrap


def interval(returns: np.ndarray) -> str:
    if len(returns) < 3:
        return "too few seeds"
    low, high = bootstrap((returns,), np.mean, method="percentile", rng=0).confidence_interval
    return f"{low:.1f} to {high:.1f}"


def returns_table(table: pd.DataFrame) -> str:
    evaluations = table.dropna(subset="episodic_return")
    lines = [
        "| Environment | Variant | Step | Seeds | Final return ± sd | 95% interval | Mean over training | Final bias |",  # noqa: E501
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    finished = evaluations[evaluations["finished"]]
    for (env_id, label, _), runs in finished.groupby(["env_id", "label", "total_timesteps"]):
        step = runs["global_step"].max()
        final = runs[runs["global_step"] == step]
        returns, bias = final["episodic_return"].to_numpy(), final["q_bias"].mean()
        spread = f" ± {returns.std(ddof=1):.1f}" if len(returns) > 1 else ""
        cells = [env_id, label, f"{step:,}", len(returns), f"{returns.mean():.1f}{spread}", interval(returns)]
        cells += [
            f"{runs['episodic_return'].mean():.1f}",
            "not measured" if np.isnan(bias) else f"{bias:+.1f}",
        ]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    lines += ["", "The interval is a percentile bootstrap of the mean over seeds."]
    unfinished = evaluations[~evaluations["finished"]].groupby(["env_id", "label", "seed"]).last()
    if not unfinished.empty:
        lines += ["", "Unfinished, and not in the table:", ""]
        for run in unfinished.reset_index().itertuples():
            steps = f"step {run.global_step:,} of {run.total_timesteps:,}"
            lines.append(f"- {run.label} on {run.env_id}, seed {run.seed}: {steps}")
    return "\n".join(lines) + "\n"
