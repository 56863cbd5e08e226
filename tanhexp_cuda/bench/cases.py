"""What a kernel benchmark measures: one call's op, parameters, shape and layout, and its tensors."""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor, nn

OPS = ("plain", "bias", "gate", "packed_gate", "batch_norm", "batch_norm_add", "group_norm", "group_norm_add")
FORMS = ("fixed", "learned", "per_channel")
DTYPES = ("float16", "bfloat16", "float32", "float64")
PERMUTED_LAYOUTS = ("contiguous", "channels_last", "transposed")
DENSE_LAYOUTS = (*PERMUTED_LAYOUTS, "unaligned")
LAYOUTS = (*DENSE_LAYOUTS, "sliced", "strided")
VALUES = ("normal", "saturated", "left_tail")
GRADIENTS = ("matching", "other_layout", "stride_0")
# `first` is forward and backward, and `no_kernels` the same on the PyTorch ops that stand in for the kernels.
# `second` and `third` differentiate that many times. The rest are transforms of torch.func.
TRANSFORMS = ("jvp", "vmap", "vmap_grad")
USES = ("first", "no_kernels", "second", "third", *TRANSFORMS)

NATIVE_PEERS = ("relu", "gelu", "silu", "mish", "prelu")
# `one_thread` and `tenth` are our own op, on one CPU thread and on a tenth of the elements.
PEERS = ("floor", "formula", "compiled", *NATIVE_PEERS, "one_thread", "tenth")
PHASES = ("forward", "backward", "both")

# Up to this many elements, a call costs more than its arithmetic on any device.
SMALL = 4096

# Reads and writes of an output-sized tensor, by op: (inference, training forward, backward).
_PASSES = {
    "plain": (2, 2, 3),
    "bias": (2, 2, 3),
    "gate": (3, 3, 5),
    "packed_gate": (3, 3, 5),
    "batch_norm": (2, 3, 5),
    "batch_norm_add": (3, 4, 7),
    "group_norm": (3, 3, 5),
    "group_norm_add": (4, 4, 7),
}

Tensors = dict[str, Tensor]


class Labelled(Tensor):
    """A subclass with no dispatch of its own, like MONAI's MetaTensor and torchvision's tv_tensors."""


@dataclass(frozen=True)
class Case:
    """One call. `shape` is the output's; an impossible combination raises ValueError."""

    op: str
    form: str
    shape: tuple[int, ...]
    dtype: str
    layout: str = "contiguous"
    dim: int = 1
    values: str = "normal"
    gradient: str = "matching"
    module: bool = False
    compiled: bool = False
    inference: bool = False
    inplace: bool = False
    use: str = "first"
    groups: int = 32  # of a GroupNorm
    subclass: bool = False  # whether the inputs are `Labelled`

    def __post_init__(self) -> None:
        rank = len(self.shape)
        has_channels = self.form == "per_channel" or self.op == "bias" or self.normalises
        faults = {
            "every size must be positive": min(self.shape) < 1,
            "channels need 2 or more dimensions": has_channels and rank < 2,
            "dim is out of range": has_channels and not -rank <= self.dim < rank,
            "channels_last needs 3 or more dimensions": self.layout == "channels_last" and rank < 3,
            "transposed needs 2 or more dimensions": self.layout == "transposed" and rank < 2,
            "a norm takes 2 to 5 dimensions": self.normalises and rank > 5,
            "only plain and bias run in place": self.inplace and (self.gated or self.normalises),
            "compiling needs a compiler": self.compiled and self.use == "no_kernels",
            "bias has no module": self.module and self.op == "bias",
            "the gate's module is fixed": self.module and self.gated and self.form != "fixed",
        }
        if not self.first_order:
            mapped = self.use in ("vmap", "vmap_grad")
            faults |= {
                "this use is eager, out of place and not inference": any(
                    (self.compiled, self.inplace, self.inference)
                ),
                "this use takes a gate's halves as two tensors": self.op == "packed_gate",
                "PyTorch's norms are no reference for this use": self.normalises and self.use != "second",
                "torch.func is given plain tensors": self.subclass and self.use in TRANSFORMS,
                "torch.func is given functions, not modules": self.module and self.use in TRANSFORMS,
                "vmap needs a batch dimension": mapped and self.channel_dim == 0,
            }
        for fault, found in faults.items():
            if found:
                raise ValueError(f"{self}: {fault}")
        if self.grouped and self.channels % self.groups:
            raise ValueError(f"{self}: {self.groups} groups do not divide the channels")
        if self.normalises and self.values_per_mean == 1:
            raise ValueError(f"{self}: a norm needs more than one value for each mean")

    def __str__(self) -> str:
        words = [self.op, self.form, "x".join(map(str, self.shape)), self.dtype]
        for option in fields(self)[len(words) :]:
            value = getattr(self, option.name)
            if value != option.default:
                flag = option.name if value is True else value
                named = option.name in ("dim", "gradient", "use", "groups")
                words.append(f"{option.name}={value}" if named else flag)
        return " ".join(words)

    @property
    def first_order(self) -> bool:
        return self.use in ("first", "no_kernels")

    @property
    def gated(self) -> bool:
        return self.op in ("gate", "packed_gate")

    @property
    def normalises(self) -> bool:
        return "norm" in self.op

    @property
    def grouped(self) -> bool:
        return self.op.startswith("group_norm")

    @property
    def group_size(self) -> int:
        """How many channels share a norm's moments."""
        return self.channels // self.groups if self.grouped else 1

    @property
    def values_per_mean(self) -> int:
        return self.elements // (self.shape[0] * self.groups if self.grouped else self.channels)

    @property
    def channel_dim(self) -> int:
        return (-1 if self.gated else 1 if self.normalises else self.dim) % len(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[self.channel_dim]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def small(self) -> bool:
        return self.elements <= SMALL

    @property
    def dense(self) -> bool:
        """Whether the floor's passes over memory are all that the call needs."""
        return self.layout in DENSE_LAYOUTS and self.gradient == "matching" and not self.inplace

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def nbytes(self) -> int:
        return self.elements * self.torch_dtype.itemsize

    @property
    def centre(self) -> float:
        """The mean of the activation's input. In the left tail exp(x) is subnormal."""
        subnormal = -725.0 if self.dtype == "float64" else -95.0
        return {"normal": 0.0, "saturated": 30.0, "left_tail": subnormal}[self.values]

    def passes(self, phase: str) -> tuple[int, ...]:
        """The fewest passes over memory, for each of the phase's directions."""
        inference, forward, backward = _PASSES[self.op]
        copy = 2 * self.inplace  # every contender first copies the input that it may overwrite
        return {
            "inference": (copy + inference,),
            "forward": (copy + forward,),
            "backward": (backward,),
            "both": (copy + forward, backward),
        }[phase]


def parse_shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.replace(",", "x").split("x"))


