"""Each kernel over random shapes and knob values, for both instruction sets and a GPU, against NumPy."""

import dataclasses
import itertools
import operator
import os
import random as randomness

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.graphs import load_graph, runnable
from tests.models import assert_close, random
from tvmrun.compiler.frontend.operators.convolution import convolve
from tvmrun.compiler.frontend.operators.matmul import matmul
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels.pooling import Pool
from tvmrun.kernels.window import Window

both_targets = pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
all_targets = pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4", "gpu"])
EXAMPLES = int(os.environ.get("KERNEL_EXAMPLES", "15"))
seeded = settings(max_examples=EXAMPLES, deadline=None, derandomize=True, phases=[Phase.generate])
seeds = given(st.integers(0, 1 << 30))


def any_knobs(rng, wanted=lambda knobs: True, **fixed):
    def choose(space):
        choices = {name: [fixed[name]] if name in fixed else x for name, x in space.choices.items()}
        values = np.random.default_rng(rng.getrandbits(32))
        drawn = (
            dict(zip(choices, row, strict=True))
            for _ in range(200)
            for row in np.transpose([values.choice(x, 1000) for x in choices.values()]).tolist()
        )
        return next((x for x in drawn if wanted(x) and space.is_legal(x) and space.allows(x)), None)

    return choose


def windows_of(x, window, fill=0.0):
    """[batch, channels, *positions, *taps]"""
    padded = np.pad(x, [(0, 0), (0, 0), *zip(window.begins, window.ends, strict=True)], constant_values=fill)
    views = np.lib.stride_tricks.sliding_window_view(padded, window.spans, tuple(range(2, x.ndim)))
    return views[:, :, *(slice(None, None, step) for step in (*window.strides, *window.dilations))]


def convolved(x, weights, window, groups=1):
    views = windows_of(x.astype("float64"), window)
    axes = [1, *range(x.ndim, views.ndim)], list(range(1, weights.ndim))
    pairs = zip(np.split(views, groups, 1), np.split(weights, groups), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(v, w, axes) for v, w in pairs], -1), -1, 1).astype(
        x.dtype
    )


def any_window(rng, rank=2, taps=(1, 2, 3, 3, 3, 5), strides=(1, 1, 2, 3), dilations=(1, 1, 2)):
    taps, strides, dilations = (tuple(rng.choices(values, k=rank)) for values in (taps, strides, dilations))
    return Window(taps, strides, dilations, *(tuple(rng.randrange(n) for n in taps) for _ in "be"))


def any_image(rng, channels, window, most=20):
    x = random(rng.choice([1, 1, 3]), channels, *(span + rng.randrange(most) for span in window.spans))
    return x, ("n", channels, *"dhw"[: x.ndim - 2]) if rng.random() < 0.3 else x.shape


def biased(graph, y):
    return graph.elementwise("add", operator.add, y, Tensor.constant(bias_for(y.shape)))


def bias_for(shape):
    return random(shape[1], *[1] * (len(shape) - 2))


@all_targets
@seeded
@seeds
def test_matmul(target, seed):
    rng = randomness.Random(seed)
    rows, depth, columns = (rng.choice([1, 2, 5, 8, 17, 48, 131]) for _ in range(3))
    a = random(*rng.choice([(), (3,), (2, 3), (2, 1)]), rows, depth)
    b = (
        random(*rng.choice([(), (), (3,), (2, 1)]), depth, columns, seed=1)
        if a.shape[:-2] != (3,)
        else random(depth, columns)
    )
    constant, transposed = rng.random() < 0.5, rng.random() < 0.3
    declared = [
        [name if rng.random() < 0.3 else size for name, size in zip(names, x.shape[-2:], strict=True)]
        for names, x in [("mk", a), ("kn", b)]
    ]
    given_b = np.swapaxes(b, -1, -2) if transposed else b

    def build(graph, left, right):
        axes = [*range(right.rank - 2), right.rank - 1, right.rank - 2]
        return matmul(
            graph,
            left,
            Tensor.constant(b) if constant else graph.permute(right, axes) if transposed else right,
        )

    types = (*a.shape[:-2], *declared[0]), (*b.shape[:-2], *declared[1][:: -1 if transposed else 1])
    model = load_graph(build, *types, target=runnable(target), choose=any_knobs(rng))
    assert_close(model(a, given_b), a @ b, 1e-5)


