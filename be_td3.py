"""BE-TD3: Bias Exploiting TD3, the paper's Algorithm 1.

Underestimation helps in some environments and overestimation in others. So before each episode a
two-armed bandit picks the target that the critics train on, and the episode's return rewards that arm:

    arm 0     y = r + γ min(Q'₁(s', ã), Q'₂(s', ã))        (Eq. 4)
    arm 1     y = r + γ max(Q'₁(s', ã), Q'₂(s', ã))        (Eq. 7)

td3.py always plays arm 0. This script adds `BiasBandit`, and a choice of what the actor climbs.

    python be_td3.py --env-id Hopper-v4 --seed 3

Equation and line numbers refer to Turcato et al., arXiv:2402.09078v1, and its Algorithm 1.
"""

import json
import math
import os
import random
import re
import shlex
import signal
import sqlite3
import sys
import threading
import time
import traceback
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm


@dataclass
class Hyperparameters:
    """What the learner needs to know. Each annotation gives the range of valid values."""

    learning_rate: Annotated[float, "(0, inf)"] = 3e-4  # Adam's step size, for every network
    buffer_size: Annotated[int, "[1, 1e12]"] = 1_000_000  # capacity of the replay memory B
    gamma: Annotated[float, "[0, 1]"] = 0.99  # γ, the discount
    tau: Annotated[float, "(0, 1]"] = 0.005  # τ, how far the target networks move in one update
    batch_size: Annotated[int, "[1, 1e6]"] = 256  # N, transitions in a mini-batch
    hidden_size: Annotated[int, "[1, 1e5]"] = 256  # width of the two hidden layers
    learning_starts: Annotated[int, "[0, inf)"] = 25_000  # steps of random actions before the first update
    exploration_noise: Annotated[float, "[0, inf)"] = 0.1  # σ, for actions scaled to [-1, 1]
    policy_noise: Annotated[float, "[0, inf)"] = 0.2  # σ̃, the noise that smooths the target action
    noise_clip: Annotated[float, "[0, inf)"] = 0.5  # c, the bound on that noise
    policy_frequency: Annotated[int, "[1, inf)"] = 2  # d, critic updates for each actor update
    bandit_learning_rate: Annotated[float, "(0, 1]"] = 0.25  # α, the step size of an arm's value
    epsilon_start: Annotated[float, "[0, 1]"] = 0.9  # ε, the chance of a random arm, at first and on a reset
    epsilon_decay: Annotated[float, "[0, 1]"] = 0.99  # ε_d, which multiplies ε after each episode
    epsilon_reset_episodes: Annotated[int, "[0, inf)"] = 1500  # e_r, episodes between resets; 0 for never
    actor_objective: Literal["q1", "mean", "bandit"] = "q1"  # Q₁, both critics' mean, or the arm's min or max


class Batch(NamedTuple):
    observation: Tensor  # s   [N, observation_size]
    action: Tensor  # a   [N, action_size], in [-1, 1]
    next_observation: Tensor  # s'  [N, observation_size]
    reward: Tensor  # r   [N, 1]
    terminated: Tensor  # [N, 1], 1 where s' is terminal. A time limit is not terminal.


def mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_size, hidden_size),
        nn.ReLU(inplace=True),
        nn.Linear(hidden_size, hidden_size),
        nn.ReLU(inplace=True),
        nn.Linear(hidden_size, output_size),
    )


class Actor(nn.Module):
    """The deterministic policy μ(s), with actions in [-1, 1]."""

    def __init__(self, observation_size: int, action_size: int, hidden_size: int) -> None:
        super().__init__()
        self.layers = mlp(observation_size, hidden_size, action_size)

    def forward(self, observation: Tensor) -> Tensor:
        return self.layers(observation).tanh()


class Critic(nn.Module):
    """The action value Q(s, a), with shape [N, 1]."""

    def __init__(self, observation_size: int, action_size: int, hidden_size: int) -> None:
        super().__init__()
        self.layers = mlp(observation_size + action_size, hidden_size, 1)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.layers(torch.cat([observation, action], dim=-1))


class BiasBandit:
    """An ε-greedy choice between underestimation (arm 0) and overestimation (arm 1)."""

    def __init__(self, hp: Hyperparameters, seed: int) -> None:
        self.hp = hp
        self.rng = np.random.default_rng([seed, 2])  # a stream apart from the learner's
        self.values, self.epsilon = [0.0, 0.0], hp.epsilon_start  # Q_b and ε, line 5
        self.arm = self.episodes = 0

    def choose(self) -> int:
        """c_b, the arm for the next episode (line 8). A tie is broken at random."""
        if self.rng.random() < self.epsilon or self.values[0] == self.values[1]:
            self.arm = int(self.rng.integers(2))
        else:
            self.arm = int(np.argmax(self.values))
        return self.arm

    def update(self, episode_return: float) -> dict[str, float]:
        """Learn from R, the undiscounted return of the chosen arm (line 30). Returns what to log."""
        self.values[self.arm] += self.hp.bandit_learning_rate * (episode_return - self.values[self.arm])
        metrics = {"bandit/arm": self.arm, "bandit/epsilon": self.epsilon}
        self.episodes += 1  # line 31. Zeroing it in every episode, as line 7 does, would never reset ε
        if self.hp.epsilon_reset_episodes and self.episodes % self.hp.epsilon_reset_episodes == 0:
            self.epsilon = self.hp.epsilon_start  # line 32
        else:
            self.epsilon *= self.hp.epsilon_decay  # line 33
        return metrics | {"bandit/value_min": self.values[0], "bandit/value_max": self.values[1]}

    def state_dict(self) -> tuple[Any, ...]:
        return [*self.values], self.epsilon, self.arm, self.episodes, self.rng.bit_generator.state

    def load_state_dict(self, state: tuple[Any, ...]) -> None:
        self.values, self.epsilon, self.arm, self.episodes, self.rng.bit_generator.state = state


