"""Rewrites a method so that its calls of layers, its sums and its products go through a `Chain`.

    out = self.bn(out)                out = chain.call(self.bn, out)
    out += identity                   out = chain.add(out, identity, True)
    y = f(self.relu(out), z)          y = f(chain.real(chain.call(self.relu, out)), chain.real(z))

Any other operation has to read a name first, and `chain.real` runs the layer that is waiting. So while
a layer waits, the method only looks up attributes, tests flags and moves between statements.
"""

import ast
from typing import Any

from .variables import assigned_name, last_name, last_reads, sets_a_mode, unshared_variables

CHAIN, CHAIN_CLASS, _CHILDREN = "_tanhexp_chain", "_tanhexp_Chain", "_tanhexp_children"
_OPERATORS = {ast.Add: "add", ast.Mult: "multiply"}
_QUERIES = {"enumerate", "getattr", "hasattr", "isinstance", "len", "range", "reversed", "zip"}
_ONLY_READ = (ast.Constant, ast.Name, ast.BoolOp, ast.Compare, ast.JoinedStr, ast.FormattedValue)
_VIEWS = {"children", "items", "named_children", "values"}


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _chain(method: str, at: ast.AST, *arguments: ast.expr) -> Any:
    """`chain.method(*arguments)`, which tracebacks place where `at` is."""
    call = ast.Call(ast.Attribute(_name(CHAIN), method, ast.Load()), list(arguments), [])
    for node in (call, call.func, call.func.value):  # type: ignore[attr-defined]
        ast.copy_location(node, at)
    call.func.end_lineno, call.func.end_col_offset = at.lineno, at.col_offset  # type: ignore[attr-defined]
    return call


def _settle(at: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Expr(_chain("settle", at)), at)


def _after_settling(node: ast.expr) -> ast.expr:
    return ast.copy_location(ast.BoolOp(ast.Or(), [_chain("settle", node), node]), node)


