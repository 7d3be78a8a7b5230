"""The tuner, with real worker processes."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import tvmrun
from tests.models import assert_close, random, reference, save_classifier, save_model
from tvmrun import artifact
from tvmrun.host import cpu
from tvmrun.kernels.target import host_target
from tvmrun.records import log
from tvmrun.tuning import crew
from tvmrun.tuning.worker import Worker

ALLOWED = sorted(os.sched_getaffinity(0))
two_cores = pytest.mark.skipif(len(ALLOWED) < 2, reason="needs two cores")


@pytest.fixture
def model(tmp_path):
    return save_classifier(tmp_path / "model.onnx")


def run_script(folder, body, *prefix):
    """A plain script, with no __main__ guard."""
    (folder / "script.py").write_text(f"import json, os, tvmrun\n{body}\n")
    result = subprocess.run(
        [*prefix, sys.executable, "script.py"], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


TUNE = "print(json.dumps(tvmrun.tune('model.onnx', seconds=1).worker_masks))"


@two_cores
def test_workers_undo_a_mask_narrowed_after_import(model):
    assert run_script(model.parent, f"os.sched_setaffinity(0, [{ALLOWED[0]}])\n{TUNE}") == [ALLOWED]


@two_cores
def test_workers_keep_to_taskset(model):
    assert run_script(model.parent, TUNE, "taskset", "-c", str(ALLOWED[1])) == [[ALLOWED[1]]]


def test_leaves_the_exception_hook_alone(tmp_path):
    assert run_script(tmp_path, "import sys; tvmrun.tune; print(int(sys.excepthook is sys.__excepthook__))")


def test_result_is_right_and_recorded_and_compile_uses_it(model, tmp_path):
    logs, seen = tmp_path / "my logs", []
    report = tvmrun.tune(model, seconds=4, logs=logs, threads=1, progress=seen.append)
    feed = {"input": random(1, 3, 32, 32)}
    assert_close(tvmrun.load(report.path).run(None, feed)[0], reference(model, feed)[0])
    assert (report.layers, report.layers_with_records) == (3, 0)
    assert seen[-1].trials == report.trials > 0
    records = list(log.read_folder(logs))
    assert {(record.cpu, record.threads) for record in records} == {(cpu.identity(), 1)}
    again = tvmrun.load(tvmrun.compile(model, tmp_path / "again.tvmrun", logs=logs, threads=1)).variant.layers
    assert {layer.workload for layer in again if layer.tuned} == {r.workload for r in records if r.winner}
    assert again == tvmrun.load(report.path).variant.layers


def test_a_killed_run_leaves_no_worker_and_the_next_goes_on(model, tmp_path):
    logs = tmp_path / "logs"
    arguments = [sys.executable, "-m", "tvmrun", "tune", model, "--logs", logs, "--threads", "1"]
    with subprocess.Popen(
        arguments, stderr=subprocess.DEVNULL, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as run:
        while not list(log.read_folder(logs)):
            assert run.poll() is None
            time.sleep(0.1)
        workers = psutil.Process(run.pid).children()
        run.kill()
    (path,) = logs.iterdir()
    with path.open("a") as file:
        file.write('{"version": 1, "workl')
    first = list(log.read_folder(logs))
    tvmrun.tune(model, seconds=1, logs=logs, threads=1)
    both = list(log.read_folder(logs))
    assert both[: len(first)] == first
    assert any(record.knobs not in [old.knobs for old in first] for record in both)
    _, left = psutil.wait_procs(workers, 0)
    assert workers
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)


def sabotage(monkeypatch, harm, times):
    """Harm workers as they are asked to time a candidate."""
    start, left = Worker.start, [times]

    def start_and_harm(self, seconds, method, *arguments):
        harmed = method == "compare" and left[0] > 0
        left[0] -= harmed
        if harmed and harm == "crash":
            self.process.send_signal(signal.SIGSEGV)
        endless = harmed and harm == "hang"
        start(self, 0.5 if endless else seconds, method, *((*arguments[:2], 1e6) if endless else arguments))

    monkeypatch.setattr(crew, "MOST_WORKERS", 1)
    monkeypatch.setattr(Worker, "start", start_and_harm)


@pytest.mark.parametrize("harm", ["crash", "hang"])
def test_survives_a_bad_candidate(model, tmp_path, monkeypatch, harm):
    sabotage(monkeypatch, harm, 1)
    report = tvmrun.tune(model, seconds=1, logs=tmp_path)
    assert 0 < report.failures < report.trials
    assert sum(record.ratio is None for record in log.read_folder(tmp_path)) == report.failures


def test_fails_loudly_if_nothing_can_be_measured(model, tmp_path, monkeypatch):
    sabotage(monkeypatch, "crash", 100)
    with pytest.raises(tvmrun.Error, match="no candidate could be measured"):
        tvmrun.tune(model, seconds=1, logs=tmp_path)
    assert not model.with_suffix(".tvmrun").exists()


def test_a_model_with_no_knobs_is_still_compiled(tmp_path):
    path = save_model(tmp_path / "relu.onnx", "(float[4] x) => (float[4] y) { y = Relu(x) }")
    report = tvmrun.tune(path, seconds=30, logs=tmp_path)
    assert report.trials == 0
    assert_close(tvmrun.load(report.path)(random(4)), random(4).clip(0))


@pytest.mark.parametrize("paired_speed", [0.7, 1.25])
def test_named_targets_are_built_from_the_records(model, tmp_path, monkeypatch, paired_speed):
    monkeypatch.setattr("tvmrun.kernels.target._paired_speed", lambda target: paired_speed)
    options = {"target": [host_target().name, "aarch64"], "logs": tmp_path / "logs", "threads": 1}
    report = tvmrun.tune(model, seconds=1, **options)
    assert report.path == model.with_suffix(".tvmrun")
    tuned, compiled = (
        artifact.read(path).manifest.variants
        for path in (report.path, tvmrun.compile(model, tmp_path / "again.tvmrun", **options))
    )
    assert {variant.target for variant in tuned} == set(options["target"])
    assert len(tuned) == (3 if paired_speed > 1 else 2)
    assert [(x.suits, x.layers) for x in tuned] == [(x.suits, x.layers) for x in compiled]


@pytest.mark.parametrize(
    "options", [{"target": "cuda:sm_90"}, {"target": "x86-64-v3", "rpc": "unused", "key": "k"}]
)
def test_a_target_that_cannot_be_tuned_is_refused(model, options):
    with pytest.raises(tvmrun.Error, match="--target"):
        tvmrun.tune(model, **options)


def test_tuning_straight_after_calibration_keeps_the_mask_and_the_calibration(tmp_path):
    text = "(float[40, 256] x) => (float[40, 200] y) { y = MatMul(x, w) }"
    path, sample = save_model(tmp_path / "model.onnx", text, w=random(256, 200)), random(160, 256) + 50
    options = {"precision": "int8", "sample": {"x": sample}}
    tvmrun.compile(path, **options)
    report = tvmrun.tune(path, seconds=1, logs=tmp_path / "logs", **options)
    assert report.worker_masks == [ALLOWED]
    assert_close(tvmrun.load(report.path)(sample[-40:]), reference(path, {"x": sample[-40:]})[0], 1e-3)