class Agent(nn.Module):
    """The networks, their slowly moving target copies, and the rules that train them."""

    def __init__(
        self, observation_size: int, action_size: int, hp: Hyperparameters, device: str = "cpu"
    ) -> None:
        super().__init__()
        self.hp, self.device = hp, device
        sizes = observation_size, action_size, hp.hidden_size
        self.actor = Actor(*sizes)  # line 1
        self.critics = nn.ModuleList([Critic(*sizes), Critic(*sizes)])
        self.target_actor = deepcopy(self.actor).requires_grad_(False)  # line 2
        self.target_critics = deepcopy(self.critics).requires_grad_(False)
        self.arm = nn.Buffer(torch.tensor(False))  # c_b; changed in place, so that a CUDA graph sees it
        self.to(device)

        # Fused Adam is one kernel. Capturable Adam counts its steps on the device, as a CUDA graph needs.
        adam = partial(torch.optim.Adam, lr=hp.learning_rate, fused=True, capturable=True)
        self.actor_optimizer = adam(self.actor.parameters())
        self.critic_optimizer = adam(self.critics.parameters())
        self.actor_weights = tuple(self.actor.parameters())
        self.online_weights = (*self.actor.parameters(), *self.critics.parameters())
        self.target_weights = (*self.target_actor.parameters(), *self.target_critics.parameters())

    @torch.no_grad()
    def act(self, observation: Tensor, explore: bool = False) -> Tensor:
        """a = μ(s), plus ω ~ N(0, σ) when exploring (line 10)."""
        action = self.actor(observation)  # the online actor, as in TD3, though line 10 has the target one
        if explore:
            action = action.add(torch.randn_like(action), alpha=self.hp.exploration_noise).clamp(-1, 1)
        return action

    def biased_value(self, q1: Tensor, q2: Tensor) -> Tensor:
        """The minimum on arm 0 (Eq. 4) and the maximum on arm 1 (Eq. 7): lines 15 to 19."""
        return torch.where(self.arm, torch.maximum(q1, q2), torch.minimum(q1, q2))

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        """The value y that Q(s, a) is trained towards, with shape [N, 1]."""
        noise = torch.randn_like(batch.action) * self.hp.policy_noise
        noise = noise.clamp(-self.hp.noise_clip, self.hp.noise_clip)
        next_action = (self.target_actor(batch.next_observation) + noise).clamp(-1, 1)  # ã, line 14
        q1, q2 = (critic(batch.next_observation, next_action) for critic in self.target_critics)
        next_value = self.biased_value(q1, q2)
        return batch.reward + self.hp.gamma * (1 - batch.terminated) * next_value

    def update_critic(self, batch: Batch) -> Tensor:
        """One gradient step on (y - Q(s, a))² for each critic (line 20). Returns the loss."""
        target = self.td_target(batch)
        q1, q2 = (critic(batch.observation, batch.action) for critic in self.critics)
        loss = nn.functional.mse_loss(q1, target) + nn.functional.mse_loss(q2, target)
        self.critic_optimizer.zero_grad()
        loss.backward()
        self.critic_optimizer.step()
        return loss.detach()

    def update_actor(self, batch: Batch) -> Tensor:
        """One step up the deterministic policy gradient (lines 22 and 23). Returns the loss."""
        action = self.actor(batch.observation)
        value = self.critics[0](batch.observation, action)
        if self.hp.actor_objective == "mean":
            value = (value + self.critics[1](batch.observation, action)) / 2
        elif self.hp.actor_objective == "bandit":
            value = self.biased_value(value, self.critics[1](batch.observation, action))
        loss = -value.mean()
        self.actor_optimizer.zero_grad()
        loss.backward(inputs=self.actor_weights)  # the critic's own gradients would go unused
        self.actor_optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def update_targets(self) -> None:
        """θ' ← τθ + (1 - τ)θ' for every weight (lines 25 and 26)."""
        torch._foreach_lerp_(self.target_weights, self.online_weights, self.hp.tau)

    @torch.no_grad()
    def q_estimate(self, observation: Tensor, action: Tensor) -> Tensor:
        """The value that evaluation compares with the real return, as in Figure 1."""
        return torch.minimum(*(critic(observation, action) for critic in self.critics))


