"""A model whose caller is interrupted by a signal."""

import contextlib
import threading
from queue import SimpleQueue

import pytest

import tvmrun
from tests.interrupts import at_each_place, within_a_minute
from tests.models import assert_close
from tests.processes import run_script
from tests.runtime.threads import IMAGE, workers
from tvmrun.runtime.crowd import Crowd

pytestmark = pytest.mark.usefixtures("no_workers")
each_arrangement = pytest.mark.parametrize(("threads", "exclude_worker0"), [(1, True), (2, True), (2, False)])


@pytest.mark.parametrize("exclude_worker0", ["1", "0"])
def test_a_model_works_and_closes_after_ctrl_c(pooled_artifact, exclude_worker0):
    script = """
        import signal, numpy, tvmrun
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        image, right = numpy.ones((1, 3, 64, 64), "float32"), []
        with tvmrun.load(sys.argv[1], threads=2) as model:
            expected = model(image)
            for delay in range(1, 50):
                try:
                    signal.setitimer(signal.ITIMER_REAL, delay * 5e-5)
                    while True:
                        model(image + 1)
                except KeyboardInterrupt:
                    right.append(numpy.allclose(model(image), expected, atol=1e-5))
        report(right)
    """
    assert run_script(script, pooled_artifact, TVM_EXCLUDE_WORKER0=exclude_worker0) == [True] * 49


@each_arrangement
@pytest.mark.parametrize("other_callers", [0, 3])
def test_ctrl_c_anywhere_in_a_call_leaves_the_model_free(
    pooled_artifact, logits, threads, exclude_worker0, other_callers
):
    model = tvmrun.load(pooled_artifact, threads=threads, exclude_worker0=exclude_worker0)
    model(IMAGE)

    def call_until_closed():
        with contextlib.suppress(tvmrun.Error):
            while True:
                model(IMAGE)

    def interrupt_calls():
        for _ in at_each_place(lambda: model(IMAGE + 1)):
            assert_close(within_a_minute(lambda: model(IMAGE)), logits)
        model.close()

    for _ in range(other_callers):
        threading.Thread(target=call_until_closed, daemon=True).start()
    within_a_minute(interrupt_calls)


def test_ctrl_c_anywhere_in_a_turn_lets_the_next_caller_in():
    crowd, next_caller = Crowd(1), SimpleQueue()

    def queue_up():
        crowd.members["next"] = next_caller

    for _ in at_each_place(lambda: crowd.take_turn(queue_up)):
        if crowd.members.pop("next", None):
            next_caller.get_nowait()
        assert not crowd.members
        next_caller = SimpleQueue()


@each_arrangement
def test_a_signal_handler_may_call_the_model_that_it_interrupts(
    pooled_artifact, logits, threads, exclude_worker0
):
    model = tvmrun.load(pooled_artifact, threads=threads, exclude_worker0=exclude_worker0)
    other, outer, inner = model(IMAGE + 1), [], []
    places = at_each_place(lambda: outer.append(model(IMAGE)), lambda: inner.append(model(IMAGE + 1)))
    within_a_minute(lambda: list(places))
    model.close()
    for answer in outer:
        assert_close(answer, logits)
    for answer in inner:
        assert_close(answer, other)


@each_arrangement
def test_a_signal_handler_may_close_the_model_that_it_interrupts(
    pooled_artifact, logits, threads, exclude_worker0
):
    loaded = tvmrun.load(pooled_artifact, threads=threads, exclude_worker0=exclude_worker0)
    model, answers = None, []

    def renew():
        nonlocal model
        model = loaded.with_settings(loaded.settings)
        model(IMAGE)

    def call():
        try:
            answers.append(model(IMAGE))
        except tvmrun.Error as error:
            assert "closed" in str(error)

    def close_in_calls():
        renew()
        for _ in at_each_place(call, lambda: model.close()):
            assert not workers()
            renew()
        model.close()

    within_a_minute(close_in_calls)
    assert answers
    for answer in answers:
        assert_close(answer, logits)
