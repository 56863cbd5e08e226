"""Time and peak memory of one SGD step of whole models, in channels_last where they take images.

The variants of a model take turns, so that noise hits all alike. Memory counts the weights, the
optimizer's state and the batch. All variants but `native` compute the same function from the same
weights, so their first losses agree up to rounding.
"""

import argparse
import functools
import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from benchmarks.report import with_report
from benchmarks.support.networks import CLASSES, NETWORKS, VARIANTS, make_variant
from tanhexp_cuda.bench import timing
from tanhexp_cuda.bench.command import compiling_parser, positive, precompile, recording
from tanhexp_cuda.bench.results import Row

MODES = ("eager", "compiled")

_COLUMNS = ("model", "batch", "dtype", "mode", "variant", "milliseconds", "peak_bytes", "first_loss")


class Trainer:
    """One variant after its first step, with its optimizer and a random batch."""

    def __init__(self, network: str, mode: str, variant: str, options: argparse.Namespace) -> None:
        torch.manual_seed(0)
        shape = NETWORKS[network].example_shape
        self.x = torch.randn(options.batch_size, *shape, device=options.device)
        self.labels = torch.randint(CLASSES, self.x.shape[:1], device=options.device)
        with self.x.device:
            self.model = make_variant(network, variant, self.x[:2])
        if self.x.ndim == 4:
            self.x = self.x.contiguous(memory_format=torch.channels_last)
            self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)
        self.autocast = options.dtype == "bfloat16"
        self.forward = torch.compile(self.model, fullgraph=True, dynamic=False, disable=mode == "eager")
        self.first_loss = self.step().item()

    def step(self) -> Tensor:
        with torch.autocast(self.x.device.type, torch.bfloat16, enabled=self.autocast):
            loss = F.cross_entropy(self.forward(self.x), self.labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def peak_bytes(self) -> int:
        momenta = [state["momentum_buffer"] for state in self.optimizer.state.values()]
        resident = [self.x, *self.model.parameters(), *self.model.buffers(), *momenta]
        return sum(tensor.nbytes for tensor in resident) + timing.peak_bytes(self.step, self.x.device)


def compare(network: str, mode: str, options: argparse.Namespace) -> list[Row]:
    if mode == "compiled":
        torch.compiler.reset()  # the variants share one forward, and so one recompile limit
    trainers = {
        variant: Trainer(network, mode, variant, options)
        for variant in tqdm(options.variant, f"{network} {mode}", disable=None)
    }
    jobs = {variant: timing.Job(trainer.step) for variant, trainer in trainers.items()}
    # Long turns let the host queue one step while the device runs the last, as in real training.
    turn_seconds = 0.1 if options.device == "cuda" else 0.02
    times = timing.wall_times(jobs, torch.device(options.device), options.seconds, turn_seconds)
    shared = {"model": network, "batch": options.batch_size, "dtype": options.dtype, "mode": mode}
    return [
        shared
        | {
            "variant": variant,
            "milliseconds": round(times[variant].seconds * 1e3, 3),
            "peak_bytes": trainer.peak_bytes(),
            "first_loss": round(trainer.first_loss, 4),
        }
        for variant, trainer in trainers.items()
    ]


def compile_variant(network_and_variant: tuple[str, str], options: argparse.Namespace) -> None:
    network, variant = network_and_variant
    torch.compiler.reset()
    Trainer(network, "compiled", variant, options)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = with_report(compiling_parser(__doc__, seconds=0.5))
    parser.epilog = "variants:\n" + "\n".join(f"  {name:12} {text}" for name, text in VARIANTS.items())
    add = parser.add_argument
    add("--model", nargs="+", choices=NETWORKS, default=NETWORKS)
    add("--variant", nargs="+", choices=VARIANTS, default=VARIANTS)
    add("--mode", nargs="+", choices=MODES, default=MODES)
    add("--batch-size", type=positive, help="default: 256 on CUDA, 8 on the CPU")
    add("--dtype", choices=["bfloat16", "float32"], help="bfloat16 is autocast, and the default on CUDA")
    options = parser.parse_args(arguments)
    cuda = options.device == "cuda"
    options.batch_size = options.batch_size or (256 if cuda else 8)
    options.dtype = options.dtype or ("bfloat16" if cuda else "float32")
    if options.batch_size < 2:
        parser.error("BatchNorm needs a --batch-size of 2 or more")
    if options.precompile:
        pairs = list(itertools.product(options.model, options.variant))
        precompile(functools.partial(compile_variant, options=options), pairs, options)
        return

    with recording("models", _COLUMNS, options) as results:
        for mode, network in itertools.product(options.mode, options.model):
            run = {"model": network, "mode": mode, "batch": options.batch_size, "dtype": options.dtype}
            if not all(results.has(**run, variant=variant) for variant in options.variant):
                results.add(compare(network, mode, options))


if __name__ == "__main__":
    main()
