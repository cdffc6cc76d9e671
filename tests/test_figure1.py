import pandas as pd
import pytest
from figure1 import measure
from helpers import run, train
from PIL import Image

import td3


def test_the_first_action_is_forced_and_the_policy_plays_on(tmp_path):
    train(td3, tmp_path, "Meddling", gamma=0.5)  # the reward is the action
    low, middle, high = measure(tmp_path, step=120, actions=3)["mc_return"]
    assert (middle - low, high - middle) == pytest.approx((1, 1))
    assert middle != 0


def test_the_command_line_trains_draws_and_redraws():
    small = ["--learning-starts", "50", "--hidden-size", "16", "--batch-size", "16"]
    run("experiments/figure1.py", "--steps", "60", "100", "--actions", "3", "--out", "first", "--", *small)
    table = pd.read_csv("first/figure1.csv")
    assert len(table) == 2 * 2 * 3 and set(table["action"]) == {-3, 0, 3}
    assert table["mc_return"].between(1, 100).all()  # the reward is 1 a step, and γ is 0.99
    run("experiments/figure1.py", "--from-csv", "first/figure1.csv", "--out", "second")
    assert Image.open("first/figure1.png").size == Image.open("second/figure1.png").size
