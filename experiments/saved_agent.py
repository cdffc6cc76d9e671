"""Rebuilds the agent in a run directory, whichever script trained it."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from scripts import import_script


class SavedAgent(NamedTuple):
    script: Any
    args: Any
    agent: Any
    step: int
    time_limit: int


def load_agent(run_dir: Path, script_name: str | None = None, **overrides: Any) -> SavedAgent:
    """Loads onto the CPU. `overrides` replace the run's arguments."""
    try:
        config = json.loads((run_dir / "config.json").read_bytes())
        script_name = script_name or config["script"]
        networks = torch.load(run_dir / "agent.pt", weights_only=True)
    except Exception as error:
        sys.exit(f"error: {run_dir} holds no saved agent: {str(error).partition(chr(10))[0]}")
    script = import_script(str(script_name))
    args = script.Args(**config["args"] | {"device": "cpu"} | overrides)
    try:
        script.check_args(args)
        script.configure_torch(args)
        env = script.Environment(args)
    except script.RunError as error:
        sys.exit(f"error: {error}")
    agent = script.Agent(env.observation_size, env.action_size, args)
    agent.load_state_dict(networks)
    if args.precision == "bf16":
        script.use_bfloat16(agent)
    return SavedAgent(script, args, agent, config["saved_step"], env.time_limit)
