"""Rewrite shapes.csv: what the activations of well-known models are given, for one example.

The sweep reads that file, so its seeds do not depend on the versions of these libraries.
Rewriting it needs timm and transformers, which the `test` extra brings.
"""

import argparse
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

from benchmarks.sweep import SHAPES_FILE
from tanhexp_cuda import TanhExp, replace_activations

_TORCHVISION = ("resnet50", "mobilenet_v3_large", "efficientnet_b0", "shufflenet_v2_x1_0", "alexnet")
_TIMM = ("convnext_tiny", "vit_base_patch16_224", "mixer_b16_224", "vgg16", "inception_v3")
_TRANSFORMERS = {"bert": 128, "gpt2": 1024, "llama": 2048}  # and their sequence lengths


def models() -> Iterator[tuple[str, nn.Module, Tensor]]:
    image = torch.empty(1, 3, 224, 224)
    for name in _TORCHVISION:
        yield f"torchvision {name}", torchvision.models.get_model(name), image
    for name in _TIMM:
        yield f"timm {name}", timm.create_model(name), image
    for name, length in _TRANSFORMERS.items():
        config = transformers.AutoConfig.for_model(name, num_hidden_layers=1)
        tokens = torch.zeros(1, length, dtype=torch.long)
        yield f"transformers {name}", transformers.AutoModel.from_config(config), tokens


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, default=SHAPES_FILE)
    options = parser.parse_args(arguments)
    rows = []

    def record(name: str, module: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0]
        images = x.ndim == 4 and x.size(2) == x.size(3)
        rows.append((name, "x".join(map(str, x.shape[1:])), 1 if images else -1))

    with torch.device("meta"):
        for name, model, example in models():
            for module in replace_activations(model).modules():
                if isinstance(module, TanhExp):
                    module.register_forward_pre_hook(functools.partial(record, name))
            model.eval()(example)
    table = pd.DataFrame(rows, columns=["model", "shape", "dim"])
    table.drop_duplicates("shape").to_csv(options.csv, index=False)


if __name__ == "__main__":
    main()
