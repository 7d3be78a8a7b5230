"""Frames in parallel, results in order.

Each lane is a thread that takes a frame through every stage. Lanes take turns at the source and at the
output, so stages overlap within the thread budget, and a frame stays in one core's cache.
"""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import cv2

from tvmrun.config.video import Video
from tvmrun.deploy.video.frames import Array, Frame, Image, Result, log
from tvmrun.deploy.video.planner import Plan, Planner, candidates
from tvmrun.deploy.video.sources import open_source
from tvmrun.deploy.video.stats import STAGES, Histogram, Report, find_bottleneck
from tvmrun.errors import Error
from tvmrun.files import StrPath
from tvmrun.runtime.model import Model

type PreprocessFunction = Callable[[Image], Array | Mapping[str, Array]]
type PostprocessFunction = Callable[[Sequence[Array], Image], Any]

FRAMES_PER_LANE = 2  # between the source and the output
KEPT_UP = 0.95  # the share of a live source's frames that must come out for it to be the bottleneck


class _Done(NamedTuple):
    result: Result
    seconds: tuple[float, ...]  # for each stage before the output


class _End:
    """The source has no more frames."""


# A corrupt frame stays a Frame. A failure waits its turn, so that the frames before it still come out.
_Outcome = _Done | Frame | BaseException | _End


