"""Products whose weights are stored in the few bits that the model gave them."""

import random as randomness

import ml_dtypes
import numpy as np
import pytest

import tvmrun
from tests.graphs import load_graph, runnable
from tests.kernels.test_templates import any_knobs
from tests.models import assert_close, random, save_model
from tests.operators.structural import assert_agrees, build, make_model
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import methods
from tvmrun.kernels.compact import Steps
from tvmrun.kernels.matmul import MatMul

INT4, INT8, BFLOAT16, FLOAT16 = methods.COMPACT
RANGES = {INT4: [(0, 16), (-8, 8), (0, 4)], INT8: [(0, 256), (-128, 128), (-3, 14)]}


def any_weights(rng, number, depth, columns):
    """The floats, and how they come from integers."""
    if number not in RANGES:
        narrow = ml_dtypes.bfloat16 if number == BFLOAT16 else np.float16
        sizes = np.float32(np.geomspace(1e-7, 1e4, columns))  # the least halves are subnormal
        return np.float32((random(depth, columns) * sizes).astype(narrow)), None
    values, (low, high) = np.random.default_rng(depth), rng.choice(RANGES[number])
    integers = values.integers(low, high, (depth, columns)).astype("int8" if low else "uint8")
    block = rng.choice([16, 24, 128, 1000])
    blocks = (-(-depth // block), columns)
    zeros = values.integers(low, high, blocks) if rng.random() < 0.5 else np.full(blocks, (low + high) // 2)
    scales, zeros = (x.repeat(block, 0)[:depth] for x in (random(*blocks), zeros))
    return np.float32(integers - zeros) * scales, Steps.of(integers, scales, zeros)


def product_of(weights, steps, rows, **options):
    def multiply(graph, x):
        return graph.emit(MatMul(steps=steps), [x, Tensor.constant(weights)], [x.shape[0], weights.shape[1]])

    return load_graph(multiply, (rows, len(weights)), **options)


@pytest.mark.parametrize("number", methods.COMPACT)
@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("seed", range(3))
def test_every_weight_comes_back_to_the_bit(number, target, seed):
    rng = randomness.Random(f"{number} {target} {seed}")
    depth, columns = rng.choice([32, 72, 264]), rng.choice([35, 48, 131])
    weights, steps = any_weights(rng, number, depth, columns)
    rows = [1, "n", 7][seed]
    choose = any_knobs(rng, arithmetic=number)
    model = product_of(weights, steps, rows, target=runnable(target), choose=choose)
    assert methods.ARITHMETICS[number].label in model.variant.layers[0].kernel
    picks = np.eye(depth, dtype="float32")
    for count in [1, 2, 7] if rows == "n" else [rows]:
        for start in range(depth - count + 1):
            np.testing.assert_array_equal(model(picks[start : start + count]), weights[start : start + count])


def test_a_row_alone_has_the_result_that_it_has_in_a_batch():
    weights, steps = any_weights(randomness.Random(0), INT4, 264, 131)
    model, x = product_of(weights, steps, "n"), random(9, 264)
    assert "from int4" in model.variant.layers[0].kernel
    assert_close(model(x), x @ weights, 1e-5)
    np.testing.assert_array_equal(model(x[4:5]), model(x)[4:5])


@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_one_weight_that_needs_all_its_bits_keeps_the_matrix_wide(narrow):
    weights = np.float32(random(64, 40).astype(narrow))
    weights[50, 30] = np.pi
    np.testing.assert_array_equal(
        product_of(weights, None, "n")(np.eye(64, dtype="f4")[50:51])[0], weights[50]
    )


@pytest.mark.parametrize(
    ("dtype", "steps", "attributes"),
    [("int8", (48,), "axis = 0"), ("uint8", (), "axis = 1"), ("int4", (48, 4), "axis = 1, block_size = 16")],
)
def test_weights_alone_may_be_quantised_then_turned_and_scaled(dtype, steps, attributes):
    body = f"""wide = DequantizeLinear<{attributes}>(w, s, z)  turned = Transpose(wide)
        product = MatMul(x, turned)  y = Mul(product, factor)"""
    values, info = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    w, z = (np.asarray(values.integers(info.min, info.max + 1, x)).astype(dtype) for x in ((48, 64), steps))
    model = make_model(body, "float[N, 64] x", opset=21, w=w, s=random(*steps), z=z, factor=random(48))
    assert f"from {dtype.removeprefix('u')}" in build(model).variant.layers[0].kernel
    assert_agrees(model, random(1, 64), random(11, 64))


def test_an_artifact_is_about_as_small_as_its_four_bit_model(tmp_path):
    text = """(float[N, 512] x) => (float[N, 768] y) {
        wide = DequantizeLinear<axis = 0, block_size = 32>(w, s)  y = MatMul(x, wide) }"""
    w = np.random.default_rng(0).integers(-8, 8, (512, 768)).astype("int4")
    source = save_model(tmp_path / "m.onnx", text, opset=21, w=w, s=random(16, 768))
    assert tvmrun.compile(source).stat().st_size < 1.5 * source.stat().st_size
