"""ExpDDPG: DDPG with an expectile loss, from the paper's Section 4.2.

One critic is trained towards y = r + γ Q'(s', μ'(s')), with a loss that weighs errors above and below
that target differently, and so sets the critic's bias:

    L = (y - Q)² / Z × (1 - λ if Q > y, else λ),   with Z = max(λ, 1 - λ)        (Eq. 5)

Unlike td3.py it has no second critic, no target smoothing and no delay. λ = 1/2 is plain DDPG.

    python expddpg.py --env-id Hopper-v4 --expectile 0.33

Numbers refer to Turcato et al., arXiv:2402.09078v1, and its Algorithm 1. You can stop reading after `train`.
"""

import inspect
import json
import os
import random
import re
import shlex
import signal
import sys
import time
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch._dynamo  # now, because its Triton crashes if an environment has started OpenGL first
import tyro
from filelock import FileLock, Timeout
from numpy import ndarray as Array
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only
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
    expectile: Annotated[float, "(0, 1)"] = 1 / 3  # λ: below 1/2 underestimates, above 1/2 overestimates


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


def expectile_loss(q: Tensor, target: Tensor, expectile: float) -> Tensor:
    """Eq. 5. Z gives the costlier side of the error a weight of 1, so λ = 1/2 is the squared error."""
    z = max(expectile, 1 - expectile)
    weight = torch.where(q > target, (1 - expectile) / z, expectile / z)
    return (weight * (target - q).square()).mean()


class Agent(nn.Module):
    """The networks, their slowly moving target copies, and the rules that train them."""

    def __init__(
        self, observation_size: int, action_size: int, hp: Hyperparameters, device: str = "cpu"
    ) -> None:
        super().__init__()
        self.hp, self.device = hp, device
        sizes = observation_size, action_size, hp.hidden_size
        self.actor = Actor(*sizes)  # line 1
        self.critic = Critic(*sizes)
        self.target_actor = deepcopy(self.actor).requires_grad_(False)  # line 2
        self.target_critic = deepcopy(self.critic).requires_grad_(False)
        self.to(device)

        adam = partial(torch.optim.Adam, lr=hp.learning_rate, fused=True, capturable=True)  # both for speed
        self.actor_optimizer = adam(self.actor.parameters())
        self.critic_optimizer = adam(self.critic.parameters())
        self.online_weights = (*self.actor.parameters(), *self.critic.parameters())
        self.target_weights = (*self.target_actor.parameters(), *self.target_critic.parameters())

    @torch.no_grad()
    def act(self, observation: Tensor, explore: bool = False) -> Tensor:
        """a = μ(s), plus ω ~ N(0, σ) when exploring (line 10)."""
        action = self.actor(observation)  # the online actor, as in TD3, though line 10 has the target one
        if explore:
            action = (action + torch.randn_like(action) * self.hp.exploration_noise).clamp(-1, 1)
        return action

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        """The value y that Q(s, a) is trained towards, with shape [N, 1]."""
        next_action = self.target_actor(batch.next_observation)
        next_value = self.target_critic(batch.next_observation, next_action)
        return batch.reward + self.hp.gamma * (1 - batch.terminated) * next_value

    def update_critic(self, batch: Batch) -> Tensor:
        """One gradient step on the expectile loss (Eq. 6). Returns the loss."""
        target = self.td_target(batch)
        loss = expectile_loss(self.critic(batch.observation, batch.action), target, self.hp.expectile)
        self.critic_optimizer.zero_grad()
        loss.backward()
        self.critic_optimizer.step()
        return loss.detach()

    def update_actor(self, batch: Batch) -> Tensor:
        """One step up the deterministic policy gradient (lines 22 and 23). Returns the loss."""
        action = self.actor(batch.observation)
        value = self.critic(batch.observation, action)
        loss = -value.mean()
        self.actor_optimizer.zero_grad()
        loss.backward(inputs=[*self.actor.parameters()])  # the critic's own gradients would go unused
        self.actor_optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def update_targets(self) -> None:
        """θ' ← τθ + (1 - τ)θ' for every weight (lines 25 and 26)."""
        torch._foreach_lerp_(self.target_weights, self.online_weights, self.hp.tau)

    @torch.no_grad()
    def q_estimate(self, observation: Tensor, action: Tensor) -> Tensor:
        """The value that evaluation compares with the real return, as in Figure 1."""
        return self.critic(observation, action)


