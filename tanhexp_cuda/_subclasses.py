"""Tells tensor subclasses that only carry metadata from those that define their own dispatch."""

from collections.abc import Iterable

from torch import Tensor, nn

from ._torch_compat import constant_under_compile


def has_native_dispatch(value: object) -> bool:
    """Whether `value` is a tensor on which torch's own kernels, and so ours, run directly.

    True for a subclass that only carries metadata, such as MONAI's MetaTensor. False for one with its own
    `__torch_dispatch__`, such as DTensor or FakeTensor, and for what tracers pass in a tensor's place.
    """
    kind = type(value)
    return kind in (Tensor, nn.Parameter) or (isinstance(value, Tensor) and _inherits_dispatch(kind))


def all_have_native_dispatch(values: Iterable[object]) -> bool:
    """The same for every tensor among `values`."""
    return all(has_native_dispatch(value) for value in values if isinstance(value, Tensor))


@constant_under_compile
def _inherits_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__
