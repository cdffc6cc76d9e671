"""Reads run directories, or the CSV made from them, as one table with a row for each run and step."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from scripts import import_script

METRICS = {
    "eval/episodic_return": "episodic_return",
    "eval/q_estimate": "q_estimate",
    "eval/mc_return": "mc_return",
    "eval/q_bias": "q_bias",
    "bandit/arm": "max_share",
    "bandit/epsilon": "epsilon",
}
RUN = ["env_id", "variant", "settings", "seed"]


def read_run(path: Path, ignored_settings: set[str]) -> pd.DataFrame:
    config = json.loads((path / "config.json").read_bytes())
    args = config["args"]
    *lines, rest = (path / "metrics.jsonl").read_text().split("\n")
    if rest:
        print(f"note: {path} has a half-written last line, which is left out")
    rows = json.loads(f"[{','.join(line for line in lines if 'eval/' in line or 'bandit/' in line)}]")
    table = pd.DataFrame(rows, columns=["global_step", *METRICS], dtype=float).rename(columns=METRICS)

    # The bandit logs every episode. Its rows are averaged over the steps up to each evaluation.
    width = args["eval_frequency"] or 5000
    table["global_step"] = (-(-table["global_step"] // width) * width).astype(int)
    table = table.groupby("global_step", as_index=False).mean()
    if table.empty:
        print(f"note: {path} has no evaluation yet, and is left out")
    settings = {"script": config["script"]} | {k: v for k, v in args.items() if k not in ignored_settings}
    return table.assign(
        env_id=args["env_id"],
        variant=args["exp_name"],
        seed=args["seed"],
        total_timesteps=args["total_timesteps"],
        finished=config["saved_step"] >= args["total_timesteps"],
        settings=json.dumps(settings, sort_keys=True, separators=(",", ":")),
    )


def read_csv(path: Path) -> list[pd.DataFrame]:
    table = pd.read_csv(path, dtype={"variant": str}, float_precision="round_trip")
    runs = table.assign(settings=table["settings"].ffill())
    return [run for _, run in runs.groupby(RUN)]


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """The long `settings` column is written on a run's first row only."""
    compact = table.assign(settings=table["settings"].mask(table.duplicated(RUN)))
    columns = ["env_id", "variant", "seed", "total_timesteps", "finished", "global_step", *METRICS.values()]
    compact[[*columns, "settings"]].to_csv(path, index=False, float_format="%.6g")


def read_curves(sources: Iterable[Path]) -> pd.DataFrame:
    """A source is a CSV from `write_csv`, or a folder with run directories anywhere in it."""
    free = import_script("td3").RunDirectory.FREE_TO_CHANGE
    ignored_settings = {"seed", "env_id", *free} - {"eval_frequency"}
    runs = []
    for source in sources:
        if not source.exists():
            sys.exit(f"error: {source} does not exist")
        for path in [source] if source.is_file() else sorted(source.rglob("metrics.jsonl")):
            try:
                runs += read_csv(path) if path == source else [read_run(path.parent, ignored_settings)]
            except (OSError, ValueError, KeyError) as error:
                sys.exit(f"error: cannot read {path} as a run's results: {error!r}")

    longest: dict[tuple, pd.DataFrame] = {}
    for run in sorted((run for run in runs if not run.empty), key=len, reverse=True):
        first = run.iloc[0]
        if longest.setdefault(tuple(first[RUN]), run) is not run:
            print(
                f"note: {first.variant} on {first.env_id} repeats seed {first.seed}; the longest run counts"
            )
    if not longest:
        sys.exit("error: found no run with an evaluation; runs log one every --eval-frequency steps")
    return pd.concat(longest.values()).sort_values([*RUN, "global_step"], ignore_index=True)


def with_labels(table: pd.DataFrame) -> pd.DataFrame:
    """Adds `label`: the variant, plus whatever settings tell its runs on one environment apart."""
    labels = {}
    for (env_id, variant), runs in table.groupby(["env_id", "variant"]):
        parsed = {text: json.loads(text) for text in runs["settings"].unique()}
        names = sorted({name for settings in parsed.values() for name in settings})
        varying = [name for name in names if len({str(other.get(name)) for other in parsed.values()}) > 1]
        for text, settings in parsed.items():
            details = ", ".join(f"{name}={settings.get(name)}" for name in varying)
            labels[env_id, variant, text] = f"{variant} ({details})" if details else variant
    keys = zip(table["env_id"], table["variant"], table["settings"], strict=True)
    return table.assign(label=[labels[key] for key in keys])
