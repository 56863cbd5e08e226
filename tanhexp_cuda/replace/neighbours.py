"""The weights next to a site, whose device, dtype and trainability a new activation takes."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._model.sites import Site
from .._torch_compat import children_of


class Neighbours:
    """The model's floating-point tensors in the order of definition, and each module's place among them."""

    def __init__(self, model: nn.Module) -> None:
        self._tensors: list[tuple[Tensor, nn.Module]] = []
        self._spans: dict[nn.Module, range] = {}
        self._positions: dict[tuple[nn.Module, str], int] = {}
        self._add(model)

    def _add(self, module: nn.Module) -> None:
        start = len(self._tensors)
        self._spans[module] = range(0)
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        self._tensors += [(tensor, module) for tensor in own if tensor.is_floating_point()]
        for name, child in children_of(module).items():
            if child is not None and child not in self._spans:
                self._add(child)
            self._positions[module, name] = len(self._tensors)
        self._spans[module] = range(start, len(self._tensors))

    def _nearest_first(self, site: Site) -> Iterator[tuple[Tensor, nn.Module]]:
        """Within each enclosing module, those before the site and then those after it."""
        parent = site.ancestors[0]
        low = high = self._positions.get((parent, site.attribute), self._spans[parent].stop)
        for ancestor in site.ancestors:
            span = self._spans[ancestor]
            for index in itertools.chain(reversed(range(span.start, low)), range(high, span.stop)):
                yield self._tensors[index]
            low, high = span.start, span.stop

    def placement(self, site: Site) -> tuple[torch.device, torch.dtype] | None:
        for tensor, owner in self._nearest_first(site):
            # accelerate keeps offloaded weights on the meta device, and brings them here for each call.
            hook = getattr(owner, "_hf_hook", None)
            devices = (getattr(part, "execution_device", None) for part in getattr(hook, "hooks", [hook]))
            device = next((d for d in devices if d is not None), tensor.device)
            return torch.device(device), tensor.dtype
        return None

    def are_frozen(self, site: Site) -> bool:
        """Whether nothing trains, as far as the nearest weight matrix. Often only the norms are frozen."""
        frozen = False
        for tensor, _ in self._nearest_first(site):
            if isinstance(tensor, nn.Parameter):
                if tensor.requires_grad:
                    return False
                frozen = True
                if nn.parameter.is_lazy(tensor) or tensor.dim() > 1:
                    break
        return frozen
