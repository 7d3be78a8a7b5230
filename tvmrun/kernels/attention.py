"""softmax(scores(q @ k)) @ v, without the scores ever leaving the cache.

A task takes a few queries through the keys a chunk at a time. It keeps each query's largest score and total
so far, and rescales what it has summed whenever a later chunk holds a larger score.
"""

import functools
import math as numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from tvmrun.kernels import math, tiling, tir
from tvmrun.kernels.arithmetic import Arithmetic
from tvmrun.kernels.arrays import Array, Lanes, Memory, for_lanes
from tvmrun.kernels.blocks import Blocks, Task, for_panel
from tvmrun.kernels.copying import transposed
from tvmrun.kernels.gemm import Operand, lies_by_columns, pack, panels_for
from tvmrun.kernels.kernel import Fused, Kernel, Op
from tvmrun.kernels.knobs import Knobs, Space
from tvmrun.kernels.layout import Layout, Order, with_innermost
from tvmrun.kernels.mapping import Groups
from tvmrun.kernels.matmul import matmul_problem
from tvmrun.kernels.microkernel import Panel, Tile, drain
from tvmrun.kernels.sizes import (
    Expr,
    Size,
    ceil_divide,
    describe,
    is_multiple,
    is_static,
    is_zero,
    minimum,
    product,
    quotient,
    round_up,
    same_shape,
)
from tvmrun.kernels.target import Target

