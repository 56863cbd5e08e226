"""What differs between the CPU and the CUDA kernels, and between the torch layers that they stand in for."""

from typing import NamedTuple

import torch


class Traits(NamedTuple):
    fuses_convolution_bias: bool
    """Whether torch adds a convolution's bias in a pass of its own, which the activation can take over."""
    leaves_simple_forms_to_inductor: bool
    """Whether Inductor reaches the memory floor on forms with no sums for each channel."""
    approximates_half_tanh: bool
    """Whether 16-bit input takes the hardware's tanh, which gives sech^2 only an absolute accuracy."""
    filled_only_by_large_tensors: bool
    """Whether a launch needs millions of elements before it is planned as in real training."""
    group_norm_keeps_layout: bool
    """Whether torch's GroupNorm gives a channels_last output for channels_last input."""
    group_norm_autocasts_to_float32: bool
    """Whether torch's GroupNorm widens 16-bit input under autocast."""


CPU = Traits(
    fuses_convolution_bias=False,
    leaves_simple_forms_to_inductor=False,
    approximates_half_tanh=False,
    filled_only_by_large_tensors=False,
    group_norm_keeps_layout=True,
    group_norm_autocasts_to_float32=False,
)
CUDA = Traits(
    fuses_convolution_bias=True,
    leaves_simple_forms_to_inductor=True,
    approximates_half_tanh=True,
    filled_only_by_large_tensors=True,
    group_norm_keeps_layout=torch.__version__ >= "2.15",
    group_norm_autocasts_to_float32=True,
)

BY_DEVICE_TYPE = {"cpu": CPU, "cuda": CUDA}


def traits_of(device: torch.device) -> Traits:
    """A device with no kernels has the CPU's traits."""
    return BY_DEVICE_TYPE.get(device.type, CPU)
