"""Precision and targets."""

import os

import numpy as np
import pytest

import tvmrun
from tests.models import assert_close, random, reference, save_model
from tvmrun.compiler.mixing import MARGIN
from tvmrun.kernels.target import host_target


@pytest.fixture
def model(tmp_path):
    text = "(float[24, 256] x) => (float[24, 200] y) { h = MatMul(x, a)  r = Relu(h)  y = MatMul(r, b) }"
    return save_model(tmp_path / "model.onnx", text, a=random(256, 320), b=random(320, 200))


@pytest.mark.parametrize("precision", ["16bit", "int8"])
def test_fewer_bits_are_used_and_their_error_is_recorded(model, precision):
    batches = random(3, 24, 256)
    loaded = tvmrun.load(tvmrun.compile(model, precision=precision, sample={"x": batches.reshape(-1, 256)}))
    bytes_ = precision == "int8" and host_target().machine == "x86_64"
    assert all(("int8" if bytes_ else "int16") in layer.kernel for layer in loaded.variant.layers)
    pairs = [(loaded(x), reference(model, {"x": x})[0]) for x in batches]
    worst = max(np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs)
    loss = loaded.manifest.check["loss"]
    assert loss["error"] == pytest.approx(worst, rel=0.02) and 1e-5 < worst < (4e-2 if bytes_ else 2e-3)
    assert loss["top1_agreement"] == np.mean([a.argmax(1) == b.argmax(1) for a, b in pairs])


@pytest.mark.parametrize(("bound", "integers"), [(1e-6, False), (1e-3, True), (5e-2, True)])
def test_auto_keeps_its_bound_on_inputs_that_it_never_saw(model, bound, integers):
    path = tvmrun.compile(model, precision="auto", max_error=bound, sample={"x": random(8 * 24, 256)})
    loaded, x = tvmrun.load(path), random(24, 256, seed=5)
    assert any("int" in layer.kernel for layer in loaded.variant.layers) == integers
    assert loaded.manifest.check["loss"]["error"] <= bound
    assert_close(loaded(x), reference(model, {"x": x})[0], max(bound, 2e-6))


def test_auto_leaves_room_on_held_out_samples_that_are_harder_than_the_others(model):
    """Zeros are exact in any precision, and every second sample is held out."""
    samples = random(4, 24, 256)
    samples[::2] = 0

    def error(bound):
        path = tvmrun.compile(
            model, precision="auto", max_error=bound, sample={"x": samples.reshape(-1, 256)}
        )
        return tvmrun.load(path).manifest.check["loss"]["error"]

    fastest = error(1)
    assert fastest > 0 and error(1.1 * fastest) <= MARGIN * 1.1 * fastest


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"precision": "auto"}, "--max-error"),
        ({"precision": "auto", "max_error": 0.01}, "--sample"),
        ({"precision": "auto", "max_error": 0}, "positive"),
        ({"max_error": 0.01}, "--precision auto"),
        ({"precision": "16bit", "max_error": 1e-7}, "past 1e-07"),
    ],
)
def test_a_bound_that_cannot_be_kept_is_refused(model, options, cure):
    with pytest.raises(tvmrun.Error, match=cure):
        tvmrun.compile(model, **options)
    assert not model.with_suffix(".tvmrun").exists()


def test_one_artifact_holds_several_targets_and_the_best_is_loaded(model):
    loaded = tvmrun.load(tvmrun.compile(model, target="x86-64-v2, X86-64-V4,x86-64-v3"))
    generic = [variant.target for variant in loaded.manifest.variants if not variant.suits]
    assert generic == ["x86-64-v4", "x86-64-v3", "x86-64-v2"]
    assert loaded.variant.target == host_target().name
    assert loaded.manifest.check["unchecked_targets"] == ["x86-64-v4"] * (host_target().name != "x86-64-v4")
    assert_close(loaded(random(24, 256)), reference(model, {"x": random(24, 256)})[0])


@pytest.mark.parametrize("option", [{"precision": "int3"}, {"target": "z80"}])
def test_an_unknown_choice_is_refused_with_the_known_ones(model, option):
    with pytest.raises(tvmrun.Error, match=r"16bit|x86-64-v3"):
        tvmrun.compile(model, **option)


def test_tuning_straight_after_measuring_a_mix_has_every_core_and_keeps_the_bound(model, tmp_path):
    options = {"precision": "auto", "max_error": 2e-3, "sample": {"x": random(4 * 24, 256)}}
    report = tvmrun.tune(model, seconds=3, logs=tmp_path / "logs", **options)
    assert report.worker_masks == [sorted(os.sched_getaffinity(0))]
    assert 1e-6 < tvmrun.load(report.path).manifest.check["loss"]["error"] <= 2e-3
