"""TD3's updates, and a whole run, against an independent implementation."""

import gymnasium as gym
import numpy as np
import torch
from helpers import make_learner, parameters, stored_transitions, train, weights
from stable_baselines3 import TD3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

import td3


class Spaces(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (3,))
    action_space = gym.spaces.Box(-1, 1, (2,))


def copy_weights(agent, peer):
    """Returns each of our networks beside the peer's."""
    pairs = [
        (agent.actor, peer.actor),
        (agent.critics, peer.critic),
        (agent.target_actor, peer.actor_target),
        (agent.target_critics, peer.critic_target),
    ]
    for ours, theirs in pairs:
        torch.nn.utils.vector_to_parameters(parameters(ours).clone(), theirs.parameters())
    return pairs


def test_updates_match_from_the_same_weights_batches_and_noise():
    _, agent, buffer, _ = make_learner(td3, learning_rate=3e-3, tau=0.1)
    peer = TD3("MlpPolicy", Spaces(), 3e-3, tau=0.1, policy_kwargs={"net_arch": [16, 16]}, device="cpu")
    peer.set_logger(Logger(None, []))
    pairs = copy_weights(agent, peer)
    initial = [parameters(ours).clone() for ours, _ in pairs]

    for step in range(1, 21):
        batch = buffer.sample(32)
        s, a, next_s, reward, terminated = (tensor.contiguous() for tensor in batch)
        samples = ReplayBufferSamples(s, a, next_s, terminated, reward)
        peer.replay_buffer.sample = lambda *_, samples=samples, **__: samples
        torch.manual_seed(step)
        peer.train(gradient_steps=1, batch_size=32)
        torch.manual_seed(step)
        agent.update_critic(td3.Batch(s, a, next_s, reward, terminated))
        if step % 2 == 0:
            agent.update_actor(batch)
            agent.update_targets()
        for ours, theirs in pairs:
            torch.testing.assert_close(parameters(ours), parameters(theirs), atol=1e-5, rtol=0)
    for (ours, _), before in zip(pairs, initial, strict=True):
        assert (parameters(ours) - before).abs().max() > 1e-3


def test_a_run_on_walker2d_matches_from_the_same_random_numbers(monkeypatch):
    """The peer keeps its own simulator, loop and buffer, and its defaults for γ, τ, σ̃, c and the delay."""
    warm_up, steps, limit, width = 100, 200, 20, 64
    seeds, generators, reset, begin_step = [], [], td3.Environment.reset, td3.Run.begin_step
    monkeypatch.setattr(td3.Environment, "reset", lambda env, seed: seeds.append(seed) or reset(env, seed))
    monkeypatch.setattr(
        td3.Run, "begin_step", lambda run: generators.append(torch.get_rng_state()) or begin_step(run)
    )
    sizes = {"learning_starts": warm_up, "total_timesteps": steps, "hidden_size": width, "batch_size": 256}
    run_dir = train(td3, "run", env_id="Walker2d-v4", max_episode_steps=limit, seed=1, **sizes)

    class SameStarts(gym.Wrapper):
        def reset(self, **_):
            return self.env.reset(seed=seeds.pop(0) if seeds else None)

    def random_action():
        torch.set_rng_state(generators.pop(0))
        return torch.empty(6).uniform_(-1, 1).numpy()

    def exploration_noise():
        if peer.num_timesteps < warm_up:
            return 0  # the peer would add noise to its random actions too
        torch.set_rng_state(generators.pop(0))
        return 0.1 * torch.randn(6).numpy()

    def sample(batch_size, env):
        earlier_rows = peer.replay_buffer.pos - 1  # our update comes before its step's transition is stored
        return peer.replay_buffer._get_samples((torch.randint(2**62, (batch_size,)) % earlier_rows).numpy())

    env = SameStarts(gym.make("Walker2d-v4", max_episode_steps=limit))
    peer = TD3(
        "MlpPolicy", env, 3e-4, steps + 1, warm_up, policy_kwargs={"net_arch": [width] * 2}, device="cpu"
    )
    exploration_noise.reset = lambda: None
    peer.action_space.sample, peer.action_noise = random_action, exploration_noise
    peer.replay_buffer.sample = sample
    torch.manual_seed(1)
    pairs = copy_weights(td3.Agent(17, 6, td3.Args(hidden_size=width)), peer)
    initial = torch.cat([parameters(theirs) for _, theirs in pairs])
    peer.learn(steps)

    stored = peer.replay_buffer
    fell, timed_out = stored.dones * (1 - stored.timeouts), stored.timeouts
    fields = [stored.observations, stored.actions, stored.next_observations, stored.rewards, fell]
    transitions = np.hstack([field[:steps].reshape(steps, -1) for field in fields])
    assert fell.any() and timed_out.any()
    np.testing.assert_allclose(stored_transitions(run_dir), transitions, atol=1e-2)
    final = torch.cat([parameters(theirs) for _, theirs in pairs])
    assert (weights(run_dir) - final).norm() < 0.02 * (final - initial).norm()
