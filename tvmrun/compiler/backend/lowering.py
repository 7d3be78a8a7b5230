"""Walks the graph once: gives each tensor a place, builds kernels, and lists the entry's steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tvmrun import abi
from tvmrun.artifact import Layer
from tvmrun.compiler.backend.codegen import Codegen
from tvmrun.compiler.backend.entry import SHARED_WORK, Entry, Step
from tvmrun.compiler.backend.memory import Place, Storage, Weights, size_in_bytes
from tvmrun.compiler.graph import Node, Tensor
from tvmrun.kernels.arrays import Array
from tvmrun.kernels.copying import COPY
from tvmrun.kernels.gpu_instructions import VECTOR_BYTES
from tvmrun.kernels.kernel import Kernel, Op, Routine, Typical, core_arity
from tvmrun.kernels.knobs import Knobs, Space
from tvmrun.kernels.layout import Layout, Order, with_innermost, without_repeats
from tvmrun.kernels.sizes import Expr, Size, is_multiple, is_static, is_zero, same_shape, symbols, unwrap
from tvmrun.kernels.views import Concat, Reshape, View

type Choose = Callable[[Space], Knobs | None]  # None picks the default

KEPT_KERNELS = 3  # for each layer
_CONSTANT = Storage(0, base=abi.WEIGHTS)  # stands in until a kernel proves to read the constant


@dataclass
class Session:
    """What stays the same over builds of one function, so that the tuner's rebuilds are quick."""

    codegen: Codegen
    threads: int
    bits: Callable[[str], int] = lambda layer: 32  # the fewest that a layer may multiply floats in
    typical: Mapping[Tensor, Typical] = field(default_factory=dict)  # by a product's result
    spaces: dict[tuple[Tensor, int], Space | None] = field(default_factory=dict)
    kernels: dict[Tensor, list[Kernel]] = field(default_factory=dict)


