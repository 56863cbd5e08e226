"""Converting real models from torchvision, timm and transformers, with random weights."""

import copy
from collections import Counter
from functools import partial

import pytest
import timm
import torch
import transformers
from language_models import TEXT, bert, example_for, gpt2, llama, logits
from networks import Formula, find, formula, scatter_coefficients
from timm.layers import get_act_layer
from torch import nn
from torch.testing import assert_close
from torchvision import models
from torchvision.models.feature_extraction import create_feature_extractor
from transformers.activations import ACT2FN
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, TanhExp, replace_activations

pytestmark = pytest.mark.filterwarnings("error:replace_activations", "ignore:.*F.relu in DenseNet")


def from_timm(name, **options):
    return partial(timm.create_model, name, num_classes=3, **options)


# How to build it, the classes of its activations, and how many calls they get along each axis.
MODELS = {
    "resnet18": (models.resnet18, ["ReLU"], {1: 17}),
    "resnet50": (partial(models.resnet50, width_per_group=4), ["ReLU"], {1: 49}),
    "mobilenet_v3": (models.mobilenet_v3_small, ["ReLU", "Hardswish"], {1: 32, -1: 1}),
    "efficientnet": (models.efficientnet_b0, ["SiLU"], {1: 49}),
    "densenet": (partial(models.DenseNet, 4, (2, 2, 2), 8), ["ReLU"], {1: 15}),
    "timm resnet": (from_timm("resnet10t", zero_init_last=False), ["ReLU"], {1: 11}),
    "timm efficientnet": (from_timm("test_efficientnet"), ["SiLU"], {1: 11}),
    "timm convnext": (from_timm("convnext_tiny", depths=(1, 1, 2, 1), dims=(8,) * 4), ["GELU"], {-1: 5}),
    "timm convnext, 1x1": (from_timm("convnext_atto", depths=(1,) * 4, dims=(8,) * 4), ["GELU"], {1: 4}),
    "timm vit": (from_timm("vit_tiny_patch16_224", img_size=32, depth=2), ["GELU"], {-1: 2}),
    "timm vgg": (from_timm("vgg11", mlp_ratio=1 / 256), ["ReLU"], {1: 10}),
    "llama": (llama, ["SiLUActivation"], {-1: 2}),
    "bert": (bert, ["GELUActivation"], {-1: 3}),
    "gpt2": (gpt2, ["NewGELUActivation"], {-1: 2}),
}


@pytest.mark.parametrize("name", MODELS)
def test_conversion(device, name):
    build, classes, axes = MODELS[name]
    # In float64, so that rounding through 50 layers does not hide a difference.
    typed = build().to(device, torch.float64)
    x = example_for(typed, device)
    x = x.double() if x.is_floating_point() else x
    fixed = replace_activations(copy.deepcopy(typed))
    learned = replace_activations(copy.deepcopy(typed), LazyLearnableTanhExp, example_inputs=x)
    assert list(fixed.state_dict()) == list(typed.state_dict())
    originals = [module for module in typed.modules() if type(module).__name__ in classes]
    assert [m.inplace for m in find(fixed, TanhExp)] == [getattr(m, "inplace", False) for m in originals]

    for module in typed.modules():
        if type(module).__name__ in classes:
            module.forward = formula
    activations, calls = find(learned, LearnableTanhExp), []
    for module in activations:
        module.register_forward_pre_hook(lambda module, args: calls.append((module, args[0].shape)))
    with torch.no_grad():
        expected = logits(typed, x)
        assert_close(logits(fixed, x), expected)
    output = logits(learned, x)
    assert_close(output, expected)

    assert Counter(module for module, _ in calls) == Counter(activations)
    assert Counter(module.dim for module in activations) == axes
    assert all(module.alpha.shape == (shape[module.dim],) for module, shape in calls)
    coefficients = [parameter for module in activations for parameter in module.parameters()]
    assert all(grad.abs().sum() > 0 for grad in torch.autograd.grad(output.square().sum(), coefficients))


def test_full_resnet50_on_the_meta_device():
    with torch.device("meta"):
        model, x = models.resnet50(), torch.empty(1, 3, 224, 224)
    state = replace_activations(model, LazyLearnableTanhExp, example_inputs=x).state_dict()
    assert [len(state[f"layer4.2.relu.{call}.alpha"]) for call in range(3)] == [512, 512, 2048]
    assert state["relu.alpha"].shape == (64,)
    assert all(value.is_meta for value in state.values())


