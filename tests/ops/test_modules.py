"""The activation modules: their values, state, dtypes and errors."""

import copy
import pickle

import pytest
import torch
from networks import formula, scatter_coefficients
from torch import nn
from torch.testing import assert_close

from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, TanhExp, TanhExpGLU, parameter_groups

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot tell the channel axis")

ACTIVATIONS = [TanhExp, LearnableTanhExp, LazyLearnableTanhExp]


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize("options", [{}, {"alpha": 0.5}, {"alpha": -2, "a": 0.25}])
@pytest.mark.parametrize("inplace", [False, True])
def test_value(device, kind, options, inplace):
    x = torch.randn(2, 3, 5, device=device)
    expected = formula(x.double(), **options).float()
    y = kind(inplace=inplace, **options).to(device)(x)
    assert (y is x) == inplace
    assert_close(y, expected)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_per_channel_gradients(device, dim):
    module = scatter_coefficients(LearnableTanhExp(3, dim=dim, device=device, dtype=torch.float64))
    x = torch.randn(3, 3, 3, device=device, dtype=torch.float64, requires_grad=True)
    inputs = (x, module.alpha, module.a)
    assert_close(
        torch.autograd.grad(module(x).square().sum(), inputs),
        torch.autograd.grad(formula(*inputs, dim).square().sum(), inputs),
    )


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_built_as_timm_builds_activations(kind):
    assert [kind(True).inplace, kind(inplace=True).inplace] == [True, True]
    assert [kind(False).inplace, kind().inplace] == [False, False]
    assert kind(False)(torch.ones(2, 3)).shape == (2, 3)


def test_fixed_modules_have_no_state():
    assert not TanhExp(alpha=0.5, a=0.1).state_dict()
    assert not TanhExpGLU(alpha=0.5, a=0.1).state_dict()


@pytest.mark.parametrize("kind", [LearnableTanhExp, LazyLearnableTanhExp])
@pytest.mark.parametrize(
    ("learn", "names"), [("alpha", ["alpha"]), ("a", ["a"]), (["a", "alpha"], ["alpha", "a"])]
)
def test_only_what_is_learned_is_a_parameter(kind, learn, names):
    module = kind(alpha=0.5, a=0.25, learn=learn)
    module(torch.ones(2, 1))
    assert list(module.state_dict()) == names
    for name, start in (("alpha", 0.5), ("a", 0.25)):
        value = getattr(module, name)
        assert value.tolist() == [start] if name in names else type(value) is float


def test_reset_parameters_after_construction_on_meta(device):
    with torch.device("meta"):
        module = LearnableTanhExp(2, alpha=0.5, a=0.25)
    assert module.alpha.is_meta
    module.to_empty(device=device).reset_parameters()
    assert (module.alpha.tolist(), module.a.tolist()) == ([0.5] * 2, [0.25] * 2)


@pytest.mark.parametrize("kind", [LearnableTanhExp, LazyLearnableTanhExp])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_casts_leave_every_bit_of_the_learned_values(device, kind, dtype):
    model = nn.Sequential(nn.Linear(3, 3), kind(alpha=1.0001)).to(device, dtype)
    y = model(torch.ones(2, 3, device=device, dtype=dtype))
    y.sum().backward()
    alpha = model.half().bfloat16()[1].alpha
    assert (y.dtype, model[0].weight.dtype) == (dtype, torch.bfloat16)
    assert (alpha.dtype, alpha.grad.dtype, alpha.device.type) == (torch.float32, torch.float32, device)
    assert torch.equal(alpha, torch.full_like(alpha, 1.0001))


def test_alpha_moves_in_a_bfloat16_model(device):
    model = nn.Sequential(nn.Linear(3, 3), LearnableTanhExp()).to(device).bfloat16()
    optimizer = torch.optim.AdamW(parameter_groups(model, 0.01), lr=1e-3)
    model(torch.randn(8, 3, device=device).bfloat16()).sum().backward()
    optimizer.step()
    assert abs(model[1].alpha.item() - 1) == pytest.approx(1e-3, rel=1e-3)


