"""`compare` runs the variants that it names, counts their memory, and leaves no trace."""

import copy
import dataclasses
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tanhexp_cuda import (
    BatchNormTanhExp,
    LazyLearnableTanhExp,
    LearnableTanhExp,
    TanhExp,
    TanhExpGLU,
    fuse,
    replace_activations,
)
from tanhexp_cuda.bench import timing
from tanhexp_cuda.bench.comparison import compare
from tanhexp_cuda.bench.contenders import with_typed_formula

TRAINING = ["as it is", "formula", "converted", "fused", "recomputing"]


@pytest.fixture(autouse=True)
def _one_step_for_each_timing(monkeypatch):
    def wall_times(jobs, device, *_, **__):
        return {name: timing.Timing(timing.elapsed(job.run, device)) for name, job in jobs.items()}

    monkeypatch.setattr(timing, "wall_times", wall_times)


def blocks(count=2, width=8):
    layers = ([nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()] for _ in range(count))
    return nn.Sequential(*(layer for block in layers for layer in block), nn.Linear(width, 1))


def column(result, name, task="training", mode="eager"):
    return {row["variant"]: row[name] for row in result.rows if (row["task"], row["mode"]) == (task, mode)}


def notes(result):
    return {row["note"] for row in result.rows} - {None}


class Wrapping(nn.Module):
    """Runs `forward(body, *arguments)` around two blocks."""

    def __init__(self, forward):
        super().__init__()
        self.body, self.run = blocks(), forward

    def forward(self, *args, **kwargs):
        return self.run(self.body, *args, **kwargs)


def test_each_variant_holds_the_tensors_that_it_should(device):
    count, x = 3, torch.randn(2048, 8, device=device)
    model = blocks(count).to(device)
    result = compare(model, x)
    held, resident = column(result, "held_bytes"), column(result, "resident_bytes")
    per_block = {name: round((held[name] - resident[name] - x.nbytes) / x.nbytes / count, 1) for name in held}
    # The norm's input; the activation's output; unfused, its input; for the formula, exp and tanh too.
    assert per_block == {"as it is": 2, "formula": 5, "converted": 3, "fused": 2, "recomputing": 1}
    assert set(resident.values()) == {sum(tensor.nbytes for tensor in model.state_dict().values())}
    assert all(peak > held[name] for name, peak in column(result, "peak_bytes").items())

    inference = column(result, "peak_bytes", "inference")
    assert list(inference) == TRAINING[:-1] and inference["fused"] < held["fused"]


def test_the_table_gives_each_row_over_the_model_as_it_is():
    result = compare(blocks(), torch.randn(64, 8))
    assert result.rows[0]["hardware"] in repr(result)
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in repr(result).splitlines()[4:]]
    assert [line[2] for line in lines] == TRAINING + TRAINING[:-1]
    for task, _, variant, _, speed, _, memory in lines:
        times, peaks = column(result, "milliseconds", task), column(result, "peak_bytes", task)
        assert float(speed) == pytest.approx(times["as it is"] / times[variant], abs=0.006)
        assert float(memory) == pytest.approx(peaks[variant] / peaks["as it is"], abs=0.006)


def test_nothing_of_the_callers_changes(device):
    def forward(body, x, extras):
        body[0].weight.data.mul_(0.9)
        body.kept = x.mul_(2) * body[0].bias
        return F.dropout(body(x), 0.5) * extras.pop("scale") * (random.random() + np.random.rand())

    model, head = Wrapping(forward).to(device).eval(), nn.Linear(1, 1, device=device)
    source = torch.randn(4, 8, device=device, requires_grad=True)
    model(source.exp().clone(), {"scale": 1}).sum().backward()
    source.grad = None
    model.body[1].train()
    x, extras = source.exp(), {"scale": 2}

    def state():
        tensors = [
            *model.state_dict().values(),
            *(p.grad for p in model.parameters()),
            x,
            torch.get_rng_state(),
        ]
        modules = [(type(module), module.training) for module in model.modules()]
        return (
            [t.tolist() for t in tensors],
            modules,
            dict(extras),
            random.getstate(),
            np.random.get_state()[2],
        )

    before = state()
    result = compare(model, (x, extras), loss=lambda y: head(y).sum() + model.body[:2](x.detach()).sum())
    assert not notes(result) and state() == before
    assert head.weight.grad is None and source.grad is None
    x.sum().backward()  # raises if the graph that made the input has been freed


