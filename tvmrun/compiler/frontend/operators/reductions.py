"""Reductions, ArgMax and ArgMin, and the softmaxes."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.frontend.node import Converter, OnnxNode
from tvmrun.compiler.frontend.operators.generators import arange
from tvmrun.compiler.frontend.parameters import fixed_axes, listed
from tvmrun.compiler.frontend.types import cast
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import math, sizes, tir
from tvmrun.kernels.mapping import TASK_ELEMENTS
from tvmrun.kernels.reductions import LONGEST_SEARCHED, ArgExtreme, LogSoftmax, Reduce, Softmax, extreme
from tvmrun.kernels.sizes import Expr, Shape

type Axes = Sequence[int]
type Reduction = Callable[[Builder, Tensor, Axes], Tensor]  # which keeps the rank

SHORTEST_SHARED_ROW = 128  # below this, folding each row's lanes costs more than a second thread saves


def _same(value: Expr) -> Expr:
    return value


def square(value: Expr) -> Expr:
    return value * value


def _kept(x: Tensor, axes: Axes) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def total(
    graph: Builder, x: Tensor, axes: Axes, term: Callable[..., Expr] = _same, *others: Tensor
) -> Tensor:
    """The sum of `term(x, *others)`, with `others` broadcast."""
    inputs = [x, *(graph.broadcast(other, x.shape) for other in others)]
    return graph.emit(Reduce(tuple(axes), "sum", operator.add, 0, term), inputs, _kept(x, axes))


def mean(graph: Builder, x: Tensor, axes: Axes, term: Callable[..., Expr] = _same, *others: Tensor) -> Tensor:
    count = graph.from_sizes(np.array(sizes.product(x.shape[axis] for axis in axes), object), x.dtype)
    return graph.elementwise("mean", math.divide, total(graph, x, axes, term, *others), count)


def _product(graph: Builder, x: Tensor, axes: Axes) -> Tensor:
    return graph.emit(Reduce(tuple(axes), "product", operator.mul, 1, _same), [x], _kept(x, axes))


def _has_rows_to_share(x: Tensor) -> bool:
    """Threads share only rows, so a reduction of all of a large tensor does better to take those first."""
    if x.rank < 2 or sizes.is_one(x.shape[-2]) or not sizes.is_static(x.shape[-1]):
        return False
    return bool(x.shape[-1] >= SHORTEST_SHARED_ROW and sizes.estimate(x.size) > 4 * TASK_ELEMENTS)


def reduce_extreme(graph: Builder, x: Tensor, axes: Axes, largest: bool) -> Tensor:
    if x.dtype == "bool":
        return cast(graph, reduce_extreme(graph, cast(graph, x, "uint8"), axes, largest), "bool")
    if len(axes) == x.rank and _has_rows_to_share(x):
        x = reduce_extreme(graph, x, [axis for axis in axes if axis != x.rank - 2], largest)
    label, combine = ("max", math.maximum) if largest else ("min", math.minimum)
    return graph.emit(
        Reduce(tuple(axes), label, combine, extreme(x.dtype, not largest), _same), [x], _kept(x, axes)
    )


def _in_floats(reduction: Reduction) -> Reduction:
    def reduce(graph: Builder, x: Tensor, axes: Axes) -> Tensor:
        working = x.dtype if x.dtype.startswith("float") else "float64"
        return cast(graph, reduction(graph, cast(graph, x, working), axes), x.dtype)

    return reduce


def _log_sum_exp(graph: Builder, x: Tensor, axes: Axes) -> Tensor:
    def finite(value: Expr) -> Expr:
        return tir.select(math.absolute(value) < tir.like(value, np.inf), value, 0)

    shift = graph.elementwise("finite", finite, reduce_extreme(graph, x, axes, True))
    shifted = total(graph, x, axes, lambda value, by: math.exp(value - by), shift)
    return graph.elementwise("log", lambda value, by: math.log(value) + by, shifted, shift)


def reduced_axes(node: OnnxNode) -> list[int]:
    axes = fixed_axes(node, listed(node, "axes", 1) or [], node[0].rank)
    return sorted(axes) if axes or node.attribute("noop_with_empty_axes") else list(range(node[0].rank))


def _with_keepdims(node: OnnxNode, result: Tensor, axes: Axes) -> Tensor:
    if node.attribute("keepdims", 1):
        return result
    return node.graph.reshape(result, [size for axis, size in enumerate(result.shape) if axis not in axes])


def _reduction(reduce: Reduction) -> Converter:
    def convert(node: OnnxNode) -> Tensor:
        axes = reduced_axes(node)
        return _with_keepdims(node, reduce(node.graph, node[0], axes), axes)

    return convert


def _arg_extreme(graph: Builder, x: Tensor, axis: int, largest: bool, last: bool = False) -> Tensor:
    length = x.shape[axis]
    graph.require(
        tir.all_of(length > 0, length <= LONGEST_SEARCHED), "its axis is empty, or longer than 2^31"
    )
    return graph.emit(ArgExtreme((axis,), largest, last), [x], _kept(x, [axis]), "int64")


def _arg(node: OnnxNode, largest: bool) -> Tensor:
    axis, last = node.axis(node.attribute("axis", 0), node[0].rank), bool(node.attribute("select_last_index"))
    return _with_keepdims(node, _arg_extreme(node.graph, node[0], axis, largest, last), [axis])


def _softmax_axes(node: OnnxNode) -> tuple[int, ...]:
    """Before opset 13, the axis and all after it."""
    axis = node.axis(node.attribute("axis", -1 if node.opset >= 13 else 1), node[0].rank)
    return (axis,) if node.opset >= 13 else tuple(range(axis, node[0].rank))


def _softmax(node: OnnxNode, op: type[Softmax | LogSoftmax]) -> Tensor:
    return node.graph.emit(op(_softmax_axes(node)), [node[0]], node[0].shape)


def _hardmax(node: OnnxNode) -> Tensor:
    graph, x, axes = node.graph, node[0], _softmax_axes(node)
    length, after = sizes.product(x.shape[axis] for axis in axes), x.shape[axes[-1] + 1 :]
    if any(map(sizes.is_zero, x.shape)):
        return x
    best = _arg_extreme(graph, graph.reshape(x, [*x.shape[: axes[0]], length, *after]), axes[0], True)
    positions = graph.reshape(arange(graph, length), [length, *[1] * len(after)])
    chosen = graph.elementwise("equal", math.equal, best, positions, dtype="bool")
    return graph.reshape(cast(graph, chosen, x.dtype), x.shape)


CONVERTERS: dict[str, Converter] = {
    "ReduceSum": _reduction(total),
    "ReduceMean": _reduction(mean),
    "ReduceProd": _reduction(_product),
    "ReduceMax": _reduction(functools.partial(reduce_extreme, largest=True)),
    "ReduceMin": _reduction(functools.partial(reduce_extreme, largest=False)),
    "ReduceSumSquare": _reduction(functools.partial(total, term=square)),
    "ReduceL1": _reduction(functools.partial(total, term=math.absolute)),
    "ReduceL2": _reduction(
        _in_floats(lambda g, x, axes: g.elementwise("sqrt", math.sqrt, total(g, x, axes, square)))
    ),
    "ReduceLogSum": _reduction(
        _in_floats(lambda g, x, axes: g.elementwise("log", math.log, total(g, x, axes)))
    ),
    "ReduceLogSumExp": _reduction(_in_floats(_log_sum_exp)),
    "ArgMax": functools.partial(_arg, largest=True),
    "ArgMin": functools.partial(_arg, largest=False),
    "Softmax": functools.partial(_softmax, op=Softmax),
    "LogSoftmax": functools.partial(_softmax, op=LogSoftmax),
    "Hardmax": _hardmax,
}
