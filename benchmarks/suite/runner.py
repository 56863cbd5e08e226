"""Runs steps as processes, within a deadline, and keeps what became of each in the results folder."""

import argparse
import contextlib
import hashlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.suite.steps import Step

ROOT = Path(__file__).resolve().parents[2]
PASSED, FAILED, UNFINISHED = "passed", "FAILED", "out of time"

_POLL_SECONDS = 0.1


class Folder:
    """The results: a log for each step, a CSV file for each timing, and `steps.json`."""

    def __init__(self, path: Path, settings: dict[str, Any], seed: int) -> None:
        self.path = path.resolve()
        self.file = self.path / "steps.json"
        if self.file.exists():
            self.state = json.loads(self.file.read_text())
        elif self.path.exists() and (self.path.is_file() or any(self.path.iterdir())):
            raise SystemExit(f"{path} holds something other than this command's results")
        else:
            self.state = {"settings": settings, "seed": seed, "steps": {}}
        if self.state["settings"] != settings:
            raise SystemExit(f"{path} holds the results of a run with {self.state['settings']}")
        self.code = _code_digest()
        self.path.mkdir(parents=True, exist_ok=True)
        self._save()

    def record(self, step: Step) -> dict[str, Any]:
        """What is known of the step: nothing, or its status, command, seconds and code."""
        return self.state["steps"].get(step.name, {})

    def is_stale(self, step: Step) -> bool:
        return self.record(step).get("code", self.code) != self.code

    def update(self, step: Step, **values: object) -> None:
        self.state["steps"][step.name] = self.record(step) | values | {"code": self.code}
        self._save()

    def forget(self, step: Step) -> None:
        for suffix in ("csv", "log", "png"):
            self.output(step, suffix).unlink(missing_ok=True)
        self.state["steps"].pop(step.name, None)
        self._save()

    def output(self, step: Step, suffix: str) -> Path:
        return self.path / f"{step.name}.{suffix}"

    def _save(self) -> None:
        draft = self.file.with_suffix(".tmp")
        draft.write_text(json.dumps(self.state, indent=1))
        draft.replace(self.file)


def run_together(steps: Sequence[Step], folder: Folder, options: argparse.Namespace, deadline: float) -> None:
    """Starts the steps at once, and stops those that are still running at the deadline."""
    start = time.monotonic()
    running: dict[str, tuple[Step, subprocess.Popen[bytes]]] = {}

    def finish(step: Step, status: str) -> None:
        seconds = time.monotonic() - start
        folder.update(step, status=status, seconds=round(folder.record(step).get("seconds", 0) + seconds))
        print(f"{step.name}: {status} after {seconds:.0f} s; see {folder.output(step, 'log')}", flush=True)

    try:
        for step in steps:
            folder.update(step, status=UNFINISHED, command=_published_command(step, options))
            with folder.output(step, "log").open("w") as log:
                try:
                    process = subprocess.Popen(
                        _command(step, folder, options),
                        cwd=ROOT,
                        env=os.environ | {"PYTHONUNBUFFERED": "1"} | step.environment,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=subprocess.STDOUT,
                        start_new_session=True,  # so that its workers can be stopped with it
                    )
                except OSError as error:
                    print(error, file=log)
                    finish(step, FAILED)
                else:
                    running[step.name] = step, process
        while running and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            for step, process in list(running.values()):
                if process.poll() is not None:
                    del running[step.name]
                    printed = folder.output(step, "log").read_text(errors="replace")
                    complete = all(re.search(pattern, printed) for pattern in step.must_print)
                    finish(step, PASSED if process.returncode == 0 and complete else FAILED)
    finally:
        for step, process in running.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            finish(step, UNFINISHED)


def _command(step: Step, folder: Folder, options: argparse.Namespace) -> list[str]:
    command = [*_sanitizer(step, options.sanitizer), sys.executable, *step.words(options)]
    if step.timed:
        command += ["--csv", str(folder.output(step, "csv")), "--plot", str(folder.output(step, "png"))]
        command += ["--resume"] * step.resumes
    return command


def _published_command(step: Step, options: argparse.Namespace) -> str:
    """The command with none of this machine's paths."""
    words = step.words(argparse.Namespace(**vars(options) | {"data": "FOLDER"}))
    return shlex.join([*_sanitizer(step, Path(options.sanitizer).name), "python", *words])


def _sanitizer(step: Step, program: str) -> list[str]:
    settings = "--error-exitcode 1 --target-processes all --kernel-name kns=tanhexp"
    return [program, "--tool", step.sanitizer_tool, *settings.split()] if step.sanitizer_tool else []


def _code_digest() -> str:
    """Changes with the package's sources, so that results are never passed off as a later version's."""
    paths = [*ROOT.glob("tanhexp_cuda/**/*.py"), *ROOT.glob("csrc/**/[!.]*.*")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]
