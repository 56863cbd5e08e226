"""Check each op against float64, then time it beside its peers and the memory floor.

Without --shape this runs the standard cases, which --op, --form and --layout select from.
With it, every combination of the given values runs:

    python -m tanhexp_cuda bench --shape 64x256x14x14 --op batch_norm --layout channels_last

A peer is the same layer around another activation: for batch_norm, `relu` is PyTorch's own
BatchNorm and ReLU, and for group_norm, `silu` is F.group_norm and F.silu.
`formula` is TanhExp typed in PyTorch, and `compiled` is torch.compile of that.
`floor` is clones and adds that move the bytes that the op must move.
"""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import replace

from . import table
from .cases import DTYPES, FORMS, GRADIENTS, LAYOUTS, OPS, USES, VALUES, Case
from .command import KERNEL_KEYS, kernel_parser, positive, run_cases, sizes
from .results import Row

_SHARED_OPTIONS = ("dim", "groups", "values", "gradient", "use")
_FLAGS = {
    "module": "call modules, not functions",
    "compiled": "compile ours too, and compare it with `compiled`",
    "inference": "forward alone, in eval mode under no_grad",
    "inplace": "overwrite a copy, which every peer makes too",
    "subclass": "pass a subclass of Tensor that only carries metadata",
}


def standard_cases(device: str) -> list[Case]:
    """Layers of ResNet-50, a transformer and a UNet: full batches on CUDA, 1M elements on the CPU."""
    cuda = device == "cuda"
    planes = (256 if cuda else 5, 64, 56, 56)
    odd_planes = (256 if cuda else 10, 2048, 7, 7)
    tokens = (16384 if cuda else 256, 4096)
    latents = (32, 320, 64, 64) if cuda else (3, 320, 32, 32)
    one_image = (1, 128, 512, 512) if cuda else (1, 128, 90, 90)
    rows = [
        ("plain", "fixed", planes, "contiguous"),
        ("plain", "learned", planes, "contiguous"),
        ("plain", "per_channel", planes, "contiguous"),
        ("plain", "per_channel", planes, "channels_last"),
        ("plain", "per_channel", odd_planes, "contiguous"),
        ("plain", "per_channel", tokens, "contiguous"),
        ("bias", "fixed", tokens, "contiguous"),
        ("gate", "fixed", tokens, "contiguous"),
        ("packed_gate", "fixed", tokens, "contiguous"),
        ("batch_norm", "fixed", planes, "contiguous"),
        ("batch_norm", "fixed", planes, "channels_last"),
        ("batch_norm", "per_channel", planes, "channels_last"),
        ("batch_norm_add", "fixed", planes, "contiguous"),
        ("batch_norm_add", "fixed", planes, "channels_last"),
        ("group_norm", "fixed", latents, "contiguous"),
        ("group_norm", "fixed", latents, "channels_last"),
        ("group_norm", "fixed", one_image, "contiguous"),
    ]
    cases = [Case(op, form, shape, "bfloat16", layout) for op, form, shape, layout in rows]
    return cases + [replace(case, dtype="float32") for case in (cases[:3] if cuda else cases)]


def chosen_cases(options: argparse.Namespace) -> list[Case]:
    shared = {name: getattr(options, name) for name in (*_SHARED_OPTIONS, *_FLAGS)}
    if options.shape:
        has_channels = all(len(shape) > 1 for shape in options.shape)
        combinations = itertools.product(
            options.op or ["plain"],
            options.form or [form for form in FORMS if has_channels or form != "per_channel"],
            options.shape,
            options.dtype or ["bfloat16" if options.device == "cuda" else "float32"],
            options.layout or ["contiguous"],
        )
        return [Case(*combination, **shared) for combination in combinations]

    cases = [
        replace(case, dtype=dtype, **shared)
        for case in standard_cases(options.device)
        if case.op in (options.op or OPS)
        and case.form in (options.form or FORMS)
        and case.layout in (options.layout or LAYOUTS)
        for dtype in options.dtype or [case.dtype]
    ]
    if not cases:
        raise ValueError("no standard case has that op, form and layout: give a --shape")
    return list(dict.fromkeys(cases))


def make_parser(peers: Sequence[str], phases: Sequence[str]) -> argparse.ArgumentParser:
    parser = kernel_parser(__doc__, peers, phases)
    add = parser.add_argument_group("cases").add_argument
    add("--shape", nargs="+", type=sizes, help="of the output, like 256x64x56x56")
    add("--op", nargs="+", choices=OPS)
    add("--form", nargs="+", choices=FORMS, help="of alpha and a")
    add("--dtype", nargs="+", choices=DTYPES)
    add("--layout", nargs="+", choices=LAYOUTS)
    add("--dim", type=int, default=1, help="the channels of plain and bias (default: 1)")
    add("--groups", type=positive, default=32, help="of group_norm (default: 32)")
    add("--values", choices=VALUES, default=VALUES[0], help="where the input lies")
    add("--gradient", choices=GRADIENTS, default=GRADIENTS[0], help="the incoming one's layout")
    add(
        "--use",
        choices=USES,
        default=USES[0],
        help="a derivative's order, a torch.func transform or no kernels",
    )
    for flag, meaning in _FLAGS.items():
        add(f"--{flag}", action="store_true", help=meaning)
    return parser


def run(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> None:
    options = parser.parse_args(arguments)
    try:
        cases = chosen_cases(options)
    except ValueError as error:
        parser.error(str(error))
    run_cases("kernels", cases, options)


def main(arguments: Sequence[str]) -> None:
    parser = make_parser(["floor", "formula", "compiled", "relu"], ["both"])
    parser.prog = "python -m tanhexp_cuda bench"
    parser.set_defaults(show=_show)
    run(parser, arguments)


def _show(rows: list[Row], _: argparse.Namespace) -> None:
    parts = [table.title(rows[0]), table.RATIOS_LEGEND, table.kernels(rows), *table.notes(rows, KERNEL_KEYS)]
    print("\n\n".join(filter(None, parts)))
