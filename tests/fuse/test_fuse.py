"""`fuse` never changes what `forward` means, however awkward that is."""

import copy
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from forwards import AWKWARD, FUSABLE, NORM, RESIDUAL, Block, block, defined
from torch import nn
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d
from twins import Twins, convolution_bias_fused, unfused_norms

from tanhexp_cuda import LearnableTanhExp, TanhExp, fuse
from tanhexp_cuda._layers.observing import observed
from tanhexp_cuda.fuse import results as fuse_results


@pytest.fixture
def x(device):
    return torch.randn(3, 4, 4, device=device, dtype=torch.float64)


@pytest.fixture
def twins(device):
    return Twins(Block(), device)


@pytest.mark.parametrize("body", FUSABLE)
def test_fuses_from_the_first_call(device, x, body):
    twins = Twins(block(body), device)
    for training, fuses_bias in itertools.product((True, False), repeat=2):
        twins.train(training)
        twins.plain.flag = twins.fused.flag = True
        with convolution_bias_fused(device, fuses_bias):
            assert twins.fused_with(x) == FUSABLE[body]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("body", AWKWARD)
def test_awkward_code_means_what_it_did(device, x, body, training):
    twins = Twins(block(body), device)
    twins.train(training)
    for fuses_bias in (True, False):
        with convolution_bias_fused(device, fuses_bias):
            twins.check(x)


@pytest.mark.parametrize(("mode", "fuses_bias"), [(torch.no_grad, True), (torch.inference_mode, False)])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_without_autograd(device, x, mode, fuses_bias):
    for body in (*FUSABLE, *(body for body in AWKWARD if "grad:" not in body and "autograd" not in body)):
        twins = Twins(block(body), device)
        with mode(), convolution_bias_fused(device, fuses_bias), observed() as calls:
            results = []
            for model in (twins.fused, twins.plain):
                torch.manual_seed(0)
                results.append((model(x.clone()), model.state_dict()))
        assert_close(*results, msg=body)
        if (
            body in FUSABLE and "self.drop(x)" not in body
        ):  # With nothing to save, a gate that has run stays so.
            assert [call.fused_with for call in calls if call.fused_with] == FUSABLE[body]


def test_the_caller_may_overwrite_a_residual(device, x):
    def overwrite_after(model):
        leaf = x.clone().requires_grad_()
        residual = leaf * 1
        residual += model(residual)
        return torch.autograd.grad(residual.square().sum(), leaf)

    twins = Twins(block("return self.act(self.norm(self.other(x * 2)) + x)"), device)
    assert_close(overwrite_after(twins.fused), overwrite_after(twins.plain))


