"""How a transformers config describes a model's activations, under the key "tanhexp_cuda".

Users save these descriptions, so they are a stored format.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._model.sites import Site, all_sites
from ..modules import COEFFICIENTS, Activation, LearnableTanhExp, TanhExp
from ..per_call import PerCall

Description = dict[str, Any]

# Checkpointing, FSDP and torch.compile add these to a module's path, and saving takes them out again.
_WRAPPED_MODULES = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")
_STATELESS = {
    getattr(nn, name) for name in nn.modules.activation.__all__ if name not in ("MultiheadAttention", "PReLU")
}
# A config may come from anyone, so only these classes are built from one, and only with these keys.
_WRITTEN_KEYS: dict[Any, set[str]] = {
    TanhExp: {"inplace", *COEFFICIENTS},
    LearnableTanhExp: {"inplace", *COEFFICIENTS, "learn", "num_parameters", "dim"},
    **{kind: set(getattr(kind, "__constants__", ())) for kind in _STATELESS},
}


def saved_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPED_MODULES)


def sites_by_key(model: Any) -> dict[str, Site]:
    """A key is a path within the base model, which holds under any head, or a dot and a path in the head."""
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    paths = ((saved_path(site.path), site) for site in all_sites(model))
    return {
        path.removeprefix(prefix) if path.startswith(prefix) else f".{path}": site for path, site in paths
    }


def describe(module: Any, blocks: Mapping[str, Any], sizes: Mapping[nn.Module, int]) -> Description:
    """`blocks` has the model's modules by key, and `sizes` the true lengths of sharded values."""
    kind = type(module)
    if isinstance(module, PerCall):
        return {
            "class": "PerCall",
            "calls": [describe(entry, blocks, sizes) for entry in module],
            "block": next((key for key, block in blocks.items() if module.counts_within(block)), None),
            "callers": [[list(caller) for caller in callers] for callers in module.callers],
            "only_forward": module.only_forward,
        }
    if isinstance(module, TanhExp | LearnableTanhExp) and kind.forward is Activation.forward:
        values = {name: getattr(module, name) for name in COEFFICIENTS}
        options: Description = {"class": "TanhExp"}
        if isinstance(module, LearnableTanhExp):
            values.update({name: module.initial[name] for name in module.learn})
            options = {"class": "LearnableTanhExp", "learn": list(module.learn), "dim": module.dim}
            options["num_parameters"] = sizes.get(module, module.num_parameters)
        if all(torch.as_tensor(value).numel() == 1 for value in values.values()):
            return {**options, "inplace": module.inplace, **{name: float(v) for name, v in values.items()}}
    if kind in _STATELESS:
        return {"class": kind.__name__, **{name: getattr(module, name) for name in _WRITTEN_KEYS[kind]}}
    return {"class": f"{kind.__module__}.{kind.__qualname__}", "repr": repr(module)}


def build(description: Description, blocks: Mapping[str, Any]) -> nn.Module:
    options = dict(description)
    name = options.pop("class", None)
    if name == "PerCall" and (block := blocks.get(options["block"])) is not None:
        entries = [build(entry, {}) for entry in options["calls"]]
        per_call = PerCall(entries, options["callers"], only_forward=options["only_forward"])
        per_call.count_within(block)
        return per_call
    for kind, keys in _WRITTEN_KEYS.items():
        if kind.__name__ == name and options.keys() <= keys:
            # ReLU6 has constants that its constructor does not take.
            return kind(**{key: options[key] for key in inspect.signature(kind).parameters if key in options})
    raise ValueError(
        f"tanhexp_cuda cannot rebuild {name} with the options {sorted(options)}; build the model from its "
        "config, convert it as before, and load its state_dict"
    )
