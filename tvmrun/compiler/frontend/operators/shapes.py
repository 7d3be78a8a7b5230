"""Operators that read a shape or give the same elements another."""

import numpy as np

from tvmrun.compiler.frontend.node import Converter, OnnxNode
from tvmrun.compiler.frontend.parameters import dimensions, fixed_axes, is_from_shapes, listed
from tvmrun.compiler.frontend.quantised import permuted
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import sizes, tir
from tvmrun.kernels.sizes import Size, is_one, is_static, product


def _shape(node: OnnxNode) -> Tensor:
    shape = node[0].shape[node.attribute("start", 0) : node.attribute("end")]
    return node.graph.from_sizes(np.fromiter(shape, object))


def _size(node: OnnxNode) -> Tensor:
    return node.graph.from_sizes(np.fromiter([node[0].size], object).reshape(()))


def reshape(node: OnnxNode) -> Tensor:
    x, graph, wanted = node[0], node.graph, node.sizes(1)
    for axis, old in enumerate([] if node.attribute("allowzero") else x.shape[: len(wanted)]):
        new = wanted[axis]
        if is_static(new) or not is_from_shapes(new):
            wanted[axis] = tir.select(new == 0, old, new)
        elif not sizes.same(new, old):
            # Choosing between the two would hide from later nodes which dimension this is.
            graph.require(tir.any_of(new != 0, old == 0), "cannot reshape an empty tensor so")
    inferred = [size == -1 if is_static(size) or not is_from_shapes(size) else False for size in wanted]
    graph.require(sum(tir.select(flag, 1, 0) for flag in inferred) <= 1, "more than one size is -1")
    given = dimensions(graph, [tir.select(flag, 1, n) for flag, n in zip(inferred, wanted, strict=True)])
    rest = sizes.cancel(x.shape, given)
    shape: list[Size] = [tir.select(flag, rest, size) for flag, size in zip(inferred, given, strict=True)]
    named = [
        n if isinstance(flag, bool) else graph.as_dimension(n)
        for flag, n in zip(inferred, shape, strict=True)
    ]
    return graph.reshape(x, named)


def _flatten(node: OnnxNode) -> Tensor:
    x, axis = node[0], node.attribute("axis", 1)
    axis = axis if axis == x.rank else node.axis(axis, x.rank)
    return node.graph.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


def _squeeze(node: OnnxNode) -> Tensor:
    x, given = node[0], listed(node, "axes", 1)
    if given:
        axes = fixed_axes(node, given, x.rank)
        node.graph.require(
            tir.all_of(*(x.shape[axis] == 1 for axis in axes)), "an axis to squeeze is not of size one"
        )
    else:
        axes = [axis for axis, size in enumerate(x.shape) if is_one(size)]
        node.graph.require(
            tir.all_of(*(size != 1 for size in x.shape if not is_static(size))),
            "Squeeze has no axes and a free size is 1, which changes the rank; fix that size with --shape",
        )
    return node.graph.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _unsqueeze(node: OnnxNode) -> Tensor:
    x, given = node[0], listed(node, "axes", 1) or []
    shape = list(x.shape)
    for axis in sorted(fixed_axes(node, given, x.rank + len(given))):
        shape.insert(axis, 1)
    return node.graph.reshape(x, shape)


def _transpose(node: OnnxNode) -> Tensor:
    x = node[0]
    axes = fixed_axes(node, node.attribute("perm", range(x.rank)[::-1]), x.rank)
    if len(axes) != x.rank:
        raise node.refusal(f"perm does not name all {x.rank} axes")
    return permuted(node.graph, x, axes)


def _expand(node: OnnxNode) -> Tensor:
    x, graph = node[0], node.graph
    wanted = dimensions(graph, node.sizes(1))
    shape = graph.common_shape(x.shape, wanted)
    graph.broadcast(graph.broadcast(Tensor.constant(False), wanted), shape)  # only for its checks
    return graph.broadcast(x, shape)


def _tile(node: OnnxNode) -> Tensor:
    x, graph = node[0], node.graph
    repeats = dimensions(graph, node.sizes(1))
    if len(repeats) != x.rank:
        raise node.refusal(f"it has {len(repeats)} repeats for {x.rank} axes")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = graph.reshape(x, [n for size in x.shape for n in (1, size)])
    repeated = graph.broadcast(spaced, dimensions(graph, [n for pair in pairs for n in pair]))
    return graph.reshape(repeated, [product(pair) for pair in pairs])


def _block_size(node: OnnxNode) -> int:
    block: int = node.attribute("blocksize")
    if node[0].rank != 4 or block < 1:
        raise node.refusal("it needs images of rank 4 and a positive block size")
    return block


def _depth_to_space(node: OnnxNode) -> Tensor:
    graph, block, (images, channels, height, width) = node.graph, _block_size(node), node[0].shape
    depth = sizes.quotient(channels, block * block)
    if node.attribute("mode") == "CRD":
        parts, axes = [depth, block, block], [0, 1, 4, 2, 5, 3]
    else:
        parts, axes = [block, block, depth], [0, 3, 4, 1, 5, 2]
    moved = graph.permute(graph.reshape(node[0], [images, *parts, height, width]), axes)
    return graph.reshape(moved, [images, depth, height * block, width * block])


def _space_to_depth(node: OnnxNode) -> Tensor:
    graph, block, (images, channels, *place) = node.graph, _block_size(node), node[0].shape
    height, width = (sizes.quotient(size, block) for size in place)
    axes = [0, 1, 3, 5, 2, 4] if node.attribute("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    moved = graph.permute(graph.reshape(node[0], [images, channels, height, block, width, block]), axes)
    return graph.reshape(moved, [images, channels * block * block, height, width])


CONVERTERS: dict[str, Converter] = {
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Reshape": reshape,
    "Shape": _shape,
    "Size": _size,
    "SpaceToDepth": _space_to_depth,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
