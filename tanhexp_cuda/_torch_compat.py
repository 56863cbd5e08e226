"""Every private name of torch that this package uses, and every workaround for one of its releases.

A name that a release drops never breaks `import`. It is listed in `MISSING`, which a test and the self-check
read, and the feature that needs it raises an error that names it.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import CodeType
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad

MISSING: list[str] = []

HookTable = dict[int, Callable[..., Any]]
_Result = TypeVar("_Result")


def _private(path: str) -> Any:
    """The object at "module:attribute", or a stand-in that raises when it is called."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        MISSING.append(path)

    def unavailable(*_: object, **__: object) -> NoReturn:
        raise RuntimeError(f"tanhexp_cuda needs {path}, which torch {torch.__version__} lacks")

    return unavailable


def _require_attributes(example: object, *names: str) -> None:
    MISSING.extend(f"{type(example).__name__}.{name}" for name in names if not hasattr(example, name))


tree_map_only = _private("torch.utils._pytree:tree_map_only")
tree_leaves = _private("torch.utils._pytree:tree_leaves")
are_func_transforms_active: Callable[[], bool] = _private("torch._C:_are_functorch_transforms_active")
_current_graph_task_id = _private("torch._C:_current_graph_task_id")
_top_saved_tensors_hooks = _private("torch._C._autograd:_top_saved_tensors_default_hooks")
_has_any_global_hook = _private("torch.nn.modules.module:_has_any_global_hook")
# A context in which the `__torch_function__` of tensor subclasses is not called.
without_subclass_overrides = _private("torch._C:DisableTorchFunctionSubclass")
# Raises if a one-element tensor is false. A GPU reports the failure later, so the host does not wait.
assert_on_device: Callable[[Tensor, str], None] = _private("torch:_assert_async")

_EVAL_FRAME = "torch._C._dynamo.eval_frame"
_set_code_exec_strategy = _private(f"{_EVAL_FRAME}:set_code_exec_strategy")
_FrameExecStrategy = _private(f"{_EVAL_FRAME}:_FrameExecStrategy")
_SKIP_FRAME = _private(f"{_EVAL_FRAME}:_FrameAction.SKIP")
_DEFAULT_FRAME = _private(f"{_EVAL_FRAME}:_FrameAction.DEFAULT")

# The full names by which `fuse` knows these norms. If one changed, that norm would only run unfused.
BATCH_NORM_FORWARD = "torch.nn.modules.batchnorm._BatchNorm.forward"
INSTANCE_NORM_FORWARD = "torch.nn.modules.instancenorm._InstanceNorm.forward"

