"""plot.py: what it reads, what it keeps apart, and what its figures really show."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import plot
import pytest
from helpers import column, edited, run, train, write_run
from matplotlib.colors import to_rgb
from toolkit import pictures
from toolkit.colours import variant_styles
from toolkit.curves import RESULTS, read_curves, with_labels
from toolkit.final_returns import returns_table

import be_td3
import td3

PLOT = "experiments/plot.py"


def outputs(*sources, **settings):
    options = plot.Options(tuple(map(Path, sources or ["."])), **{"smoothing": 1} | settings)
    return plot.outputs(plot.read(options), options)


def curves_in(figure):
    """Each legend entry of the first panel, with the points of its solid curve."""
    axes = figure.axes[0]
    solid = [line for line in axes.lines if line.get_linestyle() == "-" and line.get_marker() != "None"]
    texts = [text.get_text() for text in axes.get_legend().get_texts()]
    return {text: line.get_xydata().tolist() for text, line in zip(texts, solid, strict=True)}


def test_real_runs_give_figures_that_the_csv_redraws(tmp_path):
    for script in (td3, be_td3):
        for seed in (1, 2):
            train(script, f"grid/{script.__name__}{seed}", seed=seed, eval_frequency=40, gamma=0.5)
    run(PLOT, "grid", "--out", "first", "--smoothing", "1")
    plot.plot(plot.Options((Path("first/curves.csv"),), Path("second"), smoothing=1))
    for name in ("curves.csv", "returns.md"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()
    redrawn = outputs("first/curves.csv")
    for name, metric in [("returns.png", "eval/episodic_return"), ("bias.png", "eval/q_bias")]:
        assert pictures.is_current(outputs("grid")[name], tmp_path / "first" / name)
        mean = np.mean([column(tmp_path / f"grid/td3{seed}", metric) for seed in (1, 2)], axis=0)
        expected = np.column_stack([[40, 80, 120], mean])
        np.testing.assert_allclose(curves_in(redrawn[name])["td3 (2 seeds)"], expected, rtol=1e-4)


def test_mean_band_and_table_with_an_unfinished_run(tmp_path, capsys):
    for seed, returns in enumerate([[0, 1], [2, 2], [4, 6]]):
        write_run(str(seed), returns, seed=seed)
    write_run("cut", [10], planned=2, seed=9)
    with (tmp_path / "cut/metrics.jsonl").open("a") as file:
        file.write('{"global_step": 20, "eval/episodic_ret')
    files = outputs()
    assert "half-written" in capsys.readouterr().out

    (axes,) = files["returns.png"].axes
    dotted, solid = axes.lines
    assert list(curves_in(files["returns.png"])) == ["td3 (4 seeds, 1 unfinished)"]
    assert pd.Series(solid.get_ydata()).dropna().tolist() == [4] and list(dotted.get_ydata()) == [4, 3]
    band = sorted({y for x, y in axes.collections[0].get_paths()[0].vertices if x == 20})
    assert band == pytest.approx([3 - 7**0.5 / 2, 3 + 7**0.5 / 2])
    # t is 4.303 for two degrees of freedom, and the standard error is √(7/3).
    assert (
        "| 20 | 3 | 3.00 ± 2.65 | -3.57 to 9.57 | 2.50 | not measured | 1.00, 2.00, 6.00 |"
        in files["returns.md"]
    )
    assert "seed 9: step 10 of 20" in files["returns.md"]


def test_other_settings_are_kept_apart_and_a_copy_counts_once():
    write_run("a", [1, 1])
    write_run("a again", [1], threads=2)
    write_run("b", [5, 5], seed=2, gamma=0.9)
    assert curves_in(outputs()["returns.png"]) == {
        "td3 (gamma=0.9) (1 seed)": [[10, 5], [20, 5]],
        "td3 (gamma=0.99) (1 seed)": [[10, 1], [20, 1]],
    }


def test_an_edited_script_is_kept_apart_but_a_comment_is_not(capsys):
    comment = edited(td3, ("# Eq. 4\n", "# the pessimist\n"), ("The value y that", "The target that"))
    for seed, script in enumerate([td3, comment, edited(td3, ("torch.minimum(q1, q2)", "q1"))]):
        train(script, f"grid/{seed}", seed=seed, eval_frequency=120, gamma=0.5)
    seeds = with_labels(read_curves([Path("grid")])).groupby("label")["seed"].agg(list)
    assert sorted(seeds) == [[0, 1], [2]] and all(label.startswith("td3 (code=v") for label in seeds.index)
    assert "differ in code, and are kept apart" in capsys.readouterr().out


def test_different_runs_of_one_seed_are_all_drawn():
    for path, value in [("mine/a", 1), ("mine/b", 2), ("theirs/a", 3)]:
        write_run(path, [value], seed=3)
    assert curves_in(outputs("mine", "theirs")["returns.png"]) == {
        "td3 (source=mine) (1 seed)": [[10, 1]],
        "td3 (repeat=2, source=mine) (1 seed)": [[10, 2]],
        "td3 (source=theirs) (1 seed)": [[10, 3]],
    }


def test_a_users_run_is_drawn_over_the_reference():
    train(be_td3, "mine", env_id="Hopper-v4", seed=3, eval_frequency=120, eval_episodes=1)
    drawn = curves_in(outputs("mine", reference=True)["returns.png"])
    assert drawn["be_td3 (1 seed)"][0][0] == 120
    assert any(label.startswith("reference td3") and label.endswith("(10 seeds)") for label in drawn)
    committed = pd.read_csv(RESULTS / "million/curves.csv")
    means = committed.query("variant == 'be_td3' and env_id == 'Hopper-v4'").groupby("global_step")
    (curve,) = [points for label, points in drawn.items() if "be_td3" in label and "source=million" in label]
    assert dict(curve) == pytest.approx(means["episodic_return"].mean().to_dict())
    together = curves_in(outputs("mine", RESULTS / "million/curves.csv", variants=("be_td3",))["returns.png"])
    assert len(together) == 2


def test_every_evaluation_stands_at_its_own_step():
    train(be_td3, "run", eval_frequency=20, total_timesteps=60, gamma=0.5)
    run_dir = train(be_td3, "run", eval_frequency=50, total_timesteps=150, gamma=0.5)
    logged = zip([20, 40, 60, 100, 150], column(run_dir, "eval/episodic_return"), strict=True)
    assert curves_in(outputs()["returns.png"])["be_td3 (1 seed)"] == list(map(list, logged))


def test_smoothing_draws_nothing_before_it_happened():
    write_run("run", [0, 0, 0, 9, 9])
    assert [y for _, y in curves_in(outputs(smoothing=3)["returns.png"])["td3 (1 seed)"]] == [0, 0, 0, 3, 6]


def test_from_step_trims_the_figure_and_not_the_data():
    write_run("run", [-900, 1, 3])
    files = outputs(from_step=20, smoothing=5)
    assert curves_in(files["returns.png"])["td3 (1 seed)"] == [[20, 1], [30, 2]]  # smoothed without -900
    assert "| -298.67 |" in files["returns.md"]
    with pytest.raises(SystemExit, match="after the last evaluation, at step 30"):
        outputs(from_step=31)


def test_any_logged_metric_is_drawn_and_kept():
    own = [{"global_step": step, "my/q": value} for step, value in [(5, 1), (10, 3), (15, 7)]]
    write_run("run", [0, 0], more_rows=own)
    plot.plot(plot.Options((Path("run"),), metrics=("my/q",)))
    for source in ("run", "figures/curves.csv"):
        figure = outputs(source, metrics=("my/q",))["metric-my-q.png"]
        assert curves_in(figure) == {"td3 (1 seed)": [[10, 2], [20, 7]]}
    with pytest.raises(SystemExit, match="no run has logged my/Q; there are eval/episodic_return, my/q"):
        outputs("run", metrics=("my/Q",))


def test_a_run_with_no_evaluations_still_draws_its_training():
    run_dir = train(td3, "run", "Endless")
    drawn = curves_in(
        outputs(run_dir, metrics=("charts/episodic_return",))["metric-charts-episodic_return.png"]
    )
    assert drawn == {"td3 (1 seed)": [[step, 10] for step in range(10, 121, 10)]}


NAMES = ["_base", "lr $1_$2", "a|b", "=1+1", "NA", "001", "TRUE", "'quoted", "a, b; c"]


def test_a_name_stays_text():
    for index, name in enumerate(NAMES):
        write_run(f"runs/{index}", [index], exp_name=name)
    plot.plot(plot.Options((Path("runs"),), baseline="NA"))
    files = outputs("figures/curves.csv", baseline="NA")
    drawn = {label.replace("\\$", "$"): points for label, points in curves_in(files["returns.png"]).items()}
    assert drawn == {f"{name} (1 seed)": [[10, index]] for index, name in enumerate(NAMES)}
    assert r"| a\|b |" in files["returns.md"] and r"| \_base |" in files["comparison.md"]
    cells = pd.read_csv("figures/curves.csv", dtype=str, keep_default_na=False)["variant"].tolist()
    assert {"'=1+1", "'001", "'TRUE"} < set(cells)


def test_thirteen_long_labels_are_readable():
    names = [f"{index} " + "a long name " * 7 for index in range(13)]
    for index, name in enumerate(names):
        write_run(f"runs/{index}", [index, 1], exp_name=name)
    figure = outputs()["returns.png"]
    figure.savefig(io.BytesIO())
    (axes,), page = figure.axes, figure.bbox
    legend = axes.get_legend().get_window_extent()
    assert page.contains(*legend.min) and page.contains(*legend.max) and axes.bbox.height > 2 * figure.dpi
    colours = np.array([to_rgb(style["color"]) for style in variant_styles(names).values()])
    assert (np.linalg.norm(colours[:, None] - colours, axis=-1) + np.eye(13)).min() > 0.25


def test_share_of_max_choices():
    arms = [(2, 1), (5, 0), (7, 0), (10, 0), (11, 1)]
    write_run("a", [0, 0], more_rows=[{"global_step": t, "bandit/arm": arm} for t, arm in arms])
    assert curves_in(outputs()["bandit.png"]) == {"td3 (1 seed)": [[10, 0.25], [20, 1]]}


def test_a_folder_with_no_runs_is_refused(tmp_path):
    assert "found no run" in run(PLOT, tmp_path, status=1).stderr


def test_the_share_on_max_weighs_steps_not_episodes(tmp_path):
    arms = [{"global_step": step, "bandit/arm": arm} for step, arm in [(2, 0), (5, 0), (10, 0), (20, 1)]]
    write_run("run", [1, 1], more_rows=arms)
    assert "| 50% |" in returns_table(with_labels(read_curves([tmp_path])))
