"""The unchanged CUDA kernels and launch logic, run on the host under the address and alignment sanitizers."""

import subprocess
from pathlib import Path

import pytest

EMULATION = Path(__file__).parent / "emulation"
FORMATS = [
    "HalfFormat<cuda::Float16>",
    "HalfFormat<cuda::BFloat16>",
    "WideFormat<float>",
    "WideFormat<double>",
]

# outer, channels, inner, the gap between rows, the inputs' and outputs' offsets, multiprocessors
SHAPES = {
    "one element": (1, 1, 1, 0, 0, 0, 1),
    "flat": (1, 1, 5003, 0, 0, 0, 1),
    "flat, on enough warps for a team of several": (1, 1, 70001, 0, 0, 0, 9),
    "unaligned input": (1, 1, 1500, 0, 1, 0, 1),
    "unaligned, as in place": (1, 1, 1504, 0, 3, 3, 1),
    "halves of rows": (40, 1, 24, 24, 0, 0, 1),
    "halves of odd rows": (300, 1, 7, 7, 0, 0, 1),
    "halves of wide odd rows": (17, 1, 301, 301, 0, 0, 1),
    "halves of rows of half packs": (33, 1, 12, 12, 0, 0, 1),
    "planes, many steps that wrap": (21, 1, 1032, 8, 0, 0, 1),
    "planes": (2, 3, 1024, 0, 0, 0, 1),
    "odd planes": (3, 19, 49, 0, 0, 0, 1),
    "odd planes with gaps": (2, 3, 1025, 5, 2, 0, 2),
    "channels last": (300, 16, 1, 0, 0, 0, 1),
    "three channels": (1001, 3, 1, 0, 0, 0, 1),
    "small planes, a batch of two": (2, 70, 25, 0, 0, 0, 1),
    "small planes": (67, 5, 49, 0, 0, 0, 2),
    "small planes, few rows for their width": (16, 4, 196, 0, 0, 0, 1),
    "tiny planes, a batch of two": (2, 700, 7, 0, 0, 0, 1),
    "channels last, unaligned input": (90, 16, 1, 0, 1, 0, 1),
    "one wide row": (1, 1031, 1, 0, 0, 0, 1),
    "columns with gaps": (70, 58, 1, 58, 1, 1, 1),
}


@pytest.mark.parametrize("storage", FORMATS)
def test_cuda_kernels_on_the_host(storage, tmp_path):
    driver = tmp_path / "driver"
    flags = ["-std=c++20", "-fsanitize=address,alignment", "-fno-sanitize-recover", "-fno-strict-aliasing"]
    includes = [f"-I{EMULATION}", f"-I{EMULATION.parents[1] / 'csrc'}"]
    source = EMULATION / "driver.cpp"
    subprocess.run(["g++", *flags, *includes, f"-DFORMAT={storage}", source, "-o", driver], check=True)
    for name, shape in SHAPES.items():
        result = subprocess.run([driver, *map(str, shape)], capture_output=True, text=True)
        assert result.stdout == "ok\n", f"{name}: {result.stdout}{result.stderr}"
