"""The accuracy of the vector functions, and arithmetic at the edges of its types."""

import math as scalar

import numpy as np
import pytest

from tests.graphs import load_graph, runnable
from tests.models import random
from tests.operators.structural import assert_agrees, build, make_model
from tvmrun.kernels import math

EXACT = {
    math.exp: np.exp,
    math.expm1: np.expm1,
    math.log: np.log,
    math.log1p: np.log1p,
    math.sin: np.sin,
    math.cos: np.cos,
    math.tanh: np.tanh,
    math.erf: np.vectorize(scalar.erf),
    math.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    math.softplus: lambda x: np.logaddexp(x, 0),
}


@pytest.mark.parametrize(("target", "tolerance"), [("x86-64-v4", 1e-6), ("x86-64-v2", 5e-6)])
def test_functions_over_all_floats(target, tolerance):
    """Without fused multiply-add, exp loses a little for arguments in the tens."""
    edges = [0, 1, np.inf, np.nan, 88.7, 88.8, 1e-45, 3.4e38]
    with np.errstate(all="ignore"):
        patterns = np.random.default_rng(0).integers(0, 1 << 32, 50_000, "uint32").view("float32")
        x = np.concatenate(
            [patterns, np.linspace(-100, 100, 50_001), edges, np.negative(edges)], dtype="float32"
        )
        model = load_graph(
            lambda g, x: [g.elementwise("f", f, x) for f in EXACT], ("n",), target=runnable(target)
        )
        for actual, (function, exact) in zip(model(x), EXACT.items(), strict=True):
            expected = exact(x.astype("float64")).astype("float32")
            np.testing.assert_allclose(actual, expected, tolerance, 2e-38, err_msg=function.__name__)


@pytest.mark.parametrize("target", ["x86-64-v4", "x86-64-v2"])
def test_sines_keep_their_digits_beside_their_zeros(target):
    x = np.float32(np.arange(-1 << 21, 1 << 21, 7) * (np.pi / 2))
    functions = (math.sin, math.cos)
    model = load_graph(
        lambda g, x: [g.elementwise("f", f, x) for f in functions], ("n",), target=runnable(target)
    )
    for actual, function in zip(model(x), functions, strict=True):
        np.testing.assert_allclose(actual, EXACT[function](x.astype("float64")), 1e-6)
    assert np.signbit(model(np.float32([-0.0, 0.0]))[0]).tolist() == [True, False]


def test_gelu_vanishes_far_to_the_left():
    x = np.float32([-6, -1e3, -1e30, 6, 1e30])
    np.testing.assert_array_equal(build(make_model("y = Gelu(x)", "float[5] x"))(x), np.maximum(x, 0))


def test_nan_passes_through():
    body = "a = Relu(x) b = Clip(x, low, high) c = Max(low, x) d = Min(x, low) e = HardSwish(x) f = Sign(x)"
    model = build(make_model(body, "float[19] x", "a b c d e f", low=np.float32(0), high=np.float32(6)))
    assert np.isnan(model(np.full(19, np.nan, "float32"))).all()


def test_integer_division_never_traps():
    least = np.iinfo("int32").min
    model = build(
        make_model("q = Div(a, b) m = Mod(a, b) r = Mod<fmod = 1>(a, b)", "int32[N] a, int32[N] b", "q m r")
    )
    results = model(np.int32([7, -7, 7, least, 5]), np.int32([-2, 2, 0, -1, -1]))
    np.testing.assert_array_equal(results, [[-3, -3, 0, least, -5], [-1, 1, 0, 0, 0], [1, -1, 0, 0, 0]])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("size", [1, 37])
def test_whole_numbers_wrap_round(dtype, size):
    body = """opposite = Sub(zero, x)  next = Add(x, one)  grew = Greater(next, x)
        hash = Mul(x, large)  back = Div(hash, large)  bucket = Mod(hash, large)"""
    info = np.iinfo(dtype)
    constants = dict(zip(("zero", "one", "large"), np.array([0, 1, info.max // 3], dtype), strict=True))
    model = build(make_model(body, f"{dtype}[{size}] x", "opposite grew back bucket", **constants))
    for value in (5, 100, info.max):
        x, large = np.full(size, value, dtype), constants["large"]
        back = (x * large - np.fmod(x * large, large)) // large
        for actual, expected in zip(model(x), (-x, x + 1 > x, back, x * large % large), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_floats_out_of_range_cast_to_the_least_integer():
    model = build(make_model("y = Cast<to = 6>(x)", "float[5] x"))
    assert model(np.float32([np.nan, np.inf, -3e9, -2.9, 2.9])).tolist() == [-(1 << 31)] * 3 + [-2, 2]


def test_powers():
    exponents = {f"e{n}": np.float32(e) for n, e in enumerate([2, 3, -2, 0.5, -0.5, 1, 0, 2.5])}
    body = " ".join(f"y{name} = Pow(x, {name})" for name in exponents)
    model = make_model(body, "float[N] x", " ".join(f"y{name}" for name in exponents), **exponents)
    assert_agrees(model, np.abs(random(21)) + 0.1)


def test_a_long_chain_of_activations_and_masks_is_one_kernel():
    steps = (
        f"m{n} = Less(x{n}, limit) s{n} = Selu(x{n}) x{n + 1} = Where(m{n}, s{n}, x{n})" for n in range(15)
    )
    model = make_model(" ".join(steps), "float[N] x0", "x15", limit=np.float32(0.5))
    assert len(assert_agrees(model, random(37))) == 1
