"""Resampling along axes. A first stage tabulates each axis's taps; the second blends them in vectors."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvmrun.kernels import math, tir
from tvmrun.kernels.arrays import Array, Lanes
from tvmrun.kernels.kernel import Kernel, Op
from tvmrun.kernels.layout import Layout, Order, row_major
from tvmrun.kernels.mapping import fill
from tvmrun.kernels.sizes import Expr, Size, estimate, is_static, maximum, minimum, product, quotient
from tvmrun.kernels.tir import let, like

RADII = {"nearest": 0, "linear": 1, "cubic": 2}
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple")
TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
UNROLLED_TAPS = 8


class Stretch(NamedTuple):
    """How one axis is resampled. The expressions are float32, as onnxruntime's coordinates are."""

    scale: Expr
    taps: Size
    start: Expr  # of the region to crop, as a share of the axis
    end: Expr


def cubic_weight(distance: Expr, coefficient: float) -> Expr:
    """Keys' kernel, at a distance that is not negative."""
    x, a = let(distance), coefficient
    near = (like(x, a + 2) * x - like(x, a + 3)) * x * x + like(x, 1)
    far = (((x - like(x, 5)) * x + like(x, 8)) * x - like(x, 4)) * like(x, a)
    return tir.select(x <= like(x, 1), near, tir.select(x < like(x, 2), far, 0))


