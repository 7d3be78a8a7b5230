"""The tuning log."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tvmrun
from tests.models import save_classifier
from tvmrun.host import cpu
from tvmrun.kernels.target import host_target
from tvmrun.records import log
from tvmrun.records.book import Book


def winner(workload="w", threads=1, identity=None, **knobs):
    return log.Record(
        1, workload, identity or cpu.identity(), host_target().name, threads, knobs, 0.9, 10.0, True
    )


def test_version_1_lines_stay_readable_as_editors_save_them(tmp_path):
    line = (
        '{"version":1,"workload":"w","cpu":"c","target":"t","threads":2,"knobs":{"rows":6},'
        '"ratio":0.5,"microseconds":7.0,"winner":true}'
    )
    (tmp_path / "a b.jsonl").write_bytes(f"\ufeff{line}\r\n\r\n{line}".encode())
    assert (
        list(log.read_folder(tmp_path)) == [log.Record(1, "w", "c", "t", 2, {"rows": 6}, 0.5, 7.0, True)] * 2
    )


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "new.jsonl").write_text('{"version": 99}\n')
    with pytest.raises(tvmrun.Error, match="version 99"):
        list(log.read_folder(tmp_path))


def test_writers_at_once_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: log.append(tmp_path, "cpu", [winner(rows=n)] * 200), range(16)))
    assert sorted(record.knobs["rows"] for record in log.read_folder(tmp_path)) == sorted([*range(16)] * 200)


def test_records_apply_to_their_own_cpu_and_threads_newest_first(tmp_path):
    log.append(
        tmp_path, "any", [winner(a=1), winner(a=2), winner(threads=2, a=3), winner(identity="other", a=4)]
    )
    assert Book.read(tmp_path, host_target().name, 1).best("w") == [{"a": 2}, {"a": 1}]


def test_knobs_that_a_template_does_not_allow_are_passed_over(tmp_path):
    model = save_classifier(tmp_path / "model.onnx")
    workloads = [layer.workload for layer in tvmrun.load(tvmrun.compile(model)).variant.layers]
    log.append(tmp_path, "any", [winner(workload, rows=10**9) for workload in workloads])
    layers = tvmrun.load(tvmrun.compile(model, logs=tmp_path, threads=1)).variant.layers
    assert not any(layer.tuned for layer in layers)


def test_a_record_that_lacks_a_knob_gives_it_the_first_value(tmp_path):
    model = save_classifier(tmp_path / "model.onnx")
    layers = tvmrun.load(tvmrun.compile(model)).variant.layers
    workloads = [layer.workload for layer in layers if layer.workload.startswith("conv")]
    log.append(tmp_path, "any", [winner(workload, rows=4) for workload in workloads])
    layers = tvmrun.load(tvmrun.compile(model, logs=tmp_path, threads=1)).variant.layers
    tuned = [layer.kernel for layer in layers if layer.tuned]
    assert len(tuned) == len(workloads) > 0
    assert all(kernel.startswith("conv") for kernel in tuned)
