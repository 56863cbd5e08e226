"""The one command that runs everything: its whole flow at tiny sizes, its deadline, and how it resumes."""

import json
import os
import shlex
import sys
from pathlib import Path

import filelock
import pandas as pd
import pytest
import stand_in
from digits import write_digits

from benchmarks.suite import __main__ as suite
from benchmarks.suite import runner, steps, summary
from benchmarks.suite.steps import Step

STAND_IN = """
import os, subprocess, sys
tool, start = sys.argv[2], sys.argv.index(sys.executable)
assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
{action}
print("ERROR SUMMARY: {found} errors" if tool == "memcheck" else "RACECHECK SUMMARY: {found} hazards")
"""


@pytest.fixture
def sanitizer(tmp_path):
    """Writes a stand-in for compute-sanitizer, which exits with 0 whatever happens."""

    def write(action="subprocess.run(sys.argv[start:])", found=0):
        # Through a shell, because a shebang cannot name a Python whose path has a space.
        command = shlex.join([sys.executable, "-c", STAND_IN.format(action=action, found=found)])
        return str(stand_in.script(tmp_path / "sanitizer", f'exec {command} "$@"'))

    return write


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "results"


def run(folder, *arguments):
    return suite.main([str(folder), "--device", "cpu", *arguments])


def statuses(folder):
    return {
        name: step["status"]
        for name, step in json.loads((folder / "steps.json").read_text())["steps"].items()
    }


@pytest.fixture
def use_steps(monkeypatch):
    """Replaces the suite's steps, after a build that runs this code."""

    def use(*others, build="pass"):
        chosen = (script("build", build), *others)
        monkeypatch.setattr(suite, "BUILD", chosen[0])
        for module in (suite, summary):
            monkeypatch.setattr(module, "STEPS", chosen)

    return use


def script(name, code, stage=1, **settings):
    return Step(name, stage, f'-c "{code}"', timed=False, **settings)


def noting(path, name, **settings):
    return script(name, f"print('{name}', file=open('{path}', 'a'))", **settings)


def real_step(name):
    return next(step for step in steps.STEPS if step.name == name)


def test_the_whole_flow(folder, tmp_path, sanitizer):
    write_digits(tmp_path)
    names = [step.name for step in steps.STEPS]
    status = run(folder, "--tiny", "--sanitizer", sanitizer(), "--data", str(tmp_path), "--steps", *names)
    report = (folder / "report.md").read_text()
    assert status == 0, report
    assert statuses(folder) == dict.fromkeys(names, "passed")
    for step in steps.STEPS:
        if step.timed:
            section = report.partition(f"## {step.name}\n")[2].partition("\n## ")[0]
            hardware = pd.read_csv(folder / f"{step.name}.csv").hardware[0]
            assert "`python -m benchmarks." in section and hardware in section and "|---" in section
    assert "Every check passed" in report and "RACECHECK SUMMARY" in report and "rehearsal" in report
    assert str(tmp_path) not in report


def test_the_steps_name_tests_that_exist():
    assert all((runner.ROOT / path).exists() for path in steps._KERNEL_TESTS)
    assert steps._HUGE_TEST in (runner.ROOT / "tests/ops/test_cuda.py").read_text()


def test_the_default_steps():
    def names(*arguments):
        return [step.name for step in suite.chosen_steps(suite.parse(["folder", *arguments]))]

    assert [name for name in names() if not name.startswith("compile-")] == [
        *("build", "self-check", "tests", "memcheck", "racecheck"),
        *("passes", "kernels", "resnet", "resnet-compiled"),
    ]
    assert {"sweep", "models"} < set(names("--stage", "2")) and "mnist" not in names("--stage", "2")
    assert "mnist" in names("--stage", "2", "--data", ".")
    assert "exported" in names("--device", "cpu") and "memcheck" not in names("--device", "cpu")


