"""Small tasks with known answers, through the real training loop."""

import numpy as np
import pytest
import torch
import toy_envs
from helpers import column, rows, stored_transitions, train

import expd3
import expddpg
import td3

QUICK = {"learning_rate": 3e-3, "tau": 0.5, "eval_episodes": 1}


def last(run_dir, name):
    return column(run_dir, name)[-1]


def test_a_time_limit_does_not_stop_bootstrapping(script, tmp_path):
    settings = {"gamma": 0.9, "max_episode_steps": 5, "total_timesteps": 800, "eval_frequency": 800}
    train(script, tmp_path, "Endless", **QUICK, **settings)
    assert last(tmp_path, "eval/episodic_return") == 5
    assert last(tmp_path, "eval/mc_return") == pytest.approx(10 * (1 - 0.9**44))  # 0.9⁴⁴ < 1% < 0.9⁴³
    q_estimate = last(tmp_path, "eval/q_estimate")
    assert q_estimate == pytest.approx(10, abs=0.4)
    assert last(tmp_path, "eval/q_bias") == q_estimate - last(tmp_path, "eval/mc_return")


def test_termination_stops_bootstrapping(script, tmp_path):
    train(script, tmp_path, "OneStep", gamma=0.9, total_timesteps=300, eval_frequency=300, **QUICK)
    assert last(tmp_path, "eval/mc_return") == 1
    assert last(tmp_path, "eval/q_estimate") == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("kind", "gamma"), [("SelfTruncating", 0.9), ("Endless", 1.0), ("Endless", 0.99999)])
def test_a_monte_carlo_return_that_would_be_wrong_is_left_out(script, tmp_path, kind, gamma):
    train(script, tmp_path, kind, gamma=gamma, total_timesteps=10, eval_frequency=10)
    assert set(rows(tmp_path)[-1]) == {"global_step", "eval/episodic_return", "eval/q_estimate"}


def test_no_transition_spans_two_episodes(script, tmp_path):
    train(script, tmp_path, "Counter", max_episode_steps=5)
    observation, _, next_observation, _, terminated = stored_transitions(tmp_path).T
    assert len(observation) == 120
    assert torch.equal(next_observation, observation + 1)
    assert set(next_observation[terminated == 1].tolist()) == {3}
    assert set(column(tmp_path, "charts/episodic_length")) == {3, 5}


@pytest.mark.parametrize("script", [td3, expddpg])  # test_family.py ties the others' actions to these
def test_uneven_action_bounds(script, tmp_path, monkeypatch):
    actions, outcome = [], toy_envs.Uneven.outcome  # the environment itself asserts the bounds
    monkeypatch.setattr(toy_envs.Uneven, "outcome", lambda env, a: (actions.append(a), outcome(env, a))[1])
    settings = {"learning_starts": 400, "total_timesteps": 1500, "hidden_size": 64, "batch_size": 64}
    train(script, tmp_path, "Uneven", learning_rate=1e-3, buffer_size=2000, **settings)
    errors = (np.array(actions) - toy_envs.Uneven.best) / toy_envs.Uneven.width
    assert np.ptp(errors[:400], axis=0) == pytest.approx([1, 1, 1], abs=0.03)
    assert errors[-200:].mean(axis=0) == pytest.approx([0, 0, 0], abs=0.1)
    # σ = 0.1 on [-1, 1] is 5% of each width. Differences remove the policy's slow drift.
    assert np.diff(errors[-400:], axis=0).std(axis=0) / 2**0.5 == pytest.approx([0.05] * 3, abs=0.01)


@pytest.mark.parametrize("script", [expd3, expddpg])
@pytest.mark.parametrize("expectile", [0.2, 0.5, 0.8])
def test_expectile_critic_of_a_coin_flip(script, tmp_path, expectile):
    settings = {"learning_starts": 2000, "total_timesteps": 2400, "buffer_size": 2400, "batch_size": 256}
    train(script, tmp_path, "Coin", expectile=expectile, learning_rate=2e-3, eval_frequency=2400, **settings)
    assert last(tmp_path, "eval/q_estimate") == pytest.approx(2 * expectile - 1, abs=0.1)


def test_learns_to_hold_a_point_still(script, tmp_path):
    settings = {"learning_starts": 300, "total_timesteps": 1200, "hidden_size": 32, "batch_size": 64}
    train(script, tmp_path, "Drift", learning_rate=2e-3, gamma=0.8, tau=0.05, eval_frequency=300, **settings)
    untrained, *_, trained = column(tmp_path, "eval/episodic_return")
    assert untrained < -2.5 and trained > -1  # doing nothing scores about -4.4, and the best policy -0.2
