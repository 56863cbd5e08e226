"""The private names of torch that converting needs."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from .._torch_compat import _require_attributes

_require_attributes(
    nn.Module(),
    *("_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs"),
    "_is_full_backward_hook",
)

HookTable = dict[int, Callable[..., Any]]


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def hooks_of(module: nn.Module) -> Iterator[tuple[HookTable, int, Callable[..., Any]]]:
    """Each hook that a call runs: its table, its key there, and `register(module, hook)` for one like it."""
    for key in module._forward_pre_hooks:
        options: dict[str, Any] = {"with_kwargs": key in module._forward_pre_hooks_with_kwargs}
        yield module._forward_pre_hooks, key, partial(nn.Module.register_forward_pre_hook, **options)
    for key in module._forward_hooks:
        options = {
            "with_kwargs": key in module._forward_hooks_with_kwargs,
            "always_call": key in module._forward_hooks_always_called,
        }
        yield module._forward_hooks, key, partial(nn.Module.register_forward_hook, **options)
    for key in module._backward_pre_hooks:
        yield module._backward_pre_hooks, key, nn.Module.register_full_backward_pre_hook
    for key in module._backward_hooks:
        full = module._is_full_backward_hook
        register = nn.Module.register_full_backward_hook if full else nn.Module.register_backward_hook
        yield module._backward_hooks, key, register
