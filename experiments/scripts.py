"""Finds and imports the training scripts, whether or not the project is installed."""

import importlib
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def script_path(name: str) -> Path:
    """`name` is a file in the current folder or beside td3.py, with or without its `.py`."""
    for folder in (Path.cwd(), ROOT):
        if (path := folder / f"{name.removesuffix('.py')}.py").is_file():
            return path
    sys.exit(f"error: there is no script {name} in the current folder or in {ROOT}")


def import_script(name: str) -> Any:
    path = script_path(name)
    sys.path[:0] = [str(path.parent), str(Path.cwd())]  # the second is for `module:Id` environments
    return importlib.import_module(path.stem)
