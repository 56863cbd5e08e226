"""What Inductor does around the ops: the layouts that it passes them, and its caches on disk."""

import copy
import re
from types import SimpleNamespace

import oracle
import pytest
import torch
import torch.nn.functional as F
from harness import assert_matches, with_gradients
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache, run_and_get_code

import tanhexp_cuda
from tanhexp_cuda._ops import compiler

pytestmark = pytest.mark.slow

SHAPE = (4, 16, 12, 12)


@pytest.fixture(autouse=True)
def _fresh_compiler(compiled_as_large):
    torch.compiler.reset()


def along_channels(values):
    return values[:, None, None]


TYPED = SimpleNamespace(
    tanhexp=lambda x, alpha, bias, inplace: oracle.typed(x + along_channels(bias), along_channels(alpha), 0),
    tanhexp_glu=lambda gate, up, alpha: oracle.typed(gate, alpha, 0) * up,
    batch_norm_tanhexp=lambda *given, residual=0: oracle.typed(F.batch_norm(*given) + residual, 1, 0),
    group_norm_tanhexp=lambda *given, residual=0: oracle.typed(F.group_norm(*given) + residual, 1, 0),
)


class EveryOp(nn.Module):
    """A convolution on each side of each op, and nothing else that Inductor would write a kernel for."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1, bias=False) for _ in range(9))
        self.channels = nn.ParameterList(torch.rand(16) + 0.5 for _ in range(8))
        self.columns = nn.Parameter(torch.rand(12) + 0.5)
        self.register_buffer("mean", torch.zeros(16))
        self.register_buffer("var", torch.ones(16))

    def forward(self, x, ops):
        c, p = self.convolutions, self.channels
        x = ops.batch_norm_tanhexp(c[0](x), self.mean, self.var, p[0], p[1], True)
        x = ops.batch_norm_tanhexp(c[1](x), None, None, p[2], p[3], True, residual=c[2](x))
        x = ops.group_norm_tanhexp(c[3](x), 4, p[4], p[5], residual=c[4](x))
        x = ops.tanhexp(c[5](x), p[6], bias=p[7], inplace=True)
        return c[8](ops.tanhexp_glu(c[6](x), c[7](x), alpha=self.columns))


class BetweenOtherLayers(nn.Module):
    """The norms' inputs and gradients are computed by Inductor, which is free to choose their layout."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1, bias=False) for _ in range(3))
        self.channels = nn.ParameterList(torch.rand(16) + 0.5 for _ in range(3))

    def forward(self, x, ops):
        c, p = self.convolutions, self.channels
        x = F.max_pool2d(ops.batch_norm_tanhexp(c[0](x), None, None, p[0], None, True), 3, 2, 1)
        x = ops.group_norm_tanhexp(F.interpolate(c[1](x), scale_factor=2.0), 4, p[1])
        x = F.avg_pool2d(x, 2)
        return ops.batch_norm_tanhexp(c[2](x), None, None, p[2], None, True, residual=x * 2).mean((2, 3))


class OddPlanes(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(16) + 0.5)

    def forward(self, x, ops):
        x = ops.batch_norm_tanhexp(F.avg_pool2d(x, 2), None, None, self.weight, None, True)
        return ops.group_norm_tanhexp(x.sin(), 4, self.weight, residual=x * 2).sin()


def train(model, x, ops):
    return with_gradients(lambda x: model(x, ops), [x], model.parameters()), list(model.buffers())


def assert_right_with_no_copy_inside_an_op(model, x, **options):
    """Returns the code that Inductor wrote, forward and backward."""
    twin, compiled = copy.deepcopy(model).double(), torch.compile(model, fullgraph=True, **options)
    code = run_and_get_code(train, compiled, x, tanhexp_cuda)[1]
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        actual = train(compiled, x, tanhexp_cuda)
    wide = x.detach().double().requires_grad_()
    train(twin, wide, TYPED)
    assert_matches(actual, train(twin, wide, TYPED))
    ours = [event for event in profile.function_events if event.name.startswith("tanhexp_cuda::")]
    assert any(event.name.endswith("_backward") for event in ours)
    copies = [(op.name, c.input_shapes[0]) for op in ours for c in op.cpu_children if c.name == "aten::copy_"]
    assert not [(name, shape) for name, shape in copies if len(shape) == 4]
    return code


def full_size_buffers(code):
    """How many Inductor's own kernels write to, whether newly allocated or reused."""
    shape = re.escape(str(SHAPE))
    return len(re.findall(rf"= (empty_strided_\w+\(|reinterpret_tensor\(\w+, ){shape}", code))


@pytest.fixture(autouse=True)
def _without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def test_a_contiguous_model_is_transposed_only_at_its_ends(device):
    x = torch.randn(SHAPE, device=device, requires_grad=True)
    with torch._inductor.config.patch(force_layout_optimization=True):
        forward, backward = assert_right_with_no_copy_inside_an_op(EveryOp().to(device), x)
    assert re.search(r"tanhexp_cuda\.batch_norm\.default(.*\n){1,3}.*\(2304, 1, 192, 16\)", forward)
    # One for the input and one for the output, and the same for their gradients.
    assert full_size_buffers(forward) == 2
    assert full_size_buffers(backward) <= 2


@pytest.mark.parametrize(
    ("layout", "dynamic"),
    [(torch.contiguous_format, False), (torch.channels_last, False), (torch.channels_last, True)],
    ids=str,
)
def test_what_inductor_computes_for_an_op_comes_in_the_layout_of_x(layout, dynamic, device):
    x = torch.randn(SHAPE, device=device).to(memory_format=layout).requires_grad_()
    model = BetweenOtherLayers().to(device, memory_format=layout)
    assert_right_with_no_copy_inside_an_op(model, x, dynamic=dynamic)


def test_inductor_does_not_pad_what_it_computes_for_an_op(device):
    """Inductor pads only on a GPU by default, and only unaligned strides of more than 1024 elements."""
    x = torch.randn(2, 16, 70, 70, device=device, requires_grad=True)
    with torch._inductor.config.patch(disable_padding_cpu=False, layout_optimization=False):
        assert_right_with_no_copy_inside_an_op(OddPlanes().to(device), x)


@pytest.mark.not_emulated
def test_a_warm_cache_serves_only_the_release_that_filled_it(device, monkeypatch):
    x, alpha = (torch.randn(size, device=device, requires_grad=True) for size in ((4, 6), (6,)))

    def cache_hits():
        torch.compiler.reset()
        counters.clear()
        torch.compile(tanhexp_cuda.tanhexp, fullgraph=True)(x, alpha).sum().backward()
        return counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"]

    with fresh_cache():
        no_key = torch._inductor.config.patch(unsafe_marked_cacheable_functions={})
        with no_key, monkeypatch.context() as release_with_no_key:
            release_with_no_key.setattr(compiler, "add_to_compile_cache_keys", lambda *_: None)
            assert cache_hits() == 0
        assert cache_hits() == 0
        assert cache_hits() == 3  # The whole, its forward and its backward.
        monkeypatch.setattr(compiler, "_digest_of_definitions", lambda: "a later release")
        assert cache_hits() == 0
