"""`fuse` on the models of real libraries, and in training."""

import copy
import pickle

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import nn
from torch.testing import assert_close
from torchvision import models
from torchvision.models.resnet import BasicBlock
from twins import Twins, fused_op_calls, step, unfused_norms

from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, TanhExp, fuse, replace_activations


def narrow_resnet50():
    return models.resnet50(width_per_group=4, num_classes=3)


# The norms that stay unfused have no activation: shortcuts, and the ends of inverted residuals.
@pytest.mark.parametrize(
    ("build", "activation", "fused", "unfused"),
    [
        (narrow_resnet50, TanhExp, 49, 4),
        (narrow_resnet50, LazyLearnableTanhExp, 49, 4),
        (lambda: models.DenseNet(4, (2, 2), 8), LazyLearnableTanhExp, 10, 1),  # It ends in F.relu.
        (lambda: models.mobilenet_v3_small(width_mult=0.25), TanhExp, 23, 11),
        (lambda: timm.create_model("resnet10t"), LazyLearnableTanhExp, 11, 3),
        (lambda: timm.create_model("mobilenetv3_small_050"), LazyLearnableTanhExp, 23, 11),
        (lambda: timm.create_model("test_byobnet"), TanhExp, 10, 4),
    ],
    ids=[
        "resnet50",
        "resnet50 per channel",
        "densenet",
        "mobilenet",
        "timm resnet",
        "timm mobilenet",
        "byobnet",
    ],
)
def test_finds_every_chain(device, build, activation, fused, unfused):
    x = torch.randn(4, 3, 33, 33, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    twins = Twins(replace_activations(build(), activation, example_inputs=x.float()), device)
    x = x.to(device)
    assert unfused_norms(copy.deepcopy(twins.plain), x) == fused + unfused
    assert unfused_norms(copy.deepcopy(twins.fused), x) == unfused
    assert_close(step(twins.fused, x), step(twins.plain, x), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fuses_under_autocast(device, dtype):
    plain = replace_activations(nn.Sequential(nn.Conv2d(3, 8, 1), BasicBlock(8, 8))).to(device)
    fused = fuse(copy.deepcopy(plain))
    x = torch.randn(4, 3, 6, 6, device=device).contiguous(memory_format=torch.channels_last)
    exact = copy.deepcopy(plain).double()(x.double())
    with torch.autocast(device, dtype):
        assert [unfused_norms(fused, x) for _ in range(2)] == [0, 0]
        y, expected = fused(x), plain(x)
    assert y.dtype == dtype and y.stride() == expected.stride()
    # The fused op rounds once, where the unfused chain rounds three times.
    assert (y - exact).norm() <= 1.1 * (expected - exact).norm()


def timm_twins(device, **options):
    norm = BatchNormAct2d(4, **options)
    norm.act = LearnableTanhExp(4)
    return Twins(norm, device), torch.randn(3, 4, 2, 2, device=device, dtype=torch.float64)


def test_timm_norm_needs_no_first_call(device, compiled_as_large):
    twins, x = timm_twins(device)
    twins.fused = pickle.loads(pickle.dumps(fuse(twins.fused)))
    assert isinstance(twins.fused, BatchNormAct2d)
    with torch.inference_mode():
        assert unfused_norms(copy.deepcopy(twins.fused), x) == 0
    twins.fused.compile(backend="aot_eager", fullgraph=True)
    twins.check(x)
    assert fused_op_calls(twins.fused, x) == 1


def test_timm_norm_keeps_its_dropout(device):
    twins, x = timm_twins(device, drop_layer=nn.Dropout)
    twins.check(x, steps=2)


@pytest.mark.parametrize("activation", [TanhExp, LazyLearnableTanhExp])
def test_training_follows_the_unfused_model(device, activation, monkeypatch):
    from sklearn.datasets import load_digits

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32, device=device)[:, None] / 16
    labels = torch.tensor(digits.target, device=device)
    stem = nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
    model = nn.Sequential(*stem, BasicBlock(8, 8), nn.Flatten(), nn.Linear(8 * 6 * 6, 10)).to(device)
    replace_activations(model, activation, example_inputs=images[:2])

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        losses = []
        for batch in (torch.arange(3000, device=device) % 1500).split(50):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        with torch.no_grad():
            return torch.stack(losses), model.eval()(images[1500:])

    fused = fuse(copy.deepcopy(model))
    losses, held_out = train(fused)
    assert_close((losses, held_out), train(model), rtol=1e-3, atol=1e-3)
    assert (held_out.argmax(1) == labels[1500:]).float().mean() > 0.85
    assert unfused_norms(fused, images[:2]) == 0
