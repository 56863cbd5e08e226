"""Count the CUDA kernels' instructions: in their loops, and in the whole launches of ResNet-50's norms.

This needs nvcc and g++, but no GPU. It fails if a kernel spills, or if a count for a 16-bit dtype is over its
budget. The budgets for whole launches hold for 132 multiprocessors.
"""

import argparse
import itertools
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tabulate import tabulate

from benchmarks.instructions import budgets
from benchmarks.instructions.machine_code import Kernel, compiled_kernels
from benchmarks.instructions.plans import FORMATS, LAYOUTS, Launch, Norm, Planner, set_up_share

H200_MULTIPROCESSORS = 132
Steps = dict[tuple[int, str], list[tuple[Norm, Launch]]]


def loops_table(kernels: list[Kernel]) -> str:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for kernel, loop in budgets.packed_loops(kernels):
        row = cells[kernel.pass_name]
        row["budget"] = f"{budgets.loop_budget(kernel, loop):.1f}"
        row[kernel.kind] = f"{loop.per_byte:.1f}"
        row[f"{kernel.kind} in flight"] = str(kernel.bytes_in_flight(loop) // 1024)
    keys = "planes", "columns", "budget", "planes in flight", "columns in flight"
    headers = "Pass", "Planes, per byte", "Columns", "Budget", "Planes, KiB in flight", "Columns"
    rows = [[f"`{name}`", *(row[key] for key in keys)] for name, row in sorted(cells.items())]
    return tabulate(rows, headers, "github", disable_numparse=True)


def steps_table(steps: Steps, multiprocessors: int) -> str:
    rows = []
    for (batch, layout), step in steps.items():
        launches = [launch for _, launch in step]
        overall = sum(launch.instructions for launch in launches) / sum(
            launch.bytes_moved for launch in launches
        )
        worst = max(launch.per_byte for launch in launches if launch.stores)
        fewest_waves = min(launch.waves(multiprocessors) for launch in launches)
        figures = f"{set_up_share(launches):.1%}", f"{overall:.1f}", f"{worst:.1f}", f"{fewest_waves:.2f}"
        rows.append([batch, layout, *figures])
    headers = "Batch", "Layout", "Set-up's share", "Per byte", "Worst launch that stores", "Fewest waves"
    return tabulate(rows, headers, "github", disable_numparse=True)


def launches_table(steps: Steps, multiprocessors: int) -> str:
    rows = {
        (f"{batch}x{norm.channels}x{norm.side}x{norm.side}", layout, f"`{launch.kernel.pass_name}`"): (
            launch.kernel.kind,
            f"{launch.waves(multiprocessors):.2f}",
            f"{set_up_share([launch]):.0%}",
            f"{launch.per_byte:.1f}",
        )
        for (batch, layout), step in steps.items()
        for norm, launch in step
    }
    headers = "Shape", "Layout", "Pass", "Kernel", "Waves", "Set-up's share", "Per byte"
    return tabulate([key + row for key, row in rows.items()], headers, "github", disable_numparse=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--dtype", choices=FORMATS, default="bfloat16")
    add("--multiprocessors", type=int, default=H200_MULTIPROCESSORS, help="default: %(default)s")
    add("--batches", type=int, nargs="+", default=list(budgets.SET_UP_SHARE_BY_BATCH), help="default: 256 32")
    add("--each-launch", action="store_true", help="also list every launch")
    options = parser.parse_args(arguments)
    if min(options.multiprocessors, *options.batches) < 1:
        parser.error("--multiprocessors and --batches must be positive")

    with tempfile.TemporaryDirectory() as folder:
        kernels = compiled_kernels(options.dtype, Path(folder))
        planner = Planner(kernels, options.dtype, options.multiprocessors, Path(folder))
        steps = {key: planner.training_step(*key) for key in itertools.product(options.batches, LAYOUTS)}
    print(loops_table(kernels), steps_table(steps, options.multiprocessors), sep="\n\n")
    if options.each_launch:
        print(f"\n{launches_table(steps, options.multiprocessors)}")

    faults = budgets.spills(kernels)
    if options.dtype != "float32":
        faults += budgets.loops_over_budget(kernels)
    if options.dtype != "float32" and options.multiprocessors == H200_MULTIPROCESSORS:
        for key, step in steps.items():
            faults += budgets.step_over_budget([launch for _, launch in step], *key)
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