@pytest.mark.parametrize("why", ["same", "circular", "autocast", "no_grad", "unused"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_residual_that_the_convolution_did_not_save_may_be_overwritten(device, x, why):
    def overwrite_after(model):
        leaf = x.clone().requires_grad_()
        residual = leaf * 1
        with torch.autocast(x.device.type, torch.bfloat16, enabled=why == "autocast"):
            residual += model(residual)
        return torch.autograd.grad(residual.square().sum(), leaf)

    first = {
        "no_grad": "with torch.no_grad():\n y = self.other(x)",
        "unused": "y = self.other(x)\ny = self.other(x * 2)",
    }.get(why, "y = self.other(x)")
    plain = block(f"{first}\nreturn self.act(self.norm(y) + x)")
    if why == "same":
        plain.other = nn.Conv1d(4, 4, 2, padding="same", bias=False)
    elif why == "circular":
        plain.other = nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular", bias=False)
    elif why == "autocast":  # This norm widens the convolution's output to the residual's dtype again.
        plain.other, plain.norm = nn.Conv2d(4, 4, 1, bias=False), FrozenBatchNorm2d(4)
        plain.conv, x = nn.Identity(), x[..., None].float()
    twins = Twins(plain, device)
    assert_close(overwrite_after(twins.fused.to(x.dtype)), overwrite_after(twins.plain.to(x.dtype)))


def test_a_plain_residual_block_needs_no_search_of_the_graph(device, x):
    twins = Twins(
        block("return self.act(self.norm(self.other(self.act(self.norm(self.other(x))))) + x)"), device
    )
    with (
        mock.patch.object(fuse_results, "_is_saved_for", side_effect=AssertionError),
        convolution_bias_fused(device, False),
    ):
        assert twins.fused_with(x) == [NORM, RESIDUAL]


def test_a_module_with_no_layer_of_ours_may_call_the_function(device, x):
    source = """
class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1)
    def forward(self, x):
        return tanhexp(self.gate(x)) * self.up(x)
"""
    assert Twins(defined(source)["Gate"](), device).fused_with(x) == [("gate",)]


@pytest.mark.parametrize(
    "body",
    [
        "return self.act_(self.norm(h) + x)",
        "x = x * 2\nreturn self.act_(self.norm(self.other(self.conv(x).sin())) + x)",
        "y = self.norm(h.sin())\ny += self.shortcut(x.sin())\nreturn self.act_(y)",
        "return self.act_(h)",
    ],
)
def test_what_nothing_else_can_change_is_not_copied(device, x, body):
    model = Twins(block(body), device).fused
    with torch.autograd.profiler.profile() as profile:
        model(x.requires_grad_())
    assert not [event for event in profile.function_events if event.name == "aten::clone"]


def test_second_derivatives(twins, x):
    def curvature(model):
        leaf = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(leaf).square().sum(), leaf, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (leaf, model.norm.weight)), model.state_dict()

    assert_close(curvature(twins.fused), curvature(twins.plain))


@pytest.mark.parametrize("options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_options_of_the_norm(device, x, options):
    twins = Twins(Block(**options), device)
    for batch, training in enumerate((True, True, True, False)):
        twins.train(training)
        assert twins.fused_with(x + batch) == [RESIDUAL]


def test_later_changes_of_attributes_count(twins, x):
    for model in (twins.plain, twins.fused):
        model.norm.eps, model.norm.momentum, model.act = 0.3, 0.5, TanhExp(alpha=0.5)
        model.norm.weight.requires_grad_(False)
    assert twins.fused_with(x) == [RESIDUAL]


def test_dropout_is_passed_only_while_it_does_nothing(device, x):
    twins = Twins(block("return self.act(self.drop(self.norm(h)))"), device)
    assert twins.fused_with(x) == []
    twins.train(False)
    assert twins.fused_with(x) == [NORM]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return self.act(self.norm(h[None]))", "expected 2D or 3D input"),
        ("return self.act(self.norm(h[:1, :, :1].clone()))", "more than 1 value per channel"),
        ("return self.act(self.norm(h.repeat(1, 2, 1)))", "running_mean should contain 8 elements"),
        ("alpha = h.new_ones(3)\nreturn tanhexp(self.norm(h), alpha)", r"alpha has shape \(3,\)"),
        ("if not self.flag:\n y = self.norm(h)\nreturn self.act(y)", "local variable 'y'"),
    ],
)
def test_errors_are_those_of_the_unfused_model(device, x, body, message):
    twins = Twins(block(body), device)
    for model in (twins.plain, twins.fused):
        with pytest.raises((ValueError, RuntimeError, UnboundLocalError), match=message):
            model(x)


HOOKS = {
    "pre": lambda module: module.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "forward": lambda module: module.register_forward_hook(lambda _, args, y: y * args[0]),
    "backward": lambda module: module.register_full_backward_hook(lambda _, grads, __: (grads[0] * 2,)),
}


@pytest.mark.parametrize("part", ["norm", "idle", "act", "shortcut", "shortcut.0", "shortcut.1"])
@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_run_and_stop_fusing_only_while_they_are_there(device, x, hook, part):
    twins = Twins(block("return self.act(self.idle(self.norm(h) + self.shortcut(x)))"), device)
    handles = [HOOKS[hook](model.get_submodule(part)) for model in (twins.plain, twins.fused)]
    twins.check(x)
    for handle in handles:
        handle.remove()
    assert twins.fused_with(x) == [RESIDUAL]


