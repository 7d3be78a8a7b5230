"""The check passes right builds of awkward models, and names the layer in wrong ones."""

import threading

import numpy as np
import onnx
import pytest

import tvmrun
from tests.models import random, save_model
from tvmrun import artifact
from tvmrun.cli.inspect import describe_check
from tvmrun.compiler.frontend.importer import import_model
from tvmrun.compiler.verify import check, feeds, verify, worker


def check_of(path, **options):
    return artifact.read(tvmrun.compile(path, **options)).manifest.check


def build(source, path, outputs=None):
    """Compile `source`, with other outputs if asked."""
    model = onnx.load(source)
    if outputs:
        del model.graph.output[:]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    onnx.save(model, path.with_suffix(".onnx"))
    return tvmrun.compile(path.with_suffix(".onnx"), path)


def verify_against(right, built, sample=None, hidden=None):
    """Check a build of `built` against `right`. Exposing `hidden` cures it, as it would a bad fusion."""

    def rebuild(names, path):
        build(right if hidden in names else built, path, names)

    wrong = build(built, right.with_name("built.tvmrun"))
    return verify(
        right, wrong, constants={}, types=import_model(right, {}, {}).types, sample=sample, rebuild=rebuild
    )


def pair(folder, text, old, new, **weights):
    assert old in text
    return (
        save_model(folder / "right.onnx", text, **weights),
        save_model(folder / "other.onnx", text.replace(old, new), **weights),
    )


CHAIN = "(float[4, 8] x) => (float[4, 8] y) { a = Mul(x, w) b = Relu(a) c = Add(b, w) y = Neg(c) }"


def test_a_right_build_records_its_reference_and_error(tmp_path):
    result = check_of(save_model(tmp_path / "m.onnx", CHAIN, w=random(8)))
    assert (result["status"], result["reference"]) == ("passed", "onnxruntime")
    assert result["error"] < 1e-6


def test_a_wrong_layer_is_named_rather_than_those_after_it(tmp_path):
    with pytest.raises(tvmrun.Error, match=r"disagrees with onnxruntime, first at layer 'b' \(Relu\)"):
        verify_against(*pair(tmp_path, CHAIN, "Relu", "Abs", w=random(8)))


def test_a_fault_that_only_fused_layers_have_is_named(tmp_path):
    with pytest.raises(tvmrun.Error, match=r"first at layer 'c' \(Add\)"):
        verify_against(*pair(tmp_path, CHAIN, "Add", "Sub", w=random(8)), hidden="b")


@pytest.mark.parametrize(
    ("text", "old", "new", "layer"),
    [
        ("(float[9, 5] x) => (int64[9, 1] y) { a = Neg(x) y = ArgMax<axis = 1>(a) }", "Neg", "Abs", "'a'"),
        ("(float[99] x) => (float[99] y) { a = Exp(x) y = Round(a) }", "Round", "Floor", "'y'"),
        ("(float[3, 3] x) => (float[A, B] y) { y = Flatten<axis = 1>(x) }", "axis = 1", "axis = 0", "'y'"),
        ("(float[9] x) => (float[9] y) { y = Mul(x, tiny) }", "x, tiny", "x, tinier", "'y'"),
        ("(int64[9] x) => (int64[9] y) { a = Add(x, big) y = Add(a, one) }", "Add(a", "Sub(a", "'y'"),
        ("(float[9] x) => (float[9] y) { y = Abs(x) }", "Abs", "Sqrt", "'y'"),
        # Right for one row, and wrong for several.
        ("(float[N, 4] x) => (float[N, 4] y) { y = Softmax<axis = 1>(x) }", "axis = 1", "axis = 0", "'y'"),
    ],
    ids=["before ArgMax", "threshold", "shape", "tiny values", "large integers", "NaN", "dynamic"],
)
def test_wrong_builds_are_refused(tmp_path, text, old, new, layer):
    weights = {
        "tiny": np.float32(1e-20),
        "tinier": np.float32(9e-21),
        "big": np.int64(2**60),
        "one": np.int64(1),
    }
    with pytest.raises(tvmrun.Error, match=f"first at layer {layer}"):
        verify_against(*pair(tmp_path, text, old, new, **weights))


