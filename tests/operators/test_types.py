"""Narrow number formats, and quantised operators."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tvmrun
from tests.graphs import load_graph
from tests.models import assert_close, random, reference, save_model
from tests.operators.structural import assert_agrees, build, make_model
from tvmrun.kernels.narrow import FORMATS, NarrowFloat


def integers(dtype, *shape):
    info = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(info.min, info.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if isinstance(form, NarrowFloat)])
def test_every_code_and_every_tie_of_a_float_format(name):
    form = FORMATS[name]

    def convert(graph, codes, values):
        decoded = graph.elementwise("decode", form.decode, codes, dtype="float32")
        return [decoded, graph.elementwise("encode", form.encode, values, dtype=form.stored)]

    with np.errstate(all="ignore"):
        codes = np.arange(1 << form.bits, dtype=form.stored)
        exact = codes.view(name).astype("float32")
        ties = exact[:-1] / 2 + exact[1:] / 2
        values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), exact * 4])
        values = values if np.isnan(exact).any() else values[~np.isnan(values)]
        decoded, encoded = load_graph(convert, (("a",), form.stored), ("b",))(codes, values)
        np.testing.assert_array_equal(decoded, exact)
        np.testing.assert_array_equal(
            encoded.view(name).astype("float32"), values.astype(name).astype("float32")
        )


def test_a_half_precision_model_keeps_its_types(tmp_path):
    text = """(float16[N, 16] x) => (float16[N, 8] y, float[N, 8] z) {
        h = MatMul(x, w)  y = Softmax(h)  z = Cast<to = 1>(h) }"""
    path = save_model(tmp_path / "half.onnx", text, w=random(16, 8).astype("float16"))
    feed = {"x": random(5, 16).astype("float16")}
    with tvmrun.load(tvmrun.compile(path)) as model:
        assert [spec.dtype for spec in (*model.get_inputs(), *model.get_outputs())] == [
            "float16",
            "float16",
            "float32",
        ]
        for actual, expected in zip(model.run(None, feed), reference(path, feed), strict=True):
            assert_close(actual, expected, 2e-3)


def test_a_cast_rounds_and_its_type_follows_the_tensor():
    body = "h = Cast<to = 16>(x) t = Transpose(h) like = CastLike(x, t) y = Cast<to = 1>(like)"
    x = random(3, 7)
    np.testing.assert_array_equal(
        build(make_model(body, "float[3, 7] x"))(x), x.astype(ml_dtypes.bfloat16).astype("f4")
    )


def test_integer_products_are_exact_past_what_floats_hold():
    a, b = integers("uint8", 5, 3001) | 128, integers("uint8", 3001, 19) | 128
    model = build(make_model("y = MatMulInteger(a, b, zero)", "uint8[N, 3001] a", b=b, zero=np.uint8(3)))
    np.testing.assert_array_equal(model(a), (a.astype("int64") - 3) @ b)


def test_quantised_convolutions():
    body = """a = ConvInteger<pads = [1, 1, 1, 1]>(x, w, zero)
        b = QLinearConv<pads = [1, 1, 1, 1], group = 16>(
            x, scale, zero, d, scales, zeros, step, zero, bias)"""
    model = make_model(
        body,
        "uint8[N, 16, 9, 9] x",
        "a b",
        w=integers("uint8", 16, 16, 3, 3),
        d=integers("uint8", 16, 1, 3, 3),
        bias=integers("int8", 16).astype("int32"),
        scale=np.float32(0.02),
        step=np.float32(0.11),
        scales=np.abs(random(16)) / 100,
        zero=np.uint8(120),
        zeros=np.full(16, 128, "uint8"),
    )
    assert_agrees(model, integers("uint8", 2, 16, 9, 9))


def test_dynamic_quantisation():
    model = make_model("y, scale, zero = DynamicQuantizeLinear(x)", "float[N, 33] x", "y scale zero")
    assert_agrees(model, random(7, 33), np.abs(random(2, 33)), np.zeros((1, 33), "float32"))


@pytest.mark.parametrize(
    ("shape", "length"), [("3, 300", 101), ("3, 300", 131), ("N, S", 101), ("N, S", 131)]
)
def test_dynamic_quantisation_of_many_rows(shape, length):
    body = "y, scale, zero = DynamicQuantizeLinear(x)  most = ReduceMax(x)"
    model = make_model(body, f"float[{shape}, {length}] x", "y scale zero most")
    x = random(3, 300, length)
    x[0, -1, -1], x[-1, 0, 0] = -7, 9
    assert_agrees(model, x, -x)


def test_weights_are_dequantised_while_compiling():
    body = """q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear<axis = 1>(stored, scales)  y = MatMul(d, w)"""
    weights = {
        "step": np.float32(0.01),
        "zero": np.int8(-3),
        "stored": integers("int8", 24, 16),
        "scales": random(16),
    }
    assert len(assert_agrees(make_model(body, "float[N, 24] x", **weights), random(9, 24))) == 2


@pytest.mark.parametrize("kind", ["uint8", "int8"])
def test_products_of_dequantised_tensors_run_on_bytes(kind):
    body = """q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear<axis = 0>(filters, scales)
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(d, w, bias)
        f = Flatten(x)  p = QuantizeLinear(f, step, zero)  e = DequantizeLinear(p, step, zero)
        v = DequantizeLinear<axis = 0>(matrix, scales, zeros)  g = Gemm<transB = 1>(e, v, bias)
        u = DequantizeLinear<axis = 1>(matrix, by_depth)  h = Gemm<transB = 1>(e, u)"""
    weights = {
        "step": np.float32(0.02),
        "zero": np.array(17, kind),
        "filters": integers("int8", 20, 12, 3, 3),
        "matrix": integers("int8", 20, 300),
        "zeros": integers("int8", 20),
        "scales": random(20),
        "by_depth": random(300),
        "bias": random(20),
    }
    model = make_model(body, "float[N, 12, 5, 5] x", "c g h", **weights)
    x, built = random(3, 12, 5, 5), build(model)
    for actual, expected in zip(built(x), ReferenceEvaluator(model).run(None, {"x": x}), strict=True):
        assert_close(actual, expected, 1e-5)
    assert sum(" int" in layer.kernel for layer in built.variant.layers) == 2  # scales along the depth cannot


@pytest.mark.parametrize("dtype", ["uint8", "uint64"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Mod(x, seven)", lambda x: x % 7),
        ("y = Mod(seven, x)", lambda x: 7 % x),
        ("y = Abs(x)", abs),
        ("y = Sign(x)", np.sign),
        ("y = Sub(zero, x)", np.negative),
        ("y = Div(x, seven)", lambda x: x // 7),
        ("y = Max(x, zero)", lambda x: x),
        ("y = Clip(x, zero, seven)", lambda x: x.clip(0, 7)),
        ('y = BitShift<direction = "RIGHT">(seven, x)', lambda x: 7 >> x),
        ("y = ReduceMin(x)", lambda x: x),
        ("y = ArgMax(x)", lambda x: [0]),
        ("wrapped = Sub(zero, seven)  y = Add(x, wrapped)", lambda x: x - 7),
        ("below = Less(x, zero)  y = Where(below, seven, x)", lambda x: x),
        ("above = Greater(zero, x)  y = Cast<to = 9>(above)", lambda x: x < 0),
    ],
)
def test_a_lone_unsigned_number_is_compared_with_zero(dtype, body, expected):
    model = build(make_model(body, f"{dtype}[1] x", zero=np.array(0, dtype), seven=np.array(7, dtype)))
    for x in np.array([[5], [200]], dtype):
        np.testing.assert_array_equal(model(x), expected(x))
