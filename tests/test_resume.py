"""No saved work is lost, and a continued run is the run that was never stopped."""

import errno
import fcntl
import json
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import (
    ROOT,
    SCRIPTS,
    TINY,
    assert_resumes_exactly,
    assert_same_run,
    checkpoint,
    column,
    flags,
    one_script,
    run,
    snapshot,
    start,
    stored_transitions,
    train,
    weights,
)

import be_td3
import expd3
import td3

EVENTFUL = TINY | {"env_kwargs": '{"kind": "Eventful"}'}


@pytest.mark.parametrize(
    ("script", "name", "step"),
    [
        ("be_td3", "SIGINT", 13),
        ("be_td3", "SIGUSR2", 100),
        ("be_td3", "SIGHUP", 30),
        ("be_td3", "SIGUSR1", 31),
        *((script, "SIGTERM", 75) for script in SCRIPTS),
    ],
    indirect=["script"],
)
def test_a_signal_saves_and_the_run_continues_exactly(
    script, stateful_settings, tmp_path, monkeypatch, name, step
):
    settings = stateful_settings | {"buffer_size": 50, "total_timesteps": 200, "eval_frequency": 100}
    settings |= {"gamma": 0.5, "eval_episodes": 2}  # short evaluations never reach the event
    whole = train(script, tmp_path / "whole", "Eventful", **settings)
    monkeypatch.setenv("TOY_EVENT", f"{name}@{step}")
    with pytest.raises(SystemExit) as stop:
        train(script, tmp_path / "parts", "Eventful", **settings)
    assert stop.value.code == 128 + getattr(signal, name)
    assert checkpoint(tmp_path / "parts")["step"] == step
    monkeypatch.delenv("TOY_EVENT")
    assert_same_run(train(script, tmp_path / "parts", "Eventful", **settings), whole)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@one_script
def test_a_signal_does_not_wait_for_an_evaluation(script, monkeypatch):
    settings = {"eval_frequency": 50, "eval_episodes": 1}
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        evaluate = script.evaluate
        patch.setattr(script, "evaluate", lambda *a: signal.raise_signal(signal.SIGINT) or evaluate(*a))
        train(script, "parts", **settings)
    assert not column(Path("parts"), "eval/episodic_return")
    assert_same_run(train(script, "parts", **settings), train(script, "whole", **settings))


def test_extending_at_every_step_changes_nothing(script, stateful_settings, tmp_path):
    settings = stateful_settings | {"learning_starts": 4, "buffer_size": 9, "max_episode_steps": 3}
    settings |= {"eval_frequency": 6, "eval_episodes": 1, "gamma": 0.5}
    for steps in range(1, 21):
        train(script, tmp_path / "parts", total_timesteps=steps, **settings)
    assert_same_run(tmp_path / "parts", train(script, tmp_path / "whole", total_timesteps=20, **settings))


@one_script
def test_sigkill_during_a_later_save(script, stateful_settings, tmp_path):
    settings = stateful_settings | {"total_timesteps": 120}
    train(script, tmp_path / "parts", **settings | {"total_timesteps": 55})
    killer = tmp_path / "killer.py"
    killer.write_text(
        "import os, runpy, signal, sys, torch\n"
        "def save(state, file):\n"
        "    file.write(b'half a checkpoint'), file.flush(), os.kill(os.getpid(), signal.SIGKILL)\n"
        "torch.save = save\n"
        "runpy.run_path(sys.argv.pop(1), run_name='__main__')\n"
    )
    run(killer, script.__file__, *flags(**TINY | settings, run_dir="parts"), status=-signal.SIGKILL)
    assert column(tmp_path / "parts", "global_step")[-1] >= 100  # rows past the checkpoint were logged
    assert_same_run(
        train(script, tmp_path / "parts", **settings), train(script, tmp_path / "whole", **settings)
    )


@pytest.mark.parametrize(("event", "seconds"), [("SIGKILL", 600), ("SIGKILL", 0), ("SIGINT+SIGINT", 0)])
def test_sudden_death_with_and_without_a_checkpoint(tmp_path, event, seconds):
    words = flags(**EVENTFUL, run_dir="parts", checkpoint_seconds=seconds)
    run("be_td3.py", *words, TOY_EVENT=f"{event}@27", status=-getattr(signal, event.split("+")[0]))
    assert (tmp_path / "parts/checkpoint.pt").exists() == (seconds == 0)
    assert_same_run(train(be_td3, "parts", "Eventful"), train(be_td3, "whole", "Eventful"))


@pytest.mark.parametrize("name", ["agent.pt", "config.json"])
def test_death_between_the_files_of_the_last_save(tmp_path, monkeypatch, name):
    train(td3, "parts", total_timesteps=60)
    write_whole = td3.Run.write

    def die(directory, file, write):
        if file == name and checkpoint(directory.path)["step"] == 120:
            raise KeyboardInterrupt
        write_whole(directory, file, write)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(td3.Run, "write", die)
        train(td3, "parts")
    assert_same_run(train(td3, "parts"), train(td3, "whole"))


