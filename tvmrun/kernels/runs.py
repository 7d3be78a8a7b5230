"""Products of bytes for x86 without VNNI, summed in 16 bits over short runs of the depth.

Its product of bytes does twice the work of the 16-bit one, but into 16-bit sums, one in each half of a word.
By Cauchy and Schwarz, no sum of a run passes the Euclidean length of its bytes times that of its weights.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tvmrun.kernels import instructions, tir
from tvmrun.kernels.arithmetic import Matrices
from tvmrun.kernels.arrays import Lanes, Memory, for_lanes
from tvmrun.kernels.dot_products import add_halves
from tvmrun.kernels.microkernel import Loader, MultiplyAdd, Panel, Tile
from tvmrun.kernels.sizes import Expr, Size, ceil_divide

LARGEST_SUM = (1 << 15) - 1


class Runs(NamedTuple):
    """Run n holds word n of each slice of a row, so that measuring the runs needs no shuffles."""

    words: int  # in a row; the last slice may be short
    number: int
    length: int

    @classmethod
    def of(cls, depth: int, longest: int) -> Self:
        number = int(ceil_divide(depth // 4, longest))
        return cls(depth // 4, number, int(ceil_divide(depth // 4, number)))

    @property
    def notes(self) -> int:
        """Where a prepared row has a word about each run."""
        return self.number * self.length

    @property
    def last(self) -> int:
        """Where it has one about itself."""
        return self.notes + self.number

    def grouped(self, weights: Matrices) -> Matrices:
        """From [word, byte, column] to [run, word, half, byte, column], padded with zeros."""
        padded = np.pad(weights, [(0, self.notes - self.words), (0, 0), (0, 0)])
        return padded.reshape(self.length, self.number, 2, 2, -1).swapaxes(0, 1)

    def for_lanes(self, lanes: int, body: Callable[[Any], None]) -> None:
        for_lanes(self.number, min(max(1 << (self.number - 1).bit_length(), 2), lanes), body)

    def slices(self, runs: Lanes) -> list[tuple[Lanes, Expr]]:
        """Each word of some runs, and in which of them the row reaches it."""
        return [
            (runs + start, start + self.number <= self.words or (runs + start).within(0, self.words))
            for start in range(0, self.notes, self.number)
        ]


class Totals:
    """A tile's 32-bit totals. Each run of its panel is followed by `closing` more lines."""

    def __init__(self, runs: Runs, rows: Sequence[Memory], panel: Panel, closing: int = 0) -> None:
        self.runs, self.panel, self._lines = runs, panel, runs.length + closing
        self.rows = [Memory(row.address_of(0), "int32") for row in rows]
        self._tile = self.new_tile()
        lanes, cells = self._tile.lanes, list(np.ndindex(len(rows), panel.vectors))
        self._cells = {cell: Lanes(at * lanes, lanes) for at, cell in enumerate(cells)}
        # Left to LLVM, they would go to memory and back by way of registers that the sums need.
        self._memory = Memory(instructions.disguised(tir.Locals(len(cells), "int32", lanes).address), "int32")

    def new_tile(self) -> Tile:
        return Tile(len(self.rows), self.panel, "int32", ways=1)

    def elements(self, word: Size) -> Loader:
        return self._tile.elements(self.rows, word)

    def line(self, run: Size, number: Size = 0) -> Loader:
        return self._tile.line(run * self._lines + number)

    def operands(self, run: Size, word: Size) -> tuple[Loader, Loader]:
        return self.elements(run + word * self.runs.number), self.line(run, word)

    def add(self, tile: Tile, add: Callable[[Expr, Expr], Expr]) -> None:
        sums = tile.results()
        for (row, vector), at in self._cells.items():
            self._memory[at] = add(self._memory[at], sums[row][vector])

    def add_short(self, run: Size, tile: Tile, add_pairs: MultiplyAdd) -> None:
        """Sum a run in the halves of `tile`, and add them."""
        for word in range(self.runs.length):
            tile.combine(add_pairs, *self.operands(run, word))
        self.add(tile, functools.partial(add_halves, self.panel.target))

    def sweep(self, add_run: Callable[[Size], None], first: Callable[[int, int], Expr]) -> list[list[Expr]]:
        """The totals by row and vector, from their `first` values."""
        for cell, at in self._cells.items():
            self._memory[at] = first(*cell)
        self._tile.sweep(self.runs.number, lambda run, _: add_run(run), self._lines, unroll=1)
        vectors = range(self.panel.vectors)
        return [[self._memory[self._cells[row, v]] for v in vectors] for row in range(len(self.rows))]