@pytest.mark.parametrize(
    "name", ["timm resnet", "timm efficientnet", "timm convnext", "timm vit", "timm vgg"]
)
@pytest.mark.parametrize("kind", [TanhExp, LearnableTanhExp, LazyLearnableTanhExp])
@pytest.mark.filterwarnings("ignore:.*cannot tell the channel axis")
def test_timm_act_layer(name, kind):
    build, _, axes = MODELS[name]
    model, typed = build(act_layer=kind), build(act_layer=lambda inplace=False: Formula())
    typed.load_state_dict(model.state_dict(), strict=False)
    x = example_for(model)
    assert len(find(model, kind)) == sum(axes.values())
    weights = [next(version.parameters()) for version in (model, typed)]
    outputs = [logits(version.eval(), x) for version in (model, typed)]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y.mean(), weight) for y, weight in zip(outputs, weights, strict=True)))


@pytest.mark.parametrize(
    ("lookup", "taken", "left"),
    [
        (
            lambda name: get_act_layer(name)(),
            "silu mish relu relu6 leaky_relu prelu gelu gelu_tanh quick_gelu hard_swish hard_mish",
            "sigmoid tanh hard_sigmoid identity",
        ),
        (
            ACT2FN.__getitem__,
            "gelu gelu_10 gelu_fast gelu_new gelu_python gelu_pytorch_tanh gelu_accurate quick_gelu "
            "hardswish leaky_relu mish relu relu2 relu6 silu swish prelu",
            "linear sigmoid tanh laplace",
        ),
    ],
    ids=["timm", "transformers"],
)
def test_the_libraries_own_classes(lookup, taken, left):
    model = replace_activations(nn.ModuleDict({name: lookup(name) for name in f"{taken} {left}".split()}))
    assert [name for name, module in model.items() if isinstance(module, TanhExp)] == taken.split()


def test_the_relu_of_linear_attention_stays():
    """It keeps a denominator positive. Replaced, it gives gradients of 1e11."""
    with pytest.warns(UserWarning, match="kernel_func alone: it keeps the denominator"):
        model = replace_activations(timm.create_model("efficientvit_b0", num_classes=5))
    left = [name for name, module in model.named_modules() if isinstance(module, nn.ReLU)]
    assert [name.rpartition(".")[2] for name in left] == ["kernel_func"] * 4


def test_timm_feature_hooks_survive():
    model = timm.create_model("legacy_xception", features_only=True).eval()
    x = torch.randn(1, 3, 71, 71)
    with torch.no_grad():
        expected = model(x)
        assert len(expected) == 5
        assert_close(replace_activations(model, match=True)(x), expected, rtol=0, atol=0.02)


def test_a_gate_that_was_split_off_before_a_convolution_learns_per_channel():
    model = timm.create_model("mambaout_femto", depths=(1, 1, 1, 1), dims=(6, 6, 12, 12))
    replace_activations(model, LazyLearnableTanhExp, example_inputs=example_for(model))
    gates = [block.act for stage in model.stages for block in stage.blocks]
    assert [(gate.dim, gate.num_parameters) for gate in gates] == [(-1, 16), (-1, 16), (-1, 32), (-1, 32)]


def test_a_lazy_act_layer_in_a_transformer_warns():
    model = MODELS["timm vit"][0](act_layer=LazyLearnableTanhExp)
    with pytest.warns(UserWarning, match="dim=-1 after a Linear"):
        model(example_for(model))


def test_a_module_that_mamba_never_calls_is_named():
    model = transformers.MambaModel(transformers.MambaConfig(state_size=2, **TEXT))
    with pytest.warns(UserWarning) as caught:
        replace_activations(model, example_inputs=example_for(model))
    assert "did not reach layers.0.mixer.act, layers.1.mixer.act" in str(caught[0].message)
    assert "calls to F.silu in layers.0.mixer, layers.1.mixer" in str(caught[1].message)


def test_whispers_functional_calls_are_reported():
    sizes = {"d_model": 12, "encoder_ffn_dim": 8, "encoder_layers": 1, "num_mel_bins": 2}
    encoder = WhisperEncoder(transformers.WhisperConfig(max_source_positions=4, **sizes))
    with pytest.warns(UserWarning, match="cannot replace the calls to F.gelu in WhisperEncoder$"):
        replace_activations(encoder, example_inputs=torch.randn(1, 2, 8))


