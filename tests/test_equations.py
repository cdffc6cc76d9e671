"""The paper's equations, against values worked out by hand."""

import numpy as np
import pytest
import torch
from helpers import checkpoint, make_learner, parameters, train

import be_td3
import expd3
import expddpg
import td3
import td3_ablation


def make_batch(rewards, terminated=None):
    reward = torch.tensor(rewards)[:, None]
    done = torch.tensor(terminated or [0.0] * len(rewards))[:, None]
    size = len(rewards)
    return td3.Batch(torch.ones(size, 3), torch.zeros(size, 2), torch.ones(size, 3), reward, done)


def make_constant(networks, *values):
    networks = networks if isinstance(networks, torch.nn.ModuleList) else [networks]
    for network, value in zip(networks, values, strict=True):
        network.layers[-1].weight.data.zero_()
        network.layers[-1].bias.data.fill_(value)


def target_critics(agent):
    return agent.target_critics if hasattr(agent, "critics") else agent.target_critic


@pytest.mark.parametrize(
    ("script", "settings", "switch", "values", "next_value"),
    [
        (td3, {}, False, (2, 6), 2),
        (td3, {}, False, (6, 2), 2),
        (td3_ablation, {"critic_target": "min"}, False, (6, 2), 2),
        (td3_ablation, {}, False, (2, 6), 6),
        (td3_ablation, {"critic_target": "average"}, False, (2, 6), 4),
        (td3_ablation, {"critic_target": "random"}, True, (2, 6), 2),
        (td3_ablation, {"critic_target": "random"}, False, (2, 6), 6),
        (be_td3, {}, False, (6, 2), 2),
        (be_td3, {}, True, (2, 6), 6),
        (expd3, {}, False, (6,), 6),
        (expddpg, {}, False, (6,), 6),
    ],
)
def test_target_rules(script, settings, switch, values, next_value):
    _, agent, _, _ = make_learner(script, gamma=0.5, **settings)
    make_constant(target_critics(agent), *values)
    for buffer in agent.buffers():
        buffer.fill_(switch)
    target = agent.td_target(make_batch([1.0, 3.0], terminated=[0.0, 1.0]))
    assert target.tolist() == [[1 + 0.5 * next_value], [3]]


def test_loss_of_four_distinct_rewards_has_no_broadcast(script):
    _, agent, _, _ = make_learner(script)
    batch = make_batch([0.0, 1.0, 3.0, 6.0], terminated=[1.0] * 4)
    batch.action[:, 0] = torch.tensor([0.0, 0.25, 0.5, 1.0])
    twins = hasattr(agent, "critics")
    for critic in agent.critics if twins else [agent.critic]:  # Q = 4 a₀ = 0, 1, 2, 4, shifted by 1/2
        for layer in critic.layers[::2]:
            layer.weight.data.zero_(), layer.bias.data.zero_()
        critic.layers[0].weight.data[0, 3] = 4
        critic.layers[2].weight.data[0, 0] = critic.layers[4].weight.data[0, 0] = 1
        critic.layers[4].bias.data.fill_(0.5)
    # y - Q = -1/2, -1/2, 1/2, 3/2. With λ = 1/3, Q > y weighs 1 and the other side 1/2.
    expected = 2 * (0.25 + 0.25 + 0.25 + 2.25) / 4 if twins else (0.25 + 0.25 + 0.125 + 1.125) / 4
    assert agent.update_critic(batch).item() == pytest.approx(expected)


@pytest.mark.parametrize("script", [expd3, expddpg])
@pytest.mark.parametrize(("expectile", "above", "below"), [(0.2, 4, 1), (0.5, 4, 4), (0.8, 1, 4)])
def test_expectile_loss(script, expectile, above, below):
    zero, two = torch.tensor([[0.0]]), torch.tensor([[2.0]])
    assert script.expectile_loss(two, zero, expectile).item() == pytest.approx(above)
    assert script.expectile_loss(zero, two, expectile).item() == pytest.approx(below)


