"""Solve Burgers' equation with a physics-informed network, and give each activation's error and time.

The equation is u_t + u*u_x = 0.2*u_xx, for x in [-1, 1] and t in [0, 1]. Its solution here is a
travelling front, which also gives the initial and boundary values. The error is the relative L2
distance from it on a grid. All variants start from the same weights, and take steps in turn.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import tanhexp_cuda
from benchmarks.report import with_report
from tanhexp_cuda.bench import timing
from tanhexp_cuda.bench.check import check_close
from tanhexp_cuda.bench.command import device_parser, positive, recording
from tanhexp_cuda.bench.contenders import Formula
from tanhexp_cuda.bench.results import Row

_WIDTH, _DEPTH = 64, 4
_VISCOSITY, _FRONT_SPEED = 0.2, 0.5
_EDGE_POINTS = 64  # on each of the three edges whose values are given
_ACTIVATIONS: dict[tuple[str, str], Callable[[], nn.Module]] = {
    ("fixed", "formula"): Formula,
    ("fixed", "ours"): tanhexp_cuda.TanhExp,
    ("fixed", "tanh"): nn.Tanh,
    ("per_channel", "formula"): lambda: Formula(_WIDTH),
    ("per_channel", "ours"): lambda: tanhexp_cuda.LearnableTanhExp(_WIDTH),
}
_COLUMNS = ("points", "steps", "form", "variant", "error", "seconds", "milliseconds", "peak_bytes")


def solution(points: Tensor) -> Tensor:
    x, t = points.unbind(1)
    return _FRONT_SPEED - torch.tanh((x - _FRONT_SPEED * t) / (2 * _VISCOSITY))


def residual(u: Tensor, points: Tensor) -> Tensor:
    u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
    u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
    return u_t + u * u_x - _VISCOSITY * u_xx


def _grid(side: int, device: str) -> Tensor:
    return torch.cartesian_prod(torch.linspace(-1, 1, side), torch.linspace(0, 1, side)).to(device)


class Solver:
    """One network, with its points and its optimizer."""

    def __init__(self, form: str, variant: str, options: argparse.Namespace, dtype: torch.dtype) -> None:
        torch.manual_seed(options.seed)
        layers: list[nn.Module] = []
        for sizes in itertools.pairwise([2] + [_WIDTH] * _DEPTH):
            layers += [nn.Linear(*sizes), _ACTIVATIONS[form, variant]()]
        self.model = nn.Sequential(*layers, nn.Linear(_WIDTH, 1), nn.Flatten(0)).to(options.device, dtype)
        inside = torch.rand(options.points, 2) * torch.tensor([2, 1]) - torch.tensor([1, 0])
        self.inside = inside.to(options.device, dtype).requires_grad_()
        grid = _grid(_EDGE_POINTS, options.device).to(dtype)
        self.edge = grid[(grid[:, 0].abs() == 1) | (grid[:, 1] == 0)]
        self.edge_values = solution(self.edge)
        self.parameters = list(self.model.parameters())
        self.optimizer = torch.optim.Adam(self.parameters, lr=1e-2, fused=True)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, options.steps)

    def loss(self) -> Tensor:
        loss = residual(self.model(self.inside), self.inside).square().mean()
        return loss + F.mse_loss(self.model(self.edge), self.edge_values)

    def gradient(self) -> Tensor:
        return torch.cat([part.flatten() for part in torch.autograd.grad(self.loss(), self.parameters)])

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.loss().backward(inputs=self.parameters)
        self.optimizer.step()
        self.schedule.step()

    @torch.no_grad()
    def error(self) -> float:
        grid = _grid(101, str(self.edge.device))
        return (torch.dist(self.model(grid), solution(grid)) / solution(grid).norm()).item()


def solve(options: argparse.Namespace) -> list[Row]:
    device = torch.device(options.device)
    solvers = {key: Solver(*key, options, torch.float32) for key in _ACTIVATIONS}
    for form in ("fixed", "per_channel"):
        exact = Solver(form, "formula", options, torch.float64).gradient()
        check_close(f"the {form} network's gradient", solvers[form, "ours"].gradient(), exact)
    peaks = {key: timing.peak_bytes(solver.gradient, device) for key, solver in solvers.items()}
    times: dict[tuple[str, str], list[float]] = {key: [] for key in solvers}
    for _ in trange(options.steps, disable=None):
        for key, solver in solvers.items():
            times[key].append(timing.elapsed(solver.step, device))
    return [
        {
            "points": options.points,
            "steps": options.steps,
            "form": form,
            "variant": variant,
            "error": round(solver.error(), 6),
            "seconds": round(sum(times[form, variant]), 3),
            "milliseconds": round(statistics.median(times[form, variant]) * 1e3, 3),
            "peak_bytes": peaks[form, variant],
        }
        for (form, variant), solver in solvers.items()
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = with_report(device_parser(__doc__))
    parser.add_argument("--points", type=positive, help="default: 131072 on CUDA, 4096 on the CPU")
    parser.add_argument("--steps", type=positive, default=300, help="of Adam (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    options.points = options.points or (2**17 if options.device == "cuda" else 2**12)
    with recording("pinn", _COLUMNS, options) as results:
        results.add(solve(options))


if __name__ == "__main__":
    main()
