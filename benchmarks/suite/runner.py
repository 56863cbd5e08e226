"""Runs steps as processes, within a deadline, and keeps what became of each in the results folder."""

import argparse
import contextlib
import csv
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
from typing import Any, NamedTuple

from benchmarks.suite.steps import Step

ROOT = Path(__file__).resolve().parents[2]
PASSED, FAILED, UNFINISHED, TOO_LARGE = "passed", "FAILED", "out of time", "too large for this GPU"

_POLL_SECONDS = 0.1


class _Running(NamedTuple):
    step: Step
    process: subprocess.Popen[bytes]
    start: float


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

    def rows(self, step: Step) -> list[dict[str, str]]:
        """The rows of the step's CSV file. A row that was not timed has a note that says why."""
        path = self.output(step, "csv")
        return list(csv.DictReader(path.read_text().splitlines(keepends=True))) if path.exists() else []

    def _save(self) -> None:
        draft = self.file.with_suffix(".tmp")
        draft.write_text(json.dumps(self.state, indent=1))
        draft.replace(self.file)


def run_together(steps: Sequence[Step], folder: Folder, options: argparse.Namespace, deadline: float) -> None:
    """Starts each step as soon as the GPU has room for it, and stops those that still run at the deadline."""
    waiting, running = list(steps), dict[str, _Running]()

    def has_room_for(step: Step) -> bool:
        together = [step, *(other.step for other in running.values())]
        return not running or sum(each.gib(options.gpu_gib) for each in together) <= options.gpu_gib

    try:
        while (waiting or running) and time.monotonic() < deadline:
            for step in list(waiting):
                if has_room_for(step):
                    waiting.remove(step)
                    if started := _start(step, folder, options):
                        running[step.name] = started
            time.sleep(_POLL_SECONDS)
            for step, process, start in list(running.values()):
                if process.poll() is not None:
                    del running[step.name]
                    passed = process.returncode == 0 and _has_results(step, folder)
                    _finish(step, folder, PASSED if passed else FAILED, start)
    finally:
        for step, process, start in running.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            _finish(step, folder, UNFINISHED, start)


def _start(step: Step, folder: Folder, options: argparse.Namespace) -> _Running | None:
    """The step's process, or None if the step ended without one."""
    start = time.monotonic()
    folder.update(step, status=UNFINISHED, command=_published_command(step, options))
    with folder.output(step, "log").open("w") as log:
        if options.gpu_gib < step.least_gpu_gib:
            print(f"This step needs a GPU of {step.least_gpu_gib} GiB.", file=log)
            _finish(step, folder, TOO_LARGE, start)
            return None
        try:
            process = subprocess.Popen(
                _command(step, folder, options),
                cwd=ROOT,
                env=os.environ | {"PYTHONUNBUFFERED": "1"} | step.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that the step's workers can be stopped with it
            )
        except OSError as error:
            print(error, file=log)
            _finish(step, folder, FAILED, start)
            return None
    return _Running(step, process, start)


def _has_results(step: Step, folder: Folder) -> bool:
    """A command can exit with 0 after it skipped every test, or timed no case."""
    log = folder.output(step, "log")
    if step.timed and all(row.get("note") for row in folder.rows(step)):
        with log.open("a") as file:
            print("The step timed nothing.", file=file)
        return False
    return all(re.search(pattern, log.read_text(errors="replace")) for pattern in step.must_print)


def _finish(step: Step, folder: Folder, status: str, start: float) -> None:
    seconds = time.monotonic() - start
    folder.update(step, status=status, seconds=round(folder.record(step).get("seconds", 0) + seconds))
    print(f"{step.name}: {status} after {seconds:.0f} s; see {folder.output(step, 'log')}", flush=True)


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
