"""What BatchNorm and GroupNorm share. Both take the mean and the variance from a separate op."""

from collections.abc import Collection

import torch
from torch import Tensor

from .._channels import along, cast, widened
from ..reference import Formula, Gradients, Term
from . import checks
from .description import Arguments, Op


class Norm(Op):
    """f((x - mean) / deviation * weight + bias + residual), with channels along dimension 1.

    The channels' sums have shape (channels,) or (samples, channels). `for_channels` spreads a statistic to
    that shape.
    """

    def channel_sums(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def means(self, sums: Tensor, given: Arguments) -> Tensor:
        """Turns the channels' sums into means, in the shape of the statistics."""
        raise NotImplementedError

    def for_channels(self, statistic: Tensor, given: Arguments) -> Tensor:
        return statistic

    def has_own_statistics(self, given: Arguments) -> bool:
        """Whether mean and var are the moments of x, and so depend on x."""
        return True

    def check(self, given: Arguments) -> None:
        shape, eps = given["x"].shape, given["eps"]
        if given["x"].is_nested:
            raise TypeError("x is a nested tensor, expected a dense one: pass its values()")
        if len(shape) < 2:
            raise ValueError(
                f"x has shape {tuple(shape)}, expected at least 2 dimensions (batch, channels, ...)"
            )
        checks.check_number("eps", eps)
        positive = given.get("training", False)
        if eps < 0 or (positive and eps == 0):
            raise ValueError(f"eps is {eps}, expected a {'positive' if positive else 'non-negative'} number")

    def moments(self, given: Arguments) -> tuple[Tensor, Tensor]:
        """The mean and the biased variance, taken about an estimate of the mean to avoid cancellation."""
        x = widened(given["x"])
        estimate = self.means(self.channel_sums(x.detach()), given)
        centred = x - self._broadcast(self.for_channels(estimate, given), x)
        shift = self.means(self.channel_sums(centred), given)
        return estimate + shift, self.means(self.channel_sums(centred * centred), given) - shift * shift

    def differentiable_arguments(self, given: Arguments) -> Arguments:
        # x is widened once, so that the parts of a second derivative cancel before they are rounded.
        given = {**given, "wide_x": widened(given["x"])}
        if not self.has_own_statistics(given):
            return given
        mean, var = self.moments({**given, "x": given["wide_x"]})
        return {**given, "mean": mean, "var": var}

    def term(self, given: Arguments) -> Term:
        return self._term(given, *self._centred_and_scale(given)[:2])

    def backward(
        self, formula: Formula, grad: Tensor, given: Arguments, wanted: Collection[str]
    ) -> Gradients:
        centred, scale, inverse_deviation = self._centred_and_scale(given)
        gradients = formula.deferred_gradients(
            lambda: self._term(given, centred, scale), grad, [*wanted, "z"]
        )
        dz = gradients["residual"] = gradients["z"]
        through_statistics = "x" in wanted and self.has_own_statistics(given)
        if through_statistics or "weight" in wanted or "bias" in wanted:
            dz_sums, product_sums = self.channel_sums(dz), self.channel_sums(dz * centred)
            for name, sums in (("bias", dz_sums), ("weight", product_sums * inverse_deviation)):
                gradients[name] = sums if sums.dim() == 1 else sums.sum(0)
        if "x" in wanted:
            gradients["x"] = dz * self._broadcast(scale, dz)
        if through_statistics:
            offset, slope = self.weighted_means(dz_sums, product_sums, scale, given)
            slope = self._broadcast(slope * inverse_deviation * inverse_deviation, dz)
            gradients["x"] = torch.addcmul(
                gradients["x"] - self._broadcast(offset, dz), centred, slope, value=-1
            )
        return gradients

    def weighted_means(
        self, dz_sums: Tensor, product_sums: Tensor, scale: Tensor, given: Arguments
    ) -> tuple[Tensor, Tensor]:
        """For each channel, the means of dz * scale and dz * scale * (x - mean) over the channel's group."""
        offset, slope = (self.means(sums * scale, given) for sums in (dz_sums, product_sums))
        return self.for_channels(offset, given), self.for_channels(slope, given)

    def _centred_and_scale(self, given: Arguments) -> tuple[Tensor, Tensor, Tensor]:
        x = given["wide_x"] if "wide_x" in given else widened(given["x"])
        mean, var = (self.for_channels(cast(given[name], x.dtype), given) for name in ("mean", "var"))
        inverse_deviation = scale = torch.rsqrt(var + given["eps"])
        if given["weight"] is not None:
            scale = scale * cast(given["weight"], x.dtype)
        return x - self._broadcast(mean, x), scale, inverse_deviation

    def _term(self, given: Arguments, centred: Tensor, scale: Tensor) -> Term:
        # F.batch_norm and F.group_norm sum serially, drop x's strides, and have wrong higher derivatives.
        z = centred * self._broadcast(scale, centred)
        if given["bias"] is not None:
            z = z + along(given["bias"], z, 1)
        if given["residual"] is not None:
            z = z + cast(given["residual"], z.dtype)
        return Term(z, given["alpha"], given["a"], 1)

    @staticmethod
    def _broadcast(values: Tensor, x: Tensor) -> Tensor:
        if values.dim() == 1:
            return along(values, x, 1)
        return values.reshape(*values.shape, *[1] * (x.dim() - 2))
