"""Quantised operators. Integer products are summed in int32, so they are exact."""

import operator

import ml_dtypes
import numpy as np

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.frontend.node import Converter, OnnxNode
from tvmrun.compiler.frontend.operators.convolution import convolve
from tvmrun.compiler.frontend.operators.matmul import matmul
from tvmrun.compiler.frontend.operators.reductions import reduce_extreme
from tvmrun.compiler.frontend.parameters import with_axis
from tvmrun.compiler.frontend.quantised import SIGNED_SHIFT, Quantised, Signed, combine, dequantized
from tvmrun.compiler.frontend.types import cast, declare, declared_type, type_name, wide_type
from tvmrun.compiler.frontend.window import read_window
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import math, sizes, tir
from tvmrun.kernels.sizes import Expr, is_one


def along(graph: Builder, values: Tensor, x: Tensor, axis: int) -> Tensor:
    """A scalar, or a vector set along one of x's axes. Others have been laid out already."""
    if is_one(values.size):
        return graph.reshape(values, [])
    if values.rank != 1:
        return values
    return graph.reshape(values, [x.shape[axis], *[1] * (x.rank - 1 - axis % x.rank)])


def _parameter(node: OnnxNode, position: int) -> Tensor | None:
    """A scale or zero point, for the tensor, an axis or blocks, in a shape that broadcasts to the input's."""
    graph, x, values = node.graph, node[0], node.optional(position)
    if values is None or is_one(values.size):
        return values and graph.reshape(values, [])
    axis, block = node.axis(node.attribute("axis", 1), x.rank), node.attribute("block_size", 0)
    if not block:
        return along(graph, graph.reshape(values, [values.size]), x, axis)
    return by_blocks(graph, values, x, axis, block)


def by_blocks(graph: Builder, values: Tensor, x: Tensor, axis: int, block: int) -> Tensor:
    """In x's shape, from a value for each block along an axis."""
    blocks = sizes.ceil_divide(x.shape[axis], block)
    values = graph.reshape(values, with_axis(x.shape, axis, blocks, 1))
    repeated = graph.broadcast(values, with_axis(x.shape, axis, blocks, block))
    return graph.slice(
        graph.reshape(repeated, with_axis(x.shape, axis, blocks * block)), axis, 0, x.shape[axis]
    )


def centred(graph: Builder, x: Tensor, zero: Tensor | None) -> Tensor:
    working = x.dtype if x.dtype.startswith("float") else "int32"
    zero = zero and cast(graph, zero, working)
    if isinstance(x, Signed):
        x, zero = x.unsigned, _shifted(graph, zero, working)
    value = cast(graph, x, working)
    value = value if zero is None else combine(graph, "sub", operator.sub, value, zero)
    is_bytes = x.dtype in ("int8", "uint8")
    return Quantised(value, x, zero or Tensor.constant(0, working)) if is_bytes else value


def _shifted(graph: Builder, zero: Tensor | None, dtype: str) -> Tensor:
    """The zero point of a signed tensor, for its unsigned twin."""
    shift = Tensor.constant(SIGNED_SHIFT, dtype)
    return combine(graph, "add", operator.add, zero, shift) if zero else shift


def to_integers(graph: Builder, scaled: Tensor, zero: Tensor | None, declared: str) -> Tensor:
    """Round, shift and saturate. NaN becomes the least value."""
    info, wide = ml_dtypes.iinfo(declared), wide_type(declared)  # type: ignore[no-untyped-call]
    zero = cast(graph, zero or Tensor.constant(0), scaled.dtype)
    if scaled.data is not None and zero.data is not None:
        shifted = np.fmin(np.fmax(np.rint(scaled.data) + zero.data, int(info.min)), int(info.max))
        return declare(Tensor.constant(shifted.astype(wide)), declared)
    if declared == "int8":  # the byte kernels read unsigned ones
        return Signed(graph, to_integers(graph, scaled, _shifted(graph, zero, scaled.dtype), "uint8"))

    def quantize(value: Expr, offset: Expr) -> Expr:
        # LLVM would take two instructions for a limit of exactly zero.
        low, high = (tir.like(value, limit) - offset for limit in (int(info.min) - 0.25, int(info.max)))
        return tir.cast(math.in_low_bits(math.at_most(math.at_least(low, value), high), offset), wide)

    label = "quantize" if declared == wide else "narrow"  # passes take the first to fill its type
    return declare(graph.elementwise(label, quantize, scaled, zero, dtype=wide), declared)


def _quantize(node: OnnxNode) -> Tensor:
    graph, scale, zero = node.graph, _parameter(node, 1), _parameter(node, 2)
    assert scale
    code, given = node.attribute("output_dtype"), node.optional(2)
    declared = type_name(code) if code else declared_type(given) if given else "uint8"
    precision = type_name(code) if (code := node.attribute("precision")) else "float32"
    x, scale = (declare(cast(graph, t, precision), wide_type(precision)) for t in (node[0], scale))
    scaled = cast(graph, combine(graph, "div", operator.truediv, x, scale), precision)
    if "int" in declared:
        return to_integers(graph, declare(scaled, scaled.dtype), zero, declared)
    if zero is not None and (zero.data is None or zero.data.any()):
        scaled = combine(graph, "add", operator.add, scaled, cast(graph, zero, scaled.dtype))
    return cast(graph, scaled, declared, node.attribute("saturate", 1))


