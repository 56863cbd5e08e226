"""`fuse` on the models of real libraries, and in training."""

import copy
from collections import Counter
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torchvision import models
from torchvision.models.resnet import BasicBlock
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP
from twins import Twins, fused_with, step, unfused_norms

from tanhexp_cuda import LazyLearnableTanhExp, TanhExp, fuse, replace_activations


def narrow_resnet50():
    return models.resnet50(width_per_group=4, num_classes=3)


# The norms that stay unfused have no activation: shortcuts, and the ends of inverted residuals.
@pytest.mark.slow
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


def llama_mlp():
    return LlamaMLP(LlamaConfig(hidden_size=16, intermediate_size=44, num_attention_heads=2))


def llama_mlp_with_lora():
    import peft

    options = peft.LoraConfig(r=1, target_modules=["gate_proj", "up_proj", "down_proj"])
    return peft.inject_adapter_in_model(options, llama_mlp())


def diffusion_block():
    from diffusers.models.unets.unet_2d_blocks import DownEncoderBlock2D

    return DownEncoderBlock2D(8, 8, num_layers=2, resnet_groups=2, resnet_act_fn="silu")


def residual_stages(norm):
    stem = nn.Conv2d(8, 8, 1), norm(8), nn.ReLU(True)
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2), norm(16))
    blocks = BasicBlock(8, 8, norm_layer=norm), BasicBlock(8, 16, 2, shortcut, norm_layer=norm)
    return nn.Sequential(*stem, *blocks)


def bytes_saved(model, x):
    own = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    saved = []
    # In a compiled model, torch 2.11 would compile this hook anew for each tensor.
    keep = torch.compiler.disable(lambda t: saved.append(t) or t)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
        model(x)
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    return sum(size for address, size in sizes.items() if address not in own)


@pytest.mark.parametrize(
    ("build", "share"),
    [
        pytest.param(partial(residual_stages, nn.BatchNorm2d), 1.1, id="BatchNorm"),
        pytest.param(partial(residual_stages, nn.SyncBatchNorm), 1.1, id="SyncBatchNorm"),
        pytest.param(partial(residual_stages, partial(nn.GroupNorm, 2)), 1.1, id="GroupNorm"),
        pytest.param(partial(residual_stages, nn.InstanceNorm2d), 1.1, id="InstanceNorm"),
        pytest.param(llama_mlp, 0.8, id="Llama"),
        pytest.param(llama_mlp_with_lora, 0.8, id="LoRA"),
        pytest.param(diffusion_block, 0.8, id="diffusers"),
    ],
)
def test_memory_held_beside_the_models_own_activation(device, build, share):
    original = build().to(device, torch.float64)
    x = torch.randn(4, 8, 16, 16, device=device, dtype=torch.float64, requires_grad=True)
    twins = Twins(replace_activations(copy.deepcopy(original)), device)
    twins.check(x)
    assert bytes_saved(twins.fused, x) <= share * bytes_saved(original, x)


@pytest.mark.slow
def test_compiled_memory_is_that_of_relu(device):
    original = residual_stages(nn.BatchNorm2d).to(device)
    fused, x = fuse(replace_activations(copy.deepcopy(original))), torch.randn(8, 8, 16, 16, device=device)
    for model in (original, fused):
        model.compile(fullgraph=True)
        model(x)
    assert bytes_saved(fused, x) <= 1.1 * bytes_saved(original, x)


def mnasnet():
    """Its `forward` calls `x.mean([2, 3])`."""
    model = models.MNASNet(0.1, num_classes=3)
    model.layers = nn.Sequential(*model.layers[:9], nn.Conv2d(8, 1280, 1), *model.layers[-2:])
    return model


@pytest.mark.slow
@pytest.mark.not_emulated
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (mnasnet, (2, 3, 32, 32)),
        (lambda: models.ResNet(BasicBlock, [1] * 4), (2, 3, 33, 33)),
        (lambda: models.DenseNet(4, (1, 1), 8), (2, 3, 32, 32)),
        (lambda: timm.create_model("test_efficientnet"), (2, 3, 33, 33)),
        (diffusion_block, (2, 8, 4, 4)),
        (llama_mlp_with_lora, (2, 3, 16)),
    ],
    ids=["mnasnet", "resnet", "densenet", "timm efficientnet", "diffusers", "LoRA"],
)
@pytest.mark.filterwarnings("ignore:replace_activations")
def test_compiles_to_as_many_graphs_as_unfused(device, build, shape):
    def graphs_and_output(model):
        graphs = []
        torch.compiler.reset()
        torch.manual_seed(0)
        y = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(x)
        return len(graphs), y

    twins, x = Twins(replace_activations(build()), device), torch.randn(shape, device=device).double()
    (graphs, y), (unfused_graphs, expected) = map(graphs_and_output, (twins.fused, twins.plain))
    assert graphs == unfused_graphs > 0
    assert_close(y, expected)


def test_in_place_activations_cost_a_fused_resnet_nothing(device, path):
    def ops_and_bytes(inplace):
        model = fuse(replace_activations(residual_stages(nn.BatchNorm2d).to(device)))
        for module in model.modules():
            if isinstance(module, TanhExp):
                module.inplace = inplace
        with torch.autograd.profiler.profile() as profile:
            step(model, x)
        return Counter(event.name for event in profile.function_events), bytes_saved(model, x)

    x = torch.randn(2, 8, 4, 4, device=device)
    assert ops_and_bytes(True) == ops_and_bytes(False)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Linear(4, 2), nn.Linear(2, 4)
        self.norms, self.relu = nn.ModuleList([nn.BatchNorm1d(2), nn.BatchNorm1d(4)]), nn.ReLU()

    def activate(self, x, index):
        return self.relu(self.norms[index](x))

    def decode(self, z):
        return self.activate(self.wide(z), 1)

    def forward(self, x):
        return self.decode(self.activate(self.narrow(x), 0))


def test_one_activation_for_each_call_is_found_apart_from_forward(device):
    model = replace_activations(Autoencoder(), LazyLearnableTanhExp, example_inputs=torch.ones(3, 4))
    twins, z = Twins(model, device), torch.randn(3, 2, device=device, dtype=torch.float64)
    for _ in range(2):
        assert_close(twins.fused.decode(z), twins.plain.decode(z))
    assert fused_with(twins.fused.decode, z) == [("norm",)]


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
