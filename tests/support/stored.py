"""The model in tests/fixtures. The pickles there name the classes below, so those must stay.

To add a release, run `PYTHONPATH=. python tests/support/stored.py VERSION` on the oldest supported torch.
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


def write_pretrained(folder):
    """A converted transformers model, as `save_pretrained` writes it."""
    import transformers

    config = transformers.GPT2Config(
        vocab_size=8, n_positions=4, n_embd=4, n_layer=2, n_head=1, bos_token_id=0, eos_token_id=0
    )
    config.initializer_range = 1.0  # so that the activations show in the output
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 5, 2, 7]])
    activations = [LazyLearnableTanhExp, partial(TanhExp, alpha=0.5, a=0.25)]
    scatter_coefficients(replace_activations(model, activations, example_inputs=tokens))
    model.save_pretrained(folder)
    with torch.no_grad():
        torch.save({"input": tokens, "output": model(tokens).logits}, folder / "example.pt")


def reopen(folder):
    """The model from each kind of file in `folder`."""
    load = partial(torch.load, weights_only=False)
    rebuilt, rebuilt_and_fused = build().eval(), fuse(build().eval())
    for model in (rebuilt, rebuilt_and_fused):
        model.load_state_dict(torch.load(folder / "state_dict.pt"))
    return [rebuilt, rebuilt_and_fused, load(folder / "model.pt"), load(folder / "fused_model.pt")]


if __name__ == "__main__":
    import stored  # so that the pickles name this module, not __main__

    stored.write(FIXTURES / sys.argv[1])
    stored.write_pretrained(FIXTURES / sys.argv[1] / "pretrained")
