"""A convolution over a line runs as one over an image of one row. Keep the arithmetic after it in that shape,
so that it can be folded and fused.
"""

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.graph import Node, Tensor, Uses
from tvmrun.kernels.mapping import Elementwise
from tvmrun.kernels.sizes import same_shape
from tvmrun.kernels.views import Reshape


def _as_image(line: Tensor, uses: Uses) -> Tensor | None:
    view = uses.producers.get(line)
    if not view or not isinstance(view.op, Reshape) or line.rank != 3:
        return None
    (image,) = view.inputs
    return image if same_shape(image.shape, (*line.shape[:2], 1, line.shape[2])) else None


def sink_reshape(node: Node, uses: Uses) -> list[Node] | None:
    images = [_as_image(x, uses) for x in node.inputs]
    if not isinstance(node.op, Elementwise) or not (first := next(filter(None, images), None)):
        return None
    graph, (line,) = Builder(node.layer), node.outputs
    inputs = [image or graph.reshape(x, first.shape) for x, image in zip(node.inputs, images, strict=True)]
    graph.emit(Reshape(), [graph.emit(node.op, inputs, first.shape, line.dtype)], line.shape)
    return graph.in_place_of(node)
