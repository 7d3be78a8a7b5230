"""Operators that make a tensor from a few numbers."""

import math
import operator
from collections.abc import Callable

import numpy as np
from onnx import numpy_helper

from tvmrun.compiler.builder import FEW_SIZES, Builder
from tvmrun.compiler.frontend import types
from tvmrun.compiler.frontend.node import Converter, OnnxNode
from tvmrun.compiler.frontend.parameters import dimensions, is_from_shapes, scalar
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import sizes, tir
from tvmrun.kernels.arrays import Array, Lanes, positions_of
from tvmrun.kernels.kernel import Kernel
from tvmrun.kernels.math import equal
from tvmrun.kernels.sizes import Expr, Size, is_static, maximum

LONGEST_STORED = 1 << 20  # a longer range is computed at each run


def _constant_of_shape(node: OnnxNode) -> Tensor:
    given = node.attribute("value")
    value = np.zeros((), "float32") if given is None else numpy_helper.to_array(given).reshape(())
    filled = node.graph.broadcast(types.constant(value), dimensions(node.graph, node.sizes(0)))
    return types.declare(filled, value.dtype.name)


def arange(graph: Builder, count: Size, start: Size = 0, step: Size = 1, dtype: str = "int64") -> Tensor:
    if is_static(count) and count <= (LONGEST_STORED if is_static(start) and is_static(step) else FEW_SIZES):
        return graph.from_sizes(np.fromiter((start + at * step for at in range(count)), object), dtype)

    def element(_: Kernel, index: list[Size | Lanes]) -> Expr:
        return tir.cast(positions_of(index[0] * step + start), dtype)

    return graph.map("range", element, [], [count], dtype, vector_axes=[0])


def _integer_range(node: OnnxNode) -> Tensor:
    start, limit, step = (scalar(node, position) for position in range(3))
    node.graph.require(step != 0, "its step is zero")
    ends = (start, limit) if not is_from_shapes(limit - start) else ()
    node.graph.require(
        tir.all_of(*(tir.all_of(n > -(1 << 62), n < 1 << 62) for n in ends)), "its ends are absurd"
    )
    span = tir.select(sizes.simplify(step < 0), start - limit, limit - start)
    (count,) = dimensions(node.graph, [-(-maximum(span, 0) // maximum(step, -step, 1))])
    return arange(node.graph, count, start, step, node[0].dtype)


def _float_range(node: OnnxNode) -> Tensor:
    graph, dtype = node.graph, node[0].dtype
    start, limit, step = (graph.reshape(node[position], []) for position in range(3))
    if start.data is not None and limit.data is not None and step.data is not None:
        first, stride = float(start.data), float(step.data)
        steps = (float(limit.data) - first) / stride if stride else math.inf
        graph.require(steps <= sizes.LARGEST_DIMENSION, "its length is absurd")
        count = math.ceil(max(steps, 0))
        if count <= LONGEST_STORED:
            return Tensor.constant(first + np.arange(count) * stride, dtype)
    else:

        def length(*values: Expr) -> Expr:
            first, last, stride = (tir.cast(value, "float64") for value in values)
            steps = tir.let(tir.intrinsic("ceil", (last - first) / stride))
            sane = tir.all_of(steps <= tir.like(steps, sizes.LARGEST_DIMENSION), tir.cast(stride, "bool"))
            return tir.cast(tir.select(sane, tir.select(steps > tir.like(steps, 0), steps, 0), -1), "int64")

        measured = graph.elementwise("range_length", length, start, limit, step, dtype="int64")
        count = graph.as_dimension(graph.read_integer(measured))

    def element(_: Kernel, index: list[Size], first: Array, stride: Array) -> Expr:
        offset = tir.cast(index[0], "float64") * tir.cast(stride[()], "float64")
        return tir.cast(tir.cast(first[()], "float64") + offset, dtype)

    return graph.map("range", element, [start, step], [count])


def _diagonals(
    graph: Builder, rows: Size, columns: Size, offset: Size, relation: Callable[..., Expr]
) -> Tensor:
    """`relation(column - row, offset)` over a matrix."""

    def element(_: Kernel, index: list[Size | Lanes]) -> Expr:
        row, column = map(positions_of, index)
        lanes = max(map(tir.lanes_of, (row, column)))
        return relation(tir.spread(column, lanes) - tir.spread(row, lanes), tir.spread(offset, lanes))

    return graph.map("diagonals", element, [], [rows, columns], "bool", vector_axes=[1])


def _trilu(node: OnnxNode) -> Tensor:
    graph, x, offset = node.graph, node[0], scalar(node, 1) if node.optional(1) else 0
    graph.require(x.rank >= 2, "it needs matrices")
    relation = operator.ge if node.attribute("upper", 1) else operator.le
    kept = _diagonals(graph, x.shape[-2], x.shape[-1], offset, relation)
    return graph.elementwise("trilu", lambda value, keep: tir.select(keep, value, 0), x, kept)


def _eye_like(node: OnnxNode) -> Tensor:
    graph, x, code = node.graph, node[0], node.attribute("dtype")
    graph.require(x.rank == 2, "it needs a matrix")
    eye = _diagonals(graph, x.shape[0], x.shape[1], node.attribute("k", 0), equal)
    return types.cast(graph, eye, types.type_name(code) if code else types.declared_type(x))


def _one_hot(node: OnnxNode) -> Tensor:
    graph, indices = node.graph, types.cast(node.graph, node[0], "int64")
    depth = graph.as_dimension(graph.read_integer(types.cast(graph, graph.reshape(node[1], []), "int64")))
    axis, values = node.axis(node.attribute("axis", -1), indices.rank + 1), graph.reshape(node[2], [2])
    indices = graph.reshape(indices, [*indices.shape[:axis], 1, *indices.shape[axis:]])
    classes = graph.reshape(arange(graph, depth), [depth, *[1] * (indices.rank - 1 - axis)])

    def choose(off: Expr, on: Expr, index: Expr, at: Expr) -> Expr:
        return tir.select(
            tir.any_of(equal(index, at), equal(index, at - tir.spread(depth, tir.lanes_of(at)))), on, off
        )

    return graph.elementwise(
        "one_hot", choose, *(graph.slice(values, 0, n, 1) for n in (0, 1)), indices, classes
    )


CONVERTERS: dict[str, Converter] = {
    "ConstantOfShape": _constant_of_shape,
    "EyeLike": _eye_like,
    "OneHot": _one_hot,
    "Trilu": _trilu,
    "Range": lambda node: (_integer_range if "int" in node[0].dtype else _float_range)(node),
}
