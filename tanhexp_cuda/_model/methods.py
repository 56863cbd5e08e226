"""Reading the methods of a model's classes."""

import dis
import inspect
import itertools
from types import CodeType, FunctionType

from torch import nn

_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)


def methods_naming(kind: type, attribute: str) -> list[CodeType]:
    """The methods and getters that name `attribute`, in the class or a base, apart from `__init__`."""
    tables = (vars(base) for base in kind.__mro__ if base not in _CONTAINERS)
    members = (member for table in tables for name, member in table.items() if name != "__init__")
    functions = (member.fget if isinstance(member, property) else member for member in members)
    codes = (getattr(inspect.unwrap(f), "__code__", None) for f in functions if isinstance(f, FunctionType))
    return [code for code in codes if code is not None and attribute in _names_in(code)]


def _names_in(code: CodeType) -> set[str]:
    """The attributes and globals that the code names, in its lambdas and comprehensions too."""
    return set(code.co_names).union(*(_names_in(c) for c in code.co_consts if isinstance(c, CodeType)))


def divides_by_six(code: CodeType) -> bool:
    """Read from the bytecode, which a class has even where it has no source."""
    calls_div = not {"div", "div_"}.isdisjoint(code.co_names)
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if step.opname.startswith("LOAD") and isinstance(step.argval, int | float):
            divides = following.argrepr in ("/", "/=") or following.opname.endswith("TRUE_DIVIDE")
            if (step.argval == 6 and (divides or calls_div)) or 0.166 < step.argval < 0.167:
                return True
    return False
