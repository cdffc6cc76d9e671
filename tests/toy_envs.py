"""Small environments with known answers. Use them as `toy_envs:Toy-v0`, with `kind` in the kwargs."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Base(gym.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        reward, terminated = self.outcome(action)
        return self.observe(), reward, terminated, self.truncated(), {}

    def observe(self):
        return np.ones(1, np.float32)

    def outcome(self, action):
        return 1.0, False

    def truncated(self):
        return False


class Endless(Base):
    pass


class OneStep(Base):
    def outcome(self, action):
        return 1.0, True


class SelfTruncating(Base):
    def truncated(self):
        return self.time >= 5


class Coin(Base):
    def outcome(self, action):
        return float(self.np_random.choice([-1, 1])), True


class Counter(Base):
    """Observes the step count, and terminates at step 3 in about half of the episodes."""

    def observe(self):
        return np.array([self.time], np.float32)

    def outcome(self, action):
        return 0.0, self.time == 3 and bool(self.np_random.random() < 0.5)


class Meddling(Counter):
    """Reuses one observation array, and overwrites the action after paying it out as the reward."""

    shared = np.zeros(1, np.float32)

    def observe(self):
        self.shared[:] = self.time
        return self.shared

    def outcome(self, action):
        reward = float(action[0])
        action[:] = 99
        return reward, False


class Uneven(Base):
    action_space = spaces.Box(np.float32([-0.4, 0, 10]), np.float32([0.4, 1, 20]))
    best = np.array([0.2, 0.25, 13])
    width = np.array([0.8, 1, 10])

    def outcome(self, action):
        return -10 * float((((action - self.best) / self.width) ** 2).sum()), True


class Drift(Base):
    """A point that the action pushes, rewarded for staying near zero. Episodes vary in length."""

    def observe(self):
        if self.time == 0:
            self.position = self.np_random.uniform(-1, 1)
        return np.array([self.position], np.float32)

    def outcome(self, action):
        self.position += 0.5 * float(action[0]) + self.np_random.normal(0, 0.01)
        return -abs(self.position), bool(self.np_random.random() < 0.03)


class Eventful(Drift):
    """Drift, except that $TOY_EVENT, such as `SIGTERM@70`, strikes at that step of this instance."""

    steps = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        event, _, step = os.environ.get("TOY_EVENT", "@0").partition("@")
        if self.steps == int(step):
            for name in event.split("+"):
                if name.startswith("SIG"):
                    signal.raise_signal(getattr(signal, name))
            observation = observation * np.float32({"nan-observation": np.nan}.get(event, 1))
            reward = {"inf-reward": np.inf, "huge-reward": 1e30}.get(event, reward)
        return observation, reward, *rest


class Slow(Drift):
    def outcome(self, action):
        time.sleep(float(os.environ.get("TOY_DELAY", 0)))
        return super().outcome(action)


class Float64(Base):
    observation_space = spaces.Box(-1, 1, (2, 3), np.float64)
    action_space = spaces.Box(-0.1, 0.3, (2, 2), np.float64)

    def observe(self):
        return self.np_random.uniform(-1, 1, (2, 3))

    def outcome(self, action):
        assert (action.dtype, action.shape) == (np.float64, (2, 2))
        return np.float32(action.sum()), np.False_


class Dictionary(Base):
    observation_space = spaces.Dict(position=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3))
    action_space = spaces.Box(np.float32([-1, 0.7]), np.float32([1, 0.7]))

    def observe(self):
        return {"position": np.zeros(2, np.float32), "gear": self.time % 3}

    def outcome(self, action):
        assert action.dtype == np.float32 and action[1] == np.float32(0.7)
        return action[:1].copy(), False


class Scalar(Base):
    action_space = spaces.Box(-2, 2, ())


class Unbounded(Base):
    action_space = spaces.Box(-np.inf, np.inf, (1,))


class NearlyUnbounded(Base):
    action_space = spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (1,))


class Integers(Base):
    action_space = spaces.Box(0, 5, (1,), np.int64)


class Broken(Base):
    def __init__(self):
        len(None)


def make(kind="Drift"):
    return globals()[kind]()


gym.register("Toy-v0", make, max_episode_steps=10)
gym.register("team/Limitless-v0", make)
