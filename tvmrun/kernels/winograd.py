"""Winograd convolution: transform patches of the input, multiply point by point, transform back.

A task takes a block of patches through all three steps while they are in its cache. Where tasks split the
filters as well, the input is transformed once, in a stage of its own.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmrun.kernels import tiling, tir
from tvmrun.kernels.arithmetic import Reader, reader
from tvmrun.kernels.arrays import Array, Lanes, Memory, all_within, for_lanes, store_run
from tvmrun.kernels.blocks import Blocks, Preparation, Split, Task, for_panel
from tvmrun.kernels.gemm import panels_of
from tvmrun.kernels.kernel import CACHE_LINE, Kernel
from tvmrun.kernels.mapping import fill
from tvmrun.kernels.methods import ARITHMETICS
from tvmrun.kernels.microkernel import Panel
from tvmrun.kernels.sizes import Expr, Size, ceil_divide, is_static, minimum, product, quotient, unravel
from tvmrun.kernels.toom_cook import algorithm, transform_input, transform_output
from tvmrun.kernels.window import Window
from tvmrun.kernels.winograd_form import Form
from tvmrun.kernels.winograd_tiling import panels_at_once
from tvmrun.kernels.winograd_weights import LateWeights, transformed

PATCHES_AHEAD = 2  # how far along its row a transform prefetches
POINTS_AHEAD = 2
SKEW = CACHE_LINE // 4  # floats between patches, so that they do not all fall in one cache set


def _phases(kernel: Kernel, image: Array, form: Form, groups: int) -> Array:
    """A padded copy, [batch, rows, columns, group, row phase, column phase, channel]."""
    window = form.window
    axes = zip(window.positions(image.shape[2:]), form.unstrided, form.dilations, strict=True)
    sides = [n + (taps - 1) * dilation for n, taps, dilation in axes]
    channels = image.shape[1] // groups
    phases = kernel.workspace([image.shape[0], *sides, groups, *window.strides, channels])

    def gather(batch: Size, cell: Sequence[Size], group: Size, phase: Sequence[Size], channel: Any) -> Expr:
        pixel = [
            tir.let(n * s + p - b)
            for n, s, p, b in zip(cell, window.strides, phase, window.begins, strict=True)
        ]
        return image.load([batch, channel + group * channels, *pixel], all_within(pixel, image.shape[2:]))

    if channels >= kernel.target.lanes:
        fill(kernel, phases, lambda at: gather(at[0], at[1:3], at[3], at[4:6], at[6]), [6])
        return phases
    rows = image.shape[0] * sides[0]
    with kernel.stage(rows, product(phases.shape)) as task:
        batch, row = map(tir.let, unravel(task, [image.shape[0], sides[0]]))
        with tir.grid(sides[1], groups) as (column, group):
            for *phase, channel in np.ndindex(*window.strides, channels):
                phases[batch, row, column, group, *phase, channel] = gather(
                    batch, (row, column), group, phase, channel
                )
    return phases


def _separably(
    transform: Callable[[Any, Sequence[Expr]], list[Expr]],
    matrices: Sequence[NDArray[Any]],
    load: Callable[[Size, Size], Expr],
    store: Callable[[Size, list[list[Expr]]], None],
    dtype: str,
    lanes: int,
    rows_at_once: int = 1,
) -> None:
    """Transform each column, then each row. Loops keep the code small; a patch outgrows the registers."""
    (tall, loaded), wide = matrices[0].shape, matrices[1].shape[1]
    halfway = tir.Locals(tall * wide, dtype, lanes)
    with tir.loop(wide) as column:
        for row, value in enumerate(
            transform(matrices[0], [tir.let(load(row, column)) for row in range(loaded)])
        ):
            halfway[row * wide + column] = value
    with tir.loop(tall // rows_at_once) as row:
        starts = [(row * rows_at_once + at) * wide for at in range(rows_at_once)]
        store(
            row,
            [
                transform(matrices[1], [tir.let(halfway[start + at]) for at in range(wide)])
                for start in starts
            ],
        )


class Winograd:
    """Of floats. The two types are those of a transformed input and of a product."""

    patch_type = product_type = "float32"

    def __init__(self, kernel: Kernel, window: Window, groups: int, pooled: bool, padding: int) -> None:
        self.kernel, self.groups, self.shrink = kernel, groups, 2 if pooled else 1
        (self.image, weights), (self.output,) = kernel.inputs, kernel.outputs
        assert weights.layout.data is not None
        self.lanes = kernel.target.lanes
        self.width = kernel.knobs["vectors"] * self.lanes
        self.patch = kernel.knobs["patch_rows"], kernel.knobs["patch_columns"]
        self.form = form = Form(window, weights.shape[1], pooled)
        whole = self.image.dtype == "uint8"
        self.algorithms = [algorithm(*sizes, whole) for sizes in zip(self.patch, form.taps, strict=True)]
        self.spans = [len(each.input) for each in self.algorithms]
        self.points = math.prod(self.spans)
        self.filters, self.depth = weights.shape[0] // groups, form.depth
        self.arithmetic = ARITHMETICS[kernel.knobs["arithmetic"]]
        self.line = self.arithmetic.row_words(self.depth, self.lanes)
        self.pitch = self.points * self.line + SKEW
        sides = [side * self.shrink for side in self.output.shape[2:]]
        self.grid = form.grid(self.output.shape[0], sides, self.patch)
        taps = form.by_taps(weights.layout.data, groups)
        self.late = self.factors = None
        # A transformed patch is [chunk, point, element].
        self.chunk = kernel.knobs["chunk"] or self.line
        if kernel.knobs["chunk"]:
            self.late = LateWeights(kernel, taps, self.algorithms, self.width)
        else:
            lines, factors = self.arithmetic.encode(transformed(taps, self.algorithms))
            self.weights = kernel.constant(panels_of(lines, self.width))
            self.factors = None if factors is None else kernel.constant(factors)
        self.blocks = Blocks(kernel, groups, product(self.grid), ceil_divide(self.filters, self.width))
        self.sweep = min(
            panels_at_once(self.depth, self.width, kernel.knobs["chunk"]), self.blocks.most_panels
        )
        self.product_line = self.sweep * self.width
        self.product_line += SKEW * (self.product_line % 256 == 0)
        self.product_pitch = self.points * self.product_line + SKEW
        self.margin = kernel.constant(np.full(form.run, padding, self.image.dtype))
        # The input as [batch, *space], with each pixel's run dense.
        if form.strides == (1, 1) and self.image.layout.is_unit_stride(1):
            axes, self.begins = (0, *range(2, self.image.layout.rank)), window.begins
        else:
            self.image, axes, self.begins = _phases(kernel, self.image, form, groups), (0, 1, 2), (0, 0)
        self.sizes = tuple(self.image.shape[axis] for axis in axes)
        self.strides = [self.image.layout.strides[axis] for axis in axes]
        kernel.flops = 2 * product([self.output.shape[0], *sides, *weights.shape])
        name = f"winograd{self.patch[0]}x{self.patch[1]}" + " late" * bool(self.late)
        kernel.name = tiling.kernel_name(name, kernel.knobs) + "+maxpool" * pooled

    def _pixels(self, group: Size, patch: Size, segment: Sequence[Size]) -> tir.Locals:
        """The address of each pixel that one segment of a patch reads, or else of padding."""
        form, (batch, *cell) = self.form, map(tir.let, unravel(patch, self.grid))
        steps = zip(cell[:-2], form.window.strides, strict=False)
        corner = [*(at * stride for at, stride in steps), *form.corner(cell[-2:], self.patch)]
        taps = [*[1] * (len(cell) - 2), *form.taps]
        axes = zip(corner, segment, taps, form.window.dilations, self.begins, strict=True)
        *front, top, left = (tir.let(at + piece * (n * step) - begin) for at, piece, n, step, begin in axes)
        start = tir.let(batch * self.strides[0] + group * form.run)
        pixels = tir.Locals(self.points, "int64")
        with tir.grid(*self.spans) as (row, column):
            pixel = [*front, top + row * form.dilations[0], left + column * form.dilations[1]]
            offset = sum((at * stride for at, stride in zip(pixel, self.strides[1:], strict=True)), start)
            pixels[row * self.spans[1] + column] = tir.select(
                all_within(pixel, self.sizes[1:]),
                self.image.memory.address_of(offset),
                self.margin.memory.address_of(0),
            )
        return pixels

    def _for_channels(self, body: Callable[[Any], None]) -> None:
        for_lanes(self.form.run, self.lanes, body)

    def _results(self, values: list[Expr]) -> list[Expr]:
        """From what the transform of the products gives."""
        return values

    def _transform_segment(self, pixels: tir.Locals, first: Size, words: Memory) -> None:
        destination = Memory(words.address_of(0), self.patch_type)
        pitch = self.chunk * 4 // np.dtype(self.patch_type).itemsize

        def transform(channels: Lanes) -> None:
            def store(row: Size, values: list[list[Expr]]) -> None:
                whole = replace(channels, valid=None) + first
                if self.late:
                    whole += quotient(whole.start, self.chunk) * (self.chunk * (self.points - 1))
                for column, value in enumerate(values[0]):
                    point = row * self.spans[1] + column
                    if self.late:
                        value = value * tir.spread(self.late.scales.memory[point], self.lanes)
                    destination[whole + point * pitch] = value

            def load(row: Size, column: Size) -> Expr:
                pixel = Memory(pixels[row * self.spans[1] + column], self.image.dtype)
                ahead = PATCHES_AHEAD * self.patch[1] * self.form.dilations[1] * self.strides[-1]
                tir.prefetch(pixel.address_of(channels.start + ahead))
                return tir.cast(pixel[channels], self.patch_type)

            matrices = [each.input for each in self.algorithms]
            _separably(transform_input, matrices, load, store, self.patch_type, channels.count)

        self._for_channels(transform)

    def _transform_patches(self, group: Size, first: Size, count: Size, destination: Memory) -> None:
        with tir.loop(count) as at:
            self._transform_patch(group, first + at, destination.at(at * self.pitch))

    def _transform_patch(self, group: Size, patch: Size, destination: Memory) -> None:
        def read(point: Size) -> Reader:
            row = reader(destination.at(point * self.line), self.depth, self.lanes)
            return self.arithmetic.scaled(row, self.factors, point * self.depth)

        with tir.loop(math.prod(self.form.segments)) as segment:
            pixels = self._pixels(group, patch, unravel(segment, self.form.segments))
            self._transform_segment(pixels, segment * self.form.run, destination)
        if self.factors:
            self.arithmetic.prepare_rows(self.points, read, self.depth, destination, self.lanes)

    def finish_patch(self, patch: Size, products: Memory, filters: Lanes) -> None:
        batch, *cell = map(tir.let, unravel(patch, self.grid))
        steps = [n // self.shrink for n in self.patch]
        top, left = map(tir.let, self.form.corner(cell[-2:], steps))
        (tall, wide), (down, across) = self.output.shape[-2:], self.form.dilations
        whole = [
            is_static(side) and side % n == 0
            for side, n in ((tall, steps[0] * down), (wide, steps[1] * across))
        ]

        def store(row: Size, values: list[list[Expr]]) -> None:
            front, y = [batch, filters, *cell[:-2]], top + row * down
            columns = [left + at * across for at in range(steps[1])]
            inside = [whole[1] or at == 0 or column < wide for at, column in enumerate(columns)]
            by_phase = [
                value
                for line in values
                for phase in range(self.shrink)
                for value in line[phase :: self.shrink]
            ]
            with tir.when(whole[0] or y < tall):
                for column in columns:
                    self.output.prefetch([*front, y, column + PATCHES_AHEAD * steps[1] * across])
                results = self._results(by_phase)
                store_run(self.output, lambda at: [*front, y, left + at * across], results, inside)

        def load(row: Size, column: Size) -> Expr:
            return products[Lanes((row * self.spans[1] + column) * self.product_line, self.lanes)]

        matrices = [each.output for each in self.algorithms]
        _separably(transform_output, matrices, load, store, self.product_type, self.lanes, self.shrink)

    def _multiply_tile(
        self, task: Task, turn: Size, number: Size, point: Size, weights: Panel, products: Memory
    ) -> None:
        """For one point, and the chunk of the depth with that number."""

        def compute(start: Size, height: int) -> None:
            assert task.prepared
            at, within = tir.let(start - task.first_row), (number * self.points + point) * self.chunk
            rows = [task.prepared.at((at + row) * self.pitch + within) for row in range(height)]
            if self.late:  # every panel reads all the patches, which outgrow a core's own cache
                for source, offset in itertools.product(rows, range(0, self.chunk, CACHE_LINE // 4)):
                    tir.prefetch(source.address_of(POINTS_AHEAD * self.chunk + offset), near=True)
            results = products.at(at * self.product_pitch + point * self.product_line)
            depth = self.chunk if self.late else self.depth
            for row, values in enumerate(self.arithmetic.multiply(depth, rows, weights)):
                for vector, value in enumerate(values):
                    cell = Lanes(row * self.product_pitch + vector * self.lanes, self.lanes)
                    results[cell] = results[cell] + value if self.late else tir.cast(value, results.dtype)

        self.blocks.tiles.visit(task.first_tile + turn, compute)

    def _multiply(self, task: Task, point: Size, panel: Size, products: Memory, vectors: list[Lanes]) -> None:
        count, first = task.panels
        _, point_stride, panel_stride, *_ = self.weights.layout.strides
        onward = tir.select(
            panel + 1 < first + count, panel_stride, point_stride - (count - 1) * panel_stride
        )
        memory = self.weights.at([task.batch, point, panel, 0, 0])
        with tir.loop(task.tile_count) as turn:
            ahead = self.blocks.lookahead(task, 4 * onward, turn)
            weights = Panel(self.kernel.target, memory, self.width, len(vectors), ahead)
            self._multiply_tile(task, turn, 0, point, weights, products.at((panel - first) * self.width))

    def _multiply_late(self, late: LateWeights, task: Task, products: Memory, vectors: list[Lanes]) -> None:
        with tir.loop(quotient(task.row_count * self.product_pitch, self.lanes)) as vector:
            products[Lanes(vector * self.lanes, self.lanes)] = tir.constant(0, "float32", self.lanes)
        with tir.grid(self.depth // self.chunk, self.spans[0]) as (number, row):
            taps = late.chunk(task.batch, task.panels[1], number)
            panel_of = late.transform_row(taps, row, len(vectors))
            with tir.grid(self.spans[1], task.tile_count) as (column, turn):
                point = tir.let(row * self.spans[1] + column)
                late.fetch_next(taps, point, self.blocks.lookahead(task, 0, turn))
                self._multiply_tile(task, turn, number, point, panel_of(column), products)

    def _complete(self, task: Task, products: Memory) -> None:
        """Multiply the task's patches by its panels, and transform the products into its outputs."""
        columns = (self.filters, self.width // self.lanes, self.lanes)
        if self.late:
            for_panel(task.panels[1], *columns, partial(self._multiply_late, self.late, task, products))
        else:
            with tir.loop(self.points) as point, tir.loop(*task.panels) as panel:
                for_panel(panel, *columns, partial(self._multiply, task, point, panel, products))
        start = tir.let(task.panels[1] * self.width)
        count = minimum(task.panels[0] * self.width, self.filters - start)
        with tir.loop(task.row_count) as at:

            def finish(vector: Any) -> None:
                source = products.at(at * self.product_pitch + vector.start)
                self.finish_patch(task.first_row + at, source, vector + (task.batch * self.filters + start))

            for_lanes(count, self.lanes, finish, whole=self.filters % self.lanes == 0)

    def build(self) -> None:
        work = quotient(
            self.groups * product(self.grid) * self.points * self.line * (self.filters + 8), self.lanes
        )
        with self.blocks.stage(work, Preparation(self._transform_patches, self.pitch)) as task:
            products = self.kernel.scratch(self.blocks.most_rows * self.product_pitch, self.product_type)
            sweeps = Split(task.panels[0], self.sweep)
            with tir.loop(sweeps.count) as sweep:
                count, first = sweeps.span(sweep)
                self._complete(task._replace(panels=(count, task.panels[1] + first)), products)
