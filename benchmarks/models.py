"""Time and peak memory of one step of whole models: of SGD, or of inference.

The variants of a model take turns, so that noise hits all alike. Memory counts the weights, the
optimizer's state and the batch. All variants but `native` compute the same function from the same
weights, so their first losses agree up to rounding.

The two `tiny_` models time the host alone: they take a batch of 2, and have no optimizer.
"""

import argparse
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torch._functorch.config
import torch.nn.functional as F

from benchmarks.report import MODEL_KEYS, with_report
from benchmarks.support.networks import CLASSES, NETWORKS, VARIANTS, make_variant
from tanhexp_cuda import recompute_activations
from tanhexp_cuda.bench.command import compiling_parser, positive, precompile, recording
from tanhexp_cuda.bench.results import Row
from tanhexp_cuda.bench.steps import STEP_COLUMNS, TASKS, Step, measure_steps

MODES = ("eager", "compiled")
LAYOUTS = ("contiguous", "channels_last")

_DEFAULT_NETWORKS = ("resnet50", "mobilenet_v3", "lenet", "llama", "unet")
_DEFAULT_VARIANTS = ("native", "formula", "ours", "fused", "per_channel", "recomputing")
_MEMORY_BUDGET = 0.5
_GPU_BYTES_PER_EXAMPLE = 176 * 2**20  # ResNet-50 with the formula takes 141 MiB under autocast


class Run(NamedTuple):
    """What the variants that are timed side by side have in common."""

    model: str
    batch: int
    dtype: str
    layout: str
    task: str
    mode: str

    def takes(self, variant: str) -> bool:
        modes = {"recomputing": ["eager"], "checkpointed": MODES, "budget": ["compiled"]}
        return variant not in modes or (self.task == "training" and self.mode in modes[variant])


def make_step(run: Run, variant: str, device: str) -> Step:
    torch.manual_seed(0)
    network, training = NETWORKS[run.model], run.task == "training"
    x = torch.randn(run.batch, *network.example_shape, device=device)
    labels = torch.randint(CLASSES, (run.batch,), device=device)
    with x.device:
        model = make_variant(run.model, variant, x[:2]).train(training)
    if run.layout == "channels_last":
        x = x.contiguous(memory_format=torch.channels_last)
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    contexts: dict[str, Callable[[], AbstractContextManager[object]]] = {
        "recomputing": recompute_activations,
        "budget": partial(torch._functorch.config.patch, activation_memory_budget=_MEMORY_BUDGET),
    }
    step = Step(model, lambda: ((x,), {}), None, around_forward=contexts.get(variant, nullcontext))
    if training and network.host_bound:
        step.loss = torch.sum
    elif training:
        step.loss = partial(F.cross_entropy, target=labels)
        step.optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    if run.mode == "compiled":
        # With fullgraph, a graph break or the recompile limit raises and never times eager code.
        step.compile = partial(torch.compile, fullgraph=True, dynamic=False)
    if run.dtype == "bfloat16":
        step.autocast = partial(torch.autocast, device, torch.bfloat16)
    return step


def measure(run: Run, variants: Sequence[str], options: argparse.Namespace) -> list[Row]:
    if run.mode == "compiled":
        torch.compiler.reset()  # the variants share one forward, and so one recompile limit
    makers = {variant: partial(make_step, run, variant, options.device) for variant in variants}
    rows = measure_steps(makers, torch.device(options.device), options.seconds, " ".join(map(str, run)))
    batch_bytes = torch.empty(run.batch, *NETWORKS[run.model].example_shape, device="meta").nbytes
    for row, column in itertools.product(rows.values(), ("resident_bytes", "held_bytes", "peak_bytes")):
        if not row["note"]:
            row[column] += batch_bytes
    return [run._asdict() | {"variant": variant} | row for variant, row in rows.items()]


def compile_variant(run_and_variant: tuple[Run, str], device: str) -> None:
    torch.compiler.reset()
    make_step(*run_and_variant, device).start()


def default_batch(device: str, dtype: str) -> int:
    """On a GPU, the largest power of two up to 256 at which every variant fits."""
    if device == "cpu":
        return 8
    bytes_per_example = _GPU_BYTES_PER_EXAMPLE * (2 if dtype == "float32" else 1)
    fitting = torch.cuda.get_device_properties(device).total_memory // bytes_per_example
    return min(256, 2 ** (max(2, fitting).bit_length() - 1))


def chosen_runs(options: argparse.Namespace) -> list[Run]:
    dtype = options.dtype or ("bfloat16" if options.device == "cuda" else "float32")
    runs = []
    for mode, task, name, layout in itertools.product(
        options.mode, options.task, options.model, options.layout
    ):
        network = NETWORKS[name]
        batch = options.batch_size or (2 if network.host_bound else default_batch(options.device, dtype))
        takes_images = len(network.example_shape) == 3
        runs.append(Run(name, batch, dtype, layout if takes_images else "contiguous", task, mode))
    return list(dict.fromkeys(runs))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = with_report(compiling_parser(__doc__, seconds=0.5))
    parser.epilog = "variants:\n" + "\n".join(f"  {name:13} {text}" for name, text in VARIANTS.items())
    add = parser.add_argument
    add("--model", nargs="+", choices=NETWORKS, default=_DEFAULT_NETWORKS)
    add("--variant", nargs="+", choices=VARIANTS, default=_DEFAULT_VARIANTS)
    add("--mode", nargs="+", choices=MODES, default=MODES)
    add("--task", nargs="+", choices=TASKS, default=["training"])
    add("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="of the models that take images")
    add("--batch-size", type=positive, help="default: what fits the GPU, up to 256; 8 on the CPU")
    add("--dtype", choices=["bfloat16", "float32"], help="bfloat16 is autocast, and the default on CUDA")
    options = parser.parse_args(arguments)
    if options.batch_size == 1 and "training" in options.task:
        parser.error("BatchNorm needs a --batch-size of 2 or more to train")
    variants_of = {run: list(filter(run.takes, options.variant)) for run in chosen_runs(options)}
    if not any(variants_of.values()):
        parser.error("none of these variants runs in this mode and task: see --help")
    if options.precompile:
        pairs = [(run, name) for run in variants_of if run.mode == "compiled" for name in variants_of[run]]
        precompile(partial(compile_variant, device=options.device), pairs, options)
        return

    with recording("models", (*MODEL_KEYS, *STEP_COLUMNS), options) as results:
        for run, variants in variants_of.items():
            if not all(results.has(**run._asdict(), variant=variant) for variant in variants):
                results.add(measure(run, variants, options))
    if any((row["note"] or "").startswith("failed") for row in results.rows):
        raise SystemExit("a variant failed")


if __name__ == "__main__":
    main()
