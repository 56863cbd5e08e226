"""Classifying images: the split, the augmentation and the model."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import Permute

from .activations import Layer
from .image_files import IMAGE_SETS
from .networks import initialised
from .task import Examples, Findings, Run, Split, Task, majority_accuracy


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
