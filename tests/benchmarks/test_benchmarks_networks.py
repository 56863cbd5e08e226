"""The benchmarks' networks learn, and compute with our activation what they do with the formula."""

import math

import pandas as pd
import pytest
import torch
from digits import write_digits

from benchmarks import mnist, pinn
from benchmarks.support import networks
from tanhexp_cuda.bench import check, timing


@pytest.fixture(autouse=True)
def _leave_malloc_alone(monkeypatch):
    monkeypatch.setattr(timing, "keep_freed_memory", lambda: None)


def test_the_pinn_is_given_a_solution_of_its_equation():
    points = torch.rand(50, 2, dtype=torch.float64, requires_grad=True)
    assert pinn.residual(pinn.solution(points), points).abs().max() < 1e-12
    assert pinn.residual(2 * pinn.solution(points), points).abs().max() > 0.1


def test_the_pinn_approaches_the_solution_as_the_formula_does(device, tmp_path):
    pinn.main(["--device", device, "--points", "64", "--steps", "60", "--csv", str(tmp_path / "pinn.csv")])
    errors = pd.read_csv(tmp_path / "pinn.csv").pivot(index="form", columns="variant", values="error")
    assert errors.ours.max() < 0.2 and list(errors.ours) == pytest.approx(list(errors.formula), rel=0.05)


def test_a_wrong_pinn_is_not_timed(monkeypatch):
    monkeypatch.setitem(pinn._ACTIVATIONS, ("fixed", "ours"), torch.nn.Mish)
    with pytest.raises(check.WrongResult, match="the fixed network's gradient is wrong"):
        pinn.main(["--points", "64", "--steps", "1"])


@pytest.mark.parametrize(
    ("network", "shape"), [pytest.param("llama", (2, 3, 32), marks=pytest.mark.slow), ("unet", (2, 3, 8, 8))]
)
def test_converted_networks_equal_the_formula(monkeypatch, network, shape):
    monkeypatch.setattr(networks.Llama, "WIDTH", 32)
    x = torch.randn(shape)

    def gradient(variant):
        torch.manual_seed(0)
        return torch.autograd.grad(networks.make_variant(network, variant, x)(x.requires_grad_()).sum(), x)[0]

    expected = gradient("formula")
    tolerance = 1e-4 * expected.abs().max()
    assert (gradient("native") - expected).abs().max() > 10 * tolerance
    for variant in ("ours", "fused", "per_channel", "checkpointed"):
        torch.testing.assert_close(gradient(variant), expected, rtol=0, atol=tolerance)


def test_mnist(device, tmp_path, capsys):
    write_digits(tmp_path)
    mnist.main([str(tmp_path), "--device", device, "--plot", str(tmp_path / "loss.png")])
    table = [line.split("|") for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[1].strip() for row in table] == ["formula", "ours", "fused"]
    assert all(float(row[4]) < math.log(10) and float(row[5]) < 0.02 for row in table)
    assert (tmp_path / "loss.png").stat().st_size > 0


def test_mnist_fails_below_the_accuracy_asked_for(tmp_path):
    write_digits(tmp_path)
    with pytest.raises(SystemExit, match=r"is below 101\.0%"):
        mnist.main([str(tmp_path), "--epochs", "1", "--min-accuracy", "101"])


def test_mnist_names_a_missing_file(tmp_path):
    with pytest.raises(SystemExit, match=r"train-images-idx3-ubyte\.gz is missing"):
        mnist.main([str(tmp_path)])
