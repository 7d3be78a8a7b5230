"""What converters build the graph with. Views of constants and of sizes are folded on the spot."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmrun.compiler.effects import Branch, Define, Repeat, Require
from tvmrun.compiler.graph import Function, Node, Tensor, captures_of, make_function, nodes_of, results_of
from tvmrun.errors import Error
from tvmrun.kernels import sizes, tir
from tvmrun.kernels.kernel import Kernel, Op, Routine
from tvmrun.kernels.mapping import Elementwise, Map
from tvmrun.kernels.sizes import Expr, Shape, Size, describe, is_one, is_static, same, same_shape, simplify
from tvmrun.kernels.target import Target, host_target
from tvmrun.kernels.views import Broadcast, Concat, Permute, Reshape, Slice

type TensorType = tuple[Sequence[Size], str]

FEW_SIZES = 64  # the most elements of a tensor that are followed one by one


class Builder:
    """Collects nodes. Axes given to it are never negative."""

    def __init__(self, layer: str = "", target: Target | None = None) -> None:
        self.target = target or host_target()  # for converters that have a choice of kernels
        self.layer = layer  # the ONNX node being converted: it names kernels and starts messages
        self.nodes: list[Node] = []
        self._from_sizes: dict[Tensor, NDArray[np.object_]] = {}

    def function(self, parameters: Sequence[Tensor], results: Sequence[Tensor]) -> Function:
        return make_function(parameters, self.nodes, results)

    def in_place_of(self, node: Node) -> list[Node]:
        """The nodes, with the last making the outputs of that one."""
        return [*self.nodes[:-1], replace(self.nodes[-1], outputs=node.outputs)]

    def emit_all(self, op: Op, inputs: Sequence[Tensor], types: Sequence[TensorType] = ()) -> list[Tensor]:
        outputs = [Tensor.variable(shape, dtype) for shape, dtype in types]
        self.nodes.append(Node(op, tuple(inputs), tuple(outputs), self.layer))
        return outputs

    def emit(
        self, op: Op, inputs: Sequence[Tensor], shape: Sequence[Size], dtype: str | None = None
    ) -> Tensor:
        return self.emit_all(op, inputs, [(shape, dtype or inputs[0].dtype)])[0]

    # Sizes

    def require(self, condition: Expr, message: str) -> None:
        """Refuse the model now if a condition on sizes cannot hold, or else any run in which it does not."""
        condition = simplify(condition)
        if not is_static(condition):
            self.emit_all(Require(condition, message), [])
        elif not condition:
            raise Error(f"{self.layer}: {message}")

    def require_same(self, left: Size, right: Size, message: str) -> Size:
        """Return the better known of two sizes that must be equal."""
        if not same(left, right):
            self.require(left == right, message)
        return right if is_static(right) else left

    def read_integer(self, scalar: Tensor) -> Size:
        """The value of an integer or bool tensor of one element, for use in sizes."""
        if scalar.data is not None:
            return int(scalar.data.item())
        symbol = sizes.integer()
        self.emit_all(Define(symbol), [scalar])
        return symbol

    def as_dimension(self, size: Size) -> Size:
        """Check that a size made from data is a possible dimension, and give it a short name."""
        size = simplify(size)
        self.require(tir.all_of(size >= 0, size <= sizes.LARGEST_DIMENSION), "a size is negative or absurd")
        return size if is_static(size) else self.define(sizes.dimension(), size)

    def define(self, symbol: Expr, size: Size) -> Expr:
        self.emit_all(Define(symbol, size), [])
        return symbol

    def from_sizes(self, values: NDArray[np.object_], dtype: str = "int64") -> Tensor:
        """A tensor of a few sizes."""
        if all(map(is_static, values.flat)):
            return Tensor.constant(values.astype(dtype))

        def store(kernel: Kernel) -> None:
            with kernel.stage():
                for index, value in np.ndenumerate(values):
                    kernel.outputs[0][index] = tir.cast(value, dtype)

        tensor = self.emit(Routine(store, "sizes"), [], values.shape, dtype)
        self._from_sizes[tensor] = values
        return tensor

    def known_sizes(self, x: Tensor) -> NDArray[np.object_] | None:
        """The elements of an integer constant, or of a tensor that `from_sizes` made."""
        if x.data is not None and x.data.dtype.kind in "iub":
            return x.data.astype(object)
        return self._from_sizes.get(x)

    def _view_of_sizes(
        self, inputs: Sequence[Tensor], parameters: Sequence[Size], view: Callable[..., Any]
    ) -> Tensor | None:
        """NumPy's `view` of tensors of sizes, so that their elements stay known."""
        if not any(x in self._from_sizes for x in inputs) or not all(map(is_static, parameters)):
            return None
        known = [self.known_sizes(x) for x in inputs]
        if any(values is None for values in known):
            return None
        values = np.asarray(view(*known), object)
        return self.from_sizes(values, inputs[0].dtype) if values.size <= FEW_SIZES else None

    # Views

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        shape = tuple(map(simplify, shape))
        if same_shape(x.shape, shape):
            return x
        message = f"cannot reshape {describe(x.shape)} to {describe(shape)}"
        self.require_same(x.size, sizes.product(shape), message)
        if x.data is not None and all(map(is_static, shape)):
            return Tensor.constant(x.data.reshape(shape))
        return self._view_of_sizes([x], shape, lambda v: v.reshape(shape)) or self.emit(Reshape(), [x], shape)

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        if list(axes) == list(range(x.rank)):
            return x
        if x.data is not None:
            return Tensor.constant(x.data.transpose(axes))
        known = self._view_of_sizes([x], [], lambda values: values.transpose(axes))
        return known or self.emit(Permute(tuple(axes)), [x], [x.shape[axis] for axis in axes])

    def slice(self, x: Tensor, axis: int, start: Size, count: Size, step: Size = 1) -> Tensor:
        """`count` elements along one axis. The caller makes sure that they exist."""
        start, count, step = map(simplify, (start, count, step))
        if sizes.is_zero(start) and is_one(step) and same(count, x.shape[axis]):
            return x
        if x.data is not None and all(map(is_static, (start, count, step))):
            return Tensor.constant(
                x.data[(*[slice(None)] * axis, slice(start, None, step))][
                    (*[slice(None)] * axis, slice(count))
                ]
            )
        if known := self._view_of_sizes(
            [x], (start, count, step), lambda values: values.take(start + np.arange(count) * step, axis)
        ):
            return known

        def along(value: Size, others: Sequence[Size]) -> Shape:
            return (*others[:axis], value, *others[axis + 1 :])

        return self.emit(
            Slice(along(start, [0] * x.rank), along(step, [1] * x.rank)), [x], along(count, x.shape)
        )

    def broadcast(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        shape = tuple(map(simplify, shape))
        if same_shape(x.shape, shape):
            return x
        message = f"cannot broadcast {describe(x.shape)} to {describe(shape)}"
        self.require(x.rank <= len(shape), message)
        for old, new in zip(reversed(x.shape), reversed(shape), strict=False):
            if not is_one(old) and not same(old, new):
                self.require(tir.any_of(old == new, old == 1), message)
        if x.data is not None and all(map(is_static, shape)):
            return Tensor.constant(np.broadcast_to(x.data, shape))
        known = self._view_of_sizes([x], shape, lambda values: np.broadcast_to(values, shape))
        return known or self.emit(Broadcast(), [x], shape)

    def common_shape(self, *shapes: Sequence[Size]) -> Shape:
        """The shape that NumPy's rules would broadcast to; `broadcast` checks that they can."""
        common: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(common) - len(shape)):
                known = common[axis]
                if is_one(known) or (is_static(size) and not is_one(size)):
                    common[axis] = size
                elif not (is_static(known) or is_one(size) or same(known, size) or _is_capped(size, known)):
                    either = tir.select(known == 1, size, known)
                    common[axis] = size if _is_capped(known, size) else self.as_dimension(either)
        return tuple(common)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        message = f"cannot join {', '.join(describe(part.shape) for part in parts[:8])} along axis {axis}"
        shape = list(parts[0].shape)
        for part in parts[1:]:
            self.require(part.rank == len(shape) and part.dtype == parts[0].dtype, message)
            for other, size in enumerate(part.shape):
                known = shape[other]
                shape[other] = known + size if other == axis else self.require_same(known, size, message)
        if len(parts) == 1:
            return parts[0]
        constants = [part.data for part in parts if part.data is not None]
        if len(constants) == len(parts):
            return Tensor.constant(np.concatenate(constants, axis))
        known = self._view_of_sizes(parts, [], lambda *values: np.concatenate(values, axis))
        return known or self.emit(Concat(axis), parts, shape)

    # Kernels

    def elementwise(
        self, label: str, apply: Callable[..., Expr], *inputs: Tensor, dtype: str | None = None
    ) -> Tensor:
        """`apply` of the broadcast inputs. Passes know the labels add, sub, mul and div."""
        shape = self.common_shape(*(x.shape for x in inputs))
        return self.emit(Elementwise(apply, label), [self.broadcast(x, shape) for x in inputs], shape, dtype)

    def map(
        self,
        label: str,
        element: Callable[..., Expr],
        inputs: Sequence[Tensor],
        shape: Sequence[Size],
        dtype: str | None = None,
        *,
        vector_axes: Collection[int] = (),
        **schedule: Any,
    ) -> Tensor:
        """A tensor of `element(kernel, index, *inputs)`; see `Map`."""
        return self.emit(Map(element, label, vector_axes, **schedule), inputs, shape, dtype)

    # Control flow

    def body(self, parameters: Sequence[Tensor], build: Callable[[], Sequence[Tensor]]) -> Function:
        """The function of `parameters` whose results `build` makes. It may use any earlier tensor."""
        around, layer, self.nodes = self.nodes, self.layer, []
        try:
            results = build()
            return self.function(parameters, results)
        finally:
            self.nodes, self.layer = around, layer

    def branch(self, condition: Tensor, then: Function, otherwise: Function) -> list[Tensor]:
        fresh, types = [], []
        for left, right in zip(results_of(then), results_of(otherwise), strict=True):
            self.require(
                (left.rank, left.dtype) == (right.rank, right.dtype),
                "its branches differ in rank or type; settle its condition with --shape or --const",
            )
            shape = [
                a if same(a, b) else sizes.dimension() for a, b in zip(left.shape, right.shape, strict=True)
            ]
            fresh += [new for new, old in zip(shape, left.shape, strict=True) if new is not old]
            types.append((shape, left.dtype))
        inputs = [condition, *captures_of(then), *captures_of(otherwise)]
        return self.emit_all(Branch(tuple(fresh), bodies=(then, otherwise)), inputs, types)

    def repeat(
        self,
        limit: Size,
        state: Sequence[Tensor],
        step: Callable[[Size, Sequence[Tensor]], Sequence[Tensor]],
        conditional: bool = False,
    ) -> list[Tensor]:
        """Loop over `step(number, state) -> (*state, *rows)`; see `Repeat`.

        `step` is built again, with more of the state's dimensions left open, until they stop changing.
        """
        shapes, number = [list(x.shape) for x in state], sizes.dimension("step")
        open_: set[tuple[int, int]] = set()
        while True:
            parameters = [Tensor.variable(shape, x.dtype) for shape, x in zip(shapes, state, strict=True)]
            body = self.body(parameters, lambda: step(number, parameters))  # noqa: B023
            results, known = results_of(body), len(open_)
            for position, (before, after) in enumerate(zip(parameters, results, strict=False)):
                self.require(
                    (before.rank, before.dtype) == (after.rank, after.dtype), "a loop changes a rank or type"
                )
                for axis in range(before.rank):
                    if (position, axis) not in open_ and not same(before.shape[axis], after.shape[axis]):
                        open_.add((position, axis))
                        shapes[position][axis] = sizes.dimension()
            if len(open_) == known:
                break
        fresh = [shapes[position][axis] for position, axis in open_]
        inner = {number, *fresh, *_symbols_defined_in(body)}

        def outside(size: Size) -> Size:
            if inner.isdisjoint(sizes.symbols(size)):
                return size
            fresh.append(sizes.dimension())
            return fresh[-1]

        types: list[TensorType] = [([outside(size) for size in x.shape], x.dtype) for x in parameters]
        count = outside(number) if conditional else sizes.maximum(limit, 0)
        types += [([count, *(outside(size) for size in x.shape)], x.dtype) for x in results[len(state) :]]
        op = Repeat(number, limit, conditional, tuple(fresh), bodies=(body,))
        return self.emit_all(op, [*state, *captures_of(body)], types)


def _is_capped(size: Size, whole: Size) -> bool:
    """Whether `size` is `min(whole, n)`, as the length of a slice of a table of positions is."""
    cap = sizes.estimate(size, sizes.LARGEST_DIMENSION)
    return same(size, simplify(sizes.minimum(whole, cap)))


def _symbols_defined_in(function: Function) -> list[Expr]:
    ops = [node.op for node in nodes_of(function)]
    defined = [op.symbol for op in ops if isinstance(op, Define)]
    return defined + [symbol for op in ops if isinstance(op, Branch | Repeat) for symbol in op.fresh]
