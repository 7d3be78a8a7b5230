"""The paired and the integer products, on inputs chosen to upset their scaling."""

import dataclasses
import functools
import operator
import random as randomness

import ml_dtypes
import numpy as np
import pytest

from tests.graphs import load_graph, runnable
from tests.kernels.test_templates import any_knobs, any_window, convolved
from tests.models import assert_close, random
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import methods, winograd_tiling
from tvmrun.kernels.convolution import Convolution
from tvmrun.kernels.matmul import MatMul
from tvmrun.kernels.runs import Runs
from tvmrun.kernels.target import TARGETS, for_integers, host_target
from tvmrun.kernels.window import Window

IN_16_BITS = [methods.INT16, methods.PAIRED_INT16, methods.ALL_PAIRED_INT16, methods.STRASSEN]
TOLERANCES = {
    methods.PAIRED: 2e-5,
    **dict.fromkeys(IN_16_BITS, 2e-3),
    methods.INT8: 4e-2,
    methods.SHORT_INT8: 4e-2,
}
each_arithmetic = pytest.mark.parametrize(("number", "tolerance"), TOLERANCES.items())
both_targets = pytest.mark.parametrize(
    "target", ["x86-64-v3", "x86-64-v4", "x86-64-v3+vnni", "x86-64-v4+vnni"]
)


def target_for(name, number=methods.PLAIN):
    base = name.removesuffix("+vnni")
    target = runnable(base) if base == name else for_integers(TARGETS[base])
    if not target.extensions and base != name:
        pytest.skip("it has no dot product of bytes")
    if number == methods.ALL_PAIRED_INT16:
        return dataclasses.replace(target, integer_share=0.5)
    if number in (methods.SHORT_INT8, methods.STRASSEN):
        return dataclasses.replace(target, extensions=())
    return target


@pytest.fixture(autouse=True)
def offer_what_vnni_takes(monkeypatch):
    """Without VNNI, they run in plain instructions."""
    available = methods.available

    def more(*arguments):
        found = available(*arguments)
        twins = {methods.SHORT_INT8: methods.INT8, methods.INT16: methods.PAIRED_INT16}
        return (*found, *(twins[number] for number in found if number in twins))

    monkeypatch.setattr(methods, "available", more)
    monkeypatch.setattr(methods, "LEAST_FOR_STRASSEN", 0)


def multiply(x, weights, number, target):
    def build(graph, x):
        op = MatMul()
        return graph.emit(op, [x, Tensor.constant(weights)], [x.shape[0], weights.shape[1]])

    choose = any_knobs(randomness.Random(number), arithmetic=number)
    shape = x.shape if number == methods.STRASSEN else ("n", len(weights))
    model = load_graph(build, shape, target=target_for(target, number), choose=choose, bits=8)
    assert methods.ARITHMETICS[number].label in model.variant.layers[0].kernel
    return model(x)


@both_targets
@each_arithmetic
@pytest.mark.parametrize("depth", [68, 1540])
def test_every_row_and_column_is_accurate_at_any_scale(target, number, tolerance, depth):
    channels, columns = np.float32(np.logspace(-3, 3, depth)), np.float32(np.logspace(-4, 4, 75))
    weights = random(depth, 75) / channels[:, None] * columns
    x = random(12, depth)
    x[1] = np.abs(x[1]) + 3
    x[2, [0, depth // 3, depth // 4]] = 1e4  # outliers that are paired with each other
    x[3:9] *= np.float32([1e-25, 1e-6, 1e6, 1e18, 1e25, 0])[:, None]
    x[9, 5], x[10, 7] = np.nan, np.inf
    x *= channels
    actual, expected = multiply(x, weights, number, target), x.astype("f8") @ weights
    for row in (*range(9), 11):
        assert_close(actual[row] / columns, np.float32(expected[row] / columns), tolerance)
    assert not np.isfinite(actual[9:11]).any()


@both_targets
@pytest.mark.parametrize("number", IN_16_BITS)
def test_int16_sums_cannot_overflow(target, number):
    weights = np.sign(random(4096, 32))
    x = np.ascontiguousarray(weights.T)
    assert_close(multiply(x, weights, number, target), x @ weights, 2e-3)
    # One input at a time takes its largest value, beside every weight.
    weights, x = random(68, 75) ** 3, np.float32([*np.eye(68), *-np.eye(68)])
    assert_close(multiply(x, weights, number, target), x @ weights, 2e-3)


@both_targets
@pytest.mark.parametrize("depth", [64, 1000])
def test_short_runs_of_floats_cannot_overflow(target, depth):
    """Each row follows one column, so its sums are as large as their lengths allow."""
    weights = np.sign(random(depth, 16))
    weights[:, :8] *= np.abs(random(depth, 8))
    x = np.float32([*weights.T, *-weights.T])
    assert_close(multiply(x, weights, methods.SHORT_INT8, target), x @ weights, 4e-2)


WINDOW, IMAGE, FILTERS = (
    Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)),
    random(2, 76, 9, 11),
    random(37, 76, 3, 3),
)


