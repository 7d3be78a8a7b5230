"""Depthwise convolution, alone or fused with the pointwise convolution that feeds it.

A task fills its scratch with a padded patch of a few channels, by copying or by computing it, and slides
the filter over that. So the inner loop has no edge cases, and an expanded tensor never reaches memory.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmrun.kernels import methods, tiling, tir
from tvmrun.kernels.arithmetic import Reader, reader
from tvmrun.kernels.arrays import Array, Lanes, Memory, all_within, store_run
from tvmrun.kernels.blocks import Preparation, Split, for_panel, prepare_all
from tvmrun.kernels.convolution import likely_image
from tvmrun.kernels.gemm import panels_of
from tvmrun.kernels.kernel import Fused, Kernel, Op
from tvmrun.kernels.knobs import Knobs, Space
from tvmrun.kernels.layout import Layout, Order, channels_last
from tvmrun.kernels.mapping import fill
from tvmrun.kernels.methods import ARITHMETICS
from tvmrun.kernels.microkernel import Lookahead, Panel, drain, lanes_for
from tvmrun.kernels.sizes import (
    Expr,
    Size,
    as_expr,
    ceil_divide,
    describe,
    estimate,
    is_static,
    maximum,
    minimum,
    product,
    quotient,
    unravel,
)
from tvmrun.kernels.target import Target
from tvmrun.kernels.window import Window

# vectors: channels in a patch. band: its output rows. run: outputs in registers.
# rows and arithmetic: of the pointwise tile.
CHOICES = {
    "vectors": (1, 2, 3, 4, 6, 8),
    "band": (1, 2, 4, 7, 10, 14, 20, 28, 40, 56),
    "run": (4, 5, 6, 7, 8, 10, 14, 16),
    "rows": (0, 3, 4, 5, 6, 7, 8, 12),
    "arithmetic": tiling.CHOICES["arithmetic"],
}
WIDEST_PATCH = 160  # output columns
LARGEST_PATCH = 1 << 20  # bytes
L1_BYTES = 32 << 10


@dataclass(frozen=True, eq=False)
class Depthwise(Op):
    """Inputs: constant weights [channels, 1, rows, columns], then the image or the inputs of `expansion`.

    `expansion` is a pointwise convolution with constant weights, under epilogues that vary by channel only.
    """

    window: Window
    expansion: Op | None = None
    takes_epilogue = True

    @property
    def name(self) -> str:
        return f"{self.expansion.name}+depthwise" if self.expansion else "depthwise"

    def unit_axes(self, inputs: Sequence[Layout]) -> Mapping[int, int]:
        return {1: 1}

    def order(self, inputs: Sequence[Layout], rank: int) -> Order:
        return channels_last(rank)

    def space(self, inputs: Sequence[Layout], target: Target, threads: int, bits: int) -> Space | None:
        if target.teams:
            return None
        window, (weights, image, *_) = self.window, inputs
        channels, lanes = weights.shape[0], lanes_for(target, image.dtype)
        batch, depth, *sides = likely_image(image)
        tall, wide = (max(estimate(side), 1) for side in window.positions(sides))
        arithmetics = methods.available(
            image.dtype, _matrix(inputs[2]) if self.expansion else None, depth, target, bits
        )
        rounds = tiling.Problem(target, threads, 1, 1, 1, 1, lanes, 1)

        def patch_bytes(knobs: Knobs) -> int:
            patch = _patch_shape(window, min(knobs["band"], tall), min(wide, WIDEST_PATCH))
            return 4 * lanes * knobs["vectors"] * math.prod(patch)

        def is_legal(knobs: Knobs) -> bool:
            return (
                knobs["arithmetic"] in arithmetics
                and (
                    knobs["rows"] > 0
                    and ARITHMETICS[knobs["arithmetic"]].fits(target, knobs["rows"], knobs["vectors"])
                    if self.expansion
                    else knobs["rows"] == 0
                )
                and (knobs["vectors"] - 1) * lanes < channels
                and knobs["run"] + 4 <= target.registers
                and all(band < tall for band in CHOICES["band"] if band < knobs["band"])
                and (patch_bytes(knobs) <= LARGEST_PATCH or knobs["band"] == knobs["vectors"] == 1)
            )

        def cost(knobs: Knobs) -> float:
            bands, vectors, count = (
                math.ceil(tall / knobs["band"]),
                knobs["vectors"],
                math.ceil(channels / lanes),
            )
            pixels = batch * (sides[0] + (bands - 1) * max(window.spans[0] - window.strides[0], 0)) * sides[1]
            filling = pixels * count * (1 + 2 / vectors)
            if self.expansion:
                expansion = tiling.Problem(target, threads, 1, pixels, channels, depth, lanes, 4 * depth)
                filling = expansion.arithmetic(knobs) + threads * expansion.scaling(knobs)
            run = wide / math.ceil(wide / knobs["run"])
            sliding = (
                batch
                * tall
                * wide
                * count
                * (math.prod(window.taps) * max(0.5, 4 / run) + 1 + 8 / run + 2 / vectors)
            )
            spilled = (
                0 if patch_bytes(knobs) < L1_BYTES else 1 if patch_bytes(knobs) < target.l2_bytes / 3 else 5
            )
            tasks = batch * bands * math.ceil(count / vectors)
            return rounds.elapsed(filling + sliding + spilled * pixels * count, 0, tasks)

        run = 8 if target.registers < 32 else 14
        candidates = (
            {"vectors": vectors, "band": band, "run": run, "rows": rows, "arithmetic": method}
            for method, band in itertools.product(arithmetics, CHOICES["band"])
            for rows, vectors in (
                tiling.tiles_for(target, method) if self.expansion else [(0, 1), (0, 2), (0, 4)]
            )
        )
        shape, source = (image.shape[0], channels, *image.shape[2:]), f" from{depth}" * bool(self.expansion)
        workload = f"depthwise {image.dtype} {describe(shape)}{source} {window}"
        workload += methods.describe(arithmetics)
        return Space(workload, CHOICES, min(filter(is_legal, candidates), key=cost), is_legal, cost)

    def build(self, kernel: Kernel) -> None:
        if kernel.target.teams:
            _build_by_element(kernel, self.window)
            return
        _Builder(kernel, self).build()
        kernel.name = tiling.kernel_name(self.name, kernel.knobs)


def _matrix(weights: Layout) -> NDArray[Any]:
    """A column for each output channel."""
    assert weights.data is not None
    return weights.data.reshape(len(weights.data), -1).T


def _build_by_element(kernel: Kernel, window: Window) -> None:
    """For a GPU, whose caches make a patch needless."""
    (weights, image), (output,) = kernel.inputs, kernel.outputs
    taps = kernel.constant(np.ascontiguousarray(_matrix(weights.layout)))
    kernel.flops = 2 * product([*output.shape, *window.taps])

    def element(index: list[Any]) -> Expr:
        batch, channel, *position = index
        corner = [at * s - b for at, s, b in zip(position, window.strides, window.begins, strict=True)]
        total = tir.Local(tir.constant(0, image.dtype, getattr(channel, "count", 1)))
        with tir.loop(window.taps[0]) as row:
            for column in range(window.taps[1]):
                pixel = [
                    tir.let(at + n * d)
                    for at, n, d in zip(corner, (row, column), window.dilations, strict=True)
                ]
                # Every tap loads, so that the loads need not wait on each other.
                inside = tir.let(all_within(pixel, image.shape[2:]))
                nearby = [tir.let(tir.select(inside, at, 0)) for at in pixel]
                value = tir.select(inside, tir.let(image[batch, channel, *nearby]), 0)
                total.value += value * taps[row * window.taps[1] + column, channel]
        return total.value

    fill(kernel, output, element, [1], math.prod(window.taps))


def _patch_shape(window: Window, *outputs: Size) -> list[Size]:
    return [
        (n - 1) * stride + span for n, stride, span in zip(outputs, window.strides, window.spans, strict=True)
    ]


class _Builder:
    def __init__(self, kernel: Kernel, op: Depthwise) -> None:
        self.kernel, self.window, self.knobs = kernel, op.window, kernel.knobs
        (weights, self.image, *_), (self.output,) = kernel.inputs, kernel.outputs
        self.channels, self.lanes = weights.shape[0], lanes_for(kernel.target, weights.dtype)
        self.width = self.knobs["vectors"] * self.lanes
        self.weights = kernel.constant(panels_of(_matrix(weights.layout), self.width))
        self.arithmetic = methods.chosen(kernel)
        kernel.flops = 2 * product([*self.output.shape, *self.window.taps])
        self.pointwise: Array | None = None
        if op.expansion:
            expanded = Array(
                Layout.dense((self.image.shape[0], self.channels, *self.image.shape[2:]), weights.dtype)
            )
            _, (_, pointwise), self.expanded = Fused.unwrap(op.expansion, kernel.inputs[1:], expanded)
            lines, factors = self.arithmetic.encode(_matrix(pointwise.layout))
            self.pointwise = kernel.constant(panels_of(lines, self.width))
            self.pixels, self.pixel_layout = self.image, self.image.layout
            if self.arithmetic.prepares:
                self._prepare(None if factors is None else kernel.constant(factors))
            kernel.flops += 2 * product([*self.image.shape, self.channels])
        tall, wide = self.output.shape[2:]
        self.outgrows_cache = 4 * math.prod(likely_image(self.output.layout)) > kernel.target.l2_bytes
        run = self.knobs["run"]
        self.bands, self.strips = Split(tall, self.knobs["band"]), Split(wide, WIDEST_PATCH // run * run)
        most = self.bands.longest, self.strips.longest
        # Where strips vary in width, the last run of each reads on past its end.
        self.even = is_static(wide) and wide % self.strips.count == 0
        self.patch_rows, self.patch_columns = _patch_shape(
            self.window, most[0], most[1] + run * (not self.even)
        )

    def _prepare(self, factors: Array | None) -> None:
        """Expand from a copy of the image, in the form that the arithmetic reads."""
        image, (batch, depth, *sides) = self.image, self.image.shape

        def write(at: Size, first: Size, count: Size, rows: Memory) -> None:
            def read(pixel: Size) -> Reader:
                source = image.at({(0,): at, (2, 3): first + pixel})
                return self.arithmetic.scaled(reader(source, depth, self.lanes), factors)

            self.arithmetic.prepare_rows(count, read, depth, rows, self.lanes)

        words = self.arithmetic.row_words(depth, self.lanes)
        self.pixels = prepare_all(self.kernel, Preparation(write, words), batch, product(sides))
        self.pixel_layout = Layout.dense((batch, words, *sides), image.dtype, channels_last(4))

    def _cell(self, row: Size, column: Size, vector: Size = 0) -> Lanes:
        return Lanes((row * self.patch_columns + column) * self.width + vector * self.lanes, self.lanes)

    def build(self) -> None:
        kernel, window = self.kernel, self.window
        counts = [
            self.output.shape[0],
            self.bands.count,
            self.strips.count,
            ceil_divide(self.channels, self.width),
        ]
        with kernel.stage(product(counts), quotient(kernel.flops, 2 * self.lanes)) as task:
            self.batch, band, strip, self.panel = map(tir.let, unravel(task, counts))
            self.patch = kernel.scratch(self.patch_rows * self.patch_columns * self.width, self.weights.dtype)
            (tall, top), (wide, left) = self.bands.span(band), self.strips.span(strip)
            extents = [tir.let(extent) for extent in _patch_shape(window, tall, wide)]
            origin = [
                tir.let(at * s - b)
                for at, s, b in zip((top, left), window.strides, window.begins, strict=True)
            ]
            # The part of the patch that lies inside the image.
            lows = [tir.let(minimum(maximum(-at, 0), n)) for at, n in zip(origin, extents, strict=True)]
            highs = [
                tir.let(maximum(minimum(size - at, n), low))
                for size, at, n, low in zip(self.image.shape[2:], origin, extents, lows, strict=True)
            ]
            self._clear_margins(extents, lows, highs)

            def compute(vectors: list[Lanes]) -> None:
                inside = [tir.let(high - low) for low, high in zip(lows, highs, strict=True)]
                corner = [tir.let(at + low) for at, low in zip(origin, lows, strict=True)]
                (self._expand if self.pointwise else self._copy)(
                    vectors, corner, inside, self.patch.at(self._cell(*lows).start)
                )
                ragged = [vector for vector in vectors if vector.valid is not None]
                with tir.loop(tall) as row:
                    if whole := len(vectors) - len(ragged):
                        with tir.loop(whole) as at:
                            self._slide(at, vectors[0] + at * self.lanes, row, top, left, wide)
                    for vector in ragged:
                        self._slide(whole, vector, row, top, left, wide)

            for_panel(self.panel, self.channels, self.knobs["vectors"], self.lanes, compute)

    def _clear_margins(self, extents: Sequence[Size], lows: Sequence[Size], highs: Sequence[Size]) -> None:
        (tall, wide), (top, left), (bottom, right) = extents, lows, highs
        margins = [
            (0, top, 0, wide),
            (bottom, tall, 0, wide),
            (top, bottom, 0, left),
            (top, bottom, right, wide),
        ]
        for first_row, end_row, first_column, end_column in margins:
            with (
                tir.loop(end_row - first_row, first_row) as row,
                tir.loop(end_column - first_column, first_column) as column,
            ):
                for vector in range(self.knobs["vectors"]):
                    self.patch[self._cell(row, column, vector)] = 0

    def _copy(
        self, vectors: list[Lanes], corner: Sequence[Size], inside: Sequence[Size], patch: Memory
    ) -> None:
        with tir.grid(*inside) as (row, column):
            for at, vector in enumerate(vectors):
                patch[self._cell(row, column, at)] = self.image[
                    self.batch, vector, corner[0] + row, corner[1] + column
                ]

    def _locator(self, region: Layout) -> Callable[[Size], Size]:
        """Gives a pixel's offset by its number. In an open shape, a last tile repeats the first pixel."""
        if all(map(is_static, region.shape)):
            return functools.partial(region.flat_offset, (0, 1))
        spare, (tall, wide) = self.knobs["rows"], region.shape
        offsets = self.kernel.scratch(self.patch_rows * self.patch_columns + spare, "int64")
        with tir.grid(tall, wide) as (row, column):
            offsets[row * wide + column] = as_expr(Array(region).offset([row, column]))
        for at in range(spare):
            offsets[tall * wide + at] = 0
        return offsets.load

    def _expand(
        self, vectors: list[Lanes], corner: Sequence[Size], inside: Sequence[Size], patch: Memory
    ) -> None:
        assert self.pointwise
        layout, depth, panel_words = self.pixel_layout, self.image.shape[1], self.pointwise.layout.strides[0]
        # Tiles that keep to one line of the image need less arithmetic on addresses; short lines are joined.
        by_lines = is_static(inside[1]) and inside[1] >= 3 * self.knobs["rows"]
        lines, shape = (inside[0], (1, inside[1])) if by_lines else (1, tuple(inside))
        pixels = tir.let(product(shape))
        in_image = self._locator(Layout(shape, layout.strides[2:], layout.dtype))
        in_patch = self._locator(Layout(shape, (self.patch_columns * self.width, self.width), layout.dtype))
        weights = self.pointwise.memory.at(self.panel * panel_words)
        tiles = Split(pixels, self.knobs["rows"])

        def compute(line: Size, turn: Size, start: Size, height: int) -> None:
            def store(row: Size, values: list[Expr]) -> None:
                cell = tir.let(self._cell(line, 0).start + in_patch(start + row))
                for at, value in enumerate(self.expanded.finish([[0, v, 0, 0] for v in vectors], values)):
                    patch[Lanes(cell + at * self.lanes, self.lanes)] = value

            source = self.pixels.memory.at(Array(layout).offset([self.batch, 0, corner[0] + line, corner[1]]))
            rows = [source.at(in_image(start + row)) for row in range(height)]
            fetches = is_static(pixels) and not by_lines
            ahead = Lookahead(4 * panel_words, turn, tiles.count) if fetches else None
            panel = Panel(self.kernel.target, weights, self.width, len(vectors), ahead)
            drain(self.arithmetic.multiply(depth, rows, panel), store)

        if not is_static(pixels) or pixels:
            with tir.grid(lines, tiles.count) as (line, turn):
                tiles.visit(turn, functools.partial(compute, line, turn))

    def _slide(self, vector: Size, channels: Lanes, row: Size, top: Size, left: Size, wide: Size) -> None:
        (tall_taps, wide_taps), (down, across), dilations = (
            self.window.taps,
            self.window.strides,
            self.window.dilations,
        )
        weights = self.weights.at([self.panel, 0, vector * self.lanes])

        def compute(start: Size, length: int) -> None:
            sums = [tir.Local(tir.constant(0, self.weights.dtype, self.lanes)) for _ in range(length)]
            for at in range(length if self.outgrows_cache else 0):
                self.output.prefetch([self.batch, channels, top + row + 1, left + start + at])
            # Input by input, so that each is loaded once.
            order = sorted(
                np.ndindex(length, wide_taps), key=lambda use: use[0] * across + use[1] * dilations[1]
            )
            with tir.loop(tall_taps) as tap_row:
                line = self.patch.at(
                    self._cell(row * down + tap_row * dilations[0], start * across, vector).start
                )
                weight = functools.cache(
                    lambda tap: tir.let(weights[self._cell(0, tap_row * wide_taps + tap)])
                )
                value = functools.cache(lambda column: tir.let(line[self._cell(0, column)]))
                for at, tap in order:
                    sums[at].value = sums[at].value + value(at * across + tap * dilations[1]) * weight(tap)

            store_run(
                self.output,
                lambda at: [self.batch, channels, top + row, left + start + at],
                [total.value for total in sums],
                [is_static(wide) or start + at < wide for at in range(length)],
            )

        runs = Split(wide, self.knobs["run"])
        with tir.loop(runs.count) as run:
            runs.visit(run, compute)
