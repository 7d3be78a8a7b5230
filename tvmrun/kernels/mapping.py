"""The generic schedule: any operation that can say what one element of its output is."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from tvmrun.kernels import tir
from tvmrun.kernels.arrays import Array, Index, Lanes, for_lanes
from tvmrun.kernels.kernel import Kernel, Op
from tvmrun.kernels.layout import Layout, Order, row_major
from tvmrun.kernels.sizes import (
    Expr,
    Size,
    ceil_divide,
    estimate,
    is_multiple,
    is_one,
    is_static,
    is_zero,
    maximum,
    minimum,
    product,
    quotient,
    round_up,
    unravel,
)

TASK_ELEMENTS = 1 << 14
ELEMENTS_FOR_VECTORS = 1 << 16  # on a GPU
TRANSPOSE_BLOCK = 64  # lines of a strided input that stay in the first-level cache

type Groups = dict[tuple[int, ...], Size | Lanes]


def _walk(
    kernel: Kernel,
    output: Array,
    groups: Sequence[tuple[int, ...]],
    element: Callable[[Groups], Expr],
    lanes: int,
    cost: int,
    longest_run: int = TASK_ELEMENTS,
) -> None:
    """Store `element` all over `output`, looping over `groups` of axes, the last in vectors."""
    extents = [product(output.shape[axis] for axis in group) for group in groups]
    *outer, middle, inner = [1, 1, *extents]
    levels = [product(outer), middle, inner]
    if any(map(is_zero, levels)):
        return
    while is_static(inner) and lanes >= 2 * inner:
        lanes //= 2
    work = quotient(product(levels) * cost * 4, lanes)

    def store(leading: Sequence[Size], at: Size, last: Size | Lanes) -> None:
        index = dict(zip(groups, [*leading, at, last][2:], strict=True))
        output[index] = element(index)

    if kernel.target.teams:  # a task is a thread, and there should be many
        lanes = min(lanes, kernel.target.lanes)
        if not is_multiple(inner, lanes) or estimate(product(levels)) < ELEMENTS_FOR_VECTORS:
            lanes = 1
        counts = [*outer, middle, quotient(inner, lanes)]
        with kernel.stage(product(counts), work) as task:
            *leading, at, last = map(tir.let, unravel(task, counts))
            store(leading, at, Lanes(last * lanes, lanes) if lanes > 1 else last)
        return
    grain = max(TASK_ELEMENTS // cost, 1)
    inner_chunk = round_up(min(grain, longest_run), lanes)
    row = maximum(minimum(inner, inner_chunk), 1)
    middle_chunk = maximum(quotient(grain, row), 1)
    chunks = [maximum(quotient(grain, maximum(row * middle, 1)), 1), middle_chunk, inner_chunk]
    counts = [ceil_divide(level, chunk) for level, chunk in zip(levels, chunks, strict=True)]
    with kernel.stage(product(counts), work) as task:
        spans = []
        for level, chunk, count, at in zip(levels, chunks, counts, unravel(task, counts), strict=True):
            start = 0 if is_one(count) else tir.let(at * chunk)
            spans.append((level if is_one(count) else tir.let(minimum(chunk, level - start)), start))
        with tir.loop(*spans[0]) as flat:
            leading = [tir.let(at) for at in unravel(flat, outer)]
            with tir.loop(*spans[1]) as at:
                whole = is_static(inner) and inner % lanes == 0
                for_lanes(spans[2][0], lanes, functools.partial(store, leading, at), spans[2][1], whole)


def _lanes(kernel: Kernel, output: Array) -> int:
    return max(kernel.target.lanes * 4 // max(np.dtype(output.dtype).itemsize, 4), 1)


def width_for(dtype: str) -> int:
    """The registers of 32-bit lanes to take together: for bytes, as many as fill one when narrowed."""
    return 4 if dtype == "uint8" else 1


def fill(
    kernel: Kernel,
    output: Array,
    element: Callable[[list[Size | Lanes]], Expr],
    vector_axes: Collection[int] = (),
    cost: int = 1,
    width: int = 1,
) -> None:
    """Add a stage that stores `element(index)` all over `output`.

    The index is Lanes along the output's innermost axis if that is one of `vector_axes`, `width`
    registers wide. `cost` is roughly the loads that an element takes.
    """
    axes = [axis for axis in output.layout.order if not is_one(output.shape[axis])]
    lanes = _lanes(kernel, output) * width if axes and axes[-1] in vector_axes else 1

    def by_axis(index: Groups) -> Expr:
        return element([index.get((axis,), 0) for axis in range(output.layout.rank)])

    _walk(kernel, output, [(axis,) for axis in axes], by_axis, lanes, max(cost, 1))


def joined_axes(output: Array, inputs: Sequence[Array]) -> list[tuple[int, ...]]:
    """In the output's order, the groups of axes that can be walked as one in all of these arrays."""
    layouts = [*output.layouts, *(array.layout for array in inputs)]
    groups: list[tuple[int, ...]] = []
    for axis in output.layout.order:
        if is_one(output.shape[axis]):
            continue
        joins = groups and all(len(layout.runs((groups[-1][-1], axis))) == 1 for layout in layouts)
        groups.append((*groups.pop(), axis) if joins else (axis,))
    return groups


