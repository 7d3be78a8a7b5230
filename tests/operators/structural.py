"""Builds one-line models without the build's own check, and compares them with onnxruntime."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

from tests.graphs import usual_target
from tests.models import assert_close
from tvmrun import artifact
from tvmrun.compiler.driver import Job
from tvmrun.runtime import settings
from tvmrun.runtime.model import Model


def ints(*values):
    return np.array(values, "int64")


def make_model(body, inputs, outputs="y", opset=20, **weights):
    """`inputs` and `body` are in ONNX's text syntax; the outputs' types are left to inference."""
    text = f'<ir_version: 10, opset_import: ["" : {opset}]> test ({inputs}) => () {{ {body} }}'
    model = onnx.parser.parse_model(text)
    if "com.microsoft." in body:
        model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs.split())
    return onnx.shape_inference.infer_shapes(model)


def build(model, threads=2, target=None):
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(folder, "model.onnx"), Path(folder, "model.tvmrun")
        onnx.save(model, source)
        job = Job(source, threads=threads, target=target or usual_target())
        imported = job.imported()
        manifest = artifact.Manifest(imported.inputs, imported.outputs, [])
        artifact.write(path, manifest, [job.build(imported, lambda space: None)], durable=False)
        return Model(path, settings.resolve(threads=threads))


def reference_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_agrees(model, *calls, tolerance=1e-5, target=None):
    """Each call is an array, or a tuple of them in the inputs' order. Returns the kernels' names."""
    session = reference_session(model)
    with build(model, target=target) as compiled:
        for call in calls:
            arrays = call if isinstance(call, tuple) else [call]
            feed = {x.name: np.asarray(array) for x, array in zip(model.graph.input, arrays, strict=True)}
            for actual, expected in zip(compiled.run(None, feed), session.run(None, feed), strict=True):
                assert_close(actual, expected, tolerance)
        return [layer.kernel for layer in compiled.variant.layers]
