"""Which knobs to try next: neighbours of the best so far, and fresh ones, ranked by a learnt cost model."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import xgboost

from tvmrun.kernels.knobs import Knobs, Space
from tvmrun.records.log import Record

POOL = 64  # candidates ranked for each workload in a round
EXPLORATION = 0.1
LEAST_TO_LEARN_FROM = 16
DOUBT = 0.02  # how much luck one measurement may have had

type Key = tuple[tuple[str, int], ...]


def _key(knobs: Knobs) -> Key:
    return tuple(sorted(knobs.items()))


class Task:
    """One workload, and all that has been measured for it. Ratios are times over the default's."""

    def __init__(self, space: Space, history: Iterable[Record]) -> None:
        self.space = space
        self.ratios: dict[Key, list[float]] = defaultdict(list)
        # Knobs that the rough cost cannot tell apart almost always give the same code.
        self._tried = {space.cost(space.default)}
        for record in history:
            if space.allows(knobs := space.completed(record.knobs)):
                self.observe(knobs, record.ratio)

    def observe(self, knobs: Knobs, ratio: float | None) -> None:
        self._tried.add(self.space.cost(knobs))
        if ratio is not None and ratio > 0 and knobs != self.space.default:
            self.ratios[_key(knobs)].append(ratio)

    def ranking(self) -> list[Knobs]:
        """What has been measured, best first. The default is among them, and wins a close call."""
        scores = {key: statistics.median(ratios) + DOUBT / len(ratios) for key, ratios in self.ratios.items()}
        scores[_key(self.space.default)] = 1.0
        return [dict(key) for key in sorted(scores, key=scores.__getitem__)]

    def ratio(self, knobs: Knobs) -> float:
        return statistics.median(self.ratios.get(_key(knobs), [1.0]))

    def untried(self, rng: random.Random, guided: bool) -> list[Knobs]:
        choices, parents, found = self.space.choices, self.ranking()[:3], {}
        for attempt in range(POOL * 8):
            if guided and attempt % 3:
                knobs = dict(rng.choice(parents))
                for name in rng.sample(list(choices), rng.choice([1, 1, 2, 2, 3])):
                    knobs[name] = rng.choice(choices[name])
            else:
                knobs = {name: rng.choice(values) for name, values in choices.items()}
            if self.space.is_legal(knobs) and (cost := self.space.cost(knobs)) not in self._tried:
                found[cost] = knobs
                if len(found) == POOL:
                    break
        return list(found.values())

    def untried_rivals(self) -> list[Knobs]:
        return [knobs for knobs in self.space.rivals() if self.space.cost(knobs) not in self._tried]

    def claim(self, knobs: Knobs) -> Knobs:
        self.observe(knobs, None)
        return knobs


class Search:
    """One model for all workloads, so that what one layer teaches helps the others."""

    def __init__(self, tasks: Sequence[Task], seed: int, guided: bool = True) -> None:
        self.rng = random.Random(seed)
        self._tasks, self._guided = list(tasks), guided
        self._names = sorted({name for task in tasks for name in task.space.choices})
        self._model: xgboost.Booster | None = None

    def _features(self, task: Task, candidates: Sequence[Knobs]) -> list[list[float]]:
        """The rough cost comes first. Each knob is given as it is and against the default's."""
        space, base = task.space, task.space.cost(task.space.default)
        return [
            [
                math.log(space.cost(knobs) / base),
                math.log(base),
                self._tasks.index(task),
                *(knobs.get(name, math.nan) for name in self._names),
                *((knobs.get(name, 0) + 1) / (space.default.get(name, 0) + 1) for name in self._names),
            ]
            for knobs in candidates
        ]

    def _matrix(
        self, features: Sequence[Sequence[float]], labels: Sequence[float] | None = None
    ) -> xgboost.DMatrix:
        """The trees learn what the rough cost gets wrong."""
        rows = np.array(features)
        return xgboost.DMatrix(rows, labels, base_margin=0.6 * rows[:, 0], nthread=1)

    def learn(self) -> None:
        features = [row for task in self._tasks for row in self._features(task, list(map(dict, task.ratios)))]
        labels = [
            math.log(statistics.median(ratios)) for task in self._tasks for ratios in task.ratios.values()
        ]
        if self._guided and len(labels) >= LEAST_TO_LEARN_FROM:
            options = {"max_depth": 4, "eta": 0.15, "subsample": 0.8, "min_child_weight": 2, "nthread": 1}
            options["seed"] = self.rng.randrange(1 << 30)
            self._model = xgboost.train(options, self._matrix(features, labels), 50)

    def propose(self, task: Task, count: int) -> list[Knobs]:
        """Up to `count` candidates that have not been tried."""
        pool = task.untried(self.rng, self._guided)
        if pool and self._guided:
            features = self._features(task, pool)
            scores = (
                self._model.predict(self._matrix(features)) if self._model else [row[0] for row in features]
            )
            # Noise keeps one round from being all of a kind; now and then it is large.
            spread = 0.25 if self.rng.random() < EXPLORATION else 0.03
            noisy = [score + self.rng.gauss(0, spread) for score in scores]
            rivals = task.untried_rivals()
            pool = [*rivals, *(pool[at] for at in np.argsort(noisy) if pool[at] not in rivals)]
        return [task.claim(knobs) for knobs in pool[:count]]
