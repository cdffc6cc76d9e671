"""The GPU path. These tests skip where there is no GPU."""

import numpy as np
import pytest
import torch
from helpers import assert_same_run, column, make_learner, parameters, play_out_changes, train

import be_td3

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_graph_equals_eager_as_the_arm_changes_and_rows_arrive(script, stateful_settings):
    _, eager, *eager_rest = make_learner(script, "cuda", **stateful_settings)
    expected = play_out_changes(eager, *eager_rest)
    args, agent, buffer, update = make_learner(script, "cuda", **stateful_settings)
    losses = play_out_changes(agent, buffer, script.accelerate(update, agent, args))
    assert losses == pytest.approx(expected, rel=1e-5)
    assert min(losses[6:]) > 10 * max(losses[:6])
    torch.testing.assert_close(parameters(agent), parameters(eager))


def test_each_replay_draws_fresh_noise(script):
    args, agent, buffer, _ = make_learner(script, "cuda")
    observation = torch.zeros(3, device="cuda")
    for draw in (lambda: agent.act(observation, explore=True), lambda: buffer.sample(32).reward):
        replay = script.accelerate(draw, agent, args)
        assert len({tuple(replay().flatten().tolist()) for _ in range(10)}) == 10


def test_a_whole_run_is_the_same_without_graphs(script, stateful_settings, tmp_path):
    graphs = train(script, tmp_path / "a", device="cuda", **stateful_settings)
    assert_same_run(
        graphs, train(script, tmp_path / "b", device="cuda", cuda_graphs=False, **stateful_settings)
    )


@pytest.mark.parametrize("mode", [{}, {"compile": True}, {"precision": "bf16"}])
def test_resumes_exactly(tmp_path, mode):
    train(be_td3, tmp_path / "parts", device="cuda", total_timesteps=75, **mode)
    parts = train(be_td3, tmp_path / "parts", device="cuda", **mode)
    assert_same_run(parts, train(be_td3, tmp_path / "whole", device="cuda", **mode))


def test_a_run_moves_between_devices(script, tmp_path):
    for steps, device in [(100, "cpu"), (200, "cuda"), (300, "cpu"), (400, "cuda")]:
        train(script, tmp_path, device=device, total_timesteps=steps)
    losses = column(tmp_path, "losses/critic_loss")
    assert len(losses) == 4 and np.isfinite(losses).all()


def test_learns_pendulum(script, tmp_path):
    size = {"hidden_size": 256, "batch_size": 256, "buffer_size": 20_000, "learning_starts": 1000}
    steps = {"total_timesteps": 20_000, "eval_frequency": 5000}
    train(script, tmp_path, env_id="Pendulum-v1", device="cuda", learning_rate=1e-3, **size, **steps)
    assert max(column(tmp_path, "eval/episodic_return")) > -400  # a random policy scores about -1200
