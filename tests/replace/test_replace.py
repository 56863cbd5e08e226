"""replace_activations on small models that each hold one difficulty."""

import copy
import pickle
import random
from collections import UserDict
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import Formula, Reusing, find, formula, scatter_coefficients
from torch import nn
from torch.testing import assert_close

from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, TanhExp, replace_activations, tanhexp

pytestmark = pytest.mark.filterwarnings("error:.*(replace_activations|example_inputs)")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Weighted(Apply):
    def __init__(self, function):
        super().__init__(function)
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return self.function(x, self.weight)


def kinds(modules):
    return [type(module) for module in modules]


def per_channel(model, example):
    return replace_activations(model, LazyLearnableTanhExp, example_inputs=example)


def test_default_targets():
    taken = [nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.RReLU, nn.ELU, nn.CELU, nn.SELU]
    taken += [nn.Hardswish, nn.GELU, nn.SiLU, nn.Mish]
    left = [nn.Sigmoid, nn.Hardsigmoid, nn.Tanh, nn.Hardtanh, nn.Softmax, nn.Softplus, nn.GLU]
    left += [LearnableTanhExp]
    model = nn.Sequential(*(kind() for kind in taken + left))
    assert replace_activations(model) is model
    assert kinds(model) == [TanhExp] * len(taken) + left


@pytest.mark.parametrize("targets", [nn.Tanh, (nn.Tanh,), [nn.Tanh, nn.Sigmoid]])
def test_given_targets(targets):
    model = replace_activations(nn.Sequential(nn.ReLU(), nn.Tanh()), targets=targets)
    assert kinds(model) == [nn.ReLU, TanhExp]


@pytest.mark.parametrize("model", [nn.Sequential(nn.Linear(2, 2), Apply(F.relu), nn.Tanh()), nn.ReLU()])
def test_warns_when_nothing_is_replaced(model):
    with pytest.warns(UserWarning, match="nothing to replace") as caught:
        assert replace_activations(model) is model
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("exclude", "left"),
    [("0", ["0"]), ("1", ["1.0", "1.1"]), ("*.1", ["1.1"]), (["0", "1.0"], ["0", "1.0"])],
)
def test_excluded_names_stay(exclude, left):
    shared = nn.ReLU()
    model = replace_activations(nn.Sequential(shared, nn.Sequential(shared, shared), shared), exclude=exclude)
    assert [name for name, module in model.named_modules(remove_duplicate=False) if module is shared] == left


@pytest.mark.parametrize(
    ("exclude", "error"), [("haed", ValueError), ("", ValueError), (nn.ReLU, TypeError), ([0], TypeError)]
)
def test_a_wrong_name_to_exclude_changes_nothing(exclude, error):
    model = nn.Sequential(nn.ReLU())
    with pytest.raises(error, match="exclude"):
        replace_activations(model, exclude=exclude)
    assert type(model[0]) is nn.ReLU


def test_excluded_by_any_of_its_names():
    head = nn.Sequential(nn.ReLU())
    model = nn.ModuleDict({"layers": nn.Sequential(nn.ReLU(), head), "head": head})
    replace_activations(model, exclude="head")
    assert (type(model.layers[0]), type(head[0])) == (TanhExp, nn.ReLU)
    with pytest.warns(UserWarning, match="every activation is excluded"):
        replace_activations(model, exclude="head.0")


def test_says_when_the_model_is_already_converted():
    with pytest.warns(UserWarning, match="already converted"):
        replace_activations(nn.Sequential(TanhExp()))


def test_a_sequence_is_cycled_in_the_order_of_definition():
    model = nn.Sequential(nn.ReLU(), nn.Sequential(nn.ReLU(), nn.Identity(), nn.GELU()), nn.ReLU())
    replace_activations(model, [nn.Sigmoid, nn.Tanh, nn.ReLU])
    assert kinds([model[0], *model[1], model[2]]) == [nn.Sigmoid, nn.Tanh, nn.Identity, nn.ReLU, nn.Sigmoid]