_require_attributes(Tensor, "_base", "_version")
_require_attributes(forward_ad, "_current_level")
_require_attributes(
    nn.Module(),
    *("_modules", "_buffers", "_parameters", "_apply"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs"),
    *("_is_full_backward_hook", "_compiled_call_impl"),
)
_require_attributes(nn.Conv1d, "_conv_forward")
_require_attributes(nn.BatchNorm1d, "_check_input_dim")
if dist.is_available():
    _require_attributes(dist.ProcessGroup, "_get_backend_name")

# Where this flag exists, the public function may be true under plain torch.compile too, as on torch 2.11.
_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    if _HAS_EXPORTING_FLAG:
        return torch.compiler._is_exporting_flag  # type: ignore[attr-defined,unused-ignore]
    return torch.compiler.is_exporting()


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_make_fx_tracing() -> bool:
    module = sys.modules.get("torch.fx.experimental.proxy_tensor")  # Importing the module is slow.
    return module is not None and module.get_proxy_mode() is not None


def add_to_compile_cache_keys(name: str, value: str) -> None:
    """Makes `value` part of the key of every graph that this thread compiles from now on.

    The public `cache_key_tag` belongs to the user, and also names the profile of dynamic shapes.
    """
    from torch._inductor import config  # Slow to import.

    if config.unsafe_marked_cacheable_functions.get(name) != value:
        config.unsafe_marked_cacheable_functions = {**config.unsafe_marked_cacheable_functions, name: value}


def lower_in_one_layout(op: Any, positions: Sequence[int]) -> None:
    """Has Inductor pass these arguments of `op` in one dimension order: whichever suits the first.

    No layout tag can say this. One that fixes the layout adds copies, and with `flexible_layout` alone a
    pooling's gradient is computed in another order than x. This does nothing until Inductor is imported.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or op in lowering.lowerings:
        return
    from torch._inductor import ir, pattern_matcher
    from torch._inductor.fx_passes import post_grad
    from torch._inductor.virtualized import V
    from torch._prims_common import is_contiguous_or_false

    def order_of(strides: Sequence[Any]) -> Sequence[int]:
        return ir.get_stride_order(strides, V.graph.sizevars.shape_env)

    def preferred_order() -> Sequence[int] | None:
        """For a first argument that is not laid out yet. With None, Inductor follows what it is made from."""
        node: Any = V.graph.current_node
        eager = node.args[positions[0]].meta["val"]
        if eager.dim() == 4 and node in V.graph.nodes_prefer_channels_last:
            return ir.NHWC_STRIDE_ORDER
        return None if is_contiguous_or_false(eager) else order_of(eager.stride())

    def lower(*given: Any) -> Any:
        arguments = list(given)
        first = arguments[positions[0]] = ir.ExternKernel.realize_input(given[positions[0]])
        if isinstance(first.get_layout(), ir.FlexibleLayout):
            ir.as_storage_and_layout(first, freeze=True, stride_order=preferred_order())
        for position in positions[1:]:
            if given[position] is not None:
                order = order_of(first.get_stride())
                arguments[position] = ir.ExternKernel.require_stride_order(given[position], order)
        return lowering.fallback_handler(op)(*arguments)

    def keep_inputs_dense(match: Any, *_: object, **__: object) -> None:
        """On a GPU Inductor pads the strides of odd planes, and the kernels would have to copy such input."""
        match.output_node().meta["dislike_padding"] = True

    lowering.lowerings[op] = lower
    last_pass: Any = post_grad.pass_patterns[-1]
    every_call = pattern_matcher.CallFunctionVarArgs(op)
    pattern_matcher.register_graph_pattern(every_call, pass_dict=last_pass)(keep_inputs_dense)


def without_donated_buffers() -> AbstractContextManager[object]:
    """Lets a compiled backward run again on one graph."""
    from torch._functorch import config  # Slow to import.

    return config.patch(donated_buffer=False)


def call_with_side_effects(function: Callable[..., None], *arguments: object) -> None:
    """torch 2.11 refuses any write within a compiled checkpoint(), even one that is undone there."""
    if torch.compiler.is_dynamo_compiling():
        # Looked up here, because importing the compiler takes seconds.
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)
    else:
        function(*arguments)


def constant_under_compile(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """`torch.compiler.assume_constant_result`, without its slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compile_only_inlined(code: CodeType) -> None:
    """torch.compile still traces into `code`, and compiles what it calls, but never starts a graph at it.

    This only saves compilations, so it does nothing where torch lacks the names.
    """
    if not any(path.startswith(_EVAL_FRAME) for path in MISSING):
        _set_code_exec_strategy(code, _FrameExecStrategy(_SKIP_FRAME, _DEFAULT_FRAME))


def never_compile(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Like `torch.compiler.disable`, for `function` and what it calls, without importing the compiler."""
    if not any(path.startswith(_EVAL_FRAME) for path in MISSING):
        _set_code_exec_strategy(function.__code__, _FrameExecStrategy(_SKIP_FRAME, _SKIP_FRAME))
    return function


def innermost_saved_tensors_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The pack and unpack hooks that autograd would use now."""
    return _top_saved_tensors_hooks(False)


def packed_input_of(node: Any) -> object:
    """What the pack hook made of the argument `input` that a native op's autograd node saved."""
    return node._raw_saved_input.data


def hide_from_selective_checkpointing(pack: Any, outer_hooks: object) -> None:
    """Selective checkpointing then sees `outer_hooks`. On torch 2.16 it raises under any user's hooks."""
    pack._checkpoint_internal, pack._user_hooks = True, outer_hooks


def is_in_backward() -> bool:
    return _current_graph_task_id() != -1


def is_forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def with_values(jagged: Any, values: Tensor) -> Tensor:
    """A jagged tensor with the same structure, and these values."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        jagged.offsets(),
        jagged.lengths(),
        jagged._ragged_idx,
        jagged._maybe_min_seqlen,
        jagged._maybe_max_seqlen,
    )


def version_of(tensor: Tensor) -> int:
    return tensor._version


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own table. `named_children()` skips a second attribute that holds the same child."""
    table = module._modules
    return table if isinstance(table, dict) else dict(table.items())  # TorchScript's cannot be iterated.


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table."""
    return module._buffers


def call_runs_more_than_forward(module: nn.Module) -> bool:
    """Whether `module` has a hook, its own or a global one, or was compiled in place."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl is not None
        or _has_any_global_hook()
    )


def stored_tensor(module: nn.Module, name: str) -> Any:
    """`getattr` for a name that the class does not define, without the slow lookup that fails first."""
    if name not in module.__dict__ and (
        name in (table := module._parameters) or name in (table := module._buffers)  # type: ignore[assignment]
    ):
        return table[name]
    return getattr(module, name)


def convolve_method(convolution: Any) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """The method to which a convolution's `forward` passes its input, weight and bias."""
    return convolution._conv_forward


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


def check_input_rank(norm: Any, x: Tensor) -> None:
    """Raises the norm's own error for an input with the wrong number of dimensions."""
    norm._check_input_dim(x)


def all_gather_as_sync_batch_norm(row: Tensor, group: Any) -> Tensor:
    """Every rank's row, stacked, by the collective that torch's SyncBatchNorm uses on the group's backend."""
    ranks = dist.get_world_size(group)
    if group._get_backend_name() == "gloo":  # torch.compile cannot trace the public `get_backend`.
        rows = [torch.empty_like(row) for _ in range(ranks)]
        dist.all_gather(rows, row, group)
        return torch.stack(rows)
    joined = row.new_empty(ranks * len(row))
    # Newer releases of torch have renamed the collective.
    gather = dist.all_gather_single if hasattr(dist, "all_gather_single") else dist.all_gather_into_tensor
    gather(joined, row, group)
    return joined.view(ranks, -1)
