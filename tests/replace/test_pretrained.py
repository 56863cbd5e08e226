"""A converted transformers model comes back from its files as the same model, or not at all."""

import copy
import gc
import json
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers
from huggingface_hub import PyTorchModelHubMixin
from language_models import bert, example_for, gpt2, llama, logits
from networks import Formula, find, scatter_coefficients
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM

from tanhexp_cuda import (
    LazyLearnableTanhExp,
    LearnableTanhExp,
    TanhExp,
    from_pretrained,
    fuse,
    replace_activations,
)

pytestmark = pytest.mark.filterwarnings("error:(replace_activations|tanhexp_cuda)")


def per_channel(model):
    return replace_activations(model, LazyLearnableTanhExp, example_inputs=example_for(model))


def assert_comes_back(model, folder, model_class=None, x=None, **options):
    x = example_for(model) if x is None else x
    expected = logits(model.eval(), x)
    scattered = logits(scatter_coefficients(model), x)
    model.save_pretrained(folder, **options)
    restored = from_pretrained(model_class or type(model), folder)
    assert type(restored).__name__ == type(model).__name__
    assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(logits(restored, x), scattered if find(model, LearnableTanhExp) else expected)
    return restored


CONVERSIONS = {
    "fixed": partial(replace_activations, activation=partial(TanhExp, alpha=1.7)),
    "per channel": per_channel,
    "alpha alone": partial(replace_activations, activation=partial(LearnableTanhExp, learn="alpha", a=0.25)),
    "sized later": partial(replace_activations, activation=partial(LazyLearnableTanhExp, dim=-1)),
    "alternating": partial(replace_activations, activation=[TanhExp, partial(nn.LeakyReLU, 0.5)]),
    "with constants": partial(replace_activations, activation=[nn.ReLU6, partial(nn.Threshold, 0.01, 1.0)]),
    "the base model": lambda model: replace_activations(model.base_model),
    "one part": lambda model: replace_activations(model.transformer.h[1].mlp, LearnableTanhExp),
    "twice": lambda model: replace_activations(replace_activations(model, exclude="*.0"), LearnableTanhExp),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_save_and_load(tmp_path, name):
    model = gpt2()
    CONVERSIONS[name](model)
    restored = assert_comes_back(model, tmp_path / "first", AutoModelForCausalLM)
    assert type(restored) is transformers.GPT2LMHeadModel
    assert_comes_back(restored, tmp_path / "second")
    for model_class in (AutoModelForCausalLM, transformers.GPT2Model):
        with pytest.raises(ValueError, match=r"load it with tanhexp_cuda\.from_pretrained"):
            model_class.from_pretrained(tmp_path / "second")


@pytest.mark.slow
def test_a_process_without_the_package_is_told_its_name(tmp_path):
    replace_activations(gpt2()).save_pretrained(tmp_path)
    script = "import transformers; transformers.GPT2LMHeadModel.from_pretrained('.')"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode
    assert "tanhexp_cuda.from_pretrained" in result.stderr


def test_shards_of_a_bfloat16_model_keep_float32_values(tmp_path):
    restored = assert_comes_back(per_channel(llama().bfloat16()), tmp_path, max_shard_size=500)
    assert (restored.dtype, restored.model.layers[0].mlp.act_fn.alpha.dtype) == (
        torch.bfloat16,
        torch.float32,
    )


def test_under_another_head(tmp_path):
    model = scatter_coefficients(per_channel(bert())).eval()
    model.save_pretrained(tmp_path)
    x = example_for(model)
    classifier = from_pretrained(transformers.AutoModelForSequenceClassification, tmp_path, num_labels=3)
    assert classifier(x).logits.shape == (2, 3)
    for base in (classifier.bert, from_pretrained(AutoModel, tmp_path)):
        assert_close(base(x).last_hidden_state, model.bert(x).last_hidden_state)


def test_a_module_for_each_call_and_a_fused_model(tmp_path):
    config = transformers.MobileNetV2Config(depth_multiplier=0.1, hidden_act="relu", num_labels=2)
    model, x = transformers.MobileNetV2ForImageClassification(config), torch.randn(2, 3, 8, 8)
    assert_comes_back(fuse(replace_activations(model, LearnableTanhExp)), tmp_path / "fused", x=x)

    sizes = {"hidden_sizes": [4], "depths": [1], "embedding_size": 4}
    model = Twice(transformers.ResNetConfig(**sizes))
    replace_activations(model, LazyLearnableTanhExp, example_inputs=torch.ones(2, 4))
    assert len(assert_comes_back(model, tmp_path / "twice", x=torch.randn(2, 4)).relu) == 2


class Twice(transformers.PreTrainedModel):
    config_class = transformers.ResNetConfig

    def __init__(self, config):
        super().__init__(config)
        self.first, self.second, self.relu = nn.Linear(4, 3), nn.Linear(3, 5), nn.ReLU()
        self.post_init()

    def forward(self, x):
        return self.relu(self.second(self.relu(self.first(x))))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_as_the_original_does(tmp_path, duplicate):
    assert_comes_back(duplicate(per_channel(gpt2())), tmp_path)


def test_another_model_with_the_same_config_is_not_marked(tmp_path):
    model = gpt2()
    other = type(model)(model.config)
    replace_activations(model)
    assert model.config is model.transformer.config
    assert not find(assert_comes_back(other, tmp_path), TanhExp)
    assert "tanhexp" not in json.dumps(json.loads((tmp_path / "config.json").read_text()))


@pytest.mark.parametrize("name", ["fixed", "per channel", "the base model"])
def test_a_config_that_is_saved_apart_from_the_weights(tmp_path, name):
    model = gpt2().eval()
    CONVERSIONS[name](model)
    scatter_coefficients(model).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    x = example_for(model)
    assert_close(logits(from_pretrained(type(model), tmp_path), x), logits(model, x), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"load it with tanhexp_cuda\.from_pretrained"):
        type(model).from_pretrained(tmp_path)


def test_a_config_that_the_caller_gives(tmp_path):
    original = gpt2()
    model = scatter_coefficients(per_channel(copy.deepcopy(original))).eval()
    model.save_pretrained(tmp_path)
    x = example_for(model)
    for config in (original.config, model.config, str(tmp_path)):
        restored, info = from_pretrained(type(model), tmp_path, config=config, output_loading_info=True)
        assert_close(logits(restored, x), logits(model, x))
        assert not info["unexpected_keys"]
    original.save_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    restored = from_pretrained(AutoModelForCausalLM, tmp_path, config=original.config)
    assert_close(logits(restored, x), logits(original.eval(), x))


def test_a_model_that_was_built_from_a_converted_config_is_saved_as_it_is(tmp_path):
    model = assert_comes_back(per_channel(gpt2()), tmp_path)
    assert not find(assert_comes_back(type(model)(model.config), tmp_path), LearnableTanhExp)
    assert "tanhexp" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize(
    "edit",
    [
        lambda layers: setattr(layers[0].mlp.act, "alpha", 30.0),
        lambda layers: setattr(layers[0].mlp, "act", nn.Tanh()),
        lambda layers: setattr(layers[0].mlp, "act", copy.deepcopy(layers[1].mlp.act)),
        lambda layers: setattr(layers[1].mlp, "act", LearnableTanhExp(12, dim=-1)),
    ],
    ids=["a value", "another class", "the old class", "another site"],
)
def test_an_edit_by_hand_needs_only_one_save(tmp_path, edit):
    model = replace_activations(gpt2(), exclude="*.1")
    model.save_pretrained(tmp_path)
    edit(model.transformer.h)
    assert repr(assert_comes_back(model, tmp_path).transformer.h) == repr(model.transformer.h)


def test_a_wrapped_and_sharded_model_is_described_by_its_whole_state(tmp_path):
    model = scatter_coefficients(per_channel(gpt2())).eval()
    x, state = example_for(model), copy.deepcopy(model.state_dict())
    expected, layers = logits(model, x), model.transformer.h
    layers[0].mlp.act.alpha.data = torch.empty(0)  # as DeepSpeed's stage 3 leaves it
    layers[0] = checkpoint_wrapper(layers[0])
    model.save_pretrained(tmp_path, state_dict=state)
    assert_close(logits(from_pretrained(type(model), tmp_path), x), expected)


class WithTorchLayers(transformers.PreTrainedModel):
    """The head and the base model both have a module named `act`, and the head has one of ours already."""

    config_class, base_model_prefix = transformers.ResNetConfig, "base"

    def __init__(self, config):
        super().__init__(config)
        self.base = nn.Sequential()
        self.base.act, self.base.layer = nn.ReLU(), nn.TransformerEncoderLayer(4, 1, 4, batch_first=True)
        self.act, self.own = nn.GELU(), TanhExp(alpha=2.0)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        self.second_name = self.layers[1]
        self.post_init()

    def forward(self, x):
        return self.own(self.layers(self.act(self.base(x))))


@pytest.mark.parametrize(
    ("activation", "exclude"), [(TanhExp, ()), (LearnableTanhExp, "act"), (LearnableTanhExp, "base.act")]
)
def test_sites_that_a_path_alone_would_confuse(tmp_path, activation, exclude):
    model, x = WithTorchLayers(transformers.ResNetConfig()), torch.randn(2, 3, 4)
    replace_activations(model, activation, exclude=exclude, example_inputs=x)
    with torch.no_grad():
        assert_comes_back(model, tmp_path, x=x)


def test_values_that_transformers_would_confuse_are_refused(tmp_path):
    replace_activations(WithTorchLayers(transformers.ResNetConfig()), LearnableTanhExp).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match="would swap the values of act"):
        from_pretrained(WithTorchLayers, tmp_path)


