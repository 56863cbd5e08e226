"""Fused CUDA and CPU kernels for the TanhExp family, `f(x) = x*tanh(exp(alpha*x) + a)`."""

from ._native.loader import backend
from .batch_norm import BatchNormTanhExp
from .bench.comparison import compare
from .functional import batch_norm_tanhexp, group_norm_tanhexp, tanhexp, tanhexp_glu
from .fuse import fuse, unfuse
from .modules import LazyLearnableTanhExp, LearnableTanhExp, TanhExp, TanhExpGLU
from .optim import parameter_groups
from .recompute import recompute_activations
from .replace import replace_activations
from .replace.pretrained import from_pretrained
from .sharding import shard_activations
from .summary import summary

__version__ = "0.4.0"

__all__ = [
    "BatchNormTanhExp",
    "LazyLearnableTanhExp",
    "LearnableTanhExp",
    "TanhExp",
    "TanhExpGLU",
    "backend",
    "batch_norm_tanhexp",
    "compare",
    "from_pretrained",
    "fuse",
    "group_norm_tanhexp",
    "parameter_groups",
    "recompute_activations",
    "replace_activations",
    "shard_activations",
    "summary",
    "tanhexp",
    "tanhexp_glu",
    "unfuse",
]
