"""Normalisations. Scale and bias are plain arithmetic, which passes fold or fuse."""

import functools
import operator
from collections.abc import Sequence

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.frontend.node import Converter, OnnxNode
from tvmrun.compiler.frontend.operators.reductions import Axes, mean, square, total
from tvmrun.compiler.frontend.operators.slicing import pad
from tvmrun.compiler.frontend.parameters import fixed_axes, with_axis
from tvmrun.compiler.frontend.types import cast, declare, declared_type, type_name
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import math, sizes
from tvmrun.kernels.reductions import Normalize
from tvmrun.kernels.sizes import Expr
from tvmrun.kernels.tir import let, like, select


def affine(graph: Builder, x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    for label, apply, operand in (("mul", operator.mul, scale), ("add", operator.add, bias)):
        if operand is not None:
            x = graph.elementwise(label, apply, x, graph.broadcast(cast(graph, operand, x.dtype), x.shape))
    return x


def _by_channel(graph: Builder, values: Tensor, x: Tensor) -> Tensor:
    shape = [*values.shape, *[1] * (x.rank - 1 - values.rank)]
    return graph.reshape(cast(graph, values, x.dtype), shape)


def _variance(graph: Builder, x: Tensor, axes: Axes, centre: Tensor) -> Tensor:
    return mean(graph, x, axes, lambda value, by: square(let(value - by)), centre)


def _inverse_deviation(node: OnnxNode, variance: Tensor) -> Tensor:
    epsilon = node.attribute("epsilon", 1e-5)
    return node.graph.elementwise(
        "rsqrt", lambda v: math.reciprocal(math.sqrt(v + like(v, epsilon))), variance
    )


def _standardize(node: OnnxNode, x: Tensor, centre: Tensor, variance: Tensor) -> Tensor:
    inverse = _inverse_deviation(node, variance)
    return node.graph.elementwise("standardize", lambda value, by, k: (value - by) * k, x, centre, inverse)


def _batch_normalization(node: OnnxNode) -> Sequence[Tensor]:
    graph, x = node.graph, node[0]
    parameters = [_by_channel(graph, node[position], x) for position in range(1, 5)]
    scale, bias, centre, variance = parameters
    if node.attribute("training_mode"):
        return _batch_statistics(node, *parameters)
    if any(node.proto.output[1:]):
        raise node.refusal("it is in training mode; export the model for inference")
    constants = [p.data.astype("float64") for p in parameters if p.data is not None]
    if len(constants) < len(parameters):
        return [affine(graph, _standardize(node, x, centre, variance), scale, bias)]
    factor = constants[0] / (constants[3] + node.attribute("epsilon", 1e-5)) ** 0.5
    offset = constants[1] - constants[2] * factor
    return [affine(graph, x, Tensor.constant(factor, x.dtype), Tensor.constant(offset, x.dtype))]


def _batch_statistics(node: OnnxNode, scale: Tensor, bias: Tensor, *running: Tensor) -> list[Tensor]:
    graph, x, momentum = node.graph, node[0], node.attribute("momentum", 0.9)
    axes = [axis for axis in range(x.rank) if axis != 1]
    centre = mean(graph, x, axes)
    variance = _variance(graph, x, axes, centre)

    def blend(old: Expr, new: Expr) -> Expr:
        return old * like(old, momentum) + new * like(new, 1 - momentum)

    updated = (
        graph.elementwise("blend", blend, *pair) for pair in zip(running, (centre, variance), strict=True)
    )
    flat = [cast(graph, graph.reshape(values, node[3].shape), node[3].dtype) for values in updated]
    return [affine(graph, _standardize(node, x, centre, variance), scale, bias), *flat]


def normalize(graph: Builder, x: Tensor, axes: Axes, epsilon: float, centred: bool) -> Tensor:
    return graph.emit(Normalize(tuple(axes), epsilon, centred), [x], x.shape)


def _trailing_axes(node: OnnxNode) -> range:
    return range(node.axis(node.attribute("axis", -1), node[0].rank), node[0].rank)


def _layer_normalization(node: OnnxNode) -> list[Tensor]:
    graph, x, axes = node.graph, node[0], _trailing_axes(node)
    result = affine(
        graph, normalize(graph, x, axes, node.attribute("epsilon", 1e-5), True), node[1], node.optional(2)
    )
    if not any(node.proto.output[1:]):
        return [result]
    centre = mean(graph, x, axes)
    statistics = centre, _inverse_deviation(node, _variance(graph, x, axes, centre))
    return [result, *(cast(graph, value, type_name(node.attribute("stash_type", 1))) for value in statistics)]


def _rms_normalization(node: OnnxNode) -> Tensor:
    graph, scale = node.graph, node[1]
    result = normalize(graph, node[0], _trailing_axes(node), node.attribute("epsilon", 1e-5), False)
    return declare(affine(graph, cast(graph, result, scale.dtype), scale, None), declared_type(scale))


def _instance_normalization(node: OnnxNode) -> Tensor:
    graph, x = node.graph, node[0]
    result = normalize(graph, x, range(2, x.rank), node.attribute("epsilon", 1e-5), True)
    return affine(graph, result, _by_channel(graph, node[1], x), _by_channel(graph, node[2], x))


def normalize_groups(node: OnnxNode, x: Tensor, groups: int, by_channel: bool) -> Tensor:
    """With the node's epsilon, scale and bias; those two are `by_channel`, or else by group.

    Sums go channel by channel and then over each group, which keeps channels-last images in vectors.
    """
    graph, (batch, channels) = node.graph, x.shape[:2]
    graph.require(groups > 0 and channels % groups == 0, f"its channels do not divide into {groups} groups")
    grouped, spatial = [batch, groups, sizes.quotient(channels, groups)], range(2, x.rank)

    def for_channels(values: Tensor) -> Tensor:
        return graph.reshape(graph.broadcast(values, grouped), [batch, channels, *[1] * len(spatial)])

    def over_groups(values: Tensor) -> Tensor:
        return for_channels(mean(graph, graph.reshape(values, grouped), [2]))

    centre = over_groups(mean(graph, x, spatial))
    result = _standardize(node, x, centre, over_groups(_variance(graph, x, spatial, centre)))
    if by_channel:
        return affine(graph, result, _by_channel(graph, node[1], x), _by_channel(graph, node[2], x))
    return affine(graph, result, *(for_channels(graph.reshape(node[at], [groups, 1])) for at in (1, 2)))


def _group_normalization(node: OnnxNode) -> Tensor:
    return normalize_groups(node, node[0], node.attribute("num_groups"), by_channel=node.opset >= 21)


def _lp_normalization(node: OnnxNode) -> Tensor:
    graph, x, order = node.graph, node[0], node.attribute("p", 2)
    if order not in (1, 2):
        raise node.refusal(f"p must be 1 or 2, not {order}")
    norm = total(
        graph, x, [node.axis(node.attribute("axis", -1), x.rank)], square if order == 2 else math.absolute
    )
    norm = graph.elementwise("sqrt", math.sqrt, norm) if order == 2 else norm
    return graph.elementwise("normalize", lambda value, by: select(math.equal(by, 0), 0, value / by), x, norm)


def _mean_variance_normalization(node: OnnxNode) -> Tensor:
    graph, x, epsilon = node.graph, node[0], node.attribute("epsilon", 1e-9)
    axes = fixed_axes(node, node.attribute("axes", [0, 2, 3]), x.rank) or list(range(x.rank))
    centre = mean(graph, x, axes)
    spread = graph.elementwise(
        "sqrt", lambda v: math.sqrt(v) + like(v, epsilon), _variance(graph, x, axes, centre)
    )
    return graph.elementwise("standardize", lambda value, by, over: (value - by) / over, x, centre, spread)


def _lrn(node: OnnxNode) -> Tensor:
    graph, x, size = node.graph, node[0], node.attribute("size")
    alpha, beta, bias = (
        node.attribute("alpha", 1e-4),
        node.attribute("beta", 0.75),
        node.attribute("bias", 1.0),
    )
    begins, ends = (with_axis([0] * x.rank, 1, amount) for amount in ((size - 1) // 2, size // 2))
    padded = pad(graph, x, begins, ends, "constant", Tensor.constant(0, x.dtype))

    def damp(value: Expr, *near: Expr) -> Expr:
        energy = math.multiply_add(functools.reduce(operator.add, map(square, near)), alpha / size, bias)
        return value * math.exp(math.log(energy) * like(value, -beta))

    return graph.elementwise("lrn", damp, x, *(graph.slice(padded, 1, at, x.shape[1]) for at in range(size)))


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_normalization,
    "LayerNormalization": _layer_normalization,
    "RMSNormalization": _rms_normalization,
    "InstanceNormalization": _instance_normalization,
    "GroupNormalization": _group_normalization,
    "LpNormalization": _lp_normalization,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "LRN": _lrn,
}
