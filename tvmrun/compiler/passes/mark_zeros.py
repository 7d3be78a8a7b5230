"""Tell a product when a ReLU has made its input, so that it may pass over the zeros."""

from collections.abc import Sequence
from dataclasses import replace

from tvmrun.compiler.graph import Node, Tensor, Uses
from tvmrun.kernels.convolution import Convolution
from tvmrun.kernels.mapping import Elementwise
from tvmrun.kernels.matmul import MatMul
from tvmrun.kernels.padding import Pad
from tvmrun.kernels.views import Concat, View


def _leaves_zeros(node: Node, uses: Uses, rectified: set[Tensor]) -> bool:
    if isinstance(node.op, View | Pad | Concat):
        return rectified.issuperset(node.inputs)
    if not isinstance(node.op, Elementwise):
        return False
    if node.op.label == "clip":  # of one side
        limit = uses.constant(node.inputs[-1])
        return node.inputs[0] in rectified or (limit is not None and not limit.any())
    return node.op.label == "relu"


def mark_zeros(nodes: Sequence[Node], results: Sequence[Tensor]) -> list[Node]:
    uses, marked = Uses(nodes, results), []
    rectified: set[Tensor] = set()
    for node in nodes:
        if _leaves_zeros(node, uses, rectified):
            rectified.update(node.outputs)
        elif isinstance(node.op, Convolution | MatMul) and node.inputs[0] in rectified:
            node = replace(node, op=replace(node.op, spread="often zero"))
        marked.append(node)
    return marked
