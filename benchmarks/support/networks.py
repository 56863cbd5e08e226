"""The networks of the whole-model benchmark, and their variants."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchvision import models

from tanhexp_cuda import LazyLearnableTanhExp, fuse, replace_activations
from tanhexp_cuda.bench.contenders import with_typed_formula

VARIANTS = {
    "native": "the network's own activations: ReLU, Hardswish or SiLU",
    "formula": "TanhExp typed in PyTorch",
    "ours": "replace_activations(model)",
    "fused": "fuse(replace_activations(model))",
    "per_channel": "the same, with alpha and a learned for each channel",
    "recomputing": "fused, inside recompute_activations(); eager training only",
    "checkpointed": "fused, with torch.utils.checkpoint around each block; training only",
    "budget": "fused, with an activation_memory_budget of 0.5; compiled training only",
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


def tiny_bottlenecks() -> nn.Module:
    return nn.Sequential(*(models.resnet.Bottleneck(16, 4) for _ in range(8)))


def tiny_linears() -> nn.Module:
    """On the CPU it has nothing to fuse."""
    return nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(16, 16), nn.ReLU())))


def vit() -> nn.Module:
    """ViT-S/16."""
    model = models.VisionTransformer(224, 16, num_layers=12, num_heads=6, hidden_dim=384, mlp_dim=1536)
    model.heads.head.reset_parameters()  # It starts at zero, and so would every other gradient.
    return model


class Network(NamedTuple):
    make: Callable[[], nn.Module]
    example_shape: tuple[int, ...]
    block: str  # the name of the class that `checkpointed` wraps
    host_bound: bool = False


_IMAGE = (3, 224, 224)
NETWORKS = {
    "resnet18": Network(models.resnet18, _IMAGE, "BasicBlock"),
    "resnet50": Network(models.resnet50, _IMAGE, "Bottleneck"),
    "densenet121": Network(models.densenet121, _IMAGE, "_DenseLayer"),
    "mobilenet_v2": Network(models.mobilenet_v2, _IMAGE, "InvertedResidual"),
    "mobilenet_v3": Network(models.mobilenet_v3_large, _IMAGE, "InvertedResidual"),
    "efficientnet_b0": Network(models.efficientnet_b0, _IMAGE, "MBConv"),
    "vit": Network(vit, _IMAGE, "EncoderBlock"),
    "lenet": Network(lenet, (3, 32, 32), "Sequential"),
    "llama": Network(Llama, (128, Llama.WIDTH), "LlamaDecoderLayer"),
    "unet": Network(UNet, (3, 48, 48), "UNetBlock"),
    "tiny_bottlenecks": Network(tiny_bottlenecks, (16, 4, 4), "Bottleneck", host_bound=True),
    "tiny_linears": Network(tiny_linears, (16,), "Sequential", host_bound=True),
}


class Checkpointed(nn.Module):
    """Keeps only a block's inputs, and runs the block again in backward."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor | list[Tensor], *args: Any, **kwargs: Any) -> Any:
        x = [*x] if isinstance(x, list) else x  # DenseNet goes on to append to its list.
        return checkpoint(partial(self.block, **kwargs), x, *args, use_reentrant=False)


def _with_checkpoints(module: nn.Module, block: str) -> nn.Module:
    if type(module).__name__ == block:
        return Checkpointed(module)
    for name, child in list(module.named_children()):
        setattr(module, name, _with_checkpoints(child, block))
    return module


def make_variant(network: str, variant: str, examples: Tensor) -> nn.Module:
    """With one seed, every variant starts from the same weights. `examples` sizes the lazy modules."""
    model = NETWORKS[network].make()
    match variant:
        case "native":
            return model
        case "formula":
            return with_typed_formula(replace_activations(model))
        case "ours":
            return replace_activations(model)
        case "per_channel":
            return fuse(replace_activations(model, LazyLearnableTanhExp, example_inputs=examples))
        case "checkpointed":
            model = _with_checkpoints(model, NETWORKS[network].block)
        case "budget":
            # torch.compile would otherwise reuse the graph of `fused`, whatever the budget.
            model = nn.Sequential(model)
    return fuse(replace_activations(model))
