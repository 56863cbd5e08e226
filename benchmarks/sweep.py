"""Time seeded random cases, and rank them by distance from the floor and from the best peer.

The cases cover every op, form and dtype, functions and modules, eager and compiled, training and
inference, real and awkward shapes, views, odd gradients, and saturated or far negative input.
Some take a higher derivative, a transform of torch.func, no kernels, or a subclass of Tensor.
The best peer is the faster of the formula and torch.compile of it. A case's name gives the
options that repeat it in benchmarks.kernels.
"""

import argparse
import csv
import functools
import math
import random
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.report import with_report
from tanhexp_cuda.bench.cases import DTYPES, FORMS, GRADIENTS, LAYOUTS, OPS, USES, VALUES, Case, parse_shape
from tanhexp_cuda.bench.command import kernel_parser, positive, run_cases

SHAPES_FILE = Path(__file__).with_name("shapes.csv")

_CHANNELS = (1, 2, 3, 8, 17, 58, 64, 100, 256, 768, 1000, 4096, 11008, 50257)
_BYTES_PER_ELEMENT = 128  # the formula in float64, with its inputs
_SHARE_FOR_OTHER_USES = {
    "cpu": 0.25,
    "cuda": 0.05,
}  # of the most elements: the formula holds dozens of tensors
_DRAWS_PER_CASE = 2000
# For each mean. With fewer, a norm's first or second derivative is mostly rounding error.
_MIN_NORM_VALUES = {"first": 8, "no_kernels": 8, "second": 64}


def random_cases(options: argparse.Namespace) -> list[Case]:
    """Distinct cases that meet the options, with sizes spread evenly on a log scale."""
    generator = random.Random(options.seed)
    cases: dict[Case, None] = {}
    most_for_other_uses = _SHARE_FOR_OTHER_USES[options.device] * _most_elements(options.device)
    for _ in range(_DRAWS_PER_CASE * options.count):
        try:
            case = _draw_case(generator, options)
        except ValueError:  # an impossible combination
            continue
        if (
            options.min_elements <= case.elements <= options.max_elements
            and (case.dense or not options.dense)
            and (case.use == "first" or case.elements <= most_for_other_uses)
            and (not case.normalises or case.values_per_mean >= _MIN_NORM_VALUES[case.use])
        ):
            cases[case] = None
        if len(cases) == options.count:
            return list(cases)
    raise ValueError(f"only {len(cases)} cases meet these options")


def _most_elements(device: str) -> int:
    if device == "cpu":
        return 16 * 10**6
    return min(10**9, torch.cuda.get_device_properties(device).total_memory // _BYTES_PER_ELEMENT)


def _draw_case(generator: random.Random, options: argparse.Namespace) -> Case:
    def usually_first(choices: Sequence[str], share: float) -> str:
        return choices[0] if generator.random() < share else generator.choice(choices[1:] or choices)

    low, high = math.log(options.min_elements), math.log(options.max_elements)
    shape, dim = _draw_shape(generator, math.exp(generator.uniform(low, high)))
    op = generator.choice(options.op)
    is_image = len(shape) > 2 and dim == 1
    channels_last = is_image and generator.random() < 0.4
    groups = {}
    if op.startswith("group_norm") and len(shape) > 1:  # from one group to one for each channel
        groups["groups"] = math.gcd(shape[1], generator.choice([1, 3, 8, 32, 32, shape[1]]))
    return Case(
        op,
        generator.choice(options.form),
        shape,
        generator.choice(options.dtype),
        "channels_last" if channels_last else usually_first(LAYOUTS, 0.65),
        dim if op in ("plain", "bias") else 1,
        values=usually_first(VALUES, 0.8),
        gradient=usually_first(GRADIENTS, 0.85),
        module=generator.random() < 0.5,
        compiled=generator.random() < options.compiled_share,
        inference=generator.random() < 0.2,
        inplace=op in ("plain", "bias") and generator.random() < 0.15,
        use=usually_first(options.use, 0.6),
        subclass=generator.random() < 0.15,
        **groups,
    )


def _draw_shape(generator: random.Random, elements: float) -> tuple[tuple[int, ...], int]:
    """A shape of about that many elements, and its channel dimension."""
    channels = generator.choice([count for count in _CHANNELS if count <= max(1, elements)])
    fitting = [entry for entry in _model_shapes() if math.prod(entry[0]) <= elements]
    kind = generator.choices(["model", "planes", "rows", "flat"], [8 * bool(fitting), 7, 4, 1])[0]
    if kind == "model":
        example, dim = generator.choice(fitting)
        return (round(elements / math.prod(example)), *example), dim
    if kind == "planes":
        batch, rank = generator.choice([1, 2, 3, 5, 32]), generator.choice([1, 2, 2, 2, 3])
        side = int((elements / batch / channels) ** (1 / rank)) | 1
        return (batch, channels, *[side] * rank), 1
    if kind == "rows":
        return (round(elements / channels), channels), 1
    return (round(elements),), 1


@functools.cache
def _model_shapes() -> list[tuple[tuple[int, ...], int]]:
    with SHAPES_FILE.open(newline="") as file:
        return [(parse_shape(row["shape"]), int(row["dim"])) for row in csv.DictReader(file)]


def main(arguments: Sequence[str] | None = None) -> None:
    peers = ["floor", "formula", "compiled", "gelu", "mish", "prelu", "one_thread", "tenth"]
    parser = with_report(kernel_parser(__doc__, peers, ["both"], seconds=0.02))
    add = parser.add_argument_group("cases").add_argument
    add("--seed", type=int, default=0)
    add("--count", type=positive, default=100, help="default: %(default)s")
    add("--min-elements", type=positive, default=1)
    add("--max-elements", type=positive, help="default: what fits the GPU, up to 1e9; 16e6 on the CPU")
    add("--op", nargs="+", choices=OPS, default=("plain", *OPS), help="repeat one to draw it more")
    add("--form", nargs="+", choices=FORMS, default=FORMS)
    add("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    add("--use", nargs="+", choices=USES, default=USES, help="the first is drawn most")
    add("--dense", action="store_true", help="no slices, odd gradients or in-place calls")
    add("--compiled-share", type=float, default=0.1, help="of cases that compile our op (default: 0.1)")
    add("--list", action="store_true", help="only print the cases")
    options = parser.parse_args(arguments)
    options.max_elements = options.max_elements or _most_elements(options.device)
    try:
        cases = random_cases(options)
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        print(*cases, sep="\n")
    else:
        run_cases(f"sweep seed {options.seed}", cases, options)


if __name__ == "__main__":
    main()
