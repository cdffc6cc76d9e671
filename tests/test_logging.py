"""What a run tells its user: the bar, the files and wandb."""

import json
import os
import subprocess
import sys
import types
from contextlib import suppress

import pytest
import torch
from helpers import TINY, column, flags, one_script, rows, train, weights

import be_td3
import td3


def test_config_holds_every_argument(script, tmp_path):
    config = json.loads((train(script, tmp_path, seed=7) / "config.json").read_text())
    assert script.Args(**config["args"]) == script.Args(**TINY, seed=7, run_dir=str(tmp_path))
    assert (config["format_version"], config["script"], config["device"]) == (2, script.__name__, "cpu")
    assert config["versions"]["torch"] == torch.__version__


def test_speed_and_losses_cover_the_last_interval_only(tmp_path, monkeypatch):
    clock = types.SimpleNamespace(now=0.0, strftime=td3.time.strftime)
    clock.perf_counter = lambda: clock.now

    def slow_update(agent, batch):
        clock.now += 0.5
        return torch.tensor(clock.now)

    monkeypatch.setattr(td3, "time", clock)
    monkeypatch.setattr(td3.Agent, "update_critic", slow_update)
    train(td3, tmp_path, learning_starts=1, total_timesteps=200)
    *_, last = (json.loads(line) for line in (tmp_path / "metrics.jsonl").open() if "SPS" in line)
    assert last["charts/SPS"] == 2
    assert last["losses/critic_loss"] == (50 + 99.5) / 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar():
    import pty
    import termios

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    command = [sys.executable, td3.__file__, *flags(**TINY | {"total_timesteps": 200, "eval_frequency": 100})]
    process, shown = subprocess.Popen(command, stderr=terminal), b""
    os.close(terminal)
    with suppress(OSError):  # how Linux says that the program has closed its end
        while part := os.read(screen, 4096):
            shown += part
    assert process.wait() == 0
    warm_up, training = shown.decode().split("training", 1)
    assert "random warm-up" in warm_up and "30/30" in warm_up and "/200" not in warm_up
    assert "30/200 [00:00<?" in training  # the time left owes nothing to the random steps
    assert all(part in training for part in ("200/200", "<00:00", "step/s", "return", "bias"))


@one_script
def test_a_log_file_gets_the_warm_up_and_each_evaluation(script, capsys):
    run_dir = train(script, "run", "OneStep", eval_frequency=40)
    lines = capsys.readouterr().out.splitlines()
    assert lines[2:4] == ["random warm-up until step 30", "training until step 120"]
    biases = zip((40, 80, 120), column(run_dir, "eval/q_bias"), strict=True)
    assert lines[4:7] == [f"step {step}: return 1, bias {bias:+.3g}" for step, bias in biases]


@pytest.mark.parametrize(("steps", "said"), [(20, True), (30, True), (31, False)])
def test_a_run_that_ends_in_its_warm_up_says_so(script, capsys, steps, said):
    train(script, "run", total_timesteps=steps)
    assert ("nothing is learnt" in capsys.readouterr().out) == said


def test_the_callers_own_wandb_run_gets_the_rows_and_stays_open():
    import wandb

    with wandb.init() as own:
        train(td3, "run", track=True)
        assert wandb.run is own and own.summary["global_step"] >= 100


def test_an_offline_wandb_run_holds_the_logged_values(tmp_path):
    run_dir = train(be_td3, tmp_path / "run", track=True)
    (offline,) = run_dir.glob("wandb/offline-run-*")
    for name in ("charts/episodic_return", "bandit/epsilon"):
        command = [sys.executable, "-m", "wandb", "leet", "history", offline, "--keys", name]
        history = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["rows"]
        logged = [(row["global_step"], row[name]) for row in rows(run_dir) if name in row]
        assert logged and [(row["global_step"], row[name]) for row in history] == logged


@one_script
def test_tracking_keeps_the_weights_and_continues_one_wandb_run(script, tmp_path):
    train(script, "tracked", track=True, total_timesteps=60)
    run_dir = train(script, "tracked", track=True)
    run_id = json.loads((run_dir / "config.json").read_text())["run_id"]
    assert {path.name for path in run_dir.glob("wandb/offline-run-*/*.wandb")} == {f"run-{run_id}.wandb"}
    assert torch.equal(weights(run_dir), weights(train(script, "plain")))
