"""Add finished runs to one of the project's studies.

python experiments/record.py experiments/results/million grid/million
"""

import sys
from pathlib import Path

import tyro
from toolkit.curves import RUN, read_curves, with_labels
from toolkit.curves_csv import write_compact_csv


def record(study: Path, runs: Path, /) -> None:
    """Write a study's curves.csv again, with the runs that it has and those that have finished since.

    Args:
        study: The study's folder, which has its study.toml.
        runs: A folder that holds runs, or a CSV file from plot.py.
    """
    if not (study / "study.toml").exists():
        sys.exit(f"error: {study} has no study.toml; write one first, to say what made the runs")
    path = study / "curves.csv"
    table = with_labels(read_curves([path, runs] if path.exists() else [runs])).query("finished")
    if table.empty:
        sys.exit("error: no run has finished")
    if not (unlike := table[table["label"] != table["variant"]]).empty:
        sys.exit(
            f"error: a study holds one version of each variant, not {' and '.join(unlike['label'].unique())}"
        )
    try:
        write_compact_csv(table, path)
    except ValueError as error:
        sys.exit(f"error: cannot write {path}: {error}")
    print(f"{path} has {table.groupby(RUN).ngroups} runs; now run experiments/redraw.py")


if __name__ == "__main__":
    tyro.cli(record)
