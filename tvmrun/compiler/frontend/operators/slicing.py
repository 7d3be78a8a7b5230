"""Operators that cut, join and pad along axes."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.frontend.node import Converter, OnnxNode
from tvmrun.compiler.frontend.parameters import by_axis, dimensions, is_from_shapes, listed, settled
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import padding, sizes, tir
from tvmrun.kernels.sizes import LARGEST_DIMENSION, Size, holds, is_static, maximum, minimum, simplify


def _concat(node: OnnxNode) -> Tensor:
    parts = [node[position] for position in range(len(node.inputs))]
    # PyTorch joins a tensor of shape [0] to tensors of any rank.
    parts = [part for part in parts if not sizes.same_shape(part.shape, [0])] or parts
    return node.graph.concat(parts, node.axis(node.attribute("axis", 1), parts[0].rank))


def split(graph: Builder, x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    lengths = [dimensions(graph, [length])[0] for length in lengths]
    graph.require_same(sum(lengths), x.shape[axis], "the parts do not add up to the axis that is split")
    starts = accumulate(lengths, initial=0)
    return [graph.slice(x, axis, start, length) for length, start in zip(lengths, starts, strict=False)]


def _split(node: OnnxNode) -> list[Tensor]:
    x, count = node[0], len(node.proto.output)
    axis = node.axis(node.attribute("axis", 0), x.rank)
    lengths = listed(node, "split", 1)
    if not lengths:
        each = sizes.ceil_divide(x.shape[axis], count)
        lengths = [each] * (count - 1) + [x.shape[axis] - each * (count - 1) if node.opset >= 18 else each]
    if len(lengths) != count:
        raise node.refusal(f"it has {len(lengths)} lengths for {count} outputs")
    return split(node.graph, x, axis, lengths)


def _clamp(value: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(value, low), high)


def _bound(value: Size, size: Size, low: Size, high: Size) -> Size:
    """A start or end counted from the front, and kept between `low` and `high`."""
    if is_static(value) and not is_static(size) and abs(value) >= (1 << 31) - 1:  # "to the end"
        return high if value > 0 else minimum(low, high)
    return _clamp(tir.select(simplify(value < 0), value + size, value), low, high)


def _slice(node: OnnxNode) -> Tensor:
    x, graph = node[0], node.graph
    starts, ends = listed(node, "starts", 1) or [], listed(node, "ends", 2) or []
    axes = listed(node, "axes", 3) or range(len(starts))
    steps = listed(node, "steps", 4) or [1] * len(starts)
    bounds = zip(
        by_axis(node, axes, starts, [0] * x.rank),
        by_axis(node, axes, ends, x.shape),
        by_axis(node, axes, steps, [1] * x.rank),
        strict=True,
    )
    for axis, (start, end, step) in enumerate(bounds):
        graph.require(step != 0, "a step is zero")
        size, step = x.shape[axis], settled(graph, _clamp(step, -LARGEST_DIMENSION, LARGEST_DIMENSION))
        back = settled(graph, tir.select(step < 0, 1, 0))
        first = settled(graph, _bound(start, size, 0, size - back))
        last = settled(graph, _bound(end, size, -back, size - back))
        span = maximum((last - first) * (1 - 2 * back), 0)
        count = settled(graph, sizes.ceil_divide(span, maximum(step, -step, 1)))
        x = graph.slice(x, axis, first, count if is_from_shapes(count) else graph.as_dimension(count), step)
    return x


def pad(
    graph: Builder, x: Tensor, begins: Sequence[Size], ends: Sequence[Size], mode: str, value: Tensor
) -> Tensor:
    """Negative amounts crop, before anything is added."""
    begins, ends = list(begins), list(ends)
    for axis in range(x.rank):
        amounts = (begins[axis], ends[axis])
        sane = (
            tir.all_of(n >= -LARGEST_DIMENSION, n <= LARGEST_DIMENSION)
            for n in amounts
            if not is_from_shapes(n)
        )
        graph.require(tir.all_of(*sane), "a pad is absurd")
        front, back = (settled(graph, maximum(-n, 0)) for n in amounts)
        # It comes off the other end's padding.
        excess = settled(graph, maximum(front + back - x.shape[axis], 0))
        graph.require(x.shape[axis] + sum(amounts) >= 0, "it crops more than there is")
        x = graph.slice(x, axis, front, dimensions(graph, [x.shape[axis] - front - back + excess])[0])
        begins[axis], ends[axis] = (settled(graph, maximum(n - excess, 0)) for n in amounts)
    added = [simplify(begin + end) for begin, end in zip(begins, ends, strict=True)]
    if all(holds(amount == 0) for amount in added):
        return x
    for size, amount in zip(x.shape, added if mode != "constant" else (), strict=False):
        graph.require(tir.any_of(size > 0, amount == 0), f"cannot pad an empty axis in {mode} mode")
    shape = dimensions(graph, [size + amount for size, amount in zip(x.shape, added, strict=True)])
    value = graph.reshape(value, [])
    if x.data is not None and value.data is not None and mode == "constant" and all(map(is_static, shape)):
        return Tensor.constant(
            np.pad(x.data, list(zip(begins, ends, strict=True)), constant_values=value.data)
        )
    op = padding.Pad(tuple(begins), tuple(ends), mode, None if value.data is None else value.data.item())
    return graph.emit(op, [x, value] if op.value is None else [x], shape)


def _pad(node: OnnxNode) -> Tensor:
    x, mode = node[0], node.attribute("mode", "constant")
    if mode not in padding.MODES:
        raise node.refusal(f"mode {mode} is not one of {', '.join(padding.MODES)}")
    amounts, axes = listed(node, "pads", 1) or [], listed(node, "axes", 3) or range(x.rank)
    begins, ends = (
        by_axis(node, axes, half, [0] * x.rank) for half in (amounts[: len(axes)], amounts[len(axes) :])
    )
    value = node.optional(2)
    if value is None or sizes.is_zero(value.size):
        value = Tensor.constant(node.attribute("value", 0), x.dtype)
    return pad(node.graph, x, begins, ends, mode, value)


def _center_crop_pad(node: OnnxNode) -> Tensor:
    x = node[0]
    shape = by_axis(
        node, node.attribute("axes", range(x.rank)), dimensions(node.graph, node.sizes(1)), x.shape
    )
    changes = [new - old for new, old in zip(shape, x.shape, strict=True)]
    begins = [simplify(tir.select(n < 0, -(-n // 2), n // 2)) for n in changes]
    ends = [change - begin for change, begin in zip(changes, begins, strict=True)]
    return pad(node.graph, x, begins, ends, "constant", Tensor.constant(0, x.dtype))


CONVERTERS: dict[str, Converter] = {
    "CenterCropPad": _center_crop_pad,
    "Concat": _concat,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
}
