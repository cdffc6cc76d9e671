"""Environments as people write them: evaluation only observes, and resuming is exact or says it is not."""

import ctypes.util
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_envs
from helpers import (
    assert_resumes_exactly,
    checkpoint,
    column,
    edited,
    one_script,
    run,
    stored_transitions,
    train,
    weights,
)

pytestmark = one_script
EVALUATED = {"eval_frequency": 25, "eval_episodes": 2, "gamma": 0.5}


@pytest.mark.parametrize("kind", ["Seeding", "Drawing", "Normalized"])
def test_evaluation_changes_nothing_and_resuming_is_exact(script, kind):
    assert_resumes_exactly(script, kind, stops=(13, 50, 77), **EVALUATED)
    assert torch.equal(weights(Path("whole")), weights(train(script, "unseen", kind, gamma=0.5)))


def test_a_fixed_seed_in_the_environment_does_not_rewind_the_learner(script):
    assert torch.equal(weights(train(script, "a", "FixedSeed")), weights(train(script, "b", "Drift")))


def test_an_edit_that_draws_from_numpy_and_python_resumes_exactly(script):
    noisy = "buffer.add(observation, action, next_observation, reward + np.random.rand() + random.random(),"
    changed = edited(script, ("buffer.add(observation, action, next_observation, reward,", noisy))
    assert_resumes_exactly(changed, "Endless", **EVALUATED)


def test_evaluation_gets_an_instance_like_trainings(script, monkeypatch):
    layouts, observe = set(), toy_envs.Drawing.observe
    monkeypatch.setattr(toy_envs.Drawing, "observe", lambda env: layouts.add(env.layout) or observe(env))
    train(script, "run", "Drawing", **EVALUATED)
    assert len(layouts) == 1


def test_evaluation_sees_the_training_statistics_and_leaves_them(script, monkeypatch):
    seen = []
    monkeypatch.setattr(script.Agent, "q_estimate", lambda _, states, __: seen.append(states) or states)
    run_dir = train(script, "run", "Normalized", eval_frequency=120, eval_episodes=1)
    _, rewards, _, observations = torch.load(run_dir / "statistics.pt", weights_only=True)
    resets = len(column(run_dir, "charts/episodic_length")) + bool(checkpoint(run_dir)["env"])
    assert (round(rewards["count"]), round(observations["count"])) == (120, 120 + resets)
    seed = int(np.random.default_rng([1, 1]).integers(2**31))
    raw = torch.from_numpy(toy_envs.Distant().reset(seed=seed)[0])
    torch.testing.assert_close(seen[0][0], (raw - observations["mean"]) / observations["var"].sqrt())


def test_evaluation_scales_rewards_as_training_does(script, monkeypatch):
    wrappers = toy_envs.gym.wrappers
    monkeypatch.setattr(toy_envs, "Normalized", lambda: wrappers.NormalizeReward(toy_envs.Endless()))
    run_dir = train(script, "run", "Normalized", eval_frequency=120)
    variance = torch.load(run_dir / "statistics.pt", weights_only=True)[1]["var"].item()
    assert column(run_dir, "eval/episodic_return") == [pytest.approx(10 / variance**0.5)]


def test_an_environment_with_no_data_past_its_limit(script, capsys):
    run_dir = train(script, "run", "Table", eval_frequency=40)
    assert column(run_dir, "eval/episodic_return") == [10] * 3 and not column(run_dir, "eval/mc_return")
    assert capsys.readouterr().out.count("eval/q_bias is left out") == 1


def test_an_instance_that_broke_past_its_limit_is_closed_and_replaced(script):
    run_dir = train(script, "run", "Fragile", eval_frequency=40)
    assert column(run_dir, "eval/episodic_return") == [10] * 3 and toy_envs.Fragile.open_instances == 0


def test_an_error_within_the_limit_is_not_hidden(script):
    with pytest.raises(IndexError):
        train(script, "run", "Table", max_episode_steps=11, eval_frequency=5)
    assert checkpoint(Path("run"))["step"] == 5


def test_a_time_limit_inside_a_wrapper_is_said_once(script, capsys):
    run_dir = train(script, "run", "Limited", eval_frequency=40, max_episode_steps=8)
    assert set(column(run_dir, "charts/episodic_length")) == {6}
    said = capsys.readouterr().out
    assert said.count("eval/q_bias is left out") == said.count("before --max-episode-steps") == 1


@pytest.mark.parametrize(("kind", "repeated"), [("Hardware", 0), ("Gusty", 1)])
def test_an_episode_that_cannot_be_rebuilt_gives_way_to_a_new_one(script, capsys, kind, repeated):
    train(script, "run", kind, total_timesteps=79)
    toy_envs.Hardware.commands.clear()
    run_dir = train(script, "run", kind, total_timesteps=99)
    assert len(toy_envs.Hardware.commands) == 20 + repeated and len(stored_transitions(run_dir)) == 99
    assert column(run_dir, "charts/episodic_length") == [10] * 9
    assert "does not repeat the saved episode" in capsys.readouterr().out


def test_an_error_in_a_package_named_like_gymnasium_keeps_its_traceback(script, tmp_path, monkeypatch):
    source = "import gymnasium\ndef make():\n    assert False\ngymnasium.register('Arm-v0', make)\n"
    (tmp_path / "gymnasium_arms.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "gymnasium_arms", raising=False)
    with pytest.raises(AssertionError):
        train(script, "run", env_id="gymnasium_arms:Arm-v0")


def test_a_misdeclared_observation_gets_both_sizes(script):
    with pytest.raises(script.RunError, match="3 observations are declared, but 5 returned"):
        train(script, "run", "Misdeclared")


@pytest.mark.parametrize("run_dir", ["run", None])
def test_an_environment_that_changes_folder(script, tmp_path, run_dir):
    train(script, run_dir, "Wandering", **EVALUATED)
    (config,) = tmp_path.rglob("config.json")
    assert "elsewhere" not in config.parts and json.loads(config.read_text())["saved_step"] == 120


def test_only_training_opens_a_window(script):
    toy_envs.Windowed.windows.clear()
    train(script, "run", env_id="toy_envs:Windowed-v0", env_kwargs={"render_mode": "human"}, **EVALUATED)
    assert toy_envs.Windowed.windows == ["human", None, None]


@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs libegl1")
def test_an_environment_may_start_opengl_as_dm_control_does(script):
    Path("drawn.py").write_text("import mujoco\ncontext = mujoco.GLContext(1, 1)\n")
    result = run(
        script.__file__,
        "--env-id",
        "drawn:Pendulum-v1",
        "--total-timesteps",
        5,
        MUJOCO_GL="egl",
        WARM_START="",
    )
    assert "Finished 5 steps" in result.stdout
