"""Artifacts for other CPUs, and for several."""

import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import tvmrun
from benchmarks import emulated
from tests.models import assert_close, random, reference, save_model
from tests.operators.test_between_quantised import SWISH, steps
from tvmrun import artifact
from tvmrun.compiler.graph import nodes_of
from tvmrun.compiler.job import Job
from tvmrun.compiler.verify.trial import make_trial
from tvmrun.host import cpu
from tvmrun.kernels.target import TARGETS, host_target, named_targets

needs_qemu = pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="qemu-user is not installed")

IDS = np.array([[3, 999, 0, 512]])
EDGES = np.float32([np.nan, np.inf, -np.inf, 3e9, -3e9, -2.5, 0, 2.5, 7])
FEEDS = [{"image": random(batch, 3, 20, 20), "edges": EDGES} for batch in (1, 3)]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return save_model(
        tmp_path_factory.mktemp("targets") / "network.onnx",
        """(float[N, 3, 20, 20] image, float[9] edges)
        => (float[N, 400, 10] scores, float[9] rectified, float[9] larger, int32[9] whole) {
            stem = Conv<pads = [1, 1, 1, 1]>(image, w0)
            active = Relu(stem)
            wide = Conv<pads = [1, 1, 1, 1]>(active, w1)
            deep = Conv<pads = [1, 1, 1, 1], group = 32>(wide, w2)
            flat = Reshape(deep, shape)
            rows = Transpose<perm = [0, 2, 1]>(flat)
            logits = MatMul(rows, w3)
            scores = Softmax(logits)
            rectified = Relu(edges)
            larger = Max(ones, edges)
            whole = Cast<to = 6>(edges)
        }""",
        w0=random(32, 3, 3, 3) / 5,
        w1=random(32, 32, 3, 3) / 17,
        w2=random(32, 1, 3, 3) / 3,
        w3=random(32, 10) / 4,
        shape=np.array([0, 32, 400]),
        ones=np.ones(9, "float32"),
    )


@pytest.fixture(scope="module")
def for_arm(network):
    return tvmrun.compile(network, network.with_name("arm.tvmrun"), target="aarch64", threads=2)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_model(
        tmp_path_factory.mktemp("targets") / "embedder.onnx",
        "(int64[1, 4] ids) => (float[1, 4, 200] y) { rows = Gather(table, ids)  y = MatMul(rows, w) }",
        table=random(4000, 256),
        w=random(256, 200),
    )


@pytest.fixture(scope="module")
def portable(embedder):
    return tvmrun.compile(embedder, target="x86-64-v3,x86-64-v4")


@needs_qemu
def test_an_arm_build_matches_the_reference(network, for_arm):
    (variant,) = artifact.read(for_arm).manifest.variants
    kernels = " ".join(layer.kernel for layer in variant.layers)
    assert variant.parallel and all(
        name in kernels for name in ("winograd", "depthwise", "matmul", "softmax")
    )
    outcome = emulated.compare(network, for_arm, FEEDS, "aarch64")
    assert outcome.target == "aarch64" and max(outcome.errors.values()) < emulated.TOLERANCE


@needs_qemu
def test_arm_looks_up_a_quantised_activation(tmp_path):
    source = save_model(tmp_path / "m.onnx", f"(uint8[N] q) => (uint8[N] r) {{ {SWISH} }}", **steps())
    built = tvmrun.compile(source, target="aarch64,x86-64-v4")
    assert all(variant.layers[-1].kernel == "lookup" for variant in artifact.read(built).manifest.variants)
    outcome = emulated.compare(source, built, [{"q": np.arange(515).astype("uint8")}], "aarch64")
    assert max(outcome.errors.values()) == 0


def test_an_arm_build_is_unchecked_and_refused_here(for_arm):
    assert artifact.read(for_arm).manifest.check["status"] == "unchecked"
    with pytest.raises(tvmrun.Error, match=r"built for aarch64.*this machine is x86_64"):
        tvmrun.load(for_arm)