def test_a_diffusion_unets_functional_calls_are_reported():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"cross_attention_dim": 4, "attention_head_dim": 2, "norm_num_groups": 2, "layers_per_block": 1}
    model = diffusers.UNet2DConditionModel(block_out_channels=[4], **blocks, **sizes)
    inputs = (torch.randn(1, 4, 4, 4), 1, torch.randn(1, 2, 4))
    with pytest.warns(UserWarning) as caught:
        replace_activations(model, LazyLearnableTanhExp, example_inputs=inputs)
    functional, saving = (str(w.message) for w in caught if "replace_activations" in str(w.message))
    assert "calls to F.gelu in down_blocks.0.attentions.0.transformer_blocks.0.ff.net.0," in functional
    assert "changed UNet2DConditionModel, whose from_pretrained" in saving
    assert model(*inputs).sample.shape == (1, 4, 4, 4)


def test_torchvisions_feature_extractor_gives_the_second_call_of_a_relu():
    """The manual says so."""
    block, x = models.resnet.BasicBlock(2, 2).eval(), torch.randn(1, 2, 3, 3)
    extractor = create_feature_extractor(replace_activations(nn.Sequential(block)), ["0.relu"])
    assert_close(extractor(x)["0.relu"], block(x))


@pytest.mark.parametrize("kind", [LearnableTanhExp, LazyLearnableTanhExp])
@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_mixtral_runs_whichever_experts_are_hit(kind, experts):
    config = transformers.MixtralConfig(
        intermediate_size=16, num_key_value_heads=2, experts_implementation=experts, **TEXT
    )
    model = transformers.MixtralForCausalLM(config)
    typed, tokens = copy.deepcopy(model), example_for(model)
    for layer in typed.model.layers:
        layer.mlp.experts.act_fn = Formula()
    replace_activations(model, kind, example_inputs=tokens)
    for x in (tokens, tokens[:1, :1]):
        assert_close(logits(model, x), logits(typed, x))
    assert [m.num_parameters for m in find(model, LearnableTanhExp)] == [
        1 if kind is LearnableTanhExp else 16
    ] * 2


def test_a_frozen_backbone_stays_frozen():
    model = models.resnet18().requires_grad_(False)
    model.layer4[1].conv2.requires_grad_()
    model.layer4[1].conv1.requires_grad_()
    replace_activations(model, LazyLearnableTanhExp, example_inputs=example_for(model))
    learning = [name for name, p in model.named_parameters() if p.requires_grad and name.endswith("alpha")]
    assert learning == ["layer4.1.relu.0.alpha", "layer4.1.relu.1.alpha"]


@pytest.mark.parametrize("with_example", [False, True])
def test_an_offloaded_model_runs(with_example):
    model = llama().eval()
    tokens = example_for(model)
    expected = logits(replace_activations(copy.deepcopy(model)), tokens)
    pytest.importorskip("accelerate").cpu_offload(model, execution_device=torch.device("cpu"))
    replace_activations(model, LearnableTanhExp, example_inputs=tokens if with_example else None)
    assert_close(logits(model, tokens), expected)
    assert model.lm_head.weight.is_meta


def test_a_relu_checkpoint_lacks_only_the_learned_values():
    model = llama()
    checkpoint = model.state_dict()
    replace_activations(model, LazyLearnableTanhExp, example_inputs=example_for(model))
    missing, unexpected = model.load_state_dict(checkpoint, strict=False)
    assert missing == [f"model.layers.{i}.mlp.act_fn.{name}" for i in range(2) for name in ("alpha", "a")]
    assert not unexpected


def test_a_bfloat16_language_model_trains_with_checkpointing_and_generates(device):
    model = llama().to(device, torch.bfloat16)
    tokens = example_for(model, device)
    scatter_coefficients(replace_activations(model, LazyLearnableTanhExp, example_inputs=tokens))
    alpha = model.model.layers[-1].mlp.act_fn.alpha
    plain = torch.autograd.grad(model(tokens, labels=tokens, use_cache=False).loss, alpha)[0]
    model.gradient_checkpointing_enable()
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    assert alpha.dtype == torch.float32
    assert plain.any()
    assert torch.equal(alpha.grad, plain)
    assert model.eval().generate(tokens, min_new_tokens=2, max_new_tokens=2).shape == (2, 14)