def test_the_printed_command_continues_the_run(tmp_path):
    stopped = run("be_td3.py", *flags(**EVENTFUL), TOY_EVENT="SIGTERM@77", status=143)
    command = shlex.split(stopped.stdout.splitlines()[-1])
    subprocess.run(command, check=True)
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert_same_run(run_dir, train(be_td3, "whole", "Eventful"))


@one_script
def test_mujoco_resumes_exactly_within_an_episode(script):
    settings = {"env_id": "HalfCheetah-v4", "max_episode_steps": 50}
    train(script, "parts", total_timesteps=83, **settings)
    assert_same_run(train(script, "parts", **settings), train(script, "whole", **settings))


@one_script
def test_a_full_disk_loses_nothing(script, tmp_path, monkeypatch):
    def disk_full(_):
        if (tmp_path / "parts/.checkpoint.pt.draft").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    train(script, "parts", total_timesteps=60)
    with monkeypatch.context() as patch, pytest.raises(script.RunError, match="checkpoint.pt.*No space left"):
        patch.setattr(os, "fsync", disk_full)
        train(script, "parts")
    assert not list(tmp_path.glob("parts/*.draft"))
    assert_same_run(train(script, "parts"), train(script, "whole"))


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ("nan-observation", "step 70: the observation"),
        ("inf-reward", "step 70: the reward"),
        ("huge-reward", "step 100: a loss"),
    ],
)
@one_script
def test_a_non_finite_value_stops_the_run_and_spares_the_checkpoint(script, monkeypatch, event, message):
    run_dir = train(script, "run", "Eventful", total_timesteps=40)
    good = (run_dir / "checkpoint.pt").read_bytes()
    replayed = len((checkpoint(run_dir)["env"] or {}).get("actions", []))
    monkeypatch.setenv("TOY_EVENT", f"{event}@{30 + replayed}")
    with pytest.raises(script.RunError, match=message):
        train(script, "run", "Eventful")
    assert (run_dir / "checkpoint.pt").read_bytes() == good


@one_script
def test_a_finished_run_is_left_alone(script, tmp_path, capsys):
    before = snapshot(train(script, tmp_path))
    for steps in (120, 50):
        assert snapshot(train(script, tmp_path, total_timesteps=steps)) == before
    assert "already has 120 steps" in capsys.readouterr().out


@one_script
def test_a_checkpoint_holds_only_the_filled_rows(script, tmp_path):
    train(script, tmp_path, buffer_size=1_000_000)
    assert len(stored_transitions(tmp_path)) == 120
    assert (tmp_path / "checkpoint.pt").stat().st_size < 200_000  # the whole buffer is 20 MB


def flip_a_stored_bit(path):
    with zipfile.ZipFile(path) as archive:
        largest = max(
            (item for item in archive.infolist() if "/data/" in item.filename), key=lambda i: i.file_size
        )
        payload = archive.read(largest)
    content = bytearray(path.read_bytes())
    content[content.index(payload) + 100] ^= 1
    path.write_bytes(content)


