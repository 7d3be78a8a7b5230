"""A model among threads and processes."""

import gc
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tvmrun
from tests.models import assert_close, random, reference
from tests.processes import CPUS, needs_two_cores, run_script
from tests.runtime.threads import IMAGE, eventually, workers
from tvmrun.runtime.crowd import Crowd
from tvmrun.runtime.settings import resolve

pytestmark = pytest.mark.usefixtures("no_workers")


@pytest.mark.parametrize(("threads", "exclude_worker0"), [(1, True), (2, True), (2, False), (5, True)])
def test_sixteen_callers_each_get_their_own_answer(pooled_onnx, pooled_artifact, threads, exclude_worker0):
    images = [random(1, 3, 64, 64, seed=seed) + seed for seed in range(16)]
    with tvmrun.load(pooled_artifact, threads=threads, exclude_worker0=exclude_worker0) as model:
        with ThreadPoolExecutor(16) as callers:
            answers = list(callers.map(lambda image: [model(image) for _ in range(10)], images))
        assert len(workers()) <= threads
    for image, repeats in zip(images, answers, strict=True):
        (expected,) = reference(pooled_onnx, {"input": image})
        for answer in repeats:
            assert_close(answer, expected)


def test_callers_with_different_sizes(relu_artifact):
    inputs = [random(rows, 3) for rows in range(1, 2000, 25)]
    with tvmrun.load(relu_artifact) as model, ThreadPoolExecutor(16) as callers:
        for x, y in zip(inputs, callers.map(model, inputs), strict=True):
            np.testing.assert_array_equal(y, np.maximum(x, 0))


@pytest.mark.parametrize("exclude_worker0", ["1", "0"])
def test_children_forked_in_the_middle_of_calls_give_right_answers(pooled_artifact, exclude_worker0):
    script = """
        import signal, threading, numpy, tvmrun
        model = tvmrun.load(sys.argv[1], threads=2)
        image = numpy.random.default_rng(0).random((1, 3, 64, 64), "float32")
        expected, done = model(image), threading.Event()

        def keep_calling():
            while not done.is_set():
                model(image)

        callers = [threading.Thread(target=keep_calling) for _ in range(3)]
        [caller.start() for caller in callers]
        statuses = []
        for _ in range(8):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                right = all(numpy.allclose(model(image), expected, atol=1e-5) for _ in range(3))
                pooled = any(thread.name.startswith("tvmrun-worker") for thread in threading.enumerate())
                model.close()
                os._exit(0 if right and pooled else 1)
            statuses.append(os.waitpid(child, 0)[1])
        done.set()
        [caller.join() for caller in callers]
        report([statuses, numpy.allclose(model(image), expected, atol=1e-5)])
    """
    assert run_script(script, pooled_artifact, TVM_EXCLUDE_WORKER0=exclude_worker0) == [[0] * 8, True]


@needs_two_cores
def test_a_forked_child_that_narrows_its_mask_keeps_to_it(pooled_artifact):
    script = """
        import numpy, tvmrun
        from tvmrun.host.affinity import thread_masks
        image = numpy.ones((1, 3, 64, 64), "float32")
        automatic, explicit = tvmrun.load(sys.argv[1]), tvmrun.load(sys.argv[1], threads=3)
        automatic(image), explicit(image)
        if os.fork() == 0:
            os.sched_setaffinity(0, [int(sys.argv[2])])
            for _ in range(20):
                automatic(image), explicit(image)
            report(list(thread_masks().values()))
            os._exit(0)
        os.wait()
    """
    assert run_script(script, pooled_artifact, CPUS[1]) == [CPUS[1:2]] * 3


@needs_two_cores
def test_a_pickled_model_keeps_what_was_chosen_and_fits_the_rest_to_its_new_process(
    pooled_artifact, logits, tmp_path
):
    with tvmrun.load(pooled_artifact, spin=7) as model:
        model(IMAGE)
        (tmp_path / "model.pickle").write_bytes(pickle.dumps((model, IMAGE)))
    script = """
        import pickle
        model, image = pickle.load(open(sys.argv[1], "rb"))
        report([model(image).tolist(), model.settings.spin, model.settings.threads, model.settings.cpus])
    """
    answer, *settings = run_script(script, tmp_path / "model.pickle", cpus=CPUS[1:2])
    assert_close(np.float32(answer), logits)
    assert settings == [7, 1, CPUS[1:2]]


