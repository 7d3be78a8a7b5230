"""A model's threads: Python owns their lifetime and affinity, and they wait for work in native code."""

import contextlib
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from tvmrun import abi
from tvmrun.errors import Error
from tvmrun.host.cpu import binding_order
from tvmrun.runtime.library import Block, Library
from tvmrun.runtime.settings import AUTOMATIC, Settings

# Enough for a loop that calls again at once. A worker that spins on makes its core look busy, and the kernel
# then wakes the user's other threads, such as a video decoder's, on the caller's core.
SPIN_AFTER_A_CALL = 10


def enter_cores(settings: Settings, worker: int) -> None:
    """Keep the calling thread, one of ours, to the cores that its settings give it."""
    cpus = [binding_order(settings.cpus)[worker % len(settings.cpus)]] if settings.bind else settings.cpus
    with contextlib.suppress(OSError):  # the cpuset has shrunk since; the inherited mask will do
        os.sched_setaffinity(0, cpus)


def _join(thread: threading.Thread) -> None:
    if thread is not threading.current_thread():  # the garbage collector may run on any thread
        thread.join()


class WorkerZero:
    """A thread that does the caller's share while the caller sleeps.

    Not an executor, since those refuse work once the main thread has returned.
    """

    def __init__(self, settings: Settings) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], SimpleQueue[Any]] | None] = SimpleQueue()
        self._process = os.getpid()
        self._thread = threading.Thread(None, self._serve, "tvmrun-worker-0", (settings,), daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise Error(
                "cannot start a thread; raise the limit of processes, or turn exclude_worker0 on"
            ) from error

    def _serve(self, settings: Settings) -> None:
        enter_cores(settings, 0)
        while job := self._jobs.get():
            try:
                job[1].put((job[0](), None))
            except BaseException as error:
                job[1].put((None, error))
            del job  # or it would keep the caller's arrays alive

    def call[Result](self, work: Callable[[], Result]) -> Result:
        reply: SimpleQueue[tuple[Result, BaseException | None]] = SimpleQueue()
        try:
            self._jobs.put((work, reply))
            result, error = reply.get()
        except BaseException:
            # Interrupted. The work still uses the caller's memory, so wait for a job queued behind it.
            self.call(lambda: None)
            raise
        if error:
            raise error
        return result

    def stop(self) -> None:
        if os.getpid() == self._process:
            self._jobs.put(None)
            _join(self._thread)


class Pool:
    """Workers 1 and up. Whoever calls the model's code with `address` in its frame is worker 0."""

    def __init__(self, library: Library, settings: Settings, scratch_bytes: int) -> None:
        self._library, self._settings, self._scratch_bytes = library, settings, scratch_bytes
        self._state = Block(8 * (abi.POOL_HEADER_WORDS + settings.threads * abi.POOL_WORKER_WORDS))
        self._state.words[abi.POOL_THREADS] = settings.threads
        self._state.words[abi.POOL_SPIN] = settings.spin
        automatic = settings.sources.get("spin") == AUTOMATIC
        self._resting_spin = min(settings.spin, SPIN_AFTER_A_CALL) if automatic else settings.spin
        self.address = self._state.address
        self._process = os.getpid()
        self._threads = []
        for worker in range(1, settings.threads):
            placed = threading.Event()
            thread = threading.Thread(
                None, self._work, f"tvmrun-worker-{worker}", (worker, placed), daemon=True
            )
            try:
                thread.start()
            except RuntimeError:  # at the limit of threads; the others take over this one's share
                break
            placed.wait()
            self._threads.append(thread)

    def _work(self, worker: int, placed: threading.Event) -> None:
        try:
            enter_cores(self._settings, worker)
            scratch = Block(self._scratch_bytes)
        finally:
            placed.set()
        self._library.work(self.address, worker, scratch.address)

    def begin_call(self) -> None:
        """Workers read this word as they wait, so a change takes effect at once."""
        self._state.words[abi.POOL_SPIN] = self._settings.spin

    def end_call(self) -> None:
        self._state.words[abi.POOL_SPIN] = self._resting_spin

    def stop(self) -> None:
        if os.getpid() != self._process:
            return
        self._library.stop(self.address)
        for thread in self._threads:
            _join(thread)
