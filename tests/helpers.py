import importlib.util
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = ["td3", "td3_ablation", "be_td3", "expd3", "expddpg"]
# For slow tests of the plumbing alone, which test_family.py holds identical in all five scripts.
one_script = pytest.mark.parametrize("script", ["be_td3"], indirect=True)
TINY = {
    "env_id": "toy_envs:Toy-v0",
    "hidden_size": 16,
    "batch_size": 16,
    "buffer_size": 1000,
    "learning_starts": 30,
    "total_timesteps": 120,
    "eval_frequency": 0,
    "device": "cpu",
}


def train(script, run_dir, kind=None, **settings):
    """Train in this process. `kind` names a class in toy_envs."""
    if kind:
        settings["env_kwargs"] = {"kind": kind}
    return script.train(script.Args(**TINY | {"run_dir": run_dir and str(run_dir)} | settings))


def edited(script, *edits):
    """Import a copy of the script, in which each (old, new) pair has replaced its one occurrence."""
    source = Path(script.__file__).read_text("utf-8")
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path = Path(f"edit_{uuid.uuid4().hex}", Path(script.__file__).name).absolute()
    path.parent.mkdir()
    path.write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location(path.parent.name, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def flags(**settings):
    return [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), str(value))]


def start(program, *words, cwd=None, **variables):
    """Start a script or tool as a user would."""
    return subprocess.Popen(
        [sys.executable, ROOT / program, *map(str, words)],
        cwd=cwd,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run(program, *words, status=0, **options):
    process = start(program, *words, **options)
    stdout, stderr = process.communicate(timeout=500)
    assert process.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def rows(run_dir):
    """The logged rows, without timings."""
    lines = (run_dir / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key != "charts/SPS"} for line in lines]


def write_run(path, returns, planned=None, more_rows=(), **args):
    """A run directory for the plots, with an evaluation every ten steps."""
    (path := Path(path)).mkdir(parents=True)
    args = {"env_id": "E-v0", "exp_name": "td3", "seed": 1, "eval_frequency": 10, "gamma": 0.99} | args
    args["total_timesteps"] = 10 * (planned or len(returns))
    config = {"script": "td3", "saved_step": 10 * len(returns), "args": args}
    (path / "config.json").write_text(json.dumps(config))
    logged = [{"global_step": 10 * i, "eval/episodic_return": value} for i, value in enumerate(returns, 1)]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*logged, *more_rows]))


def column(run_dir, name):
    return [row[name] for row in rows(run_dir) if name in row]


def weights(run_dir):
    networks = torch.load(run_dir / "agent.pt", weights_only=True)
    return torch.cat([tensor.flatten() for tensor in networks.values() if tensor.is_floating_point()])


def checkpoint(run_dir):
    return torch.load(run_dir / "checkpoint.pt", weights_only=True)


def stored_transitions(run_dir):
    return torch.cat(checkpoint(run_dir)["buffer"]["chunks"])


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(first, second):
    assert torch.equal(weights(first), weights(second))
    assert rows(first) == rows(second)


def assert_resumes_exactly(script, kind=None, stops=(75,), **settings):
    for stop in stops:
        train(script, "parts", kind, **settings | {"total_timesteps": stop})
    assert_same_run(train(script, "parts", kind, **settings), train(script, "whole", kind, **settings))


def recorded(script, function, agent, args):
    """The function as `train` would call it, without a run around it."""
    return script.Recording(function, SimpleNamespace(args=args, agent=agent, recordings=[], settings=[]))


def make_learner(script, device="cpu", rows=50, **settings):
    """An agent and a part-filled buffer, the same for every call, and their update."""
    torch.manual_seed(0)
    args = script.Args(**{"hidden_size": 16, "batch_size": 32} | settings)
    agent, buffer = script.Agent(3, 2, args, device), script.ReplayBuffer(3, 2, 200, device)
    add_rows(buffer, rows)

    def update():
        batch = buffer.sample(args.batch_size)
        loss = agent.update_critic(batch)
        agent.update_actor(batch)
        agent.update_targets()
        return loss

    return args, agent, buffer, update


def add_rows(buffer, count, reward=0.0):
    generator = torch.Generator().manual_seed(buffer.added)
    for row in torch.rand(count, 9, generator=generator).numpy():
        buffer.add(row[:3], row[3:5], row[5:8], reward + row[8], row[8] > 0.8)


def play_out_changes(agent, buffer, update):
    """Updates, while what a frozen graph could miss changes between them. Returns the losses."""
    torch.manual_seed(1)
    losses = []
    for step in range(12):
        for switch in agent.buffers():  # the bandit's arm, or Eq. 9's critic
            switch.fill_(step % 3 == 1)
        if step == 6:
            add_rows(buffer, 50, reward=10.0)
        losses.append(update().item())
    return losses


def parameters(agent):
    return torch.nn.utils.parameters_to_vector(agent.parameters()).detach()
