"""The saved-tensor hooks of `recompute_activations`, which keep a recipe in place of an op's output.

Every tensor that autograd saves becomes a `Reader` of a `Source`. The source is the tensor itself (`Kept`),
what the enclosing hooks made of it (`Entrusted`), or a `Recipe`, whose arguments are readers in turn. Readers
hold their sources, and all references the other way are weak, so a dropped graph needs no garbage collector.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor, nn

from .._torch_compat import (
    are_func_transforms_active,
    base_of,
    hide_from_selective_checkpointing,
    innermost_saved_tensors_hooks,
    never_compile,
    version_of,
    without_subclass_overrides,
)
from .description import Kind, Op

# The most recipes in a row that take each other's outputs, as residual blocks do. The next output is kept.
# Backward holds a whole chain's outputs at once, and recurses through the chain.
LONGEST_CHAIN = 8

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
View = tuple[Sequence[int], Sequence[int], int]  # The arguments of `as_strided`.


class Kept:
    """The tensor itself. Hooks switch off autograd's check for overwriting, so this class makes it."""

    __slots__ = ("_tensor", "_version")
    chain_length = 0

    def __init__(self, tensor: Tensor) -> None:
        with without_subclass_overrides():
            # An output would hold its own node. A parameter stays itself, since sharding may swap its `data`.
            self._tensor = tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
            self._version = None if tensor.is_inference() else version_of(tensor)

    def add_reader(self, reader: "Reader") -> None:
        """A kept tensor needs no list of its readers."""

    def serve(self) -> "Kept":
        return self

    def checked(self) -> Tensor:
        tensor = self._tensor
        if self._version is not None and version_of(tensor) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: [{tensor.dtype} {'nested' if tensor.is_nested else list(tensor.shape)}] is at "
                f"version {version_of(tensor)}; expected version {self._version} instead. Hint: "
                "torch.autograd.set_detect_anomaly(True) shows the operation that needs it."
            )
        return tensor


class Produced:
    """A source whose tensor is made when the first reader asks, and then given to all the readers.

    Each reader lets go as it reads. So the tensor is made once in each backward, and is freed at its last
    use even if the graph is retained.
    """

    chain_length = 0

    def __init__(self) -> None:
        self._readers: list[ref[Reader]] = []

    def add_reader(self, reader: "Reader") -> None:
        self._readers.append(ref(reader))

    def serve(self) -> Kept:
        given = Kept(self._produce())
        for weak in self._readers:
            if (reader := weak()) is not None:
                reader.given = given
        return given

    def _produce(self) -> Tensor:
        raise NotImplementedError


class Entrusted(Produced):
    """A tensor that the enclosing hooks have packed. Checkpointing lets one backward unpack it only once."""

    def __init__(self, tensor: Tensor, hooks: Hooks) -> None:
        super().__init__()
        self._packed, self._unpack = hooks[0](tensor), hooks[1]

    def _produce(self) -> Tensor:
        return self._unpack(self._packed)


class Recipe(Produced):
    """The call that made `output`. Its tensor arguments are readers."""

    def __init__(self, function: Callable[..., Tensor], arguments: list[Any], output: Tensor) -> None:
        super().__init__()
        self.function, self.arguments = function, arguments
        self.inputs = [argument for argument in arguments if isinstance(argument, Reader)]
        self.chain_length = 1 + max(reader.source.chain_length for reader in self.inputs)
        self.base, self.storage = ref(base_of(output)), ref(output.untyped_storage())
        self.version, self.dtype, self.stream = version_of(output), output.dtype, _current_stream(output)
        self.shape, self.strides = output.shape, output.stride()

    def makes(self, tensor: Tensor) -> bool:
        """Whether `tensor` is the output or a view of it, unchanged since the call."""
        return (
            base_of(tensor) is self.base()
            and version_of(tensor) == self.version
            and tensor.untyped_storage() is self.storage()  # Assigning to `data` leaves the version alone.
            and tensor.dtype == self.dtype
            and not tensor.is_neg()
            # Readers share one result, and nothing would make a reader on another stream wait for it.
            and _current_stream(tensor) == self.stream
        )

    def add_reader(self, reader: "Reader") -> None:
        if not self._readers:  # A recipe with no reader never runs, and would hold what it was given.
            for own in self.inputs:
                own.source.add_reader(own)
        super().add_reader(reader)

    def _produce(self) -> Tensor:
        arguments = [value.read() if isinstance(value, Reader) else value for value in self.arguments]
        with torch.no_grad(), without_subclass_overrides():
            output = self.function(*arguments)
            if output.stride() == self.strides:
                return output
            # The enclosing hooks have given an argument back in another layout.
            return output.new_empty_strided(self.shape, self.strides).copy_(output)


