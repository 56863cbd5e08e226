"""What users saved must open in a new process and in every later release. Never rewrite a fixture."""

import copy
import importlib
import os
import pickle
import pkgutil
import subprocess
import sys
from functools import partial

import pytest
import stored
import torch
import transformers
from networks import find, formula
from torch.testing import assert_close

import tanhexp_cuda
from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, from_pretrained, parameter_groups

RELEASES = sorted(folder.name for folder in stored.FIXTURES.iterdir())
SINCE_0_3 = [release for release in RELEASES if release not in ("0.1.0", "0.2.0")]
# The names that pickles have gained since the last release. Empty this set when you write the next fixtures.
UNRELEASED = set()
load = partial(torch.load, weights_only=False)


@pytest.mark.parametrize("release", RELEASES)
def test_stored_models_give_the_same_output_and_train(device, release):
    folder = stored.FIXTURES / release
    example = torch.load(folder / "example.pt", map_location=device)
    # On a GPU, float32 convolutions would round to TF32.
    x = example["input"].to(torch.float64 if device == "cuda" else torch.float32)
    for model in stored.reopen(folder):
        model.to(x)
        assert_close(model(x).float(), example["output"])
        model.train()(x).sum().backward()
        coefficients = parameter_groups(model, 0.1)[1]["params"]
        assert [bool(parameter.grad.any()) for parameter in coefficients] == [True] * 10
        for module in find(model, LearnableTanhExp):
            module.reset_parameters()
            assert not module.a.any()
        assert "TanhExp(alpha=0.5, a=0.25, inplace=True)" in repr(model)


@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_lazy_module_is_still_sized_by_its_input(release):
    module = torch.load(stored.FIXTURES / release / "unsized.pt", weights_only=False)
    x = torch.randn(2, 3, 5)
    assert_close(module(x), formula(x, alpha=0.5))
    assert (type(module), module.num_parameters) == (LearnableTanhExp, 5)


@pytest.mark.parametrize("release", SINCE_0_3)
@pytest.mark.parametrize("file", ["model.pt", "fused_model.pt"])
def test_a_stored_per_call_model_keeps_its_callers_and_hooks(release, file):
    folder = stored.FIXTURES / release / "per_call"
    example, model = torch.load(folder / "example.pt"), load(folder / file)
    assert b".py" not in pickle.dumps(model)
    for version in (model, copy.deepcopy(model)):
        for method, expected in [*example["outputs"].items()] * 2:
            assert_close(getattr(version, method)(example["input"]), expected)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_stored_block_with_no_callers_runs_its_forward_and_refuses_other_calls(release):
    block, x = load(stored.FIXTURES / release / "model.pt")[0], torch.randn(2, 4, 6)
    assert_close([block.forward(x), block.forward(x)], [block(x)] * 2)
    with pytest.raises(RuntimeError, match="cannot tell which call this is"):
        block.relu(x)


@pytest.mark.parametrize("release", SINCE_0_3)
@pytest.mark.parametrize("activation", [LearnableTanhExp, LazyLearnableTanhExp])
def test_a_stored_activation_with_two_names_keeps_the_values_that_ran(release, activation):
    folder = stored.FIXTURES / release / "two_names"
    example, model = torch.load(folder / "example.pt"), stored.build_two_names(activation)
    model.load_state_dict(torch.load(folder / f"{activation.__name__}.pt"))
    assert_close(model(example["input"]), example["outputs"][activation.__name__])
    assert_close(load(folder / "model.pt")(example["input"]), example["outputs"]["LazyLearnableTanhExp"])


@pytest.mark.parametrize("release", SINCE_0_3)
@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("pretrained", "AutoModelForCausalLM"),
        ("with_a_head", "AutoModelForMaskedLM"),
        ("composite", "EncoderDecoderModel"),
    ],
)
def test_a_stored_transformers_folder_gives_the_same_output_and_saves_again(tmp_path, release, name, loader):
    folder = stored.FIXTURES / release / name
    example = torch.load(folder / "example.pt")
    inputs = example["input"] if isinstance(example["input"], dict) else {"input_ids": example["input"]}
    for source, target in ((folder, tmp_path / "first"), (tmp_path / "first", tmp_path / "second")):
        model = from_pretrained(getattr(transformers, loader), source)
        assert_close(model(**inputs).logits, example["output"])
        model.save_pretrained(target)


