"""The unchanged CUDA kernels and launch logic, run on the host under AddressSanitizer."""

import itertools
import os
import random
import subprocess
from pathlib import Path

import pytest
import torch

from tanhexp_cuda._bounds import BOUNDS

# The driver has its own copy of the kernels, which takes a while to compile.
pytestmark = [pytest.mark.slow, pytest.mark.not_emulated]

EMULATION = Path(__file__).parent
CSRC = EMULATION.parents[1] / "csrc"
DTYPES = ["float16", "bfloat16", "float32", "float64"]  # In the order of DType.
TENSORS = "x", "second", "third", "output"

# A gap lies between a tensor's rows, and an offset between an aligned address and its first element.
# absent_outputs and absent_totals have a bit for each that nobody asked for, and rounded_totals has one for
# each total that also goes to a parameter.
DEFAULTS = {
    **dict.fromkeys(["samples", "outer", "channels", "inner", "group_size", "multiprocessors"], 1),
    **{f"{tensor}_{distance}": 0 for tensor in TENSORS for distance in ("gap", "offset")},
    **dict.fromkeys(["absent_outputs", "absent_totals", "in_place", "extreme", "worst_errors"], 0),
    **dict.fromkeys(["exp2_direction", "tanh_direction", "seed", "divisors", "parameter_gap"], 0),
    "rounded_totals": 0b0110,
}


def every(distance, elements):
    return {f"{tensor}_{distance}": elements for tensor in TENSORS}


def packed_gate(rows, width):
    return {"outer": rows, "inner": width, "x_gap": width, "second_gap": width, "second_offset": width}


SHAPES = {
    "one element": {},
    "flat": {"inner": 5003},
    "flat, with totals that take several warps": {"inner": 20_001, "multiprocessors": 9, "x_offset": 1},
    "flat, in place at an offset": dict(inner=1504, in_place=1, **every("offset", 3)),
    "halves of rows": packed_gate(40, 40),
    "halves of odd rows": packed_gate(300, 7),
    "halves of wide odd rows": packed_gate(17, 301),
    "halves of a few odd rows": packed_gate(3, 301),
    "planes, many steps that wrap": dict(outer=21, inner=1064, **every("gap", 8)),
    "planes, one output and some totals": {
        "outer": 2,
        "channels": 3,
        "inner": 1024,
        "absent_outputs": 1,
        "absent_totals": 5,
    },
    "odd planes": {"outer": 3, "channels": 19, "inner": 49, "in_place": 1},
    "odd planes with gaps": dict(outer=2, channels=3, inner=1025, **every("gap", 5), **every("offset", 2)),
    "channels last": {"outer": 300, "channels": 16, "multiprocessors": 3},
    "channels last, the other output and totals": {
        "outer": 70,
        "channels": 24,
        "absent_outputs": 2,
        "absent_totals": 10,
    },
    "channels last, sums alone": {"outer": 90, "channels": 16, "x_offset": 1, "absent_outputs": 3},
    "three channels, in joined rows": {"outer": 1000, "channels": 3},
    "three channels, in rows that cannot be joined": {"outer": 1001, "channels": 3},
    "small planes": {"outer": 35, "channels": 8, "inner": 49, "multiprocessors": 2},
    "small planes, a batch of two": {"outer": 2, "channels": 70, "inner": 25},
    "small planes, several tiles in a block": {"outer": 33, "channels": 40, "inner": 11},
    "planes wider than a tile": {"outer": 33, "channels": 3, "inner": 136},
    "channels last, in tiles of the full width": {"outer": 260, "channels": 256},
    "one wide row": {"channels": 1031},
    "columns with gaps": dict(outer=70, channels=58, **every("gap", 58), **every("offset", 1)),
    "GroupNorm": {"samples": 2, "channels": 4, "inner": 1100, "group_size": 2, "multiprocessors": 2},
    "GroupNorm, small planes": {"samples": 5, "channels": 20, "inner": 49, "group_size": 10},
    "GroupNorm, channels last": {
        "samples": 3,
        "outer": 100,
        "channels": 40,
        "group_size": 4,
        "multiprocessors": 4,
    },
    "GroupNorm, channels last, many samples": {"samples": 70, "outer": 9, "channels": 8, "group_size": 2},
    "GroupNorm's moments, channels last": {"samples": 3, "outer": 64, "channels": 3, "inner": 10},
}


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulation")
    sanitize = "-fsanitize=address"
    compiler = [*os.environ.get("CXX", "g++").split(), "-std=c++20", f"-I{EMULATION}", f"-I{CSRC}"]
    flags_by_source = {CSRC / "cuda" / f"{dtype}.cu": [sanitize, "-xc++"] for dtype in DTYPES}
    flags_by_source |= {EMULATION / "driver.cpp": ["-O1"], EMULATION / "oracle.cpp": ["-O2"]}
    for source, flags in flags_by_source.items():
        subprocess.run([*compiler, *flags, "-c", source, "-o", folder / f"{source.stem}.o"], check=True)
    subprocess.run([*compiler, sanitize, *folder.glob("*.o"), "-o", folder / "driver"], check=True)

    def run(dtype, parameter_dtype=None, **options):
        parameter_dtype = parameter_dtype or ("float64" if dtype == "float64" else "float32")
        dtypes = {"dtype": DTYPES.index(dtype), "parameter_dtype": DTYPES.index(parameter_dtype)}
        options = DEFAULTS | options | dtypes
        arguments = [f"{name}={number}" for name, number in options.items()]
        result = subprocess.run([folder / "driver", *arguments], capture_output=True, text=True)
        assert result.returncode == 0, f"{' '.join(arguments)}\n{result.stdout}{result.stderr}"
        return result.stdout

    return run


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("name", SHAPES)
def test_every_pass(emulate, name, dtype):
    """float16 differs from bfloat16 only in its conversions, which the other tests cover."""
    emulate(dtype, **SHAPES[name])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("parameter_dtype", DTYPES)
