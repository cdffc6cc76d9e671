import json
import shlex
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import submitit
import sweep as sweep_tool
from helpers import ROOT, TINY, assert_same_run, checkpoint, flags, run, snapshot, start, train
from toolkit import placement, slurm_array
from toolkit.jobs import Job
from toolkit.local_pool import run_locally
from toolkit.scripts import import_script
from toolkit.slurm_array import Requeueable
from toolkit.variants import PAPER_VARIANTS

import be_td3
import td3

SWEEP = "experiments/sweep.py"
SMALL = flags(**{name: value for name, value in TINY.items() if name != "env_id"})
TOY = ["--env-ids", TINY["env_id"], "--workers", "2"]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_grid_finishes_survives_a_failure_and_is_skipped_afterwards(tmp_path):
    words = ["--variants", "bad=td3 --gamma 2", "td3", "expd3@2/3", *TOY, "--out", "my grid", "--", *SMALL]
    result = run(SWEEP, *words, status=1)
    assert "--gamma must be" in result.stdout and "toy_envs-Toy-v0__bad__1.log" in result.stderr
    configs = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("my grid/*/config.json"))]
    assert [(c["args"]["exp_name"], c["saved_step"]) for c in configs] == [("expd3@2/3", 120), ("td3", 120)]
    assert configs[0]["args"]["expectile"] == 2 / 3
    assert not list(tmp_path.glob("my grid/*/checkpoint.pt"))

    before = snapshot(tmp_path)
    assert "2 runs, 2 already finished" in run(SWEEP, words[0], *words[2:]).stdout
    assert snapshot(tmp_path) == before
    other = run(SWEEP, "--variants", "td3", *words[4:], "--tau", "0.5", status=1)
    assert "was run with --tau" in other.stdout


def test_ctrl_c_saves_every_run_and_the_sweep_resumes(tmp_path):
    words = ["--variants", "be_td3", *TOY, "--seeds", "1", "2", "--keep-checkpoints", "--", *SMALL]
    words += ["--env-kwargs", '{"kind": "Slow"}']
    sweep = start(SWEEP, *words, TOY_DELAY="0.3")
    wait_for(lambda: len(list(tmp_path.glob("grid/*/metrics.jsonl"))) == 2)
    runs = [child for child in psutil.Process(sweep.pid).children() if "--run-dir" in child.cmdline()]
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait(60) == 130
    assert len(runs) == 2 and not any(child.is_running() for child in runs)
    run_dirs = sorted(tmp_path.glob("grid/toy*"))
    assert all(checkpoint(run_dir)["step"] < 120 for run_dir in run_dirs)
    run(SWEEP, *words)
    assert checkpoint(run_dirs[1])["step"] == 120
    assert_same_run(run_dirs[1], train(be_td3, "whole", "Slow", seed=2))


def test_a_dry_run_lists_commands_that_the_scripts_accept(tmp_path, monkeypatch):
    result = run(SWEEP, "--variants", *PAPER_VARIANTS, "expddpg@0.25", "--seeds", "1", "2", "--dry-run")
    commands = [shlex.split(line) for line in result.stdout.splitlines()[1:]]
    assert len(commands) == 2 * (len(PAPER_VARIANTS) + 1) and not list(tmp_path.iterdir())
    parsed = {}
    for _, *argv in commands:
        monkeypatch.setattr("sys.argv", argv)
        args = import_script(argv[0]).parse_args()
        parsed[args.exp_name] = args
    assert (parsed["ddpg"].expectile, parsed["expddpg@0.25"].expectile) == (0.5, 0.25)
    assert parsed["coin_flip"].epsilon_start == parsed["coin_flip"].epsilon_decay == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--variants", "td4"], "td4 is not a variant"),
        (["--variants", "mine=nowhere.py"], "no script nowhere.py"),
        (["--variants", "td3", "td3=be_td3"], "rename a variant"),
        (["--workers", "0"], "--workers"),
        (["--", "--seed=3"], "--seeds"),
    ],
)
def test_bad_input(words, cause):
    assert cause in run(SWEEP, *words, status=1).stderr


def test_runs_are_spread_over_the_gpus(tmp_path):
    echo = tmp_path / "echo.py"
    echo.write_text("import sys; print(sys.argv[-1])")
    jobs = [Job(echo, (), tmp_path / str(index), False) for index in range(4)]
    list(run_locally(jobs, workers=4, gpus=(3, 5)))
    assert [job.log.read_text().strip() for job in jobs] == ["cuda:3", "cuda:5"] * 2


def sweep_here(*words, variants=("td3",), seeds=(1,), **options):
    sweep_tool.sweep(
        sweep_tool.Options(variants, (TINY["env_id"],), seeds, workers=1, **options), [*SMALL, *words]
    )


