"""From a function to its syntax tree, and from an edited tree back to a function."""

import __future__

import ast
import copy
import linecache
from collections.abc import Iterator
from functools import lru_cache, update_wrapper
from types import CellType, CodeType, FunctionType

from .._model.methods import nested_code


def definition_of(code: CodeType, global_names: dict[str, object]) -> ast.FunctionDef | None:
    """The function's tree, or None unless the source on disk compiles to the very code that runs."""
    linecache.checkcache(code.co_filename)
    file = _parsed("".join(linecache.getlines(code.co_filename, global_names)))
    for statement in file.body:
        holds_it = _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0)
        # A notebook compiles each statement alone, and that gives other bytecode than a whole file does.
        if holds_it and any(code in _compiled(body, code) for body in ([statement], file.body)):
            return _find(statement, code, class_name="")
    return None


def with_body(
    function: FunctionType, definition: ast.FunctionDef, constants: dict[str, object]
) -> FunctionType:
    """`function` with the code of `definition`, which may also read the names in `constants`."""
    code = function.__code__
    cells = {"__class__": CellType(), **dict(zip(code.co_freevars, function.__closure__ or (), strict=True))}
    cells.update({name: CellType(value) for name, value in constants.items()})
    # The outer function makes the free variables free again. The class mangles private names as before.
    scopes = ast.parse(f"def _({', '.join(cells)}):\n class ___{definition.class_name}: pass")  # type: ignore[attr-defined]
    scopes.body[0].body[0].body = [definition]  # type: ignore[attr-defined]
    compiled = _compiled(ast.fix_missing_locations(scopes).body, code)
    new = next(c for c in compiled if (c.co_name, c.co_firstlineno) == (code.co_name, code.co_firstlineno))
    return with_code(function, new, tuple(cells[name] for name in new.co_freevars))


def with_code(function: FunctionType, code: CodeType, closure: tuple[CellType, ...]) -> FunctionType:
    new = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(new, function)
    return new


@lru_cache(maxsize=8)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.parse("")


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _find(node: ast.AST, code: CodeType, class_name: str) -> ast.FunctionDef | None:
    if isinstance(node, ast.FunctionDef) and (node.name, _first_line(node)) == (
        code.co_name,
        code.co_firstlineno,
    ):
        found = copy.deepcopy(node)
        found.class_name = class_name  # type: ignore[attr-defined]
        return found
    class_name = node.name if isinstance(node, ast.ClassDef) else class_name
    return next(filter(None, (_find(child, code, class_name) for child in ast.iter_child_nodes(node))), None)


def _compiled(body: list[ast.stmt], like: CodeType) -> Iterator[CodeType]:
    """Compiles `body` as `like` was compiled, without running it, and yields all the code in it."""
    flags = like.co_flags & __future__.annotations.compiler_flag
    try:
        yield from nested_code(
            compile(ast.Module(body, []), like.co_filename, "exec", flags, dont_inherit=True)
        )
    except SyntaxError:  # such as a notebook's top-level await
        return