def make_tensors(case: Case, device: torch.device) -> Tensors:
    """Random inputs for the case. `other` is the gate's `up` or a norm's residual.

    `grad` is the output's gradient, and `direction` what a higher derivative or a tangent is taken along.
    """

    def normal(shape: tuple[int, ...], layout: str, mean: float = 0.0) -> Tensor:
        return _empty(shape, layout, case.torch_dtype, device).normal_(mean)

    def uniform(length: int, mean: float) -> Tensor:
        dtype = torch.promote_types(case.torch_dtype, torch.float32)
        return torch.empty(length, dtype=dtype, device=device).uniform_(mean - 0.5, mean + 0.5)

    shape, channels = case.shape, case.channels
    if case.op == "packed_gate":
        tensors = {"x": normal((*shape[:-1], 2 * channels), case.layout)}
        tensors["x"][..., :channels] += case.centre
    else:
        tensors = {"x": normal(shape, case.layout, 0.0 if case.normalises else case.centre)}
    if case.op == "gate" or case.op.endswith("_add"):
        tensors["other"] = normal(shape, case.layout)
    if case.form != "fixed":
        length = channels if case.form == "per_channel" else 1
        tensors |= {"alpha": uniform(length, 1.0), "a": uniform(length, 0.0)}
    if case.op == "bias":
        tensors["bias"] = uniform(channels, 0.0)
    if case.normalises:
        tensors |= {"weight": uniform(channels, 1.0), "bias": uniform(channels, case.centre)}

    for name, tensor in tensors.items():
        if name in ("x", "other"):
            tensors[name] = (
                tensor.as_subclass(Labelled if case.subclass else Tensor).detach().requires_grad_()
            )
        else:
            tensors[name] = nn.Parameter(tensor)
    if case.normalises and not case.grouped:
        tensors |= {"mean": uniform(channels, 0.0), "var": uniform(channels, 1.0)}

    layout = case.layout if case.layout in PERMUTED_LAYOUTS else "contiguous"
    if case.gradient == "other_layout":
        layout = "transposed" if layout == "contiguous" and len(shape) > 1 else "contiguous"
    broadcast = case.gradient == "stride_0"
    tensors["grad"] = normal((), "contiguous").expand(shape) if broadcast else normal(shape, layout)
    if not case.first_order:
        tensors["direction"] = normal(shape, layout)
    return tensors


def _empty(shape: tuple[int, ...], layout: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    def empty(*sizes: int) -> Tensor:
        return torch.empty(sizes, dtype=dtype, device=device)

    match layout:
        case "channels_last":
            return empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        case "transposed":
            return empty(*shape[:-2], shape[-1], shape[-2]).mT
        case "unaligned":
            return empty(math.prod(shape) + 1)[1:].view(shape)
        case "sliced":
            return empty(*shape[:-1], 2 * shape[-1])[..., : shape[-1]]
        case "strided":
            return empty(*shape[:-1], 2 * shape[-1])[..., ::2]
    return empty(*shape)
