"""The pipeline from Python."""

import queue
import weakref
from typing import Self

from tvmrun import config as configuration
from tvmrun.config import Config
from tvmrun.deploy.video.frames import Result
from tvmrun.deploy.video.pipeline import Pipeline, PostprocessFunction, PreprocessFunction
from tvmrun.deploy.video.postprocess import Postprocessor
from tvmrun.deploy.video.preprocess import Preprocessor
from tvmrun.deploy.video.stats import Report
from tvmrun.errors import Error
from tvmrun.files import StrPath
from tvmrun.runtime.model import Model

QUEUED_RESULTS = 4


class _Handover:
    """A bounded queue whose writer is let go when the reader leaves. None marks the end."""

    def __init__(self, size: int) -> None:
        self._items: queue.SimpleQueue[Result | None] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()  # Ctrl-C can leave a Semaphore locked
        for _ in range(size):
            self._room.put(None)
        self._abandoned = False

    def put(self, result: Result) -> None:
        if not self._abandoned:
            self._room.get()
            self._items.put(result)

    def end(self) -> None:
        self._items.put(None)

    def get(self) -> Result | None:
        try:
            return self._items.get()
        finally:
            self._room.put(None)

    def abandon(self) -> None:
        self._abandoned = True
        self._room.put(None)
        self.end()


def _shut_down(pipeline: Pipeline, handover: _Handover) -> None:
    handover.abandon()
    pipeline.close()


class Stream:
    """An iterator over results. Its threads end when it is exhausted, closed or no longer referred to."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._handover = _Handover(1 if pipeline.source.live else QUEUED_RESULTS)
        self._shut_down = weakref.finalize(self, _shut_down, pipeline, self._handover)
        pipeline.start(self._handover.put, self._handover.end)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        if self._shut_down.alive:
            if (result := self._handover.get()) is not None:
                return result
            if self._shut_down.alive:
                self.close()
                self._pipeline.wait()
        raise StopIteration

    def report(self) -> Report:
        """The run so far. Its `output` stage is the time that results waited for the caller's loop."""
        return self._pipeline.report()

    def close(self) -> None:
        self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stream(
    model: Model,
    source: StrPath | int,
    *,
    config: StrPath | Config | None = None,
    preprocess: PreprocessFunction | None = None,
    postprocess: PostprocessFunction | None = None,
) -> Stream:
    """Run `model` on each frame of a video, camera, URL or folder, within the model's thread settings.

    `preprocess(image)` turns a BGR frame into the model's input, or a dict of its inputs.
    `postprocess(outputs, image)` makes a result's `value`. Each replaces its table in `config`,
    and may be called from several threads at once.
    """
    if not isinstance(model, Model):
        raise Error(f"stream takes a loaded model, not {type(model).__name__}; pass tvmrun.load(path)")
    configured, inputs = configuration.read(config), model.get_inputs()
    preprocess = preprocess or Preprocessor(inputs, configured.preprocess)
    postprocess = postprocess or Postprocessor(inputs, model.get_outputs(), configured)
    return Stream(Pipeline(model, source, configured.video, preprocess, postprocess))
