"""Handing the hooks of an old activation to the new one.

Users pickle `InheritedHook`: its class path and attribute names are a stored format.
"""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._torch_compat import HookTable, hooks_of


class InheritedHook:
    """Runs a hook from the old module's table, so that the handle which the user holds still removes it."""

    handle: RemovableHandle

    def __init__(self, table: HookTable, key: int) -> None:
        self.table, self.key = table, key

    def __call__(self, *args: Any) -> Any:
        if self.key in self.table:
            return self.table[self.key](*args)
        if not torch.compiler.is_compiling():
            # Any hook, even an idle one, keeps the module from being fused.
            self.handle.remove()
        return None


def inherit_hooks(old: nn.Module, new: nn.Module) -> None:
    for table, key, register in hooks_of(old):
        # A method of the old module, such as a lazy one's initialiser, is about that module's own state.
        if getattr(table[key], "__self__", None) is not old:
            hook = InheritedHook(table, key)
            hook.handle = register(new, hook)
