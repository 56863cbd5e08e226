"""The private names of torch that only `fuse` uses."""

from collections.abc import Callable
from types import CodeType

from torch import nn

from .._torch_compat import _private

_set_code_exec_strategy = _private("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_FrameExecStrategy = _private("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_FrameAction = _private("torch._C._dynamo.eval_frame:_FrameAction")


BATCH_NORM_FORWARD = "torch.nn.modules.batchnorm._BatchNorm.forward"
INSTANCE_NORM_FORWARD = "torch.nn.modules.instancenorm._InstanceNorm.forward"


def was_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def constant_under_compile(function: Callable[..., str]) -> Callable[..., str]:
    """`torch.compiler.assume_constant_result`, without its slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compile_only_inlined(code: CodeType) -> None:
    """torch.compile still traces into `code`, and compiles what it calls, but never starts a graph at it."""
    _set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT))
