"""Ways to lay a tensor out in memory, and the shapes and layouts that kernels get wrong."""

from dataclasses import dataclass

import torch
from forms import ACTIVATIONS
from hypothesis import strategies as st


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...] | None = None  # outermost dimension first; None is row-major
    offset: int = 0  # elements before the first
    step: int = 1  # between neighbours in the innermost dimension
    gap: int = 0  # elements skipped after each innermost row
    broadcast: tuple[int, ...] = ()  # dimensions of stride 0

    @property
    def dense(self):
        return self.step == 1 and not self.gap and not self.broadcast

    def __call__(self, tensor):
        """A copy in this layout. The memory around it is NaN, so that a stray read shows."""
        source = tensor.detach()
        for dim in self.broadcast:
            source = source.narrow(dim, 0, min(1, source.size(dim)))
        strides, extent, gap = [0] * source.dim(), self.step, self.gap
        for dim in reversed(self.order or range(source.dim())):
            strides[dim] = extent
            extent, gap = extent * max(source.size(dim), 1) + gap, 0
        memory = source.new_full((self.offset + extent + 16,), torch.nan)
        copy = memory.as_strided(source.shape, strides, self.offset).copy_(source)
        return copy.expand(tensor.shape).detach().requires_grad_(tensor.requires_grad)


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    x: Layout = Layout()
    second: Layout | None = None  # of `up` or `residual`; None is that of x
    grad: Layout | None = None
    parameters: Layout = Layout()

    def inputs(self, form, device, dtype):
        """The form's inputs and an incoming gradient."""
        layouts = dict.fromkeys(ACTIVATIONS, self.second or self.x) | {"x": self.x}
        tensors = [
            layouts.get(name, self.parameters)(tensor)
            for name, tensor in zip(form.names, form.inputs(device, dtype, self.shape), strict=True)
        ]
        generator = torch.Generator(device).manual_seed(1)
        grad = torch.randn(self.shape, device=device, dtype=dtype, generator=generator)
        return tensors, (self.grad or self.x)(grad)


ROW_MAJOR = Layout()
CHANNELS_LAST = Layout((0, 2, 3, 1))
UNALIGNED = Layout(offset=1)

# Each is large enough for several CUDA blocks and several CPU threads.
AWKWARD = {
    "tidy_planes": Case((4, 16, 32, 32)),
    "tidy_channels_last": Case((4, 64, 16, 16), CHANNELS_LAST),
    "one_channel": Case((1, 1, 257, 259)),
    "odd_planes": Case((2, 3, 107, 109)),
    "three_channels_last": Case((2, 3, 107, 109), CHANNELS_LAST),
    "7x7_planes": Case((25, 58, 7, 7)),
    "7x7_batch_of_one": Case((1, 1400, 7, 7)),
    "58_channels_last": Case((25, 58, 7, 7), CHANNELS_LAST),
    "vocabulary": Case((3, 50_257)),
    "many_rows": Case((66_001, 2)),
    "many_channels": Case((1, 66_001, 3)),
    "many_planes": Case((66_001, 1, 2)),
    "volumes_channels_last": Case((2, 24, 11, 12, 13), Layout((0, 2, 3, 4, 1))),
    "channels_outermost": Case((9, 8, 1000), Layout((1, 2, 0))),
    "unaligned_planes": Case((4, 16, 32, 32), UNALIGNED),
    "unaligned_rows": Case((1025, 64), UNALIGNED, parameters=UNALIGNED),
    "unaligned_gradient": Case((1025, 64), grad=UNALIGNED),
    "unaligned_second": Case((1025, 64), second=UNALIGNED),
    "first_chunk": Case((5, 101, 136), Layout(gap=136), grad=ROW_MAJOR),
    "odd_second_chunk": Case((1201, 58), Layout(offset=58, gap=58), grad=ROW_MAJOR),
    "padded_rows": Case((1025, 64), Layout(gap=1), Layout(gap=8), ROW_MAJOR),
    "every_other": Case((7, 10, 31, 33), Layout(step=2), parameters=Layout(step=3)),
    "mixed_orders": Case((4, 16, 32, 33), CHANNELS_LAST, ROW_MAJOR, Layout((3, 2, 1, 0))),
    "gradient_of_sum": Case((4, 16, 32, 33), grad=Layout(broadcast=(0, 1, 2, 3))),
    "gradient_of_pooling": Case((25, 58, 7, 7), CHANNELS_LAST, grad=Layout(broadcast=(2, 3))),
    "expanded_input": Case((67, 1000), Layout(broadcast=(0,)), grad=ROW_MAJOR),
}


def shapes(min_rank=0, largest=6000):
    sizes = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 32, 33, 64, 100, 257])

    def bounded(shape):
        kept = []
        for size in shape:
            kept.append(size if torch.Size(kept).numel() * size <= largest else 1)
        return tuple(kept)

    return st.lists(sizes, min_size=min_rank, max_size=5).map(bounded)


def layouts(rank, broadcast=False):
    orders = st.permutations(range(rank)).map(tuple)
    offsets = st.integers(0, 9)
    choices = [
        st.builds(Layout, orders),
        st.builds(Layout, orders, offsets),
        st.builds(Layout, orders, offsets, st.integers(1, 3), st.sampled_from([0, 1, 8])),
    ]
    if broadcast and rank:
        dims = st.sets(st.integers(0, rank - 1), min_size=1).map(tuple)
        choices.append(st.builds(Layout, orders, broadcast=dims))
    return st.one_of(choices)
