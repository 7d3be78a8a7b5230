"""The register tile that every matrix product and convolution is built on."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tvmrun.kernels import instructions, tir
from tvmrun.kernels.arrays import Lanes, Memory
from tvmrun.kernels.kernel import CACHE_LINE
from tvmrun.kernels.sizes import Expr, Size, ceil_divide, is_static, is_zero, maximum, quotient
from tvmrun.kernels.target import Target

UNROLL = 4
SUMS_IN_FLIGHT = 8  # two pipes of four cycles each
SHORTEST_LOOKAHEAD = 8192  # bytes
FEWEST_TURNS = 6  # that are provided for, where their number is not known

type Loader = Callable[[int], Expr]
type MultiplyAdd = Callable[[Expr, Expr, Expr], Expr]  # of a total and two factors


def lanes_for(target: Target, dtype: str) -> int:
    return int(target.lanes * 4 // max(np.dtype(dtype).itemsize, 4))


class Lookahead(NamedTuple):
    """Tile `turn` of the `turns` that share a panel fetches its part of the panel `distance` bytes on.

    Weights stream from memory once an inference, and the hardware alone does not look far enough ahead.
    """

    distance: Size
    turn: Size
    turns: Size


class Panel(NamedTuple):
    """Packed columns of the right operand: lines of `width` elements, of which `vectors` are wanted."""

    target: Target
    memory: Memory
    width: int
    vectors: int
    lookahead: Lookahead | None = None


class Tile:
    """`rows` by `panel.vectors` sums. A step adds an element of each row times a line of the panel."""

    def __init__(self, rows: int, panel: Panel, dtype: str | None = None, ways: int = UNROLL) -> None:
        self.rows, self.vectors, self.panel = rows, panel.vectors, panel
        self.lanes = lanes_for(panel.target, panel.memory.dtype)
        # A small tile keeps several sums for each result, or it would wait on their latency. A short
        # last panel keeps as many as the others, so that equal columns give equal results.
        self._ways = min(max(SUMS_IN_FLIGHT // (rows * panel.width // self.lanes), 1), ways)
        instructions.evict_vectors()  # or the epilogue's constants would keep registers that the sums need
        zero = tir.constant(0, dtype or panel.memory.dtype, self.lanes)
        self._sums = {cell: tir.Local(zero) for cell in np.ndindex(self._ways, rows, self.vectors)}

    # Operands are loaded just before their first use, which is the order that needs fewest registers.

    def elements(self, rows: Sequence[Memory], offset: Size) -> Loader:
        return functools.cache(lambda row: tir.let(tir.spread(rows[row][offset], self.lanes)))

    def line(self, number: Size, alias: Memory | None = None) -> Loader:
        memory, start = alias or self.panel.memory, number * self.panel.width
        return functools.cache(lambda v: tir.let(memory[Lanes(start + v * self.lanes, self.lanes)]))

    def aliases(self, count: int) -> list[Memory]:
        """The panel so many times, at addresses that LLVM cannot tell are the same."""
        start, dtype = self.panel.memory.address_of(0), self.panel.memory.dtype
        return [Memory(instructions.disguised(start + at) - at, dtype) for at in range(count)]

    def lines_by_row(self, rereads: bool) -> Callable[[Size], list[Loader]]:
        """Gives a line's loader for each row. Unless they reread it, the rows share one."""
        if not rereads:
            return lambda number: [self.line(number)] * self.rows
        aliases = self.aliases(self.rows)
        return lambda number: [self.line(number, alias) for alias in aliases]

    def add(self, term: Callable[[int, int], Expr], way: int = 0, by_rows: bool = False) -> None:
        self.update(lambda total, row, vector: total + term(row, vector), way, by_rows)

    def update(self, apply: Callable[[Expr, int, int], Expr], way: int = 0, by_rows: bool = False) -> None:
        cells = list(np.ndindex(self.rows, self.vectors))
        if self.rows < self.vectors and not by_rows:
            cells.sort(key=lambda cell: cell[1])
        for row, vector in cells:
            total = self._sums[way % self._ways, row, vector]
            total.value = apply(total.value, row, vector)

    def combine(self, multiply_add: MultiplyAdd, left: Loader, right: Loader) -> None:
        self.update(lambda total, row, vector: multiply_add(total, left(row), right(vector)))

    def add_products(self, left: Loader, right: Loader, way: int = 0) -> None:
        self.add(lambda row, vector: left(row) * right(vector), way)

    def sweep(
        self, steps: Size, step: Callable[[Size, int], None], lines: int = 1, unroll: int = UNROLL
    ) -> None:
        """Build `step(k, way)` for each k. A step reads `lines` lines of the panel."""
        trips = 0 if is_static(steps) and steps < 2 * unroll else quotient(steps, unroll)
        if not is_zero(trips):
            fetch = self._prefetcher(trips, unroll * lines)
            with tir.loop(trips) as trip:
                fetch(trip)
                for way in range(unroll):
                    step(trip * unroll + way, way)
        if is_static(steps):
            for k in range(trips * unroll, steps):
                step(k, k)
        else:
            with tir.loop(steps - trips * unroll, trips * unroll) as k:
                step(k, 0)

    def _prefetcher(self, trips: Size, lines: int) -> Callable[[Size], None]:
        _, memory, width, _, ahead = self.panel
        if ahead is None:
            return lambda trip: None
        size = lines * width * np.dtype(memory.dtype).itemsize
        fewest = ahead.turns if is_static(ahead.turns) else FEWEST_TURNS
        share = tir.let(ceil_divide(size, maximum(ahead.turns, fewest)))
        distance = maximum(ahead.distance, SHORTEST_LOOKAHEAD)
        start = tir.let(memory.address_of(0) + distance + ahead.turn * (trips * share))

        def fetch(trip: Size) -> None:
            for offset in range(0, ceil_divide(size, fewest), CACHE_LINE):
                tir.prefetch(start + trip * share + offset)

        return fetch

    def accumulate(self, depth: Size, rows: Sequence[Memory], stride: Size = 1) -> None:
        """Add `rows[r][k * stride]` times line k of the panel, over k."""
        self.sweep(
            depth, lambda k, way: self.add_products(self.elements(rows, k * stride), self.line(k), way)
        )

    def results(self) -> list[list[Expr]]:
        """By row, then by vector."""

        def total(row: int, vector: int) -> Expr:
            first, *others = (self._sums[way, row, vector].value for way in range(self._ways))
            return sum(others, first)

        return [[total(row, vector) for vector in range(self.vectors)] for row in range(self.rows)]


def drain(results: Sequence[Sequence[Expr]], store: Callable[[Size, list[Expr]], None]) -> None:
    """Call `store(row, values)` in a loop, so a long epilogue is compiled once. LLVM unrolls a short one."""
    width, first = len(results[0]), results[0][0]
    saved = tir.Locals(len(results) * width, tir.dtype_of(first), tir.lanes_of(first))
    for position, value in enumerate(value for row in results for value in row):
        saved[position] = value
    with tir.loop(len(results)) as row:
        store(row, [tir.let(saved[row * width + column]) for column in range(width)])
