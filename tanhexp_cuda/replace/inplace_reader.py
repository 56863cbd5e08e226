"""Reading one method's source, to tell which of its calls get a tensor that nothing else refers to."""

import ast
from collections import Counter
from types import CodeType
from typing import TYPE_CHECKING

from torch import nn

from .._torch_compat import CHILDREN_ATTRIBUTE, children_of

if TYPE_CHECKING:
    from .inplace import Calls

Place = tuple[nn.Module, str]  # a parent, and the attribute that holds the child

_NEW_TENSOR_FUNCTIONS = {
    *("linear", "addmm", "matmul", "conv1d", "conv2d", "conv3d", "conv2d_same", "_conv_forward"),
    *("batch_norm", "group_norm", "instance_norm", "layer_norm", "add", "mul", "cat", "clone"),
}
_METADATA = ("shape", "size", "dim", "ndim", "dtype", "device")
_CHILD_LISTINGS = ("children", "named_children", "get_submodule", CHILDREN_ATTRIBUTE, "items", "values")


def child_at(place: Place) -> nn.Module | None:
    return children_of(place[0]).get(place[1])


def _names(node: ast.AST) -> list[ast.Name]:
    return [name for name in ast.walk(node) if isinstance(name, ast.Name)]


class MethodReader:
    """Follows one method, statement by statement, with the set of local names that hold a private tensor."""

    def __init__(self, calls: "Calls", module: nn.Module, code: CodeType, tree: ast.FunctionDef) -> None:
        self.calls, self.module, self.code, self.tree = calls, module, code, tree
        self.self_name = code.co_varnames[0]
        self.uncaptured = set(code.co_varnames) - set(code.co_cellvars)
        callees = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
        self.not_only_called = {
            n.id for n in _names(tree) if isinstance(n.ctx, ast.Load) and n not in callees
        }
        # What may be looked up on a module that is known by another name, as `relu` is in `block.relu(x)`.
        local_names = {*code.co_varnames[1:], *code.co_cellvars} - {self.self_name}
        self.attributes = {
            node.attr
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute)
            and not self.place_of(node)
            and (not isinstance(node.value, ast.Name) or node.value.id in local_names)
        }
        self.last_mention = {n.id: n for n in sorted(_names(tree), key=lambda n: (n.lineno, n.col_offset))}
        self.private: set[str] = set()
        self.ending: set[str] = set()  # names whose tensor is not read after the current statement
        self.loops = 0
        self.results: list[bool] = []

    def returns_private(self) -> bool:
        self.block(self.tree.body)
        return bool(self.results) and all(self.results)

    def block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.ending = set()
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]):
                self.find_ending(node.value, {name})
                private = self.read_kept(node.value) and name in self.uncaptured
                self.private = self.private | {name} if private else self.private - {name}
            case ast.AugAssign(target=ast.Name()):
                self.read_unkept(node.value)
            case ast.Return(value=ast.expr() as value):
                self.find_ending(value, self.private)
                self.results.append(self.read_kept(value))
            case ast.If():
                self.read_unkept(node.test)
                before = set(self.private)
                self.block(node.body)
                after_body, self.private = self.private, before
                self.block(node.orelse)
                self.private &= after_body
            case ast.For() | ast.While():
                self.loop(node)
            case ast.With():
                for item in node.items:
                    self.read_kept(item)
                self.block(node.body)
            case _:
                self.read_kept(node)

    def loop(self, node: ast.For | ast.While) -> None:
        jumps = any(isinstance(n, ast.Break | ast.Continue) for n in ast.walk(node))
        self.loops += 1
        while True:
            before, self.ending = set(self.private), set()
            if isinstance(node, ast.For):
                self.iterate(node.iter, node.target)
            else:
                self.read_kept(node.test)
            self.block(node.body)
            self.private = set() if jumps else self.private & before
            if self.private == before:
                break
        self.loops -= 1
        self.block(node.orelse)
        self.private &= before

    def iterate(self, source: ast.expr, target: ast.expr) -> None:
        """A loop that only calls a container's children does not reach the modules inside those."""
        match source, target:
            case ast.Call(func=ast.Name(id="enumerate"), args=[inner]), ast.Tuple(elts=[_, item]):
                self.iterate(inner, item)
            case ast.Call(func=ast.Name(id="zip"), args=args), ast.Tuple(elts=items) if len(args) == len(
                items
            ):
                for inner, item in zip(args, items, strict=True):
                    self.iterate(inner, item)
            case _, ast.Name(id=name) if name not in self.not_only_called and (
                place := self.place_of(source)
            ):
                self.call_any_child(place)
            case _:
                self.read_kept(source)
        self.read_kept(target)

    def call_any_child(self, place: Place) -> None:
        if (container := child_at(place)) is not None:
            self.calls.seen.update((container, name) for name in children_of(container))

    def find_ending(self, value: ast.expr, dropped: set[str]) -> None:
        names = _names(value)
        counts = Counter(name.id for name in names)
        last = {name.id for name in names if not self.loops and self.last_mention[name.id] is name}
        self.ending = {name for name in dropped | last if counts[name] == 1}

    def read_kept(self, node: ast.AST) -> bool:
        """Reads an expression whose value may be kept, and says whether that is a private tensor."""
        if place := self.place_of(node):
            self.calls.expose(place, self.attributes)
            return False
        match node:
            case ast.Attribute(value=ast.Name(id=self.self_name)) if node.attr not in _CHILD_LISTINGS:
                pass
            case ast.Name(id=self.self_name):
                self.calls.expose_self(self.module, self.code, self.attributes)
            case ast.Name(id=name):
                private = name in self.private and name in self.ending
                self.private.discard(name)
                return private
            case ast.Attribute(attr=attribute) if attribute in _METADATA:
                self.read_unkept(node.value)
            case ast.Call(func=ast.Name(id="len"), args=[argument]):
                self.read_unkept(argument)
            case ast.BinOp():
                self.read_unkept(node.left)
                self.read_unkept(node.right)
                return True
            case ast.Call():
                return self.call(node)
            case _:
                if isinstance(node, ast.Return):
                    self.results.append(False)
                elif isinstance(node, ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp):
                    self.ending = set()  # These may read a name several times.
                for child in ast.iter_child_nodes(node):
                    self.read_kept(child)
        return False

    def read_unkept(self, node: ast.AST) -> None:
        """Reads an expression whose value is used and not kept."""
        if isinstance(node, ast.Compare):
            for operand in (node.left, *node.comparators):
                self.read_unkept(operand)
        elif not isinstance(node, ast.Name) and not self.place_of(node):
            self.read_kept(node)

    def call(self, node: ast.Call) -> bool:
        place = self.place_of(node.func)
        if place and len(node.args) == 1 and not node.keywords:
            argument = node.args[0]
            if isinstance(argument, ast.Name) and self.calls.makes_new_tensor(child_at(place)):
                return self.calls.call(place, False)
            return self.calls.call(place, self.read_kept(argument))
        if not place and isinstance(node.func, ast.Subscript) and (outer := self.place_of(node.func.value)):
            self.call_any_child(outer)
            for child in (node.func.slice, *node.args, *node.keywords):
                self.read_kept(child)
            return False
        is_new = (
            not place and getattr(node.func, "attr", getattr(node.func, "id", "")) in _NEW_TENSOR_FUNCTIONS
        )
        if place:
            self.calls.seen.add(place)
        elif getattr(node.func, "id", "") == "super":
            return False
        for child in (*node.args, *node.keywords) if place else ast.iter_child_nodes(node):
            self.read_kept(child)
        return is_new and all(keyword.arg != "out" for keyword in node.keywords)

    def place_of(self, node: ast.AST) -> Place | None:
        """The place that an expression such as `self.stem[0].relu` names."""
        match node:
            case (
                ast.Attribute(value=value, attr=key)
                | ast.Subscript(value=value, slice=ast.Constant(value=key))
            ):
                if isinstance(value, ast.Name) and value.id == self.self_name:
                    parent: nn.Module | None = self.module
                else:
                    outer = self.place_of(value)
                    parent = child_at(outer) if outer else None
                # An optional child that is absent is a plain None.
                name = str(key)
                if parent is not None and (
                    name in children_of(parent) or vars(parent).get(name, ...) is None
                ):
                    return parent, name
        return None
