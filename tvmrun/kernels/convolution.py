"""Convolution: its knobs choose between a direct product and Winograd's algorithm."""

import functools
import math
import operator
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvmrun.kernels import methods, team_tiling, tiling, tir, winograd_tiling
from tvmrun.kernels.arrays import Array, Index, Lanes, Memory, all_within
from tvmrun.kernels.gemm import Operand
from tvmrun.kernels.kernel import Kernel, Op
from tvmrun.kernels.knobs import Knobs, Space
from tvmrun.kernels.layout import Layout, Order, channels_last
from tvmrun.kernels.mapping import fill, width_for
from tvmrun.kernels.microkernel import lanes_for
from tvmrun.kernels.products import build_product
from tvmrun.kernels.rounded import RoundedConvolution
from tvmrun.kernels.sizes import Expr, Size, describe, estimate, is_static, is_zero, unravel, unwrap
from tvmrun.kernels.target import Target
from tvmrun.kernels.team_product import Margins, TeamProduct
from tvmrun.kernels.window import Window
from tvmrun.kernels.winograd import Winograd
from tvmrun.kernels.winograd_exact import ExactWinograd, exact_patches
from tvmrun.kernels.winograd_form import Form

type Way = tuple[int, ...]  # values of METHOD_KNOBS

FEW_CHANNELS = 8  # below this the input is read in whatever order it comes
METHOD_KNOBS = ("patch_rows", "patch_columns", "chunk")
DIRECT: Way = (0, 0, 0)
LIKELY_PATCHES = 7
LIKELY_IF_LATE = 3
# Of an input image whose size is left open. Tiles are made for the first, and must suit the others too.
LIKELY_SIDES = (448, 224, 320, 640)


def likely_image(layout: Layout, side: int = LIKELY_SIDES[0]) -> list[int]:
    batch, *rest = layout.shape
    return [batch if is_static(batch) else 1, *(max(estimate(size, side), 1) for size in rest)]


