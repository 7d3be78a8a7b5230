"""Signals on cue: at each place where Python may run a handler, in place of waiting for a timer to hit it."""

import itertools
import sys
import threading


def ctrl_c():
    raise KeyboardInterrupt


def at_each_place(action, handler=ctrl_c):
    """Run `action` again and again, with `handler` cutting in one place later each time; yield after each.

    The places are the start of a Python function and the return of a built-in one.
    """
    for place in itertools.count():
        passed = 0

        def watch(frame, event, argument, place=place):
            nonlocal passed
            if event in ("call", "c_return"):
                passed += 1
                if passed == place + 1:
                    handler()

        try:
            sys.setprofile(watch)
            action()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if passed <= place:
            assert place, "the action offers no place to cut in"
            return
        yield


def within_a_minute(action):
    """What `action` returns on another thread, so that a deadlock fails the test and not the whole run."""
    outcome = []

    def attempt():
        try:
            outcome.append((action(), None))
        except BaseException as error:
            outcome.append((None, error))

    (thread := threading.Thread(target=attempt, daemon=True)).start()
    thread.join(60)
    assert outcome, "deadlock"
    result, error = outcome[0]
    if error:
        raise error
    return result
