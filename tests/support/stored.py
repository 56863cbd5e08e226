"""The models in tests/fixtures. The pickles there name the classes below, so those must stay.

To add a release, run `PYTHONPATH=. python tests/support/stored.py VERSION` on the oldest supported torch,
and empty `UNRELEASED` in tests/replace/test_stored.py.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from networks import scatter_coefficients
from torch import nn

from tanhexp_cuda import (
    BatchNormTanhExp,
    LazyLearnableTanhExp,
    LearnableTanhExp,
    TanhExp,
    TanhExpGLU,
    fuse,
    replace_activations,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv1d(4, 3, 1), nn.BatchNorm1d(3)
        self.conv2, self.bn2 = nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4)
        self.relu = nn.ReLU()

    def forward(self, x):
        return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))) + x)


def build():
    """Every module that the package can put in a model."""
    model = nn.Sequential(
        Block(),
        BatchNormTanhExp(nn.BatchNorm1d(4), LearnableTanhExp(4)),
        nn.TransformerEncoderLayer(6, 1, 5, batch_first=True),
        TanhExp(inplace=True, alpha=0.5, a=0.25),
        LearnableTanhExp(alpha=0.75, learn="a"),
        TanhExpGLU(alpha=nn.Parameter(torch.ones(3)), a=-0.125),
    )
    return replace_activations(model, LazyLearnableTanhExp, example_inputs=torch.ones(1, 4, 6))


def write(folder):
    folder.mkdir()
    model, x = scatter_coefficients(build()), torch.randn(2, 4, 6)
    model(x)  # moves the running statistics
    with torch.no_grad():
        torch.save({"input": x, "output": model.eval()(x)}, folder / "example.pt")
    torch.save(model.state_dict(), folder / "state_dict.pt")
    torch.save(model, folder / "model.pt")
    torch.save(fuse(model), folder / "fused_model.pt")
    torch.save(LazyLearnableTanhExp(alpha=0.5, learn="alpha", dim=-1), folder / "unsized.pt")


class Autoencoder(nn.Module):
    """Calls one `relu` from two methods: directly, through a helper that both use, and in a loop."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))
        self.norm, self.relu, self.last = nn.BatchNorm1d(4), nn.ReLU(), nn.GELU()

    def step(self, index, x):
        return self.relu(self.layers[index](x))

    def encode(self, x):
        return self.step(1, self.relu(self.norm(self.layers[0](x))))

    def decode(self, z):
        for layer in self.layers[2:4]:
            z = self.relu(layer(z))
        return self.step(4, z)

    def forward(self, x):
        return self.last(self.decode(self.encode(x)))


def shift_input(module, args):
    return args[0] + 0.5


def double_output(module, args, output):
    return output * 2


def write_per_call(folder):
    """A module for each call, with its callers, and a module that inherited hooks."""
    folder.mkdir()
    model, x = Autoencoder().eval(), torch.randn(2, 4)
    model.last.register_forward_pre_hook(shift_input)
    model.last.register_forward_hook(double_output)
    scatter_coefficients(replace_activations(model, LazyLearnableTanhExp, example_inputs=x))
    with torch.no_grad():
        outputs = {name: getattr(model, name)(x) for name in ("__call__", "forward", "encode", "decode")}
    torch.save({"input": x, "outputs": outputs}, folder / "example.pt")
    torch.save(model, folder / "model.pt")
    torch.save(fuse(model, exclude="last"), folder / "fused_model.pt")


class TwoNames(nn.Module):
    """Holds each activation under a name that never runs: one before the name that does, and one after."""

    def __init__(self):
        super().__init__()
        self.before = nn.ReLU()
        self.all_modules = nn.Sequential(nn.Linear(4, 3), self.before, nn.Linear(3, 5), nn.GELU())
        self.after = self.all_modules[3]

    def forward(self, x):
        return self.all_modules(x)


def build_two_names(activation=LazyLearnableTanhExp):
    return replace_activations(TwoNames(), activation, example_inputs=torch.ones(1, 4))


def write_two_names(folder):
    folder.mkdir()
    x, outputs = torch.randn(2, 4), {}
    for activation in (LearnableTanhExp, LazyLearnableTanhExp):
        model = scatter_coefficients(build_two_names(activation))
        torch.save(model.state_dict(), folder / f"{activation.__name__}.pt")
        outputs[activation.__name__] = model(x).detach()
    torch.save(model, folder / "model.pt")
    torch.save({"input": x, "outputs": outputs}, folder / "example.pt")


def write_all(folder):
    """Every kind of fixture, but for 0.3.0's `renamed`: a SegFormer that was saved under transformers 5.6."""
    import stored_transformers

    write(folder)
    write_per_call(folder / "per_call")
    write_two_names(folder / "two_names")
    stored_transformers.write(folder)


def reopen(folder):
    """The model from each kind of file in `folder`."""
    load = partial(torch.load, weights_only=False)
    rebuilt, rebuilt_and_fused = build().eval(), fuse(build().eval())
    for model in (rebuilt, rebuilt_and_fused):
        model.load_state_dict(torch.load(folder / "state_dict.pt"))
    return [rebuilt, rebuilt_and_fused, load(folder / "model.pt"), load(folder / "fused_model.pt")]


if __name__ == "__main__":
    import stored  # so that the pickles name this module, not __main__

    stored.write_all(FIXTURES / sys.argv[1])
