"""The 16-bit product that passes over every zero of a row; its arithmetic is `RoundedInt16`.

Each piece of a row is scaled by itself, and becomes a list: a count, the scale, and a word for each value
that is not zero. The word's lower half is the value, and its upper half where its line lies in the panel.
"""

import functools
from collections.abc import Callable

import numpy as np
from tvm import tirx

from tvmrun.kernels import math, tir
from tvmrun.kernels.arithmetic import Arithmetic, reader
from tvmrun.kernels.arrays import Array, Lanes, Memory, all_within
from tvmrun.kernels.blocks import Preparation, Task, prepare_all
from tvmrun.kernels.dot_products import add_rounded_products, halves_of, words_of
from tvmrun.kernels.gemm import Locate, Operand
from tvmrun.kernels.integer import RoundedInt16
from tvmrun.kernels.kernel import Kernel
from tvmrun.kernels.microkernel import Panel, Tile
from tvmrun.kernels.sizes import Expr, Size, as_expr, product, quotient, unravel
from tvmrun.kernels.sparse import GROUP, POSITIONS, Piece, SparseProduct, count_of, scan
from tvmrun.kernels.window import Window

HEADING = 2  # words of a list, before its values


class RoundedProduct(SparseProduct):
    """A task lists its own rows, whose depth is one run."""

    LONGEST_PIECE = RoundedInt16.LONGEST_PIECE

    def __init__(self, kernel: Kernel, left: Operand, right: Operand, locate: Locate, group: int = 1) -> None:
        super().__init__(kernel, left, right, locate, group)
        self.positions, self.zeros = kernel.constant(POSITIONS), kernel.constant(np.zeros(self.width, "f4"))
        self.list_bytes = 4 * (HEADING + self.pieces.longest * GROUP)
        self.pitch = (self.pieces.longest + 1) * GROUP

    def _begin(self, task: Task) -> None:
        self.prepared = self.kernel.scratch(self.pieces.count * self.pitch)
        super()._begin(task)

    def _make_lists(self, task: Task, turn: Size, start: Size, height: int) -> None:
        row = self._row(task.batch, start, 0)
        self._list_run(row, self.prepared, lambda piece: self._list(piece, turn))

    def _list_run(self, run: Memory, prepared: Memory, list_of: Callable[[Piece], Memory]) -> None:
        """In two passes, so that no piece waits for its own scale."""
        with self._pieces_of_run() as piece:
            length = tir.let(piece.groups * GROUP)
            read = reader(run.at(piece.offset), length, GROUP, whole=True)
            scaled = self.arithmetic.scaled(read, self.factors, piece.depth)
            self.arithmetic.prepare(scaled, length, prepared.at(piece.number * self.pitch), GROUP)
        with self._pieces_of_run() as piece:
            self._list_piece(prepared.at(piece.number * self.pitch), piece.groups, list_of(piece))

    def _list_piece(self, values: Memory, groups: Size, found: Memory) -> None:
        words = Memory(found.address_of(0), "int32")
        unit, inverse = (tir.let(values[groups * GROUP + at]) for at in range(2))
        words[1] = tir.reinterpret(unit, "int32")
        places = tir.Local(tir.cast(Lanes(0, GROUP, step=self.line_bytes << 16).indices, "int32"))

        def note(depth: Size, mask: Expr, count: Size) -> None:
            rounded = math.multiply_add(values[Lanes(depth, GROUP)], tir.spread(inverse, GROUP), math.ROUNDER)
            halves = [tir.let(halves_of(x)) for x in (rounded, places.value)]
            entries = words_of(tirx.Shuffle(halves, [at + at % 2 * 2 * GROUP for at in range(2 * GROUP)]))
            order = tir.cast(self.positions[mask, Lanes(0, GROUP)], "int32")
            words[Lanes(HEADING + count, GROUP)] = tir.intrinsic("x86.avx2.permd", entries, order)
            places.value += GROUP * self.line_bytes << 16

        scan([values], groups, found, note)

    def _totals(
        self, panel: Panel, height: int, first: Size, piece: Piece, found: Memory
    ) -> list[list[Expr]]:
        tile = Tile(1, panel._replace(vectors=(panel.vectors + 1) // 2), "int32", ways=1)
        halves = Memory(found.address_of(4 * HEADING), "uint16")
        add = functools.partial(add_rounded_products, panel.target)

        def step(entry: Size, _: int) -> None:
            value = tir.let(words_of(tir.spread(halves[2 * entry], 2 * self.lanes)))
            line = Memory(panel.memory.address_of(0) + tir.cast(halves[2 * entry + 1], "int64"), "int32")
            tile.combine(add, lambda _: value, tile.line(0, line))

        tile.sweep(count_of(found), step, unroll=2)
        (sums,), unit = tile.results(), tile.elements([Memory(found.address_of(0))], 1)(0)
        widened = [tir.cast(half, "float32") for words in sums for half in (words << 16, words & -0x10000)]
        if self.piece_count == 1:
            return [[total * unit for total in widened[: panel.vectors]]]
        kept, nothing = self.sums.address_of(first * self.width), self.zeros.memory.address_of(0)
        before = Memory(tir.select(piece.number > 0, kept, nothing))
        return [[math.multiply_add(widened[v], unit, before[self._sum(0, v)]) for v in range(panel.vectors)]]

    def _finished(self, totals: list[list[Expr]], panel: Panel, piece: Piece) -> list[list[Expr]]:
        scales = panel.memory.at((self.depth - piece.depth) * (self.line_bytes // 4))
        return [[total * scales[self._sum(0, v)] for v, total in enumerate(row)] for row in totals]


class RoundedConvolution(RoundedProduct):
    """Windows overlap, so a first stage lists each pixel once. The padded image is a layout alone."""

    def __init__(
        self, kernel: Kernel, left: Operand, right: Operand, locate: Locate, image: Array, window: Window
    ) -> None:
        self.image, self.window, self.channels = image, window, image.shape[1]
        super().__init__(kernel, left, right, locate)

    def _chosen(self) -> Arithmetic:
        return RoundedInt16(self.channels)

    def _runs(self) -> list[tuple[Size, Size]]:
        return [*self.left.layout.runs(self.left.depth[:-1]), (self.channels, 1)]

    def build(self) -> None:
        batch, _, *sides = self.left.array.shape
        words = self.pieces.count * self.list_bytes // 4

        def write(_: Size, first: Size, count: Size, lists: Memory) -> None:
            prepared = self.kernel.scratch(self.pieces.count * self.pitch)
            with tir.loop(count) as at:
                self._list_pixel(unravel(first + at, [batch, *sides]), prepared, lists.at(at * words))

        self.listed = prepare_all(self.kernel, Preparation(write, words), 1, product([batch, *sides]))
        super().build()

    def _list_pixel(self, index: list[Size], prepared: Memory, lists: Memory) -> None:
        position = [tir.let(at - begin) for at, begin in zip(index[1:], self.window.begins, strict=True)]

        def list_of(piece: Piece) -> Memory:
            return self._list_among(lists, piece.number)

        def leave_empty() -> None:
            with self._pieces_of_run() as piece:
                Memory(list_of(piece).address_of(0), "int32")[Lanes(0, HEADING)] = 0

        tir.either(
            all_within(position, self.image.shape[2:]),
            lambda: self._list_run(self.image.at([index[0], 0, *position]), prepared, list_of),
            leave_empty,
        )

    def _begin(self, task: Task) -> None:
        self.sums = self.kernel.scratch(self.blocks.most_rows * self.width)
        self.corners = self.kernel.scratch(self.blocks.most_rows, "int64")
        with tir.loop(task.row_count) as row:
            offset = self.left.layout.flat_offset(self.left.outer, task.first_row + row)
            self.corners[row] = as_expr(quotient(offset, self.channels))

    def _list(self, piece: Piece, turn: Size) -> Memory:
        pixel = self.corners[turn] + quotient(piece.offset, self.channels)
        return self._list_among(self.listed.at([0, pixel, 0]), piece.number % self.pieces.count)

    def _list_among(self, lists: Memory, number: Size) -> Memory:
        return Memory(lists.address_of(0) + number * self.list_bytes, "uint8")
