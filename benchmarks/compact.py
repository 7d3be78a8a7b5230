"""A decoder's products, with weights of 4, 8 or 16 bits, beside the peers on one thread."""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tvmrun
from benchmarks import markdown
from tvmrun.diagnostics import peers

WIDTHS = (768, 3072)
LAYERS = 24
BLOCK = 32
ROWS = (1, 8, 128)
PEERS = ("onnxruntime", "openvino")


def four_bits(rng, depth, columns):
    blocks = (columns, depth // BLOCK)
    sizes = f"K = {depth}, N = {columns}, bits = 4, block_size = {BLOCK}"
    scales = rng.choice([-1, 1], blocks) * rng.uniform(0.1, 0.4, blocks) / depth**0.5
    weights = {"w": rng.integers(256, size=(*blocks, BLOCK // 2), dtype="uint8"), "s": np.float32(scales)}
    return f"y# = com.microsoft.MatMulNBits<{sizes}>(x#, w#, s#)", weights


def eight_bits(rng, depth, columns):
    weights = np.int8(rng.normal(0, 30, (depth, columns)).clip(-127, 127))
    scales = np.float32(rng.uniform(0.03, 0.06, columns) / depth**0.5)
    return "f# = DequantizeLinear(w#, s#)  y# = MatMul(x#, f#)", {"w": weights, "s": scales}


def halves(rng, depth, columns):
    weights = np.float16(rng.normal(0, (2 / depth) ** 0.5, (depth, columns)))
    return "f# = Cast<to = 1>(w#)  y# = MatMul(x#, f#)", {"w": weights}


KINDS = {"4 bits, MatMulNBits": four_bits, "8 bits, DequantizeLinear": eight_bits, "float16, Cast": halves}


def save(layer, path):
    """`layer` gives its nodes, with # for its number, and its weights."""
    rng, body, constants = np.random.default_rng(0), [], []
    for number in range(LAYERS):
        text, weights = layer(rng, *WIDTHS[:: -1 if number % 2 else 1])
        body.append(f"{text}  x{number + 1} = Tanh(y#)".replace("#", str(number)))
        constants += [numpy_helper.from_array(x, f"{name}{number}") for name, x in weights.items()]
    rows = f"float[1, n, {WIDTHS[0]}]"
    graph = onnx.parser.parse_graph(f"decoder ({rows} x0) => ({rows} x{LAYERS}) {{ {' '.join(body)} }}")
    graph.initializer.extend(constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def measure(title, folder, seconds):
    source = save(KINDS[title], folder / "decoder.onnx")
    built = tvmrun.compile(source, threads=1)
    ours = functools.partial(tvmrun.load(built, threads=1).run, None)
    for rows in ROWS:
        feed = {"x0": np.random.default_rng(rows).standard_normal((1, rows, WIDTHS[0]), "float32")}
        runners = {"tvmrun": ours, **{name: peers.open_peer(name, source, 1, feed) for name in PEERS}}
        times = peers.race(runners, feed, seconds=seconds, rounds=12)
        mine, *theirs = (1e3 * statistics.median(times[name]) for name in runners)
        errors = (peers.relative_difference(runners[name](feed), ours(feed)) for name in PEERS)
        cells = (f"{time:.1f}, {error:.0e}" for time, error in zip(theirs, errors, strict=True))
        yield [title, rows, f"{mine:.1f}", *cells, f"**{min(theirs) / mine:.2f}x**"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compact", description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each contestant and size")
    parser.add_argument("--write", action="store_true", help="put the table in docs/benchmarks.md")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for title in KINDS for row in measure(title, Path(folder), options.seconds)]
    header = ["Weights", "Rows", "tvmrun, ms", "onnxruntime, ms", "OpenVINO, ms", "Against the faster"]
    print(table := markdown.table(header, rows))
    if options.write:
        markdown.replace_section("compact", table)


if __name__ == "__main__":
    main()
