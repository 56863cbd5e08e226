"""Tells `recompute_activations` how a Python autograd Function made its output, as csrc/recipes.h does."""

import torch
from torch import Tensor

from .._torch_compat import innermost_saved_tensors_hooks
from .description import Op


def offer_recipe(op: Op, output: Tensor, flat: list[object]) -> None:
    """The Function must have run the kernel of `op` on the arguments `flat`, and saved those tensors."""
    if torch.compiler.is_compiling() or not output.requires_grad:
        return
    hooks = innermost_saved_tensors_hooks()
    if hooks is not None and hasattr(hooks[0], "add_tanhexp_recipe"):
        hooks[0].add_tanhexp_recipe(op.name, output, flat)
