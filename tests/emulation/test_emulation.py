"""The unchanged CUDA kernels and launch logic, run on the host under AddressSanitizer."""

import itertools
import os
import random
import subprocess
from pathlib import Path

import pytest

EMULATION = Path(__file__).parent
# In the order of DType.
FORMATS = {
    "float16": "HalfFormat<Float16>",
    "bfloat16": "HalfFormat<BFloat16>",
    "float32": "WideFormat<float>",
    "float64": "WideFormat<double>",
}
PROMISED_ULP = {"float16": (1, 1), "bfloat16": (1, 1), "float32": (5, 12), "float64": (5, 12)}
TENSORS = "x", "second", "third", "output"

# A gap lies between a tensor's rows, and an offset between an aligned address and its first element.
# absent_outputs and absent_totals have a bit for each that nobody asked for.
DEFAULTS = {
    **dict.fromkeys(["samples", "outer", "channels", "inner", "group_size", "multiprocessors"], 1),
    **{f"{tensor}_{distance}": 0 for tensor in TENSORS for distance in ("gap", "offset")},
    **dict.fromkeys(["absent_outputs", "absent_totals", "in_place", "extreme", "worst_errors"], 0),
    **dict.fromkeys(["exp2_direction", "tanh_direction", "seed"], 0),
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
    compiler = ["g++", "-std=c++20", f"-I{EMULATION}", f"-I{EMULATION.parents[1] / 'csrc'}"]
    objects = [folder / f"{name}.o" for name in FORMATS]
    for (name, storage), target in zip(FORMATS.items(), objects, strict=True):
        defines = f"-DRUN=run_{name}", f"-DFORMAT={storage}"
        subprocess.run(
            [*compiler, sanitize, *defines, "-c", EMULATION / "kernels.cpp", "-o", target], check=True
        )
    for name in "driver", "oracle":
        objects.append(folder / f"{name}.o")
        subprocess.run([*compiler, "-O2", "-c", EMULATION / f"{name}.cpp", "-o", objects[-1]], check=True)
    subprocess.run([*compiler, sanitize, *objects, "-o", folder / "driver"], check=True)

    def run(dtype, **options):
        options = DEFAULTS | options | {"dtype": list(FORMATS).index(dtype)}
        arguments = [f"{name}={number}" for name, number in options.items()]
        result = subprocess.run([folder / "driver", *arguments], capture_output=True, text=True)
        assert result.returncode == 0, f"{' '.join(arguments)}\n{result.stdout}{result.stderr}"
        return result.stdout

    return run


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("name", SHAPES)
def test_every_pass(emulate, name, dtype):
    emulate(dtype, **SHAPES[name])


@pytest.mark.parametrize("dtype", FORMATS)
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


@pytest.mark.parametrize("dtype", FORMATS)
def test_promised_ulp_with_the_worst_hardware_error(emulate, dtype):
    """The halves get every input."""
    for exp2, tanh in itertools.product([-1, 1], repeat=2):
        worst = emulate(dtype, worst_errors=1, exp2_direction=exp2, tanh_direction=tanh).split()
        print(dtype, exp2, tanh, *worst)
        for error, promised in zip(worst, PROMISED_ULP[dtype], strict=True):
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
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("TANHEXP_EMULATED_SHAPES", 12))))
def test_every_pass_on_a_random_shape(emulate, seed):
    dtype = list(FORMATS)[seed % len(FORMATS)]
    emulate(dtype, seed=seed, **random_shape(random.Random(seed), 20_000))