def convolve(target, number, rows, columns):
    """In patches of that size, or directly if it is zero."""

    def build(graph, image):
        return graph.emit(Convolution(WINDOW, 1), [image, Tensor.constant(FILTERS)], [2, 37, 9, 11])

    choose = any_knobs(randomness.Random(rows), arithmetic=number, patch_rows=rows, patch_columns=columns)
    model = load_graph(build, IMAGE.shape, target=target_for(target, number), choose=choose, bits=8)
    assert methods.ARITHMETICS[number].label in "".join(layer.kernel for layer in model.variant.layers)
    return model(IMAGE)


@both_targets
@each_arithmetic
@pytest.mark.parametrize("patch", [0, 2, 4])
def test_convolution(target, number, tolerance, patch):
    patch *= number in winograd_tiling.MOST_POINTS
    assert_close(convolve(target, number, patch, patch), convolved(IMAGE, FILTERS, WINDOW), tolerance)


@pytest.mark.parametrize(("number", "patch"), [(methods.INT16, (5, 5)), (methods.ALL_PAIRED_INT16, (4, 6))])
def test_the_largest_patches_in_16_bits_are_as_accurate_as_bfloat16(number, patch):
    rounded = (np.float32(x.astype(ml_dtypes.bfloat16)) for x in (IMAGE, FILTERS))
    exact = convolved(IMAGE, FILTERS, WINDOW)
    assert np.std(convolve("x86-64-v3", number, *patch) - exact) < np.std(convolved(*rounded, WINDOW) - exact)


def test_in_strassens_method_no_bit_of_a_row_depends_on_its_neighbour():
    """The low bits of this NaN would be the largest integer."""
    x, weights, nan = random(8, 200), random(200, 40), np.uint32(0x7FC07FFF).view("f4")
    beside_others = x.copy()
    beside_others[[0, 3, 4, 7]] *= np.float32([[1e30], [nan], [-3], [np.inf]])
    first, second = (multiply(each, weights, methods.STRASSEN, "x86-64-v3") for each in (x, beside_others))
    np.testing.assert_array_equal(first[[1, 2, 5, 6]], second[[1, 2, 5, 6]])


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("seed", range(4))
def test_strassens_method_adds_a_residual_once_to_each_of_an_odd_number_of_rows(target, seed):
    rng, window = randomness.Random(seed), Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
    x = random(1, rng.choice([84, 100, 136]), rng.choice([1, 3, 7]), rng.choice([1, 5, 9]))
    weights = random(x.shape[1], x.shape[1], 1, 1) / 10

    def build(graph, image):
        chain = [image]
        for step in range(4):
            y = graph.emit(Convolution(window, 1), [chain[-1], Tensor.constant(weights)], x.shape)
            chain.append(graph.elementwise("add", operator.add, y, chain[1]) if step == 2 else y)
        return chain[-1]

    choose = any_knobs(rng, arithmetic=methods.STRASSEN, patch_rows=0, patch_columns=0)
    model = load_graph(build, x.shape, target=target_for(target), choose=choose, bits=16)
    assert sum("Strassen" in layer.kernel for layer in model.variant.layers) == 4
    apply = functools.partial(convolved, weights=weights, window=window)
    assert_close(model(x), apply(apply(apply(apply(x))) + apply(x)), 2e-3)


