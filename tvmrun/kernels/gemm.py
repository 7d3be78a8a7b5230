"""The loops around the micro-kernel: any strided left operand times packed panels of the right."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmrun.kernels import methods, tir
from tvmrun.kernels.arithmetic import Arithmetic, Reader
from tvmrun.kernels.arrays import Array, Index, Lanes, Memory, for_lanes, store_all
from tvmrun.kernels.blocks import Blocks, Preparation, Task, for_panel
from tvmrun.kernels.copying import transposed
from tvmrun.kernels.kernel import CACHE_LINE, Kernel
from tvmrun.kernels.layout import Layout
from tvmrun.kernels.mapping import fill
from tvmrun.kernels.microkernel import UNROLL, Lookahead, Panel, Tile, drain, lanes_for
from tvmrun.kernels.sizes import (
    Expr,
    Size,
    ceil_divide,
    is_one,
    is_static,
    minimum,
    product,
    quotient,
    unravel,
)
from tvmrun.kernels.target import Target

type Axes = tuple[int, ...]


def panels_of(matrices: NDArray[Any], width: int) -> NDArray[Any]:
    """From [..., depth, columns] to [..., panel, depth, width], padded with zeros."""
    *batch, depth, columns = matrices.shape
    packed = np.zeros((*batch, ceil_divide(columns, width), depth, width), matrices.dtype)
    for panel, start in enumerate(range(0, columns, width)):
        packed[..., panel, :, : min(width, columns - start)] = matrices[..., start : start + width]
    return packed


@dataclass(frozen=True, eq=False)
class Operand:
    """An array seen through another layout, as a batch of matrices. Each group of axes counts as one."""

    array: Array
    layout: Layout
    batch: Axes
    outer: Axes  # rows of the left operand, columns of the right
    depth: Axes

    def extent(self, axes: Axes) -> Size:
        return product(self.layout.shape[axis] for axis in axes)


def pack(
    kernel: Kernel, right: Operand, width: int, arithmetic: Arithmetic, wanted: Expr = True
) -> tuple[Array, Array | None]:
    """[*batch, panel, line, width], now if the operand is constant or else in a stage; and its factors.

    One that lies by columns is packed only on the runs where it is `wanted`.
    """
    layout, (column_axis,) = right.layout, right.outer
    batch = [layout.shape[axis] if axis in layout.moving_axes else 1 for axis in right.batch]
    depth, columns = right.extent(right.depth), right.extent(right.outer)
    if layout.data is not None:
        data = layout.data.transpose(*right.batch, *right.depth, column_axis)
        lines, factors = arithmetic.encode(data[tuple(map(slice, batch))].reshape(*batch, depth, columns))
        panels = arithmetic.arrange(panels_of(lines, width), kernel.target.lanes)
        return kernel.constant(panels), None if factors is None else kernel.constant(factors)
    packed = kernel.workspace([*batch, ceil_divide(columns, width), depth, width], layout.dtype)
    if lies_by_columns(right, kernel.target):
        _pack_squares(kernel, right, packed, wanted)
        return packed, None

    def element(index: list[Any]) -> Expr:
        *at, panel, k, within = index
        start = sum(n * layout.strides[axis] for n, axis in zip(at, right.batch, strict=True))
        column = within + panel * width
        if is_static(columns) and columns % width == 0:
            inside = True
        else:
            inside = column.within(0, columns) if isinstance(column, Lanes) else column < columns
        offset = column * layout.strides[column_axis] + (start + layout.flat_offset(right.depth, k))
        return right.array.memory.load(offset, inside)

    fill(kernel, packed, element, [len(batch) + 2])
    return packed, None


def lies_by_columns(right: Operand, target: Target) -> bool:
    """As the keys of attention do, in `q @ k.T`."""
    (depth, stride), *others = right.layout.runs(right.depth) or [(1, 1)]
    is_long = is_static(depth) and depth >= target.lanes
    return is_long and is_one(stride) and not others and right.layout.dtype == "float32" and not target.teams


def _pack_squares(kernel: Kernel, right: Operand, packed: Array, wanted: Expr) -> None:
    """Transposes in registers. The last column fills up its panel."""
    layout, lanes, (*counts, depth, width) = right.layout, kernel.target.lanes, packed.shape
    tasks = tir.select(wanted, product(counts), 0)
    with kernel.stage(tasks, quotient(4 * product(packed.shape), lanes)) as task:
        *batch, panel = map(tir.let, unravel(task, counts))
        start = sum(at * layout.strides[axis] for at, axis in zip(batch, right.batch, strict=True))
        with tir.loop(width // lanes) as vector:
            first, last = panel * width + vector * lanes, right.extent(right.outer) - 1
            columns = [
                right.array.memory.at(start + layout.flat_offset(right.outer, minimum(first + at, last)))
                for at in range(lanes)
            ]
            with tir.loop(ceil_divide(depth, lanes)) as square:
                top = tir.let(minimum(square * lanes, depth - lanes))  # the last may overlap
                lines = transposed([tir.let(column[Lanes(top, lanes)]) for column in columns])
                for at, line in enumerate(lines):
                    packed[*batch, panel, top + at, Lanes(vector * lanes, lanes)] = line


def panels_for(packed: Array, right: Operand, batch: Size) -> Callable[[Size], Memory]:
    """Finds a panel of one batch by its number."""
    layout, axes = packed.layout, range(len(right.batch))
    strides = tuple(layout.strides[axis] if axis in layout.moving_axes else 0 for axis in axes)
    batches = Layout(tuple(right.layout.shape[axis] for axis in right.batch), strides, layout.dtype)
    start = tir.let(batches.flat_offset(axes, batch))
    return lambda panel: packed.memory.at(start + panel * layout.strides[-3])


type Locate = Callable[[Size, Size, Size | Lanes], Index]


class Product:
    """Stores results at `locate(batch, row, columns)`; of each `group` consecutive rows, the maximum.

    A unit is such a group, or else the rows that the arithmetic takes as one.
    """

    def __init__(self, kernel: Kernel, left: Operand, right: Operand, locate: Locate, group: int = 1) -> None:
        self.kernel, self.left, self.right, self.locate = kernel, left, right, locate
        self.arithmetic = self._chosen()
        self.group = group * self.arithmetic.group
        self.lanes = lanes_for(kernel.target, left.layout.dtype)
        self.width = kernel.knobs["vectors"] * self.lanes
        self.packed, self.factors = pack(kernel, right, self.width, self.arithmetic)
        self.panel_bytes = self.packed.layout.strides[-3] * np.dtype(self.packed.dtype).itemsize
        self.depth, self.columns = left.extent(left.depth), right.extent(right.outer)
        batches, rows = left.extent(left.batch), left.extent(left.outer)
        self.results = quotient(rows, group)
        self.units = ceil_divide(self.results, self.arithmetic.group)
        self.blocks = Blocks(kernel, batches, self.units, ceil_divide(self.columns, self.width), self.group)
        # The depth is some taps, each a run of evenly spaced elements.
        *taps, last = self._runs()
        self.run, self.stride = last
        self.taps = Layout(tuple(n for n, _ in taps), tuple(stride for _, stride in taps), left.layout.dtype)
        self.row_pitch = self.arithmetic.row_words(self.depth, self.lanes) if self.arithmetic.prepares else 0
        kernel.flops = 2 * batches * rows * self.columns * self.depth

    def _chosen(self) -> Arithmetic:
        return methods.chosen(self.kernel)

    def _runs(self) -> list[tuple[Size, Size]]:
        return self.left.layout.runs(self.left.depth) or [(1, 1)]

    def _number(self, unit: Size, member: Size) -> Size:
        """Of a row. A last unit that is short repeats the last of them."""
        is_short = is_static(self.results) and self.results % self.arithmetic.group
        number = unit * self.group + member
        return tir.let(minimum(number, self.results - 1)) if is_short else number

    def _result_rows(self, start: Size, at: Size) -> list[Size]:
        unit, count = self._unit(start, at), self.arithmetic.group
        return [unit] if count == 1 else [self._number(unit, member) for member in range(count)]

    def _row(self, batch: Size, unit: Size, member: Size) -> Memory:
        layout, left = self.left.layout, self.left
        start = layout.flat_offset(left.batch, batch) + layout.flat_offset(
            left.outer, self._number(unit, member)
        )
        return left.array.memory.at(start)

    def _rows(self, batch: Size, members: Sequence[tuple[Size, int]]) -> list[Memory]:
        """Finding a row of an image takes divisions, so the others follow from the first where they can."""
        layout, outer, count = self.left.layout, self.left.outer, len(members)
        first, runs = self._row(batch, *members[0]), layout.runs(outer)
        if self.blocks.tiles.is_even and layout.repeats_every(outer, count):
            return [first.at(layout.flat_offset(outer, at)) for at in range(count)]
        if self.group > 1 or len(runs) < 2:
            return [self._row(batch, *member) for member in members]
        (extent, stride), addresses = runs[-1], tir.Locals(count, "int64")

        def find(row: Callable[[int], Memory]) -> None:
            for at in range(count):
                addresses[at] = row(at).address_of(0)

        tir.either(
            unravel(members[0][0], [self.units, extent])[1] + count <= extent,
            lambda: find(lambda at: first.at(at * stride)),
            lambda: find(lambda at: self._row(batch, *members[at])),
        )
        return [Memory(addresses[at], layout.dtype) for at in range(count)]

    @contextmanager
    def _each_tap(self) -> Iterator[tuple[Size, Size]]:
        """Yield a run's offset in the left operand, and its position in the depth."""
        with tir.grid(*self.taps.shape) as tap:
            yield (
                Array(self.taps).offset(tap),
                Array(Layout.dense(self.taps.shape, "int64")).offset(tap) * self.run,
            )

    def _prepare(self, batch: Size, first: Size, units: Size, prepared: Memory) -> None:
        def reader(row: Size) -> Reader:
            unit, member = unravel(row, [units, self.group])
            source = self._row(batch, self._unit(first, unit), member)

            def read(take: Callable[[Lanes, Expr], None]) -> None:
                with self._each_tap() as (offset, k):
                    for_lanes(
                        self.run, self.lanes, lambda at: take(at + k, source[at * self.stride + offset])
                    )

            return self.arithmetic.scaled(read, self.factors)

        self.arithmetic.prepare_rows(units * self.group, reader, self.depth, prepared, self.lanes)

    def _multiply(self, task: Task, units: Sequence[Size], panel: Panel) -> list[list[Expr]]:
        members = list(itertools.product(units, range(self.group)))
        if task.prepared:
            first = task.prepared.at((units[0] - task.first_row) * self.group * self.row_pitch)
            steps = range(len(units)) if is_static(self.units) else [at - units[0] for at in units]
            rows = [
                first.at((at * self.group + n) * self.row_pitch) for at in steps for n in range(self.group)
            ]
            return self.arithmetic.multiply(self.depth, rows, panel)
        rows = self._rows(task.batch, members)
        # With one sum each in every tile, a row's result is the same to the bit at any batch size.
        tile = Tile(len(members), panel, self.arithmetic.sums, UNROLL if is_static(self.units) else 1)
        with self._each_tap() as (offset, k):
            tile.panel = panel._replace(
                memory=panel.memory.at(k * (self.width * self.arithmetic.weight_bytes // 4))
            )
            self.arithmetic.accumulate(tile, self.run, [row.at(offset) for row in rows], self.stride)
        return tile.results()

    def _prefetch_outputs(self, task: Task, vectors: list[Lanes], start: Size, height: int) -> None:
        with tir.loop(height) as at:
            for cell in itertools.product(
                self._result_rows(start, at), vectors[:: CACHE_LINE // (4 * self.lanes)]
            ):
                self.kernel.outputs[0].prefetch(self.locate(task.batch, *cell))

    def _unit(self, start: Size, at: Size) -> Size:
        """Where the number of rows is open, a last tile repeats the last of them."""
        return start + at if is_static(self.units) else tir.let(minimum(start + at, self.units - 1))

    def _store(
        self, task: Task, vectors: list[Lanes], start: Size, results: Sequence[Sequence[Expr]]
    ) -> None:
        def store(at: Size, values: list[Expr]) -> None:
            cells = itertools.product(self._result_rows(start, at), vectors)
            store_all(self.kernel.outputs[0], [self.locate(task.batch, *cell) for cell in cells], values)

        by_unit = (results[at : at + self.group] for at in range(0, len(results), self.group))
        drain([list(itertools.chain(*rows)) for rows in by_unit], store)

    def _preparation(self) -> Preparation | None:
        return Preparation(self._prepare, self.row_pitch * self.group) if self.arithmetic.prepares else None

    def _begin(self, task: Task) -> None:
        """What a task does before its first panel."""

    def _tile(self, task: Task, panel: Panel, vectors: list[Lanes], start: Size, height: int) -> None:
        self._prefetch_outputs(task, vectors, start, height)
        units = [self._unit(start, at) for at in range(height)]
        self._store(task, vectors, start, self._multiply(task, units, panel))

    def _lookahead(self, task: Task, turn: Size) -> Lookahead | None:
        return self.blocks.lookahead(task, self.panel_bytes, turn)

    def _sweep(self, task: Task, memory: Memory, vectors: list[Lanes]) -> None:
        tiles = self.blocks.tiles
        with tir.loop(task.tile_count) as turn:
            panel = Panel(self.kernel.target, memory, self.width, len(vectors), self._lookahead(task, turn))
            body = functools.partial(self._tile, task, panel, vectors)
            if is_static(self.units):
                tiles.visit(task.first_tile + turn, body)
            else:  # a batch of one is common enough to have its own tile
                start = tir.let(tiles.start(task.first_tile + turn))
                tir.either(start + 1 == self.units, lambda: body(start, 1), lambda: body(start, tiles.most))

    def build(self) -> None:
        work = quotient(self.kernel.flops, 4 * self.lanes) + quotient(self.columns * self.depth, 4)
        with self.blocks.stage(work, self._preparation()) as task:
            self._begin(task)
            with tir.loop(*task.panels) as number:
                memory = panels_for(self.packed, self.right, task.batch)(number)
                sweep = functools.partial(self._sweep, task, memory)
                for_panel(number, self.columns, self.kernel.knobs["vectors"], self.lanes, sweep)
