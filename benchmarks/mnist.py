"""Train a small CNN with per-channel alpha and a on MNIST: typed formula, our modules, and fused.

All three start from the same weights and see the same batches, so their losses should stay close.
"""

import argparse
import math
import time
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import tanhexp_cuda
from benchmarks.papers.files import DataError
from benchmarks.papers.image_files import MNIST_ADDRESS, read_idx
from benchmarks.report import with_report
from benchmarks.support import plots
from tanhexp_cuda.bench.command import device_parser, positive, recording
from tanhexp_cuda.bench.contenders import Formula

VARIANTS = ("formula", "ours", "fused")

_COLUMNS = ("variant", "accuracy", "seconds", "final_loss", "largest_loss_gap")
_BATCH = 128
_SMOOTHING = 25  # steps
_LINES = {"formula": ("lightgrey", 5), "ours": ("C0-", 2), "fused": ("C1--", 1)}  # style and width


def network(variant: str) -> nn.Module:
    activation = Formula if variant == "formula" else tanhexp_cuda.LearnableTanhExp
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, bias=False), nn.BatchNorm2d(16), activation(16), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5, bias=False), nn.BatchNorm2d(32), activation(32), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(512, 128, bias=False), nn.BatchNorm1d(128), activation(128)),
        nn.Linear(128, 10),
    )
    return tanhexp_cuda.fuse(model) if variant == "fused" else model


def load(folder: Path | None, split: str, device: str) -> tuple[Tensor, Tensor]:
    """The images and labels of `train` or `t10k`."""
    images, labels = read_idx(MNIST_ADDRESS, "" if folder else "mnist", split, folder, classes=10)
    return torch.tensor(images, device=device).permute(0, 3, 1, 2) / 255, torch.tensor(
        labels, device=device
    ).long()


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int, name: str) -> list[float]:
    """The loss of each step."""
    count = math.ceil(len(images) / _BATCH)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images)).tensor_split(count)]
    optimizer = torch.optim.AdamW(tanhexp_cuda.parameter_groups(model, weight_decay=0.01), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    losses = []
    for rows in tqdm(batches, name, disable=None):
        loss = F.cross_entropy(model(images[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    model.eval()
    answers = torch.cat([model(batch).argmax(1) for batch in images.split(_BATCH)])
    return (answers == labels).double().mean().item()


def run(
    variant: str, data: dict[str, tuple[Tensor, Tensor]], options: argparse.Namespace
) -> tuple[list[float], dict[str, float]]:
    torch.manual_seed(options.seed)
    model = network(variant).to(options.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    start = time.perf_counter()
    losses = train(model, *data["train"], options.epochs, variant)
    seconds = time.perf_counter() - start
    return losses, {"accuracy": 100 * accuracy(model, *data["t10k"]), "seconds": round(seconds, 1)}


def plot(losses: pd.DataFrame, path: Path) -> None:
    figure = Figure((6.5, 3.3), layout="constrained")
    axes = figure.subplots()
    smooth = losses.rolling(_SMOOTHING, min_periods=1).mean()
    for variant in smooth:
        style, width = _LINES[variant]
        axes.semilogy(smooth[variant], style, linewidth=width, label=variant)
    axes.set(title="MNIST, per-channel alpha and a", xlabel="step")
    axes.set_ylabel(f"training loss, mean of {_SMOOTHING} steps")
    axes.legend()
    plots.save(figure, path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = with_report(device_parser(__doc__))
    parser.add_argument("data", nargs="?", type=Path, help="folder of the four .gz files (default: download)")
    parser.add_argument("--variant", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--epochs", type=positive, default=2, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--min-accuracy", type=float, default=0, help="fail below this percentage")
    options = parser.parse_args(arguments)
    try:
        data = {split: load(options.data, split, options.device) for split in ("train", "t10k")}
    except DataError as error:
        raise SystemExit(str(error)) from None

    image, options.plot = options.plot, None  # the loss curves are drawn here, since no row holds them
    with recording("mnist", _COLUMNS, options) as results:
        runs = {variant: run(variant, data, options) for variant in options.variant}
        losses = pd.DataFrame({variant: curve for variant, (curve, _) in runs.items()})
        for variant, (_, scores) in runs.items():
            final_loss = losses[variant].tail(_SMOOTHING).mean()
            gap = (losses[variant] - losses.formula).abs().max() if "formula" in runs else math.nan
            results.add([{"variant": variant, **scores, "final_loss": final_loss, "largest_loss_gap": gap}])
    if image:
        plot(losses, image)
    if (worst := min(row["accuracy"] for row in results.rows)) < options.min_accuracy:
        raise SystemExit(f"a test accuracy of {worst:.2f}% is below {options.min_accuracy}%")


if __name__ == "__main__":
    main()
