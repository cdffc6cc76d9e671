"""How the five scripts relate to each other."""

import ast
import sys

import pytest
import torch
from copy_plumbing import with_plumbing
from helpers import ROOT, assert_same_run, column, rows, train, weights

import be_td3
import td3
import td3_ablation

TD3 = (ROOT / "td3.py").read_text("utf-8")
# The functions, methods and fields in which each script may differ from td3.py.
ONE_CRITIC = {"Agent.__init__", "Agent.td_target", "Agent.update_critic", "Agent.update_actor"}
ONE_CRITIC |= {"Agent.q_estimate", "expectile_loss", "Hyperparameters.expectile"}
BANDIT = {
    "bandit_learning_rate",
    "epsilon_start",
    "epsilon_decay",
    "epsilon_reset_episodes",
    "actor_objective",
}
IDEAS = {
    "td3": set(),
    "td3_ablation": {"Hyperparameters.critic_target", "Agent.__init__", "Agent.td_target", "train"},
    "be_td3": {"Agent.__init__", "Agent.biased_value", "Agent.td_target", "Agent.update_actor", "train"}
    | {"BiasBandit", *(f"Hyperparameters.{name}" for name in BANDIT)},
    "expd3": ONE_CRITIC,
    "expddpg": {"train", *ONE_CRITIC}
    | {f"Hyperparameters.{name}" for name in ("policy_noise", "noise_clip", "policy_frequency")},
}


def definitions(source):
    """Each definition's text, with its comments. Agent and Hyperparameters are taken member by member."""
    lines, found = source.splitlines(), {}
    for node in ast.parse(source).body:
        whole = getattr(node, "name", "") not in ("Agent", "Hyperparameters")
        for member in [node] if whole else node.body:
            if name := getattr(member, "name", None) or getattr(getattr(member, "target", None), "id", None):
                found[name if whole else f"{node.name}.{name}"] = lines[member.lineno - 1 : member.end_lineno]
    return found


def test_the_plumbing_is_td3s_to_the_last_line(script):
    source = (ROOT / f"{script.__name__}.py").read_text("utf-8")
    assert with_plumbing(source, TD3) == source, "run python tools/copy_plumbing.py"
    assert source.partition("# The algorithm ends here")[2] == TD3.partition("# The algorithm ends here")[2]


def test_the_rest_differs_only_in_the_idea(script):
    base, own = definitions(TD3), definitions((ROOT / f"{script.__name__}.py").read_text("utf-8"))
    assert {name for name in base | own if base.get(name) != own.get(name)} == IDEAS[script.__name__]
    if script.__name__ != "expddpg":  # the others only add to the loop, and hand their own parts to Run
        assert all(line in own["train"] or " = Run(" in line for line in base["train"])


def test_copying_carries_each_shared_section_and_keeps_the_idea():
    source = (ROOT / "be_td3.py").read_text("utf-8")
    changes = [
        ("import json\n", "import csv\n"),
        (".tanh()", ".sin()"),
        ("2**62", "2**61"),
        ('"error: "', '"oh: "'),
    ]
    changed, expected = TD3.replace("torch.minimum(q1, q2)", "q1"), source
    for old, new in changes:
        changed, expected = changed.replace(old, new), expected.replace(old, new)
    assert with_plumbing(source, changed) == expected != source


def test_td3_ends_by_line_800():
    assert len(TD3.splitlines()) <= 800


def test_imports_only_the_allowed_libraries(script):
    nodes = list(ast.walk(ast.parse((ROOT / f"{script.__name__}.py").read_bytes())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    libraries = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    assert libraries == {"torch", "gymnasium", "numpy", "tyro", "tqdm", "filelock"}


def test_min_ablation_is_td3(tmp_path):
    ablation = train(td3_ablation, tmp_path / "a", critic_target="min", eval_frequency=60)
    assert_same_run(ablation, train(td3, tmp_path / "b", eval_frequency=60))


@pytest.mark.parametrize(("arm", "rule"), [(0, "min"), (1, "max")])
def test_be_td3_held_on_one_arm_is_that_ablation(tmp_path, monkeypatch, arm, rule):
    monkeypatch.setattr(be_td3.BiasBandit, "choose", lambda bandit: arm)
    held, ablation = train(be_td3, tmp_path / "a"), train(td3_ablation, tmp_path / "b", critic_target=rule)
    assert torch.equal(weights(held), weights(ablation))


def test_bandit_learns_only_from_whole_episodes_after_the_warm_up(tmp_path):
    train(be_td3, tmp_path, "Endless", learning_starts=25, total_timesteps=55)
    assert [row["global_step"] for row in rows(tmp_path) if "bandit/arm" in row] == [40, 50]
    assert column(tmp_path, "bandit/epsilon") == [0.9, 0.9 * 0.99]
    assert column(tmp_path, "bandit/value_min")[0] + column(tmp_path, "bandit/value_max")[0] == 0.25 * 10


@pytest.mark.parametrize(
    ("script", "settings"),
    [(td3_ablation, {"critic_target": "random"}), (be_td3, {"epsilon_start": 1, "epsilon_decay": 1})],
)
def test_the_choice_is_fair_and_holds_for_an_episode(tmp_path, monkeypatch, script, settings):
    choices = []

    def record(agent, batch):
        choices.append(int(next(agent.buffers())))
        return torch.zeros(())

    monkeypatch.setattr(script.Agent, "update_critic", record)
    train(script, tmp_path, "Endless", max_episode_steps=3, total_timesteps=930, **settings)
    episodes = torch.tensor(choices).reshape(300, 3).float()
    assert (episodes == episodes[:, :1]).all()
    assert episodes.mean().item() == pytest.approx(0.5, abs=0.08)
    if script is be_td3:
        assert column(tmp_path, "bandit/arm") == episodes[:, 0].tolist()