@dataclass(frozen=True, eq=False)
class Convolution(Op):
    """Inputs [batch, channels, *space] and [filters, channels / groups, *taps], of types as in `MatMul`.

    Bytes of fewer than four channels have weights for four, of which the last are zero.
    If `pooled`, the output is the maximum over each two by two block, taken after the epilogue.
    """

    window: Window
    groups: int
    pooled: bool = False
    padding: int = 0  # the value around the image, such as a zero point
    spread: methods.Spread = "anywhere"
    takes_epilogue = True

    @property
    def name(self) -> str:
        return "conv"

    def unit_axes(self, inputs: Sequence[Layout]) -> Mapping[int, int]:
        return {0: 1} if inputs[0].shape[1] >= FEW_CHANNELS else {}

    def order(self, inputs: Sequence[Layout], rank: int) -> Order:
        return channels_last(rank)

    def _likely_output(self, image: Layout, side: int) -> tuple[int, ...]:
        """Without its channels."""
        batch, _, *sides = likely_image(image, side)
        return batch, *(max(estimate(size, side), 1) for size in self.window.positions(sides))

    def space(self, inputs: Sequence[Layout], target: Target, threads: int, bits: int) -> Space:
        image, weights = inputs
        window, filters, channels = self.window, weights.shape[0] // self.groups, weights.shape[1]
        outputs = list(dict.fromkeys(self._likely_output(image, side) for side in LIKELY_SIDES))
        workload = f"conv {image.dtype} {describe(image.shape)} f{weights.shape[0]} g{self.groups} {window}"
        workload += " pooled" * self.pooled + " variable" * (weights.data is None)
        if target.teams:
            depth = channels * math.prod(window.taps)
            run = max(channels if image.is_unit_stride(1) else window.taps[-1], 1)
            rows = math.prod(outputs[0])
            return team_tiling.Problem(self.groups, rows, filters, depth // run, run).space(workload)
        matrix = (
            weights.data.reshape(filters, -1).T if weights.data is not None and self.groups == 1 else None
        )
        is_open = not all(map(is_static, image.shape))
        arithmetics = methods.available(
            image.dtype, matrix, channels, target, bits, self.spread, not (is_open or self.pooled)
        )
        arithmetics = tuple(n for n in arithmetics if not (self.pooled and methods.ARITHMETICS[n].skips))
        direct = tiling.Problem(
            target,
            threads,
            batches=self.groups,
            rows=0,
            columns=filters,
            depth=channels * math.prod(window.taps),
            lanes=lanes_for(target, image.dtype),
            left_bytes=np.dtype(image.dtype).itemsize
            * channels
            * math.prod(map(min, window.strides, window.taps, strict=True)),
            arithmetics=arithmetics,
            row_multiple=4 if self.pooled else 1,
            is_open=is_open,
        )
        form, ways = Form(window, channels, self.pooled), [DIRECT]
        applies, of_bytes = form.applies(target.lanes), image.dtype == "uint8"
        if applies and weights.data is not None and weights.dtype == "float32":
            ways += [(*patch, chunk) for patch in form.patches() for chunk in winograd_tiling.CHUNKS]
        elif applies and of_bytes and matrix is not None:
            ways += [(*patch, 0) for patch in exact_patches(form, matrix)]

        def problem(way: Way, output: Sequence[int]) -> tiling.Problem:
            sized, (*patch, chunk) = replace(direct, rows=math.prod(output)), way
            if way == DIRECT:
                return sized
            return winograd_tiling.Problem.of(sized, form, output, patch, chunk, of_bytes)

        problems = {way: [problem(way, output) for output in outputs] for way in ways}
        is_flat = min(*outputs[0][1:][-2:], *form.taps) == 1
        return _space(workload + methods.describe(arithmetics), problems, is_flat)

    def build(self, kernel: Kernel) -> None:
        if kernel.knobs.get("patch_rows"):
            kind = ExactWinograd if kernel.inputs[0].dtype == "uint8" else Winograd
            kind(kernel, self.window, self.groups, self.pooled, self.padding).build()
        else:
            self._build_direct(kernel)

    def _build_direct(self, kernel: Kernel) -> None:
        """An implicit matrix product: each output pixel is a row, and its window is the depth."""
        (image, weights), (output,), window = kernel.inputs, kernel.outputs, self.window
        margins, is_padded = None, not all(map(is_zero, (*window.begins, *window.ends)))
        lists = kernel.knobs.get("arithmetic") == methods.SPARSE_INT16 and (is_padded or max(window.taps) > 1)
        if lists:
            shape = (*image.shape[:2], *window.padded(image.shape[2:]))
            image = Array(Layout.dense(shape, image.dtype, channels_last(len(shape))))
        elif image.dtype == "uint8" and weights.shape[1] == 4:
            image = _copy_in_words(kernel, image, window, self.padding)
        elif is_padded:
            if kernel.target.teams and image.layout.is_unit_stride(1):
                margins = self._margins(image, output)
            else:
                image = padded_copy(kernel, image, window, self.padding)
        rank, (filters, channels, *_) = len(window.taps), weights.shape
        filters //= self.groups
        batch_stride, channel_stride, *strides = image.layout.strides
        steps = [unwrap(stride * step) for stride, step in zip(strides, window.strides, strict=True)]
        pixels = list(zip(output.shape[2:], steps, strict=True))
        if self.pooled:
            pixels = [*((size, unwrap(2 * step)) for size, step in pixels), *((2, step) for step in steps)]
        taps = [(n, unwrap(s * d)) for n, s, d in zip(window.taps, strides, window.dilations, strict=True)]
        axes = [(self.groups, unwrap(channels * channel_stride)), (image.shape[0], batch_stride), *pixels]
        # The depth runs through the input in memory order.
        first, channels_inside = len(axes), image.layout.is_unit_stride(1)
        axes += [(channels, channel_stride), *taps]
        depth = (*range(1, rank + 1), 0) if channels_inside else tuple(range(rank + 1))
        layout = Layout(*zip(*axes, strict=True), image.dtype)  # type: ignore[call-arg]
        left = Operand(image, layout, (0,), tuple(range(1, first)), tuple(first + axis for axis in depth))
        right = Operand(
            weights, _by_group(weights.layout, self.groups), (0,), (1,), tuple(2 + axis for axis in depth)
        )

        def locate(group: Size, row: Size, columns: Lanes) -> Index:
            return {(0, *range(2, rank + 2)): row, (1,): columns + group * filters}

        if kernel.target.teams:
            TeamProduct(kernel, left, right, locate, margins).build()
            return
        if lists:
            RoundedConvolution(kernel, left, right, locate, kernel.inputs[0], window).build()
        else:
            build_product(kernel, left, right, locate, 4 if self.pooled else 1)
        kernel.name = tiling.kernel_name("conv", kernel.knobs) + "+maxpool" * self.pooled

    def _margins(self, image: Array, output: Array) -> Margins:
        window = self.window

        def inside(row: Size, tap: Sequence[Size]) -> Expr:
            position = unravel(row, (output.shape[0], *output.shape[2:]))[1:]
            axes = zip(position, window.strides, tap, window.dilations, window.begins, strict=True)
            pixel = [tir.let(at * stride + n * dilation - begin) for at, stride, n, dilation, begin in axes]
            return all_within(pixel, image.shape[2:])

        return Margins(image.offset([0, 0, *(-begin for begin in window.begins)]), inside, self.padding)


def _space(workload: str, problems: Mapping[Way, Sequence[tiling.Problem]], is_flat: bool) -> Space:
    """Each way has a problem for each likely size."""

    def problems_of(knobs: Knobs) -> Sequence[tiling.Problem]:
        return problems.get(tuple(knobs[name] for name in METHOD_KNOBS), ())

    def is_legal(knobs: Knobs) -> bool:
        return bool((found := problems_of(knobs)) and found[0].is_legal(knobs))

    def cost(knobs: Knobs) -> float:
        return statistics.geometric_mean(1 + problem.cost(knobs) for problem in problems_of(knobs))

    def of_way(way: Way, knobs: Knobs) -> Knobs:
        return {**knobs, **dict(zip(METHOD_KNOBS, way, strict=True))}

    others = (way for way in problems if way != DIRECT)
    squarish = [
        way for way in others if (abs(way[1] - way[0] - 1) <= 1 or is_flat) and problems[way][0].tiles()
    ]
    squarish.sort(key=lambda way: problems[way][0].least_cost())
    stored, late = ([way for way in squarish if bool(way[2]) == is_late] for is_late in (False, True))
    direct, *in_patches = (
        of_way(way, tiling.default_knobs(problems[way][0]))
        for way in [DIRECT, *stored[:LIKELY_PATCHES], *late[:LIKELY_IF_LATE]]
    )
    best = [direct, *sorted(in_patches, key=cost)[:1]]

    def rivals() -> list[Knobs]:
        return [*best, *(of_way(DIRECT, knobs) for knobs in tiling.rival_knobs(problems[DIRECT][0]))]

    values = (tuple(sorted(set(column))) for column in zip(*problems, strict=True))
    choices = tiling.CHOICES | dict(zip(METHOD_KNOBS, values, strict=True))
    return Space(workload, choices, min(best, key=cost), is_legal, cost, rivals)


def _by_group(weights: Layout, groups: int) -> Layout:
    shape = (groups, weights.shape[0] // groups, *weights.shape[1:])
    data = None if weights.data is None else weights.data.reshape(shape)
    return replace(weights, shape=shape, strides=(weights.strides[0] * shape[1], *weights.strides), data=data)


def _padded_element(image: Array, window: Window, padding: int, index: Sequence[Any]) -> Expr:
    source = [at - begin for at, begin in zip(index[2:], window.begins, strict=True)]
    return image.load([*index[:2], *source], all_within(source, image.shape[2:]), padding)


def padded_copy(kernel: Kernel, image: Array, window: Window, padding: int) -> Array:
    shape = (*image.shape[:2], *window.padded(image.shape[2:]))
    padded = kernel.workspace(shape, image.dtype, image.layout.order)
    element = functools.partial(_padded_element, image, window, padding)
    fill(kernel, padded, element, range(image.layout.rank), width=width_for(image.dtype))
    return padded


class _Words(Array):
    """An image of four channels of bytes, written a pixel at a time."""

    def __init__(self, image: Array) -> None:
        super().__init__(Layout.dense((image.shape[0], 1, *image.shape[2:]), "int32"))
        self._bytes = image

    def store_finished(self, index: Index | Size | Lanes, value: Expr) -> None:
        memory = self._bytes.memory
        Memory(memory.address_of(0), "int32", memory.space)[self.offset(index)] = value


def _copy_in_words(kernel: Kernel, image: Array, window: Window, padding: int) -> Array:
    """A padded copy of up to four channels of bytes, as a dot product reads them."""
    shape = (image.shape[0], 4, *window.padded(image.shape[2:]))
    padded = kernel.workspace(shape, "uint8", channels_last(len(shape)))

    def word(index: list[Any]) -> Expr:
        parts = (
            _padded_element(image, window, padding, [index[0], n, *index[2:]]) for n in range(image.shape[1])
        )
        return functools.reduce(operator.or_, (tir.cast(x, "int32") << 8 * n for n, x in enumerate(parts)))

    fill(kernel, _Words(padded), word, range(2, len(shape)))
    return padded
