"""Loading converted transformers models: any loader runs unchanged, while each model gets its activations."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from torch import nn

from ..modules import COEFFICIENTS, LearnableTanhExp
from . import saving
from .description import Description, build, describe, sites_by_key

_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
# A model holds this attribute only while it loads: the described keys that it lacks, with what is absent.
_UNPLACED = "_tanhexp_cuda_unplaced"

# Set while our `from_pretrained` runs: the descriptions in each folder whose config the caller replaces.
_saved_descriptions: ContextVar[dict[str, Any] | None] = ContextVar("saved_descriptions", default=None)


def from_pretrained(loader: Any, name_or_path: Any, *args: Any, **options: Any) -> Any:
    """`loader.from_pretrained(name_or_path, ...)` or `loader(name_or_path, ...)`, for a converted model.

    `loader` is a transformers model class, an auto class, or anything that loads through one, such as
    `SentenceTransformer`. Each model comes back with the activations that it was saved with, and their
    learned values, or this raises.
    """
    load = getattr(loader, "from_pretrained", loader)
    if not callable(load):
        raise TypeError(f"loader must have a from_pretrained or be callable, got {loader!r}")
    import transformers

    saving.check_transformers_version()
    _wrap_loading_steps()
    saved = {}
    # The caller's config may be the one from before the conversion.
    if options.get("config") is not None and name_or_path is not None:
        hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
        with suppress(OSError):  # The folder need not have a config.
            config, _ = transformers.PreTrainedConfig.get_config_dict(name_or_path, **hub_options)
            saved[str(name_or_path)] = config.get("tanhexp_cuda")
    token = _saved_descriptions.set(saved)
    try:
        result = load(name_or_path, *args, **options)
    finally:
        _saved_descriptions.reset(token)
    modules = result.modules() if isinstance(result, nn.Module) else []
    if any(map(_descriptions_of, modules)) and not saving.is_converted(result):
        raise ValueError("loader built the model from its config alone, and so with its old activations")
    return result


@functools.cache
def _wrap_loading_steps() -> None:
    """The wrappers stay, and do nothing outside our `from_pretrained`, so other threads load as usual."""
    from transformers import PreTrainedModel, fusion_mapping, modeling_utils

    def wrap(owner: Any, name: str, prepare: Callable[..., tuple[Any, ...]]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            return original(*(args if _saved_descriptions.get() is None else prepare(*args)), **kwargs)

        setattr(owner, name, staticmethod(step) if isinstance(owner, type) else step)

    wrap(fusion_mapping, "_iter_enabled_fusions", lambda fusions: (saving.without_refusal(fusions),))
    wrap(modeling_utils, "get_model_conversion_mapping", _after_building)
    wrap(PreTrainedModel, "_finalize_model_loading", _after_reading_weights)


def _after_building(model: Any, *rest: Any) -> tuple[Any, ...]:
    saved = (_saved_descriptions.get() or {}).get(str(model.name_or_path))
    # New modules join the model on the meta device, so a config cannot make them take memory.
    with model.device:
        vars(model)[_UNPLACED] = list(_restore_within(model, _descriptions_of(model) or saved, None))
    return model, *rest


def _after_reading_weights(model: Any, settings: Any, report: Any) -> tuple[Any, ...]:
    unused = [f".{key}" for key in report.unexpected_keys if key.rpartition(".")[2] not in COEFFICIENTS]
    for key, part in vars(model).pop(_UNPLACED, ()):
        # A part that the model truly lacks leaves its weights unused. A renamed part takes its weights along.
        if not any(f".{part}." in name for name in unused):
            raise ValueError(
                f"{type(model).__name__} has no module {key}, where the saved model had a converted "
                "activation; if transformers has renamed it, load with the version that saved it"
            )
    # transformers would leave missing values as uninitialised memory. An adapter's file may lack them.
    if saving.is_converted(model) and "peft_config" not in vars(model):
        modules = dict(model.named_modules())
        for key in sorted(report.missing_and_mismatched()):
            if isinstance(modules.get(key.rpartition(".")[0]), LearnableTanhExp):
                raise ValueError(f"the config describes a learnable activation, but the weights lack {key}")
    return model, settings, report


def _descriptions_of(module: Any) -> Any:
    return getattr(module.config, "tanhexp_cuda", None) if saving.is_transformers_model(module) else None


def _restore_within(module: Any, descriptions: Any, enclosing: Any) -> Iterator[tuple[str, str]]:
    """0.3.0 described a model that was composed of converted parts only in the configs of those parts."""
    # An inner model may hold the enclosing model's config, or a copy of it.
    if descriptions and descriptions != enclosing:
        yield from _restore(module, descriptions)
        if saving.REFUSAL in (getattr(module.config, "fusion_config", None) or ()):
            return
    for child in module.children():
        yield from _restore_within(child, _descriptions_of(child), descriptions or enclosing)


def _restore(model: Any, descriptions: dict[str, Description]) -> Iterator[tuple[str, str]]:
    """Installs what is described. Yields each key with no site, and the outermost part that is absent."""
    sites = sites_by_key(model)
    # 0.3.0 wrote the keys of a head without their dot.
    sites = {**{key.lstrip("."): site for key, site in sites.items()}, **sites}
    blocks = {key: site.original for key, site in sites.items()}
    blocks.update({"": model, f".{model.base_model_prefix}": model.base_model})
    is_saved_class = type(model).__name__ in (model.config.architectures or ())
    for key, description in descriptions.items():
        if "learn" in description and "learn" in descriptions.get(f".{key}", ()):
            raise ValueError(f"transformers would swap the values of {key} in the base model and in the head")
        if key in sites:
            site = sites[key]
            # The model's own class may build what is described, which we could not.
            if describe(getattr(site.ancestors[0], site.attribute), blocks, {}) != description:
                site.install(build(description, blocks))
            saving.mark([site])
        # Another class may lack a head that has no weights, such as DistilBERT's lone `activation`.
        elif is_saved_class or key.find(".") > 0:
            parts = itertools.accumulate(key.lstrip(".").split("."), "{}.{}".format)
            yield key.lstrip("."), next((part for part in parts if part not in sites), key)
    # The model counts as converted even if its class lacks the head that held every site.
    vars(model).setdefault(saving.MARK, saving.ConvertedNames())


class UpdateWhenSized:
    """A forward hook in pickles from 0.3.0, which has nothing left to do."""

    handle: Any

    def __call__(self, *_: Any) -> None:
        self.handle.remove()


def _update_config(*_: Any) -> None:
    """A state_dict hook in pickles from 0.3.0, which has nothing left to do."""


def __getattr__(name: str) -> Any:
    """Opening a pickle from 0.3.0 looks `update_config` up here, which is the time to prepare for saving."""
    if name != "update_config":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    saving.wrap_save_pretrained()
    _update_config.__qualname__ = name  # The next pickle then names it in the same way.
    return _update_config
