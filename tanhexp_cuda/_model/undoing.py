"""Running a model, and then undoing whatever that did to it."""

import copy
import random
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from .._torch_compat import buffers_of, is_compiler_loaded, tree_leaves, tree_map_only

ExampleInputs = Tensor | tuple[Any, ...] | Mapping[str, Any]

_TABLES = (dict, OrderedDict, defaultdict, list, set)
_WRITING_OPERATORS = (
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__idiv__",
    "__ipow__",
)


def check_example(inputs: object) -> None:
    if not isinstance(inputs, Tensor | tuple | Mapping | None):
        raise TypeError(
            "example_inputs must be a tensor, a tuple of arguments or a dict of keyword "
            f"arguments, got {type(inputs).__name__}"
        )


def call_on_copies(model: nn.Module, inputs: ExampleInputs) -> Any:
    """Copies, because a model may write to its inputs."""
    # An input that refers to a part of the model goes on referring to it.
    copy_of = partial(_copy_of, kept={id(part): part for part in (*model.modules(), *model.parameters())})
    if isinstance(inputs, Mapping):
        return model(**tree_map_only(object, copy_of, dict(inputs)))
    return model(*tree_map_only(object, copy_of, inputs if isinstance(inputs, tuple) else (inputs,)))


def _copy_of(value: object, kept: dict[int, Any]) -> object:
    if isinstance(value, Tensor):
        return value.clone()
    # An object such as a key-value cache or a batch of graphs. One that holds a lock or a file has no copy.
    if hasattr(value, "__dict__") and not callable(value):
        with suppress(TypeError), _CloneInDeepcopy():
            return copy.deepcopy(value, dict(kept))
    return value


class _CloneInDeepcopy(TorchFunctionMode):
    """`deepcopy` refuses a tensor that has a `grad_fn`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0].clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


@contextmanager
def effects_undone(model: nn.Module) -> Iterator[None]:
    """Undoes what happens to the attributes, children, buffers and weights, and to the random state."""
    with ExitStack() as undo, torch.inference_mode(False), torch.no_grad():
        _keep_random_state(model, undo)
        # Loading the compiler just to switch it off would take seconds.
        if is_compiler_loaded():
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        tensors: list[Tensor] = []
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            # A lazy module keeps the size that it learns.
            if isinstance(module, LazyModuleMixin | torch.jit.ScriptModule):
                continue
            attributes = vars(module)
            tables = [table for table in (attributes, *attributes.values()) if type(table) in _TABLES]
            undo.callback(_refill, tables, [table.copy() if table else () for table in tables])
            # FSDP2 leaves the root's weights gathered, and must be told before they are put back.
            if hasattr(type(module), "unshard"):
                undo.callback(module.reshard)  # type: ignore[arg-type]
            buffers_of(module).update(tree_map_only(Tensor, torch.clone, dict(buffers_of(module))))
            tensors += [
                *module.parameters(recurse=False),
                *(v for v in attributes.values() if type(v) is Tensor),
            ]
        with _UndoWrites(tensors, undo):
            yield


def _keep_random_state(model: nn.Module, undo: ExitStack) -> None:
    undo.enter_context(torch.random.fork_rng([], device_type="cpu"))
    for device in {parameter.device for parameter in model.parameters()}:
        if device.type not in ("cpu", "meta"):
            undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())


def _refill(tables: list[Any], contents: list[Any]) -> None:
    for table, content in zip(tables, contents, strict=True):
        table.clear()
        (table.extend if isinstance(table, list) else table.update)(content)


def _memory_of(value: object) -> torch.UntypedStorage | None:
    is_plain = type(value) in (Tensor, nn.Parameter) and isinstance(value, Tensor) and not is_lazy(value)
    return value.untyped_storage() if is_plain and value.layout == torch.strided else None  # type: ignore[attr-defined]


class _UndoWrites(TorchFunctionMode):
    """Copies a tensor just before it is first written to. Copying all of them would double the memory."""

    def __init__(self, tensors: list[Tensor], undo: ExitStack) -> None:
        super().__init__()
        self.undo = undo
        self.unwritten: dict[object, list[Tensor]] = {}
        for tensor in tensors:
            if (memory := _memory_of(tensor)) is not None:
                self.unwritten.setdefault(memory, []).append(tensor)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if (
            (name.endswith("_") and not name.endswith("__"))
            or name in _WRITING_OPERATORS
            or kwargs.get("inplace")
            or kwargs.get("max_norm") is not None  # F.embedding rescales its weight
            or kwargs.get("out") is not None
        ):
            for value in tree_leaves((args, kwargs)):
                for tensor in self.unwritten.pop(_memory_of(value), ()):
                    self.undo.callback(tensor.data.copy_, tensor.detach().clone())
        elif name == "__set__" and func == Tensor.data.__set__ and _memory_of(args[0]) in self.unwritten:  # type: ignore[attr-defined]
            self.undo.callback(setattr, args[0], "data", args[0].data)
        return func(*args, **kwargs)
