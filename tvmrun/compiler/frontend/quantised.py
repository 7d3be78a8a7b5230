"""Tensors that remember the bytes they came from, so that a product of two can stay in integers."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import tir
from tvmrun.kernels.compact import Steps
from tvmrun.kernels.convolution import FEW_CHANNELS, Convolution
from tvmrun.kernels.layout import without_repeats
from tvmrun.kernels.matmul import MatMul
from tvmrun.kernels.methods import Spread
from tvmrun.kernels.padding import Pad
from tvmrun.kernels.sizes import Expr, Shape, is_one, is_zero, same

SIGNED_SHIFT = 128
NEAR_ZERO = 16  # a zero point, as after a ReLU or a SiLU
DEEPEST = 1 << 15  # no sum of so many products overflows


def _flipped(graph: Builder, x: Tensor, dtype: str) -> Tensor:
    """Signed bytes plus 128, or unsigned ones minus 128."""

    def flip(value: Expr) -> Expr:
        unsigned = tir.cast(value, "uint8")
        return tir.cast(unsigned ^ tir.like(unsigned, SIGNED_SHIFT), dtype)

    return graph.elementwise("flip", flip, x, dtype=dtype)


class Signed(Tensor):
    """An int8 tensor that was made from `unsigned`, which is greater by 128."""

    def __init__(self, graph: Builder, unsigned: Tensor) -> None:
        super().__init__(_flipped(graph, unsigned, "int8").expr)
        self.unsigned = unsigned


class Quantised(Tensor):
    """`(stored - zero) * scale`, where `stored` is of bytes. Without a scale it is int32."""

    def __init__(self, value: Tensor, stored: Tensor, zero: Tensor, scale: Tensor | None = None) -> None:
        super().__init__(value.expr)
        self.stored, self.zero, self.scale = stored, zero, scale


def spread_of(x: Tensor) -> Spread:
    """For an image. Rare large values set its range, unless a ReLU6 has cut them off."""
    if not isinstance(x, Quantised) or x.zero.data is None or not x.scale or x.scale.data is None:
        return "anywhere"
    zero = x.zero.data + SIGNED_SHIFT * (x.stored.dtype == "int8")
    is_cut = np.allclose(x.scale.data * (255 - zero), 6, rtol=0.01)
    if not np.any(zero):
        return "zero or anywhere" if is_cut else "often zero"
    return "anywhere" if is_cut or np.any(zero > NEAR_ZERO) else "near zero"


def dequantized(graph: Builder, integers: Tensor, zero: Tensor, scale: Tensor) -> Tensor:
    """`zero` is int32, and `scale` float32. `fold_requantisation` knows the label."""

    def apply(value: Expr, offset: Expr, factor: Expr) -> Expr:
        return tir.cast(tir.cast(value, "int32") - offset, "float32") * factor

    return graph.elementwise("dequantize", apply, integers, zero, scale, dtype="float32")


def through_bytes(graph: Builder, x: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
    """`select(x)`, which only picks elements by their order, and so may as well pick the bytes."""
    if not isinstance(x, Quantised) or not x.scale or x.scale.data is None or x.scale.rank or x.zero.rank:
        return select(x)
    if not x.scale.data > 0:
        return select(x)
    stored = select(x.stored)
    return Quantised(dequantized(graph, stored, x.zero, x.scale), stored, x.zero, x.scale)


def permuted(graph: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Quantised weights stay so."""
    result = graph.permute(x, axes)
    if not isinstance(x, Quantised) or x.data is None or x.scale is None:
        return result
    return Quantised(
        result, *(graph.permute(graph.broadcast(t, x.shape), axes) for t in (x.stored, x.zero, x.scale))
    )


def steps_of(weights: Tensor) -> Steps | None:
    if not isinstance(weights, Quantised) or weights.data is None or weights.rank != 2 or not weights.scale:
        return None
    return Steps.of(weights.stored.data, weights.scale.data, weights.zero.data)  # type: ignore[arg-type]


