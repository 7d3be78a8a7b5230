"""`python -m tvmrun.tuning.rpc_server`: TVM's RPC server, with tvmrun's timing registered."""

import argparse
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import msgspec
import tvm_ffi
from tvm.rpc.server import PopenRPCServerState

from tvmrun.errors import Error
from tvmrun.host import affinity
from tvmrun.kernels.target import for_integers
from tvmrun.tuning import protocol
from tvmrun.tuning.machine import Machine
from tvmrun.tuning.protocol import Reply, Request
from tvmrun.tuning.timing import Stopwatch
from tvmrun.tuning.tracker import Tracker
from tvmrun.tuning.worker import Worker, WorkerError
from tvmrun.version import __version__

PORTS = range(9091, 9190)  # TVM's usual ones, short of its tracker's


class Bench:
    """Each session has a forked copy. Candidates run in a worker, so that their crashes can be reported."""

    def __init__(self) -> None:
        self._cpus = affinity.tuning_cpus()[0]
        here = Machine.here(self._cpus)
        self._machine = here._replace(target=for_integers(here.target))
        self._worker: Worker | None = None

    def describe(self) -> bytes:
        return msgspec.msgpack.encode(self._machine)

    def measure(self, message: bytes) -> bytes:
        request = msgspec.msgpack.decode(message, type=Request)
        worker = self._worker = self._worker or Worker(
            self._cpus, Stopwatch, protocol.read_feed(_uploaded(request.feed)), request.threads
        )
        baseline = _uploaded(request.baseline)
        try:
            if request.candidate:
                worker.start(
                    request.limit, "compare", _uploaded(request.candidate), baseline, request.seconds
                )
                reply = Reply(comparison=worker.result())
            else:
                worker.start(request.limit, "time_once", baseline)
                reply = Reply(timing=worker.result())
        except WorkerError as error:
            self._worker, reply = None, Reply(failure=str(error))
        return msgspec.msgpack.encode(reply)


def _uploaded(path: str) -> Path:
    return Path(tvm_ffi.get_global_func("tvm.rpc.server.workpath")(Path(path).name))


def serve(tracker: Tracker, host: str, ports: range) -> None:
    tracker.summary()  # TVM would retry for a minute
    bench, home = Bench(), Path.cwd()
    tvm_ffi.register_global_func(protocol.VERSION, lambda: __version__)
    tvm_ffi.register_global_func(protocol.DESCRIBE, bench.describe)
    tvm_ffi.register_global_func(protocol.MEASURE, bench.measure)
    multiprocessing.set_start_method("fork")  # so that sessions have those functions
    advertised = None if host in ("0.0.0.0", "::") else host
    while True:
        try:
            server = PopenRPCServerState(
                host,
                ports.start,
                ports.stop,
                tracker_addr=tracker.address,
                key=tracker.key,
                custom_addr=advertised,
            )
        except (OSError, ValueError, OverflowError) as error:
            raise Error(f"cannot listen on {host}: {error}; choose another --host or --port") from None
        # TVM stops listening when a session ends badly, as when a tuner is killed during an upload.
        server.thread.join()
        server.sock.close()
        os.chdir(home)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tvmrun.tuning.rpc_server",
        description="Time candidates for `tvmrun tune --rpc`. It runs any code that it is sent.",
    )
    parser.add_argument("--tracker", required=True, metavar="HOST:PORT", help="TVM's RPC tracker.")
    parser.add_argument("--key", required=True, help="One name for all servers with this CPU.")
    parser.add_argument("--host", default="127.0.0.1", help="The address to listen on. Default: loopback.")
    parser.add_argument("--port", type=int, help=f"Default: the first free one from {PORTS.start}.")
    given = parser.parse_args()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # TVM's thread cannot be asked to stop
    try:
        ports = range(given.port, given.port + 1) if given.port else PORTS
        serve(Tracker(given.tracker, given.key), given.host, ports)
    except Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
