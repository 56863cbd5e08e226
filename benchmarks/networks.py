"""The networks of the whole-model benchmark, and their variants."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torchvision
from torch import Tensor, nn

import tanhexp_cuda
from benchmarks.contenders import Formula
from tanhexp_cuda import BatchNormTanhExp, LazyLearnableTanhExp, TanhExp, TanhExpGLU, replace_activations

VARIANTS = {
    "native": "the network's own activations: ReLU, Hardswish or SiLU",
    "formula": "TanhExp typed in PyTorch",
    "ours": "replace_activations(model)",
    "fused": "fuse(replace_activations(model)); TanhExpGLU in the gated MLP",
    "per_channel": "the same, with alpha and a learned for each channel",
    "explicit": "ResNet-50 written with BatchNormTanhExp, which stays fused under torch.compile",
}
CLASSES = 10


class Gate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.activation = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return self.activation(gate) * up


def per_channel_gate(channels: int) -> nn.Module:
    return TanhExpGLU(alpha=nn.Parameter(torch.ones(channels)), a=nn.Parameter(torch.zeros(channels)))


class GatedMLP(nn.Module):
    """The feed-forward half of four LLaMA-style blocks, and a classifier of the mean token."""

    WIDTH, HIDDEN = 1024, 4096

    def __init__(self, gate: Callable[[], nn.Module] = Gate) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.RMSNorm(self.WIDTH),
                nn.Linear(self.WIDTH, 2 * self.HIDDEN, bias=False),
                gate(),
                nn.Linear(self.HIDDEN, self.WIDTH, bias=False),
            )
            for _ in range(4)
        )
        self.head = nn.Linear(self.WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x)
        return self.head(x.mean(1))


class ExplicitBottleneck(nn.Module):
    """torchvision's Bottleneck, with the same layers."""

    def __init__(self, block: torchvision.models.resnet.Bottleneck) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            block.conv1,
            BatchNormTanhExp(block.bn1, TanhExp()),
            block.conv2,
            BatchNormTanhExp(block.bn2, TanhExp()),
            block.conv3,
        )
        self.shortcut = block.downsample or nn.Identity()
        self.join = BatchNormTanhExp(block.bn3, TanhExp())

    def forward(self, x: Tensor) -> Tensor:
        return self.join(self.branch(x), self.shortcut(x))


def lenet() -> nn.Module:
    """LeNet-5 with BatchNorm, for 32x32 colour images."""
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.BatchNorm1d(120), nn.ReLU()),
        *(nn.Linear(120, 84), nn.BatchNorm1d(84), nn.ReLU()),
        nn.Linear(84, CLASSES),
    )


class Network(NamedTuple):
    make: Callable[[], nn.Module]
    example_shape: tuple[int, ...]


NETWORKS = {
    "resnet50": Network(torchvision.models.resnet50, (3, 224, 224)),
    "mobilenet_v3": Network(torchvision.models.mobilenet_v3_large, (3, 224, 224)),
    "lenet": Network(lenet, (3, 32, 32)),
    "gated_mlp": Network(GatedMLP, (64, GatedMLP.WIDTH)),
}


def has_variant(network: str, variant: str) -> bool:
    return variant != "explicit" or network == "resnet50"


def make_variant(network: str, variant: str, examples: Tensor) -> nn.Module:
    """With one seed, every variant starts from the same weights. `examples` sizes the lazy modules."""
    if network == "gated_mlp" and variant == "fused":
        return GatedMLP(TanhExpGLU)
    if network == "gated_mlp" and variant == "per_channel":
        return GatedMLP(lambda: per_channel_gate(GatedMLP.HIDDEN))
    model = NETWORKS[network].make()
    match variant:
        case "formula":
            return replace_activations(model, Formula)
        case "ours":
            return replace_activations(model)
        case "fused":
            return tanhexp_cuda.fuse(replace_activations(model))
        case "per_channel":
            return tanhexp_cuda.fuse(
                replace_activations(model, LazyLearnableTanhExp, example_inputs=examples)
            )
        case "explicit":
            return _explicit_resnet(model)
    return model


def _explicit_resnet(model: torchvision.models.ResNet) -> nn.Module:
    model.bn1, model.relu = BatchNormTanhExp(model.bn1, TanhExp()), nn.Identity()
    for stage in (model.layer1, model.layer2, model.layer3, model.layer4):
        for index, block in enumerate(stage):
            stage[index] = ExplicitBottleneck(block)
    return model
