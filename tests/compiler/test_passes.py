"""Each pass keeps the result, fires where it should, and holds back where it must."""

import numpy as np
import onnx
import pytest

from tests.models import assert_close, assert_matches_reference, random, save_model
from tests.operators.structural import build

NORM = {
    "scale": random(16),
    "shift": random(16, seed=1),
    "mean": random(16, seed=2),
    "var": random(16) ** 2 + 1,
}


def kernels(tmp_path, text, *feeds, **weights):
    variant = assert_matches_reference(save_model(tmp_path / "model.onnx", text, **weights), *feeds)
    return [layer.kernel.replace(" paired", "") for layer in variant.layers if layer.kernel != "copy"]


@pytest.mark.parametrize("batch", ["2", "N"])
def test_padding_bias_batch_norm_and_activation_become_one_kernel(tmp_path, batch):
    text = f"""(float[{batch}, 3, 9, 9] x) => (float[{batch}, 16, 8, 10] y) {{
        padded = Pad(x, pads)
        convolved = Conv(padded, w, b)
        normal = BatchNormalization(convolved, scale, shift, mean, var)
        y = Relu(normal)
    }}"""
    weights = {"w": random(16, 3, 3, 3), "b": random(16, seed=3), "pads": [0, 0, 1, 2, 0, 0, 0, 1], **NORM}
    assert kernels(tmp_path, text, {"x": random(2, 3, 9, 9)}, **weights) == ["conv+add+relu"]


def test_a_result_that_is_also_an_output_is_not_folded_away(tmp_path):
    text = """(float[1, 3, 5, 5] x) => (float[1, 16, 5, 5] raw, float[1, 16, 5, 5] y) {
        raw = Conv(x, w)
        y = BatchNormalization(raw, scale, shift, mean, var)
    }"""
    assert kernels(tmp_path, text, {"x": random(1, 3, 5, 5)}, w=random(16, 3, 1, 1), **NORM) == [
        "conv",
        "mul+add",
    ]


@pytest.mark.parametrize(("factor", "expected"), [((6,), "matmul"), ((6, 1), "matmul+mul")])
def test_only_a_factor_by_column_goes_into_the_weights(tmp_path, factor, expected):
    text = "(float[6, 6] x) => (float[6, 6] y) { p = MatMul(x, w)  y = Mul(p, f) }"
    assert kernels(tmp_path, text, {"x": random(6, 6)}, w=random(6, 6, seed=1), f=random(*factor)) == [
        expected
    ]


@pytest.mark.parametrize("rows", ["6", "N"])
@pytest.mark.parametrize(
    ("divisor", "expected"), [(3, "matmul+mul"), (3e38, "matmul+div"), (1e-39, "matmul+div")]
)
def test_a_product_is_divided_only_where_the_reciprocal_is_out_of_range(tmp_path, rows, divisor, expected):
    text = (
        f"(float[{rows}, 6] a, float[6, 6] b) => (float[{rows}, 6] y) {{ p = MatMul(a, b)  y = Div(p, d) }}"
    )
    a, b = random(6, 6) * divisor**0.5, random(6, 6, seed=1)
    model = build(onnx.load(save_model(tmp_path / "model.onnx", text, d=np.float32(divisor))))
    assert [layer.kernel for layer in model.variant.layers] == [expected]
    assert_close(model(a, b), a @ b / np.float32(divisor))  # onnxruntime multiplies by an infinite reciprocal


@pytest.mark.parametrize(("ceil", "expected"), [(0, ["conv+maxpool+mul"]), (1, ["conv+mul", "maxpool"])])
def test_pooling_joins_a_convolution_after_its_epilogue(tmp_path, ceil, expected):
    text = f"""(float[1, 3, 9, 11] x) => (float[1, 16, ?, ?] y) {{
        convolved = Conv(x, w)
        squared = Mul(convolved, convolved)
        y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = {ceil}>(squared)
    }}"""
    assert kernels(tmp_path, text, {"x": random(1, 3, 9, 11)}, w=random(16, 3, 1, 1)) == expected


