"""QDQ graphs on the integer kernels, against onnxruntime running each node as written."""

import re

import numpy as np
import pytest

from tests.graphs import runnable
from tests.models import random
from tests.operators.structural import assert_agrees, build, make_model, reference_session


def integers(dtype, *shape):
    info = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(info.min, info.max + 1, shape, dtype)


def assert_within_a_step(model, target=None, **feed):
    with build(model, target=target) as compiled:
        (actual,), (expected,) = compiled.run(None, feed), reference_session(model).run(None, feed)
    steps = np.abs(np.int32(actual) - expected)
    assert actual.dtype == expected.dtype and len(np.unique(expected)) > 20
    assert steps.max() <= 1 and steps.mean() < 2e-3
    return [layer.kernel for layer in compiled.variant.layers]


@pytest.mark.parametrize("target", [None, "x86-64-v3", "gpu"])
@pytest.mark.parametrize(
    ("channels", "dtype", "sides"),
    [
        (1, "uint8", "37, 21"),
        (3, "int8", "H, W"),
        (3, "uint8", "37, 21"),
        (4, "uint8", "H, W"),
        (8, "int8", "37, 21"),
    ],
)
def test_a_quantised_convolution(target, channels, dtype, sides):
    model = make_model(
        """image = DequantizeLinear(x, sx, zx)
        weights = DequantizeLinear<axis = 0>(w, sw)
        sums = Conv<pads = [2, 1, 0, 1], strides = [2, 1]>(image, weights, bias)
        y = QuantizeLinear(sums, sy, zy)""",
        f"{dtype}[2, {channels}, {sides}] x",
        w=integers("int8", 19, channels, 5, 3),
        sw=np.abs(random(19)) / 100,
        bias=random(19),
        sx=np.float32(0.02),
        sy=np.float32(0.21),
        zx=np.array(101, dtype),
        zy=np.array(7, dtype),
    )
    assert_within_a_step(model, target and runnable(target), x=integers(dtype, 2, channels, 37, 21))


@pytest.mark.parametrize(
    "body",
    [
        """image = DequantizeLinear(x, sx, zx)
        weights = DequantizeLinear(w, sw)
        sums = Conv(image, weights)
        y = QuantizeLinear(sums, sy, zy)""",
        "y = QLinearConv(x, sx, zx, w, sw, zw, sy, zy)",
    ],
)
@pytest.mark.parametrize(
    ("step", "zero", "kernel"),
    [
        (0.02, 0, "conv int8"),
        (6 / 255, 0, "conv sparse int16"),
        (6 / 250, 5, "conv int16"),
        (0.02, 120, "conv int16"),
    ],
)
def test_short_sums_are_for_images_that_are_mostly_near_zero(body, step, zero, kernel):
    scales = {"sx": np.float32(step), "sw": np.float32(0.01), "sy": np.float32(0.2)}
    zeros = {"zx": np.uint8(zero), "zw": np.int8(0), "zy": np.uint8(128)}
    # Of seven bits, or onnxruntime's own sums would saturate.
    model = make_model(
        body, "uint8[1, 128, 9, 9] x", w=integers("int8", 96, 128, 1, 1) // 2, **scales, **zeros
    )
    x = np.uint8(np.abs(random(1, 128, 9, 9) ** 3 * 9).clip(0, 255))
    kernels = assert_within_a_step(model, runnable("x86-64-v2"), x=x)  # which has VNNI on no CPU
    assert any(name.startswith(kernel) for name in kernels)


@pytest.mark.parametrize(
    ("taps", "kernel"), [(3, r"winograd\dx\d int16"), (5, r"winograd\dx\d\+"), (1, "conv int8")]
)
def test_without_vnni_only_a_long_filter_is_left_to_floats(taps, kernel):
    """The weights are spread too widely for any run but a pair."""
    body = """image = DequantizeLinear(x, sx)  weights = DequantizeLinear(w, sw)
        sums = Conv(image, weights)  y = QuantizeLinear(sums, sy, zy)"""
    scales = {"sx": np.float32(0.02), "sw": np.float32(0.01), "sy": np.float32(0.9), "zy": np.uint8(128)}
    model = make_model(body, "uint8[1, 72, 24, 24] x", w=integers("int8", 96, 72, taps, taps), **scales)
    x = np.uint8(np.abs(random(1, 72, 24, 24) * 40).clip(0, 255))
    assert any(re.match(kernel, name) for name in assert_within_a_step(model, runnable("x86-64-v2"), x=x))


@pytest.mark.parametrize(("zero", "folds"), [(np.uint8(131), True), (np.uint16(60_000), False)])
def test_a_sum_is_rescaled_at_once_unless_large_offsets_would_cancel(zero, folds):
    model = make_model(
        """left = DequantizeLinear(a, sa, za)  right = DequantizeLinear(b, sb, zb)
        total = Add(left, right)  y = QuantizeLinear(total, sy, zb)""",
        f"{zero.dtype}[N, 70] a, uint8[N, 70] b",
        opset=21,
        za=zero,
        zb=np.uint8(99),
        **{"sa": np.float32(0.0371), "sb": np.float32(0.0519), "sy": np.float32(0.0613)},
    )
    feed = {"a": integers("uint8", 90, 70) + (zero - 131), "b": integers("uint8", 70, 90).T}
    assert (assert_within_a_step(model, **feed) == ["rescale"]) == folds


@pytest.mark.parametrize("scale", [0.3, -0.3])
def test_max_pooling_keeps_the_order_of_the_real_values(scale):
    model = make_model(
        "image = DequantizeLinear(x, s, z)  y = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(image)",
        "int8[1, 20, 6, 5] x",
        s=np.float32(scale),
        z=np.int8(100),
    )
    assert_agrees(model, integers("int8", 1, 20, 6, 5), tolerance=0)


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(3), np.int8(-5), np.int16(-301), np.uint16(40_001)])
def test_halves_round_to_even_before_the_zero_point_and_extremes_saturate(zero):
    x = np.float32([*np.arange(-700, 700) / 2, 1e5, -1e5, 3e9, -3e9, np.inf, -np.inf])
    model = make_model("y = QuantizeLinear(x, s, z)", "float[N] x", opset=21, s=np.float32(1), z=zero)
    info = np.iinfo(zero.dtype)
    np.testing.assert_array_equal(build(model)(x), np.clip(np.rint(x) + zero, info.min, info.max))


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("pads", ["0, 0, 0, 0", "2, 1, 0, 1"])
@pytest.mark.parametrize(("stride", "expected"), [(2, "conv int"), (1, r"(conv|winograd\dx\d) int")])
def test_a_zero_point_found_at_run_time_surrounds_the_image(channels, pads, stride, expected):
    body = f"""q, step, zero = DynamicQuantizeLinear(x)
        y = ConvInteger<pads = [{pads}], strides = [{stride}, 1]>(q, w, zero, middle)"""
    weights = {"w": integers("uint8", 19, channels, 3, 3), "middle": np.uint8(120)}
    model = make_model(body, f"float[N, {channels}, H, W] x", **weights)
    kernels = assert_agrees(model, random(2, channels, 9, 7), np.abs(random(1, channels, 3, 12)))
    assert any(re.match(expected, kernel) for kernel in kernels)
