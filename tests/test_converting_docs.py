"""The manual's pages on the API and on converting say what the package does."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import tanhexp_cuda

DOCS = Path(__file__).parents[1] / "docs"


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("error:.*(replace_activations|example_inputs)")
def test_the_converting_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = {"__name__": __name__}
    code = compile("\n".join(code_blocks("converting.md", "python")), "<converting.md>", "exec")
    # Inductor would spend minutes on the models' own layers; other tests run it on ours.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        exec(code, page)
    for trained in (page["model"].layer1[0].relu[1], page["restored"].model.layers[0].mlp.act_fn):
        assert (trained.alpha != 1).any()
    assert {"resnet.pt", "resnet.pt2", "resnet.onnx", "llama"} <= {path.name for path in tmp_path.iterdir()}


def test_the_api_page_has_every_public_signature():
    def written(name):
        signature = inspect.signature(getattr(tanhexp_cuda, name))
        parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return name + str(inspect.Signature(parameters)).replace(repr(tanhexp_cuda.TanhExp), "TanhExp")

    documented = "".join(code_blocks("api.md", "text")).splitlines()
    assert sorted(documented) == sorted(map(written, tanhexp_cuda.__all__))