class ReplayBuffer:
    """The newest transitions, as one float32 row each, on the training device."""

    def __init__(self, observation_size: int, action_size: int, capacity: int, device: str = "cpu") -> None:
        self.widths = [observation_size, action_size, observation_size, 1, 1]  # the fields of Batch
        self.rows = torch.empty(capacity, sum(self.widths), device=device)
        self.added = 0
        self.size = torch.tensor(0, device=device)  # the filled rows

    def add(
        self, observation: Array, action: Array, next_observation: Array, reward: float, terminated: bool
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
        return {"added": self.added, "chunks": np.array_split(self.rows[: self.added].cpu().numpy(), 16)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        self.size.fill_(min(self.added, len(self.rows)))
        for rows in self.rows[: self.added].split([len(chunk) for chunk in state["chunks"]]):
            rows.copy_(state["chunks"].pop(0))  # freeing each in turn keeps the rows in memory only once


@dataclass
class Args(Hyperparameters):
    """Train on a Gymnasium environment with bounded continuous actions. Counts may be written as 1e6."""

    env_id: str = "Hopper-v4"  # a Gymnasium id, or module:Id for your own environment
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # a JSON object, passed to gym.make
    max_episode_steps: Annotated[int | None, "[1, inf)"] = None  # K; by default the registered time limit
    seed: Annotated[int, "[0, 4294967295]"] = 1  # decides every random draw
    total_timesteps: Annotated[int, "[1, inf)"] = 1_000_000  # T, environment steps, random ones included
    exp_name: str = Path(globals().get("__file__", "notebook")).stem  # the run's label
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
    args, device = checked(args), choose_device(args.device)
    env = Environment(args)
    seed_generators(args.seed)
    with explain("--buffer-size or --hidden-size is too large", RuntimeError):
        agent = Agent(env.observation_size, env.action_size, args, device)
        buffer = ReplayBuffer(env.observation_size, env.action_size, args.buffer_size, device)  # line 3
    if args.precision == "bf16":
        use_bfloat16(agent)
    run = Run(args, env, agent, buffer)  # counts the steps, logs, evaluates and saves

    def update() -> dict[str, Tensor]:
        batch = buffer.sample(args.batch_size)  # line 13
        losses = {"losses/critic_loss": agent.update_critic(batch)}
        losses["losses/actor_loss"] = agent.update_actor(batch)
        agent.update_targets()
        return losses

    random_steps = max(args.learning_starts, 1)  # the first update needs a transition to sample
    state = torch.zeros(env.observation_size, device=device)  # s, where `explore` reads it
    explore = Recording(partial(agent.act, state, explore=True), run)  # the same function, made fast
    full_update = Recording(update, run)
    with run.open():
        while run.step < args.total_timesteps:  # line 6
            if env.done:  # false only where a resumed run stopped within an episode
                env.reset(seed=int(torch.randint(2**31, ())))  # line 7
            while not env.done and run.step < args.total_timesteps:  # line 9
                run.begin_step()
                observation = env.observation
                if run.step <= random_steps:
                    action = torch.empty(env.action_size).uniform_(-1, 1).numpy()
                else:
                    state.copy_(torch.from_numpy(observation), non_blocking=True)
                    action = explore().cpu().numpy()  # line 10
                    # The update comes before the step, so that a GPU works while the simulator does.
                    run.record_losses(full_update())
                next_observation, reward, terminated = env.step(action)  # line 11
                buffer.add(observation, action, next_observation, reward, terminated)  # line 12
                run.end_step()
    return run.path


# The algorithm ends here. The rest is plumbing, and is the same in all five scripts.
SOURCE = Path(__file__).read_text("utf-8") if "__file__" in globals() else ""  # a notebook has no file
FREE_FLAGS = {"total_timesteps", "exp_name", "run_dir", "eval_frequency", "eval_episodes", "threads", "track"}
FREE_FLAGS |= {"device", "cuda_graphs", "compile", "checkpoint_seconds", "wandb_project_name", "wandb_entity"}
aten, KEEP, hoist = torch.ops.aten, NotImplemented, partial(torch.as_strided, size=(), stride=())
REWRITES: Any = {  # for --compile: biases and thin products go into loops, and Adam's scalars out (never 0)
    aten.addmm.default: lambda c, a, b: a @ b + c,
    aten.mm.default: lambda a, b: (a[..., None] * b).sum(1) if 1 in a.shape + b.shape else KEEP,
    aten.div.Tensor: lambda a, b: a * hoist(1 / b) if torch.is_tensor(b) and b.ndim == 0 else KEEP,
    aten.neg.default: lambda x: hoist(-1e-30 - x) if x.is_floating_point() and x.ndim == 0 else KEEP,
}


class RunError(Exception):
    """A problem that one line explains, with no need for a traceback."""


@contextmanager
def explain(problem: str, *causes: type[Exception]) -> Iterator[None]:
    try:
        yield
    except causes as error:
        raise RunError(f"{problem}: {error}") from error


def require_finite(name: str, value: Any) -> Any:
    if not np.isfinite(value).all():
        raise RunError(f"{name} is NaN or infinite")
    return value


def say(message: str) -> None:
    try:
        with tqdm.external_write_mode():
            print(message, flush=True)
    except OSError:  # the terminal or the pipe has closed, and the run must still save
        sys.stdout = None


def seed_generators(seed: int) -> None:
    for seed_one in (torch.manual_seed, random.seed, np.random.seed):
        seed_one(seed)


def generator_states() -> dict[str, Any]:
    states = {"cpu_rng": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state()}
    return states | {"cuda_rng": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None}


def set_generators(states: dict[str, Any]) -> None:
    setters: Any = {"cpu_rng": torch.set_rng_state, "python": random.setstate, "numpy": np.random.set_state}
    for name, set_state in (setters | {"cuda_rng": torch.cuda.set_rng_state}).items():
        if states.get(name) is not None:
            set_state(states[name])


def numbers_in(holders: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kinds = int | float | Array | Tensor
    return [{k: v for k, v in it.items() if isinstance(v, kinds) and k not in FREE_FLAGS} for it in holders]


def put_back(holders: list[dict[str, Any]], numbers: list[dict[str, Any]]) -> None:
    for holder, values in zip(holders, numbers, strict=False):
        for name, value in values.items():
            if isinstance(holder.get(name), Tensor):
                holder[name].detach().copy_(value)  # in place, because others may hold the same tensor
            else:
                holder[name] = value.numpy()[()] if isinstance(value, Tensor) else value


class Environment:
    """A Gymnasium environment as the agent sees it: flat float32 observations, and actions in [-1, 1]."""

    def __init__(self, args: Args, **overrides: Any) -> None:
        warnings.filterwarnings("ignore", ".*(is out of date|capturable=True|TensorFloat32)")  # all by choice
        options = {"max_episode_steps": args.max_episode_steps, **args.env_kwargs, **overrides}
        seed_generators(args.seed)  # so that instances built at random are alike
        try:
            self.env = layer = gym.make(args.env_id, **options)
        except Exception as error:
            calls = inspect.getinnerframes(cast(Any, error.__context__ or error).__traceback__)
            packages = {call.frame.f_globals["__name__"].split(".")[0] for call in calls}
            if packages - {"gymnasium", "importlib", __name__.split(".")[0]}:
                raise  # the environment's own code failed, and its author needs the traceback
            raise RunError(f"cannot make {args.env_id} (MuJoCo tasks are v4 or v5): {error}") from error
        space, self.observation_space = self.env.action_space, self.env.observation_space
        if not isinstance(space, gym.spaces.Box) or not np.issubdtype(space.dtype, np.floating):
            raise RunError(f"{args.env_id} has the actions {space}; choose one with a continuous Box")
        if np.abs([space.low, space.high]).max() >= np.finfo(np.float32).max:
            raise RunError(f"{args.env_id} has unbounded actions; give its action Box finite bounds")
        with explain(f"{args.env_id} has observations of no fixed size", ValueError):
            self.observation_size, self.action_size = map(gym.spaces.flatdim, (self.observation_space, space))
        self.action_space, self.half_range = space, (space.high.astype(np.float64) - space.low) / 2
        self.time_limit = (self.env.spec and self.env.spec.max_episode_steps) or 10_000
        self.done, self.failed, self.statistics, self.spares = True, False, [], list[Environment]()
        while isinstance(layer, gym.Wrapper):  # those of NormalizeObservation and NormalizeReward
            if running_mean := vars(layer).get("obs_rms") or vars(layer).get("return_rms"):
                self.statistics += [vars(layer), vars(running_mean)]
            layer = layer.env

    def flatten(self, observation: Any) -> Array:
        flat = np.array(gym.spaces.flatten(self.observation_space, observation), np.float32)  # a copy
        if flat.size != self.observation_size:
            raise RunError(f"{self.observation_size} observations are declared, but {flat.size} returned")
        return require_finite("the observation", flat)

    def scale(self, action: Array) -> Array:
        space, shape = self.action_space, action.shape[:-1] + self.action_space.shape  # one, or a batch
        scaled = space.low + (require_finite("the action", action).reshape(shape) + 1) * self.half_range
        return np.asarray(np.minimum(scaled, space.high), space.dtype)  # rounding may overshoot the bound

    def reset(self, seed: int, saved: Iterable[dict] = (), frozen: bool = False) -> None:
        put_back(self.statistics, [it | {"_update_running_mean": False} if frozen else it for it in saved])
        self.episode: Any = {"seed": seed, "start": numbers_in(self.statistics), "actions": [], "states": []}
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            seed_generators(seed)  # an environment may draw from these, or seed them
            self.observation = self.flatten(self.env.reset(seed=seed)[0])
            self.torch_stream = torch.get_rng_state()  # its own, apart from the learner's
        self.rewards, self.terminated, self.done = list[float](), False, False

    def step(self, action: Array) -> tuple[Array, float, bool]:
        self.episode["states"].append(self.observation)
        self.episode["actions"].append(action)
        with torch.random.fork_rng([]):
            torch.set_rng_state(self.torch_stream)
            self.send(self.scale(action))
            self.torch_stream = torch.get_rng_state()
        return self.observation, self.rewards[-1], self.terminated

    def send(self, scaled_action: Array) -> None:
        self.done = self.failed = True  # unless the simulator answers
        observation, reward, terminated, truncated, _ = self.env.step(scaled_action)
        self.observation, self.terminated, self.failed = self.flatten(observation), bool(terminated), False
        self.rewards.append(require_finite("the reward", float(np.asarray(reward).item())))
        self.done = self.terminated or bool(truncated) or len(self.rewards) >= self.time_limit

    def state_dict(self) -> dict[str, Any] | None:
        return None if self.done else self.episode

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """A simulator's state cannot be saved in general, but its seed and the same actions rebuild it."""
        self.reset(saved["seed"], saved.get("start", []))  # format 1 has only the seed and the actions
        for n, action in enumerate(saved["actions"]):
            if self.done or ("states" in saved and not np.array_equal(self.observation, saved["states"][n])):
                self.done = True
                return say("note: the environment does not repeat the saved episode, so a new one starts")
            self.step(action.numpy())

    def close(self) -> None:
        for instance in (*self.spares, self):  # the spares are evaluation's
            with suppress(OSError, EOFError):  # a simulator in another process may have died
                instance.env.close()


def evaluate(agent: Agent, args: Args, trained: Environment, give_up: Callable = bool) -> dict[str, float]:
    """Play noise-free episodes in spare instances, and measure the critic's bias at their first states."""
    # The critic estimates an endless sum, so episodes outlast the time limit until γⁿ is under 1%.
    limit, horizon = trained.time_limit, next((n for n in range(10_001) if args.gamma**n < 0.01), 0)
    no_window: Any = {"render_mode": None} if args.env_kwargs.get("render_mode") == "human" else {}
    envs, metrics, options = [], dict[str, Any](), no_window | {"max_episode_steps": max(limit, horizon)}
    with ExitStack() as cleanup:
        cleanup.callback(set_generators, generator_states())
        for seed in np.random.default_rng([args.seed, 1]).integers(2**31, size=args.eval_episodes).tolist():
            envs.append(env := trained.spares.pop() if trained.spares else Environment(args, **options))
            cleanup.callback(lambda used: used.close() if used.failed else trained.spares.append(used), env)
            env.reset(seed, numbers_in(trained.statistics), frozen=True)
        torch.set_rng_state(env.torch_stream)  # so that no draw depends on how far training has come
        while running := [env for env in envs if not env.done]:
            if give_up():
                return {}
            states = torch.from_numpy(np.array([env.observation for env in running])).to(agent.device)
            actions = agent.act(states)
            metrics = metrics or {"q_estimate": agent.q_estimate(states, actions).mean().item()}
            for env, action in zip(running, trained.scale(actions.cpu().numpy()), strict=True):
                with suppress(*[Exception] * (len(env.rewards) >= limit)):  # it need not work past its limit
                    env.send(np.asarray(action))
    metrics["episodic_return"] = np.mean([sum(env.rewards[:limit]) for env in envs])
    if all(env.terminated or args.gamma ** len(env.rewards) < 0.01 for env in envs):
        mc_return = np.mean([args.gamma ** np.arange(len(env.rewards)) @ env.rewards for env in envs])
        metrics |= {"mc_return": mc_return, "q_bias": metrics["q_estimate"] - mc_return}
    return {f"eval/{name}": float(value) for name, value in metrics.items()}


def choose_device(name: str) -> str:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return "cpu"
    with explain(f"CUDA is not usable with --device {name}", RuntimeError, AssertionError, ValueError):
        torch.cuda.set_device(device := torch.zeros(1, device=name.replace("auto", "cuda")).device)
    return str(device)


def tune_torch(agent: Agent, threads: int = 1) -> ExitStack:
    """Turn on torch's fastest true float32 settings for this agent. Closing the result turns them back."""
    restore, matmul = ExitStack(), torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    restore.callback(torch.set_num_threads, torch.get_num_threads())
    restore.callback(torch.set_flush_denormal, sys.float_info.min / 2 == 0)
    restore.callback(setattr, matmul, "fp32_precision", before := matmul.fp32_precision)
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # Adam's averages for dead units decay into slow denormal numbers
    if agent.device == "cpu" and agent.hp.batch_size * agent.hp.hidden_size**2 > 2**22:  # worth its overhead
        matmul.fp32_precision = "bf16"  # moves products to oneDNN, twice as fast on AMD, but lets it round
    if not (probe := torch.full((256, 256), 1 + 2**-20)).equal(probe @ torch.eye(256)):
        matmul.fp32_precision = before
    return restore


def use_bfloat16(agent: Agent) -> None:
    """Middle layers only: rounded outputs would make twin critics tie, and so erase min against max."""
    if agent.device == "cpu" and not any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "bf16"))):
        say("note: this CPU has no bfloat16 instructions, so training is far faster with --precision fp32")

    def forward(layer: nn.Module, x: Tensor) -> Tensor:
        return nn.functional.linear(x.bfloat16(), *map(Tensor.bfloat16, layer.parameters())).float()

    for network in filter(lambda module: isinstance(module, Actor | Critic), agent.modules()):
        for layer in [module for module in network.modules() if isinstance(module, nn.Linear)][1:-1]:
            layer.forward = partial(forward, layer)  # type: ignore[method-assign]