class ReplayBuffer:
    """The newest transitions, as one float32 row each, on the training device."""

    def __init__(self, observation_size: int, action_size: int, capacity: int, device: str = "cpu") -> None:
        self.widths = [observation_size, action_size, observation_size, 1, 1]  # the fields of Batch
        self.rows = torch.empty(capacity, sum(self.widths), device=device)
        self.added = 0
        self.size = torch.tensor(0, device=device)  # a CUDA graph would freeze a Python int

    def add(
        self,
        observation: np.ndarray,
        action: np.ndarray,
        next_observation: np.ndarray,
        reward: float,
        terminated: bool,
    ) -> None:
        row = np.concatenate([observation, action, next_observation, [reward, terminated]], dtype=np.float32)
        self.rows[self.added % len(self.rows)].copy_(torch.from_numpy(row), non_blocking=True)
        self.added += 1
        self.size.fill_(min(self.added, len(self.rows)))

    def sample(self, batch_size: int) -> Batch:
        # randint cannot take a tensor as its bound. Against 2⁶², the modulo's bias is negligible.
        indices = torch.randint(2**62, (batch_size,), device=self.rows.device) % self.size
        return Batch(*self.rows.index_select(0, indices).split(self.widths, dim=1))

    def state_dict(self) -> dict[str, Any]:
        # Saving a plain slice would write the unfilled rows too. DLPack cuts that tie without a copy.
        chunks = [torch.from_dlpack(chunk) for chunk in self.rows[: self.added].chunk(16)]
        return {"added": self.added, "chunks": chunks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        self.size.fill_(min(self.added, len(self.rows)))
        for chunk in self.rows[: self.added].chunk(16):
            chunk.copy_(state["chunks"].pop(0))  # freeing each in turn keeps the rows in memory only once


@dataclass
class Args(Hyperparameters):
    """Train on a Gymnasium environment with bounded continuous actions. Counts may be written as 1e6."""

    env_id: str = "Hopper-v4"  # a Gymnasium id, or module:Id for your own environment
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object, passed to gym.make
    max_episode_steps: Annotated[int | None, "[1, inf)"] = None  # K; by default the registered time limit
    seed: Annotated[int, "[0, 4294967295]"] = 1  # decides every random draw
    total_timesteps: Annotated[int, "[1, inf)"] = 1_000_000  # T, environment steps, random ones included
    exp_name: str = Path(__file__).stem  # a label for the run directory and for wandb
    run_dir: str | None = None  # where to save, and where to continue; by default a new folder in runs/
    eval_frequency: Annotated[int, "[0, inf)"] = 5_000  # steps between evaluations; 0 for none
    eval_episodes: Annotated[int, "[1, 1000]"] = 10  # noise-free episodes in an evaluation
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    threads: Annotated[int, "[1, 1024]"] = 1  # CPU threads; keep 1 when runs share a machine
    cuda_graphs: bool = True  # on a GPU, replay the update and the action as CUDA graphs
    compile: bool = False  # compile the update and the action; needs a C++ compiler, and a minute at first
    precision: Literal["fp32", "bf16"] = "fp32"  # bf16 computes each network's middle layer in bfloat16
    checkpoint_seconds: Annotated[float, "[0, inf]"] = 600.0  # time between checkpoints
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "estimation-bias"  # the project to log to
    wandb_entity: str | None = None  # the user or team that owns it


def train(args: Args) -> Path:
    """Train, or continue the run in `args.run_dir`. Returns the run directory."""
    check_args(args)
    device = configure_torch(args)
    env = Environment(args)
    with explain("--buffer-size or --hidden-size is too large", RuntimeError, MemoryError):
        agent = Agent(env.observation_size, env.action_size, args, device)
        buffer = ReplayBuffer(env.observation_size, env.action_size, args.buffer_size, device)  # line 3
        check_memory(buffer.rows)
    bandit = BiasBandit(args, args.seed)  # line 4
    run = Run(args, env, agent, buffer, bandit=bandit)  # counts the steps, logs, evaluates and saves

    def update(with_actor: bool) -> dict[str, Tensor]:
        batch = buffer.sample(args.batch_size)  # line 13
        losses = {"losses/critic_loss": agent.update_critic(batch)}
        if with_actor:
            losses["losses/actor_loss"] = agent.update_actor(batch)
            agent.update_targets()
        return losses

    random_steps = max(args.learning_starts, 1)  # the first update needs a transition to sample
    # Accelerating changes how a function runs (as a CUDA graph, or compiled), not what it computes.
    explore = accelerate_exploration(agent, env, args)
    critic_update = accelerate(partial(update, with_actor=False), agent, args)
    full_update = accelerate(partial(update, with_actor=True), agent, args)
    with run.open():
        while run.step < args.total_timesteps:  # line 6
            if env.done:  # false only where a resumed run stopped within an episode
                env.reset(seed=int(torch.randint(2**31, ())))  # line 7
                agent.arm.fill_(bandit.choose())  # line 8
            while not env.done and run.step < args.total_timesteps:  # line 9
                run.begin_step()
                observation = env.observation
                if run.step <= random_steps:
                    action = torch.empty(env.action_size).uniform_(-1, 1).numpy()
                else:
                    action = explore(observation)  # line 10
                    # The update comes before the step, so that a GPU works while the simulator does.
                    actor_is_due = (run.step - random_steps) % args.policy_frequency == 0  # line 21
                    run.record_losses(full_update() if actor_is_due else critic_update())
                next_observation, reward, terminated = env.step(action)  # line 11
                buffer.add(observation, action, next_observation, reward, terminated)  # line 12
                run.end_step()
            if env.done:
                run.log_episode()
                if run.step - len(env.rewards) >= args.learning_starts:  # random play says nothing of an arm
                    run.log(bandit.update(sum(env.rewards)))  # lines 30 to 33
    return run.directory.path


# The algorithm ends here. The rest is plumbing, and is the same in all five scripts. In order:
# errors, the environment, evaluation, speed, the run's files, the run's bookkeeping, the command line.


class RunError(Exception):
    """A problem that one line explains, with no need for a traceback."""


@contextmanager
def explain(problem: str, *causes: type[Exception]) -> Iterator[None]:
    """Turn any of `causes`, if the block raises it, into a RunError that names the problem."""
    try:
        yield
    except causes as error:
        raise RunError(f"{problem}: {error}") from error


def require_finite(name: str, value: Any) -> None:
    if not np.isfinite(value).all():
        raise RunError(f"{name} is NaN or infinite")


class Environment:
    """A Gymnasium environment as the agent sees it: flat float32 observations, and actions in [-1, 1]."""

    DEFAULT_TIME_LIMIT = 10_000

    def __init__(self, args: Args, **overrides: Any) -> None:
        warnings.filterwarnings("ignore", ".*is out of date")  # the paper's environments are not v5
        try:
            options = {"max_episode_steps": args.max_episode_steps, **args.env_kwargs, **overrides}
            self.env = gym.make(args.env_id, **options)
        except Exception as error:
            frames = traceback.walk_tb((error.__context__ or error).__traceback__)
            modules = (frame.f_globals["__name__"] for frame, _ in frames)
            if not all(module.startswith(("gymnasium", "importlib", __name__)) for module in modules):
                raise  # the user's own code failed, and they need its traceback
            advice = "check --env-kwargs and --env-id; MuJoCo tasks are v4 or v5"
            raise RunError(f"cannot make {args.env_id} ({advice}): {error}") from error

        space = self.env.action_space
        if not isinstance(space, gym.spaces.Box) or not np.issubdtype(space.dtype, np.floating):
            raise RunError(f"{args.env_id} has the actions {space}; choose one with a continuous Box")
        if np.abs([space.low, space.high]).max() >= np.finfo(np.float32).max:
            raise RunError(f"{args.env_id} has unbounded actions; give its action Box finite bounds")
        if not self.env.observation_space.is_np_flattenable:
            raise RunError(f"{args.env_id} has observations of no fixed size; wrap it to give them one")
        self.action_space, self.observation_space = space, self.env.observation_space
        self.observation_size, self.action_size = gym.spaces.flatdim(self.observation_space), space.low.size
        self.half_range = (space.high.astype(np.float64) - space.low) / 2
        self.time_limit = (self.env.spec and self.env.spec.max_episode_steps) or self.DEFAULT_TIME_LIMIT
        self.done = True

    def reset(self, seed: int) -> None:
        self.seed, self.terminated, self.done = seed, False, False
        self.actions: list[np.ndarray] = []
        self.rewards: list[float] = []
        self.observe(self.env.reset(seed=seed)[0])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool]:
        require_finite("the action", action)
        space = self.action_space
        scaled = space.low + (action.reshape(space.shape) + 1) * self.half_range
        scaled = np.asarray(np.minimum(scaled, space.high), space.dtype)  # rounding may overshoot the bound
        observation, reward, terminated, truncated, _ = self.env.step(scaled)
        self.actions.append(action)
        self.rewards.append(float(np.asarray(reward).item()))
        require_finite("the reward", self.rewards[-1])
        self.observe(observation)
        self.terminated = bool(terminated)
        self.done = self.terminated or bool(truncated) or len(self.rewards) >= self.time_limit
        return self.observation, self.rewards[-1], self.terminated

    def observe(self, observation: Any) -> None:
        # A copy, because an environment may reuse its array.
        self.observation = np.array(gym.spaces.flatten(self.observation_space, observation), np.float32)
        require_finite("the observation", self.observation)

    def state_dict(self) -> dict[str, Any]:
        # A simulator's state cannot be saved in general, but its seed and the same actions rebuild it.
        return {"seed": self.seed, "actions": torch.from_numpy(np.array(self.actions))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset(state["seed"])
        for action in state["actions"].numpy():
            if not self.done:
                self.step(action)


class Evaluator:
    """Plays noise-free episodes side by side, and measures the critic's bias at their first states."""

    TAIL_WEIGHT = 0.01  # the share of the endless discounted sum that a Monte Carlo return may leave out

    def __init__(self, args: Args, time_limit: int) -> None:
        self.gamma, self.time_limit = args.gamma, time_limit
        # The critic estimates an endless sum, so episodes outlast the time limit until γⁿ is negligible.
        horizon = next((n for n in range(10_001) if args.gamma**n < self.TAIL_WEIGHT), 0)
        self.seeds = np.random.default_rng([args.seed, 1]).integers(2**31, size=args.eval_episodes).tolist()
        self.envs = [Environment(args, max_episode_steps=max(time_limit, horizon)) for _ in self.seeds]

    def evaluate(self, agent: Agent, give_up: Callable[[], object] = lambda: False) -> dict[str, float]:
        def observe(envs: list[Environment]) -> Tensor:
            return torch.from_numpy(np.array([env.observation for env in envs])).to(agent.device)

        for env, seed in zip(self.envs, self.seeds, strict=True):
            env.reset(seed)
        q_estimate = agent.q_estimate(observe(self.envs), agent.act(observe(self.envs))).mean().item()
        while running := [env for env in self.envs if not env.done]:
            if give_up():
                return {}
            for env, action in zip(running, agent.act(observe(running)).cpu().numpy(), strict=True):
                env.step(action)

        episodic_return = float(np.mean([sum(env.rewards[: self.time_limit]) for env in self.envs]))
        metrics = {"eval/episodic_return": episodic_return, "eval/q_estimate": q_estimate}
        if all(env.terminated or self.gamma ** len(env.rewards) < self.TAIL_WEIGHT for env in self.envs):
            returns = [self.gamma ** np.arange(len(env.rewards)) @ env.rewards for env in self.envs]
            mc_return = float(np.mean(returns))
            metrics |= {"eval/mc_return": mc_return, "eval/q_bias": q_estimate - mc_return}
        return metrics

    def close(self) -> None:
        for env in self.envs:
            env.env.close()


def configure_torch(args: Args) -> str:
    """Seed and tune torch for this process. Returns the training device."""
    device = args.device if args.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if (device if device != "cuda" else "cuda:0") not in ["cpu", *gpus]:
        raise RunError(f"--device {device} is not available; choose from {', '.join(['auto', 'cpu', *gpus])}")
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)  # for environments that draw from the global generators
    random.seed(args.seed)
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # Adam's averages for dead units decay into slow denormal numbers
    cpu = torch.cpu.get_capabilities()
    if cpu.get("avx512_bf16") and not cpu.get("amx_bf16"):
        # This moves products from MKL to oneDNN, twice as fast on AMD. Without AMX they stay in float32.
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # type: ignore[attr-defined]
    warnings.filterwarnings("ignore", ".*capturable=True")  # Adam also runs outside a graph, on purpose
    return device


