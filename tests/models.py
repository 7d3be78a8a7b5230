"""Small ONNX models for tests, and comparison with onnxruntime."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper

import tvmrun


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "float32")


def save_model(path, text, opset=20, **weights):
    """Write a graph in ONNX's text syntax, `(float[N, 3] x) => (float[N, 3] y) { y = Relu(x) }`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> test {text}')
    if "com.microsoft." in text:
        model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    onnx.save(model, path)
    return path


def save_classifier(path, size=32, classes=10, batch=1, seed=0):
    """A two-layer convolutional network; from 32 pixels up it is large enough to use the thread pool."""
    return save_model(
        path,
        f"""(float[{batch}, 3, {size}, {size}] input) => (float[{batch}, {classes}] logits) {{
            stem = Conv<pads = [1, 1, 1, 1]>(input, w0)
            active = Relu(stem)
            features = Conv<pads = [1, 1, 1, 1]>(active, w1)
            pooled = GlobalAveragePool(features)
            flat = Flatten(pooled)
            logits = MatMul(flat, w2)
        }}""",
        w0=random(32, 3, 3, 3, seed=seed) / 5,
        w1=random(32, 32, 3, 3, seed=seed) / 17,
        w2=random(32, classes, seed=seed),
    )


def reference(path, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(str(path), options).run(None, feed)


def assert_close(actual, expected, tolerance=1e-4):
    """Same type and shape, and the largest difference within `tolerance` of the largest value."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * float(largest))


def assert_matches_reference(path, *feeds, tolerance=1e-4, **options):
    """Compile the model once, and compare it with onnxruntime on each feed."""
    with tvmrun.load(tvmrun.compile(path, **options)) as model:
        for feed in feeds:
            for actual, expected in zip(model.run(None, feed), reference(path, feed), strict=True):
                assert_close(actual, expected, tolerance)
        return model.variant
