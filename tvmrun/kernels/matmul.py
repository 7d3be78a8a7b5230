"""Matrix multiplication."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvmrun.kernels import methods, team_tiling, tiling
from tvmrun.kernels.arrays import Index, Lanes
from tvmrun.kernels.compact import Steps
from tvmrun.kernels.compact_product import CompactProduct
from tvmrun.kernels.gemm import Operand
from tvmrun.kernels.kernel import Kernel, Op
from tvmrun.kernels.knobs import Knobs, Space
from tvmrun.kernels.layout import Layout
from tvmrun.kernels.microkernel import lanes_for
from tvmrun.kernels.products import build_product
from tvmrun.kernels.sizes import Size, describe, estimate, is_static, product
from tvmrun.kernels.target import Target
from tvmrun.kernels.team_product import TeamProduct

LIKELY_ROWS = 128


def _likely(size: Size, guess: int) -> int:
    return size if is_static(size) else guess


def _sizes(left: Layout, right: Layout) -> list[Size]:
    *batch, depth, columns = right.shape
    return [product(batch), product(left.shape[len(batch) : -1]), columns, depth]


def matmul_problem(left: Layout, right: Layout, target: Target, threads: int) -> tiling.Problem:
    batches, rows, columns, depth = map(
        _likely, _sizes(left, right), (8, LIKELY_ROWS, LIKELY_ROWS, LIKELY_ROWS), strict=True
    )
    return tiling.Problem(
        target,
        threads,
        batches,
        rows,
        columns,
        depth,
        lanes_for(target, left.dtype),
        np.dtype(left.dtype).itemsize * depth,
    )


def _default(problem: tiling.Problem, fewest_rows: int, compact: tuple[int, ...]) -> Knobs:
    """A decoder takes a prompt and then one token at a time, which waits for the weights to arrive."""
    short = replace(problem, rows=fewest_rows)
    rivals = (replace(problem, arithmetics=some) for some in (problem.arithmetics, compact) if some)
    return min(map(tiling.default_knobs, rivals), key=lambda knobs: problem.cost(knobs) * short.cost(knobs))


@dataclass(frozen=True, eq=False)
class MatMul(Op):
    """[*batch, *rows, depth] times [*batch, depth, columns].

    Their types are the same, or else uint8 and constant int32 of nine bits, with a depth in fours.
    """

    spread: methods.Spread = "near their mean"
    steps: Steps | None = None  # if the right operand is made of integers
    takes_epilogue = True

    def unit_axes(self, inputs: Sequence[Layout]) -> Mapping[int, int]:
        in_vectors = inputs[0].dtype != inputs[1].dtype or self.spread == "often zero"
        return {0: inputs[0].rank - 1} if in_vectors else {}

    def space(self, inputs: Sequence[Layout], target: Target, threads: int, bits: int) -> Space:
        left, right = inputs
        problem = matmul_problem(left, right, target, threads)
        workload = (
            f"matmul {left.dtype} {describe(_sizes(left, right))}{' packed' * (right.data is not None)}"
        )
        if target.teams:
            sizes = (problem.batches, problem.rows, problem.columns, 1, problem.depth)
            return team_tiling.Problem(*sizes).space(workload)
        matrix = right.data if right.rank == 2 else None
        arithmetics = methods.available(
            left.dtype, matrix, problem.depth, target, bits, self.spread, all(map(is_static, left.shape))
        )
        compact = methods.most_compact(matrix, self.steps, target)
        problem = replace(problem, arithmetics=arithmetics + compact)
        workload += methods.describe(problem.arithmetics)
        default = _default(problem, estimate(_sizes(left, right)[1], 1), compact)
        rivals = functools.partial(tiling.rival_knobs, problem)
        return Space(workload, tiling.CHOICES, default, problem.is_legal, problem.cost, rivals)

    def build(self, kernel: Kernel) -> None:
        a, b = kernel.inputs
        axes, rank = tuple(range(a.layout.rank)), b.layout.rank
        batch, rows, last = axes[: rank - 2], axes[rank - 2 : -1], axes[-1:]

        def locate(at: Size, row: Size, columns: Lanes) -> Index:
            return {batch: at, rows: row, last: columns}

        left, right = (
            Operand(a, a.layout, batch, rows, last),
            Operand(b, b.layout, batch, (rank - 1,), (rank - 2,)),
        )
        if kernel.target.teams:
            TeamProduct(kernel, left, right, locate).build()
            return
        if kernel.knobs["arithmetic"] in methods.COMPACT:
            CompactProduct(kernel, left, right, locate, self.steps).build()
        else:
            build_product(kernel, left, right, locate)
        kernel.name = tiling.kernel_name("matmul", kernel.knobs)