@pytest.mark.parametrize(
    "matrix", [np.eye(64), np.tril(np.ones((64, 64))), np.kron(np.eye(2), random(32, 32))]
)
def test_selections_and_masks_keep_plain_arithmetic(matrix):
    assert methods.available("float32", np.float32(matrix), 64, host_target(), 8) == (methods.PLAIN,)


@both_targets
@pytest.mark.parametrize("seed", range(6))
def test_products_of_bytes_are_exact(target, seed):
    """Extreme values would show a sum of pairs that saturates."""
    rng, values = randomness.Random(seed), np.random.default_rng(seed)
    window, channels, padding = any_window(rng), rng.choice([8, 20, 64]), rng.choice([0, 131])
    x = values.choice(np.uint8([0, 7, 255, 255]), (2, channels, *(span + 6 for span in window.spans)))
    extremes = [-128, 3, 127, 127] if seed % 2 else [-255, 3, 255]
    weights = values.choice(np.int32(extremes), (rng.choice([5, 70]), channels, *window.taps))
    expected = (
        convolved(np.int32(x) - padding, weights, window) + padding * weights.sum((1, 2, 3))[:, None, None]
    )

    def build(graph, image):
        op = Convolution(window, 1, padding=padding, spread="near zero")
        return graph.emit(op, [image, Tensor.constant(weights)], expected.shape, "int32")

    model = load_graph(build, (x.shape, "uint8"), target=target_for(target), choose=any_knobs(rng))
    np.testing.assert_array_equal(model(x), expected)


def bytes_at_the_limit(weights, runs, centre, values):
    """Rows that follow the weights of one run and column, in sizes on either side of what 16 bits hold."""
    depth, columns = weights.shape
    rows = 1500
    start, step = values.integers(depth // 4, size=(rows, 1)), values.choice([runs, depth], (rows, 1))
    run = (np.arange(depth) // 4 - start).astype("i2") % step.astype("i2") == 0
    size = np.geomspace(0.05, 8, rows)[:, None] * values.choice([-1, 1], (rows, 1))
    return np.uint8((centre + run * weights.T[values.integers(columns, size=rows)] * size).clip(0, 255))


def load_byte_product(monkeypatch, weights, target, number):
    depth, columns = weights.shape
    monkeypatch.setattr(methods, "available", lambda *_: (methods.WIDE_BYTES, number))

    def build(graph, x):
        return graph.emit(MatMul(), [x, Tensor.constant(weights)], [x.shape[0], columns], "int32")

    choose = any_knobs(randomness.Random(depth + number), arithmetic=number)
    return load_graph(build, (("n", depth), "uint8"), target=runnable(target), choose=choose)


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("number", [*methods.SHORT_SUMS, methods.SAFE_PAIRS])
@pytest.mark.parametrize(("depth", "normal"), [(32, (0, 45)), (148, (0, 45)), (652, (0, 45)), (64, (20, 3))])
def test_short_sums_are_exact_on_either_side_of_their_limit(monkeypatch, target, number, depth, normal):
    values = np.random.default_rng(depth)
    weights = np.int32(values.normal(*normal, (depth, 21)).clip(-128, 127))
    model = load_byte_product(monkeypatch, weights, target, number)
    runs = Runs.of(depth, methods.ARITHMETICS[number].longest).number
    extremes = values.choice(np.uint8([0, 255, 255]), (50, depth))
    level = np.arange(256, dtype="u1").repeat(depth).reshape(-1, depth)
    for x in (
        *(bytes_at_the_limit(weights, runs, centre, values) for centre in (0, 100, 230)),
        extremes,
        level,
    ):
        np.testing.assert_array_equal(model(x), x @ weights.astype("f8"))  # exact, and quicker than integers


@pytest.mark.parametrize("number", [n for n in methods.SHORT_SUMS if methods.ARITHMETICS[n].centred])
def test_a_pair_never_saturates_in_a_run_that_is_close_to_its_mean(monkeypatch, number):
    """One low byte in a level row leaves the others of its run large, though their sum would fit."""
    weights = np.zeros((256, 9), "int32")
    weights[:2], weights[254:] = 100, -100
    model = load_byte_product(monkeypatch, weights, "x86-64-v3", number)
    for level in range(120, 256, 5):
        x = np.uint8(level * (1 - np.eye(256)))
        np.testing.assert_array_equal(model(x), x @ weights)
