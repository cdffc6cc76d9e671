"""The patches of docs/recipes.md, applied as they stand."""

import re

import pytest
from helpers import ROOT, assert_resumes_exactly, checkpoint, column, edited, train, weights
from test_edits import check_followed

import td3


def edits_of(patch):
    """An (old, new) pair for each hunk. Schedules are shortened to the length of a test."""
    hunks = [hunk.splitlines(True) for hunk in re.sub(r"\b1(00|_000)_000\b", "120", patch).split("@@\n")]
    return [
        tuple("".join(line[1:] for line in hunk if line[0] in signs) for signs in (" -", " +"))
        for hunk in hunks
    ]


PAGE = (ROOT / "docs/recipes.md").read_text("utf-8")
RECIPES = {
    name: edits_of(patch)
    for name, patch in re.findall(r"(?s)## ([^\n]*)\n(?:(?!\n## ).)*?```diff\n(.*?)```", PAGE)
}
ALL_RECIPES = sum(RECIPES.values(), [])
METRIC = "A metric from inside the update"


def test_every_patch_is_found():
    assert len(RECIPES) == PAGE.count("```diff") == 8


@pytest.mark.parametrize("name", RECIPES)
def test_compiled(name, traced):
    check_followed(RECIPES[name], changes_weights=name != METRIC, stops=(), **traced)


def test_all_together_they_resume_exactly(traced):
    assert_resumes_exactly(edited(td3, *ALL_RECIPES), **traced)


def test_all_together_as_a_cuda_graph(gpu):
    check_followed(ALL_RECIPES, stops=(), device=gpu)


def test_layer_norm_trains_in_bfloat16():
    changed = edited(td3, *RECIPES["LayerNorm in the critics"])
    rounded, exact = (weights(train(changed, name, precision=name)) for name in ("bf16", "fp32"))
    assert 0 < (rounded - exact).abs().max() < 0.01


def test_the_metric_is_the_critics_value():
    settings = {"learning_rate": 3e-3, "total_timesteps": 300}
    run_dir = train(edited(td3, *RECIPES[METRIC]), "run", "OneStep", **settings)
    assert column(run_dir, "charts/mean_q")[-1] == pytest.approx(1, abs=0.05)


def test_three_updates_a_step():
    saved = checkpoint(train(edited(td3, *RECIPES["Several updates a step"]), "run"))
    assert [saved[f"{name}_optimizer"]["state"][0]["step"] for name in ("critic", "actor")] == [270, 135]


def test_normalizing_cures_distant_observations():
    settings = {"learning_starts": 300, "total_timesteps": 1200, "hidden_size": 32, "batch_size": 64}
    settings |= {"learning_rate": 2e-3, "gamma": 0.8, "tau": 0.05, "eval_frequency": 300}
    cured = edited(td3, *RECIPES["Observations far from zero"])
    plain, normalized = (train(script, None, "Distant", **settings) for script in (td3, cured))
    assert max(column(plain, "eval/episodic_return")) < -4  # doing nothing scores about -4.4
    assert column(normalized, "eval/episodic_return")[-1] > -2
