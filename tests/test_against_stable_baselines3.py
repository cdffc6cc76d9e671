"""Whole TD3 updates, against an independent implementation."""

import gymnasium as gym
import torch
from helpers import make_learner, parameters
from stable_baselines3 import TD3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

import td3


class Spaces(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (3,))
    action_space = gym.spaces.Box(-1, 1, (2,))


def test_updates_match_from_the_same_weights_batches_and_noise():
    _, agent, buffer, _ = make_learner(td3, learning_rate=3e-3, tau=0.1)
    peer = TD3("MlpPolicy", Spaces(), 3e-3, tau=0.1, policy_kwargs={"net_arch": [16, 16]}, device="cpu")
    peer.set_logger(Logger(None, []))
    pairs = [
        (agent.actor, peer.actor),
        (agent.critics, peer.critic),
        (agent.target_actor, peer.actor_target),
        (agent.target_critics, peer.critic_target),
    ]
    for ours, theirs in pairs:
        torch.nn.utils.vector_to_parameters(parameters(ours).clone(), theirs.parameters())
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