def fill_elementwise(kernel: Kernel, output: Array, apply: Callable[..., Expr], *inputs: Array) -> None:
    """Add a stage that stores `apply` of the same element of each input."""
    groups, longest_run = joined_axes(output, inputs), TASK_ELEMENTS
    for layout in (layout for array in (output, *inputs) if groups for layout in array.layouts):
        if groups[-1][-1] in layout.moving_axes and groups[-1][-1] != layout.order[-1]:
            # A transposition: walk the input's own innermost axis next, so that its lines are reused.
            groups[:-1] = sorted(groups[:-1], key=lambda group: layout.order[-1] in group)
            longest_run = TRANSPOSE_BLOCK

    def element(index: Index) -> Expr:
        return apply(*(tir.let(array[index]) for array in inputs))

    lanes = _lanes(kernel, output) * width_for(output.dtype) if groups else 1
    _walk(kernel, output, groups, element, lanes, 1, longest_run)


@dataclass(frozen=True, eq=False)
class Elementwise(Op):
    """`apply` of inputs that all have the output's shape. It gets scalars or vectors alike."""

    apply: Callable[..., Expr]
    label: str

    @property
    def name(self) -> str:
        return self.label

    def order(self, inputs: Sequence[Layout], rank: int) -> Order:
        whole = (
            x
            for x in inputs
            if x.data is None and all(is_one(n) or a in x.moving_axes for a, n in enumerate(x.shape))
        )
        return next((layout.order for layout in whole), row_major(rank))

    def build(self, kernel: Kernel) -> None:
        fill_elementwise(kernel, kernel.outputs[0], self.apply, *kernel.inputs)


@dataclass(frozen=True, eq=False)
class Map(Op):
    """`element(kernel, index, *inputs)` for each index of the output; see `fill` for the other fields.

    If `follows` names an input of the output's rank, the output lies in memory as that does.
    """

    element: Callable[..., Expr]
    label: str
    vector_axes: Collection[int] = ()
    follows: int | None = None
    cost: Size = 1
    width: int = 1
    takes_epilogue = True

    @property
    def name(self) -> str:
        return self.label

    def order(self, inputs: Sequence[Layout], rank: int) -> Order:
        return row_major(rank) if self.follows is None else inputs[self.follows].order

    def build(self, kernel: Kernel) -> None:
        def element(index: list[Size | Lanes]) -> Expr:
            return self.element(kernel, index, *kernel.inputs)

        fill(kernel, kernel.outputs[0], element, self.vector_axes, estimate(self.cost), self.width)