def edit_config(path, **changes):
    config = path.with_name("config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("trap-sprung",)


DAMAGE = {
    "cut short": (
        lambda path: path.write_bytes(path.read_bytes()[:-500]),
        "checkpoint.pt is missing or damaged",
    ),
    "flipped bit": (flip_a_stored_bit, "checkpoint.pt is missing or damaged"),
    "deleted": (lambda path: path.unlink(), "checkpoint.pt is missing"),
    "pickled code": (lambda path: torch.save({"trap": Trap()}, path), "checkpoint.pt is missing or damaged"),
    "bare pickle": (
        lambda path: path.write_bytes(pickle.dumps(Trap())),
        "checkpoint.pt is missing or damaged",
    ),
    "newer checkpoint": (
        lambda path: torch.save(torch.load(path) | {"format_version": 3}, path),
        "newer format",
    ),
    "newer config": (lambda path: edit_config(path, format_version=3), "newer format"),
    "another run's": (lambda path: edit_config(path, run_id="other"), "another run"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@one_script
def test_a_bad_checkpoint_is_refused_and_left_as_it_is(script, tmp_path, damage):
    harm, message = DAMAGE[damage]
    harm(train(script, "run", total_timesteps=35) / "checkpoint.pt")
    before = snapshot(tmp_path)
    with pytest.raises(script.RunError, match=message):
        train(script, "run")
    assert snapshot(tmp_path) == before
    assert not (tmp_path / "trap-sprung").exists()


def test_other_settings_are_refused_by_name(script, tmp_path):
    before = snapshot(train(script, tmp_path, total_timesteps=35))
    for change in [{"seed": 2}, {"gamma": 0.5}, {"env_kwargs": {"kind": "Coin"}}, {"precision": "bf16"}]:
        with pytest.raises(script.RunError, match=f"was run with {flags(**change)[0]} "):
            train(script, tmp_path, **change)
    other = expd3 if script is td3 else td3
    with pytest.raises(other.RunError, match=f"holds a run of {script.__name__}.py"):
        train(other, tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("name", "text"), [("thesis.tex", "x"), ("config.json", "{}"), ("config.json", "[")])
def test_a_folder_with_other_things_is_refused(script, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(script.RunError, match="not empty and holds no run"):
        train(script, tmp_path)
    assert os.listdir(tmp_path) == [name]


def test_a_directory_in_use_is_refused(script, tmp_path):
    with FileLock("run/.lock"), pytest.raises(script.RunError, match="in use"):
        train(script, "run")
    assert set(os.listdir("run")) <= {".lock"}


def test_runs_started_in_the_same_second_get_their_own_directories(script, monkeypatch):
    monkeypatch.setattr(script.time, "strftime", lambda _: "now")
    assert train(script, None, total_timesteps=1) != train(script, None, total_timesteps=1)


def test_runs_where_windows_has_no_such_signal(script, monkeypatch):
    monkeypatch.delattr(signal, "SIGUSR2")
    monkeypatch.delattr(signal, "SIGHUP")
    assert checkpoint(train(script, "run", total_timesteps=35))["step"] == 35


@pytest.mark.parametrize(("name", "kind"), [("format_1", None), ("format_2", "Normalized")])
def test_a_directory_of_each_format_continues(tmp_path, capsys, name, kind):
    shutil.copytree(ROOT / "tests" / name, "run")
    logged, stored = (tmp_path / "run/metrics.jsonl").read_text(), stored_transitions(tmp_path / "run")
    run_dir = train(be_td3, "run", kind, hidden_size=4, total_timesteps=200)
    assert (run_dir / "metrics.jsonl").read_text().startswith(logged)
    assert checkpoint(run_dir)["critic_optimizer"]["state"][0]["step"] == 170
    continued = stored_transitions(run_dir)
    assert len(continued) == 200 and torch.equal(continued[:115], stored)
    assert continued[115, 0] == stored[114, 2] and "note" not in capsys.readouterr().out  # the same episode
    whole = train(be_td3, "whole", kind, hidden_size=4, total_timesteps=200)
    torch.testing.assert_close(weights(run_dir), weights(whole))


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
@one_script
def test_a_file_system_without_locks(script, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert_resumes_exactly(script)


@one_script
def test_a_simulators_exception_saves_the_run_and_reaches_the_user(script, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError, match="the solver failed"):
        patch.setenv("TOY_EVENT", "crash@77")
        train(script, "run", "Eventful")
    saved = stored_transitions(Path("run"))
    assert (checkpoint(Path("run"))["step"], len(saved)) == (77, 76)  # the failed step stored nothing
    run_dir = train(script, "run", "Eventful")
    assert checkpoint(run_dir)["critic_optimizer"]["state"][0]["step"] == 90
    assert torch.equal(stored_transitions(run_dir)[:76], saved)


def test_an_exception_after_divergence_spares_the_checkpoint(script, monkeypatch):
    def diverge_and_fail(agent):
        next(agent.parameters()).data.fill_(torch.nan)
        raise ZeroDivisionError

    good = (train(script, "run", total_timesteps=40) / "checkpoint.pt").read_bytes()
    monkeypatch.setattr(script.Agent, "update_targets", diverge_and_fail)
    with pytest.raises(script.RunError, match="a weight is NaN"):
        train(script, "run")
    assert Path("run/checkpoint.pt").read_bytes() == good


@one_script
def test_ctrl_c_that_also_kills_the_simulators_process(script):
    with pytest.raises(SystemExit) as stop:
        train(script, "run", "Remote")
    assert stop.value.code == 130 and checkpoint(Path("run"))["step"] == 77
    assert checkpoint(train(script, "run", "Remote"))["step"] == 120


@one_script
def test_a_run_under_nohup_outlives_its_terminal(script, monkeypatch):
    monkeypatch.setenv("TOY_EVENT", "SIGHUP@50")
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert checkpoint(train(script, "run", "Eventful"))["step"] == 120
    finally:
        signal.signal(signal.SIGHUP, handler)


def test_ctrl_c_that_also_closes_the_pipe():
    process = start(
        "td3.py", *flags(**EVENTFUL, run_dir="run"), TOY_EVENT="SIGINT@77", PYTHONUNBUFFERED="", WARM_START=""
    )
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 130)
    assert checkpoint(Path("run"))["step"] == 77


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_stop_is_no_crash_to_wandb(monkeypatch, capfd, name):
    import wandb

    codes, finish = [], wandb.Run._finish
    monkeypatch.setattr(
        wandb.Run,
        "_finish",
        lambda run, exit_code=None, **k: (codes.append(exit_code), finish(run, exit_code, **k)),
    )
    monkeypatch.setenv("TOY_EVENT", f"{name}@77")
    with pytest.raises(SystemExit):
        train(td3, "run", "Eventful", track=True)
    assert codes == [0] and "Traceback" not in capfd.readouterr().err
