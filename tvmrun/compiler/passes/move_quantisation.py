"""Quantisers put a conversion on each side of every reshape, slice and concatenation.

There each takes a pass over memory. Ahead of those steps it joins a kernel's epilogue, or is not needed.
"""

import operator
from collections.abc import Callable

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.graph import Node, Tensor, Uses
from tvmrun.compiler.passes.fold_requantisation import labelled, quantised_ratio
from tvmrun.kernels.views import Concat, Permute, Reshape, Slice

REACH = 100  # steps in a chain; it bounds the recursion
WIDEST_SCALE = 2.0**100  # within it and its reciprocal, n * scale / scale rounds to n


def _is_moved(node: Node | None) -> bool:
    return bool(node and isinstance(node.op, Reshape | Permute | Concat))


def _ahead(
    graph: Builder, x: Tensor, uses: Uses, convert: Callable[[Tensor], Tensor], reach: int = REACH
) -> Tensor:
    """`convert(x)`, done before the steps that only move all the elements, and for no other reader."""
    if not reach or not (node := uses.sole_producer(x)) or not _is_moved(node):
        return convert(x)
    parts = [_ahead(graph, each, uses, convert, reach - 1) for each in node.inputs]
    return graph.emit(node.op, parts, x.shape)


def _integers_of(
    graph: Builder, x: Tensor, uses: Uses, dtype: str, steps: list[object], reach: int = REACH
) -> Tensor | None:
    """Those that `x` was made from, if their zero point and scale are `steps`."""
    node = uses.producers.get(x)
    if reach and node and isinstance(node.op, Reshape | Permute | Slice):
        whole = _integers_of(graph, node.inputs[0], uses, dtype, steps, reach - 1)
        return whole and graph.emit(node.op, [whole], x.shape)
    found = labelled(node, "dequantize")
    return found[0] if found and found[0].dtype == dtype and [*map(uses.scalar, found[1:])] == steps else None


def quantise_early(node: Node, uses: Uses) -> list[Node] | None:
    ratio = quantised_ratio(node, uses)
    before = uses.producers.get(ratio[0]) if ratio else None
    if not before or not isinstance(before.op, Reshape | Permute | Slice | Concat):
        return None
    zero, scale = uses.scalar(node.inputs[1]), uses.scalar(ratio[1])
    if zero is None or scale is None or not 1 / WIDEST_SCALE < float(scale) < WIDEST_SCALE:
        return None
    graph, dtype = Builder(node.layer), node.outputs[0].dtype

    def quantise(x: Tensor) -> Tensor:
        if known := _integers_of(graph, x, uses, dtype, [zero, scale]):
            return known
        steps = graph.elementwise("div", operator.truediv, x, Tensor.constant(scale))
        return graph.emit(node.op, [steps, graph.broadcast(Tensor.constant(zero), x.shape)], x.shape, dtype)

    _ahead(graph, ratio[0], uses, quantise)
    return graph.in_place_of(node)


def dequantise_early(node: Node, uses: Uses) -> list[Node] | None:
    inputs = labelled(node, "dequantize")
    if not inputs or not _is_moved(uses.sole_producer(inputs[0])):
        return None
    graph, steps = Builder(node.layer), [uses.scalar(x) for x in inputs[1:]]
    if any(step is None for step in steps):
        return None

    def dequantise(x: Tensor) -> Tensor:
        operands = (graph.broadcast(Tensor.constant(step), x.shape) for step in steps)
        return graph.emit(node.op, [x, *operands], x.shape, node.outputs[0].dtype)

    _ahead(graph, inputs[0], uses, dequantise)
    return graph.in_place_of(node)
