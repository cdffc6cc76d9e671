"""Score a run's saved policy, and film it.

python experiments/replay.py RUN_DIR --video hop.mp4
"""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import imageio.v2 as imageio
import numpy as np
import torch
import tyro
from PIL import Image
from toolkit.saved_agent import SavedAgent, saved_agent, write_actor

RENDERING_HELP = (
    "For MuJoCo with no screen, install libegl1 and libgl1-mesa-dri and set MUJOCO_GL=egl, or install"
    " libosmesa6 and set MUJOCO_GL=osmesa. For classic control, pip install 'gymnasium[classic-control]'."
)


def follow_the_robot(env: Any) -> None:
    """MuJoCo's free camera stands still, and a robot that has learned to run leaves the picture."""
    if hasattr(env, "mujoco_renderer") and env.mujoco_renderer.camera_id == -1:
        names = [env.model.camera(index).name for index in range(env.model.ncam)]
        if "track" in names:
            env.mujoco_renderer.camera_id = names.index("track")


def film(saved: SavedAgent, seed: int, path: Path, size: int, seconds: float) -> None:
    try:
        env = saved.script.Environment(saved.args, render_mode="rgb_array")
        env.reset(seed, saved.script.numbers_in(saved.env.statistics), frozen=True)
        follow_the_robot(env.env.unwrapped)
        Image.fromarray(env.env.render())
    except Exception as error:
        sys.unraisablehook = lambda _: None  # the half-made renderer fails again when it is collected
        sys.exit(f"error: rendering cannot start ({error}). {RENDERING_HELP}")
    steps_per_second = env.env.metadata.get("render_fps", 30)
    stride = math.ceil(steps_per_second / 25)  # real time, at 25 frames a second or fewer
    fps = steps_per_second / stride

    def frames() -> Iterator[np.ndarray]:
        while not env.done and len(env.rewards) < seconds * steps_per_second:
            if len(env.rewards) % stride == 0:
                image = Image.fromarray(env.env.render())
                yield np.asarray(image.resize((size, round(size * image.height / image.width))))
            env.step(saved.agent.act(torch.from_numpy(env.observation)).numpy())

    path.parent.mkdir(parents=True, exist_ok=True)
    timing: dict = {"duration": 1000 / fps, "loop": 0} if path.suffix.lower() == ".gif" else {"fps": fps}
    with imageio.get_writer(path.absolute(), **timing) as writer:
        for frame in frames():
            writer.append_data(frame)  # type: ignore[attr-defined]
    env.close()
    print(f"Wrote {path}")


def score(saved: SavedAgent) -> list[Any]:
    """Print the script's own evaluation. Returns the environments that it played in."""
    played, make = [], saved.script.Environment

    def make_and_keep(*args: Any, **kwargs: Any) -> Any:
        played.append(make(*args, **kwargs))
        return played[-1]

    with patch.object(saved.script, "Environment", make_and_keep):
        metrics = saved.script.evaluate(saved.agent, saved.args, saved.env)
    saved.close_spares()  # the film needs an instance, and there may be room for only one
    returns = [sum(env.rewards[: saved.env.time_limit]) for env in played]
    print(f"{saved.args.exp_name} on {saved.args.env_id} at step {saved.step:,}, {len(played)} episodes")
    extremes = f"from {min(returns):.2f} to {max(returns):.2f}"
    print(f"return {np.mean(returns):.2f} ± {np.std(returns):.2f} ({extremes})")
    if math.isfinite(metrics.get("eval/q_bias", math.nan)):
        print(f"critic {metrics['eval/q_estimate']:.2f}, Monte Carlo return {metrics['eval/mc_return']:.2f}")
    return played


def replay(
    run_dir: Path,
    /,
    episodes: int = 10,
    seed: int | None = None,
    video: Path | None = None,
    size: int = 480,
    seconds: float = math.inf,
    script: str | None = None,
    save_actor: Path | None = None,
) -> None:
    """Score the saved policy of a run with noise-free episodes.

    Args:
        run_dir: A run directory of any of the scripts, or a folder from --save-actor.
        episodes: How many episodes to score.
        seed: Chooses the episodes; by default they are those of the run's own evaluations.
        video: Film the first episode to this .mp4 or .gif file.
        size: The video's width in pixels.
        seconds: End the video after this long.
        script: The script that trained the run, if it is in neither this folder nor the project's.
        save_actor: Copy the policy alone to this new folder, which is small enough to share.
    """
    if video and (video.suffix.lower() not in (".mp4", ".gif") or size < 16 or not seconds > 0):
        sys.exit("error: --video needs a .mp4 or .gif name, a --size of 16 or more, and --seconds above 0")
    if video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    if video:
        try:  # this import loads OpenGL. If that fails, the policy can still be scored without it.
            import mujoco  # noqa: F401
        except Exception as error:
            print(f"note: MuJoCo cannot render here ({error})", file=sys.stderr)
            os.environ["MUJOCO_GL"] = "disable"

    overrides = {"eval_episodes": episodes} | ({} if seed is None else {"seed": seed})
    with saved_agent(run_dir, script, **overrides) as saved:
        first, *_ = score(saved)
        if save_actor:
            write_actor(saved, save_actor)
        if video:
            film(saved, first.episode["seed"], video, size, seconds)


if __name__ == "__main__":
    tyro.cli(replay)