def test_keyword_arguments_and_nested_outputs():
    model = Wrapping(lambda body, *, x, label: {"scores": [body(x), None], "ids": x.argmax(), "label": label})
    assert not notes(compare(model, {"x": torch.randn(4, 8), "label": "a"}))


@pytest.mark.slow
def test_a_transformers_model_trains_on_its_own_loss():
    from language_models import llama
    from transformers import BatchEncoding, DynamicCache

    model, tokens, cache = llama(), torch.randint(32, (2, 12)), DynamicCache()
    result = compare(model, BatchEncoding({"input_ids": tokens, "labels": tokens, "past_key_values": cache}))
    assert not notes(result) and cache.get_seq_length() == 0
    expected = model(tokens, labels=tokens).loss.item()
    assert column(result, "first_loss")["as it is"] == pytest.approx(expected, abs=1e-4)
    assert not notes(compare(model, tokens, tasks="training"))


@pytest.mark.parametrize("converted_by", ["the caller", "convert"])
def test_a_conversion_of_the_users_own_is_kept(device, converted_by):
    model, x = blocks().to(device), torch.randn(16, 8, device=device)

    def convert(model):
        return fuse(
            replace_activations(model, lambda: LearnableTanhExp(8, alpha=2, device=device), exclude="2")
        )

    expected = convert(copy.deepcopy(model))(x).square().sum().item()
    options = {"loss": lambda y: y.square().sum(), "tasks": "training"}
    if converted_by == "convert":
        result = compare(model, x, convert=convert, **options)
    else:
        result = compare(convert(model), x, **options)
    losses, held = column(result, "first_loss"), column(result, "held_bytes")
    assert [losses[name] for name in TRAINING[1:]] == pytest.approx([expected] * 4, abs=2e-3)
    assert held["formula"] > held["converted"] > held["fused"]


def test_what_convert_does_to_the_weights_stays_out_of_the_model_as_it_is(device):
    def convert(model):
        for weight in model.parameters():
            nn.init.zeros_(weight)
        replace_activations(model)

    seen = []
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).to(device)
    model[1].register_forward_hook(
        lambda module, _, y: seen.append(bool(y.any())) if isinstance(module, nn.ReLU) else None
    )
    result = compare(model, torch.randn(16, 8, device=device), convert=convert, tasks="training")
    assert column(result, "first_loss")["converted"] == 0
    assert len(seen) > 1 and all(seen)


def test_a_lazy_model_stays_unsized():
    model = nn.Sequential(nn.LazyLinear(8), LazyLearnableTanhExp(), nn.Linear(8, 1))
    assert not notes(compare(model, torch.randn(4, 3)))
    assert model[0].has_uninitialized_params() and model[1].has_uninitialized_params()


