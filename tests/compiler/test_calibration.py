"""8-bit products that have seen a sample."""

import numpy as np
import pytest

import tvmrun
from tests.models import assert_close, random, reference, save_model
from tvmrun.kernels import methods

CHANNELS = 128
LEVELS = np.float32(np.arange(CHANNELS) % 16 == 0) * 60  # a few channels are large and steady
# The graph; the input's shape, with the channels last; the weights' shapes.
MODELS = {
    "matmul": ("y = MatMul(x, w)", (40, CHANNELS), {"w": (CHANNELS, 200)}),
    "conv": (
        "i = Transpose<perm = [0, 3, 1, 2]>(x)  y = Conv<strides = [2, 2]>(i, w)",
        (9, 9, CHANNELS),
        {"w": (70, CHANNELS, 3, 3)},
    ),
    "expansion": (
        "i = Transpose<perm = [0, 3, 1, 2]>(x)  e = Conv(i, w)  y = Conv<group = 512>(e, d)",
        (9, 9, CHANNELS),
        {"w": (512, CHANNELS, 1, 1), "d": (512, 1, 3, 3)},
    ),
}


@pytest.fixture(autouse=True, params=[methods.INT8, methods.SHORT_INT8])
def one_product_of_bytes(monkeypatch, request):
    available = methods.available

    def only(dtype, weights, channels, target, bits, *more):
        eight = bits == 8 and weights is not None
        return (request.param,) if eight else available(dtype, weights, channels, target, bits, *more)

    monkeypatch.setattr(methods, "available", only)


def save(folder, name, batch):
    body, shape, weights = MODELS[name]
    inputs, outputs = (", ".join(map(str, sizes)) for sizes in ((batch, *shape), "?" * (1 + len(shape))))
    text = f"(float[{inputs}] x) => (float[{outputs}] y) {{ {body} }}"
    return save_model(folder / "model.onnx", text, **{key: random(*each) for key, each in weights.items()})


def error_of(path, sample, x):
    model = tvmrun.load(tvmrun.compile(path, precision="int8", sample={"x": sample}))
    assert any("int8" in layer.kernel for layer in model.variant.layers)
    return np.std(model(x) - reference(path, {"x": x})[0])


@pytest.mark.parametrize(("name", "batch"), [("matmul", 1), ("matmul", "n"), ("conv", 1), ("expansion", 1)])
def test_steady_channels_do_not_swamp_the_others(tmp_path, name, batch):
    path, (x, *samples) = save(tmp_path, name, batch), random(5, 1, *MODELS[name][1]) + LEVELS
    assert error_of(path, np.concatenate(samples), x) < error_of(path, samples[0], x) / 4


@pytest.mark.parametrize("level", [0, 1, 1e20])
def test_inputs_far_outside_the_sample_are_not_clipped(tmp_path, level):
    """Even if the sample never varies."""
    path, sample = save(tmp_path, "matmul", 1), np.full((4, 40, CHANNELS), level, "f4")
    model = tvmrun.load(tvmrun.compile(path, precision="int8", sample={"x": sample}))
    x = random(1, 40, CHANNELS) * np.float32(1e3 * max(level, 1))
    assert_close(model(x), reference(path, {"x": x})[0], 4e-2)


def test_the_reported_error_covers_samples_that_were_held_out(tmp_path):
    path, sample = save(tmp_path, "matmul", 1), random(2, 1, CHANNELS).repeat(40, 1)
    model = tvmrun.load(tvmrun.compile(path, precision="int8", sample={"x": sample}))
    seen, unseen = (np.abs(model(x) - reference(path, {"x": x})[0]).max() for x in sample[:, None])
    assert seen < 1e-3 < unseen and model.manifest.check["loss"]["error"] > 1e-3


def test_a_sample_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(tvmrun.Error, match="sample"):
        tvmrun.compile(save(tmp_path, "matmul", 1), precision="int8", sample={"x": random(4, 3, 3)})
