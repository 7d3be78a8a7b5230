"""Element-by-element arithmetic, comparisons and logic."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from tvmrun.compiler.frontend.node import Converter, OnnxNode
from tvmrun.compiler.frontend.types import cast
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import math, tir
from tvmrun.kernels.sizes import Expr
from tvmrun.kernels.tir import like, select

LARGEST_UNROLLED_POWER = 16


def elementwise(apply: Callable[..., Expr], dtype: str | None = None) -> Converter:
    """The operator that is `apply` of its inputs, which have one type."""

    def convert(node: OnnxNode) -> Tensor:
        return node.graph.elementwise(node.proto.op_type.lower(), apply, *_operands(node), dtype=dtype)

    return convert


def _operands(node: OnnxNode, first: int = 0) -> list[Tensor]:
    inputs = [node[position] for position in range(first, len(node.inputs))]
    if len(types := {x.dtype for x in inputs}) > 1:
        raise node.refusal(f"its inputs must have one type, but are {' and '.join(sorted(types))}")
    return inputs


def _variadic(label: str, combine: Callable[[Expr, Expr], Expr]) -> Callable[[OnnxNode], Tensor]:
    return lambda node: functools.reduce(
        functools.partial(node.graph.elementwise, label, combine), _operands(node)
    )


_sum = _variadic("add", math.add)


def _mean(node: OnnxNode) -> Tensor:
    count = Tensor.constant(len(node.inputs), node[0].dtype)
    return node.graph.elementwise("div", math.divide, _sum(node), count)


def _mod(node: OnnxNode) -> Tensor:
    return node.graph.elementwise(
        "mod", math.remainder if node.attribute("fmod", 0) else math.modulo, *_operands(node)
    )


def _pow(node: OnnxNode) -> Tensor:
    graph, base, exponent = node.graph, node[0], node[1]
    floating = base.dtype.startswith("float")
    power = float(exponent.data.item()) if exponent.data is not None and exponent.data.size == 1 else 0.0

    def unrolled(x: Expr, _: Expr) -> Expr:
        result = math.sqrt(x) if abs(power) == 0.5 else math.whole_power(x, int(abs(power)))
        return result if power > 0 else math.reciprocal(result)

    whole = power.is_integer() and 0 < abs(power) <= LARGEST_UNROLLED_POWER
    if (whole or abs(power) == 0.5) if floating else (whole and power > 0):
        return graph.elementwise("pow", unrolled, base, exponent)
    working = base.dtype if floating and exponent.dtype == base.dtype else "float64"
    operands = (cast(graph, x, working) for x in (base, exponent))
    return cast(graph, graph.elementwise("pow", functools.partial(tir.libm, "pow"), *operands), base.dtype)


def _sign(x: Expr) -> Expr:
    return select(x > like(x, 0), 1, select(x < like(x, 0), math.negative(like(x, 1)), x))


def _shift(node: OnnxNode) -> Tensor:
    dtype, left = np.dtype(node[0].dtype), node.attribute("direction") == "LEFT"

    def shift(x: Expr, count: Expr) -> Expr:
        last = like(x, 8 * dtype.itemsize - 1)
        inside = tir.let(tir.all_of(count >= like(x, 0), count <= last))
        count = select(inside, count, last)
        shifted = x << count if left else x >> count
        return shifted if dtype.kind == "i" and not left else select(inside, shifted, 0)

    return node.graph.elementwise("shift", shift, *_operands(node))


def _is_inf(node: OnnxNode) -> Tensor:
    signs = [
        sign for sign, side in ((1, "positive"), (-1, "negative")) if node.attribute(f"detect_{side}", 1)
    ]

    def detect(x: Expr) -> Expr:
        return tir.spread(tir.any_of(*(math.equal(x, sign * np.inf) for sign in signs)), tir.lanes_of(x))

    return node.graph.elementwise("isinf", detect, node[0], dtype="bool")


def _where(node: OnnxNode) -> Tensor:
    return node.graph.elementwise("where", select, node[0], *_operands(node, 1), dtype=node[1].dtype)


def _rounding(name: str) -> Converter:
    return elementwise(lambda x: tir.intrinsic(name, x) if math.is_float(x) else x)


def _erf(x: Expr) -> Expr:
    return math.erf(x) if math.is_float(x) else tir.cast(math.erf(tir.cast(x, "float64")), tir.dtype_of(x))


_FROM_C = ["Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"]

CONVERTERS: dict[str, Converter] = {
    "Add": elementwise(math.add),
    "Sub": elementwise(math.subtract),
    "Mul": elementwise(math.multiply),
    "Div": elementwise(math.divide),
    "Mod": _mod,
    "Pow": _pow,
    "Sum": _sum,
    "Mean": _mean,
    "Max": _variadic("max", math.maximum),
    "Min": _variadic("min", math.minimum),
    "Neg": elementwise(math.negative),
    "Abs": elementwise(math.absolute),
    "Sign": elementwise(_sign),
    "Floor": _rounding("floor"),
    "Ceil": _rounding("ceil"),
    "Round": _rounding("nearbyint"),
    "Reciprocal": elementwise(math.reciprocal),
    "Sqrt": elementwise(math.sqrt),
    "Sin": elementwise(math.sin),
    "Cos": elementwise(math.cos),
    "Exp": elementwise(math.exp),
    "Expm1": elementwise(math.expm1),
    "Log": elementwise(math.log),
    "Log1p": elementwise(math.log1p),
    "Erf": elementwise(_erf),
    **{name: elementwise(functools.partial(tir.libm, name.lower())) for name in _FROM_C},
    "Equal": elementwise(math.equal, "bool"),
    "Less": elementwise(operator.lt, "bool"),
    "LessOrEqual": elementwise(operator.le, "bool"),
    "Greater": elementwise(operator.gt, "bool"),
    "GreaterOrEqual": elementwise(operator.ge, "bool"),
    "IsNaN": elementwise(math.is_nan, "bool"),
    "IsInf": _is_inf,
    "Not": elementwise(tir.negate),
    "And": elementwise(tir.all_of),
    "Or": elementwise(tir.any_of),
    "Xor": elementwise(lambda x, y: tir.negate(math.equal(x, y))),
    "Where": _where,
    "BitwiseNot": elementwise(operator.invert),
    "BitwiseAnd": elementwise(operator.and_),
    "BitwiseOr": elementwise(operator.or_),
    "BitwiseXor": elementwise(operator.xor),
    "BitShift": _shift,
}
