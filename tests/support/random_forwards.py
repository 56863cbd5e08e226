"""Writes random classes, as source, from the pieces that could mislead `fuse`."""

import random
import textwrap

VARIABLES = ["a", "b", "c"]
NORMS = ["self.norm", "self.norm2", "self.shortcut", "self.layers[0]", "self.group", "self.inner"]
ACTIVATIONS = ["self.act", "self.act_", "self.fixed", "self.last_axis", "self.layers[2]", "tanhexp"]
OTHERS = ["self.conv", "self.other", "self.idle", "self.drop", "self.relu_", "self.layers[1]", "self.helper"]
TESTS = ["self.flag", "not self.flag", "self.nothing is None", "self.training", "a is b", "c.sum() > 0"]
# Calls with one argument, which the source does not tell from a layer's.
METHODS = [
    *(
        "{}.to({}.dtype)",
        "{}.reshape({}.shape)",
        "{}.type_as({})",
        "{}.add({})",
        "{}.contiguous().view({}.shape)",
    ),
    *("{}.mean((0, 2))[:, None].expand_as({})", "{}.permute((0, 2, 1))", "{}.clone().sub_({})"),
]
HOOKS = [
    "register_forward_hook(lambda m, args, y: kept.append(y))",
    "register_forward_hook(lambda m, args, y: y * 0.5)",
    "register_forward_pre_hook(lambda m, args: kept.append(args[0]))",
]

TEMPLATE = """
import contextlib, functools
def passed_on(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper
class Inner(Parts):
    {decorators[0]}
    def forward(self, a):
        b, c, kept = a.sin(), a.cos(), []
{inner}
class Base(Parts):
    def __init__(self):
        super().__init__()
        self.group, self.inner = nn.GroupNorm(2, 4), Inner()
        self.inner.group, self.inner.inner, self.inner.helper = self.norm, self.shortcut, torch.sin
    {decorators[1]}
    def helper(self, a):
        return self.act(self.norm(a) + a)
    def forward(self, a):
        b, c, kept = a * 2, a.cos(), []
{base}
def make(scale):
    class Block(Base):
        {decorators[2]}
        def forward(self, x):
            a, b, c, kept = x * scale, {second}, x.sin(), []
{outer}
    return Block
Block = make(0.5)
"""


class Writer:
    def __init__(self, seed, longest=4):
        """`longest` bounds the number of statements at the top of a method."""
        self.longest = longest
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def source(self):
        def body(depth, returned):
            return textwrap.indent(
                f"{self.statements(2, min(depth, self.longest - 1))}\nreturn {returned}", " " * 4 * depth
            )

        return TEMPLATE.format(
            decorators=[self.pick(["", "", "@passed_on"]) for _ in range(3)],
            second=self.pick(["x * 3", "super().forward(x * 1)"]),
            inner=body(2, self.expression()),
            base=body(2, self.expression()),
            outer=body(3, f"{self.expression()}, {self.pick([*VARIABLES, 'None'])}, kept"),
        )

    def expression(self, depth=2):
        if depth == 0 or self.random.random() < 0.25:
            return self.pick(VARIABLES)
        e, f = self.expression(depth - 1), self.expression(depth - 1)
        norm, act = self.pick(NORMS), self.pick(ACTIVATIONS)
        return self.pick(
            [
                *(f"{norm}({e})", f"{act}({e})", f"{self.pick(OTHERS)}({e})", f"{act}({norm}({e}))"),
                *(f"({e} + {f})", f"{act}({norm}({e}) + {f})", f"{act}({e} + {norm}({f}))"),
                *(f"({act}({e}) * {f}).tanh()", f"({e} * {act}({f})).tanh()"),
                f"({e} if {self.pick(TESTS)} else {f})",
                self.pick([f"{e}.mT", f"{e}[:]", f"torch.sin({e})", f"[{e} for _ in range(2)][1]"]),
                self.pick(METHODS).format(e, self.pick(VARIABLES)),
                self.pick([f"sum({e} for _ in [{f}])", f"(lambda: {e})()"]),
            ]
        )

    def statements(self, depth, most, in_loop=False):
        return "\n".join(self.statement(depth, in_loop) for _ in range(self.random.randint(1, most + 1)))

    def statement(self, depth, in_loop):
        v, w, e = self.pick(VARIABLES), self.pick(VARIABLES), self.expression()
        if self.random.random() < 0.35:  # a chain over several statements, which others may interrupt
            steps = [f"{v} = {self.pick(NORMS + OTHERS)}({w})", f"{v} += {self.expression(1)}"]
            steps.append(f"{self.pick([v, w])} = {self.pick(ACTIVATIONS)}({v})")
            if self.random.random() < 0.5:
                steps[1] = self.statement(0, in_loop)
            return "\n".join(steps)
        if depth == 0 or self.random.random() < 0.6:
            return self.pick(
                [
                    *[f"{v} = {e}"] * 3,
                    *(f"{v} = {w}", f"{v} = {w} = {e}", f"{v}, {w} = {w}, {e}", e, f"({v} := {e})"),
                    *(f"{v} += {e}", f"{v} *= {self.expression(1)}.tanh()", f"{v} -= 1", f"{v}[0].mul_(0.5)"),
                    *(f"kept.append({e})", "kept.append(self.norm.running_mean.clone())"),
                    # Not train(): PyTorch's backward of an earlier call would use the later statistics.
                    self.pick(["self.flag = not self.flag", "self.norm.eval()"]),
                    f"if {self.pick(TESTS)}: {self.pick(['break', 'continue']) if in_loop else 'pass'}",
                ]
            )

        def suite(loop=in_loop):
            return textwrap.indent(self.statements(depth - 1, 1, loop), "    ")

        return self.pick(
            [
                lambda: f"if {self.pick(TESTS)}:\n{suite()}",
                lambda: f"if {self.pick(TESTS)}:\n{suite()}\nelse:\n{suite()}",
                lambda: f"for _ in range(2):\n{suite(True)}",
                lambda: f"for _ in (0, 1):\n{suite(True)}\nelse:\n{suite()}",
                lambda: f"n{depth} = 0\nwhile n{depth} < 2:\n    n{depth} += 1\n{suite(True)}",
                lambda: f"for layer in self.layers:\n    {v} = layer({v})",
                lambda: f"with torch.no_grad():\n{suite()}",
                lambda: f"with contextlib.suppress(KeyError):\n{suite()}\n    {v} = {{}}[{e} is None]",
                lambda: f"try:\n{suite()}\n    raise KeyError\nexcept KeyError:\n{suite()}",
                lambda: f"with {self.pick(NORMS + ACTIVATIONS[:-1])}.{self.pick(HOOKS)}:\n{suite()}",
                lambda: f"def f({v}):\n    {v} = {self.pick(NORMS)}({v})\n    return {e}\n{w} = f({w})",
            ]
        )()
