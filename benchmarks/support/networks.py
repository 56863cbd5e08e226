"""The networks of the whole-model benchmark, and their variants."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from tanhexp_cuda import LazyLearnableTanhExp, fuse, replace_activations
from tanhexp_cuda.bench.contenders import Formula

VARIANTS = {
    "native": "the network's own activations: ReLU, Hardswish or SiLU",
    "formula": "TanhExp typed in PyTorch",
    "ours": "replace_activations(model)",
    "fused": "fuse(replace_activations(model))",
    "per_channel": "the same, with alpha and a learned for each channel",
}
CLASSES = 10


class Llama(nn.Module):
    """One block of transformers' Llama, and a classifier of the mean token."""

    WIDTH = 1024

    def __init__(self) -> None:
        import transformers  # here, because it is slow to import

        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=8,
            hidden_size=self.WIDTH,
            intermediate_size=self.WIDTH * 7 // 2,
            num_hidden_layers=1,
            num_attention_heads=8,
            use_cache=False,
        )
        self.body = transformers.LlamaModel(config)
        self.body.embed_tokens = None  # it is given embeddings
        self.head = nn.Linear(self.WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(inputs_embeds=x).last_hidden_state.mean(1))


class UNetBlock(nn.Module):
    """A diffusion model's residual block: twice GroupNorm, SiLU and a convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.GroupNorm(32, inputs), nn.GroupNorm(32, outputs)
        self.conv1, self.conv2 = (nn.Conv2d(width, outputs, 3, padding=1) for width in (inputs, outputs))
        self.activation = nn.SiLU()
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(self.activation(self.norm1(x)))
        hidden = self.conv2(self.activation(self.norm2(hidden)))
        return hidden + self.shortcut(x)


class UNet(nn.Module):
    """Three resolutions with skip connections, and a classifier of the mean pixel."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, padding=1)
        self.down = nn.ModuleList([UNetBlock(32, 64), UNetBlock(64, 128)])
        self.middle = UNetBlock(128, 128)
        self.up = nn.ModuleList([UNetBlock(256, 64), UNetBlock(128, 32)])
        self.head = nn.Linear(32, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x.mean((2, 3)))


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
    "llama": Network(Llama, (128, Llama.WIDTH)),
    "unet": Network(UNet, (3, 48, 48)),
}


def make_variant(network: str, variant: str, examples: Tensor) -> nn.Module:
    """With one seed, every variant starts from the same weights. `examples` sizes the lazy modules."""
    model = NETWORKS[network].make()
    match variant:
        case "formula":
            return replace_activations(model, Formula)
        case "ours":
            return replace_activations(model)
        case "fused":
            return fuse(replace_activations(model))
        case "per_channel":
            return fuse(replace_activations(model, LazyLearnableTanhExp, example_inputs=examples))
    return model
