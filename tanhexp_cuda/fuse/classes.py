"""The subclass that `fuse` gives a module: the module's own class, with rewritten methods before it."""

import inspect
import sys
from abc import ABCMeta
from functools import cache, cached_property, update_wrapper
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from . import chain, layers, norms, observing, saved
from ._private import compile_only_inlined
from .chain import Chain
from .layers import forward_name
from .norms import NORMS_WITH_ACTIVATION, Norm
from .rewrite import rewritten
from .source import nested_code


def _compile_only_inlined(*modules: ModuleType) -> None:
    """Every layer passes through these. After a graph break they would be recompiled for each one."""
    for module in modules:
        classes = [value for value in vars(module).values() if isinstance(value, type)]
        for value in (value for scope in (module, *classes) for value in vars(scope).values()):
            if isinstance(value, FunctionType) and value.__module__ == module.__name__:
                for code in nested_code(value.__code__):
                    compile_only_inlined(code)


def unfused_class(kind: type) -> type | None:
    """The class that `kind` was made from, if `fuse` made it."""
    return vars(kind).get("_unfused_class")


@cache
def fused_class(kind: Any) -> Any:
    """The subclass for modules of class `kind`, or `kind` if it has nothing to rewrite."""
    if type(kind) not in (type, ABCMeta):
        return kind
    properties = frozenset(
        name
        for base in kind.__mro__
        for name, value in vars(base).items()
        if isinstance(value, (property, cached_property))
    )
    owners = [base for base in kind.__mro__ if base not in nn.Module.__mro__]
    if (norm := NORMS_WITH_ACTIVATION.get(forward_name(kind))) is not None:
        forward, in_chain = _norm_and_activation(norm, kind.forward)
        methods = {next(owner for owner in owners if "forward" in vars(owner)): {"forward": forward}}
    else:
        in_chain = rewritten(kind.forward, properties, continues=True)
        methods = _rewritten_methods(owners, properties)
    if not methods:
        return kind
    # Each class's rewritten methods go just before it, so that super() reaches those of its base.
    bases: list[type] = []
    for owner in owners:
        namespace: dict[str, Any] = {
            name: _until_patched(owner, name, f) for name, f in methods.get(owner, {}).items()
        }
        if owner is kind:  # A registry of subclasses must not hear of this one.
            namespace["__init_subclass__"] = lambda *_, **__: None
        if namespace:
            bases += [type(owner.__name__, (), {**_names(owner), **namespace}), owner]
    fused: Any = type(
        kind.__name__, tuple(bases), {**_names(kind), "_unfused_class": kind, "__reduce_ex__": _reduce}
    )
    if in_chain is not None:
        fused._call_in_chain = _in_chain_until_patched(fused, in_chain)
    return fused


def _names(kind: type) -> dict[str, Any]:
    """torch.fx, transformers and much initialisation code know a class by these."""
    return {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}


def _until_patched(owner: type, name: str, function: Any) -> Any:
    """A method that calls `function` for as long as nobody patches or reloads the original."""
    original = getattr(owner, name)
    code = original.__code__

    def method(*args: Any, **kwargs: Any) -> Any:
        current = getattr(owner, name)
        return (function if current is original and current.__code__ is code else current)(*args, **kwargs)

    # torch.compile keeps its cache on the code object, and TorchScript looks names up in the globals.
    own = FunctionType(
        method.__code__.replace(co_name=name), original.__globals__, closure=method.__closure__
    )
    return update_wrapper(own, original)


def _in_chain_until_patched(fused: Any, function: Any) -> Any:
    kind, forward = fused._unfused_class, fused.forward
    original, code = kind.forward, kind.forward.__code__

    def call_in_chain(module: Any, value: Any, chain: Chain) -> Any:
        if type(module).forward is forward and kind.forward is original and original.__code__ is code:
            return function(module, value, _tanhexp_chain=chain)
        return module(chain.real(value))

    return call_in_chain


def _rewritten_methods(owners: list[type], properties: frozenset[str]) -> dict[type, dict[str, Any]]:
    """Of the methods with "forward" in their name, and the methods that those name."""
    methods: dict[type, dict[str, Any]] = {}
    names = list(dict.fromkeys(name for owner in owners for name in vars(owner) if "forward" in name))
    for name in names:
        for owner in owners:
            if isinstance(function := vars(owner).get(name), FunctionType) and not name.startswith("__"):
                if (new := rewritten(function, properties)) is not None:
                    methods.setdefault(owner, {})[name] = new
                if code := getattr(inspect.unwrap(function), "__code__", None):
                    names += {n for inner in nested_code(code) for n in inner.co_names}.difference(names)
    return methods


def _norm_and_activation(norm: Norm, original: Any) -> tuple[Any, Any]:
    def in_chain(self: Any, x: Any, *, _tanhexp_chain: Chain) -> Any:
        chain = _tanhexp_chain
        waiting = chain.normalise(norm, self, x)
        if waiting is None:
            return original(self, chain.real(x))
        return chain.call(self.act, chain.call(self.drop, waiting))

    def forward(self: Any, x: Any) -> Any:
        chain = Chain()
        return chain.real(in_chain(self, x, _tanhexp_chain=chain))

    forward.__wrapped__ = original  # type: ignore[attr-defined]
    return forward, in_chain


def _reduce(module: Any, protocol: Any) -> Any:
    from . import restore_fused

    original = module._unfused_class
    if original.__reduce_ex__ is not object.__reduce_ex__ or original.__reduce__ is not object.__reduce__:
        return original.__reduce_ex__(module, protocol)
    return restore_fused, (original,), module.__getstate__()


_compile_only_inlined(chain, layers, norms, observing, saved, sys.modules[__name__])
