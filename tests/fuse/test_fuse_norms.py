"""Every kind of norm that `fuse` and `BatchNormTanhExp` take, against the norm itself."""

import copy
from functools import partial

import pytest
import timm
import torch
from forwards import NORM, RESIDUAL, block
from timm.layers import norm_act
from torch import nn
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d
from twins import Twins, fused_op_calls, fused_with, randomised, step

from tanhexp_cuda import BatchNormTanhExp, LearnableTanhExp, TanhExp, fuse

NORMS = {
    "batch": nn.BatchNorm2d,
    "synchronised": nn.SyncBatchNorm,
    "group": partial(nn.GroupNorm, 2),
    "group with no weight": partial(nn.GroupNorm, 1, affine=False, eps=0.5),
    "timm's group": partial(timm.layers.GroupNorm, num_groups=2),
    "timm's one group": timm.layers.GroupNorm1,
    "instance": nn.InstanceNorm2d,
    "instance with a weight": partial(nn.InstanceNorm2d, affine=True),
    "torchvision's frozen": partial(FrozenBatchNorm2d, eps=0.5),
    "transformers' frozen": DetrFrozenBatchNorm2d,
}
TIMM_NORMS = {
    "batch": norm_act.BatchNormAct2d,
    "synchronised": lambda width: norm_act.convert_sync_batchnorm(norm_act.BatchNormAct2d(width)),
    "group": partial(norm_act.GroupNormAct, num_groups=2),
    "one group": norm_act.GroupNorm1Act,
    "frozen": norm_act.FrozenBatchNormAct2d,
}


class Residual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.activation = norm, LearnableTanhExp(4)

    def forward(self, x, residual=None):
        return self.activation(self.norm(x) if residual is None else self.norm(x) + residual)


def sample(device, *shape):
    return torch.randn(shape or (3, 4, 5, 2), device=device, dtype=torch.float64)


@pytest.fixture(params=["fuse", "module"])
def twins_of(request, device):
    def build(norm):
        twins = Twins(Residual(norm), device)
        if request.param == "module":
            twins.fused = BatchNormTanhExp(twins.fused.norm, twins.fused.activation)
        return twins

    return build


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_matches_the_norm_in_values_and_strides(device, twins_of, name, layout):
    twins, x = twins_of(NORMS[name](4)), sample(device).contiguous(memory_format=layout)
    for training in (True, False):
        twins.train(training)
        assert twins.fused_with(x) == [NORM]
        assert twins.fused_with(x, x.sin()) == [RESIDUAL]
    assert twins.fused(x).stride() == twins.plain(x).stride()
    assert twins.fused(x, x).stride() == twins.plain(x, x).stride()


@pytest.mark.parametrize("name", NORMS)
def test_without_kernels_the_norm_runs_on_its_own(device, twins_of, name, without_kernels):
    twins, x = twins_of(NORMS[name](4)), sample(device)
    assert twins.fused_with(x) == twins.fused_with(x, x.sin()) == []
    assert torch.equal(twins.fused(x), twins.plain(x))


@pytest.mark.parametrize("name", NORMS)
def test_compiles_to_the_fused_op(device, twins_of, name, compiled_as_large):
    torch.compiler.reset()
    twins, x = twins_of(NORMS[name](4)), sample(device)
    twins.fused.compile(backend="aot_eager", fullgraph=True)
    twins.check(x, x.sin())
    op = "group_norm" if "group" in name or "instance" in name else "batch_norm"
    assert fused_op_calls(twins.fused, x, x.sin(), op=op) == 1


@pytest.mark.parametrize(
    ("norm", "shape", "expected"),
    [
        (nn.GroupNorm(2, 4), (3, 4), [NORM]),
        (nn.GroupNorm(2, 4), (3, 4, 1, 1), [NORM]),
        (nn.GroupNorm(2, 4), (3, 4, 2), [NORM]),
        (nn.InstanceNorm1d(4), (3, 4, 5), [NORM]),
        (nn.InstanceNorm3d(4), (1, 4, 2, 3, 2), [NORM]),
        (nn.InstanceNorm1d(4), (4, 4), []),
        (nn.InstanceNorm2d(4), (4, 4, 5), []),
        (nn.InstanceNorm1d(4, track_running_stats=True), (3, 4, 5), []),
        (FrozenBatchNorm2d(4), (4, 2, 2), []),
    ],
    ids=str,
)
def test_other_ranks_and_unbatched_input(device, twins_of, norm, shape, expected):
    assert twins_of(copy.deepcopy(norm)).fused_with(sample(device, *shape)) == expected


def test_group_norm_still_refuses_one_value(device, twins_of):
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        twins_of(nn.GroupNorm(4, 4)).fused(sample(device, 1, 4))


def test_instance_norm_still_refuses_one_value(device, twins_of):
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        twins_of(nn.InstanceNorm1d(4)).fused(sample(device, 3, 4, 1))


@pytest.mark.parametrize("name", TIMM_NORMS)
def test_timms_norms(device, name):
    norm, x = TIMM_NORMS[name](4), sample(device)
    norm.act = LearnableTanhExp(4)
    twins = Twins(norm, device)
    twins.fused = copy.deepcopy(twins.fused)
    assert twins.fused_with(x) == [NORM]
    for model in (twins.fused, twins.plain):
        model.drop = nn.Dropout()
    assert twins.fused_with(x) == []
    norm.act = norm.drop = nn.Identity()
    assert Twins(Residual(norm), device).fused_with(x, x.sin()) == [RESIDUAL]


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_under_autocast_an_output_keeps_its_gradient_wherever_it_is_first_read(device, mode):
    plain = block(f"y = self.act(self.norm(h[..., None]))\nwith torch.{mode}():\n y.max()\nreturn y")
    plain.norm = FrozenBatchNorm2d(4)
    fused, x = fuse(copy.deepcopy(plain.to(device))), torch.randn(3, 4, 5, device=device)
    with torch.autocast(device, torch.bfloat16):
        actual, expected = (step(model, x)["gradients"][0] for model in (fused, plain))
    assert (actual - expected).norm() <= 4 * torch.finfo(torch.bfloat16).eps * expected.norm()


def test_what_a_frozen_norm_never_saved_may_still_be_overwritten(device):
    def gradient(model):
        leaf = x.clone().requires_grad_()
        h = leaf * 1
        h += model(h)
        model.norm.running_var.mul_(2)
        return torch.autograd.grad(h.square().sum(), leaf)

    twins, x = Twins(Residual(FrozenBatchNorm2d(4)), device), sample(device)
    assert_close(gradient(twins.fused), gradient(twins.plain))


@pytest.mark.parametrize("name", ["group", "torchvision's frozen"])
def test_autocast_keeps_its_dtypes_but_a_convolution_gets_no_wide_copy(device, name):
    layers = [nn.Conv2d(4, 4, 1), NORMS[name](4), TanhExp(), nn.Conv2d(4, 4, 1), NORMS[name](4), TanhExp()]
    plain = randomised(nn.Sequential(*layers).to(device))
    fused, x, saved = fuse(copy.deepcopy(plain)), sample(device, 3, 4, 8, 8), []
    exact = step(copy.deepcopy(plain).double(), x)["outputs"][0]
    with torch.autocast(device, torch.bfloat16):
        assert fused_with(fused, x.float()) == [NORM] * 2
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = fused(x.float())
        assert y.dtype == plain(x.float()).dtype
    assert {t.dtype for t in saved if t.shape == x.shape} == {torch.bfloat16}
    assert (y - exact).norm() <= 4 * torch.finfo(torch.bfloat16).eps * exact.norm()
