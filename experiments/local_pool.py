"""Runs a sweep's jobs on this machine."""

import subprocess
import time
from collections.abc import Generator

from jobs import Job


def run_locally(
    jobs: list[Job], workers: int, gpus: tuple[int, ...]
) -> Generator[dict[Job, bool], None, None]:
    """Yields, several times a second, the jobs that have just ended and whether each succeeded."""
    waiting = list(jobs)
    running: dict[int, tuple[Job, subprocess.Popen]] = {}
    try:
        while waiting or running:
            for slot in range(workers):
                if waiting and slot not in running:
                    job = waiting.pop(0)
                    device = ["--device", f"cuda:{gpus[slot % len(gpus)]}"] if gpus else []
                    running[slot] = job, job.start(*device)
            time.sleep(0.2)
            ended = {}
            for slot, (job, process) in list(running.items()):
                if process.poll() is not None:
                    del running[slot]
                    ended[job] = process.returncode == 0
                    if ended[job]:
                        job.mark_finished()
            yield ended
    finally:
        processes = [process for _, process in running.values()]
        try:
            for process in processes:
                process.terminate()  # each saves a checkpoint, then exits
            for process in processes:
                process.wait()
        finally:  # a second Ctrl-C
            for process in processes:
                process.kill()
