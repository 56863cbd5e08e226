"""`from_pretrained` runs any loader unchanged, and gives the saved activations or an error."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import stored
import torch
import transformers
from language_models import TEXT, bert, example_for, gpt2, logits
from networks import find, scatter_coefficients
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from tanhexp_cuda import LearnableTanhExp, TanhExp, from_pretrained, replace_activations

pytestmark = pytest.mark.filterwarnings("error:(replace_activations|tanhexp_cuda)")
REFUSED = r"load it with tanhexp_cuda\.from_pretrained"
STEEP = partial(TanhExp, alpha=3.0, a=0.5)


def saved(model, folder, activation=LearnableTanhExp, **options):
    scatter_coefficients(replace_activations(model, activation, **options)).eval().save_pretrained(folder)
    return model


def save_tokenizer(folder):
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?").save_pretrained(folder)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def assert_same_logits(restored, model):
    x = example_for(model)
    assert_close(logits(restored, x), logits(model, x), rtol=0, atol=0)


def test_every_argument_reaches_the_loader_untouched(tmp_path):
    options = {"revision": "old", "code_revision": "older", "token": object(), "trust_remote_code": True}
    assert from_pretrained(lambda *args, **kwargs: (args, kwargs), tmp_path, 1, **options) == (
        (tmp_path, 1),
        options,
    )
    saved(gpt2(), tmp_path)
    for name in ("eager", "sdpa"):
        model = from_pretrained(AutoModelForCausalLM, tmp_path, attn_implementation=name)
        assert model.config._attn_implementation == name


REMOTE_CODE = """
import transformers
{statement}

class Config(transformers.GPT2Config):
    model_type = "remote"

class Model(transformers.GPT2LMHeadModel):
    config_class = Config
"""


@pytest.mark.parametrize("option", ["revision", "code_revision"])
def test_only_the_pinned_remote_code_runs(tmp_path, monkeypatch, option):
    """The repository lies in a download cache of our own, with two commits."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "code"))
    monkeypatch.syspath_prepend(tmp_path / "code")
    repository, old, new = tmp_path / f"models--someone--{option}", "a" * 40, "b" * 40
    model = saved(gpt2(), tmp_path / "model")
    classes = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    edit_config(tmp_path / "model", lambda config: config.update(model_type="remote", auto_map=classes))
    for commit, statement in ((old, ""), (new, "raise AssertionError('the code at main ran')")):
        folder = shutil.copytree(tmp_path / "model", repository / "snapshots" / commit)
        (folder / "remote.py").write_text(REMOTE_CODE.format(statement=statement))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(new)
    options = {option: old, "cache_dir": tmp_path, "local_files_only": True, "trust_remote_code": True}
    restored = from_pretrained(AutoModelForCausalLM, f"someone/{option}", **options)
    assert old in type(restored).__module__
    assert_same_logits(restored, model)


def test_a_pipeline(tmp_path):
    model = saved(gpt2(), tmp_path)
    save_tokenizer(tmp_path)
    load = partial(transformers.pipeline, "text-generation", device="cpu")
    with pytest.raises(ValueError, match=REFUSED):
        load(str(tmp_path))
    assert_same_logits(from_pretrained(load, str(tmp_path)).model, model)


@pytest.mark.slow
def test_a_sentence_transformer(tmp_path):
    load = partial(pytest.importorskip("sentence_transformers").SentenceTransformer, device="cpu")
    model = saved(bert().bert, tmp_path / "first")
    save_tokenizer(tmp_path / "first")
    expected = model(torch.tensor([[1, 2]])).last_hidden_state.mean(1)
    from_pretrained(load, str(tmp_path / "first")).save(str(tmp_path / "second"), create_model_card=False)
    assert_close(
        from_pretrained(load, str(tmp_path / "second")).encode(["a b"], convert_to_tensor=True), expected
    )


