"""The manual's pages on the API and on converting say what the package does."""

import inspect
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import matplotlib
import pytest
import torch
from manual import code_blocks
from PIL import Image

import tanhexp_cuda


def run(blocks):
    names = {"__name__": __name__}
    exec(compile("\n".join(blocks), "<the manual>", "exec"), names)
    return names


@pytest.mark.slow
@pytest.mark.filterwarnings("error:replace_activations")
def test_the_converting_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    # Inductor would spend minutes on the models' own layers; other tests run it on ours.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        page = run(code_blocks("converting.md", "python"))
    assert page["accuracy"] > 0.8
    # Every value that the page learns must matter.
    restored, x = page["restored"], page["x"]
    learned = tanhexp_cuda.parameter_groups(restored, 0)[1]["params"]
    assert {name.rpartition(".")[2] for name, p in restored.named_parameters() if p in set(learned)} == {"a"}
    with torch.no_grad():
        for values in learned:
            values.zero_()
        assert (restored(x) - page["expected"]).norm() > 0.05 * page["expected"].norm()
    assert {"curves.png", "resnet.pt", "resnet.pt2", "resnet.onnx"} <= {p.name for p in tmp_path.iterdir()}
    (shown,) = code_blocks("converting.md", "text")
    assert set(shown.splitlines()) - {"..."} <= set(capsys.readouterr().out.splitlines())


@pytest.mark.slow
@pytest.mark.filterwarnings("error:replace_activations")
def test_the_transformers_and_peft_recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = run(code_blocks("libraries.md", "python")[:2])
    base, adapted = (page[name].transformer.h[0].mlp.act.alpha for name in ("restored", "reloaded"))
    assert (base != 1.7).any()
    assert (adapted != base).any()


# Runs after the recipe. Each later run is stopped as its training starts, to look at what it would train.
AFTER_THE_YOLO_RECIPE = """
import pytest, torch

def learned(model):
    return {name: p.detach() for name, p in model.named_parameters() if name.endswith((".alpha", ".act.a"))}

def started(file, **options):
    def stop(trainer):
        raise InterruptedError(trainer)

    later = YOLO(file)
    later.add_callback("on_train_start", stop)
    with pytest.raises(InterruptedError) as caught:
        later.train(**options)
    return caught.value.args[0]

assert len(trained("images/0.png")) == 1
interrupted = yolo.trainer.wdir / "epoch0.pt"
resuming, continuing = {"resume": True}, {"data": "data.yaml", "imgsz": 64, "optimizer": "MuSGD"}
for file, options in ((interrupted, resuming), (yolo.trainer.best, continuing)):
    checkpoint = torch.load(file, weights_only=False)
    saved = learned(checkpoint["ema"] or checkpoint["model"])
    for values in saved.values():
        values += 0.25  # Two epochs on four images hardly move them.
    torch.save(checkpoint, file)
    trainer = started(file, trainer=TanhExpTrainer, **options)
    assert not any(isinstance(module, torch.nn.SiLU) for module in trainer.model.modules())
    assert len(saved) > 100
    torch.testing.assert_close(learned(trainer.model), saved, check_dtype=False)
    decay = {p: group["weight_decay"] for group in trainer.optimizer.param_groups for p in group["params"]}
    assert {decay[trainer.model.get_parameter(name)] for name in saved} == {0}
with pytest.raises(ValueError, match="parameter group"):
    started(interrupted, resume=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ultralytics"), reason="needs ultralytics")
def test_the_yolo_recipe(tmp_path):
    """In a process of its own, because importing ultralytics patches torch and other libraries."""
    for folder in ("images", "labels", "settings/Ultralytics"):
        (tmp_path / folder).mkdir(parents=True)
    for index in range(4):
        image = Image.new("RGB", (64, 64))
        image.paste("white", (16, 16, 48, 48))
        image.save(tmp_path / f"images/{index}.png")
        (tmp_path / f"labels/{index}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [square]\n")
    # Without a font there, ultralytics would download one.
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    (tmp_path / "settings/Ultralytics/Arial.ttf").write_bytes(font.read_bytes())
    script = [
        "from ultralytics.cfg import DEFAULT_CFG, DEFAULT_CFG_DICT",
        "quick = {'plots': False, 'amp': False, 'device': 'cpu', 'project': 'runs', 'save_period': 1}",
        "DEFAULT_CFG_DICT.update(quick), vars(DEFAULT_CFG).update(quick)",
        code_blocks("libraries.md", "python")[2],
        AFTER_THE_YOLO_RECIPE,
    ]
    offline = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(tmp_path / "settings")}
    environment = {**os.environ, **offline, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    subprocess.run([sys.executable, "-c", "\n".join(script)], cwd=tmp_path, env=environment, check=True)


def test_the_api_page_has_every_public_signature():
    def written(name):
        signature = inspect.signature(getattr(tanhexp_cuda, name))
        parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return name + str(inspect.Signature(parameters)).replace(repr(tanhexp_cuda.TanhExp), "TanhExp")

    documented = "".join(code_blocks("api.md", "text")).splitlines()
    assert sorted(documented) == sorted(map(written, tanhexp_cuda.__all__))