def test_with_an_example_a_sequence_is_cycled_call_by_call(device):
    model, x = nn.Sequential(Reusing(), Reusing()).to(device), torch.randn(2, 4, device=device)
    expected = x
    for layer, function in zip(find(model, nn.Linear), [formula, torch.tanh] * 3, strict=True):
        expected = function(layer(expected))
    keys = list(model.state_dict())
    replace_activations(model, [TanhExp, nn.Tanh], example_inputs=x)
    assert_close(model(x), expected)
    assert list(model.state_dict()) == keys


def test_a_stateless_activation_is_not_multiplied():
    model = replace_activations(Reusing(), example_inputs=torch.ones(2, 4))
    assert type(model.relu) is TanhExp


def test_blocks_that_share_one_activation_object_get_their_own(device):
    shared, x = nn.ReLU(), torch.randn(2, 4, device=device)
    model = nn.Sequential(
        nn.Sequential(nn.Linear(4, 3), shared, nn.Linear(3, 5), shared),
        nn.Sequential(nn.Linear(5, 6), shared),
    ).to(device)
    assert len(find(replace_activations(copy.deepcopy(model), LearnableTanhExp), LearnableTanhExp)) == 3
    assert [m.num_parameters for m in find(per_channel(model, x), LearnableTanhExp)] == [3, 5, 6]


def test_a_block_that_runs_twice_shares_its_activations_as_it_does_its_weights():
    block, x = Reusing(), torch.randn(2, 4)
    model = scatter_coefficients(per_channel(nn.Sequential(block, block), x))
    assert len(block.relu) == 3
    assert_close(model(x), block.expected(block.expected(x)))


def test_a_shared_wrapper_with_no_weights_does_not_tie_parameters():
    wrapper, x = nn.Sequential(nn.ReLU(), nn.Dropout()), torch.randn(2, 4)
    model = per_channel(nn.Sequential(nn.Linear(4, 3), wrapper, nn.Linear(3, 5), wrapper), x)
    assert [module.num_parameters for module in wrapper[0]] == [3, 5]
    assert model(x).shape == (2, 5)


def test_a_converted_model_can_be_converted_again():
    x = torch.randn(2, 4)
    model = replace_activations(Reusing((3, 5, 6)), [TanhExp, TanhExp], example_inputs=x)
    replace_activations(model, LazyLearnableTanhExp, targets=TanhExp, example_inputs=x)
    assert [module.num_parameters for module in model.relu] == [3, 5, 6]
    assert_close(scatter_coefficients(model)(x), model.expected(x))


@pytest.mark.parametrize(
    ("layers", "dim"),
    [
        (lambda: [Weighted(lambda x, w: F.linear(x, w))], -1),
        (lambda: [Weighted(lambda x, w: x @ w.T)], -1),
        (lambda: [Weighted(lambda x, w: w @ x)], 1),
        (lambda: [nn.Linear(4, 4), Weighted(lambda x, w: F.conv1d(x, w[..., None]))], 1),
        (lambda: [nn.Linear(4, 4), Weighted(lambda x, w: (F.conv1d(x, w[..., None]), x)[1])], -1),
        (lambda: [nn.Conv1d(4, 4, 1), Apply(lambda x: x.mT.contiguous())], -1),
        (lambda: [nn.Conv1d(4, 4, 1), nn.LayerNorm((4, 4))], 1),
        (lambda: [nn.Linear(4, 4), TanhExp()], -1),
        (lambda: [nn.Linear(4, 4)], -1),
        (lambda: [nn.Linear(4, 4), nn.Dropout()], -1),
        (lambda: [nn.LazyLinear(4)], -1),
        (lambda: [nn.Linear(4, 4), nn.Conv1d(4, 4, 1)], 1),
        (lambda: [nn.Linear(4, 4), nn.BatchNorm1d(4)], 1),
        (lambda: [nn.Linear(4, 4), nn.GroupNorm(2, 4)], 1),
        (lambda: [nn.Conv1d(4, 4, 1), nn.LayerNorm(4)], -1),
        (lambda: [nn.Conv1d(4, 4, 1), Apply(lambda x: x.mT)], -1),
        (lambda: [nn.Linear(4, 4), Apply(lambda x: x.mT)], 1),
        (lambda: [nn.Linear(4, 6), Apply(lambda x: x.mT.contiguous())], 1),
        (lambda: [nn.Linear(4, 6), Apply(lambda x: x[..., :3])], -1),
        (
            lambda: [nn.Linear(4, 8), nn.Flatten(0, 1), nn.BatchNorm1d(8), Apply(lambda x: x.view(8, 4, 4))],
            -1,
        ),
        (lambda: [nn.Flatten(), nn.BatchNorm1d(16), nn.Unflatten(1, (4, 4))], 1),
        (lambda: [nn.Conv1d(4, 4, 1), Apply(lambda x: x.mT.contiguous().mT)], 1),
    ],
)
def test_the_axis_follows_the_layer_before(device, layers, dim):
    # Equal sizes, so that a wrong axis raises no error.
    model = nn.Sequential(*layers(), nn.ReLU()).to(device)
    x = torch.randn(4, 4, 4, device=device)
    activation = per_channel(model, x)[-1]
    assert (type(activation), activation.dim) == (LearnableTanhExp, dim)
    assert activation.alpha.shape == (model(x).size(dim),)


