"""Run onnx's own node tests whose inputs and outputs are plain tensors.

    python benchmarks/conformance.py [--match REGEX] [--target TARGET] [--write]

A case that is refused as it stands is tried again with every input but the first frozen.
`--write` makes docs/operators.md from the run.
"""

import argparse
import os
import pickle
import re
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.reference
import platformdirs

import tvmrun
from tvmrun import artifact
from tvmrun.compiler.driver import Job
from tvmrun.files import atomic_write
from tvmrun.kernels.target import host_target, named_targets

DOCUMENT = Path(__file__).parents[1] / "docs" / "operators.md"
SECONDS_A_CASE = 120
PASSED, FROZEN, REFUSED, WRONG, CRASHED = "passed", "passed frozen", "refused", "wrong", "crashed"


class Case(NamedTuple):
    name: str
    operator: str
    model: bytes
    inputs: dict
    outputs: list
    rtol: float
    atol: float


def collect():
    """The fields of each Case."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases(None)
    operators = {test.name: test.model.graph.node[-1].op_type for test in tests}
    for test in tests:
        graph, (inputs, outputs) = test.model.graph, test.data_sets[0]
        if all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
            inputs, outputs = (
                [
                    onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
                    for x in side
                ]
                for side in (inputs, outputs)
            )
            operator = operators.get(test.name.partition("_expanded")[0], operators[test.name])
            feed = {value.name: x for value, x in zip(graph.input, inputs, strict=False)}
            yield (test.name, operator, test.model.SerializeToString(), feed, outputs, test.rtol, test.atol)


def cases():
    """But for those that expect the very numbers that NumPy once drew."""
    path = (
        platformdirs.user_cache_path("tvmrun", ensure_exists=True) / f"node-tests-{onnx.__version__}.pickle"
    )
    if not path.exists():
        content = pickle.dumps(list(collect()))
        with atomic_write(path) as file:
            file.write(content)
    every = (Case(*fields) for fields in pickle.loads(path.read_bytes()))
    return [case for case in every if not case.operator.startswith(("Bernoulli", "Random"))]


def compare(actual, expected, case):
    """As onnx's own runner does."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{actual.dtype} {actual.shape}"
    if expected.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected)
        return
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol=rtol, atol=case.atol)


def run(case, target, frozen=()):
    """Compile without the check against onnxruntime: the case has its own answer."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(folder, "case.onnx"), Path(folder, "case.tvmrun")
        source.write_bytes(case.model)
        job = Job(source, constants={name: case.inputs[name] for name in frozen}, target=target)
        imported = job.imported()
        manifest = artifact.Manifest(imported.inputs, imported.outputs, [])
        artifact.write(built, manifest, [job.build(imported, lambda space: None)], durable=False)
        with tvmrun.load(built, threads=1) as model:
            results = model.run(None, {spec.name: case.inputs[spec.name] for spec in imported.inputs})
    for actual, expected in zip(results, case.outputs, strict=True):
        compare(actual, expected, case)


def judge(case, target=None):
    target = target or host_target()
    try:
        try:
            run(case, target)
            return PASSED, ""
        except tvmrun.Error as error:
            if len(case.inputs) < 2:
                raise
            run(case, target, list(case.inputs)[1:])
            return FROZEN, str(error)
    except tvmrun.Error as error:
        return REFUSED, str(error)
    except AssertionError as error:
        return WRONG, " ".join(str(error).split())
    except Exception:
        return CRASHED, " ".join(traceback.format_exc(-1, chain=False).split())


def judge_apart(case, target):
    """In a child process, so that a crash is counted."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        signal.alarm(SECONDS_A_CASE)
        os.write(writer, pickle.dumps(judge(case, target)))
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        answer = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return pickle.loads(answer) if answer else (CRASHED, f"exit status {status}")


def totals(counts):
    return (
        f"Of {counts.total()} cases, {counts[PASSED]} pass as they stand, and "
        f"{counts[PASSED] + counts[FROZEN]} when inputs after the first may be frozen. "
        f"{counts[REFUSED]} are refused, {counts[WRONG]} are "
        f"outside their tolerance and {counts[CRASHED]} crash."
    )


def document(by_operator):
    lines = [
        "# Operators",
        "",
        f"Made by `python benchmarks/conformance.py --write`, from the node tests of onnx {onnx.__version__}",
        "whose inputs and outputs are plain tensors, but for random ones. A case passes within its own",
        "tolerance and with its own output types. [Models](models.md) says what is refused, and why.",
        "",
        totals(sum(by_operator.values(), Counter())),
        "",
        "| Operator | Cases | Pass | Pass with `--const` | Refused | Wrong or crashed |",
        "| --- | ---: | ---: | ---: | ---: | ---: |",
    ]
    for operator, counts in sorted(by_operator.items()):
        cells = (
            counts.total(),
            counts[PASSED],
            counts[FROZEN],
            counts[REFUSED],
            counts[WRONG] + counts[CRASHED],
        )
        lines.append(f"| {operator} | {' | '.join(str(cell or '') for cell in cells)} |")
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--match", default="", help="only cases whose name or operator matches")
    parser.add_argument("--target", type=lambda name: named_targets(name)[0], help="one that runs here")
    parser.add_argument("--write", action="store_true", help="write docs/operators.md")
    options = parser.parse_args()
    if options.write and (options.match or options.target):
        parser.error("--write needs the whole run, on this CPU")
    by_operator, start = defaultdict(Counter), time.monotonic()
    chosen = [case for case in cases() if any(re.search(options.match, text) for text in case[:2])]
    judge(next(case for case in cases() if case.name == "test_relu"))  # fills caches for the children
    for case in chosen:
        verdict, reason = judge_apart(case, options.target)
        by_operator[case.operator][verdict] += 1
        if verdict != PASSED:
            print(f"{verdict}: {case.name}: {reason:.400}", file=sys.stderr, flush=True)
    counts = sum(by_operator.values(), Counter())
    print(totals(counts), f"({time.monotonic() - start:.0f} s)")
    if options.write:
        DOCUMENT.write_text(document(by_operator))
    sys.exit(bool(counts[WRONG] or counts[CRASHED]))


if __name__ == "__main__":
    main()
