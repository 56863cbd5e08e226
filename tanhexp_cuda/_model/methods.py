"""Reading the methods of a model's classes."""

import ast
import dis
import functools
import inspect
import itertools
import textwrap
from types import CodeType, FunctionType

from torch import nn

_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)


def code_of(method: object) -> CodeType | None:
    """The code under any decorators, and a property's getter."""
    method = method.fget if isinstance(method, property) else method
    return getattr(inspect.unwrap(method), "__code__", None) if isinstance(method, FunctionType) else None


def methods_of(kind: type) -> list[CodeType]:
    """The methods that could call a child: all that the class or a base defines, but for `__init__`."""
    own = (vars(base) for base in kind.__mro__ if base not in _CONTAINERS)
    found = (code_of(value) for table in own for name, value in table.items() if name != "__init__")
    return [code for code in found if code is not None]


def names_in(code: CodeType) -> set[str]:
    """The attributes and globals that the code names, in its lambdas and comprehensions too."""
    return set(code.co_names).union(*(names_in(c) for c in code.co_consts if isinstance(c, CodeType)))


def methods_naming(kind: type, attribute: str) -> list[CodeType]:
    return [code for code in methods_of(kind) if attribute in names_in(code)]


def divides_by_six(code: CodeType) -> bool:
    """Read from the bytecode, which a class has even where it has no source."""
    calls_div = not {"div", "div_"}.isdisjoint(code.co_names)
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if step.opname.startswith("LOAD") and isinstance(step.argval, int | float):
            divides = following.argrepr in ("/", "/=") or following.opname.endswith("TRUE_DIVIDE")
            if (step.argval == 6 and (divides or calls_div)) or 0.166 < step.argval < 0.167:
                return True
    return False


@functools.lru_cache(maxsize=1024)
def syntax_of(code: CodeType) -> ast.FunctionDef | None:
    """None if the source is missing, or has been edited so that it no longer names what the code does."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError, IndexError):
        return None
    words = {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr", "name")}
    return tree if isinstance(tree, ast.FunctionDef) and names_in(code) <= words else None
