"""Fold constant factors and offsets, such as batch normalisation's, into the layer before.

    (x + a) + b = x + (a + b)        (x + a) * s = x * s + a * s        (x @ w) * s = x @ (w * s)

The last needs constant weights, and a factor that varies by output channel only. Where that fails, as for
attention's scores, a division still becomes a multiplication.
"""

import math
import operator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.graph import Node, Tensor, Uses
from tvmrun.kernels.convolution import Convolution
from tvmrun.kernels.depthwise import Depthwise
from tvmrun.kernels.layout import without_repeats
from tvmrun.kernels.mapping import Elementwise
from tvmrun.kernels.matmul import MatMul

# The input that holds the weights, their output-channel axis, and the result's.
_LINEAR = {Convolution: (1, 0, 1), Depthwise: (0, 0, 1), MatMul: (1, -1, -1)}
SMALLEST_DEFERRED = 1 / 64  # a smaller factor may be there to keep the product from overflowing


def _with_constant(node: Node | None, uses: Uses) -> tuple[str, Tensor, NDArray[Any]] | None:
    """Read a node as `x + constant` or `x * constant`."""
    if node is None or not isinstance(node.op, Elementwise) or node.op.label not in ("add", "mul", "div"):
        return None
    label, pairs = node.op.label, [node.inputs, node.inputs[::-1]]
    for x, other in pairs[: 1 if label == "div" else 2] if len(node.inputs) == 2 else ():
        data = uses.constant(other)
        if data is not None and data.dtype.kind == "f" and x.data is None:
            with np.errstate(all="ignore"):
                values = without_repeats(data)
                return ("mul", x, 1 / values) if label == "div" else (label, x, values)
    return None


def _scaled(layer: Node | None, factor: NDArray[Any]) -> Node | None:
    """A linear layer with its weights scaled, if that leaves them finite."""
    if layer is None or type(layer.op) not in _LINEAR:
        return None
    if isinstance(layer.op, MatMul) and layer.op.steps:  # its weights would no longer be compact
        return None
    position, weight_axis, result_axis = _LINEAR[type(layer.op)]
    weights = layer.inputs[position].data
    if weights is None or weights.dtype.kind != "f" or factor.size != factor.shape[result_axis]:
        return None
    shape = [1] * weights.ndim
    shape[weight_axis] = factor.size
    with np.errstate(all="ignore"):
        scaled = weights * factor.reshape(shape)
    if not np.isfinite(scaled).all():
        return None
    inputs = (*layer.inputs[:position], Tensor.constant(scaled), *layer.inputs[position + 1 :])
    return replace(layer, inputs=inputs)


def _is_normal(values: NDArray[Any]) -> bool:
    return bool((np.isfinite(values) & (abs(values) >= np.finfo(values.dtype).tiny)).all())


def fold_scale(node: Node, uses: Uses) -> list[Node] | None:
    outer = _with_constant(node, uses)
    if outer is None:
        return None
    kind, x, value = outer
    before = uses.sole_producer(x)
    inner = _with_constant(before, uses)
    graph = Builder(node.layer)
    if inner is None or inner[0] != "add":
        if kind == "mul" and (layer := _scaled(before, value)):
            return [replace(layer, outputs=node.outputs)]
        if node.op.name == "div" and before and isinstance(before.op, MatMul) and _is_normal(value):
            graph.elementwise("mul", operator.mul, x, Tensor.constant(value))
            return graph.in_place_of(node)
        return None
    _, x, offset = inner
    linear = uses.sole_producer(x)
    if linear is None or type(linear.op) not in _LINEAR:
        return None
    if kind == "mul":
        if not (layer := _scaled(linear, value)):
            return None
        x = graph.emit(layer.op, layer.inputs, x.shape, x.dtype)
        graph.nodes[-1] = replace(graph.nodes[-1], layer=layer.layer)
        uses.counts[x] = 1
    graph.elementwise(
        "add", operator.add, x, Tensor.constant(offset * value if kind == "mul" else offset + value)
    )
    return graph.in_place_of(node)


def defer_factors(node: Node, uses: Uses) -> list[Node] | None:
    """(q * s) @ (k * t) = (q @ k) * (s * t), which spares a pass over each."""
    if not isinstance(node.op, MatMul) or any(x.data is not None for x in node.inputs):
        return None
    operands, factors = list(node.inputs), []
    for position, operand in enumerate(node.inputs):
        match _with_constant(uses.sole_producer(operand), uses):
            case "mul", x, value if value.size == 1 and SMALLEST_DEFERRED <= value.item() <= 1:
                operands[position] = x
                factors.append(value.item())
    if not factors:
        return None
    graph, (result,) = Builder(node.layer), node.outputs
    unscaled = graph.emit(node.op, operands, result.shape)
    graph.elementwise("mul", operator.mul, unscaled, Tensor.constant(math.prod(factors), result.dtype))
    return graph.in_place_of(node)
