"""Writes the entry point: the function that sizes memory and launches each stage in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm.tirx.script import builder

from tvmrun import abi
from tvmrun.compiler.backend import native
from tvmrun.compiler.backend.memory import Place, Storage
from tvmrun.kernels import instructions, tir
from tvmrun.kernels.arrays import Memory
from tvmrun.kernels.kernel import Stage, function
from tvmrun.kernels.layout import Layout
from tvmrun.kernels.sizes import Expr, Size, as_expr, is_static
from tvmrun.kernels.target import Target

SHARED_WORK = 12_000  # cycles; waking the pool for less than this costs more than it saves


class Entry:
    """The entry point while it is being built."""

    def __init__(self, frame: Expr, argument_words: int, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self.frame = Memory(frame, "int64")
        self.faults: list[str] = []
        self.cells: dict[Expr, tir.Local] = {}  # symbols whose value depends on the path taken
        self._arguments = tir.Locals(argument_words, "int64")

    def _slot(self, storage: Storage) -> Memory:
        return Memory(self.frame[abi.SLOTS], "int64").at(storage.offset * abi.SLOT_WORDS)

    def address(self, place: Place) -> Expr:
        storage = place.storage
        if storage.base == abi.SLOTS:
            start = self._slot(storage)[0]
        elif storage.base == abi.WEIGHTS:
            start = Memory(self.frame[abi.WEIGHTS], "int64")[storage.offset]
        else:
            start = self.frame[storage.base] + storage.offset
        return start + place.offset * np.dtype(place.layout.dtype).itemsize

    def _leave_after_fault(self) -> None:
        with tir.when(self.frame[abi.STATUS] != 0):
            tir.leave()

    def _request(self, request: int, *words: Size) -> None:
        """Of the runtime, which drives the GPU."""
        self.frame[abi.STATUS] = abi.UNSERVED
        instructions.call_at(self.frame[abi.POOL], request, *words, *[0] * (4 - len(words)))
        self._leave_after_fault()

    def first_element(self, place: Place) -> Expr:
        address, dtype = self.address(place), place.layout.dtype
        if self._on_gpu:
            self._request(abi.READ, self._arguments.address, address, np.dtype(dtype).itemsize)
            address = self._arguments.address
        return tir.let(Memory(address, dtype)[0])

    def define(self, symbol: Expr, value: Size) -> None:
        """By way of a cell, as in `tir.let`."""
        builder.bind(tir.Local(tir.cast(value, "int64")).value, var=symbol)

    def require(self, condition: Expr, message: str) -> None:
        self.faults.append(message)
        with tir.when(tir.negate(condition)):
            self.frame[abi.STATUS] = len(self.faults)
            tir.leave()

    def reserve(self, storage: Storage, layout: Layout, layer: str, keep: bool = False) -> None:
        """Make a dynamic storage large enough for a dense layout."""
        if is_static(storage.size):
            return
        shape = [tir.let(size) for size in layout.shape]
        size = as_expr(np.dtype(layout.dtype).itemsize)
        rough = tir.cast(size, "float64")  # cannot wrap round, as the exact product can
        for extent in shape:
            size, rough = size * extent, rough * tir.cast(extent, "float64")
        self.require(tir.all_of(*(extent >= 0 for extent in shape)), f"{layer}: its input is too small")
        slot, size = self._slot(storage), tir.let(size)
        with tir.when(size >= slot[1]):
            if self._on_gpu:
                self._request(abi.GROW, slot.address_of(0), size, int(keep))
            else:
                tir.call(native.GROW, self.frame.address_of(0), slot.address_of(0), size, int(keep))
        fits = tir.all_of(rough < tir.constant(2.0**62, "float64"), size < slot[1])
        self.require(fits, f"{layer}: its result would take more memory than there is")

    def launch(
        self, layer: int, number: int, stage: Stage, places: Sequence[Place | None], faults: Sequence[str]
    ) -> None:
        words = [self.frame.address_of(abi.STATUS), len(self.faults) + 1]
        words += [place and self.address(place) for place in places[: stage.array_count]]
        for position, word in enumerate([*words, *stage.symbols]):
            if word is not None:
                self._arguments[position] = word
        self.faults += faults
        if self._on_gpu:
            self._request(abi.LAUNCH, layer, number, self._arguments.address, stage.tasks)
            return
        shared = tir.cast(stage.work >= SHARED_WORK, "int64")
        frame = self.frame.address_of(0)
        tir.call(native.LAUNCH, frame, layer, number, self._arguments.address, stage.tasks, shared)
        if faults:
            self._leave_after_fault()


type Step = Callable[[Entry], None]


def entry_functions(
    steps: Sequence[Step], stage_names: Sequence[str], argument_words: int, slots: int, target: Target
) -> tuple[dict[str, Any], list[str]]:
    """The functions that belong to one model, and the messages of its faults."""
    built: list[Any] = []
    with function(1, built) as (frame,):
        entry = Entry(frame, argument_words, bool(target.gpu))
        entry.frame[abi.STATUS] = 0
        for step in steps:
            step(entry)
    with function(4, built) as (stage, *arguments):

        def dispatch(low: int, high: int) -> None:
            middle = (low + high) // 2
            if high - low > 1:
                tir.either(stage < middle, lambda: dispatch(low, middle), lambda: dispatch(middle, high))
            elif high > low:
                tir.call(stage_names[low], *arguments)

        dispatch(0, 0 if target.gpu else len(stage_names))
        tir.leave()
    with function(1, built) as (frame,), tir.loop(slots) as slot:
        tir.call("free", Memory(Memory(frame, "int64")[abi.SLOTS], "int64")[slot * abi.SLOT_WORDS])
    return dict(zip((abi.MAIN, native.DISPATCH, abi.RELEASE), built, strict=True)), entry.faults
