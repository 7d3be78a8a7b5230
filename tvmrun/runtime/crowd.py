"""Taking turns at a model."""

from collections.abc import Callable
from queue import SimpleQueue
from threading import get_ident


class Crowd:
    """A semaphore that admits in order of arrival, and that Ctrl-C cannot leave held.

    Python's own lets a caller in a loop jump the queue. And a signal's exception can come between `with` and
    its body (in Python 3.14 even for a plain lock), so each change here is one operation on a dict.
    """

    def __init__(self, places: int) -> None:
        self.places = places
        # By thread, those admitted and then those waiting, each with the bell that wakes it.
        self.members: dict[int, SimpleQueue[None]] = {}

    def has_caller(self) -> bool:
        """True in a signal handler that has cut into a turn, where asking for another would never end."""
        return get_ident() in self.members

    def take_turn[Result, *Arguments](
        self, work: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        members, thread = self.members, get_ident()
        bell: SimpleQueue[None] = SimpleQueue()
        try:
            members[thread] = bell
            while len(members) > self.places and bell not in self._admitted():
                bell.get()
            return work(*arguments)
        finally:
            try:
                self._leave(thread)
            except BaseException:  # a signal's, at any point; leaving twice does no harm
                self._leave(thread)
                raise

    def _admitted(self) -> list[SimpleQueue[None]]:
        return list(self.members.values())[: self.places]

    def _leave(self, thread: int) -> None:
        self.members.pop(thread, None)
        if self.members:
            for bell in self._admitted():
                bell.put(None)
