"""Private names of torch: all are in _torch_compat.py, all exist, and a missing one cannot break import."""

import ast
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tanhexp_cuda import _torch_compat

pytestmark = pytest.mark.not_emulated

COMPAT = Path(_torch_compat.__file__)
PACKAGE = COMPAT.parent

IMPORT_WITHOUT_PRIVATE_NAMES = """
import json, pkgutil, torch

def resolve_name(path):
    hidden.append(path)
    raise AttributeError(path)

hidden, pkgutil.resolve_name = [], resolve_name
import tanhexp_cuda
tanhexp_cuda.fuse(torch.nn.Sequential(tanhexp_cuda.TanhExp()))
print(json.dumps([hidden, tanhexp_cuda._torch_compat.MISSING]))
"""


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


# The source does not say which objects are torch's, so these names count on any object.
PRIVATE_ATTRIBUTES = {
    name
    for example in (torch.Tensor, nn.BatchNorm1d(1), nn.LazyBatchNorm1d(), nn.Sequential())
    for name in dir(example)
    if is_private(name)
}


def private_names_in(source):
    """Each line and private name of torch that `source` reaches. A method may call the one it overrides."""
    nodes = list(ast.walk(ast.parse(source)))
    imported, paths, found = {}, [], set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                imported[alias.asname or alias.name] = path
                paths.append((node.lineno, path))
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            paths.append((node.lineno, f"{imported.get(root, root)}.{rest}"))
            if node.attr in PRIVATE_ATTRIBUTES and root != "super()":
                found.add((node.lineno, node.attr))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            root, _, rest = f"{ast.unparse(node.args[0])}.{getattr(node.args[1], 'value', '')}".partition(".")
            paths.append((node.lineno, f"{imported.get(root, root)}.{rest}"))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths.append((node.lineno, node.value.replace(":", ".")))
            if node.value in PRIVATE_ATTRIBUTES:
                found.add((node.lineno, node.value))
    for line, path in paths:
        root, *parts = path.split(".")
        if root == "torch" and parts[:2] != ["ops", "tanhexp_cuda"]:
            found.update((line, part) for part in parts if part.isidentifier() and is_private(part))
    return sorted(found)


def test_no_private_name_is_missing():
    assert _torch_compat.MISSING == [], f"torch {torch.__version__} lacks these"


def test_no_private_name_that_is_looked_up_late_is_missing():
    assert callable(torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer)
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    assert _torch_compat.with_values(jagged, jagged.values()).shape == jagged.shape


def test_names_that_are_only_compared_or_set_are_torchs():
    for norm, name in ((nn.BatchNorm2d, "BATCH_NORM_FORWARD"), (nn.InstanceNorm2d, "INSTANCE_NORM_FORWARD")):
        assert pkgutil.resolve_name(getattr(_torch_compat, name)) is norm.forward
    ours = _torch_compat.constant_under_compile(lambda: "")
    assert vars(ours).items() <= vars(torch.compiler.assume_constant_result(lambda: "")).items()


def test_missing_names_are_listed_and_do_not_break_import():
    command = [sys.executable, "-c", IMPORT_WITHOUT_PRIVATE_NAMES]
    hidden, missing = json.loads(subprocess.check_output(command, cwd=PACKAGE.parent))
    assert hidden and missing == hidden


@pytest.mark.parametrize("path", ["torch._gone:name", "torch:_gone"])
def test_a_missing_name_raises_when_it_is_used(path, monkeypatch):
    monkeypatch.setattr(_torch_compat, "MISSING", [])
    stand_in = _torch_compat._private(path)
    assert [path] == _torch_compat.MISSING
    with pytest.raises(RuntimeError, match=f"needs {path}"):
        stand_in()


def test_no_other_file_reaches_a_private_name():
    offenders = [
        f"{path.relative_to(PACKAGE)}:{line}: {name}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if path != COMPAT
        for line, name in private_names_in(path.read_text())
    ]
    assert not offenders, "\n".join(["Take these from _torch_compat.py:", *offenders])


def test_every_private_method_that_is_overridden_is_checked():
    """If torch renamed one, our version would silently never be called."""
    overridden = {
        node.name
        for path in PACKAGE.rglob("*.py")
        for owner in ast.walk(ast.parse(path.read_text()))
        if isinstance(owner, ast.ClassDef) and owner.bases
        for node in owner.body
        if isinstance(node, ast.FunctionDef) and node.name in PRIVATE_ATTRIBUTES
    }
    assert overridden <= {name for _, name in private_names_in(COMPAT.read_text())}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch._dynamo", ["_dynamo"]),
        ("from torch.utils._pytree import tree_map", ["_pytree"]),
        ("from torch.nn.modules.batchnorm import _BatchNorm as Norm", ["_BatchNorm"]),
        ("import torch as t; t._C.Graph()", ["_C"]),
        ("from torch.autograd import forward_ad; forward_ad._current_level", ["_current_level"]),
        ("import torch; getattr(torch.compiler, '_flag')", ["_flag"]),
        ("importlib.import_module('torch._inductor')", ["_inductor"]),
        ("module._modules; vars(module)['_buffers']", ["_buffers", "_modules"]),
        ("import torch; torch.__version__; torch.ops.tanhexp_cuda._op", []),
        ("from ._torch_compat import base_of; self._mine; super()._apply(fn)", []),
    ],
)
def test_the_scan(source, expected):
    assert [name for _, name in private_names_in(source)] == expected
