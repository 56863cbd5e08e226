"""The launches of ResNet-50's fused norms, from the real launch logic, and the instructions in each."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.instructions.machine_code import CSRC, THREADS_PER_BLOCK, Kernel, output_of

FORMATS = {
    "bfloat16": "HalfFormat<BFloat16>",
    "float16": "HalfFormat<Float16>",
    "float32": "WideFormat<float>",
}
LAYOUTS = ("channels_last", "contiguous")
_WARP_SIZE = 32
# The passes of a training step, without a residual and with one.
_PASSES = {
    False: (
        "Moments",
        "Forward<Norm<false, false>>",
        "Backward<Norm<false, false>, false>",
        "NormDxFromGrad",
    ),
    True: ("Moments", "Forward<Norm<true, false>>", "Backward<Norm<true, false>, false>", "NormDxFromDz"),
}


class Norm(NamedTuple):
    channels: int
    side: int
    has_residual: bool

    def geometry(self, batch: int, layout: str) -> tuple[int, int, int]:
        plane = self.side**2
        return (batch, self.channels, plane) if layout == "contiguous" else (batch * plane, self.channels, 1)


def resnet50_norms() -> Counter[Norm]:
    """How often each norm occurs. The four on the shortcuts have no activation, and so are not fused."""
    norms, side_in = [Norm(64, 112, False)], 56
    for width, side, blocks in (64, 56, 3), (128, 28, 4), (256, 14, 6), (512, 7, 3):
        for _ in range(blocks):
            norms += [Norm(width, side_in, False), Norm(width, side, False), Norm(4 * width, side, True)]
            side_in = side
    return Counter(norms)


@dataclass
class Launch:
    """What plans.cpp counts, over all of a launch's warps. The pairs are for the body and the edges."""

    kernel: Kernel
    shape: list[int]
    bytes_moved: int
    stores: int
    blocks: int
    loading_warps: int
    rounds: list[int]
    full_rounds: list[float]
    additions: int

    @property
    def warps(self) -> int:
        return self.blocks * THREADS_PER_BLOCK // _WARP_SIZE

    @property
    def set_up(self) -> int:
        """The instructions before the walks, counted for all 32 threads of each warp that runs them."""
        kernel, body = self.kernel, self.kernel.walks[0]
        of_each_warp = body.start - kernel.loader
        if self.rounds[1]:
            of_each_warp += kernel.walks[1].start - body.end
        return _WARP_SIZE * (self.warps * of_each_warp + self.loading_warps * kernel.loader)

    @property
    def instructions(self) -> float:
        once, each_addition = self.kernel.adding
        of_warps: float = self.warps * once + self.additions * each_addition
        for loop, rounds, full_rounds in zip(self.kernel.walks, self.rounds, self.full_rounds, strict=False):
            of_warps += rounds * loop.loading + full_rounds * (len(loop.opcodes) - loop.loading)
        return self.set_up + _WARP_SIZE * of_warps

    @property
    def per_byte(self) -> float:
        return self.instructions / self.bytes_moved

    def waves(self, multiprocessors: int) -> float:
        return self.blocks / (multiprocessors * self.kernel.resident_blocks)


class Planner:
    def __init__(self, kernels: Iterable[Kernel], dtype: str, multiprocessors: int, folder: Path) -> None:
        self._kernels = {kernel.parameters: kernel for kernel in kernels}
        self._command = folder / "plans", str(multiprocessors)
        here = Path(__file__).parent
        flags = "-std=c++17", "-O2", f"-DFORMAT={FORMATS[dtype]}", f"-I{here}", f"-I{CSRC}"
        output_of("g++", *flags, here / "plans.cpp", "-o", folder / "plans")

    def launches(self, shapes: Iterable[tuple[int, int, int]]) -> list[Launch]:
        """Of every pass, on each (outer, channels, inner)."""
        resident = "".join(f"{kernel.resident_blocks} {key}\n" for key, kernel in self._kernels.items())
        lines = output_of(*self._command, *(str(size) for shape in shapes for size in shape), given=resident)
        rows = map(json.loads, lines.splitlines())
        return [Launch(self._kernels[row.pop("parameters")], **row) for row in rows]

    def training_step(self, batch: int, layout: str) -> list[tuple[Norm, Launch]]:
        """Each launch of a step of ResNet-50, as often as it occurs."""
        norms = resnet50_norms()
        launches = self.launches({norm.geometry(batch, layout) for norm in norms})
        return [
            (norm, launch)
            for norm in norms.elements()
            for launch in launches
            if tuple(launch.shape) == norm.geometry(batch, layout)
            and launch.kernel.pass_name in _PASSES[norm.has_residual]
        ]


def set_up_share(launches: Iterable[Launch]) -> float:
    set_up, instructions = zip(*((launch.set_up, launch.instructions) for launch in launches), strict=True)
    return float(sum(set_up) / sum(instructions))