def combine(graph: Builder, label: str, apply: Callable[..., object], x: Tensor, y: Tensor) -> Tensor:
    """Weights stay constants, which the fast kernels need. `apply` must take arrays too."""
    if x.data is None or y.data is None:
        return graph.elementwise(label, apply, x, y)
    with np.errstate(all="ignore"):
        return Tensor.constant(apply(x.data, y.data), x.dtype)


def _unsigned(graph: Builder, x: Quantised) -> tuple[Tensor, Tensor]:
    """Unsigned bytes and their zero point."""
    stored, zero = x.stored, graph.reshape(x.zero, [])
    if stored.dtype == "uint8":
        return stored, zero
    stored = stored.unsigned if isinstance(stored, Signed) else _flipped(graph, stored, "uint8")
    return stored, combine(graph, "add", operator.add, zero, Tensor.constant(SIGNED_SHIFT, "int32"))


def _by_output(values: NDArray[Any], shape: Shape, axis: int) -> NDArray[Any] | None:
    """A vector, if `values` vary along the weights' output axis only."""
    distinct = without_repeats(np.broadcast_to(values, shape))
    return distinct.reshape(-1) if distinct.size == distinct.shape[axis] else None


def _padded_by(graph: Builder, op: Convolution, image: Tensor, zero: Tensor) -> tuple[Convolution, Tensor]:
    """A zero point that is found at run time is put round the image beforehand."""
    if zero.data is not None:
        return replace(op, padding=int(zero.data)), image
    window, none = op.window, (0,) * len(op.window.taps)
    if all(map(is_zero, (*window.begins, *window.ends))):
        return op, image
    pad = Pad((0, 0, *window.begins), (0, 0, *window.ends), value=None)
    value = graph.elementwise("cast", lambda whole: tir.cast(whole, "uint8"), zero, dtype="uint8")
    padded = graph.emit(pad, [image, value], [*image.shape[:2], *window.padded(image.shape[2:])])
    return replace(op, window=replace(window, begins=none, ends=none)), padded


def byte_product(
    graph: Builder, op: MatMul | Convolution, x: Tensor, weights: Tensor, shape: Shape
) -> Tensor | None:
    """The product on the byte kernels, if they can take it: sum((x - zero) w) = sum(x w) - zero sum(w)."""
    if not isinstance(x, Quantised) or not isinstance(weights, Quantised) or weights.data is None:
        return None
    axis, trailing = (1, []) if isinstance(op, MatMul) else (0, [1] * (len(shape) - 2))
    channels, outputs = weights.shape[1 - axis], weights.shape[axis]
    in_one_word = isinstance(op, Convolution) and channels <= 4
    in_words = in_one_word or (channels % 4 == 0 and channels >= FEW_CHANNELS)
    if not in_words or not 0 < weights.size <= DEEPEST * outputs:
        return None
    if not same(x.shape[-1 if axis else 1], channels):
        return None
    if not all(is_one(t.size) for t in (x.zero, x.scale) if t):
        return None
    factor = None
    if x.scale and weights.scale:
        assert weights.scale.data is not None
        if (scales := _by_output(weights.scale.data, weights.shape, axis)) is None:
            return None
        factor = combine(
            graph,
            "mul",
            operator.mul,
            Tensor.constant(scales.reshape(-1, *trailing)),
            graph.reshape(x.scale, []),
        )
    stored, zero = _unsigned(graph, x)
    integers = np.subtract(weights.stored.data, weights.zero.data, dtype=np.int32)  # type: ignore[arg-type]
    if isinstance(op, Convolution):
        op, stored = _padded_by(graph, replace(op, spread=spread_of(x)), stored, zero)
    sums = np.moveaxis(integers, axis, 0).reshape(outputs, -1).sum(1).reshape(-1, *trailing)
    offsets = combine(graph, "mul", operator.mul, Tensor.constant(sums, "int32"), zero)
    if in_one_word:
        integers = np.pad(integers, [(0, 0), (0, 4 - channels), *[(0, 0)] * len(trailing)])
    product = graph.emit(op, [stored, Tensor.constant(integers)], shape, "int32")
    if factor:
        return dequantized(graph, product, offsets, factor)
    return graph.elementwise("sub", operator.sub, product, offsets)
