"""Runs a sweep's jobs as a SLURM job array, through submitit."""

import os
import signal
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import submitit
from jobs import Job


@dataclass
class SlurmOptions:
    partition: str | None = None  # by default the cluster's own
    minutes: int = 240  # the time limit, after which a job is requeued and resumes
    gpus: int = 0  # for each job
    cpus: int = 1  # for each job
    memory_gb: int = 8  # for each job
    sbatch: dict[str, str] = field(default_factory=dict)  # more sbatch options, as pairs: account lab qos low
    wait: bool = True  # follow the jobs, or return once they are submitted


class Requeueable:
    """The callable that submitit runs on a node."""

    def __call__(self, job: Job) -> bool:
        status = job.start().wait()
        if any(status in (128 + number, -number) for number in (signal.SIGTERM, signal.SIGUSR2)):
            time.sleep(120)  # SLURM's signal reached the run first; returning now would forgo the requeue
        if status == 0:
            job.mark_finished()
        return status == 0

    def checkpoint(self, job: Job) -> submitit.helpers.DelayedSubmission:
        """Called on pre-emption and before the time limit. The run saves, and the same command resumes it."""
        children = psutil.Process().children()
        for child in children:
            child.terminate()
        psutil.wait_procs(children, timeout=80)
        return submitit.helpers.DelayedSubmission(self, job)


def submit(jobs: list[Job], options: SlurmOptions, workers: int | None) -> list[submitit.Job]:
    # A node must import this module to unpickle the callable.
    folders = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    executor = submitit.SlurmExecutor(jobs[0].log.parent / "slurm", max_num_timeout=1000)
    executor.update_parameters(
        job_name="sweep",
        partition=options.partition,
        time=options.minutes,
        gpus_per_node=options.gpus or None,
        cpus_per_task=options.cpus,
        mem=f"{options.memory_gb}G",
        array_parallelism=workers or len(jobs),
        signal_delay_s=min(90, options.minutes * 30),
        additional_parameters=options.sbatch,
    )
    return executor.map_array(Requeueable(), jobs)


def follow(jobs: list[Job], submitted: list[submitit.Job]) -> Generator[dict[Job, bool], None, None]:
    """Yields, every few seconds, the jobs that have just ended and whether each succeeded."""
    running = dict(zip(jobs, submitted, strict=True))
    try:
        while running:
            time.sleep(2)
            ended = [job for job, slurm_job in running.items() if slurm_job.done()]
            for job in ended:
                del running[job]
            yield {job: job.is_finished() for job in ended}
    finally:
        for slurm_job in running.values():
            slurm_job.cancel(check=False)  # SLURM sends SIGTERM, on which each run saves