class Rewriter(ast.NodeTransformer):
    """`visit` gives code that leaves no layer waiting and yields no `Result`. `lazy` and `quiet` may.

    `holders` are the variables that may hold a `Result`, and `properties` the attributes that run code.
    """

    def __init__(
        self, function: ast.FunctionDef, local_names: set[str], properties: frozenset[str], continues: bool
    ):
        self.function, self.local_names, self.properties = function, local_names, properties
        self.continues = self.returns_lazily = continues
        parameters = [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)]
        self.first_parameter = parameters[0] if parameters else None
        self.holders = unshared_variables(function) - {"self"}
        names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
        stored = (name.id for name in names if not isinstance(name.ctx, ast.Load))
        self.self_is_fixed = self.first_parameter == "self" and "self" not in stored
        self.last_reads = last_reads(function)
        self.read_last_here: set[str] = set()
        self.calls_a_layer = False
        self.opening: list[ast.stmt] = []
        if not continues:
            self.opening = ast.parse(f"{CHAIN} = {CHAIN_CLASS}()").body
        elif parameters[1] not in self.holders:
            self.opening = ast.parse(f"{parameters[1]} = {CHAIN}.read({parameters[1]})").body

    def rewrite(self) -> None:
        function = self.function
        body = [*self.block(function.body), _settle(function.body[-1])]
        used = {last_name(node) for line in body for node in ast.walk(line)}
        if _CHILDREN in used and self.self_is_fixed:
            self.opening += ast.parse(f"{_CHILDREN} = {CHAIN}.children(self)").body
        if not used.isdisjoint(("multiply", "multiply_call")):
            self.opening += ast.parse(f"{CHAIN}.may_multiply = True").body
        for statement in self.opening:
            for node in ast.walk(statement):
                ast.copy_location(node, function.body[0])
        if self.continues:
            function.args.kwonlyargs.append(ast.arg(CHAIN))
            function.args.kw_defaults.append(None)
        docstring = function.body[: ast.get_docstring(function) is not None]
        function.body = [*docstring, *self.opening, *body]

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return [new for statement in body for new in self.statement(statement)]

    def statement(self, node: ast.stmt) -> list[ast.stmt]:
        self.read_last_here = self.last_reads.get(node, set()) & self.holders
        if isinstance(node, (ast.If, ast.While)):
            node.test = self.quiet(node.test)
            node.body, node.orelse = self.block(node.body), self.block(node.orelse)
        elif isinstance(node, ast.For):
            # Taking the next item from anything but the module's own containers may run any code.
            ending = [] if self.is_own_container(node.iter) else [_settle(node)]
            node.target = self.visit(node.target)
            node.iter = self.visit(node.iter) if ending else self.quiet(node.iter)
            node.body, node.orelse = self.block(node.body) + ending, self.block(node.orelse)
        elif isinstance(node, ast.With) and sets_a_mode(node):
            node.items = [self.visit(item) for item in node.items]
            outside, self.returns_lazily = self.returns_lazily, False
            node.body = [*self.block(node.body), _settle(node)]
            self.returns_lazily = outside
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and (name := assigned_name(node)):
            node.value = (self.lazy if name in self.holders else self.quiet)(node.value)  # type: ignore[arg-type]
        elif (
            isinstance(node, ast.AugAssign)
            and getattr(node.target, "id", None) in self.holders
            and type(node.op) in _OPERATORS
        ):
            target = ast.copy_location(_name(node.target.id), node)  # type: ignore[union-attr]
            value = _chain(
                _OPERATORS[type(node.op)], node, self.lazy(target), self.lazy(node.value), ast.Constant(True)
            )
            return [ast.copy_location(ast.Assign([node.target], value), node)]
        elif isinstance(node, ast.Return) and node.value is not None:
            node.value = self.lazy(node.value)
            if not self.returns_lazily:
                node.value = _chain("leave", node.value, node.value)
        elif isinstance(node, (ast.Assign, ast.Expr, ast.Pass)):
            return [self.visit(node)]
        else:
            new = self.visit(node)
            return [_settle(node), *(new if isinstance(new, list) else [new])]
        return [node]

    def lazy(self, node: ast.expr) -> ast.expr:
        """Code that may yield a `Result`. A variable hands one on only at its last read."""
        if isinstance(node, ast.Name) and node.id in self.read_last_here:
            return node
        if isinstance(node, ast.IfExp):
            node.test = self.quiet(node.test)
            node.body, node.orelse = self.lazy(node.body), self.lazy(node.orelse)
            return node
        if isinstance(node, ast.BinOp) and self.may_join(node):
            is_gate = isinstance(node.op, ast.Mult) and isinstance(node.left, ast.Call)
            method = "multiply_call" if is_gate else _OPERATORS[type(node.op)]
            return _chain(method, node, self.lazy(node.left), self.lazy(node.right))
        if not (isinstance(node, ast.Call) and self.may_join(node)):
            return self.quiet(node)
        self.calls_a_layer = True
        callee = self.lookup(node.func)
        if self.self_is_fixed and self.is_own_attribute(callee):
            key = ast.Constant(last_name(callee))
            is_child = ast.Compare(key, [ast.In()], [_name(_CHILDREN)])
            child = ast.Subscript(_name(_CHILDREN), key, ast.Load())
            callee = ast.copy_location(ast.IfExp(is_child, child, callee), callee)
        if last_name(node.func) != "tanhexp":
            return _chain("call", node, callee, self.lazy(node.args[0]))
        call = _chain("call_tanhexp", node, callee, self.lazy(node.args[0]), *map(self.quiet, node.args[1:]))
        call.keywords = [ast.keyword(keyword.arg, self.quiet(keyword.value)) for keyword in node.keywords]
        return call

    def may_join(self, node: ast.expr) -> bool:
        """Whether `node` may be a step of a chain."""
        if isinstance(node, ast.BinOp):
            return type(node.op) in _OPERATORS and (self.may_join(node.left) or self.may_join(node.right))
        if isinstance(node, ast.IfExp):
            return self.may_join(node.body) or self.may_join(node.orelse)
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.Name) and node.id in self.read_last_here
        if not node.args or isinstance(node.args[0], (ast.Constant, ast.Starred, ast.UnaryOp)):
            return False
        if last_name(node.func) == "tanhexp":
            return True
        root = node.func
        while isinstance(root, (ast.Attribute, ast.Subscript)):
            root = root.value
        is_global = isinstance(root, ast.Name) and root.id not in self.local_names
        return len(node.args) == 1 and not node.keywords and not is_global

    def lookup(self, node: ast.expr) -> ast.expr:
        """Code that finds what is to be called, such as `self.norms[i]`, while a layer waits."""
        if isinstance(node, ast.Attribute) and node.attr not in self.properties:
            node.value = self.lookup(node.value)
        elif isinstance(node, ast.Subscript):
            node.value, node.slice = self.lookup(node.value), self.quiet(node.slice)
        else:
            return self.quiet(node)
        return node

    def quiet(self, node: ast.expr) -> ast.expr:
        """Code that yields no `Result`, but lets a layer wait if `node` only reads flags."""
        return _Reader(self.holders).visit(node) if self.is_quiet(node) else self.visit(node)

    def is_quiet(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute):
            return self.is_own_attribute(node)
        if isinstance(node, ast.Subscript):
            return self.is_own_attribute(node.value) and self.is_quiet(node.slice)
        if isinstance(node, ast.BinOp):  # counting, as in `i + 1`
            return type(getattr(node.right, "value", None)) is int and self.is_quiet(node.left)
        if isinstance(node, ast.Call):
            if isinstance(node.func, ast.Attribute):
                return node.func.attr in _VIEWS and not node.args and self.is_quiet(node.func.value)
            is_query = last_name(node.func) in _QUERIES - self.local_names and not node.keywords
            if is_query and last_name(node.func) == "getattr" and len(node.args) > 1:
                name = getattr(node.args[1], "value", "")
                is_query = self.is_own_attribute(ast.Attribute(node.args[0], name))
            return is_query and all(map(self.is_quiet, node.args))
        operands = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        only_reads = isinstance(node, _ONLY_READ) or isinstance(getattr(node, "op", None), ast.Not)
        return only_reads and all(map(self.is_quiet, operands))

    def is_own_attribute(self, node: ast.expr) -> bool:
        is_own = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
        return is_own and last_name(node) not in self.properties

    def is_own_container(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Call):
            return self.is_own_attribute(node) or getattr(node, "id", None) == "self"
        return self.is_quiet(node) and (
            last_name(node.func) == "range" or all(map(self.is_own_container, node.args))
        )

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if not isinstance(node.ctx, ast.Load):
            return node
        return _chain("real", node, node) if node.id in self.holders else _after_settling(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return _chain("real", node, self.lazy(node)) if self.may_join(node) else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self.may_join(node):
            return _chain("real", node, self.lazy(node))
        if getattr(node.func, "id", None) == "super" and not node.args and self.first_parameter:
            # torch.compile knows the short form only by its exact bytecode.
            node.args = [ast.copy_location(_name(name), node) for name in ("__class__", self.first_parameter)]
        if node.args and self.may_join(node.args[0]):
            # The first argument settles the chain, so it may also complete it, as in outputs.append(act(x)).
            node.func, node.args = self.lookup(node.func), [self.visit(argument) for argument in node.args]
            node.keywords = [self.visit(keyword) for keyword in node.keywords]
            return node
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.AST]:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        unwrap = ast.Assign([node.target], _chain("real", node, _name(node.target.id)))
        return [ast.copy_location(unwrap, node), self.generic_visit(node)]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """A nested function, such as one for checkpoint(), runs later and has a chain of its own."""
        if not any(isinstance(inner, (ast.Yield, ast.YieldFrom)) for inner in ast.walk(node)):
            nested = Rewriter(node, self.local_names, self.properties, continues=False)
            nested.rewrite()
            self.calls_a_layer |= nested.calls_a_layer
        return node

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        node.generators[0].iter = _chain("real", node, self.visit(node.generators[0].iter))
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        return _after_settling(node)

    def _unchanged(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = _unchanged
    visit_MatchValue = visit_MatchClass = visit_MatchMapping = _unchanged


class _Reader(ast.NodeTransformer):
    """Edits an expression that `is_quiet`."""

    def __init__(self, holders: set[str]) -> None:
        self.holders = holders

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _chain("read", node, node) if node.id in self.holders else node

    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        if isinstance(node, ast.Compare) and not isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            node.left, *node.comparators = (
                _chain("operand", node, x) for x in (node.left, *node.comparators)
            )
        elif isinstance(node, ast.BinOp):
            node.left = _chain("operand", node, node.left)
        elif isinstance(node, (ast.Subscript, ast.FormattedValue)):
            node.value = _chain("operand", node, node.value)
        return node
