"""onnxruntime's operators on weights that are quantised in blocks."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import tvmrun
from tests.models import random
from tests.operators.structural import assert_agrees, build, ints, make_model


def some_bytes(*shape):
    return np.random.default_rng(len(shape)).integers(256, size=shape, dtype="uint8")


def contributed(body, inputs, dtype="float32", **weights):
    model = make_model(f"y = com.microsoft.{body}", inputs, opset=21, **weights)
    model.graph.output[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model


@pytest.mark.parametrize(
    ("bits", "zeros"), [*((bits, kind) for bits in (2, 4, 8) for kind in ("none", "packed")), (4, "floats")]
)
def test_a_product_whose_last_block_is_short(bits, zeros):
    weights = {"w": some_bytes(21, 3, 4 * bits), "s": random(21 * 3), "b": random(21)}
    if zeros != "none":
        weights["z"] = some_bytes(21 * -(-3 * bits // 8)) if zeros == "packed" else random(21, 3) + 8
    z = "z" if "z" in weights else '""'
    body = f'MatMulNBits<K = 72, N = 21, bits = {bits}, block_size = 32>(x, w, s, {z}, "", b)'
    assert_agrees(contributed(body, "float[B, S, 72] x", **weights), random(2, 5, 72))


def test_a_product_of_halves():
    weights = {"w": some_bytes(9, 2, 16), "s": np.float16(random(9, 2))}
    body = "MatMulNBits<K = 64, N = 9, bits = 4, block_size = 32>(x, w, s)"
    model = contributed(body, "float16[B, 64] x", "float16", **weights)
    assert_agrees(model, np.float16(random(3, 64)), tolerance=2e-3)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", ["", ", z"])
def test_gathering_packed_rows(bits, zeros):
    weights = {"w": some_bytes(11, 6 * bits), "s": random(11, 3), "z": some_bytes(11, -(-3 * bits // 8))}
    body = f"GatherBlockQuantized<bits = {bits}, block_size = 16>(w, x, s{zeros})"
    assert_agrees(contributed(body, "int64[B, S] x", **weights), ints([0, 10, -2], [3, 3, 7]))


@pytest.mark.parametrize(
    ("dtype", "zeros"), [(ml_dtypes.int4, ""), (ml_dtypes.uint4, ""), (ml_dtypes.int4, ", z")]
)
@pytest.mark.parametrize("axis", [0, 1])
def test_gathering_four_bit_types(dtype, zeros, axis):
    weights = {
        "w": some_bytes(11, 40).astype(dtype),
        "s": random(11, 3),
        "z": some_bytes(11, 3).astype(dtype),
    }
    weights = {name: np.swapaxes(values, 0, axis) for name, values in weights.items()}
    attributes = f"block_size = 16, gather_axis = {axis}, quantize_axis = {1 - axis}"
    model = contributed(f"GatherBlockQuantized<{attributes}>(w, x, s{zeros})", "int64[B, S] x", **weights)
    assert_agrees(model, ints([0, 10, -2], [3, 3, 7]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('MatMulNBits<K = 32, N = 4, block_size = 32>(x, w, s, "", order)', "g_idx"),
        ("MatMulNBits<K = 32, N = 4, block_size = 32, bits = 3>(x, w, s)", "bits must be"),
        ("MatMulNBits<K = 32, N = 4, block_size = 32, bits = 8>(x, w, s)", "do not fit"),
    ],
)
def test_what_would_be_misread_is_refused(body, message):
    weights = {"w": some_bytes(4, 1, 16), "s": random(4), "order": np.zeros(32, "int32")}
    with pytest.raises(tvmrun.Error, match=message):
        build(contributed(body, "float[B, 32] x", **weights))