def test_strided_parameters_of_any_dtype(emulate, parameter_dtype, dtype):
    for shape in {"inner": 70}, {"outer": 3, "channels": 5, "inner": 9}, {"outer": 40, "channels": 8}:
        emulate(dtype, parameter_dtype, parameter_gap=2, rounded_totals=0b1111, absent_totals=0b0101, **shape)


def test_divisors_are_exact(emulate):
    emulate("float32", divisors=1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("direction", [-1, 1])
def test_every_pass_at_extreme_inputs(emulate, direction, dtype):
    """Each element is a channel of its own, so that no total is a sum."""
    emulate(
        dtype,
        channels=2000,
        extreme=1,
        seed=direction + 1,
        exp2_direction=direction,
        tanh_direction=direction,
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_promised_ulp_with_the_worst_hardware_error(emulate, dtype):
    """The halves get every input."""
    for exp2, tanh in itertools.product([-1, 1], repeat=2):
        worst = emulate(dtype, worst_errors=1, exp2_direction=exp2, tanh_direction=tanh).split()
        print(dtype, exp2, tanh, *worst)
        bounds = BOUNDS[getattr(torch, dtype)]
        for error, promised in zip(worst, (bounds.value_ulp, bounds.slope_ulp), strict=True):
            assert float(error) <= promised


def random_shape(draw, most_elements):
    def size(largest):
        near = round(largest ** draw.random())
        return draw.choice([1, near, near, max(1, near // 8 * 8)])

    shape, room = {}, most_elements
    for axis in draw.sample(["samples", "outer", "channels", "inner"], 4):
        shape[axis] = size(room)
        room //= shape[axis]
    for distance in "gap", "offset":
        shape |= every(distance, draw.choice([0, 0, 0, 8, draw.randrange(16)]))
        if draw.random() < 0.2:
            shape[f"{draw.choice(TENSORS)}_{distance}"] = draw.randrange(16)
    channels = shape["channels"]
    return shape | {
        "group_size": draw.choice([size for size in range(1, channels + 1) if channels % size == 0]),
        "multiprocessors": draw.choice([1, 1, 3, 132]),
        "absent_outputs": draw.choice([0, draw.randrange(4)]),
        "absent_totals": draw.choice([0, draw.randrange(16)]),
        "in_place": draw.randrange(2),
        "rounded_totals": draw.randrange(16),
        "parameter_dtype": draw.choice(DTYPES),
        "parameter_gap": draw.choice([0, 0, 1]),
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("TANHEXP_EMULATED_SHAPES", 12))))
def test_every_pass_on_a_random_shape(emulate, seed):
    dtype = DTYPES[seed % len(DTYPES)]
    emulate(dtype, seed=seed, **random_shape(random.Random(seed), 20_000))
