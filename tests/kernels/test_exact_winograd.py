"""Winograd's method on bytes gives the sums of a direct convolution, to the bit."""

import itertools
import operator
import random as randomness

import numpy as np
import pytest

from tests.graphs import load_graph
from tests.kernels.test_arithmetic import both_targets, target_for
from tests.kernels.test_templates import any_knobs, any_window, convolved, windows_of
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels.convolution import Convolution
from tvmrun.kernels.pooling import Pool
from tvmrun.kernels.toom_cook import WHOLE_POINTS, algorithm
from tvmrun.kernels.window import Window
from tvmrun.kernels.winograd_exact import exact_patches
from tvmrun.kernels.winograd_form import Form

SQUARE, POOL = Window((3, 3), *[(1, 1)] * 4), Window((2, 2), (2, 2), (1, 1), (0, 0), (0, 0))


def check(x, weights, window, choose, padding=0, pooled=False, declared=None, target="x86-64-v3"):
    offsets = padding * weights.reshape(len(weights), -1).sum(1).reshape(-1, *[1] * len(window.taps))
    expected = convolved(np.int64(x) - padding, weights, window) + offsets

    def build(graph, image):
        op, shape = Convolution(window, 1, padding=padding), window.positions(image.shape[2:])
        y = graph.emit(op, [image, Tensor.constant(weights)], [image.shape[0], len(weights), *shape], "int32")
        return graph.emit(Pool(POOL, "max"), [y], [*y.shape[:2], *POOL.positions(shape)]) if pooled else y

    model = load_graph(build, (declared or x.shape, "uint8"), target=target_for(target), choose=choose)
    assert "winograd" in "".join(layer.kernel for layer in model.variant.layers)
    np.testing.assert_array_equal(model(x), windows_of(expected, POOL).max((-1, -2)) if pooled else expected)


@both_targets
@pytest.mark.parametrize("seed", range(6))
def test_any_window_and_knobs(target, seed):
    rng, values = randomness.Random(f"{target} {seed}"), np.random.default_rng(seed)
    window = any_window(rng, 3 if seed == 0 else 2, taps=(2, 3, 3, 3), strides=(1,))
    channels = 16 if seed == 0 else rng.choice([8, 20, 44, 64])
    sides = (span + rng.randrange(1, 9) for span in window.spans)
    x = values.integers(256, size=(rng.choice([1, 2]), channels, *sides), dtype="uint8")
    weights = values.integers(-255 if seed % 2 else -128, 128, (rng.choice([5, 70]), channels, *window.taps))
    declared = ("n", channels, "h", "w") if seed == 1 else None
    choose, padding = any_knobs(rng, operator.itemgetter("patch_rows")), rng.choice([0, 131])
    check(x, np.int32(weights), window, choose, padding, seed == 2, declared, target)


@pytest.mark.parametrize("side", [2, 3, 4])
def test_the_largest_weights_and_sums_that_a_patch_allows(side):
    """Each image makes one point of the transform as large as it can be, or else every sum."""
    form, signs = Form(SQUARE, 1, False), np.int32([1, -1])[:, None, None, None]

    def most(weights_of):
        allowed = (n for n in range(1, 256) if (side, side) in exact_patches(form, weights_of(n)))
        return max(allowed)

    rows = algorithm(side, 3, True).input
    patterns = [np.outer(*pair) * sign > 0 for pair in itertools.product(rows, repeat=2) for sign in (1, -1)]
    images = np.uint8([np.ones_like(patterns[0]), *patterns]) * np.uint8(255)
    window = Window((3, 3), (1, 1), (1, 1), (0, 0), (0, 0))
    for channels in (8, 512):
        size = most(lambda n, channels=channels: np.full((9 * channels, 1), n))
        weights = np.broadcast_to(signs * size, (2, channels, 3, 3))
        choose = any_knobs(randomness.Random(0), patch_rows=side, patch_columns=side)
        check(images[:, None].repeat(channels, 1), weights, window, choose)


def test_knobs_that_suit_only_another_layer_of_the_workload_are_passed_over():
    """The tuner gives the same knobs to all."""
    x, seen = np.full((1, 64, 24, 24), 255, "uint8"), {}

    def choose(space):
        return seen.setdefault(space.workload, any_knobs(randomness.Random(0), **largest)(space))

    largest = {"patch_rows": 4, "patch_columns": 4}
    for size in (200, 255):
        check(x, np.full((32, 64, 3, 3), size, "int32"), SQUARE, choose)
    assert len(seen) == 1


def test_no_transform_of_bytes_outgrows_16_bits():
    sizes = [
        (n, taps) for n, taps in itertools.product(range(1, 7), repeat=2) if n + taps - 1 in WHOLE_POINTS
    ]
    assert 255 * max(np.abs(algorithm(*each, True).input).sum(1).max() for each in sizes) ** 2 < 1 << 15
