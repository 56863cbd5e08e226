"""The papers' networks. Each takes a factory of activations; image networks take (N, C, H, W)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .activations import Layer


def _conv(act: Layer, inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2), nn.BatchNorm2d(outputs), act(outputs)]


def _dense(act: Layer, inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), act(outputs)]


def fifteen_layers(act: Layer, shape: Sequence[int], classes: int) -> list[nn.Module]:
    layers = [nn.Conv2d(1, 20, 5), act(20), nn.Conv2d(20, 50, 5), act(50)]
    layers += [nn.MaxPool2d(2), nn.Dropout(0.25), nn.Flatten()]
    for inputs in [50 * 10 * 10] + [500] * 11:
        layers += [*_dense(act, inputs, 500), nn.Dropout(0.25)]
    return [*layers, nn.Linear(500, classes)]


def lenet5(act: Layer, shape: Sequence[int], classes: int) -> list[nn.Module]:
    layers = [nn.Conv2d(3, 6, 5), nn.BatchNorm2d(6), act(6), nn.AvgPool2d(2)]
    layers += [nn.Conv2d(6, 16, 5), nn.BatchNorm2d(16), act(16), nn.AvgPool2d(2), nn.Flatten()]
    return [*layers, *_dense(act, 16 * 5 * 5, 120), *_dense(act, 120, 84), nn.Linear(84, classes)]


def alexnet(act: Layer, shape: Sequence[int], classes: int) -> list[nn.Module]:
    layers = [*_conv(act, 3, 96, 5, stride=2), nn.MaxPool2d(3, 2, 1)]
    layers += [*_conv(act, 96, 256, 5), nn.MaxPool2d(3, 2, 1)]
    layers += [*_conv(act, 256, 384, 3), *_conv(act, 384, 384, 3), *_conv(act, 384, 256, 3)]
    layers += [nn.MaxPool2d(3, 2, 1), nn.Flatten()]
    layers += [*_dense(act, 256 * 2 * 2, 4096), nn.Dropout(0.5), *_dense(act, 4096, 4096), nn.Dropout(0.5)]
    return [*layers, nn.Linear(4096, classes)]


def two_convolutions(act: Layer, shape: Sequence[int], classes: int) -> list[nn.Module]:
    channels, height, width = shape
    layers = [nn.Conv2d(channels, 32, 3, padding=1), act(32), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(32, 64, 3, padding=1), act(64), nn.MaxPool2d(2), nn.Flatten()]
    return [*layers, nn.Linear(64 * (height // 4) * (width // 4), classes)]


def eight_convolutions(act: Layer, shape: Sequence[int], classes: int) -> list[nn.Module]:
    layers = []
    for inputs, width in [(3, 32), (32, 64), (64, 128), (128, 256)]:
        layers += [*_conv(act, inputs, width, 3), *_conv(act, width, width, 3), nn.MaxPool2d(2)]
    return [*layers, nn.Flatten(), *_dense(act, 256 * 2 * 2, 256), nn.Linear(256, classes)]


def vgg16(act: Layer, shape: Sequence[int], classes: int) -> list[nn.Module]:
    """The paper switches the activations of the two dense layers; the convolutions keep ReLU."""
    layers: list[nn.Module] = [nn.ZeroPad2d(2)]
    inputs = 1
    for width, depth in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]:
        for _ in range(depth):
            layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()]
            inputs = width
        layers.append(nn.MaxPool2d(2))
    layers += [nn.Flatten(), nn.Linear(512, 4096), act(4096), nn.Linear(4096, 4096), act(4096)]
    return [*layers, nn.Linear(4096, classes)]


def autoencoder(act: Layer) -> list[nn.Module]:
    layers = [nn.Conv1d(1, 20, 7, 2, 3), act(20), nn.Dropout(0.25)]
    layers += [nn.Conv1d(20, 16, 7, 2, 3), act(16), nn.Dropout(0.25)]
    layers += [
        nn.ConvTranspose1d(16, 16, 7, 2, 3, 1),
        act(16),
        nn.ConvTranspose1d(16, 20, 7, 2, 3, 1),
        act(20),
    ]
    return [*layers, nn.ConvTranspose1d(20, 1, 7, 1, 3)]


def initialised(layers: Sequence[nn.Module]) -> nn.Sequential:
    """Both papers used Keras, whose weights start Glorot-uniform and whose biases start at 0."""
    for layer in layers:
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


class StackedLinear(nn.Module):
    """Independent linear layers, one per generator, on (batch, network, feature)."""

    def __init__(self, inputs: int, outputs: int, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        weights = [nn.init.xavier_uniform_(torch.empty(inputs, outputs), generator=g) for g in generators]
        self.weight = nn.Parameter(torch.stack(weights))
        self.bias = nn.Parameter(torch.zeros(len(generators), 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.transpose(0, 1), self.weight).transpose(0, 1)


def two_hidden_layers(act: Layer, features: int, classes: int, seeds: Sequence[int]) -> list[nn.Module]:
    """One network per seed, stacked: alone, each would spend its time in overhead."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    layers = [StackedLinear(features, 32, generators), act(32), StackedLinear(32, 32, generators), act(32)]
    return [*layers, StackedLinear(32, classes, generators)]
