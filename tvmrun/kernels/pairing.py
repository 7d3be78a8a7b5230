"""Winograd's inner product: (a0 + b1)(a1 + b0) = a0 b0 + a1 b1 + a0 a1 + b0 b1.

One multiply-add and two additions stand for two multiply-adds, which pays where additions have pipes of
their own. The last two terms belong to one row or one column, and the caller takes them off.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from tvmrun.kernels import tir
from tvmrun.kernels.arrays import Memory, for_lanes
from tvmrun.kernels.microkernel import MultiplyAdd, Tile
from tvmrun.kernels.sizes import Expr, Size
from tvmrun.kernels.target import Target


@dataclass(frozen=True)
class Pairing:
    """Of every `period` products two are paired. They lie far apart, so rows need no shuffling."""

    period: int
    rereads: bool = False  # whether each row's additions take the panel from memory, which frees registers

    def fits(self, target: Target, rows: int, vectors: int) -> bool:
        return rows * vectors + 2 * vectors * (not self.rereads) + 4 <= target.registers

    def order(self, depth: int) -> list[int]:
        """Of a panel's lines."""
        whole = depth // self.period * self.period
        return [*np.arange(whole).reshape(self.period, -1).T.flat, *range(whole, depth)]

    def partners(self, lines: NDArray[Any]) -> list[NDArray[Any]]:
        """The lines whose products are a column's term."""
        pairs = lines.shape[-2] // self.period
        return [lines[..., start : start + pairs, :] for start in (0, pairs)]

    def row_term(self, row: Memory, depth: int, zero: Expr, multiply_add: MultiplyAdd) -> Expr:
        total, pairs = tir.Reduction(tirx.Add, zero), depth // self.period

        def add(at: Any) -> None:
            factors = [tir.select(at.mask, row[at + n], 0) for n in (0, pairs)]
            total.update(lambda running: multiply_add(running, *factors))

        for_lanes(pairs, tir.lanes_of(zero), add)
        return total.result()

    def sweep(
        self,
        tile: Tile,
        depth: int,
        rows: Sequence[Memory],
        multiply_add: MultiplyAdd,
        add: Callable[[Expr, Expr], Expr],
    ) -> None:
        pairs = depth // self.period
        lines_at = tile.lines_by_row(self.rereads)

        def step(k: Size, _: int) -> None:
            a0, a1 = (tile.elements(rows, k + at * pairs) for at in range(2))
            b0, b1 = (lines_at(k * self.period + at) for at in range(2))

            def add_pair(total: Expr, r: int, v: int) -> Expr:
                return multiply_add(total, add(a0(r), b1[r](v)), add(a1(r), b0[r](v)))

            tile.update(add_pair, by_rows=True)
            for at in range(2, self.period):
                tile.combine(
                    multiply_add, tile.elements(rows, k + at * pairs), tile.line(k * self.period + at)
                )

        tile.sweep(pairs, step, lines=self.period, unroll=1)
        for k in range(pairs * self.period, depth):
            tile.combine(multiply_add, tile.elements(rows, k), tile.line(k))