@pytest.mark.parametrize(
    ("action", "found"),
    [
        ("subprocess.run([*sys.argv[start:], '-k', 'no_such_test'])", 0),
        ("print('3 skipped in 0.1s')", 0),
        ("print('3 passed in 0.1s')", 2),
    ],
    ids=["no test matches", "all are skipped", "errors"],
)
def test_a_sanitizer_run_that_proves_nothing_fails(folder, use_steps, sanitizer, action, found):
    use_steps(real_step("memcheck"))
    assert run(folder, "--tiny", "--steps", "memcheck", "--sanitizer", sanitizer(action, found)) == 1
    assert "## memcheck: FAILED" in (folder / "report.md").read_text()


def test_a_missing_sanitizer_fails_its_step_alone(folder, use_steps, tmp_path):
    use_steps(real_step("memcheck"), script("later", "pass"))
    assert run(folder, "--steps", "memcheck", "later", "--sanitizer", str(tmp_path / "absent")) == 1
    assert statuses(folder) == {"build": "passed", "memcheck": "FAILED", "later": "passed"}


def test_nothing_follows_a_failed_build_until_it_is_mended(folder, use_steps):
    use_steps(script("later", "pass"), build="raise SystemExit('no nvcc')")
    assert run(folder) == 1
    assert statuses(folder) == {"build": "FAILED"} and "no nvcc" in (folder / "report.md").read_text()
    use_steps(script("later", "pass"))
    assert run(folder) == 0


def test_the_deadline_stops_a_step_with_its_workers_and_the_next_run_goes_on(folder, use_steps, tmp_path):
    ran, lock = tmp_path / "ran", tmp_path / "lock"
    worker = tmp_path / "worker.py"
    worker.write_text(
        f"import fcntl, time\nfcntl.flock(file := open('{lock}', 'w'), fcntl.LOCK_EX)\ntime.sleep(600)"
    )
    slow = script("slow", f"import subprocess, sys; subprocess.run([sys.executable, '{worker}'])")
    use_steps(noting(ran, "first"), slow, noting(ran, "last"))
    assert run(folder, "--budget", "5") == 3
    assert statuses(folder) == {"build": "passed", "first": "passed", "slow": "out of time"}
    assert lock.exists()
    with filelock.FileLock(lock, timeout=60):  # the worker no longer holds it
        worker.write_text("")
    assert run(folder) == 0
    assert ran.read_text().split() == ["first", "last"]


def test_slow_checks_leave_time_for_the_first_stage_s_timings(folder, use_steps):
    use_steps(script("slow", "import time; time.sleep(600)", alone=False), script("timing", "pass"))
    assert run(folder, "--stage", "1", "--budget", "6") == 3
    assert statuses(folder) == {"build": "passed", "slow": "out of time", "timing": "passed"}


def test_results_of_other_code_are_marked_or_done_again(folder, use_steps, tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    use_steps(noting(ran, "one"), noting(ran, "two"))
    assert run(folder) == run(folder) == 0
    assert run(folder, "--steps", "two", "--again") == 0
    monkeypatch.setattr(runner, "_code_digest", lambda: "changed")
    assert run(folder, "--steps", "one") == 0
    assert ran.read_text().split() == ["one", "two", "two", "one"]
    (line,) = [line for line in (folder / "report.md").read_text().splitlines() if "on other code" in line]
    assert "two" in line


def test_the_seed_is_new_for_a_folder_and_then_stays(folder, use_steps, tmp_path):
    ran = tmp_path / "ran"
    use_steps(script("seed", f"print({{seed}}, file=open('{ran}', 'a'))"))
    for path in (folder, folder, tmp_path / "second", tmp_path / "third"):
        run(path, "--again")
    seeds = ran.read_text().split()
    assert seeds[0] == seeds[1] and len(set(seeds)) > 1


def test_another_folder_is_not_overwritten(folder, use_steps, tmp_path):
    use_steps()
    Path(tmp_path, "report.md").write_text("mine")
    with pytest.raises(SystemExit, match="something other than this command's results"):
        run(tmp_path)
    assert os.listdir(tmp_path) == ["report.md"] and Path(tmp_path, "report.md").read_text() == "mine"
    run(folder)
    with pytest.raises(SystemExit, match="holds the results of a run with"):
        run(folder, "--tiny")
