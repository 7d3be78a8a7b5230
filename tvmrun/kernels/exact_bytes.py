"""Exact products of a quantised tensor: in a dot product of bytes, widened, or in short sums."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from tvmrun.kernels import math, tir
from tvmrun.kernels.arithmetic import Matrices, Reader, Sparse
from tvmrun.kernels.arrays import Lanes, Memory
from tvmrun.kernels.dot_products import add_byte_pairs, add_halves, add_products, byte_of, halves_of, words_of
from tvmrun.kernels.integer import Integer, spare_registers
from tvmrun.kernels.microkernel import Loader, Panel
from tvmrun.kernels.runs import LARGEST_SUM, Runs, Totals
from tvmrun.kernels.sizes import Expr, Size, ceil_divide, round_up
from tvmrun.kernels.target import Target

LARGEST_LIMIT = (1 << 16) - 2  # a measure that has saturated must fail


@dataclass(frozen=True)
class Bytes(Integer):
    """Exact products of a quantised tensor, read as it lies: four unsigned bytes a word."""

    label = "int8"
    weight_bytes = 1

    def encode(self, matrices: Matrices) -> tuple[Matrices, NDArray[Any] | None]:
        *batch, depth, columns = matrices.shape
        lines = self._lines(matrices.reshape(*batch, depth // self.parts, self.parts, columns))
        return lines.reshape(*batch, -1, columns), None


@dataclass(frozen=True)
class WideBytes(Bytes):
    """Where bytes have no dot product, or the weights less their zero point need nine bits.

    Rows are widened to 16 bits once, rather than by every tile that reads them.
    """

    label = "int16"
    weight_bytes = 2
    prepares = True
    effort = 1

    def row_words(self, depth: int, lanes: int) -> int:
        return int(round_up(depth // 2, lanes))

    def prepare(self, read: Reader, depth: int, row: Memory, lanes: int) -> None:
        halves = Memory(row.address_of(0), "int16")

        def take(at: Lanes, value: Expr) -> None:
            halves[at] = tir.cast(value, "int16")

        read(take)


@dataclass(frozen=True)
class SparseBytes(Sparse, WideBytes):
    """For a zero point of zero: only the depths where some row of the tile is not zero; see `sparse.py`.

    Any two depths may then share a word. So a line of a panel holds its lower halves and then its upper
    ones, and the kernel interleaves them, on pipes that do not multiply.
    """

    label = "sparse int16"

    def fits(self, target: Target, rows: int, vectors: int) -> bool:
        """Interleaving takes a pair of vectors, and one register more."""
        return vectors % 2 == 0 and spare_registers(target, rows, vectors) >= 1

    def speed(self, target: Target) -> float:
        """The low tiles that skip most fall short of the dense product's peak."""
        return min(WideBytes().speed(target), 1.4)

    def row_cycles(self, vectors: float) -> float:
        return super().row_cycles(vectors) + WideBytes.row_cycles(self, vectors)

    def row_bytes(self, depth: int) -> float:
        return 3 * depth * self.share(2, depth)

    def arrange(self, panels: Matrices, lanes: int) -> Matrices:
        """The axes are pair of vectors, vector, 128-bit lane, column and half."""
        halves = panels.view("<i2").reshape(*panels.shape[:-1], -1, 2, lanes // 4, 4, 2)
        lines = np.einsum("...pvlch->...hplvc", halves).reshape(*panels.shape[:-1], -1)
        return np.asarray(lines.view(panels.dtype))


def _limit(allowed: int, reached: NDArray[Any]) -> NDArray[Any]:
    """From [run, ..., column] to [run, column]."""
    worst = reached.max(tuple(range(1, reached.ndim - 1)))
    return np.asarray(np.minimum(allowed // np.maximum(worst, 1), LARGEST_LIMIT))


def _in_worse_half(combine: Callable[[Expr, Expr], Expr], vectors: Iterable[Expr]) -> Expr:
    """Fold vectors of uint16 into one, and take the greater half of each word."""
    words = tir.let(words_of(functools.reduce(combine, vectors)))
    return tirx.Max(words & 0xFFFF, (words >> 16) & 0xFFFF)


@dataclass(frozen=True)
class ShortSums(Bytes):
    """Sums in 16 bits wherever that is proved safe; see `runs.py`.

    A row has a note on each run, and a panel its limit. A run that fails the test is widened instead. Few
    do, since a quantised tensor's range is set by its rare large values.

    The halves of a note are the run's squared length, and if `centred` its largest byte.
    A `centred` row is measured from its mean. Its sums may wrap on the way, so the largest byte must show
    that no single pair saturates; to keep that small, the bytes of each sum are stored less their least.
    After the notes come these least bytes less the mean, from whose share the sums start, and then the mean.
    """

    centred: bool
    longest: int  # words in a run
    prepares = True
    varies = True
    effort = 1

    def speed(self, target: Target) -> float:
        fixed = 1.7 + self.centred  # each run's cost, in words
        return min(3.2, 4 * target.integer_share) * self.longest / (self.longest + fixed)

    def row_cycles(self, vectors: float) -> float:
        """Fewer runs than fill a vector take no less time to measure."""
        return super().row_cycles(vectors) + 5 * max(vectors / 4, self.longest)

    def row_words(self, depth: int, lanes: int) -> int:
        runs = Runs.of(depth, self.longest)
        return int(round_up(runs.last + self.centred * (runs.number + 1), lanes))

    def _squares_of_weights(self, weights: Matrices) -> Matrices:
        """Over each sum in 16 bits. The axes are those of `Runs.grouped`."""
        return np.asarray(np.square(weights).sum((1, 3)))

    def _squares_of_row(self, squares: Sequence[Expr]) -> Expr:
        """The note, from those of the even and the odd bytes of each word in turn."""
        return _in_worse_half(functools.partial(tir.intrinsic, "uadd.sat"), squares)

    def encode(self, matrices: Matrices) -> tuple[Matrices, None]:
        """Each run ends with its limits, and if `centred` its sums; the panel then ends with theirs."""
        *batch, depth, columns = matrices.shape
        runs = Runs.of(depth, self.longest)
        weights = runs.grouped(matrices.reshape(-1, 4, columns))
        signs = np.maximum(weights, 0), np.maximum(-weights, 0)
        squares = list(map(self._squares_of_weights, signs))
        if self.centred:
            limits = _limit(LARGEST_SUM**2, np.add(*squares))
            limits |= _limit(LARGEST_SUM, np.maximum(*(sign.sum(3) for sign in signs))) << 16
            sums = weights.sum((1, 3))
            closing = [limits, (sums[:, 0] & 0xFFFF) | (sums[:, 1] << 16)]
        else:  # no byte is negative, so weights of one sign only hold back those of the other
            closing = [_limit(LARGEST_SUM**2, np.maximum(*squares))]
        words = self._lines(weights.reshape(runs.number, runs.length, 4, columns))[:, :, 0].view("<i4")
        lines = np.concatenate([words, np.stack(closing, 1).astype("<i4")], 1).reshape(-1, columns)
        if self.centred:
            lines = np.concatenate([lines, sums.sum((0, 1)).astype("<i4")[None]])
        return lines.reshape(*batch, -1, columns).view(np.float32), None

    def prepare(self, read: Reader, depth: int, row: Memory, lanes: int) -> None:
        runs, total = Runs.of(depth, self.longest), tir.Local(tir.constant(0, "int32", lanes))
        copy, words = (Memory(row.address_of(0), dtype) for dtype in ("uint8", "int32"))

        def take(at: Lanes, value: Expr) -> None:
            copy[at] = value = tir.let(value)
            total.value += tir.select(at.mask, tir.cast(value, "int32"), 0)

        def measure(at: Lanes) -> None:
            centres = tir.let(tir.spread(tir.cast(centre, "uint16"), 2 * at.count))
            padding = words_of(centres * tir.like(centres, 0x101))
            loaded = [tir.let(tir.select(inside, words[word], padding)) for word, inside in runs.slices(at)]
            values = [tir.let(halves_of(byte_of(word, odd, "uint16"))) for word in loaded for odd in range(2)]
            offsets = (tir.let(value - centres) for value in values)
            note = self._squares_of_row([x * x for x in offsets])
            if self.centred:
                least = tir.let(functools.reduce(tirx.Min, values))
                for (word, _), value in zip(runs.slices(at), loaded, strict=True):
                    words[word] = words_of(halves_of(value) - least * tir.like(least, 0x101))
                words[at + runs.last] = words_of(math.subtract(least, centres))
                note |= _in_worse_half(tirx.Max, [functools.reduce(tirx.Max, values) - least]) << 16
            words[at + runs.notes] = note

        read(take)
        centre = tir.constant(0, "int32")
        if self.centred:
            centre = tir.let(tirx.truncdiv(tir.fold_lanes(tirx.Add, total.value) + depth // 2, depth))
            words[runs.last + runs.number] = centre
        runs.for_lanes(lanes, measure)

    def multiply(self, depth: int, rows: Sequence[Memory], panel: Panel) -> list[list[Expr]]:
        runs = Runs.of(depth, self.longest)
        totals = Totals(runs, rows, panel, closing=1 + self.centred)
        notes = _greatest_notes(totals, panel.target.lanes)
        centres, sums = totals.elements(runs.last + runs.number), totals.line(runs.number)

        def first(row: int, vector: int) -> Expr:
            return centres(row) * tir.reinterpret(sums(vector), "int32") if self.centred else 0

        def add_run(run: Size) -> None:
            tir.either(
                _is_safe(totals, run, notes[run]),
                lambda: self._add_short(totals, run),
                lambda: self._add_wide(totals, run),
            )

        return totals.sweep(add_run, first)

    def _add_short(self, totals: Totals, run: Size) -> None:
        tile = totals.new_tile()
        if self.centred:
            tile.combine(lambda _, *pair: words_of(tirx.Mul(*map(halves_of, pair))), *_shares(totals, run))
        totals.add_short(run, tile, functools.partial(add_byte_pairs, totals.panel.target))

    def _add_wide(self, totals: Totals, run: Size) -> None:
        add = functools.partial(add_products, totals.panel.target, 2)

        def bytes_of(words: Loader, odd: int, dtype: str) -> Loader:
            return functools.cache(lambda at: tir.let(byte_of(tir.opaque(words(at)), odd, dtype)))

        tile = totals.new_tile()
        if self.centred:
            tile.combine(add, *_shares(totals, run))
        for odd in range(2):
            with tir.loop(totals.runs.length) as word:
                left, right = totals.operands(run, word)
                tile.combine(add, bytes_of(left, odd, "uint16"), bytes_of(right, odd, "int16"))
        totals.add(tile, operator.add)


@dataclass(frozen=True)
class SafePairs(ShortSums):
    """Only the two products that one instruction adds are summed in 16 bits. Far more runs pass that test.

    A note is half the greatest squared length of a pair, which always fits.
    """

    centred: bool = False
    longest: int = 16

    def speed(self, target: Target) -> float:
        """Marked up a little against skipping zeros, whose gain is less sure."""
        return 2.2 * target.integer_share

    def fits(self, target: Target, rows: int, vectors: int) -> bool:
        """Adding the halves takes one register more."""
        return spare_registers(target, rows, vectors) >= 1

    def _squares_of_weights(self, weights: Matrices) -> Matrices:
        return np.asarray(2 * np.square(weights).sum(3))

    def _squares_of_row(self, squares: Sequence[Expr]) -> Expr:
        one = tir.like(squares[0], 1)
        halves = (
            (even >> one) + (odd >> one) + one for even, odd in itertools.batched(squares, 2, strict=True)
        )
        return _in_worse_half(tirx.Max, halves)

    def _add_short(self, totals: Totals, run: Size) -> None:
        tile, target = totals.new_tile(), totals.panel.target

        def add(total: Expr, *pair: Expr) -> Expr:
            return add_halves(target, total, add_byte_pairs(target, tir.like(total, 0), *pair))

        for word in range(totals.runs.length):
            tile.combine(add, *totals.operands(run, word))
        totals.add(tile, operator.add)


def _shares(totals: Totals, run: Size) -> tuple[Loader, Loader]:
    """The factors of what a centred run starts from."""
    return totals.elements(totals.runs.last + run), totals.line(run, totals.runs.length + 1)


def _greatest_notes(totals: Totals, lanes: int) -> Memory:
    """For each run, over the rows."""
    runs = totals.runs
    greatest = Memory(tir.Locals(int(ceil_divide(runs.number, lanes)), "int32", lanes).address, "int32")

    def find(at: Lanes) -> None:
        notes = (halves_of(row[at + runs.notes]) for row in totals.rows)
        greatest[replace(at, valid=None)] = words_of(functools.reduce(tirx.Max, notes))

    runs.for_lanes(lanes, find)
    return greatest


def _is_safe(totals: Totals, run: Size, note: Expr) -> Expr:
    limits = totals.line(run, totals.runs.length)
    most = tir.let(halves_of(tir.spread(note, tir.lanes_of(limits(0)))))
    excess = (
        words_of(tir.intrinsic("usub.sat", most, halves_of(limits(v)))) for v in range(totals.panel.vectors)
    )
    return tirx.EQ(tir.fold_lanes(operator.or_, functools.reduce(operator.or_, excess)), 0)