def test_an_axis_that_cannot_be_known_gets_a_warning():
    model = nn.Sequential(Weighted(lambda x, w: torch.einsum("btc,cd->btd", x, w)), nn.ReLU())
    with pytest.warns(UserWarning, match="could not tell the channel axis of 1,"):
        assert per_channel(model, torch.ones(2, 3, 4))[1].dim == 1


def test_a_given_axis_is_kept():
    model = nn.Sequential(nn.Linear(4, 5), nn.ReLU())
    replace_activations(model, partial(LazyLearnableTanhExp, dim=1), example_inputs=torch.ones(2, 3, 4))
    assert (model[1].dim, model[1].num_parameters) == (1, 3)


def test_a_lazy_axis_that_nothing_decided_gets_a_warning():
    with pytest.warns(UserWarning, match="pass example_inputs"):
        model = replace_activations(nn.Sequential(nn.ReLU()), LazyLearnableTanhExp)
    assert kinds(model) == [LazyLearnableTanhExp]
    replace_activations(nn.Sequential(nn.ReLU()), partial(LazyLearnableTanhExp, dim=-1))


class WithAuxiliaryHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Dropout())
        self.head = nn.Sequential(nn.Linear(3, 5), nn.ReLU())
        self.register_buffer("seen", torch.zeros(()))
        self.steps = 0

    def forward(self, x, scale=1):
        self.steps += 1
        self.seen += random.random() + np.random.rand() + torch.rand((), device=x.device)
        x = self.body(x.mul_(scale))
        return self.head(x) if self.training else x


def test_a_branch_that_runs_only_in_training_is_sized():
    model = per_channel(WithAuxiliaryHead(), torch.ones(1, 4))
    assert (model.body[2].num_parameters, model.head[1].num_parameters) == (3, 5)


def test_a_site_that_the_example_misses_still_works():
    with pytest.warns(UserWarning, match=r"did not reach head\.1:"):
        model = per_channel(WithAuxiliaryHead().eval(), torch.ones(1, 4))
    assert (type(model.head[1]), model.head[1].num_parameters) == (LearnableTanhExp, 1)
    assert model.train()(torch.randn(2, 4)).shape == (2, 5)


@pytest.mark.parametrize(
    "pack", [lambda x: (x, 2), lambda x: {"x": x, "scale": 2}, lambda x: UserDict(x=x, scale=2)]
)
def test_the_example_leaves_no_trace(device, pack):
    model, x = WithAuxiliaryHead().to(device), torch.ones(2, 4, device=device)
    model.body[3].eval()
    state, seen = copy.deepcopy(model.state_dict()), model.seen
    modes = [module.training for module in model.modules()]

    def draws_after(action):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(1)
        action()
        return random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), device=device).item()

    assert draws_after(lambda: per_channel(model, pack(x))) == draws_after(lambda: None)
    assert_close({key: model.state_dict()[key] for key in state}, dict(state), rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes
    assert (model.steps, x.max().item(), model.seen is seen) == (0, 1, True)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("activation", [LearnableTanhExp, nn.PReLU])
def test_new_modules_follow_the_device_dtype_and_mode_nearby(device, activation):
    def block():
        return nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.ReLU()))

    model = nn.Sequential(block().to("meta").eval(), block().to(device, torch.float64), block().bfloat16())
    replace_activations(model, activation)
    half = torch.float32 if activation is LearnableTanhExp else torch.bfloat16
    found = [(module, next(module.parameters())) for module in find(model, activation)]
    assert [(module.training, p.device.type, p.dtype) for module, p in found] == [
        (False, "meta", torch.float32),
        (True, device, torch.float64),
        (True, "cpu", half),
    ]


