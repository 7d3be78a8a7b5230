"""Fuse a convolution with the pooling or the depthwise convolution after it, to keep its result in cache."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvmrun.compiler.graph import Node, Tensor, Uses
from tvmrun.kernels.convolution import Convolution
from tvmrun.kernels.depthwise import Depthwise
from tvmrun.kernels.kernel import core_of, with_core
from tvmrun.kernels.layout import without_repeats
from tvmrun.kernels.pooling import Pool
from tvmrun.kernels.sizes import is_zero, same_shape
from tvmrun.kernels.window import Window


def _is_plain(window: Window, size: int) -> bool:
    """Square, as long as its stride, and unpadded."""
    return (
        window.taps == window.strides == (size, size)
        and (size == 1 or window.dilations == (1, 1))
        and all(map(is_zero, (*window.begins, *window.ends)))
    )


def _convolution_before(tensor: Tensor, uses: Uses) -> tuple[Node, Convolution, Sequence[Tensor]] | None:
    """One whose epilogue varies by channel only, so that it can be applied anywhere; and those operands."""
    node = uses.sole_producer(tensor)
    if not node or not isinstance(core := core_of(node.op), Convolution) or core.pooled:
        return None
    operands = [uses.constant(operand) for operand in node.inputs[2:]]
    compact = [without_repeats(data) for data in operands if data is not None]
    if len(compact) < len(operands) or any(data.size != data.shape[1] for data in compact):
        return None
    return (
        node,
        core,
        [Tensor.constant(np.broadcast_to(data, (1, tensor.shape[1], *data.shape[2:]))) for data in compact],
    )


def fuse_pooling(node: Node, uses: Uses) -> list[Node] | None:
    pool = node.op
    if not isinstance(pool, Pool) or pool.kind != "max" or not _is_plain(pool.window, 2):
        return None
    found = _convolution_before(node.inputs[0], uses)
    if not found or not same_shape(
        node.outputs[0].shape[2:], pool.window.positions(node.inputs[0].shape[2:])
    ):
        return None
    before, convolution, operands = found
    if max(convolution.window.dilations) > 1:  # a Winograd patch's outputs are then not neighbours
        return None
    op = with_core(before.op, replace(convolution, pooled=True))
    return [Node(op, (*before.inputs[:2], *operands), node.outputs, before.layer)]


def fuse_expansion(node: Node, uses: Uses) -> list[Node] | None:
    depthwise = core_of(node.op)
    if not isinstance(depthwise, Depthwise) or not (found := _convolution_before(node.inputs[1], uses)):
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
    return [
        Node(op, (node.inputs[0], image, weights, *operands, *node.inputs[2:]), node.outputs, before.layer)
    ]
