"""Reductions, softmax and normalisations, in every layout."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.graphs import load_graph, runnable
from tests.models import assert_close, random
from tests.operators.structural import assert_agrees, build, ints, make_model
from tvmrun.compiler.frontend.operators.normalization import normalize
from tvmrun.compiler.frontend.operators.reductions import reduce_extreme, total
from tvmrun.kernels.reductions import ArgExtreme, LogSoftmax, Softmax


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.data())
def test_any_axes_in_any_layout(data):
    stored = random(*data.draw(st.lists(st.sampled_from([1, 3, 16, 37, 64]), min_size=2, max_size=3)))
    order = data.draw(st.permutations(range(stored.ndim)))
    axes = tuple(sorted(data.draw(st.sets(st.sampled_from(order), min_size=1))))
    declared = data.draw(st.sampled_from([stored.shape, tuple("abc"[: stored.ndim])]))

    def graph_of(graph, x):
        x = graph.permute(x, order)
        kept = [1 if axis == axes[0] else size for axis, size in enumerate(x.shape)]
        return [
            total(graph, x, axes),
            reduce_extreme(graph, x, axes, True),
            graph.emit(ArgExtreme(axes[:1], False, False), [x], kept, "int64"),
            graph.emit(Softmax(axes), [x], x.shape),
            graph.emit(LogSoftmax(axes), [x], x.shape),
            normalize(graph, x, axes, 1e-5, True),
        ]

    model = load_graph(
        graph_of, declared, target=runnable(data.draw(st.sampled_from(["x86-64-v3", "x86-64-v4"])))
    )
    x, over = stored.transpose(order), {"axis": axes, "keepdims": True}
    expected = [
        x.sum(**over),
        x.max(**over),
        x.argmin(axes[0], keepdims=True),
        np.exp(x) / np.exp(x).sum(**over),
        np.float32(x - np.log(np.exp(x, dtype="float64").sum(**over))).round(12),
        (x - x.mean(**over)) / np.sqrt(x.var(**over) + 1e-5),
    ]
    for actual, wanted in zip(model(stored), expected, strict=True):
        assert_close(actual, wanted, 2e-5)


def test_long_sums_keep_their_digits():
    model = build(make_model("y = ReduceMean(x, axes)", "float[N, C] x", axes=ints(0)))
    np.testing.assert_allclose(model(np.full((2_000_000, 2), 0.1, "float32")), 0.1, rtol=5e-5)


def test_empty_rows_and_no_rows():
    model = build(make_model("a = ReduceSum(x, axes) b = Softmax(x)", "float[N, C] x", "a b", axes=ints(1)))
    for shape in [(3, 0), (0, 3)]:
        sums, softmax = model(np.zeros(shape, "float32"))
        assert (sums.tolist(), softmax.shape) == ([[0]] * shape[0], shape)


def test_large_values_and_masks():
    x = random(3, 50) + np.float32([[0], [1e4], [-1e4]])
    model = build(
        make_model("y = LayerNormalization(x, scale)", "float[3, 50] x", scale=np.ones(50, "float32"))
    )
    exact = x.astype("float64") - x.astype("float64").mean(1, keepdims=True)
    np.testing.assert_allclose(model(x), exact / exact.std(1, keepdims=True), atol=3e-3)
    x[:, 7:20] = -np.inf
    assert_agrees(make_model("y = Softmax(x)", "float[3, 50] x"), x)


def test_ties_go_to_the_first_or_the_last():
    body = "a = ArgMax<axis = 1>(x) b = ArgMin<axis = 0, select_last_index = 1, keepdims = 0>(x)"
    assert_agrees(make_model(body, "int32[N, C] x", "a b"), np.int32(random(70, 45)))


def test_old_softmax_takes_all_later_axes():
    model = make_model(
        "a = Softmax(x) b = LogSoftmax(x) c = Hardmax(x)", "float[N, 3, 5] x", "a b c", opset=11
    )
    assert_agrees(model, random(2, 3, 5))


def test_normalisations_of_channels_last_images():
    body = """x = Transpose<perm = [0, 3, 1, 2]>(image)
        a = InstanceNormalization(x, scale, bias)  b = GroupNormalization<num_groups = 4>(x, scale, bias)
        c = BatchNormalization(x, scale, bias, bias, variance)  d = LRN<size = 5, alpha = 0.5>(x)
        e = LpNormalization<axis = 1>(x)  f = MeanVarianceNormalization(x)"""
    weights = {"scale": random(20), "bias": random(20, seed=1), "variance": random(20) ** 2 + 0.1}
    model = make_model(body, "float[N, H, W, 20] image", "a b c d e f", opset=21, **weights)
    assert_agrees(model, random(2, 5, 7, 20), random(1, 40, 33, 20))


CENTRED = "m = ReduceMean<axes = [-1]>(x) d = Sub(x, m)"
ROOT = "v = ReduceMean<axes = [{}]>(s) e = Add(v, epsilon) r = Sqrt(e)"
POWERS = "m = ReduceMax<axes = [-1]>(x) d = Sub(x, m) e = Exp(d) t = ReduceSum<axes = [{}]>(e)"


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        (f"{CENTRED} s = Pow(d, two) {ROOT.format(2)} n = Div(d, r) y = Mul(n, w)", "layernorm+mul"),
        (f"s = Mul(x, x) {ROOT.format(-1)} i = Reciprocal(r) y = Mul(i, x)", "rmsnorm"),
        (f"{POWERS.format(2)} y = Div(e, t)", "softmax"),
        (f"{POWERS.format(2)} l = Log(t) y = Sub(d, l)", "logsoftmax"),
        (f"{CENTRED} s = Pow(d, two) {ROOT.format(1)} y = Div(d, r)", None),
        (f"{CENTRED} s = Pow(x, two) {ROOT.format(2)} y = Div(d, r)", None),
        (f"{POWERS.format(1)} y = Div(e, t)", None),
    ],
)
def test_spelled_out_normalisations_are_one_kernel(body, fused):
    model = make_model(
        body, "float[B, S, 24] x", opset=12, two=np.float32(2), epsilon=np.float32(1e-3), w=random(24)
    )
    kernels = assert_agrees(model, random(2, 5, 24))
    assert kernels == [fused] if fused else len(kernels) > 1


@pytest.mark.parametrize("sizes", ["2, 16, 5, 6", "N, 16, H, W"])
@pytest.mark.parametrize(
    ("split", "by_channels"), [([0, 4, -1], True), ([0, 1, -1], True), ([0, 32, -1], False)]
)
def test_group_normalisation_as_pytorch_exports_it(sizes, split, by_channels):
    model = make_model(
        """parts = Reshape(x, split)  normal = InstanceNormalization<epsilon = 0.01>(parts, scale, shift)
        shape = Shape(x)  y = Reshape(normal, shape)""",
        f"float[{sizes}] x",
        split=np.int64(split),
        scale=random(split[1]),
        shift=random(split[1], seed=1),
    )
    kernels = assert_agrees(model, random(2, 16, 5, 6) + 3)
    assert ("standardize" in "".join(kernels)) == by_channels
