"""Exact products of bytes, summed in 16 bits wherever that is proved safe. For x86 without VNNI.

Its product of bytes does twice the work of the 16-bit one, but into 16-bit sums, two in each word. So the
depth is cut into short runs. By Cauchy and Schwarz, no sum of a run passes the length of its bytes times that
of its weights. A row carries those lengths and a panel their limits; a run that fails the test is widened.
Few do, since a quantised tensor's range is set by its rare large values.

Run n holds word n of each slice of a row, so that measuring the runs needs no shuffles.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from tvmrun.kernels import tir
from tvmrun.kernels.arithmetic import Matrices, Reader
from tvmrun.kernels.arrays import Lanes, Memory, for_lanes
from tvmrun.kernels.dot_products import add_byte_pairs, add_products, byte_of, halves_of, words_of
from tvmrun.kernels.integer import Bytes
from tvmrun.kernels.microkernel import Loader, Panel, Tile
from tvmrun.kernels.sizes import Expr, Size, ceil_divide, round_up
from tvmrun.kernels.target import Target

LARGEST_SUM = (1 << 15) - 1
LARGEST_LIMIT = (1 << 16) - 2  # a measure that has saturated must fail


class _Runs(NamedTuple):
    words: int  # in a row; the last slice may be short
    number: int
    length: int

    def measures(self, run: Any) -> Any:
        """Where a prepared row has them. Its centre comes after the last."""
        return run + self.number * self.length


def _limit(allowed: int, reached: NDArray[Any]) -> NDArray[Any]:
    """From [run, ..., column] to [run, column]."""
    worst = reached.max(tuple(range(1, reached.ndim - 1)))
    return np.asarray(np.minimum(allowed // np.maximum(worst, 1), LARGEST_LIMIT))


def _over_halves(combine: Callable[[Expr, Expr], Expr], vectors: Iterable[Expr]) -> Expr:
    """Fold vectors of uint16 into one, and then the two halves of each word."""
    words = tir.let(words_of(functools.reduce(combine, vectors)))
    return tirx.Max(words & 0xFFFF, (words >> 16) & 0xFFFF)


@dataclass(frozen=True)
class ShortSums(Bytes):
    """A run's measures are a word: its squared length, and if `centred` its largest byte.

    A `centred` row is measured from its mean. Its sums start at minus the mean's share and may wrap on the
    way, so the largest byte must show that no single pair saturates.
    """

    centred: bool = False
    longest: int = 8  # words in a run
    prepares = True
    effort = 1

    def speed(self, target: Target) -> float:
        return 2.6

    def _runs(self, depth: int) -> _Runs:
        number = int(ceil_divide(depth // 4, self.longest))
        return _Runs(depth // 4, number, int(ceil_divide(depth // 4, number)))

    def row_words(self, depth: int, lanes: int) -> int:
        runs = self._runs(depth)
        return int(round_up(runs.measures(runs.number) + self.centred, lanes))

    def encode(self, matrices: Matrices) -> tuple[Matrices, NDArray[Any]]:
        """Each run ends with its limits, and if `centred` its sums; the panel then ends with theirs."""
        *batch, depth, columns = matrices.shape
        runs = self._runs(depth)
        padded = np.zeros((runs.length, runs.number, 2, 2, columns), np.int32)
        padded.reshape(-1, columns)[:depth] = matrices.reshape(depth, columns)
        weights = padded.swapaxes(0, 1)  # [run, word, half, byte, column]
        signs = np.maximum(weights, 0), np.maximum(-weights, 0)
        squares = [np.square(sign).sum((1, 3)) for sign in signs]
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
        return lines.reshape(*batch, -1, columns).view(np.float32), np.ones(1, "float32")

    def prepare(self, read: Reader, depth: int, factors: Memory, row: Memory, lanes: int) -> None:
        runs, total = self._runs(depth), tir.Local(tir.constant(0, "int32", lanes))
        copy, words = (Memory(row.address_of(0), dtype) for dtype in ("uint8", "int32"))

        def take(at: Lanes, value: Expr) -> None:
            copy[at] = value = tir.let(value)
            total.value += tir.select(at.mask, tir.cast(value, "int32"), 0)

        def measure(at: Any) -> None:
            values, centres = [], tir.let(tir.spread(tir.cast(centre, "uint16"), 2 * at.count))
            for start in range(0, runs.measures(0), runs.number):
                inside = start + runs.number <= runs.words or (at + start).within(0, runs.words)
                word = tir.let(
                    tir.select(inside, words[at + start], words_of(centres * tir.like(centres, 0x101)))
                )
                values += [tir.let(halves_of(byte_of(word, odd, "uint16"))) for odd in range(2)]
            squares = (tir.let(value - centres) for value in values)
            measures = _over_halves(functools.partial(tir.intrinsic, "uadd.sat"), (x * x for x in squares))
            if self.centred:
                measures |= _over_halves(tirx.Max, values) << 16
            words[runs.measures(at)] = measures

        read(take)
        centre = tir.constant(0, "int32")
        if self.centred:
            centre = tir.let(tirx.truncdiv(tir.fold_lanes(tirx.Add, total.value) + depth // 2, depth))
            words[runs.measures(runs.number)] = ((0 - centre) & 0xFFFF) | ((0 - centre) << 16)
        for_lanes(runs.number, min(max(1 << (runs.number - 1).bit_length(), 2), lanes), measure)

    def multiply(self, depth: int, rows: Sequence[Memory], panel: Panel) -> list[list[Expr]]:
        return _Sweep(self._runs(depth), self.centred, rows, panel).results()


class _Sweep:
    """One tile's way through the runs."""

    def __init__(self, runs: _Runs, centred: bool, rows: Sequence[Memory], panel: Panel) -> None:
        self.runs, self.centred, self.panel = runs, centred, panel
        self.rows = [Memory(row.address_of(0), "int32") for row in rows]
        self.lines = runs.length + 1 + centred
        self.tile = self._new_tile()
        lanes, cells = self.tile.lanes, list(np.ndindex(len(rows), panel.vectors))
        self.cells = {cell: Lanes(at * lanes, lanes) for at, cell in enumerate(cells)}
        # Left to LLVM, the totals would go to memory and back by way of registers that the sums need.
        self.totals = Memory(tir.opaque(tir.Locals(len(cells), "int32", lanes).address), "int32")

    def _new_tile(self) -> Tile:
        return Tile(len(self.rows), self.panel, "int32", ways=1)

    def _operands(self, run: Size, word: Size) -> tuple[Loader, Loader]:
        tile = self.tile
        return tile.elements(self.rows, run + word * self.runs.number), tile.line(run * self.lines + word)

    def _centres(self) -> Loader:
        """Negated, in both halves of a word."""
        return self.tile.elements(self.rows, self.runs.measures(self.runs.number))

    def _is_safe(self, run: Size) -> Expr:
        measures = self.tile.elements(self.rows, self.runs.measures(run))
        limits = self.tile.line(run * self.lines + self.runs.length)
        most = tir.let(functools.reduce(tirx.Max, (halves_of(measures(r)) for r in range(len(self.rows)))))
        excess = (
            words_of(tir.intrinsic("usub.sat", most, halves_of(limits(v)))) for v in range(self.panel.vectors)
        )
        return tirx.EQ(tir.fold_lanes(operator.or_, functools.reduce(operator.or_, excess)), 0)

    def _add_run(self, tile: Tile, add: Callable[[Expr, Expr], Expr]) -> None:
        sums = tile.results()
        for (row, vector), at in self.cells.items():
            self.totals[at] = add(self.totals[at], sums[row][vector])

    def _in_16_bits(self, run: Size) -> None:
        tile, target = self._new_tile(), self.panel.target
        if self.centred:
            centres, sums = self._centres(), tile.line((run + 1) * self.lines - 1)
            tile.update(lambda _, r, v: words_of(halves_of(centres(r)) * halves_of(sums(v))))
        for word in range(self.runs.length):
            # LLVM would regroup the additions, and spill.
            tile.combine(lambda *x: tir.opaque(add_byte_pairs(target, *x)), *self._operands(run, word))
        ones = tir.constant(0x10001, "int32", tile.lanes)
        self._add_run(tile, lambda total, short: add_products(target, 2, total, short, ones))

    def _widened(self, run: Size) -> None:
        tile, add = self._new_tile(), functools.partial(add_products, self.panel.target, 2)

        def bytes_of(words: Loader, odd: int, dtype: str) -> Loader:
            return functools.cache(lambda at: tir.let(byte_of(tir.opaque(words(at)), odd, dtype)))

        if self.centred:
            tile.combine(add, self._centres(), tile.line((run + 1) * self.lines - 1))
        for odd in range(2):
            with tir.loop(self.runs.length) as word:
                left, right = self._operands(run, word)
                tile.combine(
                    lambda *x: tir.opaque(add(*x)),
                    bytes_of(left, odd, "uint16"),
                    bytes_of(right, odd, "int16"),
                )
        self._add_run(tile, operator.add)

    def results(self) -> list[list[Expr]]:
        def step(run: Size, _: int) -> None:
            tir.either(self._is_safe(run), lambda: self._in_16_bits(run), lambda: self._widened(run))

        centres, sums = self._centres(), self.tile.line(self.runs.number * self.lines)
        for (r, v), at in self.cells.items():
            self.totals[at] = (
                (0 - (centres(r) >> 16)) * tir.reinterpret(sums(v), "int32") if self.centred else 0
            )
        self.tile.sweep(self.runs.number, step, self.lines, unroll=1)
        return [
            [self.totals[self.cells[r, v]] for v in range(self.panel.vectors)] for r in range(len(self.rows))
        ]
