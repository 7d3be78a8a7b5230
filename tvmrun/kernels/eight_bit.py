"""Products of floats in 8-bit integers, scaled row by row.

Eight bits are too few to spend on what never varies. Given what is typical of the input, a steady channel's
mean is taken off first, and its share of the result is added in floats.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from tvmrun.kernels import math, tir
from tvmrun.kernels.arithmetic import Matrices, Reader, balance
from tvmrun.kernels.arrays import Array, Lanes, Memory
from tvmrun.kernels.dot_products import add_byte_pairs, byte_of, halves_of, words_of
from tvmrun.kernels.integer import Scaled, rescaled
from tvmrun.kernels.kernel import Typical
from tvmrun.kernels.microkernel import Loader, Panel
from tvmrun.kernels.runs import LARGEST_SUM, Runs, Totals
from tvmrun.kernels.sizes import Expr, Size, ceil_divide, round_up
from tvmrun.kernels.target import Target

DOUBT = 10  # times the mean channel's share is added to each, since a quiet one may not stay so


def _steadied(balanced: Matrices, deviations: NDArray[Any]) -> NDArray[Any]:
    """Further factors for the rows, at most one, that make the rounding errors least.

    Both operands' errors grow as |x f| |w / f|, which is least where f is the root of w / x.
    Here w is a channel's weights over each output's deviation, so that small outputs count as much as large.
    """
    variances = np.square(deviations / deviations.max()) if deviations.any() else np.ones_like(deviations)
    squares = np.square(balanced)
    outputs = (variances + 1e-3 * variances.mean()).astype("f4") @ squares
    weights = np.maximum(squares @ (1 / np.where(outputs > 0, outputs, np.inf)), 2.0**-60, dtype="f8")
    shares = variances * weights
    factors = np.sqrt(weights) / (shares + DOUBT * shares.mean()) ** 0.25
    return np.asarray(factors / factors.max(), "f4")


def _bounded(read: Reader, depth: int, lanes: int) -> tuple[Memory, Expr, Expr]:
    """A copy of a row; its least value or zero, and its greatest, which a NaN makes infinite."""
    values = Memory(tir.Locals(int(ceil_divide(depth, lanes)), "float32", lanes).address)
    zero = tir.constant(0, "float32", lanes)
    least, most, invalid = tir.Local(zero), tir.Local(zero), tir.Reduction(tirx.Add, zero)

    def take(at: Lanes, value: Expr) -> None:
        values[at] = value = tir.let(tir.select(at.mask, value, 0))
        least.value, most.value = tirx.Min(value, least.value), tirx.Max(value, most.value)
        invalid.update(functools.partial(math.multiply_add, value, 0))

    read(take)
    most.value = tir.select(math.is_nan(invalid.result()), np.inf, most.value)
    return values, tir.fold_lanes(tirx.Min, least.value), tir.fold_lanes(tirx.Max, most.value)


@dataclass(frozen=True)
class _Centred(Scaled):
    """Its factors come with a line of terms to add, and a panel ends with the mean's share."""

    label = "int8"
    weight_bytes = 1
    deepest = 1 << 15  # so that no sum overflows, and a row fits on the stack
    typical: Typical | None = field(default=None, compare=False)

    def fitted(self, typical: Typical | None) -> Self:
        return replace(self, typical=typical)

    def _quantise(self, balanced: Matrices, scales: Matrices) -> Matrices:
        """All the lines but the last, of one matrix."""
        raise NotImplementedError

    def encode(self, matrices: Matrices) -> tuple[Matrices, NDArray[Any]]:
        *batch, depth, columns = matrices.shape
        matrix, centres = matrices.reshape(depth, columns), np.zeros(depth, "f4")
        balanced, factors, scales = balance(matrix)
        if self.typical:
            means, deviations = (np.resize(each, depth) for each in self.typical)  # for each tap
            # The other channels are often zero, which rounds exactly.
            centres = np.where(np.abs(means) > deviations, means, 0)
            further = _steadied(balanced, np.hypot(means - centres, deviations) * factors)
            balanced, factors = balanced / further[:, None], factors * further
        lines = np.concatenate([self._quantise(balanced, scales), [centres @ matrix]], dtype="f4")
        return lines.reshape(*batch, -1, columns), np.stack([factors, -centres * factors], dtype="f4")

    def scaled(self, read: Reader, factors: Array | None, start: Size = 0) -> Reader:
        assert factors
        return lambda take: read(
            lambda at, value: take(at, math.multiply_add(value, factors[0, at], factors[1, at]))
        )


def _plus(results: Sequence[Sequence[Expr]], line: Loader) -> list[list[Expr]]:
    return [[result + line(v) for v, result in enumerate(row)] for row in results]