@dataclass(frozen=True, eq=False)
class Resize(Op):
    """Of several axes at once only if their taps are few; see `UNROLLED_TAPS`."""

    axes: Mapping[int, Stretch]
    mode: str
    transform: str
    rounding: str
    cubic_coefficient: float
    antialias: bool
    exclude_outside: bool
    extrapolation: float
    by_rows: bool = False  # whether its output is row-major, however its input lies
    takes_epilogue = True

    def unit_axes(self, inputs: Sequence[Layout]) -> Mapping[int, int]:
        return {0: inputs[0].rank - 1} if self.by_rows else {}

    def order(self, inputs: Sequence[Layout], rank: int) -> Order:
        return row_major(rank) if self.by_rows else inputs[0].order

    def build(self, kernel: Kernel) -> None:
        source, output = kernel.inputs[0], kernel.outputs[0]
        positions, weights, outside = {}, {}, {}
        for axis, stretch in self.axes.items():
            positions[axis] = kernel.workspace([stretch.taps, output.shape[axis]], "int64")
            if self.mode != "nearest":
                weights[axis] = kernel.workspace(positions[axis].shape, source.dtype)
            if self.transform == "tf_crop_and_resize":
                outside[axis] = kernel.workspace([output.shape[axis]], "bool")
        with kernel.stage():
            for axis, stretch in self.axes.items():
                size, count = source.shape[axis], output.shape[axis]
                with tir.loop(count) as at:
                    x = let(self._coordinate(stretch, at, size, count))
                    if outside:
                        outside[axis][at] = tir.any_of(x < like(x, 0), x > tir.cast(size - 1, "float32"))
                    if weights:
                        self._tabulate(stretch, x, at, size, positions[axis], weights[axis])
                    else:
                        positions[axis][0, at] = _clamped(self._nearest(stretch, x), size)

        def element(index: list[Size | Lanes]) -> Expr:
            value = self._blend(source, index, positions, weights)
            if not outside:
                return value
            beyond = tir.any_of(*(table[index[axis]] for axis, table in outside.items()))
            return tir.select(beyond, self.extrapolation, value)

        taps = estimate(product(stretch.taps for stretch in self.axes.values()), 4)
        innermost_is_resized = output.layout.order[-1] in self.axes
        fill(kernel, output, element, range(source.layout.rank), taps, 1 if innermost_is_resized else 2)

    def _coordinate(self, stretch: Stretch, at: Size, size: Size, count: Size) -> Expr:
        x, old, new = (let(tir.cast(value, "float32")) for value in (at, size, count))
        half, one = like(x, 0.5), like(x, 1)
        steps, centred = math.at_least(new - one, 1), (x + half) / stretch.scale - half
        match self.transform:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return old * half * (one - new / (stretch.scale * old)) + centred
            case "pytorch_half_pixel":
                return tir.select(count > 1, centred, like(x, 0))
            case "tf_half_pixel_for_nn":
                return (x + half) / stretch.scale
            case "align_corners":
                return x * (old - one) / steps
            case "asymmetric":
                return x / stretch.scale
        along = let(stretch.start * (old - one)) + x * (stretch.end - stretch.start) * (old - one) / steps
        return tir.select(count > 1, along, half * (stretch.start + stretch.end) * (old - one))

    def _nearest(self, stretch: Stretch, x: Expr) -> Size:
        below, above = (_whole(tir.intrinsic(name, x)) for name in ("floor", "ceil"))
        fraction, half = x - tir.intrinsic("floor", x), like(x, 0.5)
        rounds_up = {
            "round_prefer_floor": fraction > half,
            "round_prefer_ceil": fraction >= half,
            "floor": False,
            "ceil": True,
            "simple": stretch.scale < like(x, 1),
        }
        return tir.select(rounds_up[self.rounding], above, below)

    def _tabulate(
        self, stretch: Stretch, x: Expr, at: Size, size: Size, positions: Array, weights: Array
    ) -> None:
        first = let(_whole(tir.intrinsic("floor", x)) - quotient(stretch.taps, 2) + 1)
        total = tir.Local(tir.constant(0, weights.dtype))
        with tir.loop(stretch.taps) as tap:
            distance = math.absolute(tir.cast(first + tap, "float32") - x)
            distance = tir.cast(
                distance * math.at_most(stretch.scale, 1) if self.antialias else distance, weights.dtype
            )
            if self.mode == "linear":
                weight = math.at_least(like(distance, 1) - distance, 0)
            else:
                weight = cubic_weight(distance, self.cubic_coefficient)
            if self.exclude_outside:
                weight = tir.select(tir.all_of(first + tap >= 0, first + tap < size), weight, 0)
            positions[tap, at], weights[tap, at] = _clamped(first + tap, size), weight
            total.value += weights[tap, at]
        if self.antialias or self.exclude_outside:
            with tir.when(tir.cast(total.value, "bool")), tir.loop(stretch.taps) as tap:
                weights[tap, at] /= total.value

    def _blend(
        self,
        source: Array,
        index: list[Size | Lanes],
        positions: Mapping[int, Array],
        weights: Mapping[int, Array],
    ) -> Expr:
        lanes = max((at.count for at in index if isinstance(at, Lanes)), default=1)

        def look_up(axis: int, tap: Size) -> tuple[Expr, Expr]:
            at, position = index[axis], positions[axis][tap, index[axis]]
            position = tir.select(at.mask, position, 0) if isinstance(at, Lanes) else position
            return let(position), let(tir.spread(weights[axis][tap, at], lanes)) if weights else None

        def weighed(taps: Sequence[tuple[Expr, Expr]]) -> Expr:
            chosen = dict(zip(self.axes, taps, strict=True))
            value = source[[chosen[axis][0] if axis in chosen else at for axis, at in enumerate(index)]]
            for _, weight in taps if weights else ():
                value = value * weight
            return value

        taps = product(stretch.taps for stretch in self.axes.values())
        if is_static(taps) and taps <= UNROLLED_TAPS:
            choices = [[look_up(axis, tap) for tap in range(s.taps)] for axis, s in self.axes.items()]
            first, *others = map(weighed, itertools.product(*choices))
            return sum(others, first)
        (axis,), total = self.axes, tir.Local(tir.constant(0, source.dtype, lanes))
        with tir.loop(taps) as tap:
            total.value += weighed([look_up(axis, tap)])
        return total.value


def _whole(x: Expr) -> Size:
    return math.convert(let(x), "int64")


def _clamped(position: Size, size: Size) -> Size:
    return maximum(minimum(position, size - 1), 0)