@pytest.mark.parametrize(
    "make",
    [
        lambda: TanhExp(alpha=0.5, a=0.25),
        lambda: LearnableTanhExp(alpha=2, a=-0.5),
        lambda: LearnableTanhExp(6, dim=-1, alpha=2, learn="a"),
        lambda: BatchNormTanhExp(nn.BatchNorm1d(4), LearnableTanhExp(4)),
        lambda: TanhExpGLU(alpha=nn.Parameter(torch.rand(3))),
    ],
)
def test_the_typed_formula_replaces_the_kernels_and_equals_them(make):
    module, x = make(), torch.randn(5, 4, 6)
    for parameter in module.parameters():
        parameter.detach().uniform_(0.5, 1)
    expected = module(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.testing.assert_close(with_typed_formula(module)(x), expected)
    ops = {event.name for event in profile.events()}
    assert "aten::tanh" in ops and not any("tanhexp" in op for op in ops)


def test_modes_and_autocast_reach_the_model():
    seen = set()

    def forward(body, x):
        y = body(x)
        seen.add((body.training, body[1].training, torch.is_grad_enabled(), y.dtype))
        return y

    model = Wrapping(forward)
    model.body[1].eval()
    with torch.inference_mode():
        compare(model, torch.randn(4, 8), convert=replace_activations, autocast=torch.bfloat16)
    assert seen == {(True, False, True, torch.bfloat16), (False, False, False, torch.bfloat16)}


@pytest.mark.parametrize("failing_step", [1, 2, 3])
@pytest.mark.parametrize(
    ("fail", "note"),
    [(lambda: torch.empty(2**60), "out of memory"), (lambda: {}["key"], "failed: KeyError: 'key'")],
)
def test_a_variant_that_fails_becomes_a_row(failing_step, fail, note):
    steps = []

    def forward(body, x):
        if "forward" in vars(body[2]):  # the formula
            steps.append(x)
            if len(steps) == failing_step:
                fail()
        return body(x)

    result = compare(Wrapping(forward), torch.randn(4, 8), tasks="training")
    assert column(result, "note") == dict.fromkeys(TRAINING) | {"formula": note}
    assert [name for name, time in column(result, "milliseconds").items() if time is None] == ["formula"]
    assert note in repr(result)


def test_the_model_itself_may_run_out_of_memory():
    def forward(body, x):
        if isinstance(body[2], nn.ReLU) and body.training:
            raise torch.OutOfMemoryError
        return body(x)

    result = compare(Wrapping(forward), torch.randn(4, 8), tasks="training")
    assert column(result, "note") == dict.fromkeys(TRAINING) | {"as it is": "out of memory"}
    assert "speed" not in repr(result).splitlines()[2]


def test_a_model_with_nothing_to_convert_is_not_compared_with_itself():
    with pytest.warns(UserWarning, match="found nothing to replace"):
        result = compare(nn.Linear(8, 8), torch.randn(4, 8), tasks="inference")
    assert [row["milliseconds"] is None for row in result.rows] == [False, True, True, True]
    assert notes(result) == {"failed: ValueError: no activation module was converted"}


@pytest.mark.slow
def test_each_variant_is_compiled_whatever_the_recompile_limit(monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model, **options: compile(model, backend=backend, **options))
    with torch.compiler.config.patch(recompile_limit=1):
        result = compare(
            Wrapping(lambda body, x: body(x)), torch.randn(4, 8), tasks="training", compiled=True
        )
    assert not notes(result) and list(column(result, "note", mode="compiled")) == TRAINING[:-1]
    assert len(set(graphs)) == 4 and "relu" in graphs[0] and "torch.tanh" in graphs[1]


@pytest.mark.slow
def test_a_compiled_model_is_not_called_eager():
    with pytest.raises(TypeError, match=r"before torch\.compile, and compiled=True"):
        compare(torch.compile(blocks()), torch.ones(4, 8))


@dataclasses.dataclass
class Opaque:
    scores: torch.Tensor


def with_a_lock():
    model = blocks()
    model.lock = threading.Lock()
    return model


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": blocks}, TypeError, "nn.Module"),
        ({"model": blocks().to("meta")}, ValueError, "on the CPU or on one GPU, found meta"),
        ({"model": with_a_lock()}, TypeError, "copy.deepcopy failed"),
        ({"model": blocks().requires_grad_(False)}, ValueError, "pass tasks='inference'"),
        ({"model": Wrapping(lambda body, x: Opaque(body(x)))}, TypeError, "Opaque: pass a loss"),
        ({"example_inputs": None}, TypeError, "needs example_inputs"),
        ({"example_inputs": [torch.ones(4, 8)]}, TypeError, "got list"),
        ({"example_inputs": torch.ones(4, 7)}, RuntimeError, "shapes cannot be multiplied"),
        ({"loss": torch.ones(())}, TypeError, "loss must be a function"),
        ({"loss": torch.square}, TypeError, r"one element, got shape \(4, 1\)"),
        ({"convert": True}, TypeError, "convert must be a function"),
        ({"tasks": "train"}, ValueError, "'training', 'inference' or both"),
        ({"tasks": []}, ValueError, "'training', 'inference' or both"),
        ({"compiled": "max-autotune"}, TypeError, "must be a bool"),
        ({"autocast": True}, ValueError, "torch.bfloat16"),
        ({"seconds": float("nan")}, ValueError, "0 or more"),
    ],
)
def test_bad_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        compare(**{"model": blocks(), "example_inputs": torch.ones(4, 8)} | arguments)


@pytest.mark.slow
def test_importing_the_package_loads_no_timing_code_and_timing_needs_no_extra():
    script = """
import sys
sys.modules.update(pandas=None, matplotlib=None, torchvision=None)
import torch, tanhexp_cuda
assert [name for name in sys.modules if "tanhexp_cuda.bench." in name] == ["tanhexp_cuda.bench.comparison"]
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
print(tanhexp_cuda.compare(model, torch.ones(2), tasks="inference", seconds=0))
from tanhexp_cuda.__main__ import main
main("bench --shape 4x6 --form fixed --peers relu --seconds 0".split())
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True
    ).stdout
    assert "| fused" in printed and "| plain fixed 4x6" in printed
