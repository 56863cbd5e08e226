"""What users saved must open in a new process and in every later release. Never rewrite a fixture."""

import os
import subprocess
import sys

import pytest
import stored
import torch
from networks import find, formula
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from tanhexp_cuda import LearnableTanhExp, from_pretrained, parameter_groups

RELEASES = ["0.1.0", "0.2.0", "0.3.0"]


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


@pytest.mark.parametrize("release", RELEASES[RELEASES.index("0.3.0") :])
def test_a_stored_transformers_model_gives_the_same_output(release):
    folder = stored.FIXTURES / release / "pretrained"
    example, model = torch.load(folder / "example.pt"), from_pretrained(AutoModelForCausalLM, folder)
    assert_close(model(example["input"]).logits, example["output"])
    assert len(find(model, LearnableTanhExp)) == 1


def test_files_saved_now_open_in_a_new_process(tmp_path):
    folder = tmp_path / "saved"
    stored.write(folder)
    script = (
        "import pathlib, stored, torch\n"
        "x = torch.load('example.pt')['input']\n"
        "torch.save([model(x) for model in stored.reopen(pathlib.Path())], 'outputs.pt')"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, check=True)
    assert_close(torch.load(folder / "outputs.pt"), [torch.load(folder / "example.pt")["output"]] * 4)