def test_a_closed_model_refuses_calls_and_its_results_live_on(pooled_artifact, logits):
    model = tvmrun.load(pooled_artifact, threads=2)
    answer = model(IMAGE)
    model(IMAGE + 1)
    model.close()
    model.close()
    with pytest.raises(tvmrun.Error, match="closed"):
        model(IMAGE)
    assert_close(answer, logits)


@pytest.mark.parametrize("exclude_worker0", [True, False])
def test_closing_under_running_callers_ends_them_with_an_error(pooled_artifact, logits, exclude_worker0):
    model = tvmrun.load(pooled_artifact, threads=2, exclude_worker0=exclude_worker0)
    started = threading.Barrier(7)

    def call_until_closed():
        model(IMAGE)
        started.wait()
        with pytest.raises(tvmrun.Error, match="closed"):
            while True:
                assert_close(model(IMAGE), logits)

    with ThreadPoolExecutor(6) as callers:
        futures = [callers.submit(call_until_closed) for _ in range(6)]
        started.wait()
        model.close()
        for future in futures:
            future.result(timeout=60)


def test_a_dropped_model_ends_its_workers(pooled_artifact):
    tvmrun.load(pooled_artifact, threads=3)(IMAGE)
    gc.collect()
    assert eventually(lambda: not workers())


def test_weights_are_mapped_from_the_file_so_that_processes_share_them(pooled_artifact):
    def mappings():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line.split()[1] for line in lines if line.endswith(str(pooled_artifact))]

    with tvmrun.load(pooled_artifact) as model:
        model(IMAGE)
        assert mappings() == ["r--s"]
    assert mappings() == []


@pytest.mark.parametrize("exclude_worker0", ["1", "0"])
def test_a_thread_may_keep_calling_after_the_main_thread_has_returned(pooled_artifact, exclude_worker0):
    script = """
        import threading, numpy, tvmrun
        model, image = tvmrun.load(sys.argv[1], threads=2), numpy.ones((1, 3, 64, 64), "float32")
        expected = model(image)

        def outlive():
            threading.main_thread().join()
            report(numpy.allclose(model(image), expected, atol=1e-5))

        threading.Thread(target=outlive).start()
    """
    assert run_script(script, pooled_artifact, TVM_EXCLUDE_WORKER0=exclude_worker0)


def test_a_crowd_is_admitted_in_order_and_a_few_at_a_time():
    crowd, admitted, leave = Crowd(2), [], [threading.Event() for _ in range(5)]

    def visit(number):
        admitted.append(number)
        leave[number].wait(60)

    with ThreadPoolExecutor(5) as callers:
        for number in range(5):
            callers.submit(crowd.take_turn, visit, number)
            assert eventually(lambda n=number + 1: (len(crowd.members), len(admitted)) == (n, min(n, 2)))
        for count, leaver in enumerate([1, 2, 0], start=3):
            leave[leaver].set()
            assert eventually(lambda n=count: admitted == list(range(n)))
        leave[3].set(), leave[4].set()
    assert crowd.members == {}


def test_a_twin_with_other_settings_needs_neither_the_file_nor_the_original(
    pooled_artifact, logits, tmp_path
):
    with tvmrun.load(copy := shutil.copy(pooled_artifact, tmp_path), threads=1) as model:
        model(IMAGE)
        Path(copy).unlink()
        twin = model.with_settings(resolve(threads=3))
    with twin:
        assert_close(twin(IMAGE), logits)
        assert len(workers()) == 2


def test_a_call_lets_other_python_threads_run(pooled_artifact):
    script = """
        import threading, numpy, tvmrun
        model, image = tvmrun.load(sys.argv[1], threads=1), numpy.ones((1, 3, 64, 64), "float32")
        model(image)
        go, ran = threading.Event(), []
        threading.Thread(target=lambda: ran.append(go.wait())).start()
        sys.setswitchinterval(1000)  # so that only a release of the GIL lets the other thread in
        go.set()
        for _ in range(5000):
            if not ran:
                model(image)
        report(ran)
    """
    assert run_script(script, pooled_artifact) == [True]
