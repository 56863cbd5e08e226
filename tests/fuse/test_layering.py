"""The package's imports run one way: from the tools down to the layers, and from those to the ops."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

import tanhexp_cuda

PACKAGE = Path(tanhexp_cuda.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
TOOLS = {"fuse", "replace", "summary", "bench"}


def imports_of(module):
    """The package's modules that `module` imports, at its top or inside a function."""
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            named = (f"{source}.{alias.name}" for alias in node.names)
            yield from filter(FILES.__contains__, (name if name in FILES else source for name in named))
        elif isinstance(node, ast.Import):
            yield from filter(FILES.__contains__, (alias.name for alias in node.names))


def part_of(module):
    return module.split(".")[1] if "." in module else ""


def test_there_is_no_import_cycle():
    imports = {module: set(imports_of(module)) for module in FILES}
    order = graphlib.TopologicalSorter(imports).static_order()
    assert set(order) == set(FILES)


@pytest.mark.parametrize(
    ("part", "forbidden"),
    [
        *((part, TOOLS) for part in ("modules", "batch_norm", "per_call", "functional", "_model")),
        ("_layers", {*TOOLS, "_model", "modules", "batch_norm", "per_call"}),
        ("_ops", {*TOOLS, "_model", "_layers", "modules"}),
        ("fuse", TOOLS - {"fuse"}),
    ],
)
def test_a_part_imports_nothing_above_it(part, forbidden):
    imported = {part_of(name) for module in FILES if part_of(module) == part for name in imports_of(module)}
    assert imported and not imported & forbidden
