"""Reads the shapes, axes and bounds that structural operators take, as attributes or as inputs."""

from collections.abc import Sequence

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.frontend.node import OnnxNode
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import sizes, tir
from tvmrun.kernels.sizes import Shape, Size, is_static


def listed(node: OnnxNode, name: str, position: int) -> list[Size] | None:
    """Integers that are an attribute in early opsets and an input in later ones."""
    return node.sizes(position) if node.optional(position) else node.attribute(name)


def scalar(node: OnnxNode, position: int) -> Size:
    values = node.sizes(position)
    if len(values) != 1:
        raise node.refusal(f"input {position} must have one element")
    return values[0]


def fixed_axes(node: OnnxNode, axes: Sequence[Size], rank: int) -> list[int]:
    if not all(map(is_static, axes)):
        raise node.refusal("its axes must be known when compiling; freeze them with --const")
    fixed = [node.axis(axis, rank) for axis in axes]
    if len(set(fixed)) < len(fixed):
        raise node.refusal("an axis is given twice")
    return fixed


def by_axis(node: OnnxNode, axes: Sequence[Size], values: Sequence[Size], defaults: Sequence[Size]) -> Shape:
    """`defaults`, with `values` at `axes`, which need not be known until the run."""
    result, rank = list(defaults), len(defaults)
    if len(axes) != len(values):
        raise node.refusal(f"it has {len(values)} values for {len(axes)} axes")
    for axis, value in zip(axes, values, strict=True):
        node.graph.require(tir.all_of(axis >= -rank, axis < rank), "an axis is outside the tensor")
        result = [tir.select(axis % rank == at, value, old) for at, old in enumerate(result)]
    return tuple(settled(node.graph, value) for value in result)


def is_from_shapes(size: Size) -> bool:
    """Whether a size is computed from dimensions alone, and not from a tensor's elements."""
    return all(symbol.name.startswith("dim_") for symbol in sizes.symbols(size))


def settled(graph: Builder, size: Size) -> Size:
    """Simplified; or if it comes from data, named, since the simplifier takes seconds on nests of those."""
    return sizes.simplify(size) if is_from_shapes(size) else graph.define(sizes.integer(), size)


def dimensions(graph: Builder, values: Sequence[Size]) -> Shape:
    """Check that values make a possible shape. Those that came from shapes keep their symbols."""
    shape, rough = [], tir.constant(1, "float64")  # which cannot wrap round, as the exact product can
    for value in map(sizes.simplify, values):
        if is_static(value) or not is_from_shapes(value):
            value = graph.as_dimension(value)
        graph.require(value >= 0, "a size is negative")
        shape.append(value)
        rough = rough * tir.cast(sizes.maximum(value, 1), "float64")
    graph.require(rough <= tir.constant(sizes.LARGEST_DIMENSION, "float64"), "its result's size is absurd")
    return tuple(shape)


def with_axis(shape: Sequence[Size], axis: int, *replacement: Size) -> Shape:
    """The shape or index with none, one or several entries in place of one."""
    return (*shape[:axis], *replacement, *shape[axis + 1 :])


def require_shape(graph: Builder, x: Tensor, shape: Sequence[Size], message: str) -> Tensor:
    """The tensor with the very symbols of a shape that it must have."""
    graph.require(x.rank == len(shape), message)
    for actual, wanted in zip(x.shape, shape, strict=True):
        graph.require_same(actual, wanted, message)
    return graph.reshape(x, shape)
