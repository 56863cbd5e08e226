"""Where backward gets a saved tensor from.

Every tensor that autograd saves becomes a `Saved`. A `Kept` holds the tensor itself. A `Reader` gets the
tensor from a `Source`: what the enclosing hooks made of it (`Entrusted`), or a `Recipe`, whose arguments
are saved tensors in turn. Readers hold their sources, and all references the other way are weak, so a
dropped graph needs no garbage collector.

A training step runs this code several times for each layer, so the common paths make few calls and objects.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from .._torch_compat import version_of, without_subclass_overrides

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
View = tuple[Sequence[int], Sequence[int], int | torch.SymInt]  # The arguments of `as_strided`.
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def view_of(tensor: Tensor) -> View:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def is_ordinary(tensor: Tensor | None) -> bool:
    """Whether an op on `tensor` just runs. A DTensor may run a collective, and vmap's tensors expire."""
    return tensor is None or (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and torch.func.debug_unwrap(tensor, recurse=False) is tensor
        and not tensor.is_meta
    )


class Saved:
    """One use of a tensor in backward."""

    __slots__ = ("__weakref__", "owned")
    owned: object  # What lives as long as the node that saved this tensor: the node's recipe.

    def read(self) -> Tensor:
        raise NotImplementedError

    def for_recipe(self) -> "Saved":
        """Another use of the same tensor. A recipe that held its own owner would never be freed."""
        raise NotImplementedError


class Kept(Saved):
    """The tensor itself. Hooks switch off autograd's check for overwriting, so this class makes the check."""

    __slots__ = ("_expected_version", "_substitute", "_tensor")

    def __init__(self, tensor: Tensor, version: int | None) -> None:
        self._tensor, self._expected_version = tensor, version
        self._substitute: Callable[[], Tensor] | None = None

    def let_go_for(self, substitute: Callable[[], Tensor]) -> None:
        """Frees the tensor. `substitute` makes it again at each reading."""
        del self._tensor
        self._substitute = substitute

    def read(self) -> Tensor:
        if self._substitute is not None:
            return self._substitute()
        tensor, expected = self._tensor, self._expected_version
        if expected is not None and version_of(tensor) != expected:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: [{tensor.dtype} {'nested' if tensor.is_nested else list(tensor.shape)}] is at "
                f"version {version_of(tensor)}; expected version {expected} instead. Hint: "
                "torch.autograd.set_detect_anomaly(True) shows the operation that needs it."
            )
        return tensor

    def for_recipe(self) -> "Kept":
        # Only a residual has a substitute, and only x owns a recipe.
        return Kept(self._tensor, self._expected_version) if self._substitute is None else self


def keep(tensor: Tensor) -> Kept:
    # An output would hold its own node. A leaf stays itself, since sharding may swap its `data`.
    if type(tensor) in _PLAIN_TYPES:
        return Kept(tensor if tensor.is_leaf else tensor.detach(), version_of(tensor))
    with without_subclass_overrides():
        return Kept(tensor if tensor.is_leaf else tensor.detach(), version_of(tensor))


class Reader(Saved):
    """One use of a source's tensor, or of a view of that tensor."""

    __slots__ = ("given", "source", "view")

    def __init__(self, source: "Source", view: View | None = None) -> None:
        self.source, self.view = source, view
        self.given: Kept | None = None

    def read(self) -> Tensor:
        given = self.given or self.source.serve()
        self.given = None
        return given.read() if self.view is None else given.read().as_strided(*self.view)

    def for_recipe(self) -> "Reader":
        return Reader(self.source, self.view)


class Source:
    """Makes its tensor when the first reader asks, and then gives the tensor to all the readers.

    Each reader lets go as it reads. So the tensor is made once in each backward, and is freed at its last
    use even if the graph is retained.
    """

    __slots__ = ("__weakref__", "_readers", "chain_length")
    _readers: list[ref[Reader]]
    chain_length: int  # How many recipes must run, one after another, to give the tensor.

    def add_reader(self, reader: Reader) -> Reader:
        self._readers.append(ref(reader))
        return reader

    def serve(self) -> Kept:
        tensor = self._make()
        with without_subclass_overrides():
            given = Kept(tensor, None if tensor.is_inference() else version_of(tensor))
        for weak in self._readers:
            if (reader := weak()) is not None:
                reader.given = given
        return given

    def _make(self) -> Tensor:
        raise NotImplementedError


class Entrusted(Source):
    """A tensor that the enclosing hooks have packed. Checkpointing lets one backward unpack it only once."""

    __slots__ = ("_packed", "_unpack")

    def __init__(self, tensor: Tensor, hooks: Hooks) -> None:
        self._readers, self.chain_length = [], 0
        self._packed, self._unpack = hooks[0](tensor), hooks[1]

    def _make(self) -> Tensor:
        tensor = self._unpack(self._packed)
        with without_subclass_overrides():
            return tensor if tensor.is_leaf else tensor.detach()


class Recipe(Source):
    """The call of `op` that made `output`, which fills its storage. `saved` are its tensors, by position."""

    __slots__ = ("_arguments", "_op", "_saved", "_view")

    def __init__(
        self,
        op: Callable[..., Tensor],
        arguments: list[Any],
        saved: dict[int, Saved],
        output: Tensor,
        chain_length: int,
    ) -> None:
        self._readers, self.chain_length = [], chain_length
        self._op, self._arguments, self._saved, self._view = op, arguments, saved, view_of(output)

    def reader_of(self, tensor: Tensor) -> Reader:
        """`tensor` is the output, or a view of it."""
        with without_subclass_overrides():
            view = view_of(tensor)
        return self.add_reader(Reader(self, None if view == self._view else view))

    def add_reader(self, reader: Reader) -> Reader:
        if not self._readers:  # A recipe with no reader never runs, and would hold whatever it was given.
            for argument in self._saved.values():
                if isinstance(argument, Reader):
                    argument.source.add_reader(argument)
        self._readers.append(ref(reader))
        return reader

    def _make(self) -> Tensor:
        arguments, (shape, strides, _) = self._arguments.copy(), self._view
        for position, saved in self._saved.items():
            arguments[position] = saved.read()
        with torch.set_grad_enabled(False), without_subclass_overrides():
            output = self._op(*arguments)
            if output.stride() == strides:
                return output
            # The enclosing hooks have given an argument back in another layout.
            return output.new_empty_strided(shape, strides).copy_(output)
