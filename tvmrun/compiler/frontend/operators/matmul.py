"""Matrix products."""

import operator

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.frontend.node import Converter, OnnxNode
from tvmrun.compiler.frontend.quantised import byte_product, permuted, steps_of
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import tir
from tvmrun.kernels.matmul import MatMul
from tvmrun.kernels.sizes import describe, is_one


def matmul(graph: Builder, a: Tensor, b: Tensor) -> Tensor:
    """With NumPy's rules for vectors and batches."""
    message = f"cannot multiply {describe(a.shape)} by {describe(b.shape)}"
    graph.require(a.rank > 0 and b.rank > 0 and a.dtype == b.dtype, message)
    if b.rank == 1:
        column = matmul(graph, a, graph.reshape(b, [*b.shape, 1]))
        return graph.reshape(column, column.shape[:-1])
    if a.rank == 1:
        row = matmul(graph, graph.reshape(a, [1, *a.shape]), b)
        return graph.reshape(row, [*row.shape[:-2], row.shape[-1]])
    depth = graph.require_same(a.shape[-1], b.shape[-2], message)
    if b.rank == 2 and (exact := byte_product(graph, MatMul(), a, b, (*a.shape[:-1], b.shape[-1]))):
        return exact
    op, batch = MatMul(steps=steps_of(b)), graph.common_shape(a.shape[:-2], b.shape[:-2])
    a = graph.broadcast(graph.reshape(a, [*a.shape[:-1], depth]), [*batch, a.shape[-2], depth])
    # Trailing batch axes that share one right operand are just more rows.
    own = list(b.shape[:-2])
    while own and is_one(own[-1]):
        own.pop()
    kept = batch[: len(batch) - (b.rank - 2) + len(own)] if own else ()
    b = graph.broadcast(graph.reshape(b, [*own, depth, b.shape[-1]]), [*kept, depth, b.shape[-1]])
    return graph.emit(op, [a, b], [*a.shape[:-1], b.shape[-1]])


def _scaled(graph: Builder, x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if x.dtype.startswith("float"):
        return graph.elementwise("mul", operator.mul, x, Tensor.constant(factor, x.dtype))
    wide = Tensor.constant(factor, "float64")
    return graph.elementwise(
        "scale", lambda value, by: tir.cast(tir.cast(value, "float64") * by, x.dtype), x, wide
    )


def _gemm(node: OnnxNode) -> Tensor:
    graph, addend = node.graph, node.optional(2)
    if node[1].rank != 2:
        raise node.refusal("its second operand must be a matrix")
    a, b = (
        permuted(graph, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
        if node.attribute(flag) and x.rank > 1
        else x
        for x, flag in ((node[0], "transA"), (node[1], "transB"))
    )
    result = _scaled(graph, matmul(graph, a, b), node.attribute("alpha", 1.0))
    if addend is None or node.attribute("beta", 1.0) == 0:
        return result
    addend = graph.broadcast(_scaled(graph, addend, node.attribute("beta", 1.0)), result.shape)
    return graph.elementwise("add", operator.add, result, addend)


CONVERTERS: dict[str, Converter] = {
    "MatMul": lambda node: matmul(node.graph, node[0], node[1]),
    "Gemm": _gemm,
}
