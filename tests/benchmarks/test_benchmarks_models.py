"""The benchmarks of whole models run the variants that they name. No test judges speed."""

from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from benchmarks import exported, models
from benchmarks.support import networks
from tanhexp_cuda.bench import check, timing


@pytest.fixture(autouse=True)
def _one_step_for_each_timing(monkeypatch):
    def wall_times(jobs, device, *_, **__):
        return {name: timing.Timing(timing.elapsed(job.run, device)) for name, job in jobs.items()}

    monkeypatch.setattr(timing, "wall_times", wall_times)
    monkeypatch.setattr(timing, "keep_freed_memory", lambda: None)


@pytest.fixture
def run(device, tmp_path):
    def run(options):
        path = tmp_path / "models.csv"
        models.main([*options.split(), "--device", device, "--dtype", "float32", "--csv", str(path)])
        return pd.read_csv(path)

    return run


def test_variants_agree_in_both_layouts(run, tmp_path, capsys):
    options = f"--model lenet --mode eager --batch-size 8 --variant {' '.join(networks.VARIANTS)}"
    rows = run(f"{options} --plot {tmp_path}/plot.png")
    assert set(rows.variant) == set(networks.VARIANTS) - {"budget"} and set(rows.layout) == set(
        models.LAYOUTS
    )
    losses = rows[rows.variant != "native"].first_loss
    assert losses.max() - losses.min() < 2e-3
    held = rows.pivot(index="layout", columns="variant", values="held_bytes")
    assert (held.formula > held.ours).all() and (held.fused > held.checkpointed).all()
    assert (held.fused > held.recomputing).all()
    assert "held over native" in capsys.readouterr().out and (tmp_path / "plot.png").stat().st_size > 0


@pytest.mark.parametrize("layout", models.LAYOUTS)
def test_the_layout_reaches_the_batch_and_the_weights(layout):
    step = models.make_step(models.Run("lenet", 2, "float32", layout, "training", "eager"), "fused", "cpu")
    (x,), _ = step.arguments()
    assert x.is_contiguous() == step.model[0].weight.is_contiguous() == (layout == "contiguous")


def test_the_host_bound_models_train_and_infer(run):
    options = (
        "--mode eager --task training inference --variant native fused recomputing --layout channels_last"
    )
    rows = run(f"--model tiny_bottlenecks tiny_linears {options}")
    assert rows.groupby(["task", "layout"]).size().to_dict() == {
        (task, layout): count
        for task, count in (("training", 3), ("inference", 2))
        for layout in models.LAYOUTS
    }
    assert set(rows.batch) == {2} and rows.milliseconds.notna().all()


@pytest.mark.slow
def test_the_budget_is_compiled_apart_and_holds_less(run, monkeypatch):
    def two_blocks():
        blocks = [networks.UNetBlock(32, 32) for _ in range(2)]
        return torch.nn.Sequential(*blocks, torch.nn.Flatten())

    monkeypatch.setitem(networks.NETWORKS, "unet", networks.Network(two_blocks, (32, 8, 8), "UNetBlock"))
    options = (
        "--mode compiled --compile-backend aot_eager_decomp_partition --layout contiguous --batch-size 2"
    )
    held = run(f"--model unet --variant fused budget {options}").set_index("variant").held_bytes
    assert held.budget < held.fused


@pytest.mark.slow
@pytest.mark.parametrize("name", networks.NETWORKS)
def test_each_network_has_the_block_that_it_names(name):
    with torch.device("meta"):
        model = networks.make_variant(name, "checkpointed", None)
    assert any(isinstance(module, networks.Checkpointed) for module in model.modules())


def test_a_variant_that_runs_out_of_memory_is_reported(run, monkeypatch, capsys):
    monkeypatch.setattr(networks, "with_typed_formula", lambda model: torch.empty(2**60))
    rows = run("--model tiny_linears --mode eager --variant native formula")
    assert list(rows.note.fillna("")) == ["", "out of memory"]
    assert "eager formula: out of memory" in capsys.readouterr().out


def test_a_variant_that_fails_fails_the_command(run, monkeypatch):
    monkeypatch.setattr(networks, "with_typed_formula", None)
    with pytest.raises(SystemExit, match="a variant failed"):
        run("--model tiny_linears --mode eager --variant native formula")


@pytest.mark.parametrize(("gibibytes", "batch"), [(7.6, 32), (15.7, 64), (23.6, 128), (79, 256), (140, 256)])
def test_the_default_batch_fits_the_gpu(monkeypatch, gibibytes, batch):
    properties = SimpleNamespace(total_memory=int(gibibytes * 2**30))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert models.default_batch("cuda", "bfloat16") == batch


@pytest.mark.slow
def test_exports_are_timed_beside_the_original(tmp_path, capsys):
    path = tmp_path / "exported.csv"
    exported.main(f"--model lenet --runtime onnxruntime int8 --form per_channel --csv {path}".split())
    errors = pd.read_csv(path).pivot(index="variant", columns="runtime", values="error")
    assert set(errors.index) == {"native", "formula", "ours"}
    assert (errors.onnxruntime < 1e-4).all() and errors.int8.between(1e-3, 0.5).all()
    assert "speed over native" in capsys.readouterr().out


def test_a_wrong_export_is_not_timed(monkeypatch):
    monkeypatch.setattr(exported, "exported", lambda model, x, *_: lambda: 1.01 * model(x))
    with pytest.raises(check.WrongResult, match="the output of lenet"):
        exported.main(["--model", "lenet", "--runtime", "onnxruntime"])
