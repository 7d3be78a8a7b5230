"""Random operators. Each bound is some seven standard errors wide, since their numbers have no seed."""

import math
import os

import numpy as np
import pytest

import tvmrun
from tests.graphs import usual_target
from tests.models import random, save_model
from tests.operators.structural import build, make_model

pytestmark = pytest.mark.skipif(bool(usual_target().gpu), reason="a GPU draws no random numbers")

COUNT = 200_003
NORMAL = np.vectorize(lambda x: (1 + math.erf((x - 3) / 2 / 2**0.5)) / 2)


@pytest.mark.parametrize(
    ("operator", "cumulative"),
    [
        (f"RandomNormal<shape = [{COUNT}], mean = 3.0, scale = 2.0>()", NORMAL),
        ("RandomNormalLike<mean = 3.0, scale = 2.0>(x)", NORMAL),
        (f"RandomUniform<shape = [{COUNT}], dtype = 11>()", lambda x: x),
        ("RandomUniformLike<low = -1.0, high = 3.0>(x)", lambda x: (x + 1) / 4),
    ],
)
def test_numbers_follow_their_distribution_and_never_each_other(operator, cumulative):
    model = build(make_model(f"a = {operator}  b = {operator}", "float[N] x", "a b"))
    (first, beside), (second, _) = (model(np.zeros(COUNT, "float32")) for _ in range(2))
    assert first.dtype == ("float64" if "dtype" in operator else "float32")
    shares = cumulative(np.sort(first))
    assert shares[0] >= 0 and np.abs(shares - np.arange(COUNT) / COUNT).max() < 4 / COUNT**0.5
    correlations = np.corrcoef([first, beside, second, np.roll(first, 1), np.roll(first, 16)])
    assert np.abs(correlations[0, 1:]).max() < 7 / COUNT**0.5


def test_coins_land_as_often_as_they_should():
    chances = np.repeat(np.float32([[0], [0.2], [1]]), COUNT, 1)
    never, sometimes, always = build(make_model("y = Bernoulli(x)", "float[3, N] x"))(chances).mean(1)
    assert never == 0 and abs(sometimes - 0.2) < 3 / COUNT**0.5 and always == 1


def test_each_step_of_a_loop_and_each_forked_child_draws_afresh():
    body = """last, y = Loop(n, , constant) <body = b (int64 i, bool go, float[4] s)
        => (bool on, float[4] t, float[4] u)
        { on = Identity(go)  t = Identity(s)  u = RandomNormalLike(constant) }>"""
    model = build(make_model(body, "int64 n", constant=random(4)))
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, model(np.int64(3)).tobytes())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        rows = [*model(np.int64(3)), *np.frombuffer(pipe.read(), "float32").reshape(3, 4)]
    os.waitpid(child, 0)
    assert len(np.unique(rows, axis=0)) == 6


def test_a_seed_is_refused():
    with pytest.raises(tvmrun.Error, match="cannot follow a seed"):
        build(make_model("y = RandomNormalLike<seed = 1.0>(x)", "float[4] x"))


@pytest.mark.parametrize(("level", "status"), [(0, "passed"), (1, "unchecked")])
def test_a_model_is_checked_only_on_a_sample_that_silences_its_noise(tmp_path, level, status):
    text = """(float[9] x, float level) => (float[9] y) {
        noise = RandomNormalLike(x)  scaled = Mul(noise, level)  y = Add(x, scaled)
    }"""
    sample = {"x": random(9), "level": np.array(level, "float32")}
    built = tvmrun.compile(save_model(tmp_path / "noisy.onnx", text), sample=sample)
    check = tvmrun.load(built).manifest.check
    assert check["status"] == status and ("random numbers" in check["reason"]) == bool(level)