def check_memory(rows: Tensor) -> None:
    # Unix lends address space freely, and would kill the run only once the buffer had filled.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    if rows.is_cpu and rows.nbytes > memory:
        raise MemoryError(f"the buffer needs {rows.nbytes / 1e9:.1f} GB of {memory / 1e9:.1f} GB")


def use_bfloat16(agent: Agent) -> None:
    """Middle layers only: rounded outputs would make twin critics tie, and so erase min against max."""

    def forward(layer: Any, x: Tensor) -> Tensor:
        return nn.functional.linear(x.bfloat16(), layer.weight.bfloat16(), layer.bias.bfloat16()).float()

    for network in agent.modules():
        if isinstance(network, nn.Sequential):
            network[2].forward = partial(forward, network[2])


def trace(function: Callable[[], Any], agent: Agent) -> torch.fx.GraphModule:
    """Record a function, with any backward passes and Adam steps, as one graph of tensor operations."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def mm(a: Tensor, b: Tensor) -> Tensor:
        return (a[:, :, None] * b).sum(1) if 1 in (*a.shape, *b.shape) else NotImplemented

    # Biases, and the products with a single row or column, are cheaper fused into their neighbours' loops.
    rewrites: Any = {torch.ops.aten.mm.default: mm, torch.ops.aten.addmm.default: lambda c, a, b: a @ b + c}
    optimizers = agent.actor_optimizer, agent.critic_optimizer
    state = [*agent.state_dict().values()]
    for optimizer in optimizers:
        # Spell Adam out in tensor operations, which a compiler can fuse, on state that already exists.
        optimizer.param_groups[0].update(fused=False, capturable=False, differentiable=True)
        for weight in optimizer.param_groups[0]["params"]:
            averages = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
            state += optimizer.state.setdefault(weight, {"step": weight.new_zeros(()), **averages}).values()
    before = [tensor.clone() for tensor in state]
    with torch.random.fork_rng([] if agent.device == "cpu" else [agent.device]):
        graph = make_fx(function, rewrites)()
    torch._foreach_copy_(state, before)  # tracing ran the function once, and that run must not count
    for optimizer in optimizers:
        optimizer.param_groups[0].update(fused=True, capturable=True, differentiable=False)
    for node in reversed(graph.graph.nodes):
        if "profiler" in str(node.target):  # Adam's markers would split the compiled graph
            graph.graph.erase_node(node)
    graph.recompile()
    return graph


def compiled_calls(function: Callable[[], Any], agent: Agent) -> Iterator[Any]:
    """Each item is one real call of `function`, which is compiled when the first is asked for."""
    options: dict[str, Any] = {
        "cpp_wrapper": agent.device == "cpu",
        "pattern_matcher": False,  # it would undo the trace's rewrites
        "fallback_random": True,  # draw the same batches and noise as the eager update
        "guard_filter_fn": lambda guards: [False] * len(guards),  # a trace has no inputs to check
        "size_asserts": False,
    }
    # torch's cache ignores the CPU's vector width, and code made for another width corrupts memory.
    torch.compiler.config.cache_key_tag = torch.backends.cpu.get_cpu_capability()
    compiled = torch.no_grad()(torch.compile(trace(function, agent), fullgraph=True, options=options))
    with explain("--compile failed", torch._dynamo.exc.TorchDynamoException):
        while True:
            yield compiled()


def cuda_graph_calls(function: Callable[[], Any]) -> Iterator[Any]:
    """Each item is one real call of `function`: three eager ones, then replays of its captured kernels."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    for _ in range(3):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = function()
        torch.cuda.current_stream().wait_stream(stream)
        yield result
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    while True:
        graph.replay()
        yield result


