"""Resize and the other operators that resample images."""

import numpy as np
import pytest

import tvmrun
from tests.models import assert_close, random
from tests.operators.structural import assert_agrees, build, ints, make_model

CHANNELS_LAST = "x = Transpose<perm = [0, 3, 1, 2]>(image)"


def floats(*values):
    return np.array(values, "float32")


@pytest.mark.parametrize(
    ("mode", "transform", "rounding"),
    [
        ("nearest", "asymmetric", "floor"),
        ("nearest", "half_pixel", "round_prefer_floor"),
        ("nearest", "align_corners", "round_prefer_ceil"),
        ("nearest", "pytorch_half_pixel", "ceil"),
        ("linear", "half_pixel", "floor"),
        ("linear", "align_corners", "floor"),
        ("cubic", "pytorch_half_pixel", "floor"),
    ],
)
def test_resize_to_any_size(mode, transform, rounding):
    attributes = (
        f'mode = "{mode}", coordinate_transformation_mode = "{transform}", nearest_mode = "{rounding}"'
    )
    model = make_model(
        f"""kept = Shape<end = 2>(x)  sizes = Concat<axis = 0>(kept, size)
        y = Resize<{attributes}>(x, "", "", sizes)""",
        "float[1, 3, H, W] x, int64[2] size",
    )
    cases = [
        ((5, 7), (13, 40)),
        ((20, 33), (7, 1)),
        ((1, 4), (3, 6)),
        ((14, 26), (28, 13)),
        ((6, 20), (4, 6)),
    ]
    assert_agrees(model, *((random(1, 3, *old), ints(*new)) for old, new in cases))


@pytest.mark.parametrize(
    ("mode", "scale"), [("nearest", 2), ("nearest", 1.7), ("linear", 0.7), ("linear", 2)]
)
def test_resize_channels_last_by_scales(mode, scale):
    model = make_model(
        f'{CHANNELS_LAST}  large = Resize<mode = "{mode}">(x, "", scales)  y = Relu(large)',
        "float[N, H, W, 37] image",
        scales=floats(1, 1, scale, scale),
    )
    kernels = assert_agrees(model, random(2, 5, 10, 37), random(1, 30, 21, 37), random(0, 3, 3, 37))
    expected = ["resize", "resize+relu"] if scale == 2 else ["resize+relu"]  # widened first, if it doubles
    assert [kernel for kernel in kernels if kernel != "copy"] == expected


@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_early_opsets(operator, opset, mode):
    model = make_model(
        f'y = {operator}<mode = "{mode}">(x, s)', "float[1, 2, 5, 6] x, float[4] s", opset=opset
    )
    scales = [(2, 3), (1.5, 1)] + [(0.6, 0.7)] * (operator == "Resize")
    assert_agrees(model, *((random(1, 2, 5, 6), floats(1, 1, *scale)) for scale in scales))


def test_absurd_scales_are_refused():
    model = build(
        make_model('y = Resize<mode = "linear", antialias = 1>(x, "", s)', "float[H, 6] x, float[2] s")
    )
    for scale in (np.nan, np.inf, -1, 0, 1e10, 1e30):
        with pytest.raises(tvmrun.InputError):
            model(random(5, 6), floats(scale, scale))
    assert model(random(5, 6), floats(0.1, 1)).shape == (0, 6)


@pytest.mark.parametrize(
    ("attributes", "weights"),
    [
        ("strides = [2, 2]", (6, 20, 2, 2)),
        ("strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 1]", (6, 5, 3, 3)),
        ("strides = [2, 3], pads = [3, 0, 1, 2], dilations = [2, 2], group = 2", (6, 2, 4, 3)),
        ('strides = [2, 2], auto_pad = "SAME_UPPER", group = 6', (6, 1, 3, 4)),
        ("strides = [4, 3]", (6, 3, 1, 5)),
    ],
)
def test_conv_transpose(attributes, weights):
    groups = int(attributes[-1]) if "group" in attributes else 1
    model = make_model(
        f"y = ConvTranspose<{attributes}>(x, w, b)",
        "float[N, 6, H, W] x",
        w=random(*weights),
        b=random(weights[1] * groups),
    )
    assert_agrees(model, random(2, 6, 5, 9), random(1, 6, 1, 1))


def test_conv_transpose_to_a_given_shape():
    model = make_model(
        "y = ConvTranspose<strides = [2], output_shape = [10]>(x, w)", "float[1, 2, 5] x", w=random(2, 3, 3)
    )
    assert_agrees(model, random(1, 2, 5))


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    [("linear", "zeros", 0), ("linear", "reflection", 1), ("nearest", "border", 0), ("cubic", "zeros", 1)],
)
def test_grid_sample(mode, padding, corners):
    model = make_model(
        f'y = GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}>(x, grid)',
        "float[2, 19, H, W] x, float[2, 4, 5, 2] grid",
    )
    x, grid = random(2, 19, 6, 7), random(2, 4, 5, 2)
    assert_agrees(model, (x, grid))
    compiled, wild = build(model), grid.copy()
    wild[0, 0, :, 0] = [np.nan, np.inf, -np.inf, 1e30, -1e18]
    assert_close(compiled(x, wild)[1], compiled(x, grid)[1])
    assert not compiled(random(2, 19, 0, 7), grid).any()


def test_roi_align():
    model = make_model(
        "y = RoiAlign<output_height = 2, output_width = 3, spatial_scale = 0.5>(x, boxes, owners)",
        "float[2, 20, 9, 11] x, float[R, 4] boxes, int64[R] owners",
    )
    x, boxes = random(2, 20, 9, 11), floats([0, 1, 15, 9], [-6, 3, 30, 30], [4, 4, 4, 4])
    assert_agrees(model, (x, boxes, ints(1, 0, 1)), (x, boxes[:0], ints()))
    compiled = build(model)
    for bad in [(boxes, ints(0, 2, 0)), (boxes * 1e9, ints(0, 0, 0))]:
        with pytest.raises(tvmrun.InputError, match="region"):
            compiled(x, *bad)
