"""Saving and loading converted transformers models.

A converted model's config describes its activations under the key "tanhexp_cuda". That is a stored format.
"""

import copy
import gc
import sys
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from .._model.sites import Site
from .._torch_compat import hooks_of
from ..modules import COEFFICIENTS, Activation, LazyLearnableTanhExp, LearnableTanhExp, TanhExp
from ..per_call import Caller, PerCall

# transformers refuses to load a model whose `fusion_config` has an unknown name, and quotes that name.
_MARKER = "tanhexp_cuda converted this model: load it with tanhexp_cuda.from_pretrained(model_class, path)"
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")

Description = dict[str, Any]


def from_pretrained(model_class: Any, name_or_path: Any, **options: Any) -> Any:
    """`model_class.from_pretrained(name_or_path, **options)` for a transformers model that was converted.

    `model_class` is a model's class or an auto class, such as `AutoModelForCausalLM`. The model comes back
    with the activations that it was saved with, and their learned values.
    """
    import transformers

    if not (hasattr(model_class, "from_pretrained") and hasattr(model_class, "__mro__")):
        raise TypeError(f"model_class must be a model class or an auto class, got {model_class!r}")
    is_auto = transformers.PreTrainedModel not in model_class.__mro__
    reader = transformers.AutoConfig if is_auto else model_class.config_class
    read = partial(reader.from_pretrained, **{key: options[key] for key in _HUB_OPTIONS if key in options})
    config = options.get("config") or name_or_path
    if not isinstance(config, transformers.PreTrainedConfig):
        config = read(config)
    descriptions = getattr(config, "tanhexp_cuda", None)
    if not descriptions and options.get("config") and name_or_path is not None:
        # The caller's config may be that of the model before it was converted. The folder need not have one.
        with suppress(OSError, ValueError):
            descriptions = getattr(read(name_or_path), "tanhexp_cuda", None)
    if not descriptions:
        return model_class.from_pretrained(name_or_path, **options)
    if is_auto:
        with torch.device("meta"):
            trust = options.get("trust_remote_code")
            model_class = type(model_class.from_config(copy.deepcopy(config), trust_remote_code=trust))

    def build_converted(_: type, *args: Any, **kwargs: Any) -> nn.Module:
        model = model_class(*args, **kwargs)
        _restore(model, descriptions)
        return model

    # The library builds the model through this subclass, and so loads our values as it does any weights.
    members = {"__new__": build_converted, "__module__": model_class.__module__}
    loader: Any = type(model_class.__name__, (model_class,), members)
    fusions = options.pop("fusion_config", None) or getattr(config, "fusion_config", None) or {}
    fusions = {name: value for name, value in fusions.items() if name != _MARKER}
    wants_info = options.pop("output_loading_info", False)
    model, info = loader.from_pretrained(
        name_or_path, fusion_config=fusions, output_loading_info=True, **options
    )
    _check_values_were_loaded(model, {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])})
    return (model, info) if wants_info else model


def _check_values_were_loaded(model: nn.Module, not_loaded: set[str]) -> None:
    """The library would leave them as uninitialised memory."""
    for path, module in model.named_modules():
        for name in module.learn if isinstance(module, LearnableTanhExp) else ():
            if f"{path}.{name}" in not_loaded:
                raise ValueError(
                    f"the config says that tanhexp_cuda converted this model, but the weights lack "
                    f"{path}.{name}; a model built from a converted one's config must be converted too"
                )


def is_transformers_model(value: object) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(value, library.PreTrainedModel)


def record_conversion(sites: list[Site]) -> None:
    """Writes the new activations into the config of each transformers model that holds one."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not sites:
        return
    # A module does not know its parents, and the caller may have passed us only a part of the model.
    everything = gc.get_objects() + [ancestor for site in sites for ancestor in site.ancestors]
    kinds = {kind for kind in set(map(type, everything)) if library.PreTrainedModel in kind.__mro__}
    places = {(site.ancestors[0], site.attribute) for site in sites}
    models = {value for value in everything if type(value) in kinds and hasattr(value, "config")}
    changed = {model: paths for model in models if (paths := _paths_of(model, places))}
    # Models that were built from one config object share it, so the converted ones get a copy.
    copies: dict[int, Any] = {}
    for model in changed:
        copy.deepcopy(model.config, copies)
    for module in {module for model in changed for module in model.modules()}:
        for name, value in vars(module).items():
            if isinstance(value, library.PreTrainedConfig):
                vars(module)[name] = copies.get(id(value), value)
    # A model and its base model share one config. The outer one has all the sites, so it is recorded.
    outermost = {id(m.config): m for m in sorted(changed, key=lambda m: len(list(m.modules())))}
    for model in outermost.values():
        _track(model, [*getattr(model.config, "tanhexp_cuda", ()), *changed[model]])


def _by_path(model: Any) -> dict[str, nn.Module]:
    """Paths leave out the base model's name, so that they hold under any head."""
    prefix = f"{model.base_model_prefix}."
    return {name.removeprefix(prefix): m for name, m in model.named_modules(remove_duplicate=False)}


