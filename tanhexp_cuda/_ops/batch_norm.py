"""batch_norm: f(BatchNorm(x) + residual).

With `training`, mean and var must be x's own, and the gradient allows for their dependence on x. Updating the
running statistics is left to batch_moments, so this op has no side effects. In Python the arguments may also
hold "ranks", the processes that share the batch, and "count", the batch's number of values in each channel.
"""

from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._channels import arithmetic_type, cast, is_distributed, sum_except, values_per_channel
from .._torch_compat import are_func_transforms_active, is_exporting
from ..reference import Formula, Gradients
from . import checks, registration, routing, synchronised
from .description import Arguments, Kind
from .norm import Norm

_ops = torch.ops.tanhexp_cuda


class BatchNorm(Norm):
    name = "batch_norm"
    more_tensors: ClassVar = {
        "weight": Kind.PER_CHANNEL,
        "bias": Kind.PER_CHANNEL,
        "residual": Kind.FULL_SIZE,
        "mean": Kind.PER_CHANNEL,
        "var": Kind.PER_CHANNEL,
    }
    required = ("mean", "var")
    options: ClassVar = {"eps": "float", "training": "bool"}
    public_names: ClassVar = {"mean": "running_mean", "var": "running_var"}
    statistics_op = "batch_moments"

    def call(self, given: Arguments, momentum: float, process_group: Any) -> Tensor:
        """In `given`, "mean" and "var" are the running statistics."""
        checks.check(self, given)
        checks.check_number("momentum", momentum)
        x, running = given["x"], (given["mean"], given["var"])
        given = {**given, "training": bool(given["training"])}
        formula = routing.choose(self, given)
        if not given["training"]:
            if routing.needs_graph(given.values()) and not is_exporting() and not torch.jit.is_tracing():
                # The statistics may be updated before backward, with no change to their version counters.
                given = routing.copied(given, ("mean", "var"), opaquely=routing.compiles_backward(given))
            return routing.run(self, given, formula)

        if process_group is not None:
            given = synchronised.with_moments(self, given, process_group, on_kernels=formula is None)
            _move_toward(running, given["mean"], given["var"], given["count"], momentum)
            return synchronised.run(self, given, on_kernels=formula is None)

        if x.numel() == x.shape[1] != 0:
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {x.shape}"
            )
        # A compiled backward may recompute the moments, and would then need the old running statistics.
        if formula is None and not is_distributed(x) and not is_compiling():
            mean, var = _ops.batch_moments(
                routing.in_one_dtype(self, given)["x"].detach(), *running, momentum
            )
        else:
            if formula is None:
                mean, var = _ops.batch_moments(
                    routing.in_one_dtype(self, given)["x"].detach(), None, None, 0.0
                )
            else:
                mean, var = self.moments(given if formula.differentiable else {"x": x.detach()})
            _update_statistics(running, x, mean.detach(), var.detach(), momentum)
        return routing.run(self, {**given, "mean": mean, "var": var}, formula)

    def check(self, given: Arguments) -> None:
        training = given["training"]
        if not isinstance(training, (bool, int, np.bool_)):
            raise TypeError(f"training is a {type(training).__name__}, expected a bool")
        super().check(given)
        for key, name in self.public_names.items():
            if given[key] is None:
                if not training or given["mean"] is not given["var"]:
                    when = "the other running statistic is given" if training else "training=False"
                    raise ValueError(f"{name} is None, expected a tensor when {when}")
            elif routing.needs_graph([given[key]]):
                raise ValueError(f"{name} requires grad, expected a statistic that does not")

    def has_own_statistics(self, given: Arguments) -> bool:
        return given["training"]

    def channel_sums(self, values: Tensor) -> Tensor:
        return sum_except(values, 1)

    def means(self, sums: Tensor, given: Arguments) -> Tensor:
        if "ranks" in given:
            return given["ranks"].sum(sums) / given["count"].clamp(min=1)
        return routing.completed(sums) / max(values_per_channel(given["x"]), 1)

    def weighted_means(
        self, dz_sums: Tensor, product_sums: Tensor, scale: Tensor, given: Arguments
    ) -> tuple[Tensor, Tensor]:
        if "ranks" not in given:
            return super().weighted_means(dz_sums, product_sums, scale, given)
        dz_mean, product_mean = synchronised.gradient_means(dz_sums, product_sums, given)
        return dz_mean * scale, product_mean * scale

    def statistics_on_shards(self, x: Tensor, options: tuple[Any, ...], ranks: Any) -> tuple[Tensor, Tensor]:
        mean, var = _ops.batch_moments(x, *options)
        return synchronised.joint_moments(x, mean, var, ranks, eps=0.0)[:2]

    def backward_on_shards(
        self, grad: Tensor, given: Arguments, wanted: Collection[str], ranks: Any
    ) -> Gradients:
        if not given["training"]:
            return self.run_backward_kernel(grad, given, wanted)
        count = given["mean"].new_full((), values_per_channel(ranks.whole))
        return synchronised.backward_on_kernels(self, grad, {**given, "ranks": ranks, "count": count}, wanted)

    def define_helpers(self) -> None:
        def fake(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
            mean = x.new_empty(x.shape[1], dtype=arithmetic_type(x))
            return mean, torch.empty_like(mean)

        def composite(_: Formula, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
            mean, var = self.moments({"x": x.detach()})
            _update_statistics(rest[:2], x, mean, var, rest[2])
            return mean, var

        running = "Tensor(a!)? running_mean, Tensor(b!)? running_var"
        signature = f"(Tensor x, {running}, float momentum) -> (Tensor, Tensor)"
        registration.define("batch_moments", signature, fake, composite, mutates=True)
        registration.define(
            "batch_norm_input_gradient",
            "(Tensor x, Tensor? alpha, Tensor? a, Tensor? weight, Tensor? bias, Tensor incoming, "
            "Tensor mean, Tensor var, Tensor dz_mean, Tensor dz_normalised_mean, "
            "float alpha_value, float a_value, float eps, bool is_dz) -> Tensor",
            lambda x, *_: torch.empty_like(x),
            full_size=[0, 5],
        )


def _move_toward(running: tuple[Any, ...], mean: Tensor, var: Tensor, count: Tensor, momentum: float) -> None:
    """Updates the running statistics, unless the batch is too small to have a variance."""
    if running[0] is None:
        return
    unbiased = var * (count / (count - 1).clamp(min=1))
    for statistic, observed in zip(running, (mean, unbiased), strict=True):
        wide = cast(statistic, mean.dtype)
        # Adding a share of `observed - wide` would round away a small variance when the momentum is 1.
        statistic.copy_(torch.where(count > 1, wide * (1 - momentum) + observed * momentum, wide))


def _update_statistics(
    running: tuple[Any, ...], x: Tensor, mean: Tensor, var: Tensor, momentum: float
) -> None:
    running_mean, running_var = running
    if running_mean is None or 0 in x.shape:
        return
    count = values_per_channel(x)
    if is_distributed(x):
        return _move_toward(running, mean, var, torch.full_like(mean, count), momentum)
    # The version counters must stay as they are, or an earlier native call's backward would refuse to run.
    if is_dynamo_compiling() and not is_exporting() and not are_func_transforms_active():
        aliases = running_mean.data, running_var.data
        return _move_toward(aliases, mean, var, torch.full_like(mean, count), momentum)
    # Other tracers cannot follow `.data`. F.batch_norm writes each statistic instead, from a batch of
    # two rows that has exactly the wanted mean or variance.
    spread = (var.clamp(min=0) * (count / (2 * count - 2))).sqrt()
    new_mean, new_var = cast(running_mean, mean.dtype), cast(running_var, mean.dtype)
    F.batch_norm(torch.stack((mean, mean)), new_mean, new_var.clone(), training=True, momentum=momentum)
    F.batch_norm(torch.stack((-spread, spread)), new_mean.clone(), new_var, training=True, momentum=momentum)
    for statistic, updated in ((running_mean, new_mean), (running_var, new_var)):
        if statistic.dtype != mean.dtype:
            statistic.copy_(updated)


BATCH_NORM = BatchNorm()
