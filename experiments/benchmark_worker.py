"""One contestant of benchmark.py. The clock lives in the environment, so every program is timed alike."""

import json
import os
import resource
import sys
import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from scripts import import_script

WARM_UP_UPDATES = 100  # compiling and graph capture happen here, off the clock


class Turnstile(gym.Wrapper):
    """Reports the first step, the end of the warm-up and the end of each turn, and waits for the next."""

    def __init__(self, env: gym.Env, warm_up_steps: int, turn_steps: int) -> None:
        super().__init__(env)
        self.warm_up_steps, self.turn_steps, self.steps = warm_up_steps, turn_steps, 0
        self.reports = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # whatever the program prints goes to its log
        self.started = time.perf_counter()

    def step(self, action: Any) -> Any:
        timed_steps = self.steps - self.warm_up_steps
        if self.steps == 0 or (timed_steps >= 0 and timed_steps % self.turn_steps == 0):
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
                1 if sys.platform == "darwin" else 1024
            )
            report = {
                "steps": self.turn_steps,
                "seconds": time.perf_counter() - self.started,
                "peak_bytes": peak,
            }
            print(json.dumps(report), file=self.reports, flush=True)
            if self.steps and not sys.stdin.readline():
                sys.exit()
            self.started = time.perf_counter()
        self.steps += 1
        return self.env.step(action)


def run_peer(program: str, env: gym.Env, args: Any) -> None:
    from stable_baselines3.common.noise import NormalActionNoise

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take most of a shared GPU
    if args.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    torch.set_num_threads(args.threads)
    zeros = np.zeros(gym.spaces.flatdim(env.action_space))
    shared = (
        "learning_rate",
        "buffer_size",
        "learning_starts",
        "batch_size",
        "tau",
        "gamma",
        "seed",
        "device",
    )
    __import__({"sb3": "stable_baselines3", "sbx": "sbx"}[program]).TD3(
        "MlpPolicy",
        env,
        action_noise=NormalActionNoise(zeros, zeros + args.exploration_noise),
        policy_delay=args.policy_frequency,
        target_policy_noise=args.policy_noise,
        target_noise_clip=args.noise_clip,
        policy_kwargs={"net_arch": [args.hidden_size] * 2},
        **{name: getattr(args, name) for name in shared},
    ).learn(args.total_timesteps)


def run_limit(td3: Any, env: gym.Env, args: Any) -> None:
    """Only the simulator, and the matrix products that a TD3 step cannot do without."""
    device = td3.configure_torch(args)
    dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    hidden = torch.randn(args.batch_size, args.hidden_size, device=device, dtype=dtype)
    weights = torch.randn(args.hidden_size, args.hidden_size, device=device, dtype=dtype)
    # Over two steps, a middle layer is multiplied 23 times (12 forward, 11 backward) and a first layer 18.
    width = 18 * gym.spaces.flatdim(env.observation_space)
    inputs, first = (torch.randn(rows, width, device=device) for rows in (args.batch_size, args.hidden_size))

    def products() -> None:
        torch.mm(inputs, first.T)
        for _ in range(23):
            torch.mm(hidden, weights)

    calls = td3.cuda_graph_calls(products).__next__ if device != "cpu" else products
    actions = [env.action_space.sample() for _ in range(101)]
    env.reset(seed=args.seed)
    for step in range(args.total_timesteps):
        if step >= args.learning_starts and step % 2 == 0:
            if device != "cpu":
                torch.cuda.synchronize()
            calls()
        if any(env.step(actions[step % len(actions)])[2:4]):
            env.reset()


def main(program: str, env_id: str, turn_steps: str, scratch: str, *flags: str) -> None:
    script = import_script("td3" if program in ("sb3", "sbx", "limit") else program)
    sys.argv[1:] = ["--learning-starts", "1000", "--total-timesteps", "1e9", "--eval-frequency", "0", *flags]
    args = script.parse_args()
    if hasattr(os, "sched_setaffinity") and (args.device == "cpu" or not torch.cuda.is_available()):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.threads :])

    def make(**kwargs: Any) -> gym.Env:
        return Turnstile(gym.make(env_id, **kwargs), args.learning_starts + WARM_UP_UPDATES, int(turn_steps))

    if program in ("sb3", "sbx"):
        run_peer(program, make(**args.env_kwargs), args)
    elif program == "limit":
        run_limit(script, make(**args.env_kwargs), args)
    else:
        gym.register("Timed-v0", make, order_enforce=False, disable_env_checker=True)
        args.env_id, args.run_dir, args.eval_frequency = "Timed-v0", os.path.join(scratch, "run"), 0
        script.train(args)


if __name__ == "__main__":
    main(*sys.argv[1:])
