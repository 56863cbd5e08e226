"""Small files in MNIST's format."""

import gzip

import numpy as np


def write_digits(tmp_path):
    """Files in MNIST's format, which a few steps can learn."""
    labels = np.arange(256, dtype=np.uint8) % 10
    images = np.random.default_rng(0).integers(50, size=(256, 28, 28), dtype=np.uint8)
    images[np.arange(256), 4 + 2 * labels] = 255  # the label is the row of a bright line
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
