"""Winograd's minimal filtering in one dimension: y = A (s * (G g) * (B d)), from evaluation points."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvmrun.kernels import tir
from tvmrun.kernels.sizes import Expr

# By number of products; infinity is always the last. Opposite points share their additions, and points
# near one keep the error low.
POINTS = {
    1: (),
    2: (0,),
    3: (1, -1),
    4: (0, 1, -1),
    5: (0.5, -0.5, 1.5, -1.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.375, -0.375, 1, -1, 2, -2),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}
# Whole points keep a transform of integers exact. With more of them, that of bytes would outgrow 16 bits.
WHOLE_POINTS = {1: (), 2: (0,), 3: (1, -1), 4: (0, 1, -1), 5: (1, -1, 2, -2), 6: (0, 1, -1, 2, -2)}


class Algorithm(NamedTuple):
    output: NDArray[np.float64]  # A
    evaluation: NDArray[np.float64]  # G
    scales: NDArray[np.float64]  # s
    input: NDArray[np.float64]  # B
    multiple: int  # of y, that it gives


@functools.cache
def algorithm(outputs: int, taps: int, whole: bool = False) -> Algorithm:
    """If `whole`, every coefficient is a whole number."""
    count = outputs + taps - 1
    points = np.array((WHOLE_POINTS if whole else POINTS)[count], float)

    def evaluation(terms: int) -> NDArray[np.float64]:
        return np.vstack([points[:, None] ** np.arange(terms), np.eye(terms)[-1]])

    # Each row of B is the monic polynomial that vanishes at the other points.
    others = [np.delete(points, at) for at in range(count - 1)]
    rows = [np.append(np.atleast_1d(np.poly(roots))[::-1], 0) for roots in others]
    divisors = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
    transform = np.array([*rows, np.atleast_1d(np.poly(points))[::-1]])
    multiple = math.lcm(*map(int, divisors)) if whole else 1
    output = evaluation(outputs).T * [*[1] * len(points), multiple]
    scales = np.array([*(multiple / divisor for divisor in divisors), 1])
    return Algorithm(output, evaluation(taps), scales, transform, multiple)


def _combine(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    """Starting from a term that needs no multiplication leaves one instruction for each other term."""
    terms = sorted(
        ((c, v) for c, v in zip(coefficients, values, strict=True) if c), key=lambda term: term[0] != 1
    )
    total = None
    for coefficient, value in terms:
        if total is not None and coefficient == -1:
            total = total - value
        else:
            term = value if coefficient == 1 else value * tir.like(value, coefficient)
            total = term if total is None else term + total
    return tir.let(total)


def transform_input(matrix: NDArray[np.float64], values: Sequence[Expr]) -> list[Expr]:
    """`matrix @ values`. The rows of opposite points are the sum and difference of the same two parts."""
    results: list[Expr] = []
    while len(results) < len(matrix):
        row, *following = matrix[len(results) :]
        if following and np.allclose(abs(row), abs(following[0])) and not np.allclose(row, following[0]):
            shared = np.isclose(row, following[0])
            same, opposite = row * shared, row * ~shared
            scale = opposite[np.flatnonzero(opposite)[-1]]
            parts = [_combine(list(same), values), _combine(list(opposite / scale), values)]
            results += [_combine([1, sign * scale], parts) for sign in (1, -1)]
        else:
            results.append(_combine(list(row), values))
    return results


def transform_output(matrix: NDArray[np.float64], values: Sequence[Expr]) -> list[Expr]:
    """`matrix @ values`. Even rows use the sum of opposite points' values, odd rows their difference."""
    matrix, values = matrix.copy(), list(values)
    signs = (-1) ** np.arange(len(matrix))
    for at in range(len(values) - 2):
        if len(matrix) > 1 and matrix[1, at] > 0 and np.array_equal(matrix[:, at] * signs, matrix[:, at + 1]):
            first, second = values[at : at + 2]
            values[at : at + 2] = tir.let(first + second), tir.let(first - second)
            matrix[:, at : at + 2] = matrix[:, at, None] * np.stack([signs > 0, signs < 0], 1)
    return [_combine(list(row), values) for row in matrix]
