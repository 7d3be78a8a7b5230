"""Apply a squeeze-and-excitation gate to the next convolution's weights, where those are the smaller.

conv(x * gate, w) = conv(x, w * gate), for one image and a gate that varies by channel only
"""

import operator
from dataclasses import replace

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.graph import Node, Uses
from tvmrun.kernels.convolution import Convolution
from tvmrun.kernels.mapping import Elementwise
from tvmrun.kernels.sizes import estimate, is_one, same
from tvmrun.kernels.views import Broadcast

LEAST_SAVING = 4  # gated weights are packed at run time, which takes a few passes over them


def move_gate(node: Node, uses: Uses) -> list[Node] | None:
    if not isinstance(node.op, Convolution) or node.op.groups > 1 or max(node.op.window.taps) > 1:
        return None
    (gated, weights), product = node.inputs, uses.sole_producer(node.inputs[0])
    if not product or not isinstance(product.op, Elementwise) or product.op.label != "mul":
        return None
    if (
        weights.data is None
        or not is_one(gated.shape[0])
        or estimate(gated.size) < LEAST_SAVING * weights.size
    ):
        return None
    for x, spread in (product.inputs, product.inputs[::-1]) if len(product.inputs) == 2 else ():
        view = uses.producers.get(spread)
        if not view or not isinstance(view.op, Broadcast) or (gate := view.inputs[0]).rank != x.rank:
            continue
        if same(gate.size, weights.shape[1]) and same(gate.shape[1], weights.shape[1]):
            graph = Builder(product.layer)
            # Filters innermost, as packing wants them.
            axes = [*range(1, weights.rank), 0]
            scaled = graph.elementwise(
                "mul", operator.mul, graph.permute(weights, axes), graph.permute(gate, axes)
            )
            filters = graph.permute(scaled, [weights.rank - 1, *range(weights.rank - 1)])
            return [*graph.nodes, replace(node, inputs=(x, filters))]
    return None
