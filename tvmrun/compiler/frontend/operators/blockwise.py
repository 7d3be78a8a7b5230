"""onnxruntime's operators on weights of a few bits, with a scale for each block. They compute in floats."""

import numpy as np

from tvmrun.compiler.frontend.node import Converter, OnnxNode
from tvmrun.compiler.frontend.operators.contributed import plus
from tvmrun.compiler.frontend.operators.gathering import gather
from tvmrun.compiler.frontend.operators.matmul import matmul
from tvmrun.compiler.frontend.operators.quantization import by_blocks, dequantize
from tvmrun.compiler.frontend.quantised import permuted
from tvmrun.compiler.frontend.types import cast, declared_type
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels.sizes import Shape, ceil_divide


def _is_packed(x: Tensor) -> bool:
    return declared_type(x) == "uint8"


def _bits(node: OnnxNode) -> int:
    if (bits := node.attribute("bits", 4)) not in (2, 4, 8):
        raise node.refusal(f"bits must be 2, 4 or 8, not {bits}")
    return int(bits)


def _unpacked(node: OnnxNode, x: Tensor, shape: Shape) -> Tensor:
    """A byte holds its first value lowest, and each row starts a new one."""
    if not _is_packed(x):
        return node.graph.reshape(x, shape)
    if x.data is None:
        raise node.refusal("its weights and zero points must be constants")
    bits = _bits(node)
    values = ((x.data[..., None] >> np.arange(0, 8, bits, dtype="uint8")) & ((1 << bits) - 1)).reshape(
        *shape[:-1], -1
    )
    node.graph.require(values.shape[-1] >= shape[-1], "its weights or zero points do not fit its attributes")
    return Tensor.constant(values[..., : shape[-1]])


def _parts(node: OnnxNode, position: int, shape: Shape, blocks: Shape) -> list[Tensor]:
    """The weights at that position, their scales and their zero points."""
    weights, zeros = node[position], node.optional(3)
    middle = Tensor.constant(1 << (_bits(node) - 1) if _is_packed(weights) else 0, weights.dtype)
    return [
        _unpacked(node, weights, shape),
        node.graph.reshape(node[2], blocks),
        _unpacked(node, zeros, blocks) if zeros else node.graph.broadcast(middle, blocks),
    ]


def _floats(node: OnnxNode, parts: list[Tensor], axis: int, block: int, declared: str = "float32") -> Tensor:
    weights, *by_block = parts
    scales, zeros = (by_blocks(node.graph, x, weights, axis, block) for x in by_block)
    if zeros.dtype.startswith("float"):  # they need not be whole
        weights = cast(node.graph, weights, scales.dtype)
    return dequantize(node.graph, weights, scales, zeros, declared)


def _product(node: OnnxNode) -> Tensor:
    columns, depth, block = map(node.attribute, ("N", "K", "block_size"))
    if node.optional(4) or node.attribute("weight_prepacked"):
        raise node.refusal("g_idx and weights that are packed for a GPU are not supported")
    weights = _floats(node, _parts(node, 1, (columns, depth), (columns, ceil_divide(depth, block))), 1, block)
    return plus(node, matmul(node.graph, node[0], permuted(node.graph, weights, (1, 0))), 5)


def _gather(node: OnnxNode) -> Tensor:
    table, indices = node[0], node[1]
    axis, blocked = (
        node.axis(node.attribute(f"{x}_axis", at), table.rank) for at, x in enumerate(("gather", "quantize"))
    )
    if axis == blocked:
        raise node.refusal("it cannot gather along the axis of its blocks")
    shape = (*table.shape[:-1], table.shape[-1] * (8 // _bits(node) if _is_packed(table) else 1))
    parts = [gather(node.graph, x, indices, axis) for x in _parts(node, 0, shape, node[2].shape)]
    block = node.attribute("block_size", 128) or shape[blocked]
    return _floats(
        node, parts, blocked + (indices.rank - 1) * (blocked > axis), block, declared_type(node[2])
    )


CONVERTERS: dict[str, Converter] = {
    "com.microsoft.MatMulNBits": _product,
    "com.microsoft.GatherBlockQuantized": _gather,
}
