"""Where a result is an enlarged image, put it in the caller's order while it is still short.

Channels are innermost until then, so the whole result would have to be transposed.
"""

from collections.abc import Sequence
from dataclasses import replace

from tvmrun.compiler.graph import Node, Tensor
from tvmrun.kernels.kernel import core_of, with_core
from tvmrun.kernels.resize import Resize
from tvmrun.kernels.sizes import estimate

LEAST_GROWTH = 2
LIKELY_SIZE = 512


def enlarge_by_rows(nodes: Sequence[Node], results: Sequence[Tensor]) -> list[Node]:
    return [new for node in nodes for new in _split(node, results)]


def _split(node: Node, results: Sequence[Tensor]) -> list[Node]:
    resize = core_of(node.op)
    if not isinstance(resize, Resize) or resize.axes.keys() != {2, 3}:
        return [node]
    (image, *operands), (result,) = node.inputs, node.outputs
    before, after = (estimate(x.shape[2], LIKELY_SIZE) for x in (image, result))
    if result not in results or result.rank != 4 or after < LEAST_GROWTH * before:
        return [node]
    wide = Tensor.variable((*image.shape[:3], result.shape[3]), image.dtype)
    heighten = replace(resize, axes={2: resize.axes[2]}, by_rows=True)
    return [
        Node(replace(resize, axes={3: resize.axes[3]}), (image,), (wide,), node.layer),
        replace(node, op=with_core(node.op, heighten), inputs=(wide, *operands)),
    ]
