"""Bodies of a `forward`, as source, and the block that runs them."""

import itertools
import linecache
import sys
import textwrap
import types

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tanhexp_cuda import LearnableTanhExp, TanhExp, tanhexp

_file_numbers = itertools.count()


class Parts(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.conv, self.other = nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1)
        self.norm, self.norm2 = nn.BatchNorm1d(4, **options), nn.BatchNorm1d(4)
        self.act, self.act_ = LearnableTanhExp(4), LearnableTanhExp(4, inplace=True)
        self.fixed, self.last_axis = TanhExp(alpha=0.5), LearnableTanhExp(4, dim=-1)
        self.shortcut = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))
        self.layers = nn.ModuleList([nn.BatchNorm1d(4), nn.Identity(), TanhExp(True)])
        self.idle, self.drop, self.relu_ = nn.Dropout(0.0), nn.Dropout(0.5), nn.ReLU(inplace=True)
        self.flag, self.nothing, self.tanhexp = True, None, TanhExp()
        self.order = ("norm", "act")

    @property
    def named_norm(self):
        return self.norm

    @property
    def drift(self):
        return self.norm.running_mean.sum().item()

    def overwriting(self, tensor):
        """Yields two layers, and changes `tensor` between them."""
        yield self.norm
        tensor.data.mul_(2)
        yield self.act


class Block(Parts):
    def forward(self, x):
        return self.act(self.norm(self.conv(x)) + x)


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return y.square()

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


class Subclass(torch.Tensor):
    pass


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        y = super().__torch_function__(func, types, args, kwargs)
        return -y if func is F.batch_norm else y


def defined(source):
    """The names that `source` defines. Its text can be found as that of a notebook's cell can."""
    number = next(_file_numbers)
    file, module = f"<forward {number}>", types.ModuleType(f"forward_{number}")
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    sys.modules[module.__name__] = module  # torch 2.11's compiler finds a function's globals by this name.
    names = vars(module)
    names |= {"torch": torch, "nn": nn, "F": F, "checkpoint": checkpoint, "tanhexp": tanhexp}
    names |= {"Parts": Parts, "Squared": Squared, "Subclass": Subclass, "Negating": Negating}
    exec(compile(source, file, "exec"), names)
    return names


def block(body, **options):
    """A module whose `forward` takes `x`, sets `h = self.conv(x)`, and goes on with `body`."""
    lines = textwrap.indent(f"h = self.conv(x)\n{body}", " " * 8)
    return defined(f"class Block(Parts):\n    def forward(self, x):\n{lines}\n")["Block"](**options)


NORM, RESIDUAL, GATE = ("norm",), ("norm", "residual"), ("gate",)

# As in mmcv's ConvModule.
COUNTING_LOOP = """
index = 0
while index < len(self.order):
    step = self.order[index]
    if step == "norm" and index + 1 < len(self.order) and self.order[index + 1] == "act":
        h = self.named_norm(h)
    elif step == "act" and self.flag:
        h = self.act_(h)
    index += 1
return h
"""