class Pipeline:
    def __init__(
        self,
        model: Model,
        source: StrPath | int,
        options: Video,
        preprocess: PreprocessFunction,
        postprocess: PostprocessFunction,
    ) -> None:
        self._model, self._preprocess, self._postprocess = model, preprocess, postprocess
        self._input_names = [spec.name for spec in model.get_inputs()]
        settings = model.settings
        plans = candidates(settings.threads, options.parallel_frames, model.variant.parallel)
        # Decoders' threads inherit the mask of the thread that opens them, and the caller's is left alone.
        with ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, settings.cpus)) as opener:
            self.source = opener.submit(open_source, source, options, settings.threads).result()
        self._planner = Planner(plans, self.source.live)
        self._lane_count = max(plan.lanes for plan in plans)
        self._lanes: list[threading.Thread] = []
        self._reading = threading.Lock()
        self._changed = threading.Condition()
        self._waiting: dict[int, _Outcome] = {}
        self._taken = self._emitted = self._unreadable = 0
        self._stopped = self._exhausted = self._emitting = self._decoder_sized = False
        self._finished = threading.Event()
        self._failure: BaseException | None = None
        self._times = {stage: Histogram() for stage in STAGES}
        self._started_at = self._last_at = time.perf_counter()
        self._opencv_threads = 1

    def start(self, sink: Callable[[Result], None], on_finish: Callable[[], None] = lambda: None) -> None:
        """Lanes call `sink` with each result, in order and one at a time."""
        self._sink, self._on_finish = sink, on_finish
        self._opencv_threads = cv2.getNumThreads()
        cv2.setNumThreads(1)  # OpenCV's own pool is sized for the whole machine
        self._started_at = self._last_at = time.perf_counter()
        for lane in range(self._lane_count):
            thread = threading.Thread(
                target=self._work, args=(lane,), name=f"tvmrun-lane-{lane}", daemon=True
            )
            thread.start()
            self._lanes.append(thread)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the run has ended. Raises what ended it, if that was a failure."""
        finished = self._finished.wait(timeout)
        if self._failure:
            raise self._failure
        return finished

    def stop(self) -> None:
        """Take no more frames. Those already taken still come out."""
        self._stopped = True
        self._take_no_more()
        self.source.interrupt()

    def _take_no_more(self) -> None:
        with self._changed:
            self._exhausted = True
            self._changed.notify_all()

    def close(self) -> None:
        self.stop()
        for lane in self._lanes:
            if lane is not threading.current_thread():  # garbage collection can run on any thread
                lane.join()
        self.source.close()
        if self._opencv_threads != 1:
            cv2.setNumThreads(self._opencv_threads)

    @property
    def frames(self) -> int:
        return self._times["output"].count

    def report(self) -> Report:
        source = self.source
        try:  # on the user's thread, where Ctrl-C could come between `with` and its body, and stop the lanes
            self._changed.acquire()
            frames, seconds, plan = self.frames, self._last_at - self._started_at, self._planner.plan
            stages = {stage: times.summary() for stage, times in self._times.items() if times.count}
            totals = {stage: times.total for stage, times in self._times.items()}
        finally:
            try:  # noqa: SIM105
                self._changed.release()
            except RuntimeError:  # it came before the lock was ours
                pass
        in_turn = {"output", "decode"} if source.decodes_in_turn else {"output"}
        kept_up = source.live and frames >= KEPT_UP * (frames + source.dropped)
        bottleneck = "source" if kept_up else find_bottleneck(totals, in_turn, seconds)
        return Report(
            frames=frames,
            seconds=seconds,
            fps=frames / seconds if frames else 0.0,
            dropped=source.dropped,
            corrupt=source.corrupt + self._unreadable,
            reconnects=source.reconnects,
            truncated=source.truncated,
            parallel_frames=plan.lanes,
            threads_per_frame=plan.threads,
            decoder_threads=source.decoder_threads,
            bottleneck=bottleneck if frames else None,
            stages=stages,
        )

    def _work(self, lane: int) -> None:
        whole = self._model.settings
        model, current = self._model, None
        try:
            while self._wait_until_needed(lane):
                if (plan := self._planner.plan) != current:
                    settings, current = plan.settings(lane, whole), plan
                    os.sched_setaffinity(0, settings.cpus)
                    self._release(model)
                    # A shared model would give one lane its whole pool, on top of the other lanes.
                    model = self._model if plan.lanes == 1 else self._model.with_settings(settings)
                ticket, frame = self._take()
                if ticket is not None:
                    self._deliver(
                        ticket, self._process(frame, model, plan) if isinstance(frame, Frame) else frame
                    )
        except BaseException as error:
            self._finish(error)
        finally:
            self._release(model)

    def _release(self, model: Model) -> None:
        if model is not self._model:
            model.close()

    def _wait_until_needed(self, lane: int) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._exhausted or lane < self._planner.plan.lanes)
            return not self._exhausted

    def _has_room(self) -> bool:
        depth = 1 if self.source.live else FRAMES_PER_LANE  # a queued frame is a stale one
        return self._taken - self._emitted < depth * self._planner.plan.lanes

    def _take(self) -> tuple[int | None, _Outcome]:
        """The next frame, with its place in the order; no place if the run is over."""
        with self._reading:
            with self._changed:
                self._changed.wait_for(lambda: self._exhausted or self._has_room())
                if self._exhausted:
                    return None, _End()
                ticket = self._taken
                self._taken += 1
            outcome: _Outcome
            try:
                self._size_decoder()
                outcome = self.source.read() or _End()
            except Exception as error:
                outcome = error
            if not isinstance(outcome, Frame):
                self._take_no_more()
            return ticket, outcome

    def _size_decoder(self) -> None:
        if self._planner.settled and not self._decoder_sized:
            self._decoder_sized = True
            mask = os.sched_getaffinity(0)
            os.sched_setaffinity(0, self._model.settings.cpus)  # for the decoder's threads to inherit
            self.source.use_decoder_threads(self._planner.decoder_threads(self._model.settings))
            os.sched_setaffinity(0, mask)

    def _process(self, frame: Frame, model: Model, plan: Plan) -> _Outcome:
        try:
            started = time.perf_counter()
            image = frame.load()
            if image is None:
                return frame
            decoded = time.perf_counter()
            feed = self._preprocess(image)
            prepared = time.perf_counter()
            outputs = model.run(None, feed if isinstance(feed, Mapping) else {self._input_names[0]: feed})
            inferred = time.perf_counter()
            value = self._postprocess(outputs, image)
            ended = time.perf_counter()
        except BaseException as error:
            return error
        if not self._planner.settled:
            working = ended - started + (inferred - prepared) * (plan.threads - 1)
            with self._changed:
                self._planner.record(plan, ended, frame.decode_seconds, working)
                self._changed.notify_all()
        decoding = frame.decode_seconds + decoded - started
        result = Result(frame.number, round(frame.time, 6), image, value, frame.file)
        return _Done(result, (decoding, prepared - decoded, inferred - prepared, ended - inferred))

    def _deliver(self, ticket: int, outcome: _Outcome) -> None:
        """Leave the outcome for its turn. A lane that finds the output free emits all that are due."""
        with self._changed:
            self._waiting[ticket] = outcome
            if self._emitting:
                return
            self._emitting = True
        while True:
            with self._changed:
                due = None if self._finished.is_set() else self._waiting.pop(self._emitted, None)
                if due is None:
                    self._emitting = False
                    return
            self._emit(due)
            with self._changed:
                self._emitted += 1
                self._changed.notify_all()

    def _emit(self, outcome: _Outcome) -> None:
        if isinstance(outcome, _Done):
            started = time.perf_counter()
            self._sink(outcome.result)
            with self._changed:
                self._last_at = time.perf_counter()
                for stage, seconds in zip(STAGES, (*outcome.seconds, self._last_at - started), strict=True):
                    self._times[stage].add(seconds)
        elif isinstance(outcome, Frame):
            self._unreadable += 1
            log.warning("skipped %r, which cannot be read as an image", outcome.file)
        elif isinstance(outcome, BaseException):
            self._finish(outcome)
        elif self.frames or self._stopped:
            self._finish(None)
        else:
            self._finish(
                Error(f"no frame of {self.source.name} can be decoded; check that a viewer shows it")
            )

    def _finish(self, failure: BaseException | None) -> None:
        with self._changed:
            if self._finished.is_set():
                return
            self._failure = failure
            self._finished.set()
        self.stop()
        self._on_finish()