def dequantize(
    graph: Builder, x: Tensor, scale: Tensor, zero: Tensor | None, declared: str = "float32"
) -> Tensor:
    integers, scale = centred(graph, x, zero), cast(graph, scale, wide_type(declared))
    value = combine(graph, "mul", operator.mul, cast(graph, integers, wide_type(declared)), scale)
    if isinstance(integers, Quantised) and declared == "float32":
        if value.data is None:
            value = dequantized(graph, integers.stored, integers.zero, scale)
        return Quantised(value, integers.stored, integers.zero, scale)
    return declare(value, declared)


def _dequantize(node: OnnxNode) -> Tensor:
    scale = _parameter(node, 1)
    assert scale
    declared = type_name(code) if (code := node.attribute("output_dtype")) else declared_type(node[1])
    return dequantize(node.graph, node[0], scale, _parameter(node, 2), declared)


def dynamic_quantize(graph: Builder, x: Tensor) -> list[Tensor]:
    low, high = (
        graph.reshape(reduce_extreme(graph, x, range(x.rank), largest), []) for largest in (False, True)
    )

    def step(least: Expr, most: Expr) -> Expr:
        span = tir.let(math.at_least(most, 0) - math.at_most(least, 0))
        return tir.select(math.equal(span, 0), 1, span / tir.like(span, 255))

    scale = graph.elementwise("scale", step, low, high)
    offset = graph.elementwise("offset", lambda least, by: math.negative(least) / by, low, scale)
    zero = to_integers(graph, offset, None, "uint8")
    return [
        to_integers(graph, graph.elementwise("div", operator.truediv, x, scale), zero, "uint8"),
        scale,
        zero,
    ]


def rescaled(graph: Builder, sums: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """By the scales of a product's operands."""
    return graph.elementwise(
        "rescale", lambda x, a, b: x * (a * b), cast(graph, sums, "float32"), left, right
    )


def dynamic_product(graph: Builder, x: Tensor, weights: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """Of floats, quantised as they come, and a quantised matrix."""
    stored, step, origin = dynamic_quantize(graph, x)
    sums = matmul(graph, centred(graph, stored, origin), centred(graph, weights, zero))
    return rescaled(graph, sums, step, scale)


def _operand(node: OnnxNode, position: int, zero_position: int, axis: int) -> Tensor:
    x, zero = node[position], node.optional(zero_position)
    return centred(node.graph, x, zero and along(node.graph, zero, x, axis))


def _convolve(node: OnnxNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    window = read_window(node, x.shape[2:], weights.shape[2:])
    return convolve(node.graph, x, weights, bias, window, node.attribute("group", 1))


# The QLinear operators become what QDQ spells out, so that both forms take the same kernels.


def _scale_and_zero(node: OnnxNode, position: int, x: Tensor, axis: int) -> tuple[Tensor, Tensor | None]:
    graph, zero = node.graph, node.optional(position + 1)
    return along(graph, cast(graph, node[position], "float32"), x, axis), zero and along(graph, zero, x, axis)


def floats(node: OnnxNode, position: int, axis: int = 0) -> Tensor:
    """The input that its scale and zero point follow."""
    return dequantize(node.graph, node[position], *_scale_and_zero(node, position + 1, node[position], axis))


def requantized(node: OnnxNode, x: Tensor, position: int, declared: str, axis: int = 0) -> Tensor:
    """By the scale at that position, and the zero point after it."""
    graph, (scale, zero) = node.graph, _scale_and_zero(node, position, x, axis)
    steps = graph.elementwise("div", operator.truediv, x, scale)
    if "int" in declared:
        return to_integers(graph, steps, zero, declared)
    return cast(graph, graph.elementwise("add", operator.add, steps, zero) if zero else steps, declared)


def _bias(node: OnnxNode, position: int, left: int, right: int) -> Tensor | None:
    """In floats. Its scale is the product of those at `left` and `right`."""
    graph, bias = node.graph, node.optional(position)
    scales = (graph.reshape(cast(graph, node[at], "float32"), [node[at].size]) for at in (left, right))
    return bias and dequantize(graph, bias, combine(graph, "mul", operator.mul, *scales), None)


def _qlinear_matmul(node: OnnxNode) -> Tensor:
    product = matmul(node.graph, floats(node, 0, -2), floats(node, 3, -1))
    return requantized(node, product, 6, declared_type(node[7]), -2)


def _qlinear_conv(node: OnnxNode) -> Tensor:
    result = _convolve(node, floats(node, 0, 1), floats(node, 3, 0), _bias(node, 8, 1, 4))
    return requantized(node, result, 6, declared_type(node[7]), 1)


CONVERTERS: dict[str, Converter] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda node: dynamic_quantize(node.graph, node[0]),
    "MatMulInteger": lambda node: matmul(node.graph, _operand(node, 0, 2, -2), _operand(node, 1, 3, -1)),
    "ConvInteger": lambda node: _convolve(node, _operand(node, 0, 2, 1), _operand(node, 1, 3, 0)),
    "QLinearMatMul": _qlinear_matmul,
    "QLinearConv": _qlinear_conv,
}
