import importlib
import multiprocessing
import os
import shutil
import signal
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import cloudpickle
import emulated_gpu
import pytest
import torch
import warm_start
from torch.fx.experimental import proxy_tensor

pytest.register_assert_rewrite("helpers")
from helpers import ROOT, SCRIPTS  # noqa: E402


@pytest.fixture(params=SCRIPTS)
def script(request):
    return importlib.import_module(request.param)


@pytest.fixture
def stateful_settings(script):
    """Settings under which everything that the script must remember is in use."""
    return {
        "td3_ablation": {"critic_target": "random"},
        "be_td3": {"actor_objective": "bandit", "epsilon_reset_episodes": 7},
    }.get(script.__name__, {})


@pytest.fixture(scope="session")
def warm_address():
    # A socket's path must be shorter than pytest's folders may be.
    with tempfile.TemporaryDirectory() as folder, warm_start.server(address := f"{folder}/socket"):
        yield address


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, warm_address):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))  # for toy_envs and sitecustomize
    monkeypatch.setenv("WARM_START", warm_address)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts `pytest &` with it ignored
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and `nohup pytest` with this ignored
    torch.set_num_threads(1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # no test cuts the power
    for backend in (torch.cuda, torch.xpu, torch.mtia):
        if not backend.is_available():  # seeding an absent device formats a stack trace, in every episode
            monkeypatch.setattr(backend, "manual_seed_all", lambda seed: None)


@pytest.fixture
def traced(monkeypatch):
    """The settings of --compile, with the trace replayed as it is. It freezes the same things, sooner."""
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: torch.no_grad()(graph))
    monkeypatch.setattr(proxy_tensor, "extract_val", emulated_gpu.no_shapes)
    return {"compile": True}


@pytest.fixture
def gpu():
    """A real GPU's name, or else the emulated one's. A test that takes this then runs in its process."""
    return "cuda" if torch.cuda.is_available() else emulated_gpu.DEVICE


@cache
def emulator():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), emulated_gpu.install)


def pytest_pyfunc_call(pyfuncitem):
    if pyfuncitem.funcargs.get("gpu") != emulated_gpu.DEVICE:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    test = cloudpickle.dumps(partial(pyfuncitem.obj, **arguments))
    emulator().submit(emulated_gpu.run, test, os.getcwd()).result()
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("compiler") and not shutil.which(os.environ.get("CXX", "g++")):
        pytest.skip("--compile needs a C++ compiler")
