"""`--precision auto`: the bits for each layer that save most time within a bound on the error.

Each group of layers is tried alone at each precision. Rounding errors are nearly independent, so their
squares add, and steps are taken in order of time saved for the error that they add.
"""

import bisect
import itertools
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tvmrun.compiler.backend.build import build_variant
from tvmrun.compiler.backend.lowering import Choose, Session
from tvmrun.compiler.frontend.importer import Imported
from tvmrun.compiler.job import Job, write_draft
from tvmrun.compiler.precision import Feed, Yardstick, halves, split_sample
from tvmrun.errors import Error
from tvmrun.host import budget, fitness
from tvmrun.kernels.knobs import Knobs, Space

LEVELS = (32, 16, 8)
MOST_GROUPS = 12
MOST_TRIAL_FEEDS = 4  # for ranking groups; a whole mix is measured on all
MARGIN = 0.6  # of the bound is spent, which leaves room for inputs unlike the sample

type Bits = Mapping[str, int]


class _Step(NamedTuple):
    price: float  # squared error for each cycle saved
    layers: Sequence[str]
    bits: int


class _Builds:
    def __init__(self, imported: Imported, session: Session, choose: Choose, folder: Path) -> None:
        self._imported, self._session, self._choose = imported, session, choose
        self._path = folder / "mix.tvmrun"
        self.cycles: Counter[str] = Counter()  # by layer, of the last build

    def make(self, bits: Bits, others: int = 32) -> Path:
        costs = []

        def choose(space: Space) -> Knobs | None:
            knobs = self._choose(space)
            costs.append(round(space.cost(knobs or space.default)))
            return knobs

        session = replace(self._session, bits=lambda layer: bits.get(layer, others))
        build = build_variant(self._imported.function, session, choose)
        self.cycles = Counter()
        for layer, cost in zip((x for x in build.variant.layers if x.workload), costs, strict=True):
            self.cycles[layer.name] += cost
        return write_draft(self._path, self._imported, build)


def _steps(builds: _Builds, yardstick: Yardstick) -> list[_Step]:
    """Cheapest first."""
    cycles = {}
    for bits in LEVELS:
        builds.make({}, bits)
        cycles[bits] = builds.cycles
    layers = [name for name in cycles[32] if cycles[8][name] < cycles[32][name]]
    count, steps = min(len(layers), MOST_GROUPS), []
    for number in range(count):
        group = layers[number * len(layers) // count : (number + 1) * len(layers) // count]
        price = spent = 0.0
        for more, fewer in itertools.pairwise(LEVELS):
            if (saved := sum(cycles[more][name] - cycles[fewer][name] for name in group)) > 0:
                squared = yardstick.loss(builds.make(dict.fromkeys(group, fewer)))["error"] ** 2
                price, spent = max((squared - spent) / saved, price), squared  # so 16 comes before 8
                steps.append(_Step(price, group, fewer))
    return sorted(steps, key=lambda step: step.price)


def with_mix(job: Job, imported: Imported, choose: Choose, sample: Feed | None) -> Job:
    """The job with its layers' bits settled."""
    if job.precision != "auto":
        return job
    if fitness.obstacle(job.target):
        raise Error(f"precision auto must run its builds, but cannot run {job.target.name}; choose 16bit")
    chosen_by, held_out = halves(imported.inputs, split_sample(imported.inputs, sample) if sample else [])
    if not held_out:
        raise Error("precision auto needs real inputs; give --sample with at least two, and better sixteen")
    bound = job.max_error or 0
    session = job.session(imported, budget.thread_budget())
    with session.codegen, tempfile.TemporaryDirectory(prefix="tvmrun-") as folder:
        builds = _Builds(imported, session, choose, Path(folder))
        exact = builds.make({})
        trial, seen, unseen = (
            Yardstick(exact, some) for some in (chosen_by[:MOST_TRIAL_FEEDS], chosen_by, held_out)
        )
        steps = _steps(builds, trial)

        def first(count: int) -> Bits:
            return {name: step.bits for step in steps[:count] for name in step.layers}

        def fails(count: int, yardstick: Yardstick = seen) -> bool:
            return not yardstick.loss(builds.make(first(count)))["error"] <= MARGIN * bound

        count = bisect.bisect_left(range(1, len(steps) + 1), True, key=fails)
        while count and fails(count, unseen):
            count -= 1
    return replace(job, layer_bits=first(count))
