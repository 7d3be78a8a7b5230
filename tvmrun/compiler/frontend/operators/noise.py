"""Operators that draw random numbers."""

import operator
from collections.abc import Callable
from typing import Any

from tvmrun.compiler.frontend import types
from tvmrun.compiler.frontend.node import Converter, OnnxNode
from tvmrun.compiler.frontend.parameters import dimensions
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import noise, tir
from tvmrun.kernels.arrays import Array, positions_of
from tvmrun.kernels.kernel import Kernel, Routine
from tvmrun.kernels.sizes import Expr, product


def _declared_type(node: OnnxNode) -> str:
    like, code = node.optional(0), node.attribute("dtype")
    return types.type_name(code) if code else types.declared_type(like) if like else "float32"


def _draw(
    node: OnnxNode, declared: str, distribution: Callable[[Expr, Expr], Expr], scale: float, shift: float
) -> Tensor:
    if node.attribute("seed") is not None:
        raise node.refusal("its numbers cannot follow a seed; remove that attribute")
    graph, like = node.graph, node.optional(0)
    shape = like.shape if like else dimensions(graph, node.attribute("shape"))
    if not (dtype := types.wide_type(declared)).startswith("float"):
        raise node.refusal(f"it draws floats, not {declared}; set its dtype")

    def element(_: Kernel, index: list[Any], key: Array) -> Expr:
        position = positions_of(index[0])
        value = tir.cast(distribution(tir.spread(key[()], tir.lanes_of(position)), position), dtype)
        return value * tir.like(value, scale) + tir.like(value, shift)

    key = graph.emit(Routine(noise.draw_key, "random_key"), [], [], "uint64")
    drawn = graph.map("random", element, [key], [product(shape)], dtype, vector_axes=[0], cost=8)
    return types.cast(graph, graph.reshape(drawn, shape), declared)


def _normal(node: OnnxNode) -> Tensor:
    scale, mean = node.attribute("scale", 1.0), node.attribute("mean", 0.0)
    return _draw(node, _declared_type(node), noise.normal, scale, mean)


def _uniform(node: OnnxNode) -> Tensor:
    low = node.attribute("low", 0.0)
    return _draw(node, _declared_type(node), noise.uniform, node.attribute("high", 1.0) - low, low)


def _bernoulli(node: OnnxNode) -> Tensor:
    """The function that onnx gives for it yields a one with the opposite probability to that in its text."""
    drawn = _draw(node, node[0].dtype, noise.uniform, 1, 0)
    ones = node.graph.elementwise("less", operator.lt, drawn, node[0], dtype="bool")
    return types.cast(node.graph, ones, _declared_type(node))


CONVERTERS: dict[str, Converter] = {
    "Bernoulli": _bernoulli,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
}
