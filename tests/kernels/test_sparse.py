"""The product that passes over zeros, and where it is offered."""

import random as randomness
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tvmrun
from tests.graphs import load_graph, runnable
from tests.kernels.test_arithmetic import target_for
from tests.kernels.test_templates import (
    any_image,
    any_knobs,
    any_window,
    both_targets,
    convolved,
    seeded,
    seeds,
)
from tests.models import assert_close, random, reference, save_model
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import methods
from tvmrun.kernels.convolution import METHOD_KNOBS, Convolution
from tvmrun.kernels.layout import Layout, channels_last
from tvmrun.kernels.matmul import MatMul
from tvmrun.kernels.target import TARGETS
from tvmrun.kernels.window import Window


def load_sparse(rng, target, op, x_shape, weights, shape_of, number=methods.SPARSE):
    def build(graph, x):
        return graph.emit(op, [x, Tensor.constant(weights)], shape_of(x.shape), weights.dtype.name)

    def choose(space):
        direct = {name: [0] for name in METHOD_KNOBS if name in space.choices}
        return any_knobs(rng)(replace(space, choices={**space.choices, **direct, "arithmetic": [number]}))

    model = load_graph(build, x_shape, target=target, choose=choose, bits=16)
    assert any(methods.ARITHMETICS[number].label in layer.kernel for layer in model.variant.layers)
    return model


@both_targets
@pytest.mark.parametrize(("number", "tolerance"), [(methods.SPARSE, 1e-4), (methods.SPARSE_INT16, 2e-3)])
@seeded
@seeds
def test_convolution(target, number, tolerance, seed):
    rng = randomness.Random(seed)
    window, channels, filters = any_window(rng), rng.choice([32, 72, 264]), rng.choice([5, 32, 100])
    filters += 16 * (number == methods.SPARSE_INT16)  # its panels take two vectors
    x, shape = any_image(rng, channels, window, most=9)
    x, weights = np.maximum(x - rng.choice([0, 1, 2]), 0), random(filters, channels, *window.taps)
    op = Convolution(window, 1, spread="often zero")
    model = load_sparse(
        rng, runnable(target), op, shape, weights, lambda x: [x[0], filters, *window.positions(x[2:])], number
    )
    assert_close(model(x), convolved(x, weights, window), tolerance)


@both_targets
@seeded
@seeds
def test_bytes_give_exact_sums_whatever_their_share_of_zeros(target, seed):
    rng, values = randomness.Random(seed), np.random.default_rng(seed)
    window, channels, filters = any_window(rng), rng.choice([32, 72, 264]), rng.choice([21, 48, 116])
    image, shape = any_image(rng, channels, window, most=9)
    weights = values.choice(np.int32([-255, -128, 3, 255]), (filters, channels, *window.taps))
    op = Convolution(window, 1, spread=rng.choice(["often zero", "zero or anywhere"]))

    def shape_of(x):
        return [x[0], filters, *window.positions(x[2:])]

    model = load_sparse(rng, runnable(target), op, (shape, "uint8"), weights, shape_of, methods.SPARSE_BYTES)
    for kept in (0, 0.1, 0.5, 1):
        x = values.choice(np.uint8([1, 128, 255]), image.shape) * (values.random(image.shape) < kept)
        np.testing.assert_array_equal(model(x), convolved(np.int32(x), weights, window))


