"""A product that passes over the depths at which every row of a tile is zero.

After a ReLU in a trained network that is about four in ten, since neighbouring pixels are zero together.
With finite weights, the sums are those of the plain product.

The hardware would fetch the skipped lines of a panel along with the rest. So the depth is cut into pieces,
and a piece of a panel stays in the first-level cache while it meets every tile of the task.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tvmrun.kernels import instructions, tir
from tvmrun.kernels.arithmetic import Sparse
from tvmrun.kernels.arrays import Lanes, Memory
from tvmrun.kernels.blocks import Split, Task
from tvmrun.kernels.gemm import Locate, Operand, Product
from tvmrun.kernels.kernel import CACHE_LINE, Kernel
from tvmrun.kernels.methods import ARITHMETICS
from tvmrun.kernels.microkernel import Panel, Tile
from tvmrun.kernels.sizes import Size, ceil_divide, is_static, product, quotient

GROUP = Sparse.GROUP
LONGEST_PIECE = 256  # so that a byte holds a depth
COUNT_BYTES = 2
PIECES_AHEAD = 2
# For each byte, the positions of its set bits come first.
_POSITIONS = np.argsort(~np.arange(256)[:, None] >> np.arange(GROUP) & 1, kind="stable").astype("uint8")


class _Piece(NamedTuple):
    number: Size
    groups: Size  # its length
    offset: Size  # in a row
    depth: Size  # at which it starts


def _count(found: Memory) -> Memory:
    return Memory(found.address_of(0), "int16")


class SparseProduct(Product):
    """A task first makes a list for each piece and tile: a count, and then the depths that are not zero."""

    def __init__(self, kernel: Kernel, left: Operand, right: Operand, locate: Locate, group: int) -> None:
        super().__init__(kernel, left, right, locate, group)
        assert group == self.stride == 1 and self.run % GROUP == 0
        self.positions = kernel.constant(_POSITIONS)
        longest = Sparse.PIECE_BYTES // (4 * self.width)
        longest *= 2 if self.run <= 2 * longest else 1  # cutting it would cost more than the misses
        self.pieces = Split(self.run // GROUP, min(longest, LONGEST_PIECE) // GROUP)
        self.piece_count = product(self.taps.shape) * self.pieces.count
        self.list_bytes = COUNT_BYTES + self.pieces.longest * GROUP

    @contextmanager
    def _each_piece(self) -> Iterator[_Piece]:
        with self._each_tap() as (offset, k), tir.loop(self.pieces.count) as at:
            groups, first = self.pieces.span(at)
            number = tir.let(quotient(k, self.run) * self.pieces.count + at)
            yield _Piece(number, groups, tir.let(offset + first * GROUP), tir.let(k + first * GROUP))

    def _list(self, piece: _Piece, turn: Size) -> Memory:
        return self.lists.at((piece.number * self.blocks.most_tiles + turn) * self.list_bytes)

    def _tile_rows(self, first: Size, height: int, piece: _Piece) -> list[Memory]:
        return [Memory(self.addresses[first + row]).at(piece.offset) for row in range(height)]

    def _sum(self, row: Size, vector: int) -> Lanes:
        return Lanes(row * self.width + vector * self.lanes, self.lanes)

    def _begin(self, task: Task) -> None:
        kernel, tiles = self.kernel, self.blocks.tiles
        self.addresses = kernel.scratch(self.blocks.most_rows, "int64")
        self.sums = kernel.scratch(self.blocks.most_rows * self.width)
        self.lists = kernel.scratch(self.piece_count * self.blocks.most_tiles * self.list_bytes, "uint8")
        with tir.loop(task.row_count if is_static(self.units) else task.tile_count * tiles.most) as row:
            self.addresses[row] = self._row(task.batch, self._unit(task.first_row, row), 0).address_of(0)
        with tir.loop(task.tile_count) as turn, self._each_piece() as piece:

            def make_list(start: Size, height: int) -> None:
                rows = self._tile_rows(start - task.first_row, height, piece)
                self._make_list(rows, piece.groups, self._list(piece, turn))

            tiles.visit(task.first_tile + turn, make_list)

    def _make_list(self, rows: Sequence[Memory], groups: Size, found: Memory) -> None:
        count = tir.Local(tir.constant(0, "int64"))
        with tir.loop(groups) as group:
            bits = (tir.reinterpret(row[Lanes(group * GROUP, GROUP)], "int32") for row in rows)
            mask = instructions.nonzero_mask(functools.reduce(operator.or_, bits))
            depths = self.positions[mask, Lanes(0, GROUP)] + tir.spread(
                tir.cast(group * GROUP, "uint8"), GROUP
            )
            found[Lanes(COUNT_BYTES + count.value, GROUP)] = depths
            count.value += tir.intrinsic("ctpop", mask)
        _count(found)[0] = tir.cast(count.value, "int16")

    def _add_piece(
        self,
        task: Task,
        piece: _Piece,
        panel: Panel,
        vectors: list[Lanes],
        turn: Size,
        start: Size,
        height: int,
    ) -> None:
        first, found = tir.let(start - task.first_row), self._list(piece, turn)
        rows, tile = self._tile_rows(first, height, piece), Tile(height, panel, ways=1)
        is_last = self.piece_count == 1 or piece.number == self.piece_count - 1

        def step(entry: Size, _: int) -> None:
            k = tir.let(tir.cast(found[COUNT_BYTES + entry], "int64"))
            tile.add_products(tile.elements(rows, k), tile.line(k))

        def keep() -> None:
            for row, values in enumerate(tile.results()):
                for vector, value in enumerate(values):
                    self.sums[self._sum(first + row, vector)] = value

        with tir.when(is_last):
            self._prefetch_outputs(task, vectors, start, height)
        with tir.when(piece.number > 0):
            tile.update(lambda _, row, vector: self.sums[self._sum(first + row, vector)])
        count, length = tir.let(tir.cast(_count(found)[0], "int64")), piece.groups * GROUP
        tir.either(
            count * 8 > length * 7,  # so few would be skipped that the plain loop is faster
            lambda: tile.accumulate(length, rows),
            lambda: tile.sweep(count, step, unroll=2),
        )
        tir.either(is_last, lambda: self._store(task, vectors, start, tile.results()), keep)

    def _sweep(self, task: Task, memory: Memory, vectors: list[Lanes]) -> None:
        piece_bytes = 4 * self.pieces.longest * GROUP * self.width
        share = tir.let(ceil_divide(piece_bytes // CACHE_LINE, task.tile_count))
        with self._each_piece() as piece, tir.loop(task.tile_count) as turn:
            panel = Panel(self.kernel.target, memory.at(piece.depth * self.width), self.width, len(vectors))
            with tir.loop(share, turn * share) as line:
                tir.prefetch(panel.memory.address_of(0) + PIECES_AHEAD * piece_bytes + line * CACHE_LINE)
            add = functools.partial(self._add_piece, task, piece, panel, vectors, turn)
            self.blocks.tiles.visit(task.first_tile + turn, add)


def build_product(kernel: Kernel, left: Operand, right: Operand, locate: Locate, group: int = 1) -> None:
    """Of the kind that the kernel's knobs choose."""
    kind = SparseProduct if isinstance(ARITHMETICS[kernel.knobs["arithmetic"]], Sparse) else Product
    kind(kernel, left, right, locate, group).build()
