"""Models as onnxruntime's quantiser and optimiser write them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

from tests.models import random, save_model
from tests.operators.structural import assert_agrees

NETWORK = """(float[N, 8, 12, 12] x) => (float[N, 5] y, float[N, 16, 6, 6] pooled) {
    c = Conv<pads = [1, 1, 1, 1]>(x, w, b)  a = LeakyRelu<alpha = 0.1>(c)  s = Sigmoid(c)  m = Mul(a, s)
    r = Add(m, x)  both = Concat<axis = 1>(r, a)
    pooled = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(both)
    g = GlobalAveragePool(pooled)  f = Flatten(g)  z = Gemm<transB = 1>(f, head, bias)  y = Softmax(z) }"""


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._feeds = iter([{"x": random(4, 8, 12, 12)}])

    def get_next(self):
        return next(self._feeds, None)


@pytest.mark.parametrize("form", [quantization.QuantFormat.QOperator, quantization.QuantFormat.QDQ])
def test_statically_quantised_networks(tmp_path, form):
    """Weights of seven bits, since onnxruntime's sums of pairs saturate on CPUs without VNNI."""
    weights = {"w": random(8, 8, 3, 3) / 8, "b": random(8), "head": random(5, 16), "bias": random(5)}
    source, path = save_model(tmp_path / "float.onnx", NETWORK, **weights), tmp_path / "int8.onnx"
    options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    quantization.quantize_static(source, path, Calibration(), form, **options)
    assert_agrees(onnx.load(path), random(2, 8, 12, 12), tolerance=1e-2)


def test_fused_operators(tmp_path):
    body = """a = com.microsoft.BiasGelu(x, v)  b = com.microsoft.FastGelu(x, v)
        c = com.microsoft.QuickGelu(x)
        d, , , e = com.microsoft.SkipLayerNormalization(x, a, v, v, v)
        f = com.microsoft.SkipSimplifiedLayerNormalization(x, b, v, v)
        g = SimplifiedLayerNormalization(x, v)
        h = com.microsoft.FusedMatMul<transB = 1, transBatchB = 1, transBatchA = 1, alpha = 0.5>(x, a)
        i = com.microsoft.DynamicQuantizeMatMul(x, w, v, zeros, v)
        q, scale, zero = DynamicQuantizeLinear(x)
        j = com.microsoft.MatMulIntegerToFloat(q, w, scale, v, zero)"""
    weights = {"v": random(24), "w": np.int8(random(24, 24) * 12), "zeros": np.int8(random(24) * 2)}
    outputs = ", ".join(f"float[?, ?, ?] {name}" for name in "abcdefghij")
    model = onnx.load(
        save_model(tmp_path / "fused.onnx", f"(float[B, S, 24] x) => ({outputs}) {{ {body} }}", **weights)
    )
    assert_agrees(model, random(2, 5, 24))


@pytest.mark.parametrize(
    ("kind", "per_channel"), [(quantization.QuantType.QInt8, True), (quantization.QuantType.QUInt8, False)]
)
def test_a_dynamically_quantised_lstm(tmp_path, kind, per_channel):
    text = """(float[S, N, 12] x) => (float[S, 2, N, 8] y, float[2, N, 8] h, float[2, N, 8] c) {
        y, h, c = LSTM<hidden_size = 8, direction = "bidirectional">(x, w, r, b) }"""
    weights = {"w": random(2, 32, 12) / 3, "r": random(2, 32, 8) / 3, "b": random(2, 64)}
    source, path = save_model(tmp_path / "float.onnx", text, **weights), tmp_path / "int8.onnx"
    quantization.quantize_dynamic(source, path, per_channel=per_channel, reduce_range=True, weight_type=kind)
    kernels = assert_agrees(onnx.load(path), random(5, 1, 12), random(3, 2, 12))
    assert sum(kernel.startswith("matmul int") for kernel in kernels) == 4


def test_a_choice_between_quantised_tensors(tmp_path):
    text = """(bool[N, 1] c, uint8[N, 20] a, uint8[20] b) => (uint8[N, 20] y) {
        y = com.microsoft.QLinearWhere(c, a, fine, low, b, coarse, high, coarse, low) }"""
    steps = {"fine": np.float32(0.13), "coarse": np.float32(0.3), "low": np.uint8(7), "high": np.uint8(90)}
    model = onnx.load(save_model(tmp_path / "where.onnx", text, **steps))
    values = np.uint8(np.arange(60).reshape(3, 20) * 4)
    assert_agrees(model, (np.array([[True], [False], [True]]), values, values[1]))


def test_a_network_as_onnxruntime_saves_it_once_optimised(tmp_path):
    text = """(float[N, 8, 6, 6] x) => (float[N, 5] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w, b)  c = Clip(a, low, high)
        d = Conv<pads = [1, 1, 1, 1]>(c, w)  e = LeakyRelu<alpha = 0.3>(d)
        f = Conv(e, w, b)  g = HardSigmoid<alpha = 0.1, beta = 0.4>(f)
        h = GlobalAveragePool(g)  i = Flatten(h)  j = Gemm<transB = 1>(i, head)  y = Elu<alpha = 0.7>(j) }"""
    weights = {"w": random(8, 8, 3, 3) / 8, "b": random(8), "head": random(5, 8)}
    source = save_model(tmp_path / "plain.onnx", text, low=np.float32(-0.5), high=np.float32(1), **weights)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(source, options)
    model = onnx.load(options.optimized_model_filepath)
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in model.graph.node}
    assert_agrees(model, random(2, 8, 6, 6))