FEW_QUERIES = 2
CHUNK = 384  # keys; a multiple of every panel's width
WIDEST_VALUES = 1024
CHOICES = tiling.CHOICES | {
    "vectors": (1, 2, 3, 4, 6),
    "block": (1, 2, 4, 8),
    "panels": (1,),
    "by_columns": (0,),
    "arithmetic": (0,),
    "shared": (0,),
}


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Inputs: the values, then those of `scores`, which is a MatMul under any epilogues.

    Queries, transposed keys and values have the same batch axes.
    """

    scores: Op
    nan_to_zero: bool  # of the weights
    takes_epilogue = True

    def order(self, inputs: Sequence[Layout], rank: int) -> Order:
        """As the queries lie, so that joining the heads again needs no copy."""
        return with_innermost(inputs[1].order, rank - 1)

    def space(self, inputs: Sequence[Layout], target: Target, threads: int, bits: int) -> Space:
        values, queries, keys = inputs[:3]
        scoring = matmul_problem(queries, keys, target, threads)
        summing = matmul_problem(
            Layout.dense((*queries.shape[:-1], keys.shape[-1]), "float32"), values, target, threads
        )

        def is_legal(knobs: Knobs) -> bool:
            return Arithmetic().fits(target, knobs["rows"], knobs["vectors"])

        def cost(knobs: Knobs) -> float:
            tasks = scoring.batches * scoring.blocks(knobs)[0]
            # Keys and values are packed on every call, padding and all.
            packed = sum(x.batches * x.depth * x.panels(knobs) * knobs["vectors"] for x in (scoring, summing))
            cycles = scoring.arithmetic(knobs) + summing.arithmetic(knobs) + packed * target.lanes
            return scoring.elapsed(cycles, 0, tasks)

        candidates = (
            {name: values[0] for name, values in CHOICES.items()}
            | {"rows": rows, "vectors": vectors, "block": block}
            for rows, vectors in tiling.tiles_for(target)
            for block in (2, 4)
        )
        workload = f"attention {describe((*queries.shape, *values.shape[-2:]))}"
        return Space(workload, CHOICES, min(candidates, key=cost), is_legal, cost)

    def build(self, kernel: Kernel) -> None:
        _Builder(kernel, self).build()


class _Builder:
    def __init__(self, kernel: Kernel, op: Attention) -> None:
        self.nan_to_zero = op.nan_to_zero
        self.kernel, self.lanes, (self.output,) = kernel, kernel.target.lanes, kernel.outputs
        self.width = kernel.knobs["vectors"] * self.lanes
        values, self.queries, keys = kernel.inputs[:3]
        *self.batch_axes, row_axis, last = range(values.layout.rank)
        self.axes = tuple(self.batch_axes), (row_axis,), (last,)
        self.key_count, self.features = values.shape[-2:]
        shape = (*self.queries.shape[:-1], self.key_count)
        *_, self.scores = Fused.unwrap(op.scores, kernel.inputs[1:], Array(Layout.dense(shape, "float32")))
        self.keys, self.values = (
            Operand(x, x.layout, self.axes[0], (last,), (row_axis,)) for x in (keys, values)
        )
        # A decoder's step has too few queries to pay for packing.
        self.by_rows: Expr = self._has_whole_rows() and shape[-2] <= FEW_QUERIES
        self.packed_keys = pack(kernel, self.keys, self.width, Arithmetic(), tir.negate(self.by_rows))[0]
        is_dense = same_shape(values.layout.strides[-2:], (self.features, 1))
        in_place = is_dense and is_multiple(self.features, self.lanes)
        self.packed_values = None if in_place else pack(kernel, self.values, self.width, Arithmetic())[0]
        self.blocks = Blocks(kernel, product(shape[:-2]), shape[-2], 1)
        self.pitch = (
            round_up(minimum(self.key_count, CHUNK) if is_static(self.key_count) else CHUNK, self.width)
            + self.lanes
        )
        self.sums_pitch = round_up(self.features, self.width)
        kernel.flops = 2 * product(shape) * (self.queries.shape[-1] + self.features)

    def _has_whole_rows(self) -> bool:
        """Whether each query and each key is some vectors."""
        queries = self.queries.layout
        return (
            lies_by_columns(self.keys, self.kernel.target)
            and queries.is_unit_stride(queries.rank - 1)
            and is_multiple(queries.shape[-1], self.lanes)
        )

    def _position(self, task: Task, row: Size, columns: Any) -> Groups:
        return dict(zip(self.axes, (task.batch, row, columns), strict=True))

    def _index(self, task: Task, row: Size, columns: Any) -> Groups:
        """In the row of one of the task's queries."""
        at, last_row = task.first_row + row, self.queries.shape[-2] - 1
        return self._position(task, at if is_static(last_row) else minimum(at, last_row), columns)

    def _vector(self, number: Size) -> Lanes:
        return Lanes(number * self.lanes, self.lanes)

    def _for_tiles(self, task: Task, body: Any) -> None:
        with tir.loop(task.tile_count, task.first_tile) as tile:
            self.blocks.tiles.visit(tile, lambda start, height: body(tir.let(start - task.first_row), height))

    def build(self) -> None:
        kernel, most, chunks = self.kernel, self.blocks.most_rows, ceil_divide(self.key_count, CHUNK)
        with self.blocks.stage(quotient(kernel.flops, 2 * self.lanes)) as task:
            self.weights, self.sums = (
                kernel.scratch(most * self.pitch),
                kernel.scratch(most * self.sums_pitch),
            )
            self.largest, self.decays = kernel.scratch(most), kernel.scratch(most)
            # A vector for each row, since folding its lanes is slow.
            self.peaks, self.totals = kernel.scratch(most * self.lanes), kernel.scratch(most * self.lanes)
            with tir.loop(task.row_count) as row:
                # Finite, so that a chunk of keys that are all masked gives zeros rather than NaN.
                self.largest[row] = self.peaks[self._vector(row)] = float(np.finfo(np.float32).min)
                self.totals[self._vector(row)] = 0
                with tir.loop(self.sums_pitch // self.lanes) as at:
                    self.sums[Lanes(row * self.sums_pitch + at * self.lanes, self.lanes)] = 0
            with tir.loop(chunks) as chunk:
                first = tir.let(chunk * CHUNK)
                count = tir.let(minimum(self.key_count - first, CHUNK))
                ways = (self._score_by_rows, self._score_by_panels)
                tir.either(self.by_rows, *(functools.partial(way, task, first, count) for way in ways))
                self._raise_largest(task)
                with tir.loop(task.row_count) as row:
                    self._exponentiate(row, count)
                with tir.loop(ceil_divide(self.features, self.width)) as panel:
                    add = functools.partial(self._add_values, task, count, self._panel(task, panel, first))
                    for_panel(panel, self.features, self.width // self.lanes, self.lanes, add)
            with tir.loop(task.row_count) as row:
                total = tir.let(tir.fold_lanes(tirx.Add, self.totals[self._vector(row)]))
                is_weighed = total > 0 if self.nan_to_zero else self.key_count > 0
                factor = tir.let(tir.select(is_weighed, math.reciprocal(total), 0))

                def store(at: Any) -> None:
                    self.output[self._index(task, row, at)] = self.sums[at + row * self.sums_pitch] * factor

                for_lanes(self.features, self.lanes, store)

    def _query(self, task: Task, row: Size) -> Memory:
        return self.queries.at(self._index(task, row, 0))

    def _keep(self, task: Task, first: Size, row: Size, vectors: list[Lanes], products: list[Expr]) -> None:
        scores = self.scores.finish([self._index(task, row, vector) for vector in vectors], products)
        peak = self.peaks[self._vector(row)]
        for vector, score in zip(vectors, scores, strict=True):
            at = Lanes(row * self.pitch + vector.start - first, self.lanes)
            self.weights[at] = masked = tir.let(tir.select(vector.mask, score, -numbers.inf))
            peak = tirx.Max(masked, peak)
        self.peaks[self._vector(row)] = peak

    def _score_by_panels(self, task: Task, first: Size, count: Size) -> None:
        def compute(keys: Memory, vectors: list[Lanes], start: Size, height: int) -> None:
            tile = Tile(height, Panel(self.kernel.target, keys, self.width, len(vectors)), ways=1)
            rows = [self._query(task, start + row) for row in range(height)]
            tile.accumulate(self.queries.shape[-1], rows, self.queries.layout.strides[-1])
            drain(tile.results(), lambda row, sums: self._keep(task, first, start + row, vectors, sums))

        def sweep(keys: Memory, vectors: list[Lanes]) -> None:
            self._for_tiles(task, functools.partial(compute, keys, vectors))

        panels = panels_for(self.packed_keys, self.keys, task.batch)
        with tir.loop(ceil_divide(count, self.width), quotient(first, self.width)) as panel:
            body = functools.partial(sweep, panels(panel))
            for_panel(panel, self.key_count, self.width // self.lanes, self.lanes, body)

    def _score_by_rows(self, task: Task, first: Size, count: Size) -> None:
        """Vectors run along the depth, and a transposition sums their lanes for a vector of keys."""

        def compute(vector: Any) -> None:
            columns = (minimum(vector.start + at, self.key_count - 1) for at in range(self.lanes))
            keys = [self.keys.array.at(self._position(task, 0, key)) for key in columns]
            with tir.loop(task.row_count) as row:
                query = self._query(task, row)
                sums = [tir.Local(tir.constant(0, "float32", self.lanes)) for _ in keys]
                with tir.loop(quotient(self.queries.shape[-1], self.lanes)) as step:
                    for total, key in zip(sums, keys, strict=True):
                        total.value += query[self._vector(step)] * key[self._vector(step)]
                products = functools.reduce(tirx.Add, transposed([tir.let(total.value) for total in sums]))
                self._keep(task, first, row, [vector], [products])

        for_lanes(count, self.lanes, compute, first)

    def _raise_largest(self, task: Task) -> None:
        with tir.loop(task.row_count) as row:
            largest = tir.let(tir.fold_lanes(tirx.Max, self.peaks[self._vector(row)]))
            self.decays[row] = self.largest[row] - largest
            self.largest[row] = largest

        def exponentiate(rows: Any) -> None:
            self.decays[rows] = math.exp(self.decays[rows])

        for_lanes(task.row_count, self.lanes, exponentiate)

    def _exponentiate(self, row: Size, count: Size) -> None:
        line, largest = self.weights.at(row * self.pitch), tir.let(self.largest[row])
        total = tir.Local(self.totals[self._vector(row)] * self.decays[row])
        vectors = tir.let(ceil_divide(count, self.lanes))
        done: Size = 0
        # Several vectors at a time, to hide latency; then the rest, together if their number is known.
        for together in (tir.SIDE_BY_SIDE, vectors % tir.SIDE_BY_SIDE if is_static(vectors) else 1):
            if not together or is_zero(steps := tir.let(quotient(vectors - done, together))):
                continue
            with tir.loop(steps) as step:
                cells = [self._vector(done + step * together + at) for at in range(together)]
                weights = tir.side_by_side(lambda x: math.exp(x - largest), [[line[at]] for at in cells])
                for at, weight in zip(cells, weights, strict=True):
                    line[at] = weight
                total.value += functools.reduce(tirx.Add, weights)
            done = tir.let(done + steps * together)
        self.totals[self._vector(row)] = total.value
        if self.nan_to_zero:  # zeros still multiply the values, which keeps a NaN among those
            with tir.when(math.is_nan(tir.let(tir.fold_lanes(tirx.Add, total.value)))):
                self.decays[row] = 0
                with tir.loop(vectors) as vector:
                    line[self._vector(vector)] = 0

    def _panel(self, task: Task, number: Size, first_key: Size) -> Panel:
        """Of the values, which need no packing where they lie densely."""
        values, target = self.values, self.kernel.target
        if self.packed_values:
            memory = panels_for(self.packed_values, values, task.batch)(number)
            return Panel(target, memory.at(first_key * self.width), self.width, 0)
        corner = self._position(task, first_key, number * self.width)
        return Panel(target, values.array.at(corner), self.features, 0)

    def _add_values(self, task: Task, count: Size, values: Panel, vectors: list[Lanes]) -> None:
        def compute(start: Size, height: int) -> None:
            tile = Tile(height, values._replace(vectors=len(vectors)), ways=1)
            tile.accumulate(count, [self.weights.at((start + row) * self.pitch) for row in range(height)])
            for row, results in enumerate(tile.results()):
                for vector, result in zip(vectors, results, strict=True):
                    at = Lanes((start + row) * self.sums_pitch + vector.start, self.lanes)
                    self.sums[at] = self.sums[at] * self.decays[start + row] + result

        self._for_tiles(task, compute)
