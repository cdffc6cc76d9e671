"""The manual's examples run, and its flags are the scripts' flags."""

import dataclasses
import math
import re

import torch
from helpers import ROOT, train

import be_td3

USAGE = (ROOT / "docs/usage.md").read_text(encoding="utf-8")
OWN_LOOP, LOADING = re.findall(r"```python\n(.*?)```", USAGE, re.DOTALL)


def test_the_example_loop_trains():
    names = {}
    torch.set_num_threads(1)
    exec(OWN_LOOP, names)
    assert names["bandit"].episodes > 0
    assert math.isfinite(names["critic_loss"])


def test_the_example_loads_a_saved_agent():
    train(be_td3, "runs/hopper", env_id="Hopper-v4", hidden_size=256, total_timesteps=1)
    names = {}
    exec(LOADING, names)
    assert names["action"].shape == (3,)


def test_every_flag_is_documented(script):
    for field in dataclasses.fields(script.Args):
        assert re.search(f"`--(no-)?{field.name.replace('_', '-')}`", USAGE), field.name
