"""One run of a sweep: its command, its files, and how far it has come."""

import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Job:
    script: Path
    flags: tuple[str, ...]
    run_dir: Path
    keep_checkpoint: bool

    @property
    def command(self) -> list[str]:
        return [sys.executable, str(self.script), *self.flags, "--run-dir", str(self.run_dir)]

    @property
    def log(self) -> Path:
        return self.run_dir.parent / "logs" / f"{self.run_dir.name}.log"

    @property
    def receipt(self) -> Path:
        """Holds the command that finished this run. Any other command is left to the script to judge."""
        return self.run_dir / ".finished"

    @property
    def signature(self) -> str:
        return shlex.join([self.script.name, *self.flags])

    def is_finished(self) -> bool:
        return self.receipt.exists() and self.receipt.read_text() == self.signature

    def start(self, *more_flags: str) -> subprocess.Popen:
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as log:
            # In a session of its own, the run gets one stop signal from us, not a second from the terminal.
            return subprocess.Popen(
                [*self.command, *more_flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def mark_finished(self) -> None:
        if self.run_dir.is_dir():  # there is none after `-- --help`
            if not self.keep_checkpoint:
                (self.run_dir / "checkpoint.pt").unlink(missing_ok=True)
            self.receipt.write_text(self.signature)

    def share_done(self) -> float:
        try:
            total = json.loads((self.run_dir / "config.json").read_bytes())["args"]["total_timesteps"]
            with (self.run_dir / "metrics.jsonl").open("rb") as metrics:
                metrics.seek(max(0, metrics.seek(0, os.SEEK_END) - 1000))
                return min(1, int(re.findall(rb'"global_step": (\d+),', metrics.read())[-1]) / total)
        except (OSError, ValueError, LookupError):
            return 0  # it has logged nothing yet