def test_an_error_leaves_the_activation_of_a_lazy_module_in_place():
    class LazyBlock(nn.LazyLinear):
        cls_to_become = None

    model = nn.Sequential(LazyBlock(4), nn.Linear(3, 3))
    model[0].relu = relu = nn.ReLU()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        replace_activations(model, example_inputs=torch.ones(1, 4))
    assert model[0].relu is relu


def transformer(activation):
    return nn.Transformer(8, 2, 2, 2, 12, dropout=0.0, activation=activation, batch_first=True)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("original", ["relu", "gelu", nn.GELU(), F.silu, lambda x: x.clamp(min=0)])
@pytest.mark.parametrize("activation", [TanhExp, LazyLearnableTanhExp])
def test_nn_transformer_uses_the_new_activation_in_eval_and_in_copies(device, original, activation):
    model, typed = transformer(original).to(device).eval(), transformer(formula).to(device).eval()
    typed.load_state_dict(model.state_dict())
    source, target = torch.randn(2, 2, 5, 8, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    inputs = {"src": source, "tgt": target, "src_key_padding_mask": padding}
    replace_activations(model, activation, example_inputs=inputs)
    if activation is LazyLearnableTanhExp:
        assert [(m.num_parameters, m.dim) for m in find(model, LearnableTanhExp)] == [(12, -1)] * 4
    with torch.no_grad():
        for version in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_close(version(**inputs), typed(**inputs))
            layer = version.decoder.layers[0]
            assert layer.activation is layer._modules["activation"]


@pytest.mark.parametrize(
    ("function", "targets", "replaced"),
    [
        (F.relu, nn.ReLU, True),
        (partial(F.gelu, approximate="tanh"), nn.GELU, True),
        (F.gelu, nn.ReLU, False),
        (torch.tanh, None, False),
    ],
)
def test_a_transformer_layers_function_counts_as_its_class(function, targets, replaced):
    model = nn.Sequential(nn.TransformerEncoderLayer(4, 1, 4, activation=function), nn.ReLU(), nn.GELU())
    replace_activations(model, Formula, targets=targets)
    assert isinstance(model[0].activation, Formula) == replaced


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"activation": tanhexp}, TypeError, "activation must be a class or a factory"),
        ({"activation": TanhExp()}, TypeError, "activation must be a class or a factory"),
        ({"activation": "tanhexp"}, TypeError, "activation must be a class or a factory"),
        ({"activation": []}, ValueError, "empty sequence"),
        ({"activation": [TanhExp, lambda: F.relu]}, TypeError, "must make an nn.Module, got function"),
        ({"targets": nn.ReLU()}, TypeError, "targets must be nn.Module classes"),
        ({"targets": [F.relu]}, TypeError, "targets must be nn.Module classes"),
        ({"example_inputs": [torch.ones(4)]}, TypeError, "example_inputs must be .* got list"),
        ({"example_inputs": torch.ones(2, 7)}, RuntimeError, "shapes cannot be multiplied"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(arguments, error, message):
    model = nn.Sequential(Reusing(), nn.ReLU(), nn.TransformerEncoderLayer(4, 1, 4))
    before = list(model.modules())
    with pytest.raises(error, match=message):
        replace_activations(model, **arguments)
    assert list(model.modules()) == before
    assert all(module.training and not module._forward_hooks for module in before)
    assert (model[2].activation, model[2].activation_relu_or_gelu) == (F.relu, 1)
