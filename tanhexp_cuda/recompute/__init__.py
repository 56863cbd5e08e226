"""`recompute_activations`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.autograd.graph import saved_tensors_hooks

from .._native import loader
from .._torch_compat import are_func_transforms_active, innermost_saved_tensors_hooks
from .hooks import Packer, unpack


@contextmanager
def recompute_activations() -> Iterator[None]:
    """Keeps no output of this package's ops for backward, which computes each one again from its inputs.

    Use it around a forward or a whole training loop, as `with recompute_activations():` or as the decorator
    `@recompute_activations()`. Gradients have the same bits as without it, and backward may run after the
    block has ended. It applies to the calling thread. It does nothing in code that `torch.compile` or
    `torch.func` runs, or where there are no kernels.
    """
    if torch.compiler.is_compiling() or loader.extension is None or are_func_transforms_active():
        yield
        return
    outer = innermost_saved_tensors_hooks()
    if outer is not None and isinstance(outer[0], Packer):
        yield
        return
    with saved_tensors_hooks(Packer(outer, loader.extension), unpack):
        yield
