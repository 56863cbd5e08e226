"""Reading the methods of a model's classes."""

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn

_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)


def methods_naming(kind: type, attribute: str) -> list[CodeType]:
    """The methods and getters that name `attribute`, in the class or a base, apart from `__init__`."""
    tables = (vars(base) for base in kind.__mro__ if base not in _CONTAINERS)
    members = (member for table in tables for name, member in table.items() if name != "__init__")
    functions = (member.fget if isinstance(member, property) else member for member in members)
    codes = (getattr(inspect.unwrap(f), "__code__", None) for f in functions if isinstance(f, FunctionType))
    return [code for code in codes if code and any(attribute in part.co_names for part in nested_code(code))]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the code of the functions, lambdas and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def divides_by_six(code: CodeType) -> bool:
    """Whether `code` divides by 6. The bytecode is read, because a class may have no source."""
    calls_div = not {"div", "div_"}.isdisjoint(code.co_names)
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if step.opname.startswith("LOAD") and isinstance(step.argval, int | float):
            divides = following.argrepr in ("/", "/=") or following.opname.endswith("TRUE_DIVIDE")
            if (step.argval == 6 and (divides or calls_div)) or 0.166 < step.argval < 0.167:
                return True
    return False
