"""Exported models under onnxruntime's default static int8 quantisation, beside their ReLU selves."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from torch import nn

import tanhexp_cuda

pytestmark = [
    pytest.mark.not_emulated,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


class OneBatch(CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x": x.numpy()}])

    def get_next(self):
        return next(self.batches, None)


def quantisation_error(model, x, folder, dynamo):
    """Relative to the spread of the same model's float32 output."""
    files = folder / "float32.onnx", folder / "int8.onnx"
    torch.onnx.export(model.eval(), (x,), files[0], input_names=["x"], dynamo=dynamo, verbose=False)
    quantize_static(*files, OneBatch(x))
    exact, rounded = (onnxruntime.InferenceSession(file).run(None, {"x": x.numpy()})[0] for file in files)
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact - exact.mean())


@pytest.mark.parametrize(
    "dynamo", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["torchscript", "dynamo"]
)
@pytest.mark.parametrize("match", [False, True], ids=["default", "matched"])
@pytest.mark.parametrize(
    "activation",
    [tanhexp_cuda.TanhExp, tanhexp_cuda.LearnableTanhExp, tanhexp_cuda.LazyLearnableTanhExp],
    ids=["fixed", "learned", "per_channel"],
)
def test_int8_loses_at_most_twice_what_relu_does(activation, match, dynamo, tmp_path):
    layers = [nn.Conv2d(8, 8, 3, padding=1) if i % 2 == 0 else nn.ReLU() for i in range(7)]
    relu, x = nn.Sequential(*layers), torch.randn(8, 8, 12, 12)
    for convolution in relu[::2]:
        nn.init.kaiming_normal_(convolution.weight)
    ours = tanhexp_cuda.replace_activations(copy.deepcopy(relu), activation, match=match, example_inputs=(x,))
    errors = [quantisation_error(model, x, tmp_path, dynamo) for model in (ours, relu)]
    assert errors[0] <= 2 * errors[1]
