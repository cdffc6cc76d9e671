"""The lesson runs from top to bottom, and what it shows holds on other seeds than those drawn."""

import nbclient
import nbformat
from helpers import ROOT, flags, run

LESSON = ROOT / "docs/lesson.ipynb"
EFFECTS = """
b = 1 / np.sqrt(np.pi)
assert np.allclose([one_step_bias[rule] for rule in RULES], [-b, 0, b], atol=0.02), one_step_bias
for gamma, values in bootstrapped.items():
    assert abs(values.tail(100).mean(axis=None) / (gamma * b / (1 - gamma)) - 1) < 0.25, gamma

low, middle, high = (pendulum[rule]["eval/q_estimate"].iloc[-1].mean() for rule in RULES)
assert low + 0.4 < middle < high - 0.4 and abs(low - 10) < 1.2 and high > 11.5, (low, middle, high)
for logs in pendulum.values():
    assert 9 < logs["eval/mc_return"].iloc[-1].mean() <= 10

expected = [(2 * λ - 1) / (1 - GAMMA) for λ in LAMBDAS]
assert (learnt.sub(expected, axis="index").abs() < 0.2).all(axis=None), learnt

good, bad = late_return.loc["GoodFog-v0"], late_return.loc["BadFog-v0"]
assert good["max"] > good["min"] + 0.25 and bad["min"] > bad["max"] + 0.25, late_return
for name in CHOOSERS:
    assert good[name] + bad[name] < good["max"] + bad["min"], late_return
for runs in fog.values():
    coin, bandit = (runs[name]["bandit/arm"].dropna() for name in ("coin flip", "bandit"))
    assert abs(coin.mean(axis=None) - 0.5) < 0.12
    assert bandit.tail(20).diff().abs().mean(axis=None) < coin.diff().abs().mean(axis=None)  # it settles
"""


def test_each_effect_holds_on_other_seeds():
    notebook = nbformat.read(LESSON, 4)
    (setup,) = [cell for cell in notebook.cells if "SEEDS = [1, 2, 3, 4]" in cell.source]
    setup.source = setup.source.replace("SEEDS = [1, 2, 3, 4]", "SEEDS = [11, 12]")
    notebook.cells.append(nbformat.v4.new_code_cell(EFFECTS))
    nbclient.execute(notebook, cwd=LESSON.parent)
    assert notebook.cells[-1].execution_count and not notebook.cells[-1].outputs


def test_it_is_committed_with_a_picture_for_each_section():
    _, *sections = [cell for cell in nbformat.read(LESSON, 4).cells if cell.cell_type == "code"]
    assert len(sections) == 5
    for cell in sections:
        assert any("image/png" in output.get("data", {}) for output in cell.outputs)


def test_the_sweep_takes_the_two_tasks(tmp_path):
    grid = ["--env-ids", "docs.fog:GoodFog-v0", "docs.fog:BadFog-v0", "--out", tmp_path, "--workers", 1]
    run("experiments/sweep.py", *grid, "--", *flags(total_timesteps=25, device="cpu"), cwd=ROOT)
    assert len(list(tmp_path.glob("*Fog*/agent.pt"))) == 2