@pytest.mark.parametrize(
    ("result", "decision"),
    [
        ("int64[1] y", "y = ArgMax(a)"),
        ("float[3] v, int64[3] y", "v, y = TopK(a, three)"),
        ("float[8] y", "y = Floor(a)"),
        ("int32[8] y", "y = Cast<to = 6>(a)"),
        ("int64[1, N] y", "b = Less(a, one) y = NonZero(b)"),
        ("float[8] y", "b = Sub(a, one) y = Identity(b)"),
    ],
    ids=["ArgMax", "TopK", "Floor", "Cast", "NonZero", "cancellation"],
)
def test_a_last_bit_that_changes_the_answer_is_not_a_fault(tmp_path, result, decision):
    text = f"(float[8] x) => ({result}) {{ a = Mul(x, exact) {decision} }}"
    rounded = np.ones(8, "float32")
    rounded[:2] = np.nextafter(np.float32(1), 0)
    weights = {
        "exact": np.ones(8, "float32"),
        "rounded": rounded,
        "one": np.float32(1),
        "three": np.array([3]),
    }
    outcome = verify_against(
        *pair(tmp_path, text, "exact", "rounded", **weights), {"x": np.ones(8, "float32")}
    )
    assert (outcome["status"], outcome["reference"]) == ("passed", "onnxruntime, layer by layer")
    assert "the model magnifies rounding errors" in describe_check(outcome)


def test_a_last_bit_of_huge_logits_that_only_the_fused_build_has_is_not_a_fault(tmp_path):
    text = "(float[1] x) => (float[4] y) { a = Abs(x) b = Mul(a, exact) y = Softmax(b) }"
    exact = np.full(4, 1e20, "float32")
    models = pair(
        tmp_path, text, "exact", "rounded", exact=exact, rounded=exact * np.float32([1, 1, 1, 1.000001])
    )
    assert verify_against(*models, hidden="a")["reference"] == "onnxruntime, layer by layer"


def test_half_precision_computed_in_single_passes(tmp_path):
    text = "(float16[64] x) => (float16[64] y) { a = Add(x, big) y = Sub(a, big) }"
    assert check_of(save_model(tmp_path / "m.onnx", text, big=np.float16(300)))["status"] == "passed"


def test_the_newest_opset_and_ir_version_are_checked_by_onnxruntime(tmp_path):
    path = save_model(tmp_path / "m.onnx", "(float[4] x) => (float[4] y) { y = Relu(x) }")
    model = onnx.load(path)
    model.ir_version, model.opset_import[0].version = onnx.IR_VERSION, onnx.defs.onnx_opset_version()
    onnx.save(model, path)
    assert check_of(path)["reference"] == "onnxruntime"


def test_a_type_that_onnxruntime_lacks_is_checked_by_the_reference_evaluator(tmp_path):
    path = save_model(tmp_path / "m.onnx", "(bfloat16[4] x) => (bfloat16[4] y) { y = Add(x, x) }")
    assert check_of(path)["reference"] == "onnx.reference"


def test_sizes_that_the_model_refuses_are_skipped(tmp_path):
    text = "(float[1, 4, H, W] x) => (float[1, 64, A, B] y) { y = SpaceToDepth<blocksize = 4>(x) }"
    assert check_of(save_model(tmp_path / "m.onnx", text))["status"] == "passed"


def test_sizes_differ_between_tries_and_agree_between_inputs():
    specs = [artifact.TensorSpec(name, "int64", ["batch", "length"]) for name in ("ids", "mask")]
    shapes = [[spec.shape for spec in sized] for sized in feeds.sizings(specs)]
    assert all(ids == mask for ids, mask in shapes)
    assert all(first != second for first, second in zip(shapes[0][0], shapes[1][0], strict=True))


RESHAPE = "(float[7, 11] x, int64[2] shape) => (float[A, B] y) { y = Reshape<allowzero = 1>(x, shape) }"


def test_without_valid_inputs_the_build_is_unchecked_and_says_how_to_check_it(tmp_path):
    path = save_model(tmp_path / "m.onnx", RESHAPE)
    result = check_of(path)
    assert result["status"] == "unchecked" and "--sample" in result["reason"]
    assert check_of(path, sample={"x": random(7, 11), "shape": np.array([11, 7])})["status"] == "passed"


def test_a_sample_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(tvmrun.Error, match="sample"):
        check_of(save_model(tmp_path / "m.onnx", CHAIN, w=random(8)), sample={"x": random(3, 3)})


def test_a_frozen_input_reaches_the_reference(tmp_path):
    path = save_model(tmp_path / "m.onnx", RESHAPE)
    assert check_of(path, constants={"shape": np.array([11, 7])})["reference"] == "onnxruntime"


def test_quantisation_steps_after_float_arithmetic_pass_and_a_wrong_scale_does_not(tmp_path):
    text = """(float[64, 64] x) => (float[64, 64] y) {
        a = MatMul(x, w)
        q = QuantizeLinear(a, step, zero)
        b = DequantizeLinear(q, step, zero)
        y = MatMul(b, w)
    }"""
    w = random(64, 64) / 8
    weights = {"w": w, "near": w * np.float32(1.0001), "step": np.float32(0.1), "other": np.float32(0.102)}
    weights["zero"] = np.int8(0)
    assert (
        "layer by layer" in verify_against(*pair(tmp_path, text, "x, w", "x, near", **weights))["reference"]
    )
    with pytest.raises(tvmrun.Error, match=r"first at layer 'q' \(QuantizeLinear\)"):
        verify_against(*pair(tmp_path, text, "a, step", "a, other", **weights))


