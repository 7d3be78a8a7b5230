"""What lies between one quantised product and the next: activations, views and concatenations."""

import numpy as np
import pytest

from tests.graphs import runnable
from tests.models import random
from tests.operators.structural import assert_agrees, build, ints, make_model
from tests.operators.test_quantised import assert_within_a_step, integers
from tvmrun.compiler.passes import tabulate

SWISH = """a = DequantizeLinear(q, sx, zx)  b = Sigmoid(a)  c = QuantizeLinear(b, fine, zy)
    d = DequantizeLinear(c, fine, zy)  e = Mul(a, d)  r = QuantizeLinear(e, sy, zy)"""
GELU = "a = DequantizeLinear(q, sx, zx)  e = Gelu(a)  r = QuantizeLinear(e, sy, zy)"


def steps(dtype="uint8"):
    least, scales = np.iinfo(dtype).min, {"sx": 0.047, "sy": 0.029, "fine": 1 / 231}
    zeros = {"zx": np.array(least + 117, dtype), "zy": np.array(least + 13, dtype)}
    return zeros | {name: np.float32(value) for name, value in scales.items()}


def kernels_if_a_table_changes_nothing(model, feed, monkeypatch, target=None):
    with build(model, target=target) as tabulated:
        monkeypatch.setattr(tabulate, "BYTES", ())
        with build(model, target=target) as computed:
            assert not any("lookup" in layer.kernel for layer in computed.variant.layers)
            for actual, expected in zip(tabulated.run(None, feed), computed.run(None, feed), strict=True):
                assert len(np.unique(expected)) > 20
                np.testing.assert_array_equal(actual, expected, strict=True)
    return [layer.kernel for layer in tabulated.variant.layers]


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize(("body", "dtype"), [(SWISH, "uint8"), (GELU, "int8")])
def test_an_activation_is_looked_up_for_every_byte(target, body, dtype, monkeypatch):
    model = make_model(body, f"{dtype}[N] q", "r", **steps(dtype))
    feed = {"q": np.random.default_rng(0).permutation(515).astype(dtype)}
    assert_within_a_step(model, runnable(target), **feed)
    assert "lookup" in kernels_if_a_table_changes_nothing(model, feed, monkeypatch, runnable(target))[-1]


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize(
    ("filters", "taps", "after", "fused"),
    [
        (37, 1, "Conv<group = 37, pads = [1, 1, 1, 1]>(f, each)", "depthwise"),
        (32, 3, "MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)", "+maxpool"),
        (1, 3, "Identity(f)", "dequantize"),
    ],
)
def test_a_table_serves_the_epilogue_of_a_convolution(target, filters, taps, after, fused, monkeypatch):
    model = make_model(
        f"""s = Conv(x, w)  q = QuantizeLinear(s, sx, zx)  {SWISH}
        f = DequantizeLinear(r, sy, zy)  y = {after}""",
        "float[2, 16, 29, 31] x",
        w=random(filters, 16, taps, taps) / taps / 2,
        each=random(filters, 1, 3, 3),
        **steps(),
    )
    feed = {"x": random(2, 16, 29, 31)}
    kernels = kernels_if_a_table_changes_nothing(model, feed, monkeypatch, runnable(target))
    assert any("quantize+lookup" in kernel and fused in kernel for kernel in kernels)


def test_a_table_inside_a_loop_outlives_the_steps_between(monkeypatch):
    model = make_model(
        f"""y = Loop(trips, , x) <body =
        turn (int64 n, bool go, uint8[40, 50] q) => (bool on, uint8[40, 50] next) {{
            on = Identity(go)  {SWISH}  t = Transpose(r)  next = Reshape(t, shape) }}>""",
        "uint8[40, 50] x",
        trips=np.int64(3),
        shape=ints(40, 50),
        **steps() | {"sy": np.float32(0.027)},
    )
    assert "table" in kernels_if_a_table_changes_nothing(model, {"x": integers("uint8", 40, 50)}, monkeypatch)


@pytest.mark.parametrize("middle", ["Mul(a, fine)", "PRelu(g, slopes)"])
def test_what_is_cheap_or_varies_by_channel_is_not_looked_up(middle):
    model = make_model(
        f"a = DequantizeLinear(q, sx, zx)  g = Gelu(a)  e = {middle}  r = QuantizeLinear(e, sy, zy)",
        "uint8[N, 24] q",
        "r",
        slopes=random(24),
        **steps() | {"fine": np.float32(0.77)},
    )
    assert "table" not in assert_within_a_step(model, q=integers("uint8", 99, 24))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(("again", "is_needless"), [("sx, zx", True), ("sy, zx", False), ("sx, zy", False)])
def test_a_view_is_quantised_again_only_if_the_steps_differ(dtype, again, is_needless):
    model = make_model(
        f"""q = QuantizeLinear(x, sx, zx)  a = DequantizeLinear(q, sx, zx)
        t = Transpose<perm = [0, 2, 1]>(a)  part, rest = Split<axis = 1, num_outputs = 2>(t)
        r = QuantizeLinear(part, {again})  y = DequantizeLinear(r, sx, zx)""",
        "float[N, 9, 20] x",
        opset=21,
        **steps(dtype),
    )
    kernels = assert_agrees(model, 3 * random(3, 9, 20), tolerance=0)
    assert "+".join(kernels).count("+quantize") == (1 if is_needless else 2)


def test_four_bits_still_saturate_on_the_steps_of_eight():
    model = make_model(
        """a = DequantizeLinear(q, sx)  t = Transpose(a)  r = QuantizeLinear<output_dtype = 21>(t, sx)
        y = DequantizeLinear(r, sx)""",
        "uint8[9, 20] q",
        opset=21,
        sx=np.float32(0.5),
    )
    with build(model) as compiled:
        q = integers("uint8", 9, 20)
        np.testing.assert_array_equal(compiled(q), np.minimum(q.T, 15) / 2)


@pytest.mark.parametrize("outputs", ["y", "y joined", "y r"])
def test_parts_are_quantised_before_they_are_joined(outputs):
    model = make_model(
        """a = DequantizeLinear(q, sx, zx)  b = DequantizeLinear(q, sy, zy)  c = Relu(x)
        joined = Concat<axis = 1>(a, b, c, a, token)  r = QuantizeLinear(joined, sx, zx)
        y = DequantizeLinear(r, sx, zx)""",
        "uint8[3, 21] q, float[3, 5] x",
        outputs,
        token=random(3, 1),
        **steps() | {"sy": np.float32(0.0291234)},
    )
    kernels = assert_agrees(model, (integers("uint8", 3, 21), random(3, 5)), tolerance=0)
    assert any(kernel.startswith("relu+div+quantize") for kernel in kernels) == ("joined" not in outputs)


def test_a_chain_of_views_may_be_longer_than_pythons_stack():
    chain = " ".join(f"t{n + 1} = Transpose(t{n})" for n in range(1201))
    body = f"t0 = DequantizeLinear(q, sx, zx)  {chain}  y = QuantizeLinear(t1201, sx, zx)"
    assert_agrees(make_model(body, "uint8[9, 20] q", **steps()), integers("uint8", 9, 20), tolerance=0)
