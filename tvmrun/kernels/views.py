"""Operations that move no data where they can help it: they give other strides to the same memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvmrun.kernels import tir
from tvmrun.kernels.kernel import Op
from tvmrun.kernels.layout import Layout, Order, row_major
from tvmrun.kernels.sizes import Shape, Size, estimate, is_one, is_static, product, same, simplify, unwrap


@dataclass(frozen=True, eq=False)
class View(Op):
    def restride(self, source: Layout, shape: Shape) -> tuple[Shape, Size] | None:
        """The result's strides and its offset in elements; None if `source` must be copied first."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Permute(View):
    axes: Order

    def restride(self, source: Layout, shape: Shape) -> tuple[Shape, Size]:
        return tuple(source.strides[axis] for axis in self.axes), 0


@dataclass(frozen=True, eq=False)
class Slice(View):
    starts: Shape
    steps: Shape

    def restride(self, source: Layout, shape: Shape) -> tuple[Shape, Size]:
        strides = tuple(unwrap(a * b) for a, b in zip(source.strides, self.steps, strict=True))
        return strides, sum(a * b for a, b in zip(source.strides, self.starts, strict=True))


@dataclass(frozen=True, eq=False)
class Broadcast(View):
    def restride(self, source: Layout, shape: Shape) -> tuple[Shape, Size]:
        added = len(shape) - source.rank
        strides: list[Size] = [0] * added
        for old, stride, new in zip(source.shape, source.strides, shape[added:], strict=True):
            if is_one(old):
                stride = 0
            elif not is_static(old) and not same(old, new):
                stride = tir.select(old == 1, 0, stride)
            strides.append(stride)
        return tuple(strides), 0


@dataclass(frozen=True, eq=False)
class Reshape(View):
    def restride(self, source: Layout, shape: Shape) -> tuple[Shape, Size] | None:
        strides: list[Size] = [0] * len(shape)
        for old, new in _matching_axes(source.shape, shape):
            runs = source.runs(old) or [(1, 1)]
            if len(runs) > 1:
                return None
            stride = runs[0][1]
            for axis in reversed(new):
                strides[axis], stride = stride, simplify(stride * shape[axis])
        return tuple(strides), 0

    @staticmethod
    def workable_order(source: Layout, shape: Shape) -> Order:
        """The order nearest to the source's own in which it can be reshaped."""
        groups = [old for old, _ in _matching_axes(source.shape, shape)]
        groups.sort(key=lambda axes: -min((abs(estimate(source.strides[axis])) for axis in axes), default=0))
        ordered = [axis for axes in groups for axis in axes]
        return (*(axis for axis in range(source.rank) if axis not in ordered), *ordered)


def _matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Split both shapes, without their ones, into the most stretches that hold equal numbers of elements."""
    left, right = ([axis for axis, size in enumerate(shape) if not is_one(size)] for shape in (old, new))
    groups = []
    while True:
        cuts = ((i, j) for i in range(1, len(left)) for j in range(1, len(right)))
        for i, j in cuts:
            if same(product(old[axis] for axis in left[:i]), product(new[axis] for axis in right[:j])):
                groups.append((left[:i], right[:j]))
                left, right = left[i:], right[j:]
                break
        else:
            return [*groups, (left, right)]


def only_splits(old: Shape, new: Shape) -> bool:
    """Whether a reshape joins no axes, so that it is a view of any layout."""
    return all(len(axes) <= 1 for axes, _ in _matching_axes(old, new))


@dataclass(frozen=True, eq=False)
class Concat(Op):
    """Producers write straight into their window of the result; the other inputs are copied there."""

    axis: int

    def order(self, inputs: Sequence[Layout], rank: int) -> Order:
        return next((layout.order for layout in inputs if layout.data is None), row_major(rank))