@pytest.mark.parametrize("words", [["--help"], ["--total-timesteps", "40"], ["--total-timesteps", "100"]])
def test_a_stopped_run_keeps_its_checkpoint_through_a_shorter_sweep(monkeypatch, words):
    eventful = ["--env-kwargs", '{"kind": "Eventful"}']
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setenv("TOY_EVENT", "SIGTERM@77")
        sweep_here(*eventful)
    sweep_here(*eventful, *words)
    assert checkpoint(Path("grid/toy_envs-Toy-v0__td3__1"))["step"] == (100 if "100" in words else 77)


def test_a_kept_checkpoint_survives_another_spelling():
    sweep_here(keep_checkpoints=True)
    sweep_here("--total-timesteps", "1.2e2")
    assert checkpoint(Path("grid/toy_envs-Toy-v0__td3__1"))["step"] == 120


@pytest.mark.parametrize(("new", "said"), [("q1  # Eq. 4", True), ("torch.minimum(q1, q2)  # low", False)])
def test_a_sweep_says_that_its_script_has_changed(capsys, new, said):
    train(td3, "grid/toy_envs-Toy-v0__mine__1")
    source = (ROOT / "td3.py").read_text("utf-8")
    Path("mine.py").write_text(source.replace("torch.minimum(q1, q2)  # Eq. 4", new), "utf-8")
    sweep_here(variants=("mine=mine.py",), seeds=(1, 2), dry_run=True)
    assert ("mine.py has changed since toy_envs-Toy-v0__mine__1;" in capsys.readouterr().out) == said


@pytest.mark.parametrize(
    ("words", "free_gb", "expected"),
    [
        ([], 100, "2 at a time, on GPUs 0 1"),
        (["--device", "cuda:1"], 100, "1 at a time, on GPU 1"),
        (["--device=cpu"], 100, "16 at a time, on the CPU"),
        (["--device", "cpu"], 9, "2 at a time, on the CPU"),  # Humanoid's buffer takes 3.1 GB
    ],
)
def test_the_default_placement(monkeypatch, words, free_gb, expected):
    monkeypatch.setattr(placement, "visible_gpus", lambda: (0, 1))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_gb * 10**9))
    jobs = sweep_tool.plan(sweep_tool.Options(env_ids=("Hopper-v4", "Humanoid-v4")), words)
    assert str(placement.place(jobs, None, ())) == expected


def test_a_cpu_run_cannot_see_the_gpus(tmp_path):
    echo = tmp_path / "echo.py"
    echo.write_text(
        "import os, sys; print(repr(os.environ['CUDA_VISIBLE_DEVICES']), sys.argv.count('--device'))"
    )
    job = Job(echo, ("--device", "cpu"), tmp_path / "run", False)
    list(run_locally([job], workers=1, gpus=(0,)))
    assert job.log.read_text() == "'' 1\n"


@pytest.mark.parametrize(
    ("state", "expected"),
    [("SUSPENDED", None), ("PENDING", None), ("CANCELLED by 0", False), ("NODE_FAIL", False)],
)
def test_a_slurm_job_is_followed_until_it_is_dead(state, expected):
    slurm_job = SimpleNamespace(state=state, paths=SimpleNamespace(result_pickle=Path("none")))
    assert slurm_array.outcome(slurm_job) is expected


def test_a_large_grid_takes_several_arrays(monkeypatch):
    sizes = []
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda _: 2))
    monkeypatch.setattr(
        submitit.SlurmExecutor, "map_array", lambda _, f, jobs: sizes.append(len(jobs)) or jobs
    )
    jobs = sweep_tool.plan(sweep_tool.Options(seeds=tuple(range(2100))), [])
    assert slurm_array.submit(jobs, slurm_array.SlurmOptions(), None) == jobs and sizes == [1000, 1000, 100]


def test_submitit_requeues_a_job_that_then_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'tests'}:{ROOT / 'experiments'}")
    monkeypatch.setenv("TOY_DELAY", "0.02")
    words = flags(**TINY, env_kwargs='{"kind": "Slow"}')
    job = Job(ROOT / "be_td3.py", tuple(words), tmp_path / "run", False)
    executor = submitit.LocalExecutor(tmp_path / "submitit")
    executor.update_parameters(timeout_min=5)
    submitted = executor.submit(Requeueable(), job)
    wait_for((job.run_dir / "metrics.jsonl").exists)
    (training,) = (
        it for it in psutil.process_iter(["cmdline"]) if str(job.run_dir) in (it.info["cmdline"] or [])
    )
    training.parent().send_signal(signal.SIGUSR2)  # SLURM's warning, to submitit's task
    assert submitted.result() is True and slurm_array.outcome(submitted) is True
    assert "Saved at step" in job.log.read_text()
    monkeypatch.delenv("TOY_DELAY")
    assert_same_run(job.run_dir, train(be_td3, "whole", "Slow"))
