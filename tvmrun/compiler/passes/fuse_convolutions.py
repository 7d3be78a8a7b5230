"""Fuse a convolution with the pooling or the depthwise convolution after it, to keep its result in cache."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.graph import Node, Tensor, Uses
from tvmrun.kernels.convolution import Convolution
from tvmrun.kernels.depthwise import Depthwise
from tvmrun.kernels.kernel import core_of, with_core
from tvmrun.kernels.layout import without_repeats
from tvmrun.kernels.pooling import Pool
from tvmrun.kernels.sizes import is_one, is_zero, same_shape
from tvmrun.kernels.views import Broadcast
from tvmrun.kernels.window import Window


def _is_plain(window: Window, size: int) -> bool:
    """Square, as long as its stride, and unpadded."""
    return (
        window.taps == window.strides == (size, size)
        and (size == 1 or window.dilations == (1, 1))
        and all(map(is_zero, (*window.begins, *window.ends)))
    )


def _by_channel(graph: Builder, operand: Tensor, uses: Uses) -> Tensor | None:
    """An operand for one pixel, if it is the same for all."""
    shape = (1, operand.shape[1], *[1] * (operand.rank - 2))
    if (data := uses.constant(operand)) is not None:
        data = without_repeats(data)
        return Tensor.constant(np.broadcast_to(data, shape)) if data.size == data.shape[1] else None
    view = uses.producers.get(operand)
    is_scalar = view and isinstance(view.op, Broadcast) and is_one(view.inputs[0].size)
    return graph.broadcast(view.inputs[0], shape) if view and is_scalar else None


def _convolution_before(
    graph: Builder, tensor: Tensor, uses: Uses
) -> tuple[Node, Convolution, Sequence[Tensor]] | None:
    """One whose epilogue varies by channel only, so that it can be applied anywhere; and those operands."""
    node = uses.sole_producer(tensor)
    if not node or not isinstance(core := core_of(node.op), Convolution) or core.pooled:
        return None
    operands = [_by_channel(graph, operand, uses) for operand in node.inputs[2:]]
    return (node, core, list(filter(None, operands))) if all(operands) else None


def fuse_pooling(node: Node, uses: Uses) -> list[Node] | None:
    pool = node.op
    if not isinstance(pool, Pool) or pool.kind != "max" or not _is_plain(pool.window, 2):
        return None
    found = _convolution_before(graph := Builder(), node.inputs[0], uses)
    if not found or not same_shape(
        node.outputs[0].shape[2:], pool.window.positions(node.inputs[0].shape[2:])
    ):
        return None
    before, convolution, operands = found
    if max(convolution.window.dilations) > 1:  # a Winograd patch's outputs are then not neighbours
        return None
    op = with_core(before.op, replace(convolution, pooled=True))
    return [*graph.nodes, Node(op, (*before.inputs[:2], *operands), node.outputs, before.layer)]


def fuse_expansion(node: Node, uses: Uses) -> list[Node] | None:
    depthwise, graph = core_of(node.op), Builder()
    if not isinstance(depthwise, Depthwise) or not (
        found := _convolution_before(graph, node.inputs[1], uses)
    ):
        return None
    before, convolution, operands = found
    image, weights = before.inputs[:2]
    if not _is_plain(convolution.window, 1) or convolution.groups > 1 or weights.data is None:
        return None
    if image.dtype == "uint8" and image.shape[1] <= 4:  # they must be copied into words first
        return None
    if weights.shape[0] < 2 * image.shape[1]:  # too little is saved to pay for computing the overlap twice
        return None
    op = with_core(node.op, replace(depthwise, expansion=before.op), len(operands) + 1)
    inputs = (node.inputs[0], image, weights, *operands, *node.inputs[2:])
    return [*graph.nodes, Node(op, inputs, node.outputs, before.layer)]
