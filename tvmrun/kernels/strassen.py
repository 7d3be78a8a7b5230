"""Strassen's method on 16-bit integers: a tile takes seven products of half its size, rather than eight.

It adds neighbouring rows together. In integers that is exact, so one row still never affects another.
The four quarters of a matrix come in reading order: rows and vectors are halved into even and odd ones,
and the depth into its first and last words.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tvmrun.kernels import math, tir
from tvmrun.kernels.arithmetic import Matrices, Reader
from tvmrun.kernels.arrays import Lanes, Memory, for_lanes
from tvmrun.kernels.dot_products import halves_of, words_of
from tvmrun.kernels.integer import Int16, rescaled
from tvmrun.kernels.microkernel import Panel
from tvmrun.kernels.sizes import Expr, Size, ceil_divide, quotient, round_up
from tvmrun.kernels.target import Target

# For each product: the signs of the quarters in its two operands, and its own sign in each of the result's.
_PRODUCTS = [
    [[1, 0, 0, 1], [1, 0, 0, 1], [1, 0, 0, 1]],
    [[0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 1, -1]],
    [[1, 0, 0, 0], [0, 1, 0, -1], [0, 1, 0, 1]],
    [[0, 0, 0, 1], [-1, 0, 1, 0], [1, 0, 1, 0]],
    [[1, 1, 0, 0], [0, 0, 0, 1], [-1, 1, 0, 0]],
    [[-1, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 1]],
    [[0, 1, 0, -1], [0, 0, 1, 1], [1, 0, 0, 0]],
]
_LEFT, _RIGHT, _RESULT = np.array(_PRODUCTS, "i2").swapaxes(0, 1)
_COUNT = len(_PRODUCTS)


def _signed_sum(signs: Matrices, term: Callable[[int], Expr]) -> Expr:
    added, taken = (map(term, np.flatnonzero(signs == sign).tolist()) for sign in (1, -1))
    return functools.reduce(math.subtract, taken, functools.reduce(math.add, added))


@dataclass(frozen=True)
class Strassen(Int16):
    """Two prepared rows hold their seven operands, and a panel its own. The scales follow, even then odd."""

    label = "Strassen int16"
    group = 2
    growth = _COUNT / 4
    effort = 6
    deepest = 1 << 14  # so that two rows fit on the stack
    LONGEST_ROW = LARGEST_WEIGHT = 16000.0  # an operand is the sum of two

    def fits(self, target: Target, rows: int, vectors: int) -> bool:
        return rows % 2 == vectors % 2 == 0 and super().fits(target, rows // 2, vectors // 2)

    def widths(self, target: Target, depth: int) -> tuple[int, ...]:
        return 4, 6

    def speed(self, target: Target) -> float:
        """The cost model already credits its large tile with a part of the gain."""
        return super().speed(target) * 1.06

    def row_words(self, depth: int, lanes: int) -> int:
        return int(round_up(ceil_divide(_COUNT * (depth // 4) + 2, 2), lanes))

    def arrange(self, panels: Matrices, lanes: int) -> Matrices:
        """The axes of `halved` end with line, parity, and half the width."""
        *front, lines, width = panels.shape
        halved = panels.reshape(*front, lines, -1, 2, lanes).swapaxes(-2, -3).reshape(*front, lines, 2, -1)
        quarters = halved[..., :-1, :, :].view("<i2").reshape(*front, 2, -1, 2, width)
        operands = np.einsum("pdc,...dkcn->...pkn", _RIGHT.reshape(-1, 2, 2), quarters, order="C")
        return np.concatenate([operands.reshape(*front, -1, width).view("f4"), halved[..., -1, :, :]], -2)

    def complete(self, depth: int, row: Memory, lanes: int) -> None:
        """A row whose scale is NaN holds any bits, which could overflow a sum that its neighbour needs."""
        super().complete(depth, row, lanes)
        with tir.when(math.is_nan(tir.let(row[depth // 2]))), tir.loop(depth // 2) as word:
            row[word] = 0

    def prepare_rows(
        self, count: Size, read: Callable[[Size], Reader], depth: int, rows: Memory, lanes: int
    ) -> None:
        plain, words = Int16.row_words(self, depth, lanes), depth // 4
        both = Memory(tir.Locals(2 * plain // lanes, "float32", lanes).address)
        with tir.loop(quotient(count, 2)) as pair:
            self._prepare_span(
                [2], lambda at: read(2 * pair + at), depth, lambda at: both.at(at * plain), lanes
            )
            operands = rows.at(2 * pair * self.row_words(depth, lanes))

            def combine(at: Lanes) -> None:
                quarters = [tir.let(halves_of(both[at + r * plain + d * words])) for r, d in np.ndindex(2, 2)]
                for number, signs in enumerate(_LEFT):
                    total = words_of(_signed_sum(signs, quarters.__getitem__))
                    operands[at + number * words] = tir.reinterpret(total, "float32")

            for_lanes(words, lanes, combine)
            for at in range(2):
                operands[_COUNT * words + at] = both[at * plain + 2 * words]

    def multiply(self, depth: int, rows: Sequence[Memory], panel: Panel) -> list[list[Expr]]:
        pairs, words, lanes = rows[::2], depth // 4, panel.target.lanes
        half = panel._replace(width=panel.width // 2, vectors=ceil_divide(panel.vectors, 2))
        products = {at: tir.Locals(_COUNT, "int32", lanes) for at in np.ndindex(len(pairs), half.vectors)}
        with tir.loop(_COUNT) as number:
            right = half._replace(memory=panel.memory.at(number * words * half.width))
            sums = self._sums(depth // 2, [pair.at(number * words) for pair in pairs], right).results()
            for (row, vector), each in products.items():
                each[number] = sums[row][vector]

        def total(row: int, vector: int) -> Expr:
            return _signed_sum(
                _RESULT[:, row % 2 * 2 + vector % 2], products[row // 2, vector // 2].__getitem__
            )

        return rescaled(
            [[total(row, vector) for vector in range(panel.vectors)] for row in range(len(rows))],
            lambda row: tir.spread(pairs[row // 2][_COUNT * words + row % 2], lanes),
            lambda v: panel.memory[Lanes((_COUNT * words + v % 2) * half.width + v // 2 * lanes, lanes)],
        )