def _paths_of(model: Any, places: set[tuple[nn.Module, str]]) -> list[str]:
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    split = (name.rpartition(".") for name in names)
    found = (f"{p}.{child}".lstrip(".") for p, _, child in split if (model.get_submodule(p), child) in places)
    return [name.removeprefix(f"{model.base_model_prefix}.") for name in found]


def _track(model: Any, paths: list[str]) -> None:
    config = model.config
    config.tanhexp_cuda = _describe_all(model, paths)
    config.fusion_config = {**(getattr(config, "fusion_config", None) or {}), _MARKER: True}
    if "_tanhexp_cuda_tracked" not in vars(model):
        model._tanhexp_cuda_tracked = True
        model.register_state_dict_pre_hook(update_config)
    if any(isinstance(module, LazyLearnableTanhExp) for module in model.modules()):
        hook = UpdateWhenSized()
        hook.handle = model.register_forward_hook(hook)


class UpdateWhenSized:
    """Records the sizes that lazy modules take in their first call."""

    handle: Any

    def __call__(self, model: Any, *_: Any) -> None:
        model.config.tanhexp_cuda = _describe_all(model, list(model.config.tanhexp_cuda))
        if not any(isinstance(module, LazyLearnableTanhExp) for module in model.modules()):
            self.handle.remove()


def update_config(model: Any, *_: Any) -> None:
    """`save_pretrained` has written the config by the time it asks for the weights, so this can only warn."""
    recorded = getattr(model.config, "tanhexp_cuda", {})
    if "peft_config" in vars(model):
        return
    # A wrapper, as for checkpointing, may hide a path, and sharding may hide a size.
    now = {**recorded, **_describe_all(model, list(recorded))}
    for path, description in now.items():
        if "num_parameters" in description and recorded[path].get("num_parameters"):
            description["num_parameters"] = recorded[path]["num_parameters"]
    if now != recorded:
        model.config.tanhexp_cuda = now
        warnings.warn(
            "tanhexp_cuda: the activations were changed after replace_activations, and the model's config "
            "has only now been updated; if this is save_pretrained, call it once more",
            stacklevel=2,
        )


def _describe_all(model: Any, paths: list[str]) -> dict[str, Description]:
    modules = _by_path(model)
    # A call of a PerCall that was converted again is described with the PerCall.
    paths = [p for p in paths if p in modules and not isinstance(modules.get(p.rpartition(".")[0]), PerCall)]
    return {path: _describe(modules[path], modules) for path in paths}


def _describe(module: nn.Module, modules: dict[str, nn.Module]) -> Description:
    kind = type(module)
    if isinstance(module, PerCall):
        blocks = (
            path
            for path, block in modules.items()
            if any(getattr(table[key], "__self__", None) is module for table, key, _ in hooks_of(block))
        )
        return {
            "class": "PerCall",
            "calls": [_describe(entry, modules) for entry in module],
            "block": next(blocks, None),
            "callers": [[list(caller) for caller in callers] for callers in module.callers],
            "only_forward": module.only_forward,
        }
    if isinstance(module, TanhExp | LearnableTanhExp) and kind.forward is Activation.forward:
        values = {name: getattr(module, name) for name in COEFFICIENTS}
        options: Description = {"class": "TanhExp"}
        if isinstance(module, LearnableTanhExp):
            values.update({name: module.initial[name] for name in module.learn})
            options = {"class": "LearnableTanhExp", "learn": list(module.learn)}
            options.update(num_parameters=module.num_parameters, dim=module.dim)
        if all(torch.as_tensor(value).numel() == 1 for value in values.values()):
            return {**options, "inplace": module.inplace, **{name: float(v) for name, v in values.items()}}
    if kind.__module__ == "torch.nn.modules.activation" and not module.state_dict():
        return {
            "class": kind.__name__,
            **{name: getattr(module, name) for name in getattr(kind, "__constants__", ())},
        }
    return {"class": f"{kind.__module__}.{kind.__qualname__}"}


def _restore(model: Any, descriptions: dict[str, Description]) -> None:
    modules = _by_path(model)
    # A site is missing if it belongs to a head that this class lacks.
    paths = [path for path in descriptions if path in modules]
    if not paths:
        raise ValueError(f"{type(model).__name__} has none of the activations that tanhexp_cuda converted")
    for path in paths:
        parent_path, _, attribute = path.rpartition(".")
        parent = modules.get(parent_path, model)
        if not hasattr(parent, attribute):
            parent = model.base_model
        setattr(parent, attribute, _build(descriptions[path], modules))
    _track(model, paths)


def _build(description: Description, modules: dict[str, nn.Module]) -> nn.Module:
    options = dict(description)
    name = options.pop("class")
    if name == "PerCall" and options["block"] in modules:
        callers = [[Caller(*caller) for caller in callers] for callers in options["callers"]]
        entries = [_build(entry, modules) for entry in options["calls"]]
        per_call = PerCall(entries, callers, only_forward=options["only_forward"])
        per_call.count_within(modules[options["block"]])
        return per_call
    if name in ("TanhExp", "LearnableTanhExp"):
        return (TanhExp if name == "TanhExp" else LearnableTanhExp)(**options)
    if name in nn.modules.activation.__all__:
        return getattr(nn, name)(**options)
    raise ValueError(
        f"tanhexp_cuda cannot rebuild {name}; build the model from its config, convert it as before, and "
        "load its state_dict"
    )