def check_convolution(rng, target, window, groups, channels, filters, choose, pooled=False, constant=True):
    x, declared = any_image(rng, groups * channels, window, 20 if len(window.taps) < 3 else 5)
    weights = random(groups * filters, channels, *window.taps)
    expected = convolved(x, weights, window, groups)
    expected += bias_for(expected.shape)
    pool = Window((2, 2), (2, 2), (1, 1), (0, 0), (0, 0))
    if pooled := pooled and min(expected.shape[2:]) > 1:
        expected = windows_of(expected, pool).max((-1, -2))

    def build(graph, image, given):
        y = biased(
            graph,
            convolve(graph, image, Tensor.constant(weights) if constant else given, None, window, groups),
        )
        return (
            graph.emit(Pool(pool, "max"), [y], [*y.shape[:2], *pool.positions(y.shape[2:])]) if pooled else y
        )

    model = load_graph(build, declared, weights.shape, target=runnable(target), choose=choose)
    assert_close(model(x, weights), expected)
    return "".join(layer.kernel for layer in model.variant.layers)


@all_targets
@seeded
@seeds
def test_direct_convolution(target, seed):
    rng = randomness.Random(seed)
    window = any_window(rng, rng.choice([1, 2, 2, 2, 3]))
    sizes = rng.choice([1, 1, 2, 4]), rng.choice([2, 3, 8, 19, 40]), rng.choice([1, 4, 16, 35, 70])
    pooled, constant = len(window.taps) == 2 and rng.random() < 0.4, rng.random() < 0.7
    direct = any_knobs(rng, patch_rows=0, patch_columns=0, chunk=0)
    kernels = check_convolution(rng, target, window, *sizes, direct, pooled, constant)
    assert "conv" in kernels


@pytest.mark.parametrize("late", [False, True])
@both_targets
@seeded
@seeds
def test_winograd_convolution(late, target, seed):
    rng = randomness.Random(seed)
    window = any_window(rng, taps=(3, 3, 3, 5, 7), strides=(1, 1, 1, 2), dilations=(1,))
    channels = rng.choice([8, 19, 32, 45, 130, 3 if window.strides == (2, 2) else 9])
    channels = rng.choice([16, 48, 64]) if late else channels
    sizes = rng.choice([1, 1, 2]), channels, rng.choice([5, 16, 35, 70, 150])

    def wanted(knobs):
        return knobs["patch_rows"] and bool(knobs["chunk"]) == late

    kernels = check_convolution(rng, target, window, *sizes, any_knobs(rng, wanted), rng.random() < 0.3)
    assert "winograd" in kernels
    assert ("late" in kernels) == late


@pytest.mark.parametrize(
    "shape",
    [
        {"taps": (2, 3, 3, 5), "strides": (1,), "dilations": (1, 2, 3, 7)},
        {"taps": (3, 8, 9, 11, 13), "strides": (1, 1, 2), "dilations": (1,)},
        {"taps": (3, 9), "strides": (1,), "dilations": (1, 2), "rank": 1},
        {"taps": (2, 3, 3), "strides": (1,), "dilations": (1, 1, 2), "rank": 3},
    ],
    ids=["dilated", "long", "line", "volume"],
)
@both_targets
@settings(seeded, max_examples=EXAMPLES // 3)
@seeds
def test_winograd_takes_other_convolutions_too(shape, target, seed):
    rng = randomness.Random(seed)
    window = any_window(rng, **shape)
    if len(window.taps) == 3:
        window = dataclasses.replace(window, strides=(rng.choice([1, 2]), 1, 1))
    sizes = rng.choice([1, 1, 2]), rng.choice([16, 32]), rng.choice([3, 16, 35])
    pooled = len(window.taps) == 2 and rng.random() < 0.3
    choose = any_knobs(rng, operator.itemgetter("patch_rows"))
    kernels = check_convolution(rng, target, window, *sizes, choose, pooled)
    assert "winograd" in kernels


def test_heavy_weights_that_few_patches_share_are_not_enlarged():
    window, weights = Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)), random(1024, 512, 3, 3)
    x = random(1, 512, 13, 13)
    model = load_graph(lambda g, x: convolve(g, x, Tensor.constant(weights), None, window), x.shape)
    assert sum(piece.size for piece in model.variant.weights.pieces) < 1.5 * weights.nbytes
    assert_close(model(x), convolved(x, weights, window))


@all_targets
@seeded
@seeds
def test_depthwise_convolution(target, seed):
    rng = randomness.Random(seed)
    window, channels, expanded = any_window(rng), rng.choice([6, 16, 35, 70, 100, 150]), rng.random() < 0.5
    x, declared = any_image(
        rng, channels // 3 if expanded else channels, window, rng.choice([3, 20, 20, 200])
    )
    point = Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
    expansion, weights = random(channels, x.shape[1], 1, 1), random(channels, 1, *window.taps)

    def build(graph, image):
        if expanded:
            image = biased(graph, convolve(graph, image, Tensor.constant(expansion), None, point))
        return biased(graph, convolve(graph, image, Tensor.constant(weights), None, window, channels))

    model = load_graph(build, declared, target=runnable(target), choose=any_knobs(rng))
    bias = bias_for((1, channels, 1, 1))
    middle = convolved(x, expansion, point) + bias if expanded else x
    assert_close(model(x), convolved(middle, weights, window, channels) + bias, 1e-5)
    fused = any(layer.kernel.startswith("conv+add+depthwise") for layer in model.variant.layers)
    assert fused == (expanded and target != "gpu")


