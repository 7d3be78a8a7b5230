"""Go from integers to the next quantised tensor with one multiply-add for each.

    ((a - za) sa + (b - zb) sb + c) / s  =  a (sa / s) + b (sb / s) + (c - za sa - zb sb) / s

A value within rounding of half a step may go either way, as in the QLinear operators.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.graph import Node, Tensor, Uses
from tvmrun.kernels import math, tir
from tvmrun.kernels.layout import without_repeats
from tvmrun.kernels.mapping import Elementwise
from tvmrun.kernels.sizes import Expr

# Its label where it reads a product's sums. It then ends a fused group, so that they never reach memory.
OF_SUMS = "requantize"
LARGEST_OFFSET = 1 << 13  # in steps; one that cancels leaves its rounding error behind
MOST_ADDITIONS = 4


class _Sum(NamedTuple):
    terms: list[tuple[Tensor, NDArray[Any]]]  # integers and their factors
    offsets: list[NDArray[Any]]


def _constant(tensor: Tensor, uses: Uses) -> NDArray[Any] | None:
    data = uses.constant(tensor)
    return None if data is None else without_repeats(data).astype("float64")


def labelled(node: Node | None, label: str) -> tuple[Tensor, ...]:
    return node.inputs if node and isinstance(node.op, Elementwise) and node.op.label == label else ()


def quantised_ratio(node: Node, uses: Uses) -> tuple[Tensor, ...]:
    """The floats and the scale of a quantisation; nothing for another node."""
    return labelled(uses.sole_producer(node.inputs[0]), "div") if labelled(node, "quantize") else ()


def _as_sum(tensor: Tensor, uses: Uses, additions: int = MOST_ADDITIONS) -> _Sum | None:
    if (value := _constant(tensor, uses)) is not None:
        return _Sum([], [value])
    if inputs := labelled(uses.producers.get(tensor), "dequantize"):
        zero, scale = (_constant(x, uses) for x in inputs[1:])
        return None if zero is None or scale is None else _Sum([(inputs[0], scale)], [-zero * scale])
    if additions and len(inputs := labelled(uses.sole_producer(tensor), "add")) == 2:
        left, right = (_as_sum(x, uses, additions - 1) for x in inputs)
        return left and right and _Sum(left.terms + right.terms, left.offsets + right.offsets)
    return None


def fold_requantisation(node: Node, uses: Uses) -> list[Node] | None:
    if not (ratio := quantised_ratio(node, uses)):
        return None
    found, step = _as_sum(ratio[0], uses), _constant(ratio[1], uses)
    if not found or not found.terms or step is None:
        return None
    with np.errstate(all="ignore"):
        factors = [(scale / step).astype("float32") for _, scale in found.terms]
        offsets = [offset / step for offset in found.offsets]
    if not all(np.all(np.abs(x) < LARGEST_OFFSET) for x in (*factors, *offsets)):
        return None
    quantize = node.op
    assert isinstance(quantize, Elementwise)

    def apply(zero: Expr, total: Expr, *operands: Expr) -> Expr:
        for integer, factor in zip(operands[: len(factors)], operands[len(factors) :], strict=True):
            total = math.multiply_add(tir.cast(tir.cast(integer, "int32"), "float32"), factor, total)
        return quantize.apply(total, zero)

    graph, integers = Builder(node.layer), [x for x, _ in found.terms]
    label = OF_SUMS if any(x.dtype == "int32" for x in integers) else "rescale"
    offset, *constants = (Tensor.constant(x, "float32") for x in (sum(offsets), *factors))
    graph.elementwise(
        label, apply, node.inputs[1], offset, *integers, *constants, dtype=node.outputs[0].dtype
    )
    return graph.in_place_of(node)
