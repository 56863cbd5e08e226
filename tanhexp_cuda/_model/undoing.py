"""Running a model, and then undoing the run's effects."""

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

from .._torch_compat import buffers_of, children_of, is_compiler_loaded, tree_leaves, tree_map_only

ExampleInputs = Tensor | tuple[Any, ...] | Mapping[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_TABLES = (dict, OrderedDict, defaultdict, list, set)
# A lazy module keeps the size that it learns, and a scripted module has no tables to refill.
_LEFT_AS_THEY_BECOME = (LazyModuleMixin, torch.jit.ScriptModule)
_WRITING_OPERATORS = {
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow")
}


def check_example(inputs: object) -> None:
    if not isinstance(inputs, Tensor | tuple | Mapping | None):
        raise TypeError(
            "example_inputs must be a tensor, a tuple of arguments or a dict of keyword "
            f"arguments, got {type(inputs).__name__}"
        )


def input_copier(model: nn.Module, inputs: ExampleInputs) -> Callable[[], Arguments]:
    """A function that gives fresh `(args, kwargs)` at each call, because a model may write to its inputs."""
    # An input that refers to a part of the model goes on referring to that part.
    copy_of = partial(_copy_of, kept={id(part): part for part in (*model.modules(), *model.parameters())})
    args = inputs if isinstance(inputs, tuple) else (inputs,)
    arguments = ((), dict(inputs)) if isinstance(inputs, Mapping) else (args, {})
    return partial(tree_map_only, object, copy_of, arguments)


def call_on_copies(model: nn.Module, inputs: ExampleInputs) -> Any:
    args, kwargs = input_copier(model, inputs)()
    return model(*args, **kwargs)


def _copy_of(value: object, kept: dict[int, Any]) -> object:
    if isinstance(value, Tensor):
        return value.clone()
    # Objects such as a key-value cache are copied too, unless they hold a lock or a file.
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
    """`state_restored` for an eager run with no gradients, which also undoes writes to the weights."""
    with torch.inference_mode(False), torch.no_grad(), state_restored(model), ExitStack() as undo:
        # Loading the compiler just to switch it off would take seconds.
        if is_compiler_loaded():
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        modules = [module for module in model.modules() if not isinstance(module, _LEFT_AS_THEY_BECOME)]
        tensors: list[Tensor] = [p for module in modules for p in module.parameters(recurse=False)]
        tensors += [value for module in modules for value in vars(module).values() if type(value) is Tensor]
        with _UndoWrites(tensors, undo):
            yield


@contextmanager
def state_restored(model: nn.Module) -> Iterator[None]:
    """Puts back the random state, and each module's mode, attributes, children and buffers."""
    with ExitStack() as undo:
        _keep_random_state(model, undo)
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            if isinstance(module, LazyModuleMixin):
                undo.callback(_refill, [children_of(module)], [dict(children_of(module))])
            if isinstance(module, _LEFT_AS_THEY_BECOME):
                continue
            attributes = vars(module)
            tables = [table for table in (attributes, *attributes.values()) if type(table) in _TABLES]
            undo.callback(_refill, tables, [table.copy() if table else () for table in tables])
            # FSDP2 leaves the root's weights gathered, and must reshard before they are put back.
            if hasattr(type(module), "unshard"):
                undo.callback(module.reshard)  # type: ignore[arg-type]
            buffers_of(module).update(tree_map_only(Tensor, torch.clone, dict(buffers_of(module))))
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