@pytest.mark.parametrize("script", [expd3, expddpg])
def test_half_expectile_is_squared_error(script):
    q, target = torch.randn(2, 64, 1, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(script.expectile_loss(q, target, 0.5), ((q - target) ** 2).mean())


@pytest.mark.parametrize(
    ("objective", "arm", "value"), [("q1", 1, 2), ("mean", 0, 4), ("bandit", 0, 2), ("bandit", 1, 6)]
)
def test_actor_objectives(objective, arm, value):
    _, agent, _, _ = make_learner(be_td3, actor_objective=objective)
    make_constant(agent.critics, 2, 6)
    agent.arm.fill_(arm)
    assert agent.update_actor(make_batch([0.0])).item() == -value


def test_each_row_and_dimension_gets_its_own_clipped_smoothing_noise(script):
    _, agent, _, _ = make_learner(script)
    make_constant(agent.target_actor, 0)
    seen = []
    critic = agent.target_critics[0] if hasattr(agent, "critics") else agent.target_critic
    critic.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    agent.td_target(make_batch([0.0] * 5000))
    (noise,) = seen
    if script is expddpg:
        assert not noise.any()
    else:
        assert noise.abs().max() == 0.5
        assert noise.std(dim=0).tolist() == pytest.approx([0.198, 0.198], abs=0.01)  # N(0, 0.2) cut at 2.5σ
        assert abs(torch.corrcoef(noise.T)[0, 1]) < 0.05


def test_polyak_averaging(script):
    _, agent, _, _ = make_learner(script, tau=0.25)
    for name, weight in agent.named_parameters():
        weight.data.fill_(1 if name.startswith("target") else 5)
    agent.update_targets()
    for name, weight in agent.named_parameters():
        assert (weight == (2 if name.startswith("target") else 5)).all()


def test_actor_step_leaves_everything_else_alone(script):
    _, agent, buffer, _ = make_learner(script)
    before = parameters(agent).clone()
    agent.update_actor(buffer.sample(8))
    actor_size = len(parameters(agent.actor))
    changed = parameters(agent) != before
    assert changed[:actor_size].any() and not changed[actor_size:].any()


def test_delay_counts_updates(script, tmp_path):
    settings = {} if script is expddpg else {"policy_frequency": 3}
    saved = checkpoint(train(script, tmp_path, learning_starts=31, total_timesteps=42, **settings))
    assert saved["critic_optimizer"]["state"][0]["step"] == 11
    assert saved["actor_optimizer"]["state"][0]["step"] == (11 if script is expddpg else 3)


def test_bandit_values_and_epsilon_schedule():
    hp = be_td3.Hyperparameters(epsilon_decay=0.5, epsilon_reset_episodes=3)
    bandit, logged = be_td3.BiasBandit(hp, seed=0), []
    for bandit.arm, episode_return in [(0, 8), (1, 4), (0, 10), (1, -3), (1, 0)]:
        logged.append(bandit.update(episode_return))
    assert [row["bandit/epsilon"] for row in logged] == [0.9, 0.45, 0.225, 0.9, 0.45]
    assert [row["bandit/value_min"] for row in logged] == [2, 2, 4, 4, 4]
    assert [row["bandit/value_max"] for row in logged] == [0, 1, 1, 0, 0]


def test_epsilon_is_never_reset_with_a_period_of_zero():
    bandit = be_td3.BiasBandit(be_td3.Hyperparameters(epsilon_reset_episodes=0), seed=0)
    for _ in range(1600):
        bandit.update(0)
    assert bandit.epsilon == pytest.approx(0.9 * 0.99**1600)


@pytest.mark.parametrize(
    ("values", "epsilon", "max_share"),
    [([1, 0], 0, 0), ([0, 1], 0.4, 0.8), ([1, 1], 0, 0.5), ([1, 0], 1, 0.5)],
)
def test_bandit_choice(values, epsilon, max_share):
    bandit = be_td3.BiasBandit(be_td3.Hyperparameters(epsilon_start=epsilon), seed=0)
    bandit.values = values
    assert np.mean([bandit.choose() for _ in range(4000)]) == pytest.approx(max_share, abs=0.03)


def test_buffer_samples_its_newest_rows_evenly(script):
    buffer = script.ReplayBuffer(1, 1, capacity=4)
    torch.manual_seed(0)
    for added, expected in [(range(3), [1 / 3] * 3), (range(3, 6), [0, 0, 0.25, 0.25, 0.25, 0.25])]:
        for reward in added:
            buffer.add(np.zeros(1), np.zeros(1), np.zeros(1), reward, False)
        shares = buffer.sample(10_000).reward.flatten().long().bincount() / 10_000
        assert shares.tolist() == pytest.approx(expected, abs=0.02)