def test_an_arm_host_builds_for_itself(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    info = {"Features": "fp asimd evtstrm crc32", "CPU implementer": "0x41", "CPU part": "0xd08"}
    monkeypatch.setattr(cpu, "_cpuinfo", lambda: info)
    assert [host_target()] == named_targets("aarch64") == [TARGETS["aarch64"]]


def test_variants_store_equal_weights_once(portable, embedder):
    assert portable.stat().st_size < 1.25 * embedder.stat().st_size
    assert_close(tvmrun.load(portable)(IDS), reference(embedder, {"ids": IDS})[0])


def test_loading_reads_only_the_chosen_variant(portable, tmp_path):
    opened, chosen = artifact.read(portable), tvmrun.load(portable).variant
    start, path = portable.stat().st_size - len(opened.body), tmp_path / "bit.tvmrun"
    for variant in opened.manifest.variants:
        content = bytearray(portable.read_bytes())
        content[start + variant.code.offset] ^= 1
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        with pytest.raises(tvmrun.Error, match="damaged"):
            (tvmrun.load if variant.code == chosen.code else artifact.read)(path)
        if variant.code != chosen.code:
            np.testing.assert_array_equal(tvmrun.load(path)(IDS), tvmrun.load(portable)(IDS))


@needs_qemu
def test_a_cpu_without_avx512_takes_the_variant_that_it_can_run(embedder, portable):
    outcome = emulated.compare(embedder, portable, [{"ids": IDS}], "Haswell")
    assert outcome.target == "x86-64-v3" and max(outcome.errors.values()) < emulated.TOLERANCE


@needs_qemu
def test_a_cpu_that_fits_no_variant_is_refused(embedder, portable):
    with pytest.raises(RuntimeError, match=r"refused: .*this CPU lacks .*avx2"):
        emulated.compare(embedder, portable, [{"ids": IDS}], "Nehalem")


def save_with_trial(built, source, path):
    """`built`, with a trial of the model `source`."""
    opened = artifact.read(built)
    trial = make_trial(source, tvmrun.compile(source), opened.manifest.inputs, {})
    artifact.write(path, opened.manifest, [opened.builds()[0]._replace(trial=trial)])
    return path


def test_a_trial_passes_once_and_refuses_a_wrong_build(tmp_path, monkeypatch):
    right, other = (
        save_model(tmp_path / f"{name}.onnx", f"(float[N, 3] x) => (float[N, 3] y) {{ y = {name}(x) }}")
        for name in ("Tanh", "Erf")
    )
    built = tvmrun.compile(right)
    with pytest.raises(tvmrun.Error, match="wrong 'y' on its stored inputs"):
        tvmrun.load(save_with_trial(built, other, tmp_path / "wrong.tvmrun"))
    path, marks = save_with_trial(built, right, tmp_path / "right.tvmrun"), {}
    # Not every file system keeps attributes.
    monkeypatch.setattr(os, "setxattr", lambda _, name, mark: marks.update({name: mark}))
    monkeypatch.setattr(os, "getxattr", lambda _, name: marks.get(name))
    assert tvmrun.load(path).variant.trial.size
    monkeypatch.setattr("tvmrun.runtime.trial.new_frame", None)
    assert_close(tvmrun.load(path)(random(2, 3)), np.tanh(random(2, 3)))


def test_outputs_that_rounding_may_change_make_no_trial(tmp_path):
    text = "(float[64] x) => (float[64] y) { large = Mul(x, scale)  y = Sin(large) }"
    source = save_model(tmp_path / "chaos.onnx", text, scale=np.float32(1e6))
    built = tvmrun.compile(source)
    assert make_trial(source, built, artifact.read(built).manifest.inputs, {}) == b""


def test_a_twin_for_the_building_cpu_is_loaded_by_its_family_alone(embedder, tmp_path, monkeypatch):
    monkeypatch.setattr("tvmrun.kernels.target._paired_speed", lambda target: 1.25)
    path = tvmrun.compile(embedder, tmp_path / "twins.tvmrun", target=host_target().name)
    assert tvmrun.load(path).variant.suits == cpu.family()
    monkeypatch.setattr(cpu, "identity", lambda: "Elsewhere-1-1")
    assert tvmrun.load(path).variant.suits == ""


def test_narrow_groups_are_joined_to_fill_each_variants_vectors(tmp_path):
    text = "(float[1, 32, 9, 9] x) => (float[1, 32, 7, 7] y) { y = Conv<group = 16>(x, w) }"
    source = save_model(tmp_path / "grouped.onnx", text, w=random(32, 2, 3, 3))
    variants = artifact.read(tvmrun.compile(source, target="x86-64-v3,x86-64-v2")).manifest.variants
    groups = {x.target: re.findall(r" g(\d+) ", str(x.layers)) for x in variants}
    assert groups == {"x86-64-v3": ["4"], "x86-64-v2": ["8"]}


@pytest.mark.parametrize(("extensions", "dtype"), [((), "float32"), (("avxvnni",), "int32")])
def test_the_target_decides_whether_a_quantised_convolution_sums_bytes(tmp_path, extensions, dtype):
    text = """(uint8[1, 8, 16, 16] x) => (float[1, 8, 12, 12] y) {
        image = DequantizeLinear(x, s)  weights = DequantizeLinear(w, s)  y = Conv(image, weights) }"""
    source = save_model(tmp_path / "bytes.onnx", text, w=np.int8(random(8, 8, 5, 5) * 9), s=np.float32(0.1))
    job = Job(source, target=replace(TARGETS["x86-64-v3"], extensions=extensions), portable=True)
    (convolution,) = (x for x in nodes_of(job.imported().function) if x.op.name.startswith("conv"))
    assert convolution.inputs[1].dtype == dtype