def test_an_adapters_folder(tmp_path):
    peft = pytest.importorskip("peft")
    saved(gpt2(), tmp_path / "base")
    options = {"fan_in_fan_out": True, "init_lora_weights": False, "modules_to_save": ["act"]}
    config = peft.LoraConfig(target_modules=["c_attn"], task_type="CAUSAL_LM", **options)
    tuned = peft.get_peft_model(from_pretrained(AutoModelForCausalLM, tmp_path / "base"), config)
    for name, parameter in tuned.named_parameters():
        parameter.data += 0.5 * ("modules_to_save" in name)
    tuned.eval().save_pretrained(tmp_path / "adapter")
    x = torch.randint(32, (2, 5))
    for loader in (AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        assert_close(logits(from_pretrained(loader, str(tmp_path / "adapter")), x), logits(tuned, x))


@pytest.mark.parametrize("activation", [STEEP, LearnableTanhExp])
def test_the_text_model_of_a_multimodal_folder(tmp_path, activation):
    text = {"intermediate_size": 4, "num_key_value_heads": 2, "layer_types": ["full_attention"] * 2, **TEXT}
    vision = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "out_hidden_size": 8}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    model = saved(transformers.Qwen3_5ForConditionalGeneration(config), tmp_path, activation)
    with pytest.raises(ValueError, match=REFUSED):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    x = example_for(model)
    for loader, sites in ((AutoModelForCausalLM, 2), (transformers.AutoModelForImageTextToText, 4)):
        restored = from_pretrained(loader, tmp_path)
        assert len(find(restored, TanhExp | LearnableTanhExp)) == sites
        assert_close(restored(x, use_cache=False).logits, model(x, use_cache=False).logits)


def test_a_model_that_is_composed_of_converted_parts(tmp_path):
    config = transformers.BertConfig(is_decoder=True, add_cross_attention=True, intermediate_size=4, **TEXT)
    model = transformers.EncoderDecoderModel(
        encoder=replace_activations(bert().bert, STEEP),
        decoder=scatter_coefficients(
            replace_activations(transformers.BertLMHeadModel(config), LearnableTanhExp)
        ),
    ).eval()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=REFUSED):
        type(model).from_pretrained(tmp_path)
    restored, x = from_pretrained(type(model), tmp_path), example_for(model)
    assert (len(find(restored, TanhExp)), len(find(restored, LearnableTanhExp))) == (2, 3)
    assert_close(restored(x, decoder_input_ids=x).logits, model(x, decoder_input_ids=x).logits)


def test_a_class_may_lack_a_whole_part_of_the_base_model(tmp_path):
    """T5 also gives its encoder and decoder copies of the whole model's config."""
    config = transformers.T5Config(vocab_size=32, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2)
    model = saved(transformers.T5ForConditionalGeneration(config), tmp_path)
    x = example_for(model)
    assert_close(from_pretrained(transformers.T5EncoderModel, tmp_path)(x)[0], model.encoder(x)[0])
    assert_close(
        from_pretrained(type(model), tmp_path)(x, decoder_input_ids=x).logits,
        model(x, decoder_input_ids=x).logits,
    )


@pytest.mark.parametrize("activation", [STEEP, LearnableTanhExp])
def test_a_model_may_be_loaded_with_fewer_layers(tmp_path, activation):
    model = saved(gpt2(), tmp_path, activation)
    del model.transformer.h[1]
    assert_same_logits(from_pretrained(AutoModelForCausalLM, tmp_path, n_layer=1), model)


def test_a_renamed_part_is_not_taken_for_one_that_the_class_lacks(tmp_path):
    def rename(config):
        config["tanhexp_cuda"] = {k.replace("pooler.", "pool."): v for k, v in config["tanhexp_cuda"].items()}

    model = transformers.BertForPreTraining(bert().config)
    saved(model, tmp_path, STEEP, targets=[nn.Tanh, type(model.cls.predictions.transform.transform_act_fn)])
    edit_config(tmp_path, rename)
    with pytest.raises(ValueError, match=r"has no module pool\.activation"):
        from_pretrained(AutoModel, tmp_path)


def test_a_class_may_lack_the_only_part_that_was_converted_if_that_is_a_head(tmp_path):
    saved(bert(), tmp_path, STEEP, exclude="bert")
    assert not find(from_pretrained(AutoModel, tmp_path), TanhExp)
    assert len(find(from_pretrained(transformers.BertForPreTraining, tmp_path), TanhExp)) == 1


