"""Finding the in-place activations whose input nothing else can see.

In training, overwriting its input costs TanhExp a copy. Where the model's source shows that the input is a
new tensor which is never read again, as in `out = self.relu(self.bn(out))`, the new module need not overwrite
it. Whatever the source does not show counts as seen.
"""

import ast
import inspect
from collections import Counter
from types import CodeType

from torch import nn

from .._torch_compat import children_of, has_hooks
from .methods import code_of, methods_of, names_in, syntax_of

Place = tuple[nn.Module, str]  # a parent, and the attribute that holds the child

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# These keep no argument, and return a new tensor.
_NEW_TENSOR_LAYERS = {
    f"torch.nn.modules.{name}"
    for name in ("activation", "batchnorm", "conv", "instancenorm", "linear", "normalization", "pooling")
}
_NEW_TENSOR_FUNCTIONS = {
    *("linear", "addmm", "matmul", "conv1d", "conv2d", "conv3d", "conv2d_same", "_conv_forward"),
    *("batch_norm", "group_norm", "instance_norm", "layer_norm", "add", "mul", "cat", "clone"),
}
# These keep no argument, and may return it.
_PASSING_LAYERS = (
    "Identity",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "DropPath",
    "StochasticDepth",
)
_METADATA = ("shape", "size", "dim", "ndim", "dtype", "device")


def unseen_inputs(model: nn.Module) -> set[Place]:
    """The places that are called, and only ever on a tensor that nothing else can see."""
    calls = _Calls()
    for module in model.modules():
        if children_of(module):
            calls.read_module(module)
    return calls.unseen - calls.seen


class _Calls:
    """What is known about the calls in one model. A tensor is "private" if nothing else refers to it."""

    def __init__(self) -> None:
        self.unseen: set[Place] = set()
        self.seen: set[Place] = set()
        self._returns_private: dict[nn.Module, bool] = {}

    def read_module(self, module: nn.Module) -> None:
        self.returns_private(module)
        for code in methods_of(type(module)):
            if isinstance(module, _CONTAINERS) or not names_in(code).isdisjoint(children_of(module)):
                self._read_method(module, code)

    def _read_method(self, module: nn.Module, code: CodeType) -> bool:
        tree = syntax_of(code)
        if tree is not None and code.co_argcount:
            return _Method(self, module, code, tree).returns_private()
        for name in names_in(code) & children_of(module).keys():
            self.hand_out((module, name))
        return False

    def returns_private(self, module: nn.Module) -> bool:
        if module not in self._returns_private:
            self._returns_private[module] = False  # for a module that calls itself
            forward = code_of(_forward_of(module))
            if forward is nn.Sequential.forward.__code__:
                private = False
                for name in children_of(module):
                    private = self.call((module, name), private)
            else:
                private = forward is not None and self._read_method(module, forward)
            self._returns_private[module] = private
        return self._returns_private[module]

    def call(self, place: Place, private: bool) -> bool:
        """Notes a call on a tensor that is `private` or not, and says whether the result is."""
        module = _child_at(place)
        if module is None:
            return True  # This line cannot run.
        if has_hooks(module):
            self.seen.add(place)
            return False
        (self.unseen if private else self.seen).add(place)
        if type(module).__name__ in _PASSING_LAYERS or vars(module).get("inplace"):
            return private
        return _makes_new_tensor(module) or self.returns_private(module)

    def hand_out(self, place: Place) -> None:
        """Notes a use other than a call, after which anything may call the module, or iterate over it."""
        self.seen.add(place)
        self.hand_out_children(_child_at(place))

    def hand_out_children(self, module: nn.Module | None) -> None:
        if isinstance(module, _CONTAINERS):
            self.seen.update((module, name) for name in children_of(module))


def _child_at(place: Place) -> nn.Module | None:
    return children_of(place[0]).get(place[1])


def _forward_of(module: nn.Module | None) -> object:
    # The class of a scripted module raises when it is asked in the usual way.
    return inspect.getattr_static(type(module), "forward", None)


def _makes_new_tensor(module: nn.Module | None) -> bool:
    if module is None or isinstance(module, nn.Identity) or has_hooks(module) or vars(module).get("inplace"):
        return False
    return getattr(_forward_of(module), "__module__", None) in _NEW_TENSOR_LAYERS


