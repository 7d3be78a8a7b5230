"""A loaded artifact."""

import os
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from tvmrun import abi, artifact
from tvmrun.artifact import TensorSpec
from tvmrun.errors import Error, InputError
from tvmrun.files import StrPath
from tvmrun.runtime.crowd import Crowd
from tvmrun.runtime.device_frame import new_frame
from tvmrun.runtime.frame import Frame
from tvmrun.runtime.library import Block, Library, choose_variant
from tvmrun.runtime.pool import Pool, WorkerZero
from tvmrun.runtime.settings import Settings
from tvmrun.runtime.trial import require_passed

MOST_SPANS = 1 << 20

type Feed = Mapping[str, Any]


class Span(NamedTuple):
    """One call of a layer, on the monotonic clock."""

    layer: int
    start_ns: int
    end_ns: int


class Model:
    """Safe to call from many threads, after a fork, and once pickled to another process.

    One call at a time, the lead, has the thread pool. Others compute on their callers' threads, and once
    there are `threads` callers they all do, which fills the cores with no sharing of work.
    """

    def __init__(self, path: StrPath, settings: Settings) -> None:
        opened = artifact.read_lazily(path)
        self.path, self.manifest, self.settings = opened.path, opened.manifest, settings
        self.variant = choose_variant(opened)
        self._checksum = opened.checksum
        self._library: Library | None = Library(opened, self.variant)
        require_passed(opened, self.variant, self._library)
        self._output_positions = {spec.name: n for n, spec in enumerate(self.manifest.outputs)}
        self._input_names = [spec.name for spec in self.manifest.inputs]
        self._process = os.getpid()  # that the settings were fitted to
        self._forget_threads()
        _models.add(self)

    def _forget_threads(self) -> None:
        self._leaders = Crowd(1)
        self._lead: Frame | None = None
        self._pool: Pool | None = None
        self._worker0: WorkerZero | None = None
        self._stoppers: list[weakref.finalize[[], Model]] = []
        self._crowd = Crowd(1)  # replaced on the first call, before anyone joins it
        self._spares: list[Frame] = []

    def with_settings(self, settings: Settings) -> Self:
        """The same code and weights, whatever has since become of the file, with threads of its own."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, settings=settings, _process=os.getpid())
        twin._forget_threads()
        _models.add(twin)
        return twin

    def get_inputs(self) -> list[TensorSpec]:
        return list(self.manifest.inputs)

    def get_outputs(self) -> list[TensorSpec]:
        return list(self.manifest.outputs)

    def run(self, output_names: Sequence[str] | None, input_feed: Feed) -> list[NDArray[Any]]:
        """The named outputs, or all of them. The arrays are the caller's."""
        if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
            raise InputError(f"give the inputs as a dict with the keys {self._input_names}")
        try:
            if self._crowd.members or self._leaders.members:
                results = self._run_when_busy(input_feed)
            else:
                results = self._leaders.take_turn(self._run_lead, input_feed)
        finally:
            if self._library is None:  # a signal handler that closed the model could not wait for this call
                self.close()
        if not output_names:
            return results
        try:
            return [results[self._output_positions[name]] for name in output_names]
        except KeyError as error:
            raise InputError(
                f"the model has no output {error}; it has {list(self._output_positions)}"
            ) from None

    def __call__(self, *inputs: Any) -> Any:
        """Inputs in order; the one output, or a tuple of them."""
        if len(inputs) != len(self._input_names):
            raise InputError(f"the model takes the inputs {self._input_names}, but was given {len(inputs)}")
        results = self.run(None, dict(zip(self._input_names, inputs, strict=True)))
        return results[0] if len(results) == 1 else tuple(results)

    def profile(self, input_feed: Feed) -> list[Span]:
        """Run once, and say when each layer ran."""
        trace = Block(8 * abi.SPAN_WORDS * MOST_SPANS, huge_pages=False)
        if self._leaders.has_caller():
            raise Error("a model cannot be profiled from inside one of its own calls")
        used = self._leaders.take_turn(self._run_traced, input_feed, trace)
        spans: list[Span] = []
        for at in range(0, used * abi.SPAN_WORDS, abi.SPAN_WORDS):
            layer, start, end = trace.words[at : at + abi.SPAN_WORDS]
            continued = spans and spans[-1].layer == layer
            spans.append(Span(layer, spans.pop().start_ns if continued else start, end))
        return spans

    def limit_slots(self, size: int) -> None:
        """For the check of a build, whose calls all lead: the bytes that dynamic tensors may take."""
        (self._lead or self._start()).words[abi.MEMORY_LIMIT] = size

    def _open_library(self) -> Library:
        if (library := self._library) is None:
            raise Error(f"the model {self.path} is closed; load it again")
        return library

    def _stop_later(self, threads: Pool | WorkerZero) -> None:
        stopper = weakref.finalize(self, threads.stop)
        stopper.atexit = False
        self._stoppers.append(stopper)

    def _start(self) -> Frame:
        library = self._open_library()
        if self._process != os.getpid():
            # Only now, because a forked worker sets its mask after the fork.
            self.settings, self._process = self.settings.refitted(), os.getpid()
        settings, frame = self.settings, new_frame(library, self.manifest, self.variant)
        if not settings.exclude_worker0:
            self._worker0 = WorkerZero(settings)
            self._stop_later(self._worker0)
        if self.variant.parallel and settings.threads > 1:
            self._pool = pool = Pool(library, settings, self.variant.scratch_bytes)
            frame.words[abi.POOL] = pool.address
            self._stop_later(pool)
        self._crowd = Crowd(settings.threads if settings.exclude_worker0 else 1)
        self._lead = frame
        return frame

    def _run_lead(self, feed: Feed) -> list[NDArray[Any]]:
        frame = self._lead or self._start()
        if pool := self._pool:
            pool.begin_call()
        try:
            return frame.run(feed) if self._worker0 is None else self._worker0.call(partial(frame.run, feed))
        finally:
            if pool:
                pool.end_call()

    def _run_traced(self, feed: Feed, trace: Block) -> int:
        """The number of spans that were written."""
        words = (self._lead or self._start()).words
        try:
            words[abi.TRACE], words[abi.TRACE_ROOM], words[abi.TRACE_USED] = trace.address, MOST_SPANS, 0
            self._run_lead(feed)
        finally:
            words[abi.TRACE_ROOM] = 0
        return words[abi.TRACE_USED]

    def _run_when_busy(self, feed: Feed) -> list[NDArray[Any]]:
        if self._crowd.has_caller() or self._leaders.has_caller():
            return self._run_spare(feed)
        if self._lead is None:
            self._leaders.take_turn(lambda: self._lead or self._start())
        return self._crowd.take_turn(self._run_in_crowd, feed)

    def _run_in_crowd(self, feed: Feed) -> list[NDArray[Any]]:
        full = len(self._crowd.members) >= self._crowd.places
        if self._crowd.places == 1 or not (full or self._leaders.members):
            return self._leaders.take_turn(self._run_lead, feed)
        if full:  # the last place is the lead's until its call ends
            self._leaders.take_turn(lambda: None)
        return self._run_spare(feed)

    def _run_spare(self, feed: Feed) -> list[NDArray[Any]]:
        library, spares = self._open_library(), self._spares
        try:
            frame = spares.pop()
        except IndexError:
            frame = new_frame(library, self.manifest, self.variant)
        try:
            return frame.run(feed)
        finally:
            spares.append(frame)

    def _stop(self) -> None:
        for stop in self._stoppers:
            stop()
        self._lead = self._pool = self._worker0 = None
        self._spares = []

    def close(self) -> None:
        """Stop the threads and free the memory. Calls that are under way finish."""
        self._library = self._lead = None  # first, so that callers who are still waiting are refused
        if not self._leaders.has_caller():
            self._leaders.take_turn(self._stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.settings, self._checksum)


def _reopen(path: StrPath, settings: Settings, checksum: int) -> Model:
    model = Model(path, settings.refitted())
    if model._checksum != checksum:
        raise Error(f"{path} has changed since the model was pickled; load it again")
    return model


_models: weakref.WeakSet[Model] = weakref.WeakSet()


def _after_fork() -> None:
    for model in _models:
        model._forget_threads()


os.register_at_fork(after_in_child=_after_fork)
