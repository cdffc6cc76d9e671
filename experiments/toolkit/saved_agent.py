"""Rebuilds the agent in a run directory, whichever script trained it, or in a copy of its actor alone."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from toolkit.scripts import import_script, other_code

FOR_TRAINING_ONLY = ("critic", "target_")  # how the names start of the weights that actor.pt leaves out


class SavedAgent(NamedTuple):
    script: Any
    args: Any
    agent: Any
    config: dict[str, Any]
    statistics: list[dict[str, Any]]
    env: Any  # closed already; it still knows its limit, its spaces and the training statistics

    @property
    def step(self) -> int:
        return self.config["saved_step"]

    def close_spares(self) -> None:
        while self.env.spares:
            self.env.spares.pop().close()


@contextmanager
def saved_agent(run_dir: Path, script_name: str | None = None, **overrides: Any) -> Iterator[SavedAgent]:
    """On the CPU, and with training's numerical settings. `overrides` replace the run's arguments."""
    try:
        config = json.loads((run_dir / "config.json").read_bytes())
        script_name = script_name or config["script"]
        actor_only = (run_dir / "actor.pt").exists() and not (run_dir / "agent.pt").exists()
        networks = torch.load(run_dir / ("actor.pt" if actor_only else "agent.pt"), weights_only=True)
        statistics = torch.load(run_dir / "statistics.pt") if config["format_version"] > 1 else []
    except Exception as error:
        sys.exit(f"error: {run_dir} holds no saved agent: {str(error).partition(chr(10))[0]}")
    script = import_script(str(script_name))
    if other_code(run_dir, Path(script.__file__)):
        print(f"note: {script.__file__} is not the code that trained this run, which the run's folder keeps")
    try:
        args = script.checked(script.Args(**config["args"] | {"device": "cpu"} | overrides))
        env = script.Environment(args)
        script.put_back(env.statistics, statistics)
        env.close()  # there may be room for only one instance
        if env.statistics and not statistics:
            sys.exit(
                f"error: {run_dir} was saved without the statistics that its environment normalizes with"
            )
        agent = script.Agent(env.observation_size, env.action_size, args)
        if actor_only:  # with NaN for the rest, an edited policy that reads them stops, and does not guess
            rest = {k: v for k, v in agent.state_dict().items() if k.startswith(FOR_TRAINING_ONLY)}
            networks |= {name: weight * torch.nan for name, weight in rest.items()}
        agent.load_state_dict(networks)
        if args.precision == "bf16":
            script.use_bfloat16(agent)
        saved = SavedAgent(script, args, agent, config, statistics, env)
        with script.tune_torch(agent) as cleanup:
            cleanup.callback(saved.close_spares)
            yield saved
    except script.RunError as error:
        sys.exit(f"error: {error}")


def write_actor(saved: SavedAgent, folder: Path) -> None:
    """A folder that `saved_agent` reads, without the critics, the targets and the run's own path."""
    weights = {k: v for k, v in saved.agent.state_dict().items() if not k.startswith(FOR_TRAINING_ONLY)}
    config = saved.config | {"args": saved.config["args"] | {"run_dir": None}}
    try:
        folder.mkdir(parents=True)
        torch.save(weights, folder / "actor.pt")
        torch.save(saved.statistics, folder / "statistics.pt")
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    except OSError as error:
        sys.exit(f"error: --save-actor needs a new folder that it can write: {error}")
    print(f"Wrote {folder}")