def contents(holder: Any, depth: int, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The name and value of all that a dict, a list or an object holds, down to `depth`."""
    holder = dict(enumerate(holder)) if isinstance(holder, MutableSequence) else holder
    for key, value in (holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})).items():
        yield (name := f"{prefix}{id(key) if isinstance(key, Tensor) else key}"), value
        if depth > 1 and not callable(value) and not inspect.ismodule(value):
            yield from contents(value, depth - 1, f"{name}.")


class Recording:
    """A function, replayed by --compile or as a CUDA graph. A replay runs no Python, so that is checked."""

    def __init__(self, function: Callable[[], Any], run: "Run") -> None:
        self.function, self.run, self.calls, self.replay = function, run, 0, cast(Any, None)
        self.compile, self.cuda_graphs = run.args.compile, run.args.cuda_graphs and run.agent.device != "cpu"
        run.recordings.append(self)

    def __call__(self) -> Any:
        self.calls += 1
        if self.calls == 1 or not (self.compile or self.cuda_graphs):  # call 1 makes the optimizers' state
            return self.function()
        if not self.replay:
            return self.record()
        self.refuse(name for holder, name, value in self.watched if holder[name] is not value)
        if self.calls in (100, 10_000):
            self.check()
        return self.replay()

    def refuse(self, changes: Iterable[str]) -> None:
        for name in changes:
            way_out = "keep it in a tensor that changes in place, or add --no-compile --no-cuda-graphs"
            raise RunError(f"{name} changes, which a recorded update would ignore: {way_out}")

    def check(self) -> None:
        """Any Python value that the function reads, wherever it lives, shows in a new trace."""
        constants = zip(self.constants, (graph := self.trace()).buffers(), strict=False)
        if graph.code != self.code or not all(a is b or a.equal(b) for a, b in constants):
            self.refuse(["a Python value"])

    def python_state(self) -> dict[str, Any]:
        roots = dict(inspect.getclosurevars(getattr(self.function, "func", self.function)).nonlocals)
        roots |= {name: vars(module) for name, module in self.run.agent.named_modules(prefix="agent")}
        roots["a global generator"] = sys.intern(f"{random.getstate()}{np.random.get_state()}")  # for `is`
        return dict([*contents(roots, 5), *contents(globals(), 2)])

    def trace(self) -> torch.fx.GraphModule:
        """The function, with its backward passes and optimizer steps, as one graph of tensor operations."""
        with ExitStack() as undo:  # tracing runs the function, and that run must not count
            undo.callback(set_generators, generator_states())
            undo.callback(self.run.agent.zero_grad)  # a replay would leave them stale
            for name, value in self.python_state().items():
                if isinstance(value, Tensor) and not name.endswith("rows"):
                    undo.callback(value.detach().copy_, value.detach().clone())
                for group in value.param_groups if isinstance(value, torch.optim.Optimizer) else []:
                    undo.callback(group.update, dict(group))  # spell it out, for a compiler to fuse
                    group.update(fused=False, foreach=False, capturable=False, differentiable=True)
            before, graph = self.python_state(), make_fx(self.function, REWRITES)()
            self.refuse(name for name, value in self.python_state().items() if before.get(name) is not value)
        graph.graph.eliminate_dead_code(lambda node: "profiler" not in str(node.target))  # cannot compile
        return torch.fx.GraphModule(graph, graph.graph)

    @explain("recording the update failed, which --no-compile --no-cuda-graphs avoids", RuntimeError)
    def record(self) -> Any:
        """Make `replay`, in the course of one real call. The options keep REWRITES, and runs repeatable."""
        traced, call, options = self.trace(), self.function, {"cpp_wrapper": self.run.agent.device == "cpu"}
        self.code, self.constants = traced.code, list(traced.buffers())
        self.watched: Any = [(holder, *item) for holder in self.run.settings for item in holder.items()]
        if self.compile:
            # torch's cache ignores the CPU's vector width, and code made for another width corrupts memory.
            torch.compiler.config.cache_key_tag = torch.backends.cpu.get_cpu_capability()
            options |= {"pattern_matcher": False, "fallback_random": True, "deterministic": True}
            self.replay = call = torch.no_grad()(torch._inductor.compile)(traced, [], options)
        if not self.cuda_graphs:
            return call()
        graph, stream = cast(Any, torch.cuda.CUDAGraph()), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # a real call warms the stream up
            result = call()
        torch.compiler.config.force_cudagraph_gc = True  # a collection during the capture could abort it
        with torch.cuda.graph(graph, stream=stream):  # notes the kernels, and runs none
            output = call()
        torch.cuda.synchronize()  # the capture rewinds the noise on its stream, which could race a replay
        self.replay = lambda: graph.replay() or output
        return result


class Run:
    """Everything around the training loop: the step count, logging, evaluation and checkpoints."""

    def __init__(self, args: Args, env: Environment, agent: Agent, buffer: ReplayBuffer, **more: Any) -> None:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else np.inf
        if buffer.rows.is_cpu and buffer.rows.nbytes > memory:  # Unix would object only once it had filled
            raise RunError(f"--buffer-size needs {buffer.rows.nbytes / 1e9:.1f} GB of {memory / 1e9:.1f} GB")
        self.args, self.env, self.agent, self.path = args, env, agent, Path(str(args.run_dir))
        held = {k: v for k, v in contents(vars(agent), 2) if hasattr(v, "state_dict") and not callable(v)}
        self.parts = {"env": env, "agent": agent, "buffer": buffer, **held, **more}
        self.groups = {it: it.param_groups for it in self.parts.values() if hasattr(it, "param_groups")}
        self.settings: Any = sum(self.groups.values(), [vars(agent), vars(args), *map(vars, self.groups)])
        self.losses: dict[str, list[Tensor]] = {}  # since the last report; on the device, so as not to wait
        self.step, self.evaluated_step, self.stop_signal, self.saved_at = 0, 0, 0, time.perf_counter()
        self.note, self.tracker, self.recordings = cache(say), None, list[Recording]()  # a note is said once
        libraries = sorted({"torch", "gymnasium", "mujoco", "numpy"} & sys.modules.keys())
        self.config: dict[str, Any] = {"format_version": 2, "script": Args.exp_name, "device": agent.device}
        self.config["versions"] = {library: str(sys.modules[library].__version__) for library in libraries}
        self.config["args"] = json.loads(json.dumps(asdict(args), default=str))

    def progress(self) -> dict[str, Any]:
        """The id and step of the run in the directory. Refuses one that these arguments cannot continue."""
        if not any(self.path.glob("[!.]*")):
            return {"run_id": os.urandom(4).hex(), "saved_step": 0}
        with explain(f"{self.path} is not empty and holds no run", OSError, ValueError, KeyError, TypeError):
            saved = json.loads((self.path / "config.json").read_bytes())
            if saved["format_version"] > self.config["format_version"]:
                raise RunError(f"{self.path} has the newer format {saved['format_version']}; upgrade")
            if saved["script"] != self.config["script"]:
                raise RunError(f"{self.path} holds a run of {saved['script']}.py; use another --run-dir")
            for name, value in self.config["args"].items():
                if name not in FREE_FLAGS and (old := saved["args"].get(name)) != value:
                    raise RunError(f"{self.path} was run with --{name.replace('_', '-')} {old}, not {value}")
            return {"run_id": saved["run_id"], "saved_step": saved["saved_step"]}

    @contextmanager
    def open(self) -> Iterator[None]:
        """Claim the directory and continue from its checkpoint. Save when the block ends, however it does."""
        args, path = self.args, self.path
        with tune_torch(self.agent, args.threads) as self.exits:
            self.exits.callback(self.env.close)
            if wandb := args.track and __import__("wandb"):
                with explain("--track needs `wandb login`, or WANDB_MODE=offline", wandb.Error):
                    wandb.login()
            self.progress()  # refuse before anything is written
            with suppress(OSError), explain(f"{path} is in use by another run", Timeout):  # if it has locks
                self.exits.enter_context(FileLock(path / ".lock", timeout=0))
            self.config |= self.progress()  # the lock's last holder may have saved since
            self.step = self.config["saved_step"]
            if self.step >= args.total_timesteps:
                yield
                return say(f"{path} already has {self.step:,} steps; a larger --total-timesteps extends it")
            self.catch_signals()
            self.load()
            if wandb:
                place = {"project": args.wandb_project_name, "entity": args.wandb_entity, "dir": path}
                place |= {"name": path.name, "id": self.config["run_id"], "config": self.config["args"]}
                with explain("wandb did not start", wandb.Error):
                    self.tracker = wandb.run or self.exits.enter_context(wandb.init(**place, resume="allow"))
                self.tracker.define_metric("*", step_metric="global_step")  # wandb's own step cannot go back
            say(f"{args.exp_name} on {args.env_id}, from step {self.step:,} | device {self.agent.device}")
            say(f"episodes capped at {self.env.time_limit:,} steps | run directory {path}")
            self.start_bar()
            try:
                yield
                self.evaluate_if_due(give_up=bool)
                self.save()
                return say(f"Finished {self.step:,} steps in {path}")
            except RunError as error:  # a run that diverged or missed an edit keeps its last good checkpoint
                raise RunError(f"stopped at step {self.step}: {error}") from error
            except BaseException:
                self.save()
                command = [*sys.orig_argv, *([] if str(path) in sys.argv else ["--run-dir", str(path)])]
                say(f"Saved at step {self.step:,}. To continue:\n{shlex.join(command)}")
                if not self.stop_signal:
                    raise
        sys.exit(128 + self.stop_signal)

    def catch_signals(self) -> None:
        def request_stop(number: int, _frame: object) -> None:
            self.stop_signal = number
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C exits at once

        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            with suppress(AttributeError, ValueError):  # Windows lacks some, and only the main thread may ask
                if signal.getsignal(number := getattr(signal, name)) != signal.SIG_IGN or name != "SIGHUP":
                    self.exits.callback(signal.signal, number, signal.signal(number, request_stop))

    def start_bar(self) -> None:
        phase, end = "training", self.args.total_timesteps
        if self.step < (starts := self.args.learning_starts):  # these fast steps would spoil the time left
            phase, end = "random warm-up" + " only, so nothing is learnt," * (end <= starts), min(end, starts)
        say(f"{phase} until step {end:,}")
        self.bar = tqdm(desc=phase, total=end, initial=self.step, unit="step", smoothing=0.01, disable=None)
        self.exits.callback(self.bar.close)
        self.logged_at, self.logged_step = time.perf_counter(), self.step

    def begin_step(self) -> None:
        self.evaluate_if_due(give_up=lambda: self.stop_signal)  # a resumed run makes up for it
        if self.stop_signal:
            raise KeyboardInterrupt
        if self.step == self.bar.total or time.perf_counter() - self.saved_at >= self.args.checkpoint_seconds:
            self.save()
        if self.step == self.bar.total:  # the warm-up has ended
            self.bar.close()
            self.start_bar()
        self.step += 1

    def end_step(self) -> None:
        self.bar.update()
        if self.step % 100 == 0:
            now, steps = time.perf_counter(), self.step - self.logged_step
            self.log({"charts/SPS": round(steps / (now - self.logged_at), 1), **self.mean_losses()})
            self.losses, self.logged_at, self.logged_step = {}, now, self.step
        if self.env.done and (length := len(self.env.rewards)):
            self.log({"charts/episodic_return": sum(self.env.rewards), "charts/episodic_length": length})
            if not self.env.terminated and length < (self.args.max_episode_steps or 0):
                self.note("note: the environment's own time limit comes before --max-episode-steps")

    def evaluate_if_due(self, give_up: Callable[[], object]) -> None:
        due = self.step > self.evaluated_step and self.step % (self.args.eval_frequency or np.inf) == 0
        if due and (row := evaluate(self.agent, self.args, self.env, give_up)):
            self.log(row)
            self.evaluated_step, bias = self.step, row.get("eval/q_bias", np.nan)
            self.bar.set_postfix_str(f"return {row['eval/episodic_return']:.5g}, bias {bias:+.3g}")
            say(f"step {self.step:,}: {self.bar.postfix}")
            if np.isnan(bias):
                self.note("note: eval/q_bias is left out, because episodes end before the discount has faded")

    def record_losses(self, losses: dict[str, Tensor]) -> None:
        for name, loss in losses.items():
            self.losses.setdefault(name, []).append(loss.clone())  # a CUDA graph overwrites its outputs

    def mean_losses(self) -> dict[str, float]:
        return {k: require_finite("a loss", torch.stack(v).mean().item()) for k, v in self.losses.items()}

    def log(self, metrics: dict[str, float]) -> None:
        row = {"global_step": self.step, **metrics}
        with explain(f"cannot write in {self.path}", OSError), open(self.path / "metrics.jsonl", "a") as file:
            print(json.dumps(row, default=float), file=file)
        if self.tracker:
            self.tracker.log(row)

    def write(self, name: str, content: Any) -> None:
        """Write text, or a torch file. A rename is atomic, so a crash leaves the old file or the new one."""
        content = tree_map_only(Array | np.generic, torch.as_tensor, content)  # for weights_only
        with explain(f"cannot write {self.path / name}", OSError, RuntimeError), ExitStack() as cleanup:
            cleanup.callback((draft := self.path / f".{name}.draft").unlink, missing_ok=True)
            with draft.open("wb") as file:
                file.write(content.encode()) if isinstance(content, str) else torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path / name)

    def save(self) -> None:
        self.mean_losses()  # a run that has diverged, or ignored an edit, must not be saved
        require_finite("a weight", nn.utils.parameters_to_vector(self.agent.parameters()).numpy(force=True))
        for recording in filter(lambda recording: recording.replay, self.recordings):
            recording.check()
        state = {name: part.state_dict() for name, part in self.parts.items()} | generator_states()
        state |= self.config | {name: getattr(self, name) for name in ("step", "evaluated_step", "losses")}
        state["numbers"] = numbers_in([*self.env.statistics, *self.settings, *map(vars, self.recordings)])
        self.write("checkpoint.pt", state | {"metrics": (self.path / "metrics.jsonl").read_text()})
        self.write("agent.pt", {name: weight.cpu() for name, weight in state["agent"].items()})
        self.write("statistics.pt", numbers_in(self.env.statistics))  # the config comes last, as a receipt
        self.write("config.json", json.dumps(self.config | {"saved_step": self.step}, indent=2))
        self.saved_at = time.perf_counter()

    def load(self) -> None:
        state: dict[str, Any] = {"metrics": "", "numbers": []}
        if (path := self.path / "checkpoint.pt").exists() or self.step:
            with explain(f"{path} is missing or damaged", Exception), zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load ignores the checksums
                    raise ValueError("a checksum is wrong")
                state |= torch.load(path, map_location="cpu", weights_only=True)
            if state.get("run_id") != self.config["run_id"] or state["format_version"] > 2:
                raise RunError(f"{path} has a newer format, or belongs to another run")
            for name in filter(state.get, self.parts):
                self.parts[name].load_state_dict(state[name])
            for optimizer, groups in self.groups.items():
                optimizer.param_groups = groups  # its own, since a schedule may hold their learning rates
            put_back([*self.env.statistics, *self.settings, *map(vars, self.recordings)], state["numbers"])
            self.step, self.evaluated_step = state["step"], state["evaluated_step"]
            self.losses = tree_map_only(Tensor, lambda loss: loss.to(self.agent.device), state["losses"])
            set_generators(state)
        self.write("config.json", json.dumps(self.config, indent=2))
        self.write("metrics.jsonl", state["metrics"])  # rows after the checkpoint will be logged again
        self.write(f"source-from-step-{self.step}.txt", SOURCE)


def checked(args: Args) -> Args:
    """A copy with plain numbers and an absolute `run_dir`. Refuses a value that its annotation rules out."""
    name = re.sub(r"[^\w.-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__")
    path = Path(args.run_dir or f"runs/{name}{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}")
    args = replace(args, run_dir=str(path.expanduser().absolute()))
    for name, hint in get_type_hints(type(args), include_extras=True).items():
        flag, value = "--" + name.replace("_", "-"), getattr(args, name)
        if get_origin(hint) is Literal and value not in get_args(hint):
            raise RunError(f"{flag} must be one of {get_args(hint)}, not {value}")
        if get_origin(hint) is Annotated and value is not None:
            whole, interval = get_args(hint)[0] is not float, get_args(hint)[1]
            low, high = map(float, interval[1:-1].split(","))
            on_edge = (interval[0], value) == ("[", low) or (interval[-1], value) == ("]", high)
            if not (low < value < high or on_edge) or (whole and value % 1):
                raise RunError(f"{flag} must be a {'whole ' * whole}number in {interval}, not {value}")
            setattr(args, name, int(value) if whole else float(value))
    return args


def parse_args() -> Args:
    spec: Any = partial(tyro.constructors.PrimitiveConstructorSpec, 1, str_from_instance=lambda x: [str(x)])
    as_json = explain("--env-kwargs is not a JSON object", Exception)(lambda words: {**json.loads(words[0])})
    count = spec("INT", lambda words: int(n) if (n := float(words[0])).is_integer() else n, np.isscalar)
    specs = {int: count, dict[str, Any]: spec("JSON", as_json, lambda value: isinstance(value, dict))}
    (registry := tyro.constructors.ConstructorRegistry()).primitive_rule(lambda info: specs.get(info.type))
    return tyro.cli(Args, registry=registry)


if __name__ == "__main__" and SOURCE:
    sys.path.append(os.getcwd())  # so that --env-id module:Id finds a module in the current folder
    try:
        train(parse_args())
    except RunError as error:
        sys.exit("error: " + " ".join(str(error).split()))
