"""Convolution."""

import operator

import numpy as np

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.frontend.node import Converter, OnnxNode
from tvmrun.compiler.frontend.quantised import byte_product, spread_of
from tvmrun.compiler.frontend.window import read_window
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import tir
from tvmrun.kernels.convolution import FEW_CHANNELS, Convolution
from tvmrun.kernels.depthwise import Depthwise
from tvmrun.kernels.dot_products import has_dot_products
from tvmrun.kernels.sizes import describe, is_static, product
from tvmrun.kernels.target import Target
from tvmrun.kernels.window import Window

FEW_PIXELS = 100


def convolve(
    graph: Builder, x: Tensor, weights: Tensor, bias: Tensor | None, window: Window, groups: int = 1
) -> Tensor:
    """Of floats, or of integers of 32 bits and more."""
    message = f"weights {describe(weights.shape)} in {groups} groups do not fit an input {describe(x.shape)}"
    graph.require(x.rank == weights.rank and x.dtype == weights.dtype and groups > 0, message)
    graph.require(all(map(is_static, weights.shape)), "the shape of its weights must be fixed")
    filters, depth = weights.shape[:2]
    graph.require(filters % groups == 0, message)
    channels = graph.require_same(x.shape[1], depth * groups, message)
    x = graph.reshape(x, [x.shape[0], channels, *x.shape[2:]])
    fits = (size >= span for size, span in zip(window.padded(x.shape[2:]), window.spans, strict=True))
    graph.require(tir.all_of(*fits), "its input is smaller than its kernel")
    shape = [x.shape[0], filters, *window.positions(x.shape[2:])]
    if x.rank == 3:  # as an image of one row, which the fast kernels take
        x, weights = (graph.reshape(t, [*t.shape[:2], 1, t.shape[2]]) for t in (x, weights))
        ones = ((1, *field) for field in (window.taps, window.strides, window.dilations))
        window = Window(*ones, (0, *window.begins), (0, *window.ends))  # type: ignore[call-arg]
        return graph.reshape(convolve(graph, x, weights, bias, window, groups), shape)
    if weights.data is not None and x.rank == 4 and 1 < groups == filters == channels:
        result = graph.emit(Depthwise(window), [weights, x], shape)
    elif _suits_bytes(x, weights, window, groups, graph.target) and (
        exact := byte_product(graph, Convolution(window, 1), x, weights, tuple(shape))
    ):
        result = exact
    else:
        weights, groups = _widen_groups(weights, groups, graph.target.lanes)
        result = graph.emit(Convolution(window, groups), [x, weights], shape)
    if bias is None:
        return result
    return graph.elementwise("add", operator.add, result, graph.reshape(bias, [filters, *[1] * (x.rank - 2)]))


def _suits_bytes(x: Tensor, weights: Tensor, window: Window, groups: int, target: Target) -> bool:
    """Without a dot product of bytes, a direct product of integers loses to Winograd's method on floats.

    On few pixels that gains too little to beat short sums, and a short filter can take it in integers.
    """
    pixels = product([x.shape[0], *x.shape[2:]])
    is_small = is_static(pixels) and pixels <= FEW_PIXELS and spread_of(x) in ("often zero", "near zero")
    is_direct = max(window.taps) == 1 or max(window.strides) > 1 or is_small
    is_short = max(window.taps) <= 3 and target.machine == "x86_64" and target.integer_share == 1
    gains = (is_direct or is_short) and weights.shape[1] >= FEW_CHANNELS
    return groups == 1 and (weights.dtype == "int32" or gains or has_dot_products(target))


def _widen_groups(weights: Tensor, groups: int, lanes: int) -> tuple[Tensor, int]:
    """Join groups too narrow to fill a vector into block-diagonal ones."""
    filters, depth, *taps = weights.shape
    narrow = filters // groups
    joined = max(n for n in range(1, max(lanes // max(narrow, 1), 1) + 1) if groups % n == 0)
    if weights.data is None or joined == 1:
        return weights, groups
    source = weights.data.reshape(-1, joined, narrow, depth, *taps)
    blocks = np.zeros((groups // joined, joined, narrow, joined, depth, *taps), source.dtype)
    for member in range(joined):
        blocks[:, member, :, member] = source[:, member]
    return Tensor.constant(blocks.reshape(filters, joined * depth, *taps)), groups // joined


def _conv(node: OnnxNode) -> Tensor:
    x, weights = node[0], node[1]
    window = read_window(node, x.shape[2:], weights.shape[2:])
    return convolve(node.graph, x, weights, node.optional(2), window, node.attribute("group", 1))


CONVERTERS: dict[str, Converter] = {"Conv": _conv}
