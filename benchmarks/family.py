"""Plot the TanhExp family and its derivative, as alpha and a vary."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks.support import plots
from tanhexp_cuda import tanhexp

_MEMBERS = [(1.0, 0.0), (0.5, 0.0), (3.0, 0.0), (1.0, 0.3), (1.0, -0.5)]  # alpha and a


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("docs/family.png"), help="default: %(default)s")
    options = parser.parse_args(arguments)

    figure = Figure((9, 3.3), layout="constrained")
    values, slopes = figure.subplots(1, 2)
    x = torch.linspace(-4, 2.5, 400, requires_grad=True)
    for index, (alpha, a) in enumerate(_MEMBERS):
        y = tanhexp(x, alpha, a)
        (slope,) = torch.autograd.grad(y.sum(), x)
        width = 1.2 if index else 2.5
        values.plot(x.detach(), y.detach(), linewidth=width, label=f"alpha = {alpha:g}, a = {a:g}")
        slopes.plot(x.detach(), slope, linewidth=width)
    values.set(title="f(x) = x tanh(exp(alpha x) + a)", xlabel="x")
    slopes.set(title="df/dx", xlabel="x")
    for axes in (values, slopes):
        axes.grid(alpha=0.3)
    values.legend(loc="upper left", fontsize="small", ncols=2)
    values.set_ylim(-1.3, 3.2)
    plots.save(figure, options.plot)


if __name__ == "__main__":
    main()