@pytest.mark.parametrize(
    ("old", "new", "loaders"),
    [
        ("layer.1.intermediate", "layer.1.mlp", ["BertForMaskedLM", "AutoModel"]),
        ("encoder.", "stages.", ["BertForMaskedLM", "AutoModel"]),
        ("cls.", "head.", ["BertForMaskedLM"]),
    ],
)
def test_a_path_that_the_model_lacks_is_named(tmp_path, old, new, loaders):
    def rename(config):
        config["tanhexp_cuda"] = {k.replace(old, new): v for k, v in config["tanhexp_cuda"].items()}

    saved(bert(), tmp_path, STEEP)
    edit_config(tmp_path, rename)
    for loader in loaders:
        with pytest.raises(ValueError, match=rf"has no module \S*{new}"):
            from_pretrained(getattr(transformers, loader), tmp_path)


@pytest.mark.parametrize("loader", ["AutoModelForSemanticSegmentation", "AutoModel"])
def test_a_segformer_from_before_transformers_renamed_its_modules(loader):
    with pytest.raises(ValueError, match=r"has no module (encoder\.block\.0\.0\.mlp|decode_head)"):
        from_pretrained(getattr(transformers, loader), stored.FIXTURES / "0.3.0/renamed")


@pytest.mark.parametrize(
    "description",
    [
        {"class": "MultiheadAttention", "embed_dim": 8000, "num_heads": 1},
        {"class": "PReLU"},
        {"class": "LearnableTanhExp", "device": "cpu"},
        {"class": "ReLU", "unknown": 1},
        {
            "class": "PerCall",
            "block": "",
            "callers": [],
            "only_forward": False,
            "calls": [{"class": "PReLU"}],
        },
        {},
    ],
)
def test_only_the_classes_and_keys_that_we_write_are_built(tmp_path, description):
    saved(gpt2(), tmp_path)
    edit_config(tmp_path, lambda config: config["tanhexp_cuda"].update({"h.0.mlp.act": description}))
    with pytest.raises(ValueError, match="tanhexp_cuda cannot rebuild"):
        from_pretrained(AutoModelForCausalLM, tmp_path)


@pytest.mark.parametrize(
    ("activation", "size", "options"),
    [(STEEP, 1, {}), (LearnableTanhExp, 2**50, {}), (LearnableTanhExp, 2, {"ignore_mismatched_sizes": True})],
)
def test_described_values_that_the_weights_lack_are_refused(tmp_path, activation, size, options):
    saved(gpt2(), tmp_path, activation)
    description = {"class": "LearnableTanhExp", "learn": ["a"], "num_parameters": size}
    edit_config(tmp_path, lambda config: config["tanhexp_cuda"].update({"h.0.mlp.act": description}))
    with pytest.raises(ValueError, match=r"the weights lack transformer\.h\.0\.mlp\.act\.a"):
        from_pretrained(AutoModelForCausalLM, tmp_path, **options)


def test_a_loader_that_only_reads_the_config_is_refused(tmp_path):
    saved(gpt2(), tmp_path, STEEP)
    with pytest.raises(ValueError, match="with its old activations"):
        from_pretrained(lambda path: AutoModel.from_config(AutoConfig.from_pretrained(path)), tmp_path)


def test_other_threads_and_later_calls_load_as_usual(tmp_path):
    def load(path):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(AutoModel.from_pretrained, path).result()

    saved(gpt2(), tmp_path, STEEP)
    for attempt in (partial(from_pretrained, load), AutoModel.from_pretrained):
        with pytest.raises(ValueError, match=REFUSED):
            attempt(tmp_path)


@pytest.mark.parametrize("version", ["4.57.1", "5.5.4"])
def test_an_old_transformers_is_refused_with_the_model_unchanged(tmp_path, monkeypatch, version):
    model, partly_converted = gpt2(), gpt2()
    replace_activations(partly_converted.transformer.h[0])
    monkeypatch.setattr("transformers.__version__", version)
    modules, config = list(model.modules()), dict(vars(model.config))
    for call in (
        partial(replace_activations, model),
        partial(replace_activations, model.transformer.h[0].mlp),
        partial(from_pretrained, AutoModel, tmp_path),
        partial(partly_converted.save_pretrained, tmp_path),
    ):
        with pytest.raises(RuntimeError, match=f"needs transformers 5.6 or newer .* found {version}"):
            call()
    assert (list(model.modules()), vars(model.config), list(tmp_path.iterdir())) == (modules, config, [])
    assert type(replace_activations(nn.Sequential(nn.ReLU()))[0]) is TanhExp
