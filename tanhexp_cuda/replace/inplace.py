"""Finding the in-place activations whose input nothing else can see.

In training, overwriting its input costs TanhExp a copy. Where the model's source shows that the input is a
new tensor which is never read again, as in `out = self.relu(self.bn(out))`, the new module need not overwrite
it. Whatever the source does not show counts as seen.
"""

import inspect
from collections.abc import Set
from types import CodeType

from torch import nn

from .._model.methods import code_of, methods_of, names_in, syntax_of
from .._torch_compat import children_of, has_hooks
from .inplace_reader import MethodReader, Place, child_at

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# These keep no argument, and return a new tensor.
_NEW_TENSOR_LAYERS = {
    f"torch.nn.modules.{name}"
    for name in ("activation", "batchnorm", "conv", "instancenorm", "linear", "normalization", "pooling")
}
# These keep no argument, and may return it.
_PASSING_LAYERS = (
    "Identity",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "DropPath",
    "StochasticDepth",
)


def unseen_inputs(model: nn.Module) -> set[Place]:
    """The places that are called, and only ever on a tensor that nothing else can see."""
    calls = Calls()
    for module in model.modules():
        if children_of(module):
            calls.read_module(module)
    return calls.unseen - calls.seen


class Calls:
    """What is known about the calls in one model. A tensor is "private" if nothing else refers to it."""

    def __init__(self) -> None:
        self.unseen: set[Place] = set()
        self.seen: set[Place] = set()
        self._returns_private: dict[nn.Module, bool] = {}

    def read_module(self, module: nn.Module) -> None:
        self.returns_private(module)
        for code in methods_of(type(module)):
            if isinstance(module, _CONTAINERS) or not names_in(code).isdisjoint(children_of(module)):
                self._read_method(module, code)

    def _read_method(self, module: nn.Module, code: CodeType) -> bool:
        tree = syntax_of(code)
        if tree is not None and code.co_argcount:
            return MethodReader(self, module, code, tree).returns_private()
        self.expose_children(module, names_in(code))
        return False

    def returns_private(self, module: nn.Module) -> bool:
        if module not in self._returns_private:
            self._returns_private[module] = False  # for a module that calls itself
            forward, private = code_of(_forward_of(module)), False
            if forward is None:
                self.expose_children(module, children_of(module).keys())
            elif forward is nn.Sequential.forward.__code__:
                for name in children_of(module):
                    private = self.call((module, name), private)
            elif forward is not nn.Module.forward.__code__:
                private = self._read_method(module, forward)
            self._returns_private[module] = private
        return self._returns_private[module]

    def call(self, place: Place, private: bool) -> bool:
        """Notes a call on a tensor that is `private` or not, and says whether the result is."""
        module = child_at(place)
        if module is None:
            return True  # This line cannot run.
        if _is_customised(module):
            self.seen.add(place)
            return False
        (self.unseen if private else self.seen).add(place)
        may_return_argument = type(module).__name__ in _PASSING_LAYERS or vars(module).get("inplace")
        if may_return_argument and not children_of(module):
            return private
        return self.makes_new_tensor(module) or self.returns_private(module)

    def expose(self, place: Place, attributes: Set[str]) -> None:
        """Notes a use other than a call, after which the module may be called on anything."""
        self.seen.add(place)
        if (module := child_at(place)) is not None:
            self.expose_children(module, attributes)

    def expose_children(self, module: nn.Module, attributes: Set[str]) -> None:
        """Exposes all of a container's children, and of another module those that `attributes` names."""
        for name in children_of(module):
            if isinstance(module, _CONTAINERS) or name in attributes:
                self.expose((module, name), attributes)

    def expose_self(self, module: nn.Module, code: CodeType, attributes: Set[str]) -> None:
        """Notes a use of `self` that can reach any child, such as `getattr(self, name)`."""
        # Other methods do that to initialise or to prune.
        if isinstance(module, _CONTAINERS) or code is code_of(_forward_of(module)):
            for name in children_of(module):
                self.expose((module, name), attributes)

    @staticmethod
    def makes_new_tensor(module: nn.Module | None) -> bool:
        if module is None or isinstance(module, nn.Identity) or _is_customised(module):
            return False
        is_known = getattr(_forward_of(module), "__module__", None) in _NEW_TENSOR_LAYERS
        return is_known and not vars(module).get("inplace")


def _is_customised(module: nn.Module) -> bool:
    return has_hooks(module) or "forward" in vars(module)


def _forward_of(module: nn.Module) -> object:
    """One that was assigned to the instance comes first. A scripted module's raises in a plain `getattr`."""
    return inspect.getattr_static(module, "forward", None)