def _names(node: ast.AST) -> list[ast.Name]:
    return [name for name in ast.walk(node) if isinstance(name, ast.Name)]


class _Method:
    """Follows one method, statement by statement, with the set of local names that hold a private tensor."""

    def __init__(self, calls: _Calls, module: nn.Module, code: CodeType, tree: ast.FunctionDef) -> None:
        self.calls, self.module, self.tree = calls, module, tree
        self.self_name, self.captured = code.co_varnames[0], set(code.co_cellvars)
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
                private = self.take(node.value) and name not in self.captured
                self.private = self.private | {name} if private else self.private - {name}
            case ast.AugAssign(target=ast.Name()):
                self.look_at(node.value)
            case ast.Return(value=ast.expr() as value):
                self.find_ending(value, self.private)
                self.results.append(self.take(value))
            case ast.If():
                self.look_at(node.test)
                before = set(self.private)
                self.block(node.body)
                after_body, self.private = self.private, before
                self.block(node.orelse)
                self.private &= after_body
            case ast.For() | ast.While():
                self.loop(node)
            case ast.With():
                for item in node.items:
                    self.take(item)
                self.block(node.body)
            case _:
                self.take(node)

    def loop(self, node: ast.For | ast.While) -> None:
        jumps = any(isinstance(n, ast.Break | ast.Continue) for n in ast.walk(node))
        self.loops += 1
        while True:
            before, self.ending = set(self.private), set()
            for header in (node.iter, node.target) if isinstance(node, ast.For) else (node.test,):
                self.take(header)
            self.block(node.body)
            self.private = set() if jumps else self.private & before
            if self.private == before:
                break
        self.loops -= 1
        self.block(node.orelse)
        self.private &= before

    def find_ending(self, value: ast.expr, dropped: set[str]) -> None:
        names = _names(value)
        counts = Counter(name.id for name in names)
        last = {name.id for name in names if not self.loops and self.last_mention[name.id] is name}
        self.ending = {name for name in dropped | last if counts[name] == 1}

    def take(self, node: ast.AST) -> bool:
        """Evaluates `node` for a user that may keep it, and says whether it gives a private tensor."""
        if place := self.place_of(node):
            self.calls.hand_out(place)
            return False
        match node:
            case ast.Name(id=self.self_name):
                self.calls.hand_out_children(self.module)
            case ast.Name(id=name):
                private = name in self.private and name in self.ending
                self.private.discard(name)
                return private
            case ast.Attribute(attr=attribute) if attribute in _METADATA:
                self.look_at(node.value)
            case ast.BinOp():
                self.look_at(node.left)
                self.look_at(node.right)
                return True
            case ast.Call():
                return self.call(node)
            case _:
                if isinstance(node, ast.Return):
                    self.results.append(False)
                elif isinstance(node, ast.Lambda):
                    self.ending = set()
                for child in ast.iter_child_nodes(node):
                    self.take(child)
        return False

    def look_at(self, node: ast.AST) -> None:
        """Evaluates `node` for a user that keeps nothing."""
        if isinstance(node, ast.Compare):
            for operand in (node.left, *node.comparators):
                self.look_at(operand)
        elif not isinstance(node, ast.Name) and not self.place_of(node):
            self.take(node)

    def call(self, node: ast.Call) -> bool:
        place = self.place_of(node.func)
        if place and len(node.args) == 1 and not node.keywords:
            argument = node.args[0]
            if isinstance(argument, ast.Name) and _makes_new_tensor(_child_at(place)):
                return self.calls.call(place, False)
            return self.calls.call(place, self.take(argument))
        is_new = (
            not place and getattr(node.func, "attr", getattr(node.func, "id", "")) in _NEW_TENSOR_FUNCTIONS
        )
        for child in ast.iter_child_nodes(node):
            self.take(child)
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
                    parent = _child_at(outer) if outer else None
                # An optional child that is absent is a plain None.
                name = str(key)
                if parent is not None and (
                    name in children_of(parent) or vars(parent).get(name, ...) is None
                ):
                    return parent, name
        return None