@pytest.mark.parametrize(("batch", "gated_weights"), [(1, True), (2, False)])
def test_a_gate_moves_to_the_weights_of_one_image(tmp_path, batch, gated_weights):
    text = f"""(float[{batch}, 24, 9, 9] x, float[{batch}, 24, 1, 1] gate) => (float[{batch}, 5, 9, 9] y) {{
        gated = Mul(gate, x)
        y = Conv(gated, w)
    }}"""
    feed = {"x": random(batch, 24, 9, 9), "gate": random(batch, 24, 1, 1)}
    variant = assert_matches_reference(save_model(tmp_path / "m.onnx", text, w=random(5, 24, 1, 1)), feed)
    assert any("variable" in layer.workload for layer in variant.layers) == gated_weights


@pytest.mark.parametrize("fixed", [True, False])
def test_attention_is_one_kernel_at_any_length_and_under_any_mask(tmp_path, fixed):
    lengths = [(13, 800)] if fixed else [(1, 1), (13, 800), (50, 384), (7, 21)]
    rows, keys = lengths[0] if fixed else "QK"
    text = f"""(float[2, 3, {rows}, 10] q, float[2, 3, {keys}, 10] k, float[2, 3, {keys}, 19] v,
                float[2, 1, 1, {keys}] mask) => (float[2, 3, {rows}, 19] y) {{
        turned = Transpose<perm = [0, 1, 3, 2]>(k)
        scores = MatMul(q, turned)
        masked = Add(scores, mask)
        weights = Softmax(masked)
        y = MatMul(weights, v)
    }}"""
    feeds = []
    for rows, keys in lengths:
        mask = np.zeros((2, 1, 1, keys), "float32")
        mask[0, ..., : keys // 2], mask[1] = -np.inf, np.finfo("float32").min
        feeds.append(
            {
                "q": random(2, 3, rows, 10),
                "k": random(2, 3, keys, 10),
                "v": random(2, 3, keys, 19),
                "mask": mask,
            }
        )
    assert kernels(tmp_path, text, *feeds) == ["attention"]


@pytest.mark.parametrize("fixed", [True, False])
def test_a_decoder_attends_to_its_past(tmp_path, fixed):
    lengths = [(1, 401)] if fixed else [(1, 0), (1, 401), (2, 30), (3, 47), (20, 0)]
    new, old = lengths[0] if fixed else ("N", "P")
    inputs = [f"float[2, 3, {new}, 48] {name}" for name in "qkv"]
    text = f"""({", ".join(inputs)}, float[2, 3, {old}, 48] past) => (float[2, 3, {new}, 48] y) {{
        keys = Concat<axis = 2>(past, k)  values = Concat<axis = 2>(past, v)
        turned = Transpose<perm = [0, 1, 3, 2]>(keys)  left = Mul(q, s)  right = Mul(s, turned)
        scores = MatMul(left, right)  weights = Softmax(scores)  y = MatMul(weights, values)
    }}"""
    feeds = [
        {name: random(2, 3, new, 48, seed=ord(name)) for name in "qkv"} | {"past": random(2, 3, old, 48)}
        for new, old in lengths
    ]
    assert kernels(tmp_path, text, *feeds, s=np.float32(48**-0.25)) == ["attention"]


def test_a_factor_that_keeps_a_product_finite_stays_before_it(tmp_path):
    text = "(float[6, 6] a, float[6, 6] b) => (float[6, 6] y) { small = Mul(a, s)  y = MatMul(small, b) }"
    feed = {"a": random(6, 6) * 1e25, "b": random(6, 6, seed=1) * 1e25}
    model = build(onnx.load(save_model(tmp_path / "model.onnx", text, s=np.float32(1e-20))))
    assert_close(model(*feed.values()), feed["a"] * np.float32(1e-20) @ feed["b"])


@pytest.mark.parametrize(
    ("guard", "outputs", "expected"),
    [
        ("zero, p", "", ["attention"]),
        ("zero, p", ", float[8, 400] w", ["matmul+add", "softmax", "matmul"]),
        ("zero, p", ", float[8, 400] p", ["matmul+add", "softmax", "isnan+where", "matmul"]),
        ("one, p", "", ["matmul+add", "softmax", "isnan+where", "matmul"]),
        ("p, zero", "", ["matmul+add", "softmax", "isnan+where", "matmul"]),
    ],
)
def test_weights_that_are_nan_may_become_zeros(tmp_path, guard, outputs, expected):
    text = f"""(float[8, 10] q, float[10, 400] k, float[400, 19] v, float[8, 400] mask)
               => (float[8, 19] y{outputs}) {{
        scores = MatMul(q, k)  masked = Add(scores, mask)  p = Softmax(masked)
        bad = IsNaN(p)  w = Where(bad, {guard})  y = MatMul(w, v)
    }}"""
    mask, v = np.zeros((8, 400), "float32"), random(400, 19)
    mask[0], mask[1, :390], mask[2, 10:] = -np.inf, -np.inf, -np.inf
    mask[3:7, [5, 395]] = [(np.nan, 0), (0, np.nan), (np.inf, 0), (0, np.inf)]
    v[7, 3] = v[399, 4] = np.nan
    feed = {"q": random(8, 10), "k": random(10, 400), "v": v, "mask": mask}
    assert kernels(tmp_path, text, feed, zero=np.float32(0), one=np.float32(1)) == expected


@pytest.mark.parametrize("batch", ["2", "N"])
@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ([-1, 3, 8], ["matmul+add+relu+mul"]),
        ([-1, 3, 2, 4], ["matmul+add", "relu+mul"]),
        ([-1, 24], ["matmul+add", "relu+mul"]),
    ],
)
def test_rows_are_split_before_a_product_so_that_its_epilogue_fuses(tmp_path, batch, shape, expected):
    text = f"""(float[{batch}, 3, 5] x) => (float[{", ".join("?" * len(shape))}] y) {{
        rows = Reshape(x, flat)  p = Gemm(rows, w, b)  split = Reshape(p, shape)
        positive = Relu(split)  y = Mul(positive, split)
    }}"""
    weights = {"w": random(5, 8), "b": random(8), "flat": [-1, 5], "shape": shape}
    assert kernels(tmp_path, text, {"x": random(2, 3, 5)}, **weights) == expected


