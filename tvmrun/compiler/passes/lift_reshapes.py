"""Models flatten a product's rows or batches, and split them again before the next step.

Splitting axes moves no data, so do it before the product. What follows can then be folded and fused.
"""

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.graph import Node, Tensor, Uses
from tvmrun.kernels.mapping import Elementwise
from tvmrun.kernels.matmul import MatMul
from tvmrun.kernels.sizes import Shape, same_shape
from tvmrun.kernels.views import Reshape, only_splits

FARTHEST = 8  # steps between the product and the reshape


def _made_as(graph: Builder, x: Tensor, shape: Shape, uses: Uses, steps: int = 0) -> Tensor | None:
    """Compute `x` again in that shape, if it comes from a product or from a tensor of that shape."""
    if steps > FARTHEST or not (node := uses.sole_producer(x)):
        return None
    if isinstance(node.op, Reshape):
        (source,) = node.inputs
        if same_shape(source.shape, shape) and uses.counts[source] == 1:
            return source
        return _made_as(graph, source, shape, uses, steps + 1)
    if not only_splits(x.shape, shape):
        return None
    if isinstance(node.op, MatMul):
        left, right = node.inputs
        kept = 1 if right.rank == 2 else 2
        if not same_shape(x.shape[-kept:], shape[-kept:]) or (kept == 2 and left.rank != right.rank):
            return None
        inputs = [graph.reshape(left, (*shape[:-1], left.shape[-1]))]
        inputs.append(right if kept == 1 else graph.reshape(right, (*shape[:-2], *right.shape[-2:])))
    elif isinstance(node.op, Elementwise):
        made = {each: _made_as(graph, each, shape, uses, steps + 1) for each in dict.fromkeys(node.inputs)}
        if not any(made.values()):
            return None
        inputs = [made[each] or graph.reshape(each, shape) for each in node.inputs]
    else:
        return None
    graph.layer = node.layer
    uses.counts[result := graph.emit(node.op, inputs, shape, x.dtype)] = 1
    return result


def lift_reshape(node: Node, uses: Uses) -> list[Node] | None:
    graph = Builder()
    if not isinstance(node.op, Reshape) or not _made_as(graph, node.inputs[0], node.outputs[0].shape, uses):
        return None
    return graph.in_place_of(node) if graph.nodes else None