@pytest.fixture
def endless(tmp_path):
    """Checks a plain build against a model that never ends."""
    text = """(float[1] x) => (float[1] y) {
        y = Loop("", yes, x) <body = body (int64 i, bool go, float[1] v) => (bool again, float[1] next) {
            again = Identity(go)
            next = Neg(v)
        }>
    }"""
    source = save_model(tmp_path / "endless.onnx", text, yes=np.array(True))
    plain = save_model(tmp_path / "plain.onnx", "(float[1] x) => (float[1] y) { y = Neg(x) }")
    built = tvmrun.compile(plain)
    yield lambda: verify(source, built, constants={}, types={}, sample=None, rebuild=None)
    assert check_of(plain)["status"] == "passed"


def test_an_endless_loop_leaves_the_build_unchecked_and_the_next_check_works(endless, monkeypatch):
    monkeypatch.setattr(check, "SECONDS_FOR_MADE_UP_INPUTS", 1.0)
    result = endless()
    monkeypatch.undo()
    assert result["status"] == "unchecked" and "did not finish" in result["reason"]


def test_a_reference_that_crashes_leaves_the_build_unchecked_and_the_next_check_works(endless, monkeypatch):
    take = worker._take

    def doomed():
        taken = take()
        threading.Timer(0.1, taken.process.kill).start()
        return taken

    monkeypatch.setattr(worker, "_take", doomed)
    result = endless()
    monkeypatch.undo()
    assert result["status"] == "unchecked" and "onnxruntime crashed" in result["reason"]


QUANTISED = """(uint8[N, 64] x) => (uint8[N, 64] y) {
    a = com.microsoft.QGemm(x, one, zero, w, fine, signed_zero, , coarse, middle)
    b = com.microsoft.QLinearAdd(a, one, middle, x, one, zero, two, zero)
    y = com.microsoft.QLinearMul(b, fine, zero, a, one, zero, two, zero) }"""


def quantised_pair(folder, old, new):
    """Its weights are large enough to saturate onnxruntime's products on a CPU without VNNI."""
    scales = {"one": 1, "two": 2.1, "fine": 0.01, "coarse": 21, "other": 2.3}
    weights = {name: np.float32(value) for name, value in scales.items()}
    weights |= {"zero": np.uint8(0), "middle": np.uint8(128), "signed_zero": np.int8(0)}
    return pair(folder, QUANTISED, old, new, w=np.int8(127 * np.sign(random(64, 64))), **weights)


BYTES = {"x": np.random.default_rng(0).integers(0, 256, (9, 64), "uint8")}


def test_products_that_saturate_in_onnxruntime_are_not_a_fault(tmp_path):
    check = check_of(quantised_pair(tmp_path, "", "")[0], sample=BYTES)
    assert (check["status"], check["reference"].split(",")[0]) == ("passed", "onnxruntime")


def test_a_wrong_layer_is_named_among_operators_that_onnx_does_not_know(tmp_path):
    with pytest.raises(tvmrun.Error, match=r"first at layer 'b' \(QLinearAdd\)"):
        verify_against(
            *quantised_pair(tmp_path, "one, zero, two, zero)\n", "one, zero, other, zero)\n"), BYTES
        )


def test_sums_that_all_lie_half_way_between_steps_pass_and_a_wrong_addend_does_not(tmp_path):
    text = """(uint8[N, 64] x) => (uint8[N, 64] y) {
        a = DequantizeLinear(x, step, middle)  b = Add(a, one)  y = QuantizeLinear(b, step, zero) }"""
    weights = {"step": np.float32(2 / 255), "one": np.float32(1), "less": np.float32(0.99)}
    paths = pair(tmp_path, text, "a, one", "a, less", middle=np.uint8(128), zero=np.uint8(0), **weights)
    assert check_of(paths[0], sample=BYTES)["status"] == "passed"
    with pytest.raises(tvmrun.Error, match=r"first at layer 'b' \(Add\)"):
        verify_against(*paths, BYTES)


@pytest.mark.parametrize("rows", ["4", "N"])
def test_inner_tensors_too_large_to_compare_leave_the_build_unchecked(tmp_path, monkeypatch, rows):
    paths = pair(tmp_path, CHAIN.replace("4,", f"{rows},"), "Relu", "Abs", w=random(8))
    monkeypatch.setattr(check.cgroup, "memory_limit", lambda: 100 * check.COPIES_OF_EXPOSED)
    result = verify_against(*paths, {"x": random(4, 8)})
    assert result["status"] == "unchecked"
    assert "more memory than there is" in result["reason"]
