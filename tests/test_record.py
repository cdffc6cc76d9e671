"""record.py, and the studies that it keeps."""

from pathlib import Path

import pytest
from helpers import run, write_run
from record import record
from toolkit.curves import RESULTS, read_curves


@pytest.fixture
def study():
    Path("study").mkdir()
    Path("study/study.toml").touch()
    write_run("first/1", [1, 2], seed=1, gamma=0.5)
    record(Path("study"), Path("first"))
    return Path("study")


def test_a_study_grows_by_its_finished_runs_and_keeps_their_settings(study):
    write_run("second/2", [3, 4], seed=2, gamma=0.5)
    write_run("second/3", [5], planned=2, seed=3, gamma=0.5)
    run("experiments/record.py", "study", "second")
    record(study, Path("second"))  # a run given again counts once
    table = read_curves([study / "curves.csv"])
    assert table.groupby("seed")["episodic_return"].agg(list).to_dict() == {1: [1, 2], 2: [3, 4]}
    assert set(table["settings"]) == set(read_curves([Path("first")])["settings"])
    assert (study / "curves.csv").read_text().count("gamma") == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"seed": 2, "gamma": 0.9}, "gamma=0.5.*gamma=0.9"),
        ({"seed": 1, "gamma": 0.5}, "one version of each variant"),
        ({"exp_name": "=1+1"}, "name =1"),
    ],
)
def test_a_run_that_does_not_belong_changes_nothing(study, settings, cause):
    before = (study / "curves.csv").read_bytes()
    write_run("second/other", [3, 4], **settings)
    with pytest.raises(SystemExit, match=cause):
        record(study, Path("second"))
    assert (study / "curves.csv").read_bytes() == before


def test_a_folder_that_is_no_study_is_refused(study):
    with pytest.raises(SystemExit, match="no study.toml"):
        record(Path("first"), study / "curves.csv")


def test_the_committed_csv_files_stay_under_3_mb():
    assert sum(path.stat().st_size for path in RESULTS.rglob("*.csv")) < 3e6