# Each body, and what its activations are fused with.
FUSABLE = {
    "return self.act(self.norm(h))": [NORM],
    "return self.act(self.norm(h) + x)": [RESIDUAL],
    "return self.act_(h.sin() + self.norm(h))": [RESIDUAL],
    "r = h.mT\nreturn self.act(self.norm(h) + r)": [RESIDUAL],
    "y = self.norm(h)\ny += x\nreturn self.act_(y)": [RESIDUAL],
    "y = self.norm(h)\ny += self.shortcut(x)\nreturn self.act_(y)": [RESIDUAL],
    "y = self.norm(h)\nif self.nothing is None:\n x = self.other(x)\nreturn self.act(y + x)": [RESIDUAL],
    "y: torch.Tensor = self.norm(h)\nz = y\nreturn self.act(z), self.flag": [NORM],
    "y = self.norm(h) if self.flag else h\nreturn self.act(self.idle(y)) if self.flag else y": [NORM],
    "y = self.norm(h)\nreturn self.act(y).flatten(1)": [NORM],
    "kept = []\ny = self.norm(h)\nkept.append(self.act(y))\nreturn kept": [NORM],
    "self.norm(h + 1)\nreturn self.act(self.norm(h)) * self.act(self.norm(h.sin()))": [NORM, NORM],
    "for layer in self.layers:\n h = layer(h)\nreturn h": [NORM],
    "for i in range(len(self.layers)):\n h = self.layers[i](h)\nreturn h": [NORM],
    "y = getattr(self, f'norm{2}')(h)\nreturn getattr(self, 'act')(y)": [NORM],
    "return [self.act(norm(h)) for norm in (self.norm, self.norm2)]": [NORM, NORM],
    "y = self.norm(h)\ny = self.act(y)\nreturn tuple(v for v in [y]), [y for _ in range(2)]": [NORM],
    "with torch.no_grad():\n y = self.norm(h)\n y = self.act(y)\nreturn y * h": [NORM],
    "try:\n return self.act(self.norm(h))\nfinally:\n self.flag = False": [NORM],
    "def inner(h):\n h = self.norm(h)\n return self.act(h)\nreturn inner(h)": [NORM],
    "self.__y = self.act(self.norm(h))\nreturn self._Block__y": [NORM],
    "self.drop.eval()\nreturn self.act(self.drop(self.norm(h)))": [NORM],
    "return tanhexp(self.norm(h))": [NORM],
    "return self.tanhexp(self.norm(h))": [NORM],
    "y = self.norm(h)\nreturn tanhexp(y, 0.5, a=0.1)": [NORM],
    "r = x * 1\nr += self.act(self.norm(h) + r)\nreturn r": [RESIDUAL],
    "r = x * 1\nself.other(r)\nalias = r\ny = self.act(self.norm(h) + r)\nalias *= 2\nreturn y": [RESIDUAL],
    COUNTING_LOOP: [NORM],
    "y = self.norm(h)\nlayer = self.layers[1 + 1]\nreturn layer(y)": [NORM],
    "y = self.act(self.norm(h))\nreturn y.mean((1, 2)), y.to(x.dtype), y.sin().view(x.shape)": [NORM],
    "y = self.act(self.norm(h))\nmean = y.mean\nreturn mean((1, 2)), self.norm.weight.to(y)": [NORM],
    "return self.fixed(h) * self.other(x)": [GATE],
    "return self.fixed(self.other(h)) * x": [GATE],
    "h = h.sin()\nup = self.other(x)\nreturn self.fixed(h) * up": [GATE],
    "return self.fixed(h) * self.drop(x).sin()": [GATE],
    "return x * self.last_axis(h)": [GATE],
    "gate, up = h.chunk(2, -1)\nreturn up * self.fixed(gate)": [GATE],
    "y = self.fixed(h)\ny *= x\nreturn y": [GATE],
}

