"""Reads the image data sets. Both papers validate on part of the training set, so they need only that."""

import gzip
import re
import tarfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from .files import check_shape, data_file

Images = tuple[np.ndarray, np.ndarray]  # bytes as (N, H, W, C), and labels


def _check_labels(labels: np.ndarray, classes: int) -> None:
    if labels.max() >= classes:
        raise ValueError(f"it has the label {labels.max()}, but there are {classes} classes")


def read_idx(address: str, subfolder: str, split: str, folder: Path | None, classes: int) -> Images:
    file = f"{split}-images-idx3-ubyte.gz"
    with data_file(folder, str(PurePosixPath(subfolder, file)), address + file) as path:
        images = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16).reshape(-1, 28, 28, 1)
    file = f"{split}-labels-idx1-ubyte.gz"
    with data_file(folder, str(PurePosixPath(subfolder, file)), address + file) as path:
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


MNIST_ADDRESS = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_FASHION_ADDRESS = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
# The reader and the number of classes.
IMAGE_SETS: dict[str, tuple[Callable[[Path | None, int], Images], int]] = {
    "mnist": (partial(read_idx, MNIST_ADDRESS, "mnist", "train"), 10),
    "fashion-mnist": (partial(read_idx, _FASHION_ADDRESS, "fashion-mnist", "train"), 10),
    "cifar-10": (partial(_read_cifar, 1), 10),
    "cifar-100": (partial(_read_cifar, 2), 100),
    "beans": (_read_beans, 3),
}
