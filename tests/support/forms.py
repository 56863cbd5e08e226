"""Every op with fixed, learned and per-channel parameters, as functions of tensors alone.

tensors = form.inputs(device)    # leaves, in the order of form.names
form(*tensors)                   # the package
form.formula(*tensors)           # the same in plain PyTorch
form.exact(*tensors)             # the same in float64, right for overflowing input too
"""

from dataclasses import dataclass

import oracle
import torch
import torch.nn.functional as F

import tanhexp_cuda

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FIXED = {"alpha": 0.75, "a": 0.125}
STATISTICS = ("running_mean", "running_var")
OPERANDS = {
    "plain": ("x",),
    "inplace": ("x",),
    "bias": ("x", "bias"),
    "bias_inplace": ("x", "bias"),
    "glu": ("x", "up"),
    "glu_packed": ("x",),
    "norm": ("x", "weight", "bias"),
    "norm_residual": ("x", "residual", "weight", "bias"),
    "norm_eval": ("x", "weight", "bias", *STATISTICS),
    "norm_eval_residual": ("x", "residual", "weight", "bias", *STATISTICS),
    "group_norm": ("x", "weight", "bias"),
    "group_norm_residual": ("x", "residual", "weight", "bias"),
}
ACTIVATIONS = ("x", "up", "residual")
RANGES = {
    "alpha": (0.5, 1.5),
    "a": (-0.5, 0.5),
    "weight": (0.5, 1.5),
    "bias": (-0.5, 0.5),
    "running_mean": (-0.5, 0.5),
    "running_var": (0.5, 1.5),
}


def along(value, dim, x):
    """Shapes a parameter to broadcast along one dimension of x."""
    if not isinstance(value, torch.Tensor):
        return value
    if x.dim() == 0:
        return value.reshape(())
    return value.reshape([-1] + [1] * (x.dim() - 1 - dim % x.dim()))


def groups_for(x):
    """Across the tests' shapes this gives one group, several, and one for each channel."""
    if isinstance(x, torch.fx.Proxy):
        return 3  # The traced tests have 6 channels.
    return next(groups for groups in (3, 2, 1) if x.shape[1] % groups == 0)


@dataclass(frozen=True)
class Form:
    op: str
    parameters: str  # "fixed", "learned" or "per_channel"
    dim: int = 1

    def __str__(self):
        return f"{self.op}-{self.parameters}"

    @property
    def names(self):
        return OPERANDS[self.op] + (() if self.parameters == "fixed" else ("alpha", "a"))

    @property
    def differentiable(self):
        """The positions of the inputs that take a gradient."""
        return tuple(i for i, name in enumerate(self.names) if name not in STATISTICS)

    def inputs(self, device, dtype=torch.float32, shape=(4, 6, 5), *, requires_grad=True, seed=0):
        """Inputs for an output of this shape. Parameters are float32, or float64 if x is."""
        generator = torch.Generator(device).manual_seed(seed)
        options = {"device": device, "generator": generator}
        wide = torch.promote_types(dtype, torch.float32)
        tensors = []
        for name in self.names:
            if name in ACTIVATIONS:
                size = (*shape[:-1], 2 * shape[-1]) if self.op == "glu_packed" else shape
                tensor = torch.randn(size, dtype=dtype, **options)
            else:
                shared = name in FIXED and self.parameters == "learned"
                tensor = torch.empty(1 if shared else shape[self.dim], dtype=wide, device=device)
                tensor.uniform_(*RANGES[name], generator=generator)
            tensors.append(tensor.requires_grad_(requires_grad and name not in STATISTICS))
        return tuple(tensors)

    def arguments(self, tensors):
        return {**FIXED, **dict(zip(self.names, tensors, strict=True))}

    def __call__(self, *tensors):
        arguments = self.arguments(tensors)
        x = arguments.pop("x")
        if "inplace" in self.op:
            # A copy, so that the inputs can be leaves and be used again.
            return tanhexp_cuda.tanhexp(x.clone(), dim=self.dim, inplace=True, **arguments)
        if "glu" in self.op:
            return tanhexp_cuda.tanhexp_glu(x, **arguments)
        if "group" in self.op:
            return tanhexp_cuda.group_norm_tanhexp(x, groups_for(x), **arguments)
        if "norm" in self.op:
            mean = arguments.pop("running_mean", None)
            variance = arguments.pop("running_var", None)
            training = "eval" not in self.op
            return tanhexp_cuda.batch_norm_tanhexp(x, mean, variance, training=training, **arguments)
        return tanhexp_cuda.tanhexp(x, dim=self.dim, **arguments)

    def formula(self, *tensors, activation=oracle.typed, norms=F):
        arguments = self.arguments(tensors)
        x, up = arguments["x"], arguments.get("up")
        if self.op == "glu_packed":
            half = x.shape[-1] // 2
            x, up = x[..., :half], x[..., half:]
        if "group" in self.op:
            x = norms.group_norm(x, groups_for(x), arguments["weight"], arguments["bias"])
        elif "norm" in self.op:
            x = norms.batch_norm(
                x,
                arguments.get("running_mean"),
                arguments.get("running_var"),
                arguments["weight"],
                arguments["bias"],
                training="eval" not in self.op,
            )
        if "bias" in self.op:
            x = x + along(arguments["bias"], self.dim, x)
        if "residual" in self.op:
            x = x + arguments["residual"]
        alpha, a = along(arguments["alpha"], self.dim, x), along(arguments["a"], self.dim, x)
        y = activation(x, alpha, a)
        return (y if up is None else y * up).to(tensors[0].dtype)

    def exact(self, *tensors, activation=oracle.capped):
        doubles = (tensor.double() for tensor in tensors)
        return self.formula(*doubles, activation=activation, norms=oracle)


FORMS = [
    Form(op, parameters, dim=-1 if "glu" in op else 1)
    for op in OPERANDS
    for parameters in ("fixed", "learned", "per_channel")
]
