import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tvmrun
from tests.models import save_model
from tests.processes import run_script
from tvmrun import cache
from tvmrun.host import cpu

X = np.ones((2, 3), "float32")

LOAD = """
    import numpy, tvmrun
    model = tvmrun.load(sys.argv[1])
    heavy = {"tvm", "tvm_ffi", "onnx", "onnxruntime", "xgboost", "cv2", "typer", "rich"} & set(sys.modules)
    report([str(model.path), model(numpy.ones((2, 3), "float32")).tolist(), heavy])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TVMRUN_CACHE_DIR", str(tmp_path / "the cache"))
    return tmp_path / "the cache"


def save_adder(path, amount):
    return save_model(
        path, "(float[N, 3] x) => (float[N, 3] y) { y = Add(x, w) }", w=np.full(3, amount, "f4")
    )


def added_by(path):
    with tvmrun.load(path) as model:
        return model(X)[0, 0] - 1


def test_racing_processes_compile_once_and_later_ones_import_no_compiler(tmp_path, folder):
    model = save_adder(tmp_path / "m.onnx", 2)
    with ThreadPoolExecutor() as starters:
        racers = list(starters.map(lambda _: run_script(LOAD, model), range(3)))
    (entry,) = folder.glob("*.tvmrun")
    assert [racer[:2] for racer in racers] == [[str(entry), (X + 2).tolist()]] * 3
    assert sorted(bool(racer[2]) for racer in racers) == [False, False, True]

    listing = {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}
    assert run_script(LOAD, shutil.copy(model, tmp_path / "renamed.onnx")) == [*racers[0][:2], []]
    assert {path: path.stat().st_mtime_ns for path in listing} == listing  # so it may be read-only


def test_a_changed_model_is_compiled_again(tmp_path):
    assert [added_by(save_adder(tmp_path / "m.onnx", amount)) for amount in (2, 5, 2)] == [2, 5, 2]


def test_changed_external_data_is_compiled_again(tmp_path):
    path = save_adder(tmp_path / "m.onnx", 2)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    assert added_by(path) == 2
    (tmp_path / "weights").write_bytes(np.full(3, 7, "f4").tobytes())
    assert added_by(path) == 7
    (tmp_path / "weights").unlink()
    with pytest.raises(tvmrun.Error, match="weights"):
        added_by(path)


def test_options_records_cpu_and_own_source_are_each_part_of_the_key(tmp_path, monkeypatch):
    model = save_adder(tmp_path / "m.onnx", 2)
    entries = [cache.compiled(model), cache.compiled(model, shapes={"x": (2, 3)})]
    assert cache.compiled(model, shapes={"x": [2, 3]}, constants={}, sample=None) == entries[1]
    (tmp_path / "tuning_logs").mkdir()
    (tmp_path / "tuning_logs/records.jsonl").write_text("\n")
    entries.append(cache.compiled(model))
    more_features = cpu.features() | {"avx1024"}
    monkeypatch.setattr(cpu, "features", lambda: more_features)
    entries.append(cache.compiled(model))
    upgraded = shutil.copytree(cache._PACKAGE, tmp_path / "upgraded")
    (upgraded / "kernels/gemm.py").write_text("")
    monkeypatch.setattr(cache, "_PACKAGE", upgraded)
    entries.append(cache.compiled(model))
    assert len(set(entries)) == 5


@pytest.mark.parametrize("pattern", ["*.tvmrun", "*.json"])
def test_a_damaged_entry_is_replaced(tmp_path, folder, pattern):
    model = save_adder(tmp_path / "m.onnx", 2)
    cache.compiled(model)
    (damaged,) = folder.glob(pattern)
    damaged.write_bytes(damaged.read_bytes()[:-1])
    assert added_by(model) == 2


def test_an_unwritable_cache_names_the_cure(tmp_path, folder):
    folder.write_text("a file in the way stops even root")
    with pytest.raises(tvmrun.Error, match=r"cannot write the cache.*TVMRUN_CACHE_DIR"):
        tvmrun.load(save_adder(tmp_path / "m.onnx", 2))
