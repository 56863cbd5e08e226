"""Tracebacks and debuggers show a fused `forward` as they show the original."""

import inspect
import io
import pdb
import sys
import traceback
from unittest import mock

import pytest
import torch
from forwards import block
from torch.testing import assert_close
from twins import Twins, convolution_bias_fused


@pytest.fixture
def x(device):
    return torch.randn(3, 4, 4, device=device, dtype=torch.float64)


@pytest.mark.parametrize(
    ("prepared", "call"),
    [
        ("h[:, :2]", "self.other(wrong)"),
        ("h.float()", "self.other(wrong)"),
        ("h[None]", "self.norm(wrong)"),
        ("h.repeat(1, 2, 1)", "self.norm(wrong)"),
        ("h[:1, :, :1].clone()", "self.norm(wrong)"),
        ("h.float()", "self.norm(wrong)"),
        ("h.repeat(1, 1, 2)", "self.last_axis(wrong)"),
        ("h.repeat(1, 2, 1)", "self.act(wrong)"),
        ("h.long()", "self.fixed(wrong)"),
    ],
)
@pytest.mark.parametrize("next_line", ["y = self.fixed(y)", "y = y * x"])
def test_a_traceback_shows_the_line_that_caused_the_error(device, x, prepared, call, next_line):
    twins = Twins(block(f"wrong = {prepared}\ny = {call}\n{next_line}\nreturn y"), device)
    errors = []
    for model in (twins.plain, twins.fused):
        with convolution_bias_fused(device), pytest.raises(Exception) as raised:
            model(x)
        lines = [
            frame.line for frame in traceback.extract_tb(raised.tb) if frame.filename.startswith("<forward")
        ]
        errors.append((lines, raised.type))
    assert errors[0] == errors[1] and errors[0][0] == [f"y = {call}"]


def debugged(model, x, line, commands):
    """The model's output, and what pdb prints for `commands` at a breakpoint before that line of the body."""
    code, printed = inspect.unwrap(model.forward).__code__, io.StringIO()
    typed = [f"break {code.co_filename}:{code.co_firstlineno + 1 + line}", "continue", *commands, "continue"]
    debugger = pdb.Pdb(
        stdin=io.StringIO("\n".join(typed) + "\n"), stdout=printed, nosigint=True, readrc=False
    )
    debugger.lookupmodule, tracer = lambda name: name, sys.gettrace()
    try:
        return debugger.runcall(model, x), printed.getvalue()
    finally:
        debugger.clear_all_breaks()
        sys.settrace(tracer)


@pytest.mark.parametrize("line", [1, 2, 3, 4, 5])
def test_a_debugger_can_read_a_layers_output(device, x, line):
    twins = Twins(block("y = self.norm(h)\ny += x\ny = self.act(y)\ny = self.fixed(y)\nreturn y * x"), device)
    name = "h" if line == 1 else "y"
    commands = [f"p {name}.shape", f"p round({name}.sum().item(), 6)"]
    with convolution_bias_fused(device):
        (y, printed), (expected, wanted) = (
            debugged(m, x, line, commands) for m in (twins.fused, twins.plain)
        )
    assert "torch.Size([3, 4, 4])" in printed
    assert printed.partition("torch.Size")[2] == wanted.partition("torch.Size")[2]
    assert_close((y, twins.fused.state_dict()), (expected, twins.plain.state_dict()))


def test_a_debugger_is_told_what_to_do_where_there_is_no_tensor(device, x):
    model = Twins(block("y = self.norm(h)\nz = self.act(y)\nreturn z"), device).fused
    printed = debugged(model, x, 3, ["p y.shape", "p z"])[1]
    assert "unfuse(model)" in printed and "call .read()" in printed


def test_a_method_that_calls_breakpoint_holds_tensors(device, x):
    model, found = Twins(block("y = self.norm(h)\nbreakpoint()\nreturn y"), device).fused, []
    with mock.patch("sys.breakpointhook", lambda: found.append(inspect.currentframe().f_back.f_locals["y"])):
        model(x)
    assert type(found[0]) is torch.Tensor
