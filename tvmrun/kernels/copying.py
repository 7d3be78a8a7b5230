"""Copies between layouts. One that changes the innermost axis transposes squares in registers.

Element by element it would crawl where a stride is a multiple of 4 KiB, since such lines share a cache set.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvmrun.kernels import tir
from tvmrun.kernels.arrays import Array, Lanes
from tvmrun.kernels.kernel import Kernel
from tvmrun.kernels.mapping import Elementwise, joined_axes
from tvmrun.kernels.sizes import (
    Expr,
    Size,
    ceil_divide,
    is_one,
    is_static,
    minimum,
    product,
    quotient,
    unravel,
)

SQUARES_IN_A_TASK = 16  # along each side


def transposed(rows: Sequence[Expr]) -> Sequence[Expr]:
    """Each round interleaves the first half of the rows with the second."""
    count, half = len(rows), len(rows) // 2
    for _ in range(count.bit_length() - 1):
        rows = [
            tir.let(tirx.Shuffle([a, b], [start + at // 2 + at % 2 * count for at in range(count)]))
            for a, b in zip(rows[:half], rows[half:], strict=True)
            for start in (0, half)
        ]
    return rows


def _transpose(kernel: Kernel, source: Array, output: Array, groups: Sequence[tuple[int, ...]]) -> None:
    """The last group is the output's innermost, and the one before it the source's."""
    lanes, run = kernel.target.lanes, kernel.target.lanes * SQUARES_IN_A_TASK
    *outer, tall, wide = (product(output.shape[axis] for axis in group) for group in groups)
    counts = [*outer, ceil_divide(tall, run), ceil_divide(wide, run)]

    def squares(extent: int, block: Size) -> tuple[Size, Size]:
        first = block * SQUARES_IN_A_TASK
        return tir.let(minimum(ceil_divide(extent, lanes) - first, SQUARES_IN_A_TASK)), first

    with kernel.stage(product(counts), quotient(product(output.shape) * 4, lanes)) as task:
        *leading, down, across = map(tir.let, unravel(task, counts))

        def index(row: Size | Lanes, column: Size | Lanes) -> dict[tuple[int, ...], Size | Lanes]:
            return dict(zip(groups, [*leading, row, column], strict=True))

        with tir.loop(*squares(tall, down)) as row, tir.loop(*squares(wide, across)) as column:
            # A last square overlaps the one before it.
            top, left = (tir.let(minimum(at * lanes, n - lanes)) for at, n in ((row, tall), (column, wide)))
            columns = [tir.let(source[index(Lanes(top, lanes), left + at)]) for at in range(lanes)]
            for at, value in enumerate(transposed(columns)):
                output[index(top + at, Lanes(left, lanes))] = value


@dataclass(frozen=True, eq=False)
class _Copy(Elementwise):
    def build(self, kernel: Kernel) -> None:
        (source,), (output,), target = kernel.inputs, kernel.outputs, kernel.target
        groups = joined_axes(output, [source])

        def is_dense(array: Array, group: tuple[int, ...]) -> bool:
            ((extent, stride),) = array.layout.runs(group)
            return is_static(extent) and extent >= target.lanes and is_one(stride)

        inner = next((group for group in groups[:-1] if is_dense(source, group)), None)
        if (
            inner
            and is_dense(output, groups[-1])
            and np.dtype(output.dtype).itemsize == 4
            and not target.teams
        ):
            _transpose(kernel, source, output, [*(x for x in groups[:-1] if x != inner), inner, groups[-1]])
        else:
            super().build(kernel)


COPY = _Copy(lambda value: value, "copy")
