"""The weights next to a site, whose device, dtype and trainability a new activation takes."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from .._model.sites import Site
from .._torch_compat import children_of


def _weights(modules: Iterable[nn.Module]) -> list[tuple[Tensor, nn.Module]]:
    own = ((t, m) for m in modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False)))
    return [(tensor, module) for tensor, module in own if tensor.is_floating_point()]


def _nearest_first(site: Site) -> Iterator[tuple[Tensor, nn.Module]]:
    """Within each enclosing module, the weights defined before the site, and then those defined after it."""
    for ancestor, name in zip(site.ancestors, reversed(site.path.split(".")), strict=True):
        children, position = list(children_of(ancestor).values()), [*children_of(ancestor), name].index(name)
        # The child that leads to the site is searched too, since a PReLU has a weight of its own.
        for child in reversed(children[: position + 1]):
            yield from reversed(_weights(() if child is None else child.modules()))
        yield from reversed(_weights([ancestor]))
        for child in children[position + 1 :]:
            yield from _weights(() if child is None else child.modules())


def placement(site: Site) -> tuple[torch.device, torch.dtype] | None:
    for tensor, owner in _nearest_first(site):
        # accelerate keeps offloaded weights on the meta device, and moves them to this device for each call.
        hook = getattr(owner, "_hf_hook", None)
        devices = (getattr(part, "execution_device", None) for part in getattr(hook, "hooks", [hook]))
        return torch.device(next((d for d in devices if d is not None), tensor.device)), tensor.dtype
    return None


def are_frozen(site: Site) -> bool:
    """Whether nothing trains, as far as the nearest weight matrix. Often only the norms are frozen."""
    parameters = (tensor for tensor, _ in _nearest_first(site) if isinstance(tensor, nn.Parameter))
    frozen = False
    for parameter in parameters:
        frozen = not parameter.requires_grad
        if not frozen or nn.parameter.is_lazy(parameter) or parameter.dim() > 1:
            break
    return frozen
