"""How the five scripts relate to each other."""

import ast
import difflib
import inspect
import sys

import pytest
import torch
from helpers import ROOT, assert_same_run, column, rows, train, weights

import be_td3
import td3
import td3_ablation

# The definitions in which each script may differ from td3.py, and how many of td3.py's lines it replaces.
IDEAS = {
    "td3": (set(), 0),
    "td3_ablation": ({"Hyperparameters", "Agent", "train"}, 1),
    "be_td3": ({"Hyperparameters", "BiasBandit", "Agent", "train"}, 2),
    "expd3": ({"Hyperparameters", "expectile_loss", "Agent"}, 12),
    "expddpg": ({"Hyperparameters", "expectile_loss", "Agent", "train"}, 26),
}


def split(script):
    """The lines of the script's own idea, and those that it shares, without its docstring."""
    source = inspect.getsource(script)
    lines, nodes = source.splitlines(), ast.parse(source).body
    return lines[nodes[0].end_lineno :], {
        node.name: "\n".join(lines[node.lineno - 1 : node.end_lineno])
        for node in nodes
        if hasattr(node, "name")
    }


def test_shared_lines_have_not_drifted(script):
    may_differ, replaced = IDEAS[script.__name__]
    (base_lines, base), (lines, own) = split(td3), split(script)
    assert {name for name in base | own if base.get(name) != own.get(name)} == may_differ
    assert sum(line.startswith("- ") for line in difflib.ndiff(base_lines, lines)) == replaced
    for start, end in [
        ("import json", "@dataclass"),
        ("class RunError(Exception):", "    except RunError as error:"),
    ]:
        assert (
            lines[lines.index(start) : lines.index(end)]
            == base_lines[base_lines.index(start) : base_lines.index(end)]
        )


def test_imports_only_the_allowed_libraries(script):
    nodes = list(ast.walk(ast.parse((ROOT / f"{script.__name__}.py").read_bytes())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    libraries = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    assert libraries == {"torch", "gymnasium", "numpy", "tyro", "tqdm", "wandb"}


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
