"""What a template lets the tuner choose."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

type Knobs = Mapping[str, int]


@dataclass(frozen=True)
class Space:
    """The schedules of one workload. Every one of them computes the same result."""

    workload: str
    choices: Mapping[str, Sequence[int]]
    default: Knobs
    is_legal: Callable[[Knobs], bool]
    # A rough time in cycles, which picks the default and seeds the learnt cost model.
    cost: Callable[[Knobs], float]
    # Tuning tries these first. They differ in method, which the rough cost ranks least well.
    rivals: Callable[[], Sequence[Knobs]] = tuple

    def completed(self, knobs: Knobs) -> Knobs:
        """A knob that a record does not name has its first value, so adding one keeps old records valid."""
        return {**{name: values[0] for name, values in self.choices.items()}, **knobs}

    def allows(self, knobs: Knobs) -> bool:
        return (
            knobs.keys() == self.choices.keys()
            and all(knobs[name] in values for name, values in self.choices.items())
            and self.is_legal(knobs)
        )
