"""parameter_groups."""

import pytest
import torch
from torch import nn

from tanhexp_cuda import LazyLearnableTanhExp, LearnableTanhExp, TanhExpGLU, parameter_groups


def test_decay_reaches_everything_but_alpha_and_a():
    shared = LearnableTanhExp(a=0.5)
    glu = TanhExpGLU(alpha=nn.Parameter(torch.ones(1)))
    model = nn.Sequential(nn.Linear(4, 4), shared, shared, LazyLearnableTanhExp(a=0.5), glu)
    model.alpha = nn.Parameter(torch.ones(1))  # not ours, whatever its name
    optimizer = torch.optim.AdamW(parameter_groups(model, 0.5), lr=0.1, weight_decay=0.9)
    model(torch.ones(2, 4))
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for name, parameter in model.named_parameters():
        factor = 0.95 if name in ("alpha", "0.weight", "0.bias") else 1.0
        torch.testing.assert_close(parameter, before[name] * factor)


def test_a_model_with_no_learned_values_has_the_same_two_groups():
    optimizer = torch.optim.SGD(parameter_groups(nn.Linear(2, 2), 0.1))
    assert [(len(g["params"]), g["weight_decay"]) for g in optimizer.param_groups] == [(2, 0.1), (0, 0)]


def test_bad_arguments():
    with pytest.raises(ValueError, match="weight_decay must be at least 0, got -1"):
        parameter_groups(nn.Linear(2, 2), -1)
    with pytest.raises(TypeError, match="weight_decay must be a number, got NoneType"):
        parameter_groups(nn.Linear(2, 2), None)
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got generator"):
        parameter_groups(nn.Linear(2, 2).parameters(), 0.1)
