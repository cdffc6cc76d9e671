import benchmark
import pytest
from helpers import run


def test_prints_a_row_for_each_contestant():
    words = [
        "--env-ids",
        "Pendulum-v1",
        "--rounds",
        "1",
        "--turn-steps",
        "10",
        "--contestants",
        "sb3",
        "be_td3",
    ]
    result = run("experiments/benchmark.py", *words, "limit", "--", "--hidden-size", "16")
    header, _, *rows = (line.strip("| ").split(" | ") for line in result.stdout.splitlines() if "|" in line)
    assert [row[0] for row in rows] == ["`sb3`", "`be_td3`", "`limit`"]
    for row in rows:
        ratio = float(row[1]) / float(rows[0][1])
        assert float(row[header.index("× sb3")]) == pytest.approx(ratio, rel=0.05)


def test_a_missing_peer_is_reported(monkeypatch, capsys):
    monkeypatch.setitem(benchmark.PEER_PACKAGES, "sbx", "no_such_package")
    benchmark.main(benchmark.Options(contestants=("sbx",), rounds=1), [])
    assert "sbx: not installed" in capsys.readouterr().out


def test_a_variable_reaches_its_contestant():
    options = benchmark.Options(contestants=("td3 PYTHONHASHSEED=never",), rounds=1)
    with pytest.raises(SystemExit, match="PYTHONHASHSEED must be"):
        benchmark.main(options, [])
