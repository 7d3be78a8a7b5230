"""Lower precision: the choices, and measuring what one costs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvmrun.artifact import TensorSpec
from tvmrun.compiler.verify.compare import difference
from tvmrun.errors import Error, InputError
from tvmrun.runtime import settings
from tvmrun.runtime.inputs import make_inputs
from tvmrun.runtime.model import Model

MADE_UP_SAMPLES = 4

type Feed = Mapping[str, Any]


class Precision(NamedTuple):
    bits: int  # the fewest that floats are multiplied in
    largest_error: float  # past this, the model does not suit it


PRECISIONS = {
    "fp32": Precision(32, 0),
    "16bit": Precision(16, 5e-2),
    "int8": Precision(8, 0.5),
    "auto": Precision(32, 0),  # it has bits for each layer, and the user's bound
}
CALIBRATED = ("int8", "auto")  # those that may multiply in 8 bits


def split_sample(specs: Sequence[TensorSpec], sample: Feed) -> list[Feed]:
    """One feed for each batch, if the arrays stack several batches of the model's fixed size."""
    counts = set()
    for spec in specs:
        size, given = spec.shape[:1], np.shape(sample.get(spec.name, 0))[:1]
        fixed = size[0] if size and given and isinstance(size[0], int) else 0
        counts.add(given[0] // fixed if fixed and given[0] % fixed == 0 else 1)
    if len(counts) != 1 or (count := counts.pop()) < 2:
        return [sample]
    parts = {spec.name: np.split(np.asarray(sample[spec.name]), count) for spec in specs}
    return [{name: arrays[at] for name, arrays in parts.items()} for at in range(count)]


def halves(inputs: Sequence[TensorSpec], feeds: Sequence[Feed]) -> tuple[Sequence[Feed], Sequence[Feed]]:
    """Samples to choose by, and samples that are held out."""
    if len(feeds) == 1:  # a free batch size took them all at once
        singles = [
            TensorSpec(x.name, x.dtype, [n if isinstance(n, int) else 1 for n in x.shape]) for x in inputs
        ]
        feeds = split_sample(singles, feeds[0])
    return feeds[::2], feeds[1::2]


class Yardstick:
    """The results of an fp32 build, for measuring others by."""

    def __init__(self, exact: Path, feeds: Sequence[Feed]) -> None:
        self._real = bool(feeds)
        with Model(exact, settings.resolve()) as model:
            inputs = model.get_inputs()
            given = feeds or [make_inputs(inputs, seed=seed) for seed in range(MADE_UP_SAMPLES)]
            self._feeds = [{x.name: feed.get(x.name) for x in inputs} for feed in given]
            self._expected = self._results(model)

    def _results(self, model: Model) -> list[list[Any]]:
        try:
            return [model.run(None, feed) for feed in self._feeds]
        except InputError as error:
            raise Error(f"cannot measure the error: {error}; give real inputs with --sample") from None

    def loss(self, narrow: Path) -> dict[str, Any]:
        """The worst error over the feeds, and how often the first float output's largest element stays so."""
        with Model(narrow, settings.resolve()) as model:
            actual = self._results(model)
        errors, agreements = [0.0], []
        for results in zip(actual, self._expected, strict=True):
            pairs = [(a, b) for a, b in zip(*results, strict=True) if b.dtype.kind == "f"]
            errors += [difference(a, b).relative for a, b in pairs]
            for a, b in pairs[:1]:
                if a.size and a.ndim and a.shape == b.shape:
                    agreements += np.ravel(a.argmax(-1) == b.argmax(-1)).tolist()
        top1 = float(np.mean(agreements)) if agreements else None
        return {"error": max(errors), "top1_agreement": top1, "real_inputs": self._real}