AWKWARD = [
    # The norm's output has another use.
    "return self.norm(h)",
    "y = self.norm(h)\nreturn y.sin() * self.act(y)",
    "y = self.norm(h)\nreturn self.act(y) * y.sin()",
    "y = self.norm(h)\nreturn self.act(y) * tanhexp(y)",
    "y = self.norm(h)\nz = y + h\ny.mul_(2)\nreturn self.act(z) * y",
    "y = self.norm(h)\ny[0].mul_(3)\nreturn self.act(y) + Squared.apply(y)",
    "y = alias = self.norm(h)\nalias += h\nreturn self.act(y)",
    "y = self.norm(h)\nalias = y\ny += h\nreturn self.act(y), alias",
    "y = self.norm(h)\nself.act_(y)\nreturn Squared.apply(y)",
    "y = self.norm(h)\nkept = [y]\nreturn self.act_(y), kept",
    "y = self.norm(h)\nlater = lambda: y\nreturn self.act_(y), later()",
    "y = self.norm(h)\nreturn [self.act(y) for _ in range(2)]",
    "y = self.norm(h)\nlater = (y for _ in range(2))\nreturn self.act_(y), list(later)",
    "y = self.norm(h)\nfor _ in range(2):\n h = self.act(y)\nreturn h",
    "y = h\nwhile True:\n z = self.act(y)\n if y is not h:\n  break\n y = self.norm(h)\nreturn y, z",
    "y = self.norm(h)\ntry:\n y = self.act(y).nothing\nexcept AttributeError:\n pass\nreturn y",
    "y = self.norm(h)\nreturn locals()['y']",
    "y = self.norm(h)\nmatch y:\n case torch.Tensor(dtype=torch.float64):\n  return self.act(y)",
    "y = self.norm(h)\ny.register_hook(lambda grad: grad * 3)\nreturn self.act(y)",
    "y = self.norm(h)\nz = self.act(y) * y\nreturn z * torch.autograd.grad(z.sum(), y, retain_graph=True)[0]",
    "self.z = self.norm(h)\nreturn self.act(self.z)",
    "z = self.norm(h)\nt = torch.empty(0).to(h)\nt.data = z\nreturn t + 0, z.tolist(), nn.Parameter(z)",
    "return self.act(torch.from_numpy(self.norm(h).numpy(force=True)).to(h)) * h",
    "total = h.clone()\nalias = total\ntotal += self.norm(h)\nreturn self.act(total), alias",
    # Something changes while the norm would be waiting.
    "y = self.norm(h)\nmean = self.norm.running_mean.clone()\nreturn self.act(y) + mean",
    "y = self.norm(h)\ndrift = self.drift\nreturn self.act(y) + drift",
    "y = self.norm(h)\nif self.norm.num_batches_tracked == 1:\n return y\nreturn self.act(y)",
    "mean = self.norm.running_mean\ny = self.norm(h)\nshifted = mean + 1\nreturn self.act(y), shifted",
    "count = self.norm.num_batches_tracked\ny = self.norm(h)\nfirst = count == 1\nreturn self.act(y), first",
    "total = h.clone()\nalias = total\ntotal += self.other(x)\nself.act_(total)\nreturn alias",
    "y = self.norm(h)\nh.data.mul_(2)\nreturn self.act(y).detach() * x",
    "y = self.norm(h)\nself.relu_(h)\nreturn self.act(y).detach() * x",
    "y = self.norm(h)\nself.act_(h)\nreturn self.act(y).detach() * x",
    "r = h.clone()\ny = self.norm(h) + r\nr[0] = 0\nreturn self.act(y)",
    "y = self.norm(h)\nself.norm.weight.data = self.norm.weight * 2\nreturn self.act(y).detach() * x",
    "y = self.norm(h)\nself.train(not self.training)\nreturn self.act(y)",
    "y = h\nfor layer in self.overwriting(h):\n y = layer(y)\nreturn y.detach() * x",
    "first = self.norm(h)\nsecond = self.norm(h * 2 + 1)\nreturn self.act(second) * self.act(first)",
    "with torch.no_grad():\n y = self.norm(h)\nreturn self.act(y)",
    "y = self.norm(h)\nwith torch.no_grad():\n y += h\nreturn self.act(y)",
    "y = self.norm(h)\nwith torch.no_grad():\n y = self.act(y)\nreturn y * h",
    "y = self.norm(h)\ndel y\nreturn h",
    "y = self.fixed(h)\nh.data.mul_(2)\nreturn (y * x).detach() * x",
    "return (self.fixed(h) * self.relu_(h)).detach() * x",
    "y = self.other(h)\nwith torch.no_grad():\n y = self.act_(y) * x.sin()\nreturn y * h",
    # A value is used in another grad mode than it was made in.
    "y = self.other(h)\nwith torch.no_grad():\n y += self.norm(h)\nreturn y",
    "with torch.inference_mode():\n r = self.other(x)\nreturn self.act(self.norm(h) + r)",
    # Unfused, backward needs nothing of the norm.
    "self.norm.requires_grad_(False)\ny = h.detach() * 2\ny += self.act(self.norm(y))\nreturn y",
    # The fused op would mean something else.
    "return self.act(self.drop(self.norm(h)))",
    "return self.act(self.norm(h) + h + h)",
    "y = self.norm(h)\ny += y\nreturn self.act(y)",
    "return self.act(self.norm(h) + 1), self.act(self.norm(h) + h[0]), self.act(self.norm(h) + h.float())",
    "return self.act(self.norm(h) + h.as_subclass(Subclass)).as_subclass(torch.Tensor)",
    "return self.last_axis(self.norm(h)), tanhexp(self.norm(h), bias=self.act.a)",
    "return h * self.act(self.norm(h.mT)).stride(1) * self.act(h.mT + self.norm(h)).stride(1)",
    "return self.act(h) * x, self.fixed(h) * x[0], self.fixed(h) * 2, (x.mT * self.fixed(h)).stride()",
    "gate = h.detach()\ny = self.fixed(gate) * x\ngate += 1\nreturn y",
    # Checkpoints within the chain.
    "return checkpoint(self.act, self.norm(h), use_reentrant=False)",
    "return self.act(checkpoint(self.shortcut, x, use_reentrant=True) + x)",
]
