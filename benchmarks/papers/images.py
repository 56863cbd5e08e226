"""The image data sets. Both papers validate on part of the training set, so only that is read."""

import gzip
import re
import tarfile
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import Permute

from .activations import Layer
from .files import data_file
from .networks import initialised
from .task import Examples, Findings, Run, Split, Task, check_shape, majority_accuracy

Images = tuple[np.ndarray, np.ndarray]  # bytes as (N, H, W, C), and labels


def _check_labels(labels: np.ndarray, classes: int) -> None:
    if labels.max() >= classes:
        raise ValueError(f"it has the label {labels.max()}, but there are {classes} classes")


def _read_idx(name: str, address: str, folder: Path | None, classes: int) -> Images:
    file = "train-images-idx3-ubyte.gz"
    with data_file(folder, f"{name}/{file}", address + file) as path:
        images = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28, 1)
    file = "train-labels-idx1-ubyte.gz"
    with data_file(folder, f"{name}/{file}", address + file) as path:
        labels = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=8)
        check_shape(labels.shape, images.shape[:1])
        _check_labels(labels, classes)
    return images, labels


def _read_cifar(label_bytes: int, folder: Path | None, classes: int) -> Images:
    file = f"cifar-{classes}-binary.tar.gz"
    with (
        data_file(folder, f"cifar/{file}", f"https://www.cs.toronto.edu/~kriz/{file}") as path,
        gzip.open(path) as stream,
        tarfile.open(fileobj=stream, mode="r|") as archive,
    ):
        batches = {
            member.name: content.read()
            for member in archive
            if re.search(r"/(data_batch_\d|train)\.bin$", member.name)
            and (content := archive.extractfile(member))
        }
        stream.read()  # gzip verifies its checksum at the end
        records = np.frombuffer(b"".join(batches[name] for name in sorted(batches)), np.uint8)
        records = records.reshape(-1, label_bytes + 3 * 32 * 32)
        labels = records[:, label_bytes - 1]
        _check_labels(labels, classes)
    return records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels


def _read_beans(folder: Path | None, classes: int) -> Images:
    url = "https://huggingface.co/datasets/AI-Lab-Makerere/beans/resolve/main/data/train.zip"
    with data_file(folder, "beans/train.zip", url) as path, zipfile.ZipFile(path) as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".jpg"))
        # The archive is sorted by class, and --examples takes the first images.
        names = list(np.random.default_rng(0).permutation(names))
        images = np.array([Image.open(archive.open(name)).convert("RGB").resize((64, 64)) for name in names])
        labels = np.unique([PurePosixPath(name).parent.name for name in names], return_inverse=True)[1]
        _check_labels(labels, classes)
    return images, labels


_FASHION = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
# The reader and the number of classes.
IMAGE_SETS: dict[str, tuple[Callable[[Path | None, int], Images], int]] = {
    "mnist": (partial(_read_idx, "mnist", "https://ossci-datasets.s3.amazonaws.com/mnist/"), 10),
    "fashion-mnist": (partial(_read_idx, "fashion-mnist", _FASHION), 10),
    "cifar-10": (partial(_read_cifar, 1), 10),
    "cifar-100": (partial(_read_cifar, 2), 100),
    "beans": (_read_beans, 3),
}


class ShiftAndFlip(nn.Module):
    """In training, shifts each (H, W, C) image by up to a tenth, repeating its edge, and mirrors half."""

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return images
        count, size = images.shape[:2]
        shifts = torch.randint(-(size // 10), size // 10 + 1, (2, count, 1), device=images.device)
        rows, columns = (torch.arange(size, device=images.device) + shifts).clamp(0, size - 1)
        columns = torch.where(torch.rand(count, 1, device=images.device) < 0.5, columns.flip(1), columns)
        rows = rows + torch.arange(0, count * size, size, device=images.device)[:, None]
        pixels = rows[:, :, None] * size + columns[:, None, :]
        return images.flatten(0, 2).index_select(0, pixels.flatten()).view(images.shape)


class ImageTask(Task):
    def __init__(
        self,
        dataset: str,
        network: Callable[[Layer, Sequence[int], int], list[nn.Module]],
        folder: Path | None,
        examples: int | None,
        *,
        augment: bool = False,
    ) -> None:
        read, self.classes = IMAGE_SETS[dataset]
        images, labels = read(folder, self.classes)
        self.images = torch.tensor(np.ascontiguousarray(images[:examples]))
        self.labels = torch.tensor(labels[:examples], dtype=torch.int64)
        self.examples, self.network, self.augment = len(self.labels), network, augment

    def split(self, runs: tuple[Run, ...], device: torch.device) -> Split:
        images, labels = self.images.to(device), self.labels.to(device)
        return Split(*(Examples(images[rows] / 255, labels[rows]) for rows in runs[0].rows(self.examples)))

    def model(self, act: Layer, runs: tuple[Run, ...], device: torch.device) -> nn.Sequential:
        height, width, channels = self.images.shape[1:]
        with device:
            layers = [Permute([0, 3, 1, 2]), *self.network(act, (channels, height, width), self.classes)]
        model = initialised([ShiftAndFlip(), *layers] if self.augment else layers)
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def findings_before(self, model: nn.Sequential, split: Split) -> Findings:
        return [{"majority": majority_accuracy(split.train.targets, split.validation.targets)}]