@pytest.mark.parametrize("release", SINCE_0_3)
def test_a_stored_folder_loads_without_its_head(release):
    model = from_pretrained(transformers.AutoModel, stored.FIXTURES / release / "with_a_head")
    assert len(find(model, LearnableTanhExp)) == 1


@pytest.mark.parametrize("release", SINCE_0_3)
def test_a_pickled_transformers_model_runs_and_saves(tmp_path, release):
    folder = stored.FIXTURES / release / "autoencoder"
    example, pickled = torch.load(folder / "example.pt"), load(folder / "model.pt")
    x, kind = example["input"], type(pickled)
    pickle.loads(pickle.dumps(pickled)).save_pretrained(tmp_path)
    for model in (pickled, from_pretrained(kind, folder), from_pretrained(kind, tmp_path)):
        assert_close((model(x), model.decode(x)), (example["output"], example["decoded"]))
    unsized = load(folder / "unsized.pt")
    assert_close(unsized(x), example["unsized"])
    unsized.save_pretrained(tmp_path)
    assert_close(from_pretrained(kind, tmp_path)(x), example["unsized"])


def names_in(folder):
    """The package's classes and functions that the pickles in `folder` name, without running them."""
    allowed = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        found = map(torch.serialization.get_unsafe_globals_in_checkpoint, folder.rglob("*.pt"))
        return {name for names in found for name in names if name.startswith("tanhexp_cuda.")}
    finally:
        torch.serialization.add_safe_globals(allowed)


def classes_that_a_model_can_hold():
    """The exported classes, and those in each file that says it has a stored format, bar base classes."""
    for found in pkgutil.walk_packages(tanhexp_cuda.__path__, "tanhexp_cuda."):
        file = importlib.import_module(found.name)
        for name, kind in vars(file).items():
            if isinstance(kind, type) and kind.__module__ == found.name:
                is_base = any(sub.__module__.startswith("tanhexp_cuda.") for sub in type.__subclasses__(kind))
                can_be_held = name in tanhexp_cuda.__all__ or "stored format" in (file.__doc__ or "")
                if can_be_held and not is_base and not name.startswith("_"):
                    yield f"{found.name}.{name}"


def test_every_name_that_a_pickle_can_hold_has_a_fixture_and_still_exists(tmp_path):
    stored.write_all(tmp_path / "now")
    released = names_in(stored.FIXTURES)
    assert {*names_in(tmp_path / "now"), *classes_that_a_model_can_hold()} - released == UNRELEASED
    for name in released:
        file, _, attribute = name.rpartition(".")
        assert callable(getattr(importlib.import_module(file), attribute))


def run_in_a_new_process(script, folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=folder, env=environment, check=True)


@pytest.mark.slow
def test_files_saved_now_open_in_a_new_process(tmp_path):
    folder = tmp_path / "saved"
    stored.write(folder)
    script = (
        "import pathlib, stored, torch\n"
        "x = torch.load('example.pt')['input']\n"
        "torch.save([model(x) for model in stored.reopen(pathlib.Path())], 'outputs.pt')"
    )
    run_in_a_new_process(script, folder)
    assert_close(torch.load(folder / "outputs.pt"), [torch.load(folder / "example.pt")["output"]] * 4)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.3.0", "now"])
def test_a_process_that_only_unpickles_a_transformers_model_saves_it_whole(tmp_path, release):
    stored.write_all(tmp_path / "now")
    file = (tmp_path if release == "now" else stored.FIXTURES) / release / "autoencoder/model.pt"
    script = (
        "import sys, torch\n"
        "model = torch.load(sys.argv[1], weights_only=False)\n"
        "model.last.negative_slope = 0.125\n"
        "model.save_pretrained('edited')"
    )
    run_in_a_new_process(script, tmp_path, file)
    assert from_pretrained(type(load(file)), tmp_path / "edited").last.negative_slope == 0.125
