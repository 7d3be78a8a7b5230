"""Products of floats in integers, scaled row by row: what all share, and those in 16 bits."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from tvmrun.kernels import math, tir
from tvmrun.kernels.arithmetic import Arithmetic, Matrices, Reader, Sparse, balance, reader
from tvmrun.kernels.arrays import Lanes, Memory, for_lanes
from tvmrun.kernels.dot_products import (
    add_products,
    add_products_of_halves,
    halves_of,
    has_dot_products,
    words_of,
)
from tvmrun.kernels.microkernel import Loader, Panel, Tile
from tvmrun.kernels.pairing import Pairing
from tvmrun.kernels.sizes import Expr, Size, quotient
from tvmrun.kernels.target import Target


def spare_registers(target: Target, rows: int, vectors: int) -> int:
    """Beside the sums, the shorter operand whole, one element of the longer, and one product."""
    return target.registers - (rows * vectors + min(rows, vectors) + 2)


@dataclass(frozen=True)
class Integer(Arithmetic):
    sums: ClassVar[str | None] = "int32"

    @property
    def parts(self) -> int:
        return 4 // self.weight_bytes

    def fits(self, target: Target, rows: int, vectors: int) -> bool:
        """On AVX2 without VNNI, halves are bound by the number of instructions, and rereading takes fewer."""
        may_reread = self.parts == 2 and target.lanes == 8 and not has_dot_products(target)
        return spare_registers(target, rows, vectors) >= 0 or (
            may_reread and rows * vectors + 4 <= target.registers
        )

    def speed(self, target: Target) -> float:
        return self.parts if has_dot_products(target) else min(1.7, 2 * target.integer_share)

    def _lines(self, integers: Matrices, *closing: Matrices) -> Matrices:
        """The words, and then lines of any 32-bit type."""
        parts = np.stack(np.split(integers.astype(f"<i{self.weight_bytes}"), self.parts, -2), -1)
        words = np.ascontiguousarray(parts).view("<i4")[..., 0]
        return np.concatenate([words, *(line.view("<i4") for line in closing)], -2).view(np.float32)

    def accumulate(self, tile: Tile, depth: Size, rows: Sequence[Memory], stride: Size = 1) -> None:
        """Where registers are short, each row reads a line from memory again, but for its first vector."""
        words, target = [Memory(row.address_of(0), "int32") for row in rows], tile.panel.target
        add = functools.partial(add_products, target, self.parts)
        rereads = spare_registers(target, tile.rows, tile.vectors) < 0
        lines_at = tile.lines_by_row(rereads)

        def step(k: Size, _: int) -> None:
            left, lines = tile.elements(words, k), lines_at(k)
            tile.update(lambda total, r, v: add(total, left(r), lines[r if v else 0](v)), by_rows=rereads)

        tile.sweep(quotient(depth, self.parts), step, unroll=2)


@dataclass(frozen=True)
class Scaled(Integer):
    """A word holds element k of each half, or each quarter, of a row. So packing needs no shuffles."""

    prepares = True
    effort = 4
    deepest: ClassVar[int]

    def _pack(self, values: Memory, depth: int, inverse: Expr, zero: Expr, row: Memory, lanes: int) -> None:
        """Fill `row` with the integers nearest to `values * inverse + zero`."""
        words, factor, offset = depth // self.parts, tir.spread(inverse, lanes), tir.let(zero + math.ROUNDER)

        def pack(at: Any) -> None:
            parts = [
                tir.reinterpret(math.multiply_add(values[at + start], factor, offset), "int32")
                for start in range(0, depth, words)
            ]
            if self.parts == 4:
                parts = [parts[0] | (parts[1] << 8), parts[2] | (parts[3] << 8)]
            row[at] = tir.reinterpret((parts[0] & 0xFFFF) | (parts[1] << 16), "float32")

        for_lanes(words, lanes, pack)

    def _sums(self, depth: int, rows: Sequence[Memory], panel: Panel) -> Tile:
        self.accumulate(tile := Tile(len(rows), panel, self.sums, ways=1), depth, rows)
        return tile


def rescaled(sums: Sequence[Sequence[Expr]], row_scale: Loader, scale: Loader) -> list[list[Expr]]:
    return [
        [tir.cast(total, "float32") * scale(v) * row_scale(r) for v, total in enumerate(totals)]
        for r, totals in enumerate(sums)
    ]


def _length(row: Memory, depth: int, lanes: int, factor: float) -> Expr:
    """Times `factor`, of a row whose squares are out of range."""
    most, squares = (
        tir.Reduction(kind, tir.constant(0, "float32", lanes), 1) for kind in (tirx.Max, tirx.Add)
    )
    read = reader(row, depth, lanes)
    read(lambda at, value: most.take(tir.select(at.mask, math.absolute(value), 0)))
    largest = tir.let(math.at_least(most.result(), 2.0**-126))

    def add_square(at: Lanes, value: Expr) -> None:
        squares.take(math.whole_power(tir.select(at.mask, value / tir.spread(largest, lanes), 0), 2))

    read(add_square)
    return math.sqrt(squares.result()) * factor * largest


@dataclass(frozen=True)
class Int16(Scaled):
    """Rows and columns are scaled to Euclidean lengths whose product is under 2^31.

    By Cauchy and Schwarz no sum can then overflow, whatever the input; the margin covers rounding.
    """

    label = "int16"
    weight_bytes = 2
    deepest = 1 << 20
    LENGTHS: ClassVar[float] = 0.94 * 2**31
    LONGEST_ROW: ClassVar[float] = 32000.0
    LARGEST_WEIGHT: ClassVar[float] = 32000.0

    def _balance(self, matrices: Matrices) -> tuple[Matrices, NDArray[Any], NDArray[Any]]:
        return balance(matrices)

    def _column_lengths(self, balanced: Matrices) -> Matrices:
        return np.asarray(np.linalg.norm(balanced, axis=-2, keepdims=True))

    def encode(self, matrices: Matrices) -> tuple[Matrices, NDArray[Any]]:
        balanced, factors, scales = self._balance(matrices)
        length = self._column_lengths(balanced) * self.LONGEST_ROW
        largest = np.abs(balanced).max(-2, keepdims=True)
        unit = np.maximum(np.maximum(length / self.LENGTHS, largest / self.LARGEST_WEIGHT), 2.0**-30)
        return self._lines(np.rint(balanced / unit), (scales * unit).astype("f4")), factors

    def prepare(self, read: Reader, depth: int, row: Memory, lanes: int) -> None:
        zero = tir.constant(0, "float32", lanes)
        squares, share = tir.Reduction(tirx.Add, zero), 1 / self.LONGEST_ROW

        def take(at: Lanes, value: Expr) -> None:
            row[at] = value = tir.let(tir.select(at.mask, value, 0))
            squares.update(functools.partial(math.multiply_add, value, value))

        read(take)
        total = squares.result()
        unit = tir.Local(math.sqrt(total) * share)
        with tir.when(tir.negate(tir.all_of(total > 2.0**-80, total < 2.0**127))):
            unit.value = math.at_least(_length(row, depth, lanes, share), 2.0**-126)
        row[depth], row[depth + 1] = unit.value, 1.0 / unit.value

    def complete(self, depth: int, row: Memory, lanes: int) -> None:
        unit, inverse = (tir.let(row[depth + at]) for at in range(2))
        self._pack(row, depth, inverse, tir.like(unit, 0), row, lanes)
        row[depth // 2] = unit

    def multiply(self, depth: int, rows: Sequence[Memory], panel: Panel) -> list[list[Expr]]:
        tile, end = self._sums(depth, rows, panel), depth // 2
        return rescaled(tile.results(), tile.elements(rows, end), tile.line(end))


@dataclass(frozen=True)
class PairedInt16(Int16):
    """Pairing is exact here: any two operands fit one sum, and totals may wrap round."""

    pairing: Pairing
    label = "paired int16"
    LONGEST_ROW, LARGEST_WEIGHT = 20000.0, 12400.0
    effort = 5

    def fits(self, target: Target, rows: int, vectors: int) -> bool:
        return self.pairing.fits(target, rows, vectors)

    def speed(self, target: Target) -> float:
        return super().speed(target) * (1.25 if target.integer_share < 1 else target.paired_speed)

    def encode(self, matrices: Matrices) -> tuple[Matrices, NDArray[Any]]:
        lines, factors = super().encode(matrices)
        words = lines.shape[-2] - 1
        first, second = self.pairing.partners(lines[..., :words, :])
        halves = np.multiply(first.view("<i2"), second.view("<i2"), dtype="i4").sum(-2, "i4", keepdims=True)
        offsets = (halves[..., ::2] + halves[..., 1::2]).view("f4")
        return np.concatenate([lines[..., [*self.pairing.order(words), words], :], offsets], -2), factors

    def complete(self, depth: int, row: Memory, lanes: int) -> None:
        super().complete(depth, row, lanes)
        offset = self.pairing.row_term(
            row, depth // 2, tir.constant(0, "int32", lanes), add_products_of_halves
        )
        row[depth // 2 + 1] = tir.reinterpret(offset, "float32")

    def _sums(self, depth: int, rows: Sequence[Memory], panel: Panel) -> Tile:
        tile = Tile(len(rows), panel, self.sums, ways=1)

        def add(*pair: Expr) -> Expr:
            return words_of(tirx.Add(*map(halves_of, pair)))

        self.pairing.sweep(tile, depth // 2, rows, functools.partial(add_products, panel.target, 2), add)
        left, right = tile.elements(rows, depth // 2 + 1), tile.line(depth // 2 + 1)
        tile.update(
            lambda total, r, v: total - tir.reinterpret(left(r), "int32") - tir.reinterpret(right(v), "int32")
        )
        return tile


@dataclass(frozen=True)
class RoundedInt16(Sparse, Int16):
    """For one row at a time, which has the most zeros to skip; see `rounded.py`.

    Each product is rounded to its upper 16 bits, so a vector holds twice the sums. They cannot overflow
    within a piece of the depth, since it is each piece of a row or column that is scaled to a length.
    """

    channels: int | None = None  # if given, a factor serves that channel in every tap
    label = "sparse int16"
    sums = None
    widest = 16
    LENGTHS = Int16.LONGEST_ROW**2
    LONGEST_PIECE = 64  # the error grows with it; twice this saves a fiftieth of the time

    def fits(self, target: Target, rows: int, vectors: int) -> bool:
        return rows == 1 and vectors % 2 == 0

    def widths(self, target: Target, depth: int) -> tuple[int, ...]:
        return 2, 4, 6, 8, 12, 16

    def speed(self, target: Target) -> float:
        return 1.4 if has_dot_products(target) else min(1.8, 2 * target.integer_share)

    def share(self, rows: float, depth: int) -> float:
        """The deepest layers vary most, and Winograd's method is a close rival there."""
        return max(super().share(rows, depth), 0.38)

    def row_cycles(self, vectors: float) -> float:
        return 8 * vectors + 24

    def row_bytes(self, depth: int) -> float:
        return 4 * depth * self.share(1, depth)

    def _balance(self, matrices: Matrices) -> tuple[Matrices, NDArray[Any], NDArray[Any]]:
        """The scales are halved, since products lose 15 bits and their sums are read 16 bits higher."""
        balanced, factors, scales = balance(matrices)
        by_tap = factors.reshape(-1, self.channels or factors.size)
        shared = by_tap.max(0)
        return balanced * (by_tap / shared).reshape(-1, 1), shared, scales / 2

    def _column_lengths(self, balanced: Matrices) -> Matrices:
        """Of the longest piece, wherever it starts."""
        *batch, _, columns = balanced.shape
        squares = np.square(balanced).reshape(*batch, -1, self.GROUP, columns).sum(-2)
        groups = min(self.LONGEST_PIECE // self.GROUP, squares.shape[-2])
        pieces = np.lib.stride_tricks.sliding_window_view(squares, groups, -2)
        return np.asarray(np.sqrt(pieces.sum(-1).max(-2, keepdims=True)))

    def arrange(self, panels: Matrices, lanes: int) -> Matrices:
        """A line for each depth, whose words each hold a column of two vectors. The scales stay as they are.

        The axes are line, pair of vectors, vector, column and half.
        """
        words = panels[..., :-1, :]
        halves = words.view("<i2").reshape(*words.shape[:-1], -1, 2, lanes, 2)
        words[...] = np.einsum("...kpvch->...hkpcv", halves).reshape(*words.shape[:-1], -1).view(words.dtype)
        return panels
