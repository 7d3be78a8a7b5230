"""Turn softmax(q @ k, scaled and masked in any way) @ v into one kernel."""

from tvmrun.compiler.graph import Node, Uses
from tvmrun.kernels.attention import WIDEST_VALUES, Attention
from tvmrun.kernels.kernel import core_of, with_core
from tvmrun.kernels.matmul import MatMul
from tvmrun.kernels.reductions import Softmax
from tvmrun.kernels.sizes import is_static


def fuse_attention(node: Node, uses: Uses) -> list[Node] | None:
    if not isinstance(core_of(node.op), MatMul):
        return None
    weights, values, *operands = node.inputs
    softmax = uses.sole_producer(weights)
    if not softmax or not isinstance(softmax.op, Softmax) or list(softmax.op.axes) != [weights.rank - 1]:
        return None
    scores = uses.sole_producer(softmax.inputs[0])
    if not scores or not isinstance(core_of(scores.op), MatMul) or weights.dtype != "float32":
        return None
    queries, keys = scores.inputs[:2]
    features = values.shape[-1]
    if not (queries.rank == keys.rank == values.rank and queries.dtype == "float32"):
        return None
    if not is_static(features) or not 0 < features <= WIDEST_VALUES:
        return None
    op = with_core(node.op, Attention(scores.op, softmax.op.nan_to_zero), len(scores.inputs) - 1)
    return [Node(op, (values, *scores.inputs, *operands), node.outputs, scores.layer)]
