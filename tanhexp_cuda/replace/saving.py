"""Describing a transformers model's activations in its config, when it is converted and when it is saved.

A module does not know the models that hold it. So a conversion marks each site on its parent, and a
wrapper around `PreTrainedModel.save_pretrained` looks for the marks.
"""

import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from .._model.sites import Site
from ..modules import Activation, LearnableTanhExp
from ..per_call import PerCall
from .description import describe, saved_path, sites_by_key

# From this version on, transformers refuses a `fusion_config` with an unknown name, and quotes that name.
_OLDEST_TRANSFORMERS = "5.6"
REFUSAL = (
    "tanhexp_cuda converted this model: load it with tanhexp_cuda.from_pretrained(loader, path), where "
    "loader is a model class, or any function that takes the path"
)
MARK = "_tanhexp_cuda_sites"


class ConvertedNames(set[str]):
    """A parent's converted attributes. Users pickle it: its class path, and `MARK`, are a stored format."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        super().__init__(names)
        # Unpickling comes through here too, so a process that never converted a model still saves one whole.
        wrap_save_pretrained()


torch.serialization.add_safe_globals([ConvertedNames])


def _is_transformers_loaded() -> bool:
    return "transformers.modeling_utils" in sys.modules


def is_transformers_model(value: object) -> bool:
    return _is_transformers_loaded() and isinstance(value, sys.modules["transformers"].PreTrainedModel)


def check_transformers_version() -> None:
    if (version := TorchVersion(sys.modules["transformers"].__version__)) < _OLDEST_TRANSFORMERS:
        raise RuntimeError(
            f"tanhexp_cuda needs transformers {_OLDEST_TRANSFORMERS} or newer for a transformers model, "
            f"found {version}, which would load it with its old activations and no error"
        )


def mark(sites: Iterable[Site]) -> None:
    for site in sites if _is_transformers_loaded() else ():
        vars(site.ancestors[0]).setdefault(MARK, ConvertedNames()).add(site.attribute)


def is_converted(model: nn.Module) -> bool:
    return any(MARK in vars(module) for module in model.modules())


def without_refusal(fusions: Mapping[str, Any] | None) -> dict[str, Any]:
    """Each release words its refusal in its own way."""
    return {name: value for name, value in (fusions or {}).items() if not name.startswith("tanhexp_cuda ")}


def wrap_save_pretrained() -> None:
    if _is_transformers_loaded():
        _wrap_once(sys.modules["transformers"].PreTrainedModel)


@functools.cache
def _wrap_once(kind: Any) -> None:
    original = kind.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        update_configs(self, kwargs.get("state_dict") or {})
        return original(self, *args, **kwargs)

    kind.save_pretrained = save_pretrained


def update_configs(root: Any, state_dict: Mapping[str, Tensor]) -> None:
    """The inner models are described too, because a loader may take one alone, such as a text model."""
    models = list(filter(is_transformers_model, root.modules()))
    for model in models:
        # In a pickle from 0.3.0, only the config knows which sites were converted.
        if vars(model).pop("_tanhexp_cuda_tracked", False):
            recorded = getattr(model.config, "tanhexp_cuda", {})
            mark(site for key, site in sites_by_key(model).items() if key.lstrip(".") in recorded)
    if not models:
        return
    has_marks = is_converted(root)
    # FSDP and DeepSpeed leave a shard in each Parameter, and pass the whole values as `state_dict`.
    sizes: dict[nn.Module, int] = {
        module: state_dict[key].numel()
        for path, module in root.named_modules()
        if isinstance(module, LearnableTanhExp)
        and (key := saved_path(f"{path}.{module.learn[0]}")) in state_dict
    }
    # A model and its base model share one config, which describes the outer one.
    for model in {id(model.config): model for model in reversed(models)}.values():
        config, sites = model.config, sites_by_key(model) if has_marks else {}
        blocks = {"": model, **{key: site.original for key, site in sites.items()}}
        descriptions = {
            key: describe(s.original, blocks, sizes) for key, s in sites.items() if _needs_describing(s)
        }
        fusions = without_refusal(getattr(config, "fusion_config", None))
        if descriptions:
            check_transformers_version()
            config.tanhexp_cuda, config.fusion_config = descriptions, {**fusions, REFUSAL: True}
        elif vars(config).pop("tanhexp_cuda", None):
            # The config came from another model, which was converted.
            config.fusion_config = fusions or None


def _needs_describing(site: Site) -> bool:
    """Also true of one of our modules that was assigned by hand. A PerCall describes its own entries."""
    parent = site.ancestors[0]
    is_marked = site.attribute in vars(parent).get(MARK, ())
    return (is_marked or isinstance(site.original, Activation)) and not isinstance(parent, PerCall)