def accelerate(function: Callable[[], Any], agent: Agent, args: Args) -> Callable[[], Any]:
    """The same function, faster. Python values in it are frozen; tensors changed in place are not."""
    if args.compile:
        function = compiled_calls(function, agent).__next__
    return cuda_graph_calls(function).__next__ if agent.device != "cpu" and args.cuda_graphs else function


def accelerate_exploration(agent: Agent, env: Environment, args: Args) -> Callable[[np.ndarray], np.ndarray]:
    slot = torch.zeros(env.observation_size, device=agent.device)  # a graph reads from a fixed address
    act = accelerate(partial(agent.act, slot, explore=True), agent, args)

    def explore(observation: np.ndarray) -> np.ndarray:
        slot.copy_(torch.from_numpy(observation), non_blocking=True)
        return act().cpu().numpy()  # the step's one wait for the GPU

    return explore


class RunDirectory:
    """A run's files. Whenever the process dies, they hold a state that can be continued."""

    FORMAT_VERSION = 1
    FREE_TO_CHANGE = (
        "total_timesteps", "exp_name", "run_dir", "eval_frequency", "eval_episodes", "device", "threads",
        "cuda_graphs", "compile", "checkpoint_seconds", "track", "wandb_project_name", "wandb_entity",
    )  # fmt: skip

    def __init__(self, args: Args, device: str) -> None:
        run_id = uuid.uuid4().hex[:8]
        name = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}-{run_id}"
        self.path = Path(args.run_dir or Path("runs", re.sub(r"[^\w.-]", "-", name))).expanduser()
        libraries = sorted({"torch", "gymnasium", "mujoco", "numpy"} & sys.modules.keys())
        self.config: dict[str, Any] = {
            "format_version": self.FORMAT_VERSION,
            "script": Path(__file__).stem,
            "run_id": run_id,
            "saved_step": 0,
            "device": device,
            "versions": {library: str(sys.modules[library].__version__) for library in libraries},
            "args": json.loads(json.dumps(asdict(args), default=str)),
        }

    @contextmanager
    def claim(self) -> Iterator[None]:
        with explain(f"cannot use {self.path}", OSError):
            self.adopt_earlier_run()  # refuse before anything is written
            self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            # SQLite's lock works on every system, and ends with the process.
            with explain(f"{self.path} is in use by another run, or is not writable", sqlite3.Error):
                lock = held.enter_context(closing(sqlite3.connect(self.path / ".lock", timeout=0.1)))
                lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            self.adopt_earlier_run()  # the lock's last holder may have saved since
            yield

    def adopt_earlier_run(self) -> None:
        if not any(self.path.glob("[!.]*")):
            return
        with explain(f"{self.path} is not empty and holds no run", OSError, ValueError, KeyError, TypeError):
            saved = json.loads((self.path / "config.json").read_bytes())
            if saved["format_version"] > self.FORMAT_VERSION:
                raise RunError(f"{self.path} has the newer format {saved['format_version']}; upgrade")
            if saved["script"] != self.config["script"]:
                raise RunError(f"{self.path} holds a run of {saved['script']}.py; use another --run-dir")
            for name, value in self.config["args"].items():
                if name not in self.FREE_TO_CHANGE and (before := saved["args"][name]) != value:
                    raise RunError(f"{self.path} was trained with {flag(name)} {before}, not {value}")
            self.config.update(run_id=saved["run_id"], saved_step=saved["saved_step"])

    def load_checkpoint(self) -> dict[str, Any] | None:
        path = self.path / "checkpoint.pt"
        if not path.exists() and self.config["saved_step"] == 0:
            return None
        with explain(f"{path} is missing or damaged, so the run cannot continue", Exception):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load ignores the checksums
                    raise ValueError("a checksum is wrong")
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
            origin = checkpoint["format_version"], checkpoint["run_id"]
        if origin != (self.FORMAT_VERSION, self.config["run_id"]):
            raise RunError(f"{path} has a newer format, or belongs to another run")
        return checkpoint

    def save_checkpoint(self, checkpoint: dict[str, Any], networks: dict[str, Tensor]) -> None:
        origin = {key: self.config[key] for key in ("format_version", "run_id")}
        self.write_whole("checkpoint.pt", partial(torch.save, checkpoint | origin))
        on_cpu = {name: weight.cpu() for name, weight in networks.items()}
        self.write_whole("agent.pt", partial(torch.save, on_cpu))
        self.config["saved_step"] = checkpoint["step"]  # last, so that it vouches for both files
        self.save_config()

    def save_config(self) -> None:
        self.write_whole("config.json", lambda file: file.write(json.dumps(self.config, indent=2).encode()))

    def write_whole(self, name: str, write: Callable[[Any], object]) -> None:
        """A rename is atomic, so a crash leaves the old file or the new one, and never a part."""
        draft = self.path / f".{name}.draft"
        with explain(f"cannot write {self.path / name} (is the disk full?)", OSError, RuntimeError):
            try:
                with draft.open("wb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self.path / name)
            finally:
                draft.unlink(missing_ok=True)


class Run:
    """Everything around the training loop: the step count, logging, evaluation and checkpoints."""

    LOG_FREQUENCY = 100

    def __init__(self, args: Args, env: Environment, agent: Agent, buffer: ReplayBuffer, **more: Any) -> None:
        self.args, self.env, self.agent, self.buffer = args, env, agent, buffer
        optimizers = {"actor_optimizer": agent.actor_optimizer, "critic_optimizer": agent.critic_optimizer}
        self.parts = {"env": env, "agent": agent, "buffer": buffer, **optimizers, **more}
        self.directory = RunDirectory(args, agent.device)
        self.metrics_path = self.directory.path / "metrics.jsonl"
        self.evaluator = Evaluator(args, env.time_limit) if args.eval_frequency else None
        self.losses: dict[str, list[Tensor]] = {}  # since the last report; on the device, so as not to wait
        self.step = self.evaluated_step = self.stop_signal = 0
        self.tracker: Any = None
        if args.precision == "bf16":
            use_bfloat16(agent)

    @contextmanager
    def open(self) -> Iterator[None]:
        """Claim the directory and continue from its checkpoint. Save when the block ends."""
        args, path = self.args, self.directory.path
        with ExitStack() as cleanup:
            cleanup.callback(self.env.env.close)
            if self.evaluator:
                cleanup.callback(self.evaluator.close)
            if args.track:
                import wandb

                with explain("--track needs `wandb login`, or WANDB_MODE=offline", wandb.Error):
                    wandb.login()
            cleanup.enter_context(self.directory.claim())
            self.step = self.directory.config["saved_step"]
            if self.step >= args.total_timesteps:
                print(f"{path} already has {self.step:,} steps; a larger --total-timesteps extends it")
                yield
                return
            self.catch_signals(cleanup)
            self.load()
            if args.track:
                self.tracker = cleanup.enter_context(self.start_wandb())
            print(
                f"{args.exp_name} on {args.env_id}, from step {self.step:,} | device {self.agent.device}"
                f" | buffer {args.buffer_size:,} rows, {self.buffer.rows.nbytes / 1e6:,.0f} MB"
                f" | episodes capped at {self.env.time_limit:,} steps | run directory {path}",
                flush=True,
            )
            self.bar = tqdm(total=args.total_timesteps, initial=self.step, unit="step", disable=None)
            self.saved_at = self.logged_at = time.perf_counter()
            self.logged_step = self.step
            try:
                with self.bar:
                    yield
                self.evaluate_if_due(give_up=lambda: False)
                self.save()
            except RunError as error:
                raise RunError(f"stopped at step {self.step}: {error}") from error
            print(f"Finished {self.step:,} steps in {path}")

    def start_wandb(self) -> Any:
        import wandb

        with explain("wandb did not start", wandb.Error):
            tracker = wandb.init(
                project=self.args.wandb_project_name,
                entity=self.args.wandb_entity,
                dir=self.directory.path.absolute(),
                name=self.directory.path.absolute().name,
                id=self.directory.config["run_id"],
                resume="allow",
                config=self.directory.config["args"],
            )
        tracker.define_metric("*", step_metric="global_step")  # wandb's own step cannot go back
        return tracker

    def catch_signals(self, cleanup: ExitStack) -> None:
        def request_stop(number: int, _frame: object) -> None:
            self.stop_signal = number
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C exits at once

        for name in ("SIGINT", "SIGTERM", "SIGUSR2"):
            if (number := getattr(signal, name, 0)) and threading.current_thread() is threading.main_thread():
                cleanup.callback(signal.signal, number, signal.signal(number, request_stop))

    def begin_step(self) -> None:
        self.evaluate_if_due(give_up=lambda: self.stop_signal)  # a resumed run makes up for it
        if self.stop_signal:
            self.save()
            self.bar.close()
            where = [] if self.args.run_dir else ["--run-dir", str(self.directory.path)]
            print(f"Saved at step {self.step:,}. To continue:\n{shlex.join([*sys.orig_argv, *where])}")
            sys.exit(128 + self.stop_signal)
        if time.perf_counter() - self.saved_at >= self.args.checkpoint_seconds:
            self.save()
        self.step += 1

    def end_step(self) -> None:
        if self.step % self.LOG_FREQUENCY == 0:
            now, steps = time.perf_counter(), self.step - self.logged_step
            self.log({"charts/SPS": round(steps / (now - self.logged_at), 1), **self.mean_losses()})
            self.losses.clear()
            self.logged_at, self.logged_step = now, self.step
            self.bar.update(steps)

    def evaluate_if_due(self, give_up: Callable[[], object]) -> None:
        if not self.evaluator or self.step % self.args.eval_frequency or self.step == self.evaluated_step:
            return
        if metrics := self.evaluator.evaluate(self.agent, give_up):
            self.log(metrics)
            self.evaluated_step = self.step

    def record_losses(self, losses: dict[str, Tensor]) -> None:
        for name, loss in losses.items():
            self.losses.setdefault(name, []).append(loss.clone())  # a CUDA graph overwrites its outputs

    def mean_losses(self) -> dict[str, float]:
        means = {name: torch.stack(losses).mean().item() for name, losses in self.losses.items()}
        require_finite("a loss", list(means.values()))
        return means

    def log_episode(self) -> None:
        episodic_return = sum(self.env.rewards)
        self.log({"charts/episodic_return": episodic_return, "charts/episodic_length": len(self.env.rewards)})
        self.bar.set_postfix_str(f"return {episodic_return:.1f}", refresh=False)

    def log(self, metrics: dict[str, float]) -> None:
        row = {"global_step": self.step, **metrics}
        with explain(f"cannot write {self.metrics_path}", OSError), self.metrics_path.open("a") as file:
            print(json.dumps(row), file=file)
        if self.tracker:
            self.tracker.log(row)

    def save(self) -> None:
        self.mean_losses()  # a diverged run must not replace the last good checkpoint
        require_finite("a weight", nn.utils.parameters_to_vector(self.agent.parameters()).numpy(force=True))
        checkpoint = {name: part.state_dict() for name, part in self.parts.items()} | {
            "step": self.step,
            "evaluated_step": self.evaluated_step,
            "losses": self.losses,
            "metrics": self.metrics_path.read_text(),
            "cpu_rng": torch.get_rng_state(),
            "cuda_rng": None if self.agent.device == "cpu" else torch.cuda.get_rng_state(),
        }
        self.directory.save_checkpoint(checkpoint, self.agent.state_dict())
        self.saved_at = time.perf_counter()

    def load(self) -> None:
        metrics = ""  # rows logged after the checkpoint are dropped, because they will be logged again
        if checkpoint := self.directory.load_checkpoint():
            for name, part in self.parts.items():
                part.load_state_dict(checkpoint[name])
            self.step, self.evaluated_step = checkpoint["step"], checkpoint["evaluated_step"]
            metrics = checkpoint["metrics"]
            for name, losses in checkpoint["losses"].items():
                self.losses[name] = [loss.to(self.agent.device) for loss in losses]
            torch.set_rng_state(checkpoint["cpu_rng"])
            if self.agent.device != "cpu" and checkpoint["cuda_rng"] is not None:
                torch.cuda.set_rng_state(checkpoint["cuda_rng"])
        self.directory.save_config()
        self.directory.write_whole(self.metrics_path.name, lambda file: file.write(metrics.encode()))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_args(args: Args) -> None:
    """Refuse any value outside the interval in its field's annotation."""
    if not isinstance(args.env_kwargs, dict):
        raise RunError(f"--env-kwargs must be a JSON object, not {args.env_kwargs}")
    for setting in fields(args):
        if hasattr(setting.type, "__metadata__") and (value := getattr(args, setting.name)) is not None:
            kind, interval = get_args(setting.type)
            low, high = map(float, interval[1:-1].split(","))
            above = value >= low if interval[0] == "[" else value > low
            below = value <= high if interval[-1] == "]" else value < high
            if not (above and below and isinstance(value, kind | int)):
                noun = "a number" if kind is float else "a whole number"
                raise RunError(f"{flag(setting.name)} must be {noun} in {interval}, not {value}")


def parse_args() -> Args:
    """The command line, with counts such as 1e6, and --env-kwargs as JSON."""

    def count(words: list[str]) -> float:
        return int(number) if (number := float(words[0])).is_integer() else number

    def json_value(words: list[str]) -> Any:
        with explain(f"--env-kwargs {words[0]} is not JSON", ValueError):
            return json.loads(words[0])

    def spec(metavar: str, parse: Callable[[list[str]], Any], kind: type) -> Any:
        return tyro.constructors.PrimitiveConstructorSpec(
            1, metavar, parse, lambda value: isinstance(value, kind), lambda value: [str(value)]
        )

    specs = {int: spec("INT", count, int), dict[str, Any]: spec("JSON", json_value, dict)}
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: specs.get(info.type))
    return tyro.cli(Args, registry=registry)


if __name__ == "__main__":
    sys.path.append(os.getcwd())  # so that --env-id module:Id finds a module in the current folder
    try:
        train(parse_args())
    except RunError as error:
        sys.exit("error: " + " ".join(str(error).split()))