Source = Kept | Produced


class Reader:
    """One use of a source, or of a view of its tensor."""

    __slots__ = ("__weakref__", "given", "owned", "source", "view")

    def __init__(self, source: Source, view: View | None = None) -> None:
        self.source, self.view = source, view
        self.given: Kept | None = None
        self.owned: Recipe | None = None  # Ties the life of a recipe to the node that saved its arguments.

    def read(self) -> Tensor:
        given = self.given or self.source.serve()
        self.given = None
        return given.checked() if self.view is None else given.checked().as_strided(*self.view)


class Packer:
    """The pack hook of one `recompute_activations` block. `outer` are the hooks around the block."""

    def __init__(self, ops: Sequence[Op], outer: Hooks | None) -> None:
        self._ops, self._outer = {op.name: op for op in ops}, outer
        self._recipes: WeakValueDictionary[int, Recipe] = WeakValueDictionary()  # By id of the output's base.
        self._last_readers: WeakValueDictionary[int, Reader] = WeakValueDictionary()  # By id of the tensor.
        hide_from_selective_checkpointing(self, outer)

    @never_compile
    def __call__(self, tensor: Tensor) -> Reader:
        reader = self._reader_of_recipe(tensor) or Reader(self._keep(tensor))
        reader.source.add_reader(reader)
        self._last_readers[id(tensor)] = reader
        return reader

    @never_compile
    def add_tanhexp_recipe(self, name: str, output: Tensor, flat: Sequence[Any]) -> None:
        """csrc/recipes.h calls this once the node of the op called `name` has saved the tensors in `flat`."""
        op = self._ops.get(name)
        with without_subclass_overrides():
            if op is None or not _can_repeat(op, output, flat):
                return
            saved = {i: self._last_readers[id(t)] for i, t in enumerate(flat) if isinstance(t, Tensor)}
            if any(reader.source.chain_length >= LONGEST_CHAIN for reader in saved.values()):
                return
            arguments = list(flat)
            for i, (argument, kind) in enumerate(op.tensors.items()):
                if i not in saved:
                    continue
                if kind is Kind.FULL_SIZE or argument in ("mean", "var"):
                    arguments[i] = Reader(saved[i].source, saved[i].view)
                else:
                    # The recipe runs in the next layer's backward, when FSDP has not yet gathered this one.
                    arguments[i] = Reader(self._keep(flat[i].detach().clone()))
            recipe = Recipe(getattr(torch.ops.tanhexp_cuda, name).default, arguments, output)
            self._recipes[id(base_of(output))] = saved[0].owned = recipe

    def _reader_of_recipe(self, tensor: Tensor) -> Reader | None:
        with without_subclass_overrides():
            recipe = self._recipes.get(id(base_of(tensor)))
            if recipe is None or not recipe.makes(tensor):
                return None
            return Reader(recipe, (tensor.shape, tensor.stride(), int(tensor.storage_offset())))

    def _keep(self, tensor: Tensor) -> Source:
        return Kept(tensor) if self._outer is None else Entrusted(tensor, self._outer)


@never_compile
def unpack(reader: Reader) -> Tensor:
    return reader.read()


def offer_recipe(op: Op, output: Tensor, flat: Sequence[Any]) -> None:
    """For an autograd Function in Python that has run the kernel of `op`, and saved the tensors in `flat`."""
    if output.requires_grad and not torch.compiler.is_compiling():
        hooks = innermost_saved_tensors_hooks()
        if hooks is not None and isinstance(hooks[0], Packer):
            hooks[0].add_tanhexp_recipe(op.name, output, flat)


def _current_stream(tensor: Tensor) -> object:
    return torch.get_device_module(tensor.device).current_stream(tensor.device)


def _can_repeat(op: Op, output: Tensor, flat: Sequence[Any]) -> bool:
    """Whether running the op again in backward is safe, and gives all of the output's memory."""
    if are_func_transforms_active() or output.is_meta:
        return False
    for tensor, kind in zip(flat, op.tensors.values(), strict=False):
        if tensor is None:
            continue
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # DTensor may run a collective.
            return False
        if kind is Kind.FULL_SIZE and isinstance(base_of(tensor), nn.Parameter):  # FSDP may have freed it.
            return False
    # In place, the op may have written only a part of the storage.
    return output.untyped_storage().nbytes() == output.nbytes and not output.is_neg()
