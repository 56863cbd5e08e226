"""A fused GroupNorm has the layout and dtype of torch's CUDA layer, which fake tensors show with no GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

from tanhexp_cuda import TanhExp, fuse
from tanhexp_cuda._native import traits

each_layout = pytest.mark.parametrize(
    ("shape", "layout"),
    [((2, 4, 3, 5), torch.channels_last), ((2, 4, 3, 5, 2), torch.channels_last_3d)],
    ids=["2d", "3d"],
)


@each_layout
def test_the_layout_is_that_of_torchs_cuda_layer(device, monkeypatch, shape, layout):
    with FakeTensorMode():
        expected = F.group_norm(torch.empty(shape, device="cuda", memory_format=layout), 2).stride()
    monkeypatch.setitem(traits.BY_DEVICE_TYPE, device, traits.CUDA)
    model = fuse(nn.Sequential(nn.GroupNorm(2, 4), TanhExp())).to(device)
    x = torch.randn(shape, device=device).contiguous(memory_format=layout).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        assert model(x).stride() == expected
    (kept,) = [tensor for tensor in saved if tensor.shape == shape]  # Unfused, there would be two.
    assert (kept.data_ptr() == x.data_ptr()) == (expected == x.stride()), "x is copied only to transpose it"


def test_the_dtype_under_autocast_is_that_of_torchs_cuda_layer(device, monkeypatch):
    # torch.autocast switches itself off where there is no GPU.
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            expected = F.group_norm(torch.empty(2, 4, 3, device="cuda", dtype=torch.bfloat16), 2).dtype
    finally:
        torch.set_autocast_enabled("cuda", False)
    monkeypatch.setitem(traits.BY_DEVICE_TYPE, device, traits.CUDA)
    model = fuse(nn.Sequential(nn.GroupNorm(2, 4), TanhExp())).to(device)
    with torch.autocast(device, torch.bfloat16):
        assert model(torch.randn(2, 4, 3, device=device, dtype=torch.bfloat16)).dtype == expected