@both_targets
@pytest.mark.parametrize("depth", [32, 256, 520, 2056])
def test_any_share_of_zeros_gives_the_exact_sums_and_no_nan_is_lost(target, depth):
    rng, weights = randomness.Random(depth), np.rint(random(depth, 75) * 9)
    model = load_sparse(
        rng, runnable(target), MatMul("often zero"), ("n", depth), weights, lambda x: [x[0], 75]
    )
    for rows, kept in [(1, 0.5), (29, 0), (29, 0.02), (29, 0.5), (200, 1)]:
        x = np.ceil(np.abs(random(rows, depth)) * 9) * (np.random.default_rng(0).random((rows, depth)) < kept)
        x[rows // 2, -1] = np.nan if rows > 1 else -3
        np.testing.assert_array_equal(model(x), x @ weights)


def load_rounded(target, weights):
    (depth, columns), op = weights.shape, MatMul("often zero")
    rng, number = randomness.Random(depth), methods.SPARSE_INT16
    return load_sparse(rng, target_for(target), op, ("n", depth), weights, lambda x: [x[0], columns], number)


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4", "x86-64-v4+vnni"])
@pytest.mark.parametrize(("depth", "columns"), [(32, 17), (520, 75), (2056, 130)])
def test_in_16_bits_any_share_of_zeros_is_far_more_accurate_than_bfloat16(target, depth, columns):
    model = load_rounded(target, weights := random(depth, columns))
    for rows, kept in [(1, 0.5), (29, 0), (29, 0.02), (29, 0.5), (200, 1)]:
        x = random(rows, depth) * (np.random.default_rng(0).random((rows, depth)) < kept)
        exact, coarse = x.astype("f8") @ weights, np.float32(bfloat16(x)) @ np.float32(bfloat16(weights))
        assert np.linalg.norm(model(x) - exact) <= 0.4 * np.linalg.norm(coarse - exact)


@both_targets
def test_in_16_bits_each_row_is_accurate_by_itself_and_no_sum_overflows(target):
    channels, columns = np.float32(np.logspace(-3, 3, 520)), np.float32(np.logspace(-4, 4, 75))
    signs = np.sign(random(520, 75))
    weights = signs / channels[:, None] * columns
    x = np.float32([*np.maximum(random(8, 520), 0), *signs.T, *-signs.T, *np.eye(520)])
    x[:5] *= np.float32([1e-25, 1e-6, 1e6, 1e25, 0])[:, None]
    x[5, 7], x[6, -1] = np.nan, np.inf
    x *= channels
    actual, expected = load_rounded(target, weights)(x), x.astype("f8") @ weights
    for row in {*range(len(x))} - {5, 6}:
        assert_close(actual[row] / columns, np.float32(expected[row] / columns), 2e-3)
    assert not np.isfinite(actual[5:7]).any()


@pytest.mark.parametrize(
    ("activation", "weight", "offered"),
    [
        ("h = Relu(x)", 1, True),
        ("h = Clip(x, zero, six)", 1, True),
        ("r = Relu(x)  h = Concat<axis = 0>(r, r)", 1, True),
        ("r = Relu(x)  h = Concat<axis = 0>(r, x)", 1, False),
        ("h = Sigmoid(x)", 1, False),
        ("h = Relu(x)", np.inf, False),  # zero times that is NaN
    ],
)
def test_it_is_offered_after_a_relu_to_finite_weights(tmp_path, activation, weight, offered):
    weights, x = random(128, 96), random(30, 128)
    weights[3, 4], x[:, 3] = weight, -1
    text = f"(float[30, 128] x) => (float[?, 96] y) {{ {activation}  y = MatMul(h, w) }}"
    path = save_model(tmp_path / "model.onnx", text, w=weights, zero=np.float32(0), six=np.float32(6))
    model = tvmrun.load(tvmrun.compile(path))
    assert model.variant.layers[-1].workload.endswith("rectified") == offered
    np.testing.assert_allclose(model(x), reference(path, {"x": x})[0], atol=1e-4)


@pytest.mark.parametrize("filters", [5, 16, 256])
def test_the_tuner_first_tries_each_method_whatever_the_default(filters):
    window, weights = Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)), random(filters, 512, 3, 3)
    image = Layout.dense((1, 512, 7, 7), "float32", channels_last(4))
    inputs = [image, replace(Layout.dense(weights.shape, "float32"), data=weights)]
    space = Convolution(window, 1, spread="often zero").space(inputs, TARGETS["x86-64-v3"], 1, 16)
    rivals = space.rivals()
    assert all(map(space.allows, rivals))
    direct = {knobs["arithmetic"] for knobs in rivals if not knobs["patch_rows"]}
    assert (direct >= {methods.SPARSE, methods.SPARSE_INT16}) == (filters > 8)  # their tiles are wider
    assert any(knobs["patch_rows"] for knobs in rivals)
