"""The one command that runs everything: its whole flow at tiny sizes, its deadline, and how it resumes."""

import importlib
import json
import math
import os
import shlex
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pandas as pd
import pytest
import stand_in
import torch
from digits import write_digits

from benchmarks import mnist
from benchmarks.suite import __main__ as suite
from benchmarks.suite import runner, steps, summary
from benchmarks.suite.steps import Step

pytestmark = pytest.mark.not_emulated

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


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)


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


@pytest.mark.slow
def test_the_whole_flow(folder, tmp_path, sanitizer):
    """One real step of each kind. The self-check has tests of its own."""
    names = ["build", "racecheck", "passes"]
    status = run(folder, "--tiny", "--sanitizer", sanitizer(), "--steps", *names)
    report = (folder / "report.md").read_text()
    assert status == 0, report
    assert statuses(folder) == dict.fromkeys(names, "passed")
    assert "RACECHECK SUMMARY" in report and "rehearsal" in report and str(tmp_path) not in report


class InThisProcess:
    """Stands in for Popen and runs `python -m MODULE ...` here, since Python takes long to start."""

    returncode = 0

    def __init__(self, command, **_):
        importlib.import_module(command[2]).main(command[3:])

    def poll(self):
        return self.returncode


@pytest.mark.slow
@pytest.mark.parametrize("name", [step.name for step in steps.STEPS if "-m benchmarks." in step.arguments])
def test_each_benchmark_step_at_tiny_sizes(folder, tmp_path, monkeypatch, name):
    write_digits(tmp_path)
    options = suite.parse([str(folder), "--device", "cpu", "--tiny", "--data", str(tmp_path)])
    options.seed, step, results = (
        0,
        real_step(name),
        runner.Folder(folder, {"device": "cpu", "tiny": True}, 0),
    )
    monkeypatch.setattr(
        runner, "subprocess", types.SimpleNamespace(**vars(subprocess) | {"Popen": InThisProcess})
    )
    monkeypatch.setattr("tanhexp_cuda.bench.command.ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    with torch.compiler.set_stance(force_backend=None if step.timed else "aot_eager"):
        runner.run_together([step], results, options, math.inf)

    report = summary.markdown(results)
    assert statuses(folder) == {name: "passed"}, report
    if step.timed:
        section = report.partition(f"## {name}\n")[2]
        assert "`python -m benchmarks." in section and results.rows(step)[0]["hardware"] in section
        assert "|---" in section and str(tmp_path) not in report


def test_the_self_check_is_reported_without_this_machines_paths(folder, use_steps, monkeypatch):
    check = script("self-check", "print('binary: /home/ann/kernels.so'); print('Every check passed.')")
    monkeypatch.setattr(summary, "SELF_CHECK", check)
    use_steps(check)
    assert run(folder) == 0
    assert "```\nEvery check passed.\n```" in (folder / "report.md").read_text()


def test_only_the_build_step_compiles_the_package():
    code = "import sys, benchmarks.suite.__main__; assert not {'torch', 'tanhexp_cuda'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=runner.ROOT, check=True)


def words_on_a_gpu(name, gib):
    options = suite.parse(["folder", "--gpu-gib", str(gib)])
    options.seed = 0
    return " ".join(real_step(name).words(options))


@pytest.mark.parametrize(
    ("name", "on_8_gb", "on_141_gb"),
    [
        ("tests", "-n 2", "-n 5"),
        ("other-tests", "-n 2", "-n 8"),
        ("compile-resnet-compiled", "--precompile 2", "--precompile 6"),
        ("sweep", "--max-elements 62914560", "--max-elements 300000000"),
        ("largest", "--shape 402653184", "--shape 2200000000"),
    ],
)
def test_workers_and_sizes_follow_from_the_gpus_memory(many_cores, name, on_8_gb, on_141_gb):
    assert words_on_a_gpu(name, 7.5).endswith(on_8_gb) and words_on_a_gpu(name, 139).endswith(on_141_gb)


@pytest.mark.parametrize("gib", [7.5, 11.6, 15.6, 23.5, 44.4, 79.1])
def test_every_step_fits_a_gpu_of_8_gb_or_more(many_cores, gib):
    assert max(step.gib(gib) for step in steps.STEPS) <= gib


@pytest.mark.parametrize(("gib", "events"), [(8, "start end start end"), (12, "start start end end")])
def test_steps_run_together_only_if_they_fit(folder, use_steps, tmp_path, gib, events):
    log = tmp_path / "events"
    note = f"print('%s', file=open('{log}', 'a'))"
    # With room for both, each waits for the other's start.
    wait = f"any(open('{log}').read().count('start') > {int(gib == 12)} for _ in iter(int, 1))"
    code = f"import time; {note % 'start'}; {wait}; time.sleep(0.3); {note % 'end'}"
    use_steps(*(script(name, code, alone=False, worker_gib=lambda _: 5) for name in ("one", "two")))
    assert run(folder, "--gpu-gib", str(gib), "--budget", "60") == 0
    assert log.read_text().split() == events.split()


def test_a_step_that_needs_a_larger_gpu_is_left_out_until_there_is_one(folder, use_steps):
    use_steps(script("huge", "pass", least_gpu_gib=38))
    assert run(folder, "--gpu-gib", "8") == 0
    assert statuses(folder)["huge"] == "too large for this GPU"
    assert "needs a GPU of 38 GiB" in (folder / "report.md").read_text()
    assert run(folder, "--gpu-gib", "80") == 0 and statuses(folder)["huge"] == "passed"


@pytest.mark.slow
def test_with_no_gpu_nothing_is_written(folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match=r"torch finds no GPU.*--device cpu"):
        suite.main([str(folder)])
    assert not folder.exists()


@pytest.mark.parametrize(
    ("notes", "result"),
    [
        (None, "FAILED"),
        ([], "FAILED"),
        (["out of memory"], "FAILED, 1 out of memory"),
        (["", "out of memory", "out of memory"], "passed, 2 out of memory"),
    ],
    ids=["no file", "no rows", "nothing fits", "some cases fit"],
)
def test_a_timing_passes_only_with_a_timed_row(folder, use_steps, tmp_path, monkeypatch, notes, result):
    monkeypatch.setattr("benchmarks.report.markdown", lambda rows: f"a table of {len(rows)} rows")
    text = "\n".join(["case,note", *(f"a case,{note}" for note in notes or ())])
    command = tmp_path / "command.py"
    command.write_text("" if notes is None else f"import sys; print({text!r}, file=open(sys.argv[2], 'w'))")
    use_steps(Step("timing", 1, shlex.quote(str(command))))
    assert run(folder) == ("FAILED" in result)
    report = (folder / "report.md").read_text()
    assert f"## timing: {result}\n" in report and ("timed nothing" in report) == ("FAILED" in result)


def test_the_steps_name_tests_that_exist():
    assert all((runner.ROOT / path).exists() for path in steps._KERNEL_TESTS)
    assert steps._HUGE_TEST in (runner.ROOT / "tests/ops/test_cuda.py").read_text()


def test_the_default_steps():
    def names(*arguments):
        return [
            step.name for step in suite.chosen_steps(suite.parse(["folder", "--gpu-gib", "8", *arguments]))
        ]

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
        pytest.param("subprocess.run([*sys.argv[start:], '-k', 'no_such_test'])", 0, marks=pytest.mark.slow),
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_mnist_trains_only_the_variants_asked_for(tmp_path):
    write_digits(tmp_path)
    outputs = ["--csv", str(tmp_path / "rows.csv"), "--plot", str(tmp_path / "loss.png")]
    mnist.main([str(tmp_path), "--device", "cpu", "--variant", "fused", "--epochs", "1", *outputs])
    (row,) = pd.read_csv(tmp_path / "rows.csv").itertuples()
    assert row.variant == "fused" and math.isnan(row.largest_loss_gap) and (tmp_path / "loss.png").exists()
