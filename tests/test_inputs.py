"""Unusual environments work, and bad input is refused in one line."""

import dataclasses
import importlib.util
import os
import runpy
import shutil
import sys
import types

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, checkpoint, column, flags, one_script, run, stored_transitions, train, weights

import be_td3


@pytest.mark.parametrize("kind", ["Float64", "Dictionary", "Scalar"])
@one_script
def test_unusual_spaces_train(script, tmp_path, kind):
    train(script, tmp_path, kind, eval_frequency=120, eval_episodes=2, gamma=0.5)  # the environment checks
    assert weights(tmp_path).isfinite().all()
    assert column(tmp_path, "charts/episodic_length") == [10] * 12


def test_an_environment_cannot_alter_a_stored_transition(script, tmp_path):
    observation, action, next_observation, reward, _ = stored_transitions(
        train(script, tmp_path, "Meddling")
    ).T
    assert torch.equal(next_observation, observation + 1)
    torch.testing.assert_close(action, reward)


@one_script
def test_a_namespaced_id_with_no_time_limit(script, capsys):
    steps = {"learning_starts": 20_000, "total_timesteps": 10_001}
    run_dir = train(script, None, "Endless", env_id="toy_envs:team/Limitless-v0", **steps)
    assert run_dir.parent.name == "runs"
    assert run_dir.name.startswith(f"toy_envs-team-Limitless-v0__{script.__name__}__1__")
    assert column(run_dir, "charts/episodic_length") == [10_000]
    assert "capped at 10,000 steps" in capsys.readouterr().out


@pytest.mark.parametrize("env_id", ["Hopper-v5", "Reacher-v4", "Humanoid-v4", "MountainCarContinuous-v0"])
def test_standard_environments(tmp_path, env_id):
    train(be_td3, tmp_path, env_id=env_id, eval_frequency=120, eval_episodes=2)
    assert len(column(tmp_path, "eval/q_bias")) == 1


def test_learning_can_start_at_once(script, tmp_path):
    saved = checkpoint(train(script, tmp_path, learning_starts=0, total_timesteps=5))
    assert saved["critic_optimizer"]["state"][0]["step"] == 4


@one_script
def test_copied_alone_it_trains_on_mujoco(script, tmp_path):
    copy = shutil.copy(script.__file__, tmp_path)
    words = [
        "--learning-starts",
        "1e2",
        "--total-timesteps",
        "2_00",
        "--eval-frequency",
        "200",
        "--seed",
        "3",
    ]
    result = run(copy, "--env-id", "Hopper-v4", *words, PYTHONPATH="")
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert {
        "agent.pt",
        "checkpoint.pt",
        "config.json",
        "metrics.jsonl",
        "statistics.pt",
        "source-from-step-0.txt",
    } == {p.name for p in run_dir.glob("[!.]*")}
    assert len(column(run_dir, "eval/q_bias")) == len(column(run_dir, "losses/actor_loss")) == 1
    assert run_dir.name in result.stdout.splitlines()[1]
    assert result.stderr == ""  # no bar and no warning in a log file


def toy(kind):
    return ["--env-id", "toy_envs:Toy-v0", "--env-kwargs", f'{{"kind": "{kind}"}}']


BAD_INPUT = [
    (["--env-id", "CartPole-v1"], "Discrete"),
    (toy("Integers"), "continuous"),
    (toy("Unbounded"), "unbounded"),
    (toy("NearlyUnbounded"), "unbounded"),
    (["--env-id", "Hoper-v4"], "Did you mean"),
    (["--env-id", "Hopper-v2"], "v4 or v5"),
    (["--env-id", "no_such_module:Thing-v0"], "no_such_module"),
    (["--env-kwargs", "{mass: 2}"], "not a JSON object"),
    (["--env-kwargs", "[2]"], "JSON object"),
    (["--env-kwargs", '{"mass": 2}'], "mass"),
    (["--gamma", "1.5"], "--gamma"),
    (["--learning-rate", "nan"], "--learning-rate"),
    (["--batch-size", "0"], "--batch-size"),
    (["--total-timesteps", "1.5"], "--total-timesteps"),
    (["--seed", "-1"], "--seed"),
    (["--device", "cuda:99"], "--device"),
    (["--buffer-size", "1e12"], "--buffer-size"),
    *([] if torch.cuda.is_available() else [(["--device", "cuda"], "--device")]),
    *([] if importlib.util.find_spec("Box2D") else [(["--env-id", "BipedalWalker-v3"], "box2d")]),
]