@both_targets
@seeded
@seeds
def test_transposing_copy(target, seed):
    rng = randomness.Random(seed)
    shape = rng.sample([2, 3, 8, 16, 21, 40, 300], rng.choice([2, 3]))
    x, axes = (
        random(*shape).view(dtype := rng.choice(["float32", "int32"])),
        rng.sample(range(len(shape)), len(shape)),
    )
    model = load_graph(lambda graph, y: graph.permute(y, axes), (x.shape, dtype), target=runnable(target))
    np.testing.assert_array_equal(model(x), x.transpose(axes))


@all_targets
@seeded
@seeds
def test_pooling(target, seed):
    rng = randomness.Random(seed)
    window, kind = any_window(rng, rng.choice([1, 2, 2, 3]), dilations=(1,)), rng.choice(["max", "mean"])
    x, declared = any_image(rng, rng.choice([1, 3, 16, 35]), window, 9)

    def build(graph, image):
        return graph.emit(Pool(window, kind), [image], [*image.shape[:2], *window.positions(image.shape[2:])])

    views = windows_of(x, window, np.nan)
    expected = getattr(np, f"nan{kind}")(views, tuple(range(x.ndim, views.ndim)))
    assert_close(load_graph(build, declared, target=runnable(target))(x), expected, 1e-6)


@pytest.mark.parametrize("chunk", [0, 32])
@pytest.mark.parametrize("patch", [(2, 2), (3, 5), (4, 4), (6, 6)])
def test_winograd_is_accurate_at_any_scale_and_keeps_samples_apart(patch, chunk):
    window, scales = (
        Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)),
        np.float32(np.logspace(-3, 3, 128))[:, None, None],
    )
    x, weights = np.abs(random(2, 128, 19, 19)) * scales, random(32, 128, 3, 3) / scales
    choose = any_knobs(randomness.Random(0), patch_rows=patch[0], patch_columns=patch[1], chunk=chunk)
    model = load_graph(
        lambda g, x: convolve(g, x, Tensor.constant(weights), None, window), x.shape, choose=choose
    )
    assert f"winograd{patch[0]}x{patch[1]}" in "".join(layer.kernel for layer in model.variant.layers)
    for scale, other in itertools.product(np.float32([1e-6, 1, 1e6, 1e25]), [0, 1e30, np.nan]):
        batch = x * scale
        batch[1] = other
        assert_close(model(batch)[:1], convolved(batch[:1], weights, window))


@all_targets
@seeded
@seeds
def test_a_result_takes_the_place_of_its_residual(target, seed):
    rng = randomness.Random(seed)
    taps, channels = rng.choice([1, 3]), rng.choice([8, 35, 64])
    window = Window((taps, taps), (1, 1), (1, 1), *[(taps // 2, taps // 2)] * 2)
    x = random(rng.choice([1, 2]), channels, rng.choice([5, 8, 13]), rng.choice([7, 16]))
    weights = [random(channels, channels, taps, taps, seed=n) / channels for n in range(3)]
    kept = rng.random() < 0.4  # a residual that is read again must survive

    def network(x, convolve, add):
        residual = convolve(x, weights[0])
        joined = add(convolve(convolve(residual, weights[1]), weights[2]), residual)
        result = convolve(joined, weights[0])
        return add(result, residual) if kept else result

    def build(graph, image):
        return network(
            image,
            lambda x, w: convolve(graph, x, Tensor.constant(w), None, window),
            lambda *pair: graph.elementwise("add", operator.add, *pair),
        )

    model = load_graph(build, x.shape, target=runnable(target), choose=any_knobs(rng))
    assert_close(model(x), network(x, lambda x, w: convolved(x, w, window), operator.add))


@both_targets
@pytest.mark.parametrize("depth", [16, 37])
def test_rows_times_rows_for_any_number_of_them(target, depth):
    def build(graph, left, right):
        return matmul(graph, left, graph.permute(right, [0, 2, 1]))

    model = load_graph(build, (2, 5, depth), (2, "n", depth), target=runnable(target))
    for count in (0, 1, 8, 49, 130):
        a, b = random(2, 5, depth), random(2, count, depth, seed=1)
        assert_close(model(a, b), a @ b.mT, 1e-5)


def test_equal_columns_give_equal_results():
    weights = Tensor.constant(np.full((1024, 1000), 0.02, "float32"))
    assert len(np.unique(load_graph(lambda g, x: matmul(g, x, weights), (1, 1024))(random(1, 1024)))) == 1
