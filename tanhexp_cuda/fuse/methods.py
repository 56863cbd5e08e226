"""Which functions can be rewritten, decorated ones included."""

import ast
import inspect
from types import CellType, CodeType, FunctionType
from typing import Any

from .._model.methods import nested_code
from .chain import Chain
from .metaclass import unfused_class
from .rewrite import CHAIN_CLASS, Rewriter
from .source import definition_of, with_body, with_code

_UNFUSED_CLASS = "_tanhexp_unfused_class"
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# Code that reads its own frame would find a `Result` in a variable.
_FRAME_FUNCTIONS = {"breakpoint", "currentframe", "dir", "eval", "exec", "locals", "set_trace", "vars"}
_FRAME_ATTRIBUTES = {"_getframe", "currentframe", "f_locals", "set_trace"}


def rewritten(function: Any, properties: frozenset[str], *, continues: bool = False) -> FunctionType | None:
    """`function` with its chains fused, or None if it has none or cannot be rewritten.

    With `continues`, it is called as `f(self, x, _tanhexp_chain=chain)`, and may take and return a `Result`.
    """
    if not isinstance(function, FunctionType):
        return None
    if hasattr(function, "__wrapped__"):
        return None if continues else _with_inner_rewritten(function, properties)
    code = function.__code__
    if code.co_argcount < 1 + continues:
        return None
    if isinstance(definition := definition_or_obstacle(code, function.__globals__), str):
        return None
    local_names = {name for inner in nested_code(code) for name in inner.co_varnames + inner.co_cellvars}
    classes = _UnfusedClasses()
    classes.visit(definition)
    rewriter = Rewriter(definition, local_names.union(code.co_freevars), properties, continues)
    rewriter.rewrite()
    if not (rewriter.calls_a_layer or classes.found):
        return None
    return with_body(function, definition, {CHAIN_CLASS: Chain, _UNFUSED_CLASS: unfused_class})


def definition_or_obstacle(code: CodeType, global_names: dict[str, Any]) -> ast.FunctionDef | str:
    """The tree to rewrite, or why the function cannot be rewritten."""
    if code.co_flags & _SUSPENDS:
        return "it is a generator"
    if (definition := definition_of(code, global_names)) is None:
        return "it is a lambda, or its source is missing or has changed since import"
    for node in ast.walk(definition):
        if getattr(node, "id", None) in _FRAME_FUNCTIONS or getattr(node, "attr", None) in _FRAME_ATTRIBUTES:
            return f"it uses {ast.unparse(node)}"
    return definition


def _with_inner_rewritten(wrapper: Any, properties: frozenset[str]) -> FunctionType | None:
    """A copy of a decorator's wrapper whose closure holds the rewritten function."""
    if (inner := rewritten(wrapper.__wrapped__, properties)) is None:
        return None

    def holds_original(cell: CellType) -> bool:
        try:
            return cell.cell_contents is wrapper.__wrapped__
        except ValueError:  # an empty cell
            return False

    closure = tuple(CellType(inner) if holds_original(cell) else cell for cell in wrapper.__closure__ or ())
    return with_code(wrapper, wrapper.__code__, closure)


class _UnfusedClasses(ast.NodeTransformer):
    """Keeps `type(layer) is Block` true."""

    found = False

    def visit(self, node: Any) -> ast.AST:
        if isinstance(node, ast.pattern):
            return node  # A pattern may hold no call.
        self.generic_visit(node)
        is_type = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "type"
        if is_type or (getattr(node, "attr", None) == "__class__" and isinstance(node.ctx, ast.Load)):
            self.found = True
            function = ast.copy_location(ast.Name(_UNFUSED_CLASS, ast.Load()), node)
            return ast.copy_location(ast.Call(function, [node], []), node)
        return node
