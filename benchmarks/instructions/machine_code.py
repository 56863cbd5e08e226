"""Compiles the kernels for sm_90, and finds the parts of each one in its machine code."""

import re
import subprocess
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tanhexp_cuda._native.build import Target
from tanhexp_cuda._native.cuda_toolkit import find_toolkit

CSRC = Path(__file__).resolve().parents[2] / "csrc"
THREADS_PER_BLOCK = 256
_REGISTERS_PER_MULTIPROCESSOR, _REGISTER_GRANULE, _MOST_RESIDENT_BLOCKS = 65536, 8, 8
_INSTRUCTION_BYTES = 16


class Loop(NamedTuple):
    start: int
    opcodes: list[str]

    @property
    def end(self) -> int:
        return self.start + len(self.opcodes)

    def widths(self, prefix: str) -> list[int]:
        """The bytes that each of the loop's global loads ("LDG") or stores ("STG") moves."""
        found = (re.search(r"\.[US]?(8|16|64|128)\b", op) for op in self.opcodes if op.startswith(prefix))
        return [int(bits[1]) // 8 if bits else 4 for bits in found]

    @property
    def per_byte(self) -> float:
        return len(self.opcodes) / sum(self.widths("LDG") + self.widths("STG"))

    @property
    def loading(self) -> int:
        """The instructions up to the last load. A round runs all of these, however few packs it has."""
        return 1 + max(i for i, opcode in enumerate(self.opcodes) if opcode.startswith("LDG"))


@dataclass
class Kernel:
    """The counts are static: but for the branch around `loader`, every branch counts as if both sides ran."""

    signature: str
    code: list[str]
    """Each instruction, without its predicate."""
    registers: int
    stack_bytes: int

    @property
    def name(self) -> str:
        """Such as planes_kernel<Moments, HalfFormat<BFloat16>>."""
        return re.sub(r"\w+::|^void | (?=>)", "", self.signature.split("(")[0])

    @property
    def kind(self) -> str:
        return self.name.partition("_kernel")[0]

    @property
    def pass_name(self) -> str:
        return re.sub(r"^\w+<|, \w+Format<.*", "", self.name)

    @property
    def parameters(self) -> str:
        """As plans.cpp spells them."""
        return self.signature[self.signature.rindex("(") :].partition(", tanhexp::cuda::Partials")[0]

    @property
    def resident_blocks(self) -> int:
        """Registers are the only limit, as no block takes an eighth of the shared memory."""
        allocated = -(-self.registers // _REGISTER_GRANULE) * _REGISTER_GRANULE * THREADS_PER_BLOCK
        return min(_MOST_RESIDENT_BLOCKS, _REGISTERS_PER_MULTIPROCESSOR // allocated)

    def bytes_in_flight(self, loop: Loop) -> int:
        """The loads that a multiprocessor has issued when each of its threads has started a round."""
        return sum(loop.widths("LDG")) * THREADS_PER_BLOCK * self.resident_blocks

    @cached_property
    def loops(self) -> list[Loop]:
        backward = sorted((target, index) for index, target in self._branches() if target < index)
        return [
            Loop(start, [text.split()[0] for text in self.code[start : end + 1]]) for start, end in backward
        ]

    @cached_property
    def walks(self) -> list[Loop]:
        """The loops over the tensors: one over packs, and in planes another over the edges."""
        loading = [loop for loop in self.loops if loop.widths("LDG")]
        if self.kind == "columns":
            return loading[:1]  # A later loop finishes the totals.
        return loading if self.kind == "planes" else []

    @cached_property
    def loader(self) -> int:
        """The instructions that work out values, which most warps branch over on the way to the barrier."""
        barrier = self._first("BAR")
        return max(target - index - 1 for index, target in self._branches() if index < target <= barrier)

    @cached_property
    def adding(self) -> tuple[int, float]:
        """After the walks: the instructions up to the first store, and those for each addition of sums."""
        end = self.walks[-1].end
        adders = [loop.opcodes for loop in self.loops if loop.start >= end and not loop.widths("STG")]
        if not adders:
            return 0, 0
        once = self._first("STG", end) - end - sum(map(len, adders))
        return once, max(len(opcodes) / opcodes.count("FADD") for opcodes in adders)

    def _first(self, prefix: str, start: int = 0) -> int:
        return next(i for i in range(start, len(self.code)) if self.code[i].startswith(prefix))

    def _branches(self) -> Iterator[tuple[int, int]]:
        for index, text in enumerate(self.code):
            if target := re.match(r"BRA\b.*0x([0-9a-f]+)", text):
                yield index, int(target[1], 16) // _INSTRUCTION_BYTES


def output_of(*command: str | Path, given: str = "") -> str:
    return subprocess.run(command, input=given, check=True, stdout=subprocess.PIPE, text=True).stdout


def compiled_kernels(dtype: str, folder: Path) -> list[Kernel]:
    cuobjdump = next(Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/cuobjdump"), None)
    if cuobjdump is None:
        raise SystemExit("cuobjdump was not found. Install the [benchmarks] extra.")
    cubin, flags = folder / f"{dtype}.cubin", Target("default", cuda=True).nvcc_flags
    source = CSRC / "cuda" / f"{dtype}.cu"
    output_of(find_toolkit().nvcc, *flags, "-cubin", "-arch=sm_90", f"-I{CSRC}", "-o", cubin, source)
    listings = (output_of(cuobjdump, option, cubin) for option in ("-sass", "-res-usage"))
    return parse(*(output_of("c++filt", given=listing) for listing in listings))


def parse(disassembly: str, resources: str) -> list[Kernel]:
    """From the demangled output of `cuobjdump -sass` and `cuobjdump -res-usage`."""
    usage = re.findall(r"Function (.+):\s+REG:(\d+) STACK:(\d+)", resources)
    usage_of = {signature: (int(registers), int(stack)) for signature, registers, stack in usage}
    kernels = []
    for part in disassembly.split("Function : ")[1:]:
        signature = part.partition("\n")[0].strip()
        code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?(.*?)\s*;", part)
        kernels.append(Kernel(signature, code, *usage_of[signature]))
    return kernels
