"""Reductions, softmax and layer normalisation. Each finishes a row while it is in the cache."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tvmrun.kernels import math, tir
from tvmrun.kernels.arrays import Array, positions_of
from tvmrun.kernels.kernel import Kernel, Op
from tvmrun.kernels.layout import Layout, Order
from tvmrun.kernels.mapping import Groups
from tvmrun.kernels.rows import Combine, Row, for_rows
from tvmrun.kernels.sizes import Expr

LONGEST_SEARCHED = (1 << 31) - 1  # positions are compared as int32


def extreme(dtype: str, largest: bool) -> float:
    if dtype.startswith("float"):
        return np.inf if largest else -np.inf
    return int(np.iinfo(dtype).max if largest else np.iinfo(dtype).min)


@dataclass(frozen=True, eq=False)
class _RowOp(Op):
    """The output keeps the input's rank and order."""

    axes: tuple[int, ...]

    def order(self, inputs: Sequence[Layout], rank: int) -> Order:
        return inputs[0].order


@dataclass(frozen=True, eq=False)
class Reduce(_RowOp):
    """`combine` over each row's `term` of the inputs, which have one shape."""

    label: str
    combine: Combine
    identity: float
    term: Callable[..., Expr]
    takes_epilogue = True

    @property
    def name(self) -> str:
        return self.label

    def build(self, kernel: Kernel) -> None:
        (output,), identity = kernel.outputs, tir.constant(self.identity, kernel.inputs[0].dtype)

        def term(index: Groups) -> Expr:
            return self.term(*(tir.let(x[index]) for x in kernel.inputs))

        def reduce(row: Row) -> None:
            output[row.index] = row.fold(term, self.combine, identity)

        for_rows(kernel, self.axes, reduce)


@dataclass(frozen=True, eq=False)
class ArgExtreme(_RowOp):
    """Where the first or last of the largest or least elements is, along one axis. NaN beats all."""

    largest: bool
    last: bool

    @property
    def name(self) -> str:
        return "argmax" if self.largest else "argmin"

    def build(self, kernel: Kernel) -> None:
        (x,), (output,) = kernel.inputs, kernel.outputs
        nowhere = tir.constant(0 if self.last else LONGEST_SEARCHED, "int32")

        def search(row: Row) -> None:
            worst = tir.constant(extreme(x.dtype, not self.largest), x.dtype)
            best = row.spread(row.fold(x.load, math.maximum if self.largest else math.minimum, worst))

            def position(index: Groups) -> Expr:
                value, at = tir.let(x[index]), index.get(self.axes, 0)
                found = tir.any_of(math.equal(value, best), math.is_float(value) and math.is_nan(value))
                return tir.select(found, tir.cast(positions_of(at), "int32"), nowhere)

            output[row.index] = tir.cast(
                row.fold(position, math.maximum if self.last else math.minimum, nowhere), "int64"
            )

        for_rows(kernel, self.axes, search, cost=2)


def _largest(row: Row, x: Array) -> Expr:
    """A NaN may slip past this, but not past the sum of exponentials."""
    return row.spread(row.fold(x.load, math.at_least, tir.constant(-np.inf, x.dtype)))


@dataclass(frozen=True, eq=False)
class Softmax(_RowOp):
    nan_to_zero: bool = False

    def build(self, kernel: Kernel) -> None:
        (x,), (output,) = kernel.inputs, kernel.outputs

        def softmax(row: Row) -> None:
            largest = _largest(row, x)

            def exponential(index: Groups) -> Expr:
                output[index] = value = tir.let(math.exp(x[index] - largest))
                return value

            total = row.fold(exponential, operator.add, tir.constant(0, x.dtype), cheap=False)
            factor = row.spread(math.reciprocal(total))

            def weight(index: Groups) -> Expr:
                value = tir.let(output[index] * factor)
                return tir.select(self.nan_to_zero and math.is_nan(value), 0, value)

            row.store(output, weight)

        for_rows(kernel, self.axes, softmax, cost=4)


@dataclass(frozen=True, eq=False)
class LogSoftmax(_RowOp):
    """The largest elements' ones are counted apart: added in, they would round the other terms away."""

    takes_epilogue = True

    def build(self, kernel: Kernel) -> None:
        (x,), (output,) = kernel.inputs, kernel.outputs
        zero, one = (tir.constant(value, x.dtype) for value in (0, 1))

        def log_softmax(row: Row) -> None:
            largest = _largest(row, x)

            def lesser(index: Groups) -> Expr:
                shifted = tir.let(x[index] - largest)
                return tir.select(math.equal(shifted, 0), 0, math.exp(shifted))

            ties = row.fold(
                lambda index: tir.select(math.equal(x[index], largest), one, 0), operator.add, zero
            )
            shift = row.spread(math.log1p(row.fold(lesser, operator.add, zero, cheap=False) + (ties - one)))
            row.store(output, lambda index: x[index] - largest - shift)

        for_rows(kernel, self.axes, log_softmax, cost=4)


@dataclass(frozen=True, eq=False)
class Normalize(_RowOp):
    """d / sqrt(mean(d^2) + epsilon), where d is the input, less its mean if `centred`.

    The variance takes a pass of its own: one from the sum of squares is lost when the mean is large.
    """

    epsilon: float
    centred: bool
    takes_epilogue = True

    @property
    def name(self) -> str:
        return "layernorm" if self.centred else "rmsnorm"

    def build(self, kernel: Kernel) -> None:
        (x,), (output,) = kernel.inputs, kernel.outputs

        def normalize(row: Row) -> None:
            def mean(term: Callable[[Groups], Expr]) -> Expr:
                total = row.fold(term, operator.add, tir.constant(0, x.dtype))
                return tir.let(total / tir.let(tir.cast(row.length, x.dtype)))

            centre = row.spread(mean(x.load)) if self.centred else None

            def deviation(index: Groups) -> Expr:
                return x[index] if centre is None else x[index] - centre

            variance = mean(lambda index: math.whole_power(deviation(index), 2))
            scale = row.spread(math.reciprocal(math.sqrt(variance + tir.like(variance, self.epsilon))))
            row.store(output, lambda index: deviation(index) * scale)

        for_rows(kernel, self.axes, normalize, cost=3)