def test_other_dtypes():
    assert LearnableTanhExp(dtype=torch.bfloat16).cpu().alpha.dtype == torch.bfloat16
    assert LearnableTanhExp().double().alpha.dtype == torch.float64
    assert LearnableTanhExp().double().half().alpha.dtype == torch.float32
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert LearnableTanhExp().alpha.dtype == LazyLearnableTanhExp().alpha.dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("dim", "size"), [(None, 3), (0, 2), (-1, 5)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_lazy_is_sized_by_its_first_input_and_then_trains(device, dim, size, mode):
    module = LazyLearnableTanhExp(dim=dim, device=device)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    x = torch.randn(2, 3, 5, device=device)
    with mode():
        module(x)
    assert (type(module), module.num_parameters) == (LearnableTanhExp, size)
    module(x).sum().backward()
    optimizer.step()
    assert (module.alpha != 1).all()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_lazy_is_sized_by_a_checkpoint(mode):
    trained, module = scatter_coefficients(LearnableTanhExp(3)), LazyLearnableTanhExp()
    module.load_state_dict(trained.state_dict())
    x = torch.randn(2, 3)
    with mode():
        assert_close(module(x), formula(x, trained.alpha, trained.a))


@pytest.mark.filterwarnings("error")
def test_lazy_warns_where_its_axis_is_a_guess():
    for shape in [(2, 5, 3), (2, 5, 5, 3)]:
        with pytest.warns(UserWarning, match="cannot tell the channel axis"):
            LazyLearnableTanhExp()(torch.ones(shape))
        LazyLearnableTanhExp(dim=1)(torch.ones(shape))
    for x in [torch.ones(2, 3), torch.ones(2, 3, 5, 5), torch.ones(2, 4, 5, 3).permute(0, 3, 1, 2)]:
        LazyLearnableTanhExp()(x)


def test_lazy_stays_lazy_on_the_meta_device():
    module = LazyLearnableTanhExp().to("meta")
    module(torch.empty(2, 3, device="meta"))
    assert (module.alpha.shape, module.alpha.is_meta) == ((3,), True)


def test_lazy_fills_in_what_a_checkpoint_lacks():
    module = LazyLearnableTanhExp(a=0.25)
    module.load_state_dict({"alpha": torch.full((3,), 2.0)}, strict=False)
    module(torch.ones(2, 3))
    assert (module.alpha.tolist(), module.a.tolist()) == ([2.0] * 3, [0.25] * 3)


def test_lazy_stays_unsized_after_a_bad_input():
    module = LazyLearnableTanhExp()
    with pytest.raises(IndexError, match=r"dim is 1, .* shape \(5,\)"):
        module(torch.ones(5))
    module(torch.ones(2, 3))
    assert module.num_parameters == 3


@pytest.mark.parametrize("kind", [*ACTIVATIONS, TanhExpGLU])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies(kind, duplicate):
    module, x = kind(alpha=0.5, a=0.25), torch.randn(2, 4)
    twin = duplicate(module)
    assert torch.equal(twin(x), module(x))
    assert type(twin) is type(module)
    assert not set(twin.parameters()) & set(module.parameters())


def test_glu(device):
    gate, up = torch.randn(2, 3, 4, device=device)
    module = TanhExpGLU(alpha=0.5, a=0.25)
    expected = formula(gate, 0.5, 0.25) * up
    assert_close(module(gate, up), expected)
    assert_close(module(torch.cat([gate, up], -1)), expected)


def test_glu_learns_a_parameter_that_it_is_given(device):
    module = TanhExpGLU(alpha=nn.Parameter(torch.rand(4))).to(device).bfloat16()
    gate, up = torch.randn(2, 3, 4, 4, device=device)
    assert_close(
        torch.autograd.grad(module(gate, up).sum(), module.alpha),
        torch.autograd.grad((formula(gate, module.alpha, dim=-1) * up).sum(), module.alpha),
    )


def test_repr():
    assert repr(TanhExp(True, a=0.5)) == "TanhExp(alpha=1.0, a=0.5, inplace=True)"
    assert repr(LearnableTanhExp(8, learn="a", dim=-1)) == "LearnableTanhExp(8, alpha=1.0, a=learned, dim=-1)"
    assert repr(LazyLearnableTanhExp()) == "LazyLearnableTanhExp(0, alpha=learned, a=learned, dim=1)"


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: TanhExp(0.5), TypeError, "inplace must be a bool, got 0.5"),
        (lambda: TanhExp(alpha=torch.ones(1)), TypeError, "alpha must be a number, got Tensor"),
        (lambda: TanhExp(a=float("nan")), ValueError, "a must be finite"),
        (lambda: TanhExpGLU(a=torch.ones(1)), TypeError, "a must be a number"),
        (lambda: LearnableTanhExp(0.5), TypeError, "num_parameters must be an int"),
        (lambda: LearnableTanhExp(0), ValueError, "num_parameters must be at least 1"),
        (lambda: LearnableTanhExp(dim=None), TypeError, "dim must be an int"),
        (lambda: LearnableTanhExp(learn="beta"), ValueError, "learn must be"),
        (lambda: LearnableTanhExp(learn=()), ValueError, "learn must be"),
        (lambda: LearnableTanhExp(dtype=torch.int32), TypeError, "dtype must be a floating-point"),
        (lambda: LazyLearnableTanhExp(64), TypeError, "inplace must be a bool, got 64"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
