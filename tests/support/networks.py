"""Small networks, and the typed formula as a module, for the tests of whole models."""

import torch
from torch import nn

from tanhexp_cuda import LearnableTanhExp


def formula(x, alpha=1.0, a=0.0, dim=1):
    def along_dim(value):
        if not torch.is_tensor(value):
            return value
        return value.reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim()))

    return x * torch.tanh(torch.exp(along_dim(alpha) * x) + along_dim(a))


class Formula(nn.Module):
    def forward(self, x):
        return formula(x)


class Reusing(nn.Module):
    """Calls one `relu` three times, like a ResNet bottleneck."""

    def __init__(self, widths=(4, 4, 4)):
        super().__init__()
        self.layers = nn.ModuleList(map(nn.Linear, (4, *widths), widths))
        self.relu = nn.ReLU()

    def forward(self, x, between=None, depth=3):
        for layer in self.layers[:depth]:
            x = self.relu(layer(x))
            if between is not None:
                between()
        return x

    def expected(self, x):
        for layer, activation in zip(self.layers, self.relu, strict=True):
            x = formula(layer(x), activation.alpha, activation.a, dim=-1)
        return x


def find(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


def scatter_coefficients(model):
    """Makes every alpha and a different, so that a mix-up changes the result."""
    with torch.no_grad():
        for module in find(model, LearnableTanhExp):
            for parameter in module.parameters():
                parameter += torch.empty_like(parameter).uniform_(-0.3, 0.3)
    return model