class Lowering:
    """`choose` is asked for each tunable layer in turn."""

    def __init__(self, session: Session, choose: Choose) -> None:
        self._session, self._choose = session, choose
        self.places: dict[Tensor, Place] = {}
        self.homes: dict[Tensor, Place] = {}  # where a tensor should be made, if its order allows
        self.defined: set[Expr] = set()
        self.steps: list[Step] = []
        self.storages: list[Storage] = []
        self.weights = Weights()
        self.layers: list[Layer] = []
        self.stage_numbers: dict[str, int] = {}
        self.argument_words = 1
        self.scratch_bytes = 0
        self.parallel = False
        self.layer = ""
        self._clock = 0
        self._concats: dict[Tensor, Node] = {}
        self._copies: dict[tuple[Tensor, Order], Place] = {}

    def touch(self, *places: Place) -> None:
        """Keep these alive until now."""
        self._clock += 1
        for place in places:
            place.storage.last = self._clock

    def new_place(self, layout: Layout) -> Place:
        """Storage for a dense layout. If its size is dynamic, reserve it before use."""
        self.storages.append(Storage(unwrap(size_in_bytes(layout)), self._clock + 1, self._clock + 1))
        return Place(self.storages[-1], layout)

    def reserve(self, place: Place, keep: bool = False) -> Place:
        layer = self.layer
        self.steps.append(lambda entry: entry.reserve(place.storage, place.layout, layer, keep))
        return place

    def allocate(self, layout: Layout) -> Place:
        return self.reserve(self.new_place(layout))

    def place_of(self, tensor: Tensor, order: Order | None = None) -> Place:
        """`order` is for constants, which can be stored in any."""
        if tensor.data is None:
            return self.places[tensor]
        stored = Layout.dense(without_repeats(tensor.data).shape, tensor.dtype, order)
        strides = [
            0 if kept == 1 else stride for kept, stride in zip(stored.shape, stored.strides, strict=True)
        ]
        return Place(_CONSTANT, Layout(tensor.shape, tuple(strides), tensor.dtype, tensor.data))

    def stored(self, place: Place) -> Place:
        return (
            replace(place, storage=self.weights.store(place.layout)) if place.storage is _CONSTANT else place
        )

    def copy(self, source: Place, destination: Place) -> Place:
        self._launch(self._build(COPY, [source], [destination], {}), COPY, [source, destination])
        return destination

    def nested(self, lower: Callable[[], None]) -> Step:
        """The steps of a branch or loop body, as one."""
        around = self.steps, self._concats, self._copies, self.defined, self.layer
        self.steps, self._concats, self._copies, self.defined = [], {}, {}, set(self.defined)
        lower()
        steps = self.steps
        self.steps, self._concats, self._copies, self.defined, self.layer = around

        def run(entry: Entry) -> None:
            for step in steps:
                step(entry)

        return run

    def expect_concats(self, nodes: Sequence[Node]) -> None:
        for node in reversed(nodes):
            if isinstance(node.op, Concat):
                self._concats.update(dict.fromkeys(node.inputs, node))

    def lower(self, node: Node) -> None:
        if isinstance(node.op, View):
            self._lower_view(node, node.op)
        elif isinstance(node.op, Concat):
            self._lower_concat(node)
        else:
            self._lower_kernel(node)

    def _reordered(self, tensor: Tensor, order: Order) -> Place:
        if (tensor, order) not in self._copies:
            destination = self.allocate(Layout.dense(tensor.shape, tensor.dtype, order))
            self._copies[tensor, order] = self.copy(self.place_of(tensor), destination)
        return self._copies[tensor, order]

    def _lower_view(self, node: Node, view: View) -> None:
        (source,), (result,) = node.inputs, node.outputs
        place = self.stored(self.place_of(source))
        if not (found := view.restride(place.layout, result.shape)):
            place = self._reordered(source, Reshape.workable_order(place.layout, result.shape))
            found = view.restride(place.layout, result.shape)
        assert found, f"{node.layer}: no order of the source gives this view"
        self.places[result] = Place(
            place.storage, Layout(result.shape, found[0], result.dtype), place.offset + found[1]
        )

    def _windows(self, concat: Node, whole: Place) -> list[Place]:
        assert isinstance(concat.op, Concat)
        windows, offset, axis = [], whole.offset, concat.op.axis
        for part in concat.inputs:
            windows.append(Place(whole.storage, replace(whole.layout, shape=part.shape), offset))
            offset = offset + part.shape[axis] * whole.layout.strides[axis]
        return windows

    def _lower_concat(self, node: Node) -> None:
        (result,) = node.outputs
        if result not in self.places:
            self._place_result(
                result, node.op.order([self.place_of(x).layout for x in node.inputs], result.rank)
            )
        whole = self.places[result]
        for position, (part, window) in enumerate(zip(node.inputs, self._windows(node, whole), strict=True)):
            source = self.place_of(part, whole.layout.order)
            made_there = self.homes.get(part) is source and self._concats[part] is node
            if not (made_there and source.storage is whole.storage and node.inputs.index(part) == position):
                self.copy(source, window)
        self.touch(whole)

    def _place_result(self, tensor: Tensor, order: Order, windowed: bool = True) -> Place:
        """In the caller's output or in a concatenation's result, where that saves a copy; else anywhere."""
        concat = self._concats.get(tensor) if windowed and tensor not in self.homes else None
        if concat and self.defined.issuperset(symbols(*(n for x in concat.inputs for n in x.shape))):
            (joined,) = concat.outputs
            whole = self.places.get(joined) or self._place_result(joined, order)
            if _agrees(window := self._windows(concat, whole)[concat.inputs.index(tensor)], order):
                self.homes[tensor] = self.places[tensor] = window
                return window
        home = self.homes.get(tensor)
        fits = home and home.layout.is_dense(order)
        self.places[tensor] = (
            home if home and fits else self.allocate(Layout.dense(tensor.shape, tensor.dtype, order))
        )
        return self.places[tensor]

    def _lower_kernel(self, node: Node) -> None:
        op, first = node.op, node.outputs[0]
        inputs = [self.place_of(tensor) for tensor in node.inputs]
        unit_axes = op.unit_axes([place.layout for place in inputs])
        for position, axis in unit_axes.items():
            if not (layout := inputs[position].layout).is_unit_stride(axis):
                inputs[position] = self._reordered(node.inputs[position], with_innermost(layout.order, axis))
        layouts = [place.layout for place in inputs]
        windowed = not isinstance(op, Routine)  # which may count on dense outputs
        outputs = [
            self._place_result(tensor, op.order(layouts, tensor.rank), windowed) for tensor in node.outputs
        ]
        for position, tensor in enumerate(node.inputs):
            if (
                tensor.data is not None
                and position not in unit_axes
                and same_shape(tensor.shape, first.shape)
            ):
                inputs[position] = self.place_of(tensor, outputs[0].layout.order)
        session = self._session
        if (key := (first, session.bits(self.layer))) not in session.spaces:
            session.spaces[key] = op.space(layouts, session.codegen.target, session.threads, key[1])
        space = session.spaces[key]
        chosen = self._choose(space) if space else None
        if space and chosen and not space.allows(chosen):  # layers of one workload differ in their weights
            chosen = None
        knobs = (chosen or space.default) if space else {}
        kept = session.kernels.get(first, [])
        kernel = next((k for k in kept if k.knobs == knobs), None)
        kernel = kernel or self._build(op, inputs, outputs, knobs, session.typical.get(first))
        session.kernels[first] = [kernel, *(other for other in kept if other is not kernel)][:KEPT_KERNELS]
        tuning = {"workload": space.workload, "tuned": bool(chosen)} if space else {}
        self._launch(kernel, op, [*inputs, *outputs], **tuning)
        if not session.codegen.target.teams:  # whose members may store one result several times
            outputs[0].storage.forebears += _overwritable(op, inputs, outputs[0])

    def _build(
        self,
        op: Op,
        inputs: Sequence[Place],
        outputs: Sequence[Place],
        knobs: Knobs,
        typical: Typical | None = None,
    ) -> Kernel:
        kernel = Kernel(self._session.codegen.target, [*map(_array, inputs)], [*map(_array, outputs)], knobs)
        kernel.typical = typical
        if not all(any(map(is_zero, place.layout.shape)) for place in outputs):
            op.build(kernel)
        return kernel

    def _launch(self, kernel: Kernel, op: Op, operands: Sequence[Place], **tuning: Any) -> None:
        own = [
            self.allocate(array.layout) if array.layout.data is None else Place(_CONSTANT, array.layout)
            for array in kernel.arrays[len(operands) :]
        ]
        self.touch(*operands, *own)
        pairs = zip([*operands, *own], kernel.arrays, strict=True)
        places = [self.stored(place) if array in kernel.used else None for place, array in pairs]
        flops: Size = unwrap(kernel.flops)
        layer, faults = len(self.layers), [f"{self.layer}: {fault}" for fault in kernel.faults]
        self.layers.append(
            Layer(self.layer, kernel.name or op.name, flops if is_static(flops) else 0, **tuning)
        )
        numbers = []
        for stage in kernel.stages:
            name = self._session.codegen.submit(stage)
            numbers.append(self.stage_numbers.setdefault(name, len(self.stage_numbers)))
            self.argument_words = max(self.argument_words, stage.words)
            self.scratch_bytes = max(self.scratch_bytes, stage.scratch_bytes)
            limits = ((stage.tasks, 2), (stage.work, SHARED_WORK))
            self.parallel |= all(not is_static(size) or size >= least for size, least in limits)

        def launch(entry: Entry) -> None:
            for number, stage in zip(numbers, kernel.stages, strict=True):
                entry.launch(layer, number, stage, places, faults)

        self.steps.append(launch)


def _array(place: Place) -> Array:
    return Array(
        place.layout, is_multiple(place.offset * np.dtype(place.layout.dtype).itemsize, VECTOR_BYTES)
    )


def _overwritable(op: Op, inputs: Sequence[Place], output: Place) -> list[Storage]:
    """Where an epilogue reads each element only to store a result in the same position, as of a residual."""
    if not all(map(is_static, (output.storage.size, *output.layout.shape))):
        return []

    def form(place: Place) -> list[Any]:
        return [place.storage.size, place.offset, place.layout.dtype, place.layout.runs(output.layout.order)]

    return [
        place.storage
        for place in inputs[core_arity(op, len(inputs)) :]
        if is_static(place.storage.size)
        and all(map(is_static, (place.offset, *place.layout.strides)))
        and form(place) == form(output)
        and sum(other.storage is place.storage for other in inputs) == 1
    ]


def _agrees(window: Place, order: Order) -> bool:
    """Whether a window keeps its axes in `order`, and the innermost of them dense."""
    moving = window.layout.moving_axes
    wanted = [axis for axis in order if axis in moving]
    actual = [axis for axis in window.layout.order if axis in moving]
    return wanted == actual and (not wanted or window.layout.is_unit_stride(wanted[-1]))