@dataclass(frozen=True)
class Int8(_Centred):
    """Each column is scaled to signed bytes, and each row, from its own least and greatest, to unsigned."""

    STEPS = 254  # rounding the zero point may take one more

    def row_words(self, depth: int, lanes: int) -> int:
        return int(round_up(depth // 4 + 2, lanes))

    def _quantise(self, balanced: Matrices, scales: Matrices) -> Matrices:
        unit = np.maximum(np.abs(balanced).max(-2, keepdims=True) / 127, 2.0**-30)
        integers = np.rint(balanced / unit)
        return self._lines(
            integers, (scales * unit).astype("f4"), integers.sum(-2, keepdims=True).astype("i4")
        )

    def prepare(self, read: Reader, depth: int, row: Memory, lanes: int) -> None:
        values, *extremes = _bounded(read, depth, lanes)
        low, high = (tir.let(extreme * (1 / self.STEPS)) for extreme in extremes)
        row[depth // 4] = unit = tir.let(math.at_least(high - low, 2.0**-126))
        inverse = tir.let(1.0 / unit)
        zero = tir.let(math.round_even(low * inverse * -self.STEPS))
        self._pack(values, depth, inverse, zero, row, lanes)
        row[depth // 4 + 1] = tir.reinterpret(math.convert(zero, "int32"), "float32")

    def multiply(self, depth: int, rows: Sequence[Memory], panel: Panel) -> list[list[Expr]]:
        tile, end = self._sums(depth, rows, panel), depth // 4
        zero, sums = tile.elements(rows, end + 1), tile.line(end + 1)
        tile.update(
            lambda total, r, v: total - tir.reinterpret(zero(r), "int32") * tir.reinterpret(sums(v), "int32")
        )
        return _plus(rescaled(tile.results(), tile.elements(rows, end), tile.line(end)), tile.line(end + 2))


@dataclass(frozen=True)
class ShortInt8(_Centred):
    """Rows and columns are scaled so that every run fits 16 bits, whatever the input; see `runs.py`.

    Here the weights are the unsigned bytes. They have seven bits and an offset, so no pair saturates.
    A run's note is minus the offset's share, from which its sums start; they may wrap on the way.
    """

    effort = 5
    RUN = 16
    OFFSET = 64
    LONGEST_WEIGHTS = 150
    MARGIN = 3  # that rounding may add to a run's length

    def speed(self, target: Target) -> float:
        return min(2.9, 4 * target.integer_share)

    def row_cycles(self, vectors: float) -> float:
        """Fewer runs than fill a vector take no less time to measure."""
        return super().row_cycles(max(vectors, 4 * self.RUN))

    def row_words(self, depth: int, lanes: int) -> int:
        return int(round_up(Runs.of(depth, self.RUN).last + 1, lanes))

    def _quantise(self, balanced: Matrices, scales: Matrices) -> Matrices:
        depth, columns = balanced.shape
        weights = Runs.of(depth, self.RUN).grouped(balanced.reshape(4, -1, columns).swapaxes(0, 1))
        length = np.sqrt(np.square(weights).sum((1, 3)).max((0, 1)))
        unit = np.maximum(
            length / (self.LONGEST_WEIGHTS - self.MARGIN), np.abs(balanced).max(0) / self.OFFSET
        )
        unit = np.maximum(unit, 2.0**-30)
        integers = np.rint(weights / unit).astype("i2").reshape(-1, 4, columns) + self.OFFSET
        return np.concatenate([self._lines(integers)[:, 0], (scales * unit).astype("f4")])

    def prepare(self, read: Reader, depth: int, row: Memory, lanes: int) -> None:
        runs, words = Runs.of(depth, self.RUN), Memory(row.address_of(0), "int32")
        values, low, high = _bounded(read, depth, lanes)
        step = tir.let(math.at_least(math.at_least(high, math.negative(low)) * (1 / 127), 2.0**-126))
        per_step, longest = tir.let(1.0 / step), tir.Local(tir.like(step, 0))

        def measure(at: Lanes) -> None:
            for half in (0, 2):
                parts = (
                    tir.let(values.load(word + byte * runs.words, tir.all_of(inside, at.mask)) * per_step)
                    for word, inside in runs.slices(at)
                    for byte in (half, half + 1)
                )
                squares = functools.reduce(tirx.Add, (part * part for part in parts))
                longest.value = tirx.Max(tir.fold_lanes(tirx.Max, squares), longest.value)

        def make_signed(at: Lanes) -> None:
            total = tir.constant(0, "uint16", 2 * at.count)
            for word, _ in runs.slices(at):
                words[word] = signed = tir.let(words[word] ^ ~0x7F7F7F7F)
                for odd in range(2):
                    total -= halves_of(byte_of(signed, odd, "int16"))
            words[at + runs.notes] = words_of(total * tir.like(total, self.OFFSET))

        runs.for_lanes(lanes, measure)
        allowed = LARGEST_SUM // self.LONGEST_WEIGHTS - self.MARGIN
        row[runs.last] = unit = tir.let(step * math.at_least(math.sqrt(longest.value) * (1 / allowed), 1))
        self._pack(values, depth, tir.let(1.0 / unit), tir.like(unit, 128), row, lanes)
        runs.for_lanes(lanes, make_signed)

    def multiply(self, depth: int, rows: Sequence[Memory], panel: Panel) -> list[list[Expr]]:
        runs = Runs.of(depth, self.RUN)
        totals = Totals(runs, rows, panel)

        def add_run(run: Size) -> None:
            tile, notes = totals.new_tile(), totals.elements(runs.notes + run)
            tile.update(lambda _, row, __: notes(row))
            totals.add_short(run, tile, lambda total, a, b: add_byte_pairs(panel.target, total, b, a))

        sums, units = totals.sweep(add_run, lambda *_: 0), totals.elements(runs.last)
        results = rescaled(sums, lambda row: tir.reinterpret(units(row), "float32"), totals.line(runs.number))
        return _plus(results, totals.line(runs.number, 1))
