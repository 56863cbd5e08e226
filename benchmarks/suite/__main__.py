"""Build, check and time everything, most valuable first, and write FOLDER/report.md.

On a GPU, stage 1 ends within 9 minutes, from a bare checkout. Stage 2 is longer, and first does what stage 1
left unfinished. Each result is saved as it comes, and the same command goes on from where it stopped.
A step is done again if the package's sources have changed. On the CPU both stages run, with no time limit.
The number of processes and the largest cases follow from the GPU's memory, from 8 GB up.

Exits with 1 if a step failed, and otherwise with 3 if some step is still to do.
"""

import argparse
import itertools
import math
import random
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.suite import summary
from benchmarks.suite.runner import FAILED, PASSED, TOO_LARGE, Folder, run_together
from benchmarks.suite.steps import BUILD, STEPS, Step

_GPU_BUDGET = 520  # seconds; starting up and writing the report take a few more
# Stage 1 stops its tests and compiling when this share of the budget is left, which its timings need.
_SHARE_KEPT_FOR_TIMINGS = 0.4
_LEAST_GPU_GIB = 2  # with less, the large sweep's largest case would be below its smallest
_ENDED = (PASSED, FAILED, TOO_LARGE)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.suite",
        description=__doc__,
        epilog="\n".join(f"stage {n}: {' '.join(s.name for s in STEPS if s.stage == n)}" for n in (1, 2)),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("folder", type=Path, help="for the results")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--stage", type=int, choices=[1, 2], help="the last to run (default: 1 on CUDA, 2 on the CPU)")
    add("--steps", nargs="+", choices=[step.name for step in STEPS], metavar="STEP", help="run only these")
    add("--again", action="store_true", help="discard the chosen steps' results, and run them afresh")
    add("--budget", type=float, help=f"seconds (default: {_GPU_BUDGET} on CUDA, unlimited on the CPU)")
    add("--gpu-gib", type=float, help="the memory to plan processes and sweeps for (default: all the GPU's)")
    add("--data", type=Path, help="the folder of MNIST's four .gz files; without it MNIST is left out")
    add("--sanitizer", default="compute-sanitizer", help="its path (default: %(default)s)")
    add("--tiny", action="store_true", help="rehearse the steps at tiny sizes")
    options = parser.parse_args(arguments)
    if options.data and not options.data.is_dir():
        parser.error(f"{options.data} is not a folder")
    if "mnist" in (options.steps or ()) and not options.data:
        parser.error("the step mnist needs --data")
    options.data = options.data and options.data.resolve()
    cuda = options.device == "cuda"
    options.stage = options.stage or (1 if cuda and not options.steps else 2)
    if options.budget is None:
        options.budget = _GPU_BUDGET if cuda else math.inf
    if options.gpu_gib is None:
        options.gpu_gib = _gpu_gib() if cuda else math.inf
    elif not options.gpu_gib >= _LEAST_GPU_GIB:
        parser.error(f"--gpu-gib must be {_LEAST_GPU_GIB} or more")
    return options


def _gpu_gib() -> float:
    """Another process asks, so that this one never holds memory on the GPU."""
    code = "import torch; print(torch.cuda.get_device_properties(0).total_memory / 2**30)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise SystemExit(f"torch finds no GPU ({cause}). To time the CPU, pass --device cpu.")
    return float(result.stdout.split()[-1])


def chosen_steps(options: argparse.Namespace) -> list[Step]:
    if options.steps:
        return [step for step in STEPS if step.name in options.steps or step is BUILD]
    steps = [step for step in STEPS if step.stage <= options.stage and options.device in step.devices]
    return [step for step in steps if options.data or step.name != "mnist"]


def run(steps: Sequence[Step], folder: Folder, options: argparse.Namespace) -> None:
    deadline = time.monotonic() + options.budget
    for step in steps:
        # This may be another machine, so the build runs every time, and a step that was too large is tried.
        if (
            options.again
            or folder.is_stale(step)
            or _status(folder, step) == TOO_LARGE
            or (step is BUILD and folder.record(step).get("status") != PASSED)
        ):
            folder.forget(step)
    remaining = [step for step in steps if step is BUILD or _status(folder, step) not in _ENDED]
    for alone, group in itertools.groupby(remaining, lambda step: step.name if step.alone else None):
        end = deadline
        if not alone and options.stage == 1 and math.isfinite(deadline):
            end -= _SHARE_KEPT_FOR_TIMINGS * options.budget
        if time.monotonic() < end:
            run_together(list(group), folder, options, end)
            (folder.path / "report.md").write_text(summary.markdown(folder))
        if _status(folder, BUILD) != PASSED:
            return


def _status(folder: Folder, step: Step) -> str | None:
    return folder.record(step).get("status")


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    folder = Folder(options.folder, {"device": options.device, "tiny": options.tiny}, random.randrange(10**6))
    options.seed = folder.state["seed"]
    steps = chosen_steps(options)
    run(steps, folder, options)
    print(f"\n{summary.markdown(folder)}")
    failed = [step.name for step in steps if _status(folder, step) == FAILED]
    to_do = [step.name for step in steps if _status(folder, step) not in _ENDED]
    print(f"Failed: {' '.join(failed) or 'none'}. Still to do: {' '.join(to_do) or 'none'}.")
    return 1 if failed else 3 if to_do else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running steps are stopped too
    sys.exit(main())
