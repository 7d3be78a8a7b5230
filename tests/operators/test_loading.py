"""Files, signatures, functions and refusals."""

import numpy as np
import onnx
import onnx.parser
import pytest

import tvmrun
from tests.models import assert_matches_reference, random, save_model
from tests.operators.structural import assert_agrees, build, make_model
from tvmrun.compiler.frontend.importer import import_model
from tvmrun.compiler.frontend.operators import CONVERTERS

ADD = "(float[N, 3] a, float[N, 3] b, int64 k) => (float[rows, 3] y) { y = Add(a, b) }"


def refusal(path, shapes=None, constants=None):
    with pytest.raises(tvmrun.Error) as caught:
        import_model(path, shapes or {}, constants or {})
    return str(caught.value)


def test_files_that_are_not_models(tmp_path):
    path = tmp_path / "my model.onnx"
    assert "No such file" in refusal(path)
    assert "Is a directory" in refusal(tmp_path)
    whole = save_model(path, ADD, w=random(100)).read_bytes()
    for content, cause in [
        (b"", "empty"),
        (whole[:200], "cut short"),
        (b"hello, world", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
    ]:
        path.write_bytes(content)
        assert cause in refusal(path)


@pytest.mark.parametrize(
    ("shapes", "constants", "message"),
    [
        ({"aa": (1, 3)}, {}, "did you mean 'a'"),
        ({"a": (1, 4)}, {}, "is 1x4, but the model takes Nx3"),
        ({"a": (3,)}, {}, "but the model takes Nx3"),
        ({"a": (-1, 3)}, {}, "must list sizes"),
        ({"a": "1x3"}, {}, "must list sizes"),
        ({}, {"z": 1}, "no input 'z' to freeze"),
        ({}, {"k": 1.5}, "must hold int64"),
        ({}, {"k": "one"}, "must hold int64"),
        ({}, {"b": [1, 2, 3]}, "but the model takes Nx3"),
    ],
)
def test_shapes_and_constants_are_checked(tmp_path, shapes, constants, message):
    assert message in refusal(save_model(tmp_path / "m.onnx", ADD), shapes, constants)


def test_named_dimensions_are_shared_and_kept(tmp_path):
    path = save_model(tmp_path / "m.onnx", ADD)
    assert import_model(path, {}, {}).outputs[0].shape == ["rows", 3]
    fixed = import_model(path, {"a": (2, 3)}, {"k": 4.0})
    assert [spec.shape for spec in (*fixed.inputs, *fixed.outputs)] == [[2, 3]] * 3
    assert fixed.constants["k"].dtype == "int64"


@pytest.mark.parametrize("name", ["?", "None", ""])
def test_placeholder_names_are_not_tied_together(name):
    model = make_model("y = Relu(x)", "float[A, B] x")
    for dimension in model.graph.input[0].type.tensor_type.shape.dim:
        dimension.dim_param = name
    assert_agrees(model, random(2, 5))


def test_an_initializer_that_is_also_an_input(tmp_path):
    path = save_model(
        tmp_path / "m.onnx", "(float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=random(2)
    )
    for constants, weights in [({}, random(2)), ({"w": [3, 4]}, np.float32([3, 4]))]:
        with tvmrun.load(tvmrun.compile(path, constants=constants)) as model:
            np.testing.assert_array_equal(model(np.ones(2, "float32")), weights)


def test_external_weights(tmp_path):
    text = "(float[N, 600] x) => (float[N, 500] y) { h = MatMul(x, w)  y = Add(h, b) }"
    path, data = save_model(tmp_path / "m.onnx", text, w=random(600, 500), b=random(500)), tmp_path / "m.data"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=data.name)
    assert_matches_reference(path, {"x": random(2, 600)})
    data.write_bytes(data.read_bytes()[:-8])
    assert "m.data is cut short" in refusal(path)
    (inner := tmp_path / "inner").mkdir()
    (inner / data.name).symlink_to(data)
    path = path.rename(inner / path.name)
    assert "outside its own folder" in refusal(path)
    (inner / data.name).unlink()
    assert "m.data, which holds the weights" in refusal(path)


def test_everything_unsupported_is_named_at_once(tmp_path):
    text = """(float[2] x, bool c) => (float[2] y) {
        [unused] u = MaxRoiPool(x)
        [dice] r = Multinomial(x)
        [words] b = StringNormalizer(r)
        y = If<then_branch = a () => (float[2] t) { [mine] t = acme.Magic(b) },
               else_branch = b () => (float[2] e) { e = Identity(x) }>(c) }"""
    message = refusal(save_model(tmp_path / "m.onnx", text))
    assert "Multinomial at 'dice'; StringNormalizer at 'words'; acme.Magic at 'mine'" in message
    assert "MaxRoiPool" not in message


def test_opsets_outside_the_range(tmp_path):
    assert "Add of opset 6" in refusal(save_model(tmp_path / "m.onnx", ADD, opset=6))
    assert "newest known" in refusal(
        save_model(tmp_path / "m.onnx", ADD, opset=onnx.defs.onnx_opset_version() + 1)
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[step] y = Add(x, nothing)", "step (Add): nothing makes its input 'nothing'"),
        ("[step] y = Sqrt(k)", "step (Sqrt): its input X cannot be int64"),
        ("[step] y = Add(x, k)", "step (Add): its inputs must have one type"),
        ("a = Neg(y) y = Neg(a)", "depends on itself"),
        ("z = Neg(x)", "nothing makes its output 'y'"),
    ],
)
def test_damaged_graphs(tmp_path, body, message):
    assert message in refusal(
        save_model(tmp_path / "m.onnx", f"(float[2] x, int64 k) => (float[2] y) {{ {body} }}")
    )


def test_a_fault_in_a_converter_names_its_node(tmp_path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Add", lambda node: [][0])
    assert refusal(save_model(tmp_path / "m.onnx", ADD)).startswith("y (Add): cannot convert it: IndexError")


def test_nodes_out_of_order():
    assert build(make_model("y = Neg(a) a = Relu(x)", "float[2] x"))(np.float32([-1, 2])).tolist() == [0, -2]


FUNCTIONS = """<ir_version: 10, opset_import: ["" : 20, "mine" : 1]>
    test (float[N] x) => (float[N] y) {{ a = mine.Outer<leak = 0.5>(x)  y = mine.Inner(a) }}
    <domain: "mine", opset_import: ["" : 20, "mine" : 1]>
    Outer <leak> (x) => (y) {{ a = mine.Inner<slope: float = @leak>(x)  y = {}(a) }}
    <domain: "mine", opset_import: ["" : 20]>
    Inner <slope: float = 0.25> (x, low) => (y) {{
        a = LeakyRelu<alpha: float = @slope>(x)  y = Clip(a, low) }}"""


def test_local_functions(tmp_path):
    model = build(onnx.parser.parse_model(FUNCTIONS.format("Neg")))
    assert model(np.float32([-8, 8])).tolist() == [4, -2]
    onnx.save(onnx.parser.parse_model(FUNCTIONS.format("mine.Outer")), tmp_path / "m.onnx")
    assert "nest over" in refusal(tmp_path / "m.onnx")


def test_attention_is_expanded_for_any_length():
    body = "y = Attention<is_causal = 1, q_num_heads = 4, kv_num_heads = 2>(q, k, k)"
    model = make_model(body, "float[B, S, 32] q, float[B, S, 16] k", opset=23)
    assert_agrees(model, (random(2, 5, 32), random(2, 5, 16)), (random(1, 19, 32), random(1, 19, 16)))
