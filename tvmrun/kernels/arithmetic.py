"""Ways to multiply rows by a panel on the register tile: plainly, or in pairs. Integers are elsewhere.

All but the plain one need operands of like size. So the weights are balanced when compiling,
`W[k, n] = factor[k] * B[k, n] * scale[n]`, and each row is multiplied by the factors and scaled by itself as
it is prepared. One row therefore never affects another. A prepared row ends with its scale and its offset,
and a panel with a line of each.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from tvmrun.kernels import math, tir
from tvmrun.kernels.arrays import Array, Lanes, Memory, for_lanes
from tvmrun.kernels.blocks import Split
from tvmrun.kernels.kernel import Typical
from tvmrun.kernels.microkernel import Panel, Tile
from tvmrun.kernels.pairing import Pairing
from tvmrun.kernels.sizes import Expr, Size, round_up
from tvmrun.kernels.target import Target

type Matrices = NDArray[Any]  # [..., depth, columns]
# Calls its argument with (position in the row, value) for all of a row, in vectors.
type Reader = Callable[[Callable[[Lanes, Expr], None]], None]

PASS_WORDS = 2048  # of rows, which stay in the first cache between two passes
_EXPONENT = 0x7F800000
_ONE = 0x3F800000
_SMALLEST_NORMAL = 0x00800000


def _power_of_two(magnitudes: NDArray[Any]) -> NDArray[np.float32]:
    """The nearest, within the range where its reciprocal is exact too."""
    exponents = np.frexp(magnitudes * np.float32(2**0.5))[1] - 1
    return np.asarray(np.ldexp(np.float32(1), exponents.clip(-100, 100)))


def balance(matrices: Matrices) -> tuple[Matrices, NDArray[Any], NDArray[Any]]:
    """B with a mean magnitude near one in every row and column, the factors (at most one) and the scales."""
    sizes = np.abs(matrices)
    depth, columns = sizes.shape[-2:]
    factors = np.ones((*sizes.shape[:-1], 1), np.float32)
    for _ in range(2):
        scales = _power_of_two((1 / factors).mT @ sizes / depth)
        factors = _power_of_two(sizes @ (1 / scales).mT / columns) * sizes.any(-1, keepdims=True)
        factors = np.maximum(factors / np.maximum(factors.max(-2, keepdims=True), 2.0**-100), 2.0**-60)
    scales = _power_of_two((1 / factors).mT @ sizes / depth)
    return matrices / factors / scales, factors[..., 0], scales * sizes.any(-2, keepdims=True)


def is_dense(matrix: Matrices) -> bool:
    """Whether every column draws on most of the depth.

    A balanced product's error is set by the whole row and column. That is no worse than a plain sum's
    unless a column leaves out the inputs that happen to be large, as a selection or a mask does.
    """
    with np.errstate(all="ignore"):
        balanced, _, scales = balance(matrix)
    live = np.abs(balanced[matrix.any(1)][:, scales[0] > 0])
    return bool(live.size and np.isfinite(live).all() and (live < 2.0**-6).mean(0).max() < 0.4)


@dataclass(frozen=True)
class Arithmetic:
    """One multiply-add for each product."""

    label: ClassVar[str] = ""
    prepares: ClassVar[bool] = False
    weight_bytes: ClassVar[int] = 4  # of those that take a float's place
    growth: ClassVar[float] = 1  # of the number of weights, as it stores them
    group: ClassVar[int] = 1  # rows that it takes as one
    widest: ClassVar[int] = 6  # in vectors of floats, of its tiles
    effort: ClassVar[int] = 5  # cycles that preparing takes for each vector
    PIECE_BYTES: ClassVar[int] = 1 << 62  # of a panel, that tiles share before they go on
    skips: ClassVar[bool] = False  # whether it passes over zeros, so that its time depends on the data
    widens: ClassVar[bool] = False  # whether each task widens the weights that it reads
    sums: ClassVar[str | None] = None  # their type, unless it is the weights'

    def fits(self, target: Target, rows: int, vectors: int) -> bool:
        """The sums, the shorter operand whole, and one element of the longer."""
        return rows * vectors + min(rows, vectors) + 1 <= target.registers

    def widths(self, target: Target, depth: int) -> tuple[int, ...]:
        """In vectors, of the tiles that may be the default."""
        return 2, 3, 4, 1

    def speed(self, target: Target) -> float:
        return 1.0

    def share(self, rows: float, depth: int) -> float:
        """Of the depth, that a tile of so many rows is expected to multiply."""
        return 1.0

    def row_cycles(self, vectors: float) -> float:
        """To prepare one."""
        return self.prepares * self.effort * (vectors + 16)

    def row_words(self, depth: int, lanes: int) -> int:
        return int(round_up(depth + 2 * self.prepares, lanes))

    def row_bytes(self, depth: int) -> float:
        """That a task keeps of a prepared row."""
        return 4 * self.row_words(depth, 1)

    def encode(self, matrices: Matrices) -> tuple[Matrices, NDArray[Any] | None]:
        """The lines of the panels, [..., lines, columns], and any factors for the rows."""
        return matrices, None

    def fitted(self, typical: Typical | None) -> Self:
        """For such inputs, if knowing them helps."""
        return self

    def scaled(self, read: Reader, factors: Array | None, start: Size = 0) -> Reader:
        """Times the factors that `encode` gave, if any."""
        if factors is None:
            return read
        return lambda take: read(lambda at, value: take(at, value * factors.memory[at + start]))

    def arrange(self, panels: Matrices, lanes: int) -> Matrices:
        """[..., line, width], in the order that it reads each line."""
        return panels

    def prepare_rows(
        self, count: Size, read: Callable[[Size], Reader], depth: int, rows: Memory, lanes: int
    ) -> None:
        """A few at a time."""
        groups, pitch = Split(count, max(PASS_WORDS // depth, 1)), self.row_words(depth, lanes)
        with tir.loop(groups.count) as group:
            self._prepare_span(groups.span(group), read, depth, lambda at: rows.at(at * pitch), lanes)

    def _prepare_span(
        self,
        span: Sequence[Size],
        read: Callable[[Size], Reader],
        depth: int,
        row: Callable[[Size], Memory],
        lanes: int,
    ) -> None:
        """In two passes. In one, a short row would mostly wait for its own scale."""
        with tir.loop(*span) as at:
            self.prepare(read(at), depth, row(at), lanes)
        with tir.loop(*span) as at:
            self.complete(depth, row(at), lanes)

    def prepare(self, read: Reader, depth: int, row: Memory, lanes: int) -> None:
        raise NotImplementedError

    def complete(self, depth: int, row: Memory, lanes: int) -> None:
        """What `prepare` has left undone."""

    def multiply(self, depth: int, rows: Sequence[Memory], panel: Panel) -> list[list[Expr]]:
        tile = Tile(len(rows), panel, self.sums)
        self.accumulate(tile, depth, rows)
        return tile.results()

    def accumulate(self, tile: Tile, depth: Size, rows: Sequence[Memory], stride: Size = 1) -> None:
        """Add the products of rows that need no preparing."""
        tile.accumulate(depth, rows, stride)


@dataclass(frozen=True)
class Sparse(Arithmetic):
    """Plain, but only at depths where some row of the tile is not zero; see `sparse.py`."""

    label = "sparse"
    skips = True
    GROUP: ClassVar[int] = 8  # depths that are tested at once
    PIECE_BYTES: ClassVar[int] = 16 << 10
    DEEP: ClassVar[int] = 2048
    DEEPEST: ClassVar[int] = 1 << 16  # a task keeps a byte for each depth and tile

    def fits(self, target: Target, rows: int, vectors: int) -> bool:
        return rows <= 4 and super().fits(target, rows, vectors)

    def widths(self, target: Target, depth: int) -> tuple[int, ...]:
        """Fewer rows share more zeros, but wider tiles take shorter pieces."""
        return 2, 3, 4, 6 if depth >= self.DEEP and not self.fits(target, 4, 4) else 1

    def speed(self, target: Target) -> float:
        """Marked down where the paired product pays, since that gains on any input."""
        return 0.9 if target.paired_speed < 1 else 0.7

    def share(self, rows: float, depth: int) -> float:
        """A little over what trained ResNets show. Their deepest layers are the sparsest."""
        return float(0.28 * rows**0.45 if depth >= self.DEEP else 1 - 0.45 * rows**-0.4)

    def row_cycles(self, vectors: float) -> float:
        return 2.5 * vectors + 8


def reader(source: Memory, depth: Size, lanes: int, whole: bool = False) -> Reader:
    """For a dense row."""
    return lambda take: for_lanes(depth, lanes, lambda at: take(at, source[at]), whole=whole)


def _multiply_add(total: Expr, left: Expr, right: Expr) -> Expr:
    return total + left * right


@dataclass(frozen=True)
class Paired(Arithmetic):
    """Floats, in pairs."""

    pairing = Pairing(3)
    label = "paired"
    prepares = True

    def fits(self, target: Target, rows: int, vectors: int) -> bool:
        return self.pairing.fits(target, rows, vectors)

    def speed(self, target: Target) -> float:
        return target.paired_speed

    def encode(self, matrices: Matrices) -> tuple[Matrices, NDArray[Any]]:
        balanced, factors, scales = balance(matrices)
        depth = balanced.shape[-2]
        # Mixed signs keep the terms to take off from growing, as they would after a ReLU.
        signs = np.where(np.random.default_rng(0).random(depth) < 0.5, np.float32(-1), np.float32(1))
        balanced *= signs[:, None]
        offsets = np.multiply(*self.pairing.partners(balanced)).sum(-2, np.float64, keepdims=True)
        return np.concatenate(
            [balanced[..., self.pairing.order(depth), :], scales, offsets], -2, dtype=np.float32
        ), factors * signs

    def prepare(self, read: Reader, depth: int, row: Memory, lanes: int) -> None:
        """The scale will bring the largest magnitude to between two and four."""
        most = tir.Local(tir.constant(0, "float32", lanes))

        def take(at: Lanes, value: Expr) -> None:
            row[at] = value = tir.let(tir.select(at.mask, value, 0))
            most.value = tirx.Max(math.absolute(value), most.value)  # passes over NaN

        read(take)
        largest = tir.let(tir.fold_lanes(tirx.Max, most.value))
        bits = (tir.reinterpret(largest, "int32") & _EXPONENT) - _SMALLEST_NORMAL
        exponent = tir.let(tirx.max(bits, _SMALLEST_NORMAL))
        row[depth] = tir.select(largest > 0, tir.reinterpret(exponent, "float32"), 0)
        row[depth + 1] = tir.reinterpret(2 * _ONE - exponent, "float32")

    def complete(self, depth: int, row: Memory, lanes: int) -> None:
        inverse = tir.let(tir.spread(row[depth + 1], lanes))

        def rescale(at: Any) -> None:
            row[at] = row[at] * inverse

        for_lanes(depth, lanes, rescale)
        row[depth + 1] = self.pairing.row_term(row, depth, tir.constant(0, "float32", lanes), _multiply_add)

    def multiply(self, depth: int, rows: Sequence[Memory], panel: Panel) -> list[list[Expr]]:
        tile = Tile(len(rows), panel, ways=1)
        self.pairing.sweep(tile, depth, rows, _multiply_add, operator.add)
        row_scale, row_offset = (tile.elements(rows, depth + at) for at in range(2))
        scale, offset = (tile.line(depth + at) for at in range(2))
        return [
            [(total - offset(v) - row_offset(r)) * scale(v) * row_scale(r) for v, total in enumerate(totals)]
            for r, totals in enumerate(tile.results())
        ]
