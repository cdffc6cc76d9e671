import importlib
import signal

import pytest
from helpers import SCRIPTS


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


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts `pytest &` with it ignored
