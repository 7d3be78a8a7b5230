"""What the search proposes."""

from tvmrun.kernels.knobs import Space
from tvmrun.tuning.search import Search, Task


def test_a_rival_is_tried_first_and_once_whatever_its_cost():
    choices, default, rival = (
        dict.fromkeys("abc", range(1, 9)),
        dict.fromkeys("abc", 1),
        dict.fromkeys("abc", 8),
    )
    space = Space("w", choices, default, lambda _: True, lambda knobs: sum(knobs.values()), lambda: [rival])
    search = Search([task := Task(space, [])], seed=0)
    first, *later = (knobs for _ in range(20) for knobs in search.propose(task, 3))
    assert first == rival and rival not in later
