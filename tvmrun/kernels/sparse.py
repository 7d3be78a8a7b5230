"""A product that passes over the depths at which every row of a tile is zero.

After a ReLU in a trained network that is about four in ten, since neighbouring pixels are zero together.
With finite weights, the sums are those of the product that skips nothing.

The hardware would fetch the skipped lines of a panel along with the rest. So the depth is cut into pieces,
and a piece of a panel stays in the first-level cache while it meets every tile of the task.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from tvmrun.kernels import instructions, tir
from tvmrun.kernels.arithmetic import Sparse
from tvmrun.kernels.arrays import Lanes, Memory
from tvmrun.kernels.blocks import Split, Task
from tvmrun.kernels.dot_products import add_products, interleaved, permuted
from tvmrun.kernels.gemm import Locate, Operand, Product
from tvmrun.kernels.kernel import CACHE_LINE, Kernel
from tvmrun.kernels.microkernel import Panel, Tile
from tvmrun.kernels.sizes import Expr, Size, ceil_divide, quotient

GROUP = Sparse.GROUP
COUNT_BYTES = 4
PIECES_AHEAD = 2
# For each byte, the positions of its set bits come first.
POSITIONS = np.argsort(~np.arange(256)[:, None] >> np.arange(GROUP) & 1, kind="stable").astype("uint8")


class Piece(NamedTuple):
    number: Size
    groups: Size  # its length
    offset: Size  # in a row
    depth: Size  # at which it starts


def count_of(found: Memory) -> Expr:
    return tir.let(tir.cast(Memory(found.address_of(0), "int32")[0], "int64"))


def scan(
    rows: Sequence[Memory], groups: Size, found: Memory, note: Callable[[Size, Expr, Size], None]
) -> Expr:
    """Call `note(first depth, mask, count so far)` for each group; store the count, and return it."""
    count = tir.Local(tir.constant(0, "int64"))
    with tir.loop(groups) as group:
        first = tir.let(group * GROUP)
        parts = (row[Lanes(first, GROUP)] for row in rows)
        bits = (tir.reinterpret(part, f"int{8 * np.dtype(rows[0].dtype).itemsize}") for part in parts)
        mask = instructions.nonzero_mask(tir.cast(functools.reduce(operator.or_, bits), "int32"))
        note(first, mask, tir.let(count.value))
        count.value += tir.intrinsic("ctpop", mask)
    Memory(found.address_of(0), "int32")[0] = tir.cast(count.value, "int32")
    return tir.let(count.value)


class SparseProduct(Product):
    """A task first makes a list for each piece and tile, which starts with a count of the depths kept."""

    LONGEST_PIECE: int
    GATHERS = False  # whether a row's taps are copied together first
    list_bytes: int

    def __init__(self, kernel: Kernel, left: Operand, right: Operand, locate: Locate, group: int) -> None:
        super().__init__(kernel, left, right, locate, group)
        assert group == self.stride == 1 and self.run % GROUP == 0
        self.line_bytes = self.arithmetic.weight_bytes * self.width
        self.uncut = self.depth if self.GATHERS else self.run
        longest = Sparse.PIECE_BYTES // self.line_bytes
        longest *= 2 if self.uncut <= 2 * longest else 1  # cutting it would cost more than the misses
        self.pieces = Split(self.uncut // GROUP, min(longest, self.LONGEST_PIECE) // GROUP)
        self.piece_count = self.depth // self.uncut * self.pieces.count

    def _make_lists(self, task: Task, turn: Size, start: Size, height: int) -> None:
        raise NotImplementedError

    def _add_listed(self, tile: Tile, first: Size, piece: Piece, found: Memory, count: Size) -> None:
        """`first` is the tile's first row in the task."""
        raise NotImplementedError

    def _totals(
        self, panel: Panel, height: int, first: Size, piece: Piece, found: Memory
    ) -> list[list[Expr]]:
        """Up to the end of the piece."""
        tile = Tile(height, panel, self.arithmetic.sums, ways=1)
        with tir.when(piece.number > 0):
            tile.update(lambda _, row, vector: self.sums[self._sum(first + row, vector)])
        self._add_listed(tile, first, piece, found, count_of(found))
        return tile.results()

    def _finished(self, totals: list[list[Expr]], panel: Panel, piece: Piece) -> list[list[Expr]]:
        return totals

    def _preparation(self) -> None:
        return None

    @contextmanager
    def _each_piece(self) -> Iterator[Piece]:
        taps = nullcontext((0, 0)) if self.GATHERS else self._each_tap()
        with taps as tap, self._pieces_of_run(*tap) as piece:
            yield piece

    @contextmanager
    def _pieces_of_run(self, offset: Size = 0, k: Size = 0) -> Iterator[Piece]:
        with tir.loop(self.pieces.count) as at:
            groups, first = self.pieces.span(at)
            number = tir.let(quotient(k, self.uncut) * self.pieces.count + at)
            yield Piece(number, groups, tir.let(offset + first * GROUP), tir.let(k + first * GROUP))

    def _list(self, piece: Piece, turn: Size) -> Memory:
        return self.lists.at((piece.number * self.blocks.most_tiles + turn) * self.list_bytes)

    def _sum(self, row: Size, vector: int) -> Lanes:
        return Lanes(row * self.width + vector * self.lanes, self.lanes)

    def _begin(self, task: Task) -> None:
        self.sums = self.kernel.scratch(self.blocks.most_rows * self.width, self.arithmetic.sums or "float32")
        self.lists = self.kernel.scratch(self.piece_count * self.blocks.most_tiles * self.list_bytes, "uint8")
        with tir.loop(task.tile_count) as turn:
            self.blocks.tiles.visit(task.first_tile + turn, functools.partial(self._make_lists, task, turn))

    def _add_piece(
        self,
        task: Task,
        piece: Piece,
        panel: Panel,
        vectors: list[Lanes],
        turn: Size,
        start: Size,
        height: int,
    ) -> None:
        first, found = tir.let(start - task.first_row), self._list(piece, turn)
        is_last = self.piece_count == 1 or piece.number == self.piece_count - 1

        def keep() -> None:
            for row, values in enumerate(totals):
                for vector, value in enumerate(values):
                    self.sums[self._sum(first + row, vector)] = value

        with tir.when(is_last):
            self._prefetch_outputs(task, vectors, start, height)
        totals = self._totals(panel, height, first, piece, found)
        tir.either(
            is_last, lambda: self._store(task, vectors, start, self._finished(totals, panel, piece)), keep
        )

    def _sweep(self, task: Task, memory: Memory, vectors: list[Lanes]) -> None:
        piece_bytes = self.pieces.longest * GROUP * self.line_bytes
        share = tir.let(ceil_divide(piece_bytes // CACHE_LINE, task.tile_count))
        with self._each_piece() as piece, tir.loop(task.tile_count) as turn:
            lines = memory.at(piece.depth * (self.line_bytes // 4))
            with tir.loop(share, turn * share) as line:
                tir.prefetch(lines.address_of(0) + PIECES_AHEAD * piece_bytes + line * CACHE_LINE)
            panel = Panel(self.kernel.target, lines, self.width, len(vectors))
            add = functools.partial(self._add_piece, task, piece, panel, vectors, turn)
            self.blocks.tiles.visit(task.first_tile + turn, add)


class OfFloats(SparseProduct):
    """A list names the depths, and the rows are read where they lie."""

    LONGEST_PIECE = 256  # so that a byte holds a depth

    def __init__(self, kernel: Kernel, left: Operand, right: Operand, locate: Locate, group: int) -> None:
        super().__init__(kernel, left, right, locate, group)
        self.positions = kernel.constant(POSITIONS)
        self.list_bytes = COUNT_BYTES + self.pieces.longest * GROUP

    def _tile_rows(self, first: Size, height: int, piece: Piece) -> list[Memory]:
        return [Memory(self.addresses[first + row]).at(piece.offset) for row in range(height)]

    def _begin(self, task: Task) -> None:
        self.addresses = self.kernel.scratch(self.blocks.most_rows, "int64")
        super()._begin(task)

    def _make_lists(self, task: Task, turn: Size, start: Size, height: int) -> None:
        first = tir.let(start - task.first_row)
        with tir.loop(height) as row:
            self.addresses[first + row] = self._row(task.batch, self._unit(start, row), 0).address_of(0)
        with self._each_piece() as piece:
            found = self._list(piece, turn)

            def note(depth: Size, mask: Expr, count: Size) -> None:
                depths = self.positions[mask, Lanes(0, GROUP)] + tir.spread(tir.cast(depth, "uint8"), GROUP)
                found[Lanes(COUNT_BYTES + count, GROUP)] = depths

            scan(self._tile_rows(first, height, piece), piece.groups, found, note)

    def _add_listed(self, tile: Tile, first: Size, piece: Piece, found: Memory, count: Size) -> None:
        rows, length = self._tile_rows(first, tile.rows, piece), piece.groups * GROUP

        def step(entry: Size, _: int) -> None:
            k = tir.let(tir.cast(found[COUNT_BYTES + entry], "int64"))
            tile.add_products(tile.elements(rows, k), tile.line(k))

        tir.either(
            count * 8 > length * 7,  # so few would be skipped that the plain loop is faster
            lambda: tile.accumulate(length, rows),
            lambda: tile.sweep(count, step, unroll=2),
        )


class OfBytes(SparseProduct):
    """A list has where each depth lies in the panel, and then each row's values at those depths alone."""

    LONGEST_PIECE, GATHERS = 1024, True

    def __init__(self, kernel: Kernel, left: Operand, right: Operand, locate: Locate, group: int) -> None:
        super().__init__(kernel, left, right, locate, group)
        self.orders = kernel.constant(POSITIONS.astype("<u2") * 0x202 + 0x100)  # both bytes of each half
        self.part_bytes = 2 * (self.pieces.longest + 1) * GROUP
        self.list_bytes = COUNT_BYTES + (1 + self.blocks.tiles.longest) * self.part_bytes

    def _parts(self, found: Memory, height: int, dtype: str) -> list[Memory]:
        return [
            Memory(found.address_of(COUNT_BYTES + at * self.part_bytes), dtype) for at in range(1 + height)
        ]

    def _begin(self, task: Task) -> None:
        self.prepared = self.kernel.scratch(self.blocks.tiles.longest * self.row_pitch)
        super()._begin(task)

    def _make_lists(self, task: Task, turn: Size, start: Size, height: int) -> None:
        self._prepare(task.batch, start, height, self.prepared)
        halves = Memory(self.prepared.address_of(0), "uint16")
        with self._each_piece() as piece:
            rows = [halves.at(2 * at * self.row_pitch + piece.offset) for at in range(height)]
            found = self._list(piece, turn)
            parts = self._parts(found, height, "uint16")
            places = tir.Local(tir.cast(Lanes(0, GROUP, step=self.line_bytes).indices, "uint16"))

            def note(depth: Size, mask: Expr, count: Size) -> None:
                order = tir.let(self.orders[mask, Lanes(0, GROUP)])
                values = [tir.let(x) for x in (places.value, *(row[Lanes(depth, GROUP)] for row in rows))]
                for part, value in zip(parts, values, strict=True):
                    part[Lanes(count, GROUP)] = permuted(value, order)
                places.value += tir.like(places.value, GROUP * self.line_bytes)

            count = scan(rows, piece.groups, found, note)
            for part in parts:  # an odd one out is paired with zero
                part[count] = 0

    def _add_listed(self, tile: Tile, first: Size, piece: Piece, found: Memory, count: Size) -> None:
        """The second line is read for each use, which saves an instruction to load it."""
        (places,), (_, *rows) = self._parts(found, 0, "uint16"), self._parts(found, tile.rows, "int32")
        add, readings = functools.partial(add_products, self.kernel.target, 2), tile.aliases(2)

        def step(pair: Size, _: int) -> None:
            starts = [tir.let(tir.cast(places[2 * pair + at], "int64")) for at in range(2)]

            @functools.cache
            def halves(line: int, at: int, reading: int = 0) -> Expr:
                memory = Memory(readings[reading].address_of(0) + starts[line], "int32")
                return tir.let(memory[Lanes(at * self.lanes, self.lanes)])

            @functools.cache
            def words(v: int) -> Expr:
                return tir.let(interleaved([halves(0, v // 2), halves(1, v // 2, v % 2)], v % 2))

            tile.combine(add, tile.elements(rows, pair), words)

        tile.sweep((count + 1) >> 1, step, unroll=2)
