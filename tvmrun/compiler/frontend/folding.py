"""Computes, while compiling, the nodes whose inputs are all constant."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from tvmrun.compiler.frontend.node import OnnxNode
from tvmrun.compiler.frontend.operators import noise
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels.sizes import is_static

# A result may be this large, or a few times the size of its inputs; a larger one is made at run time.
ALWAYS_FOLDED = 1 << 20
GROWTH = 4

# onnx.reference takes minutes over these, or differs from onnxruntime, or would freeze their noise.
_LEFT_TO_KERNELS = {
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "DeformConv", "Col2Im", "LRN"),
    *("MaxPool", "AveragePool", "LpPool", "MaxUnpool", "GlobalMaxPool", "RoiAlign", "MaxRoiPool"),
    *("Resize", "Upsample", "GridSample", "NonMaxSuppression", "RNN", "GRU", "LSTM", "DFT", "STFT"),
    *("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "BatchNormalization", "Dropout", "OneHot"),
    *("Cast", "CastLike", "BitCast", "QuantizeLinear", "DequantizeLinear", "If", "Loop", "Scan"),
    *noise.CONVERTERS,
}


def _distinct_elements(data: NDArray[Any]) -> int:
    return int(np.prod([size for size, stride in zip(data.shape, data.strides, strict=True) if stride]))


def _evaluate(node: OnnxNode, feed: dict[str, Any]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    def untyped(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
        return [onnx.helper.make_empty_tensor_value_info(name) for name in names if name]

    graph = onnx.helper.make_graph([node.proto], "fold", untyped(list(feed)), untyped(node.proto.output))
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return list(ReferenceEvaluator(graph, opsets={"": node.opset}).run(None, feed))


def fold(node: OnnxNode, results: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Constants in place of the converter's `results`, where they can be had."""
    feed = {name: x.data for name, x in zip(node.proto.input, node.inputs, strict=True) if x is not None}
    wanted = {
        at: x for at, (name, x) in enumerate(zip(node.proto.output, results, strict=False)) if name and x
    }
    arrays = [data for data in feed.values() if data is not None]
    if len(arrays) < len(feed) or node.proto.op_type in _LEFT_TO_KERNELS:
        return results
    room = max(ALWAYS_FOLDED, GROWTH * sum(map(_distinct_elements, arrays)))
    too_large = any(is_static(x.size) and x.size > room for x in wanted.values())
    if too_large or all(x.data is not None for x in wanted.values()):
        return results
    if any(not is_static(x.size) for x in wanted.values()) and sum(a.size for a in arrays) > room:
        return results
    try:
        values = _evaluate(node, feed)
    except Exception:  # The kernel computes it instead, or names what is wrong with the values.
        return results
    folded = list(results)
    for (at, x), value in zip(wanted.items(), values, strict=False):
        pairs = zip(x.shape, np.shape(value), strict=False)
        if np.ndim(value) == x.rank and all(not is_static(size) or size == found for size, found in pairs):
            folded[at] = Tensor.constant(value, x.dtype)
    return folded
