"""The limits on the instruction counts. docs/cuda.md says where they come from."""

from collections.abc import Iterable, Iterator

from benchmarks.instructions.machine_code import Kernel, Loop
from benchmarks.instructions.plans import Launch, set_up_share

# Instructions for each byte moved, with 16-bit input.
FLOOR_LIMIT, STORING_LOOP, READING_LOOP = 4.7, 3.6, 6.0
# The arithmetic of these passes alone exceeds STORING_LOOP.
_HEAVY_PASSES = ("Forward<Gate<3>>", "Backward<Gate<2>, true>", "Backward<Norm<false, true>, true>")
SET_UP_SHARE_BY_BATCH = {256: 0.08, 32: 0.20}
_BATCH_AT_THE_FLOOR = 256


def packed_loops(kernels: Iterable[Kernel]) -> Iterator[tuple[Kernel, Loop]]:
    """The loops that move whole packs, of 8 bytes or more."""
    return ((kernel, loop) for kernel in kernels for loop in kernel.walks if min(loop.widths("LDG")) >= 8)


def loop_budget(kernel: Kernel, loop: Loop) -> float:
    if not loop.widths("STG"):
        return READING_LOOP
    return FLOOR_LIMIT if kernel.pass_name in _HEAVY_PASSES else STORING_LOOP


def spills(kernels: Iterable[Kernel]) -> list[str]:
    return [f"{kernel.name} spills {kernel.stack_bytes} bytes" for kernel in kernels if kernel.stack_bytes]


def loops_over_budget(kernels: Iterable[Kernel]) -> list[str]:
    return [
        f"the loop of {kernel.name} takes {loop.per_byte:.2f} for each byte"
        for kernel, loop in packed_loops(kernels)
        if loop.per_byte > loop_budget(kernel, loop)
    ]


def step_over_budget(launches: list[Launch], batch: int, layout: str) -> list[str]:
    faults = {
        f"{launch.kernel.name} on {launch.shape} takes {launch.per_byte:.2f} for each byte"
        for launch in launches
        if batch == _BATCH_AT_THE_FLOOR and launch.stores and launch.per_byte > FLOOR_LIMIT
    }
    if (share := set_up_share(launches)) > SET_UP_SHARE_BY_BATCH.get(batch, 1):
        faults.add(f"set-up is {share:.1%} of batch {batch}, {layout}")
    return sorted(faults)