def test_a_global_hook_sees_every_layer(twins, x):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        twins.fused(x)
    assert seen == [twins.fused.conv, twins.fused.norm, twins.fused.act, twins.fused]


def test_an_output_that_a_hook_keeps_is_an_ordinary_tensor(twins, x):
    kept = []
    twins.fused.act.register_forward_pre_hook(lambda _, args: kept.append(args[0]))
    twins.fused(x)
    twins.fused.norm.weight.data.add_(1)
    assert type(kept[0]) is torch.Tensor
    assert_close(kept[0], twins.plain.norm(twins.plain.conv(x)) + x)


def test_frees_its_tensors_and_itself_without_the_garbage_collector(device, x):
    model = fuse(Block().to(x))
    references = [weakref.ref(model)]
    model.conv.register_forward_hook(lambda _, args, h: references.append(weakref.ref(h)))
    gc.disable()
    try:
        model(x).sum().backward()
        del model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_threads_keep_their_own_chains(twins, x):
    def call(model, index):
        with torch.set_grad_enabled(index % 2 == 0):
            return model(x + index / 100)

    twins.train(False)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, [twins.fused] * 200, range(200)))
    assert_close(results, [call(twins.plain, index) for index in range(200)])


def test_a_sequential_can_be_sliced_and_edited(device, x):
    twins = Twins(nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), LearnableTanhExp(4)), device)
    assert twins.fused_with(x) == [NORM]
    assert_close(twins.fused[:2](x), twins.plain[:2](x))
    for model in (twins.plain, twins.fused):
        model.insert(2, nn.Tanh())
    assert twins.fused_with(x) == []


def test_leaves_other_norms_alone(device, x):
    class Halved(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) / 2

    assert Twins(nn.Sequential(Halved(4), TanhExp()), device).fused_with(x) == []


def test_a_subclass_of_an_activation_is_fused_unless_it_has_its_own_forward(device, x):
    class Renamed(TanhExp):
        pass

    class Negated(TanhExp):
        def forward(self, x):
            return -super().forward(x)

    layers = nn.BatchNorm1d(4), Renamed(), nn.BatchNorm1d(4), Negated()
    assert Twins(nn.Sequential(*layers), device).fused_with(x) == [NORM]


def test_without_kernels_it_is_unfused(twins, x, without_kernels):
    twins.check(x)
    assert unfused_norms(twins.fused, x) == 1


@pytest.mark.parametrize(
    ("conv", "shape", "fused"),
    [
        (lambda: nn.Conv1d(4, 4, 3, padding="same", dilation=2), (3, 4, 5), True),
        (lambda: nn.Conv2d(4, 4, 3, stride=2, padding=1, groups=2), (3, 4, 5, 5), True),
        (lambda: nn.Conv3d(4, 4, 1), (3, 4, 2, 2, 2), True),
        (lambda: nn.Conv1d(4, 4, 1), (4, 4), False),
        (lambda: nn.Conv1d(4, 4, 1, bias=False), (3, 4, 5), False),
        (lambda: nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular"), (3, 4, 5), True),
        (lambda: nn.Conv1d(4, 4, 3, groups=4), (3, 4, 5), False),
    ],
)
@pytest.mark.parametrize("activation", [LearnableTanhExp(4, inplace=True), LearnableTanhExp(dim=-1)], ids=str)
def test_a_convolutions_bias(device, conv, shape, fused, activation):
    twins = Twins(nn.Sequential(conv(), copy.deepcopy(activation)), device)
    x = torch.randn(shape, device=device, dtype=torch.float64)
    for is_fused in (False, True):
        with convolution_bias_fused(device, is_fused):
            assert twins.fused_with(x) == [("bias",)] * (fused and is_fused)
