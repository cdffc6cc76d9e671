import ctypes.util
import shutil
from pathlib import Path

import imageio.v2 as imageio
import pandas as pd
import pytest
import torch
from helpers import ROOT, column, run, train
from replay import replay

import be_td3

REPLAY = "experiments/replay.py"


@pytest.mark.parametrize("kind", ["Drift", "Normalized", "Drawing"])
def test_the_score_is_the_runs_last_evaluation(script, tmp_path, capsys, kind):
    train(script, tmp_path, kind, eval_frequency=120, gamma=0.5)
    replay(tmp_path)
    assert f"return {column(tmp_path, 'eval/episodic_return')[-1]:.2f} ±" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["Drift", "Normalized"])
def test_the_actor_alone_scores_as_its_run_did(script, tmp_path, capsys, kind):
    run_dir, copy = train(script, "run", kind, eval_frequency=120, gamma=0.5), tmp_path / "shared/policy"
    replay(run_dir, save_actor=copy)
    assert "critic" in capsys.readouterr().out.split()
    replay(copy)
    printed = capsys.readouterr().out
    assert f"return {column(run_dir, 'eval/episodic_return')[-1]:.2f} ±" in printed
    assert "critic" not in printed.split()
    assert {name.split(".")[0] for name in torch.load(copy / "actor.pt") if "." in name} == {"actor"}
    assert str(run_dir) not in (copy / "config.json").read_text()


def test_saving_an_actor_overwrites_nothing():
    run_dir = train(be_td3, "run")
    before = (run_dir / "config.json").read_bytes()
    with pytest.raises(SystemExit, match="needs a new folder"):
        replay(run_dir, save_actor=run_dir)
    assert (run_dir / "config.json").read_bytes() == before


def test_a_policy_that_reads_its_critic_does_not_play_without_it(monkeypatch):
    replay(train(be_td3, "run"), save_actor=Path("policy"))
    monkeypatch.setattr(be_td3.Agent, "act", lambda agent, s: agent.q_estimate(s, a := agent.actor(s)) * a)
    with pytest.raises(SystemExit, match="the action is NaN"), torch.no_grad():
        replay(Path("policy"))


def test_one_episode_needs_only_one_instance(capsys):
    replay(train(be_td3, "run", "Single"), episodes=1)
    assert "± 0.00" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_a_directory_of_each_format_plays(capsys, name):
    replay(Path(shutil.copytree(ROOT / "tests" / name, "run")))
    assert "at step 115, 10 episodes" in capsys.readouterr().out


@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs libegl1")
@pytest.mark.parametrize("name", ["clip.gif", "a clip.mp4"])
def test_films_without_a_screen(tmp_path, name):
    train(be_td3, "run", env_id="Swimmer-v4", max_episode_steps=8)
    run(REPLAY, "run", "--episodes", "1", "--video", name, "--size", "96", DISPLAY="")
    frames = imageio.mimread(tmp_path / name)
    assert len(frames) == 8 and frames[0].shape[:2] == (96, 96)
    assert (frames[0][..., :3] != frames[-1][..., :3]).any()


def test_says_what_to_install_when_rendering_cannot_start():
    train(be_td3, "run", env_id="Swimmer-v4", max_episode_steps=8)
    result = run(REPLAY, "run", "--episodes", "1", "--video", "clip.gif", status=1, MUJOCO_GL="none-such")
    assert "libegl1" in result.stderr and "Traceback" not in result.stderr


def test_a_folder_with_no_agent_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="holds no saved agent"):
        replay(tmp_path)


@pytest.mark.parametrize("folder", sorted((ROOT / "policies").iterdir()), ids=lambda folder: folder.name)
def test_a_committed_policy_scores_about_what_its_run_did(folder, capsys):
    runs = pd.read_csv(ROOT / "experiments/results/million/curves.csv")
    logged = runs.query("env_id == @folder.name and variant == 'be_td3' and seed == 3")["episodic_return"]
    replay(folder)
    printed = capsys.readouterr().out.split()
    # Another CPU rounds differently, and the simulation amplifies that.
    assert float(printed[printed.index("return") + 1]) == pytest.approx(logged.iloc[-1], rel=0.2)
