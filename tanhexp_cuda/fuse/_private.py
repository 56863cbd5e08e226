"""The private names of torch that only `fuse` uses."""

from types import CodeType

from .._torch_compat import _private

_set_code_exec_strategy = _private("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_FrameExecStrategy = _private("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_FrameAction = _private("torch._C._dynamo.eval_frame:_FrameAction")


def compile_only_inlined(code: CodeType) -> None:
    """torch.compile still traces into `code`, and compiles what it calls, but never starts a graph at it."""
    _set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT))
