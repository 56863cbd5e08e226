"""Where backward gets a saved tensor from.

Every tensor that autograd saves becomes a `Reader` of a `Source`. The source is the tensor itself (`Kept`),
what the enclosing hooks made of it (`Entrusted`), or a `Recipe`, whose arguments are readers in turn. Readers
hold their sources, and all references the other way are weak, so a dropped graph needs no garbage collector.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from .._torch_compat import base_of, version_of, without_subclass_overrides

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
View = tuple[Sequence[int], Sequence[int], int]  # The arguments of `as_strided`.


def view_of(tensor: Tensor) -> View:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def is_ordinary(tensor: Tensor | None) -> bool:
    """Whether an op on `tensor` just runs. A DTensor may run a collective, and vmap's tensors expire."""
    return tensor is None or (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and torch.func.debug_unwrap(tensor, recurse=False) is tensor
        and not tensor.is_meta
    )


class Source:
    __slots__ = ()
    chain_length = 0  # How many recipes must run, one after another, to give the tensor.

    def add_reader(self, reader: "Reader") -> None:
        """Only a source that shares its work between readers needs to know them."""

    def serve(self) -> "Kept":
        raise NotImplementedError


class Reader:
    """One use of a source's tensor, or of a view of that tensor."""

    __slots__ = ("__weakref__", "given", "owned", "source", "view")

    def __init__(self, source: Source, view: View | None = None) -> None:
        self.source, self.view = source, view
        self.given: Kept | None = None
        self.owned: Source | None = None  # The recipe of the node that saved this reader, to live as long.

    def read(self) -> Tensor:
        given = self.given or self.source.serve()
        self.given = None
        return given.checked() if self.view is None else given.checked().as_strided(*self.view)


class Kept(Source):
    """The tensor itself. Hooks switch off autograd's check for overwriting, so this class makes the check."""

    __slots__ = ("_expected_version", "_tensor")

    def __init__(self, tensor: Tensor) -> None:
        with without_subclass_overrides():
            # An output would hold its own node. A leaf stays itself, since sharding may swap its `data`.
            self._tensor = tensor if tensor.is_leaf else tensor.detach()
            self._expected_version = None if tensor.is_inference() else version_of(tensor)

    def serve(self) -> "Kept":
        return self

    def checked(self) -> Tensor:
        tensor, expected = self._tensor, self._expected_version
        if expected is not None and version_of(tensor) != expected:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: [{tensor.dtype} {'nested' if tensor.is_nested else list(tensor.shape)}] is at "
                f"version {version_of(tensor)}; expected version {expected} instead. Hint: "
                "torch.autograd.set_detect_anomaly(True) shows the operation that needs it."
            )
        return tensor


class Shared(Source):
    """A source whose tensor is made when the first reader asks, and is then given to all the readers.

    Each reader lets go as it reads. So the tensor is made once in each backward, and is freed at its last
    use even if the graph is retained.
    """

    def __init__(self) -> None:
        self._readers: list[ref[Reader]] = []

    def add_reader(self, reader: Reader) -> None:
        self._readers.append(ref(reader))

    def serve(self) -> Kept:
        given = Kept(self._make())
        for weak in self._readers:
            if (reader := weak()) is not None:
                reader.given = given
        return given

    def _make(self) -> Tensor:
        raise NotImplementedError


class Entrusted(Shared):
    """A tensor that the enclosing hooks have packed. Checkpointing lets one backward unpack it only once."""

    def __init__(self, tensor: Tensor, hooks: Hooks) -> None:
        super().__init__()
        self._packed, self._unpack = hooks[0](tensor), hooks[1]

    def _make(self) -> Tensor:
        return self._unpack(self._packed)


class Recipe(Shared):
    """The call of `op` that made `output`, which fills its storage. The tensor arguments are readers."""

    def __init__(self, op: Callable[..., Tensor], arguments: list[Any], output: Tensor) -> None:
        super().__init__()
        self._op, self._arguments = op, arguments
        self._inputs = [argument for argument in arguments if isinstance(argument, Reader)]
        self.chain_length = 1 + max(reader.source.chain_length for reader in self._inputs)
        self._output_base, self._storage = ref(base_of(output)), ref(output.untyped_storage())
        self._state = _state_of(output)
        self._shape, self._strides = output.shape, output.stride()

    def makes(self, tensor: Tensor) -> bool:
        """Whether `tensor` is the output or a view of it, unchanged since the call."""
        return (
            base_of(tensor) is self._output_base()
            and tensor.untyped_storage() is self._storage()  # Assigning to `data` leaves the version alone.
            and _state_of(tensor) == self._state
        )

    def add_reader(self, reader: Reader) -> None:
        if not self._readers:  # A recipe with no reader never runs, and would hold whatever it was given.
            for argument in self._inputs:
                argument.source.add_reader(argument)
        super().add_reader(reader)

    def _make(self) -> Tensor:
        arguments = [value.read() if isinstance(value, Reader) else value for value in self._arguments]
        with torch.no_grad(), without_subclass_overrides():
            output = self._op(*arguments)
            if output.stride() == self._strides:
                return output
            # The enclosing hooks have given an argument back in another layout.
            return output.new_empty_strided(self._shape, self._strides).copy_(output)


def _state_of(tensor: Tensor) -> tuple[object, ...]:
    """The current stream counts, since nothing makes a reader on another stream wait for a shared result."""
    stream = torch.get_device_module(tensor.device).current_stream(tensor.device)
    return version_of(tensor), tensor.dtype, tensor.is_neg(), stream
