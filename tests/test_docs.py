"""The manual's examples run, its tables are current, and its flags are the scripts' flags."""

import dataclasses
import math
import re
import sys

import numpy as np
import pytest
import redraw
import replay
import yaml
from helpers import ROOT, train
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

import be_td3
import td3

USAGE = (ROOT / "docs/usage.md").read_text(encoding="utf-8")
TRAINED_POLICY, OWN_LOOP = re.findall(r"```python\n(.*?)```", USAGE, re.DOTALL)
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_example_loop_trains():
    exec(OWN_LOOP, names := {})
    names["settings"].close()
    assert names["bandit"].episodes > 0
    assert math.isfinite(names["critic_loss"])


@pytest.mark.parametrize("kind", [None, "Dictionary", "Normalized", "Uneven"])
def test_the_trained_policy_scores_what_replay_does(capsys, kind):
    run_dir = train(be_td3, "runs/hopper", kind, **{} if kind else {"env_id": "Hopper-v4"})
    replay.replay(run_dir, episodes=1)
    replayed = float(re.search(r"^return (\S+) ±", capsys.readouterr().out, re.MULTILINE)[1])
    seed = int(np.random.default_rng([1, 1]).integers(2**31))
    exec(TRAINED_POLICY.replace("seed=0", f"seed={seed}"), names := {})
    assert float(capsys.readouterr().out) == pytest.approx(replayed, abs=0.01)

    real, by_hand = names["env"].env, 0.0
    names["observation"], _ = real.reset(seed=seed)
    for _ in names["env"].rewards:
        names["observation"], reward, *_ = real.step(eval(re.search(r"`(env\.scale.*?)`", USAGE)[1], names))
        by_hand += np.asarray(reward).item()
    assert by_hand == pytest.approx(replayed, abs=0.01)


def test_the_flags_of_the_wandb_sweep_parse(monkeypatch):
    sweep = yaml.safe_load(re.search(r"```yaml\n(.*?)```", USAGE, re.DOTALL)[1])
    chosen = {
        name: {"value": it.get("value") or it["values"][-1]} for name, it in sweep["parameters"].items()
    }
    words = create_sweep_command_args({"args": chosen})[sweep["command"][-1].strip("${}")]
    monkeypatch.setattr(sys, "argv", [sweep["program"], *words])
    assert td3.parse_args() == td3.Args(track=True, learning_rate=0.0003, seed=3)


def test_no_figure_or_table_is_stale(capsys):
    redraw.redraw(check=True)
    assert "up to date" in capsys.readouterr().out


def test_a_stale_table_is_caught(monkeypatch):
    monkeypatch.setattr(redraw, "block", lambda *_: "other figures\n")
    monkeypatch.setattr(redraw.plot, "outputs", lambda *_: {})  # drawing is slow, and done above
    with pytest.raises(SystemExit, match="docs/results.md"):
        redraw.redraw(check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        assert (path := page.parent / target if target else page).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], anchor


def test_every_flag_is_documented(script):
    for field in dataclasses.fields(script.Args):
        assert re.search(f"`--(no-)?{field.name.replace('_', '-')}`", USAGE), field.name
