"""The attention kernel over random sizes, layouts and knob values, against NumPy."""

import operator
import random as randomness

import numpy as np
import pytest

from tests.graphs import load_graph, runnable
from tests.kernels.test_templates import any_knobs, seeded, seeds
from tests.models import assert_close, random
from tvmrun.compiler.frontend.operators.matmul import matmul
from tvmrun.kernels.attention import CHOICES, CHUNK
from tvmrun.kernels.reductions import Softmax
from tvmrun.kernels.target import TARGETS


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
@seeded
@seeds
def test_attention(target, seed):
    rng = randomness.Random(seed)
    rows, keys = rng.choice([1, 2, 3, 50]), rng.choice([1, 7, 49, 128, 400, 800])
    depth, features = (rng.choice([10, 16, 40, 64]) for _ in range(2))
    order = rng.choice([(0, 1, 2), (1, 0, 2)])  # heads lie apart, or side by side
    sizes = [(rows, depth), (keys, depth), (keys, features)]
    q, k, v = (random(3, *size, seed=n) for n, size in enumerate(sizes))
    bias, arrays = random(rows, keys, seed=4), [x.transpose(order) for x in (q, k, v)]
    m, n = (name if rng.random() < 0.5 else size for name, size in (("m", rows), ("n", keys)))
    shapes = [(3, m, depth), (3, n, depth), (3, n, features)]

    def build(graph, *inputs):
        q, k, v = (graph.permute(x, order) for x in inputs[:3])
        scores = matmul(graph, q, graph.permute(k, (0, 2, 1)))
        scores = graph.elementwise("add", operator.add, scores, inputs[3])
        return matmul(graph, graph.emit(Softmax((2,)), [scores], scores.shape), v)

    types = [*(tuple(shape[axis] for axis in order) for shape in shapes), (m, n)]
    model = load_graph(build, *types, target=runnable(target), choose=any_knobs(rng))
    weights = np.exp(np.float64(q) @ k.mT + bias)
    assert [layer.kernel for layer in model.variant.layers if layer.kernel != "copy"] == ["attention"]
    assert_close(model(*arrays, bias), np.float32(weights / weights.sum(-1, keepdims=True) @ v), 1e-5)


def test_no_panel_of_keys_straddles_two_chunks():
    widths = {vectors * target.lanes for vectors in CHOICES["vectors"] for target in TARGETS.values()}
    assert all(CHUNK % width == 0 for width in widths)