@pytest.mark.parametrize(
    ("windows", "expected"), [(4, ["attention"]), (8, ["matmul+add", "softmax", "matmul"])]
)
def test_a_mask_by_window_joins_the_scores(tmp_path, windows, expected):
    heads = f"float[{windows}, 3, 9, 9]"
    text = f"""({heads} q, {heads} k, {heads} v) => ({heads} y) {{
        scores = MatMul(q, k)  split = Reshape(scores, by_image)  masked = Add(split, mask)
        joined = Reshape(masked, by_window)  weights = Softmax(joined)  y = MatMul(weights, v)
    }}"""
    shapes = {"by_image": [-1, 4, 3, 9, 9], "by_window": [-1, 3, 9, 9]}
    feed = {name: random(windows, 3, 9, 9, seed=ord(name)) for name in "qkv"}
    assert kernels(tmp_path, text, feed, mask=random(4, 1, 9, 9), **shapes) == expected


@pytest.mark.parametrize("length", ["9", "L"])
def test_arithmetic_joins_a_convolution_over_a_line(tmp_path, length):
    text = f"""(float[2, 3, {length}] x) => (float[2, 16, ?] y) {{
        convolved = Conv(x, w)
        normal = BatchNormalization(convolved, scale, shift, mean, var)
        gate = Sigmoid(normal)
        y = Mul(normal, gate)
    }}"""
    (only,) = kernels(tmp_path, text, {"x": random(2, 3, 9)}, w=random(16, 3, 3), **NORM)
    assert only.endswith("add+sigmoid+mul")


@pytest.mark.parametrize("sides", ["5, 7", "H, W"])
@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize(("growth", "last"), [(4, "resize+sigmoid"), (1.5, "copy")])
def test_an_enlarged_result_is_not_transposed(tmp_path, sides, mode, growth, last):
    text = f"""(float[2, 3, {sides}] x) => (float[2, 5, ?, ?] y) {{
        convolved = Conv(x, w)
        large = Resize<mode = "{mode}">(convolved, , scales)
        y = Sigmoid(large)
    }}"""
    weights = {"w": random(5, 3, 1, 1), "scales": np.float32([1, 1, growth, 3])}
    source = save_model(tmp_path / "model.onnx", text, **weights)
    assert assert_matches_reference(source, {"x": random(2, 3, 5, 7)}).layers[-1].kernel == last