def test_a_class_that_builds_our_modules_itself_loads_as_usual(tmp_path):
    replace_activations(gpt2())
    WithTorchLayers(transformers.ResNetConfig()).save_pretrained(tmp_path)
    assert WithTorchLayers.from_pretrained(tmp_path).own.alpha == 2


def test_another_model_pays_nothing_for_transformers(tmp_path, monkeypatch):
    monkeypatch.delattr(gc, "get_objects")
    model = replace_activations(nn.Sequential(nn.ReLU()))
    torch.save(model, tmp_path / "model.pt")
    with torch.serialization.safe_globals([nn.Sequential, TanhExp]):
        assert type(torch.load(tmp_path / "model.pt")[0]) is TanhExp


def test_what_cannot_be_rebuilt_is_refused(tmp_path):
    replace_activations(gpt2(), Formula).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"tanhexp_cuda cannot rebuild networks\.Formula"):
        from_pretrained(AutoModelForCausalLM, tmp_path)
    with pytest.raises(TypeError, match="loader must have"):
        from_pretrained(tmp_path, AutoModelForCausalLM)


def test_converting_a_peft_model_names_the_cure():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear"))
    with pytest.warns(UserWarning, match="convert the base model first.*modules_to_save") as caught:
        replace_activations(model, LearnableTanhExp)
    assert len(caught) == 1


def test_another_librarys_from_pretrained_gets_a_warning():
    class Published(nn.Sequential, PyTorchModelHubMixin):
        pass

    with pytest.warns(UserWarning, match="changed Published, whose from_pretrained will bring"):
        replace_activations(Published(nn.ReLU()))