def refusal(script, monkeypatch, words):
    monkeypatch.setattr(sys, "argv", [script.__file__, *words])
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(script.__file__, run_name="__main__")
    return stop.value.code


def test_bad_input_is_refused_in_one_line(script, tmp_path, monkeypatch):
    expectile = [(["--expectile", "0"], "--expectile")] if hasattr(script.Args, "expectile") else []
    for words, cause in BAD_INPUT + expectile:
        message = refusal(script, monkeypatch, words)
        assert cause in message and "\n" not in message
    assert not list(tmp_path.iterdir())


def test_a_refusal_is_all_that_reaches_standard_error():
    assert run("td3.py", "--env-id", "Hopper-v2", status=1).stderr.count("\n") == 1


def test_compiling_without_a_compiler_is_refused_in_one_line(tmp_path):
    variables = {
        "CXX": "no-such-compiler",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
        "WARM_START": "",
    }
    (line,) = run("td3.py", *flags(**TINY), "--compile", status=1, **variables).stderr.splitlines()
    assert "recording the update failed" in line and "C++ compiler" in line


def test_an_error_in_the_users_environment_keeps_its_traceback():
    assert "len(None)" in run("td3.py", *toy("Broken"), status=1).stderr


def test_the_users_module_is_found_in_the_current_folder(tmp_path):
    shutil.copy(ROOT / "tests/toy_envs.py", tmp_path / "mine.py")
    assert "Finished" in run("td3.py", *flags(**TINY | {"env_id": "mine:Toy-v0"})).stdout


def test_evaluation_does_not_shift_training(script, stateful_settings):
    plain = train(script, "plain", **stateful_settings)
    evaluated = train(script, "evaluated", eval_frequency=25, **stateful_settings)
    assert torch.equal(weights(plain), weights(evaluated))
    assert len(column(evaluated, "eval/episodic_return")) == 4


CHANGES = {
    "learning_rate": 1e-3,
    "buffer_size": 40,
    "gamma": 0.5,
    "tau": 0.1,
    "batch_size": 8,
    "hidden_size": 8,
    "learning_starts": 31,
    "exploration_noise": 0.3,
    "policy_noise": 0.1,
    "noise_clip": 0.05,
    "policy_frequency": 3,
    "critic_target": "average",
    "expectile": 0.7,
    "bandit_learning_rate": 1.0,
    "epsilon_start": 0.1,
    "epsilon_decay": 0.5,
    "epsilon_reset_episodes": 1,
    "actor_objective": "mean",
    "seed": 2,
    "max_episode_steps": 4,
    "precision": "bf16",
}


def test_every_hyperparameter_changes_the_weights(script):
    base = {"max_episode_steps": 2, "total_timesteps": 150 if script is be_td3 else 70}  # its bandit is slow
    unchanged = weights(train(script, "base", **base))
    names = [field.name for field in dataclasses.fields(script.Hyperparameters)]
    for name in [*names, "seed", "max_episode_steps", "precision"]:
        changed = weights(train(script, name, **base | {name: CHANGES[name]}))
        assert not torch.equal(changed, unchanged), name


@one_script
def test_numpy_and_float_counts_are_accepted(script):
    odd = train(script, "odd", seed=np.int64(1), total_timesteps=1.2e2, gamma=np.float64(0.99))
    assert torch.equal(weights(odd), weights(train(script, "plain")))


@pytest.mark.parametrize(("name", "value"), [("actor_objective", "Bandit"), ("precision", "bfloat16")])
def test_a_misspelt_choice_is_refused_by_name(name, value):
    with pytest.raises(be_td3.RunError, match=f"--{name.replace('_', '-')} must be one of .* not {value}"):
        train(be_td3, "run", **{name: value})


def test_a_buffer_that_would_outgrow_the_memory_is_refused(script, monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 25_000, "SC_PAGE_SIZE": 4000}.get)
    with pytest.raises(script.RunError, match="--buffer-size needs 0.2 GB of 0.1 GB"):
        train(script, "run", buffer_size=10_000_000)  # five float32 values a row


def test_a_driver_that_is_too_old_is_named(script, monkeypatch):
    def start_cuda():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start_cuda)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.cuda._lazy_init())
    with pytest.raises(script.RunError, match="CUDA is not usable.*driver"):
        train(script, "run", device="cuda")


def test_a_whole_script_runs_in_a_notebook_cell(script, monkeypatch):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    exec((ROOT / f"{script.__name__}.py").read_text("utf-8"), vars(notebook))
    assert torch.equal(weights(train(notebook, "cell")), weights(train(script, "file")))
