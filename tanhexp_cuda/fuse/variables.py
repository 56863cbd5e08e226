"""Which of a function's variables may hold a `Result`, and where each is read for the last time."""

import ast
from collections import Counter
from collections.abc import Iterator

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)
_MODES = {"autocast", "enable_grad", "inference_mode", "no_grad", "record_function", "set_grad_enabled"}


def last_name(node: ast.AST) -> str | None:
    """`c`, of `c` or of `a.b.c`."""
    return getattr(node, "attr", None) or getattr(node, "id", None)


def sets_a_mode(statement: ast.stmt) -> bool:
    """Whether this is a `with` block of PyTorch's, which lets every exception through."""
    return isinstance(statement, ast.With) and all(
        isinstance(item.context_expr, ast.Call) and last_name(item.context_expr.func) in _MODES
        for item in statement.items
    )


def assigned_name(statement: ast.stmt) -> str | None:
    """`x`, of `x = ...`."""
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        return getattr(statement.targets[0], "id", None)
    if isinstance(statement, ast.AnnAssign) and statement.value is not None:
        return getattr(statement.target, "id", None)
    return None


def unshared_variables(function: ast.FunctionDef) -> set[str]:
    """The arguments, and variables that may be assigned a layer's output, that no nested scope mentions."""
    own = {argument.arg for argument in (*function.args.posonlyargs, *function.args.args)}
    shared: set[str] = set()
    for node in _own_nodes(function):
        if isinstance(node, ast.stmt) and (name := assigned_name(node)):
            if isinstance(getattr(node, "value", None), (ast.Call, ast.BinOp, ast.IfExp, ast.Name)):
                own.add(name)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            own.add(node.target.id)
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            shared.update(node.names)
        elif isinstance(node, _SCOPES):
            shared.update(inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name))
        elif isinstance(node, ast.GeneratorExp):  # Only its first iterable is read at once.
            shared.update(_reads(node) - _reads(node.generators[0].iter))
    return own - shared


def last_reads(function: ast.FunctionDef) -> dict[ast.stmt, set[str]]:
    """For each simple statement, the variables whose value it reads once and nothing reads afterwards.

    Statements that are left out, such as those in a `try`, must not hand a `Result` on.
    """
    found: dict[ast.stmt, set[str]] = {}

    def live_before(body: list[ast.stmt], live: set[str], live_in_loop: set[str]) -> set[str]:
        for node in reversed(body):
            if isinstance(node, ast.If):
                branches = [live_before(branch, live, live_in_loop) for branch in (node.body, node.orelse)]
                live = set(_reads(node.test)).union(*branches)
            elif isinstance(node, (ast.For, ast.While)):
                header = [node.test] if isinstance(node, ast.While) else [node.target, node.iter]
                live = live.union(live_before(node.orelse, live, live_in_loop), *map(_reads, header))
                live |= live_before(node.body, set(), set())  # what the next round reads
                live_before(node.body, live, live)
            elif isinstance(node, ast.With) and sets_a_mode(node):
                live = live_before(node.body, live, live_in_loop).union(*map(_reads, node.items))
            elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)):
                after = set() if isinstance(node, ast.Return) else live - {assigned_name(node)}
                if isinstance(node, ast.AugAssign):
                    after.discard(getattr(node.target, "id", ""))
                found[node] = {name for name, count in _reads(node).items() if count == 1} - after
                live = after.union(_reads(node))
            else:  # It may hold a break or a continue.
                live = live.union(_reads(node), live_in_loop)
        return live

    live_before(function.body, set(), set())
    return found


def _reads(node: ast.AST) -> Counter[str]:
    """The most times that running `node` once reads each name."""
    if isinstance(node, ast.Name):
        return Counter([node.id] if isinstance(node.ctx, ast.Load) else [])
    if isinstance(node, ast.IfExp):
        return _reads(node.test) + (_reads(node.body) | _reads(node.orelse))
    if isinstance(node, _COMPREHENSIONS):  # It may read any of them again and again.
        return Counter({name: 2 for child in ast.iter_child_nodes(node) for name in _reads(child)})
    updated = (
        [node.target.id] if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name) else []
    )
    return sum(map(_reads, ast.iter_child_nodes(node)), Counter(updated))


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from _own_nodes(child)
