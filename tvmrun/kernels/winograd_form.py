"""A convolution recast as the small, dense, two-dimensional one that Winograd's method takes.

The phases of a stride become more channels. So do segments: the taps of a third axis, and the pieces of a
long filter, each of which reads the image at its own offset. A dilated convolution takes its patches from
interleaved lattices.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmrun.kernels.sizes import Size, ceil_divide, minimum, quotient
from tvmrun.kernels.toom_cook import POINTS
from tvmrun.kernels.window import Window

LEAST_DEPTH = 8
MOST_TAPS = 7
TAPS_OF_A_PIECE = 4
# Each segment is another copy of the transformed input.
MOST_SEGMENTS = 32
DEEPEST_IN_SEGMENTS = 2048


class Form:
    """`taps`, `strides`, `dilations` and a patch are of the last two axes; `segments` are of all."""

    def __init__(self, window: Window, channels: int, pooled: bool) -> None:
        self.window, self.pooled = window, pooled
        self.strides, self.dilations = window.strides[-2:], window.dilations[-2:]
        self.unstrided = list(map(ceil_divide, window.taps[-2:], self.strides, strict=True))
        pieces = [ceil_divide(n, TAPS_OF_A_PIECE) if n > MOST_TAPS else 1 for n in self.unstrided]
        self.taps = list(map(ceil_divide, self.unstrided, pieces, strict=True))
        self.segments = [*window.taps[:-2], *pieces]
        self.run = channels * math.prod(self.strides)  # the depth of one segment
        self.depth = self.run * math.prod(self.segments)

    def applies(self, lanes: int) -> bool:
        steps = zip(self.strides, self.dilations, strict=True)
        segments = math.prod(self.segments)
        segments_fit = (
            self.run % lanes == 0 and segments <= MOST_SEGMENTS and self.depth <= DEEPEST_IN_SEGMENTS
        )
        return (
            self.run >= LEAST_DEPTH
            and (segments == 1 or segments_fit)
            and (len(self.segments) == 2 or self.strides == (1, 1))
            and all(dilation == 1 or (stride == 1 and not self.pooled) for stride, dilation in steps)
        )

    def patches(self, counts: Collection[int] = POINTS) -> list[tuple[int, int]]:
        """The rows and columns of output that one patch may give, with so many points a side."""
        tall, wide = (
            [
                n
                for n in range(1, 8)
                if n + taps - 1 in counts and (n % 2 == 0 if self.pooled else taps > 1 or n == 1)
            ]
            for taps in self.taps
        )
        return [patch for patch in itertools.product(tall, wide) if max(patch) > 1 and max(self.taps) > 1]

    def grid(self, batch: Size, sides: Sequence[Size], patch: Sequence[int]) -> list[Size]:
        """How many patches cover an output, along each axis."""

        def count(side: Size, outputs: int, lattices: int) -> Size:
            if lattices == 1:
                return ceil_divide(side, outputs)
            whole = quotient(side, outputs * lattices)
            return whole * lattices + minimum(side - whole * outputs * lattices, lattices)

        return [batch, *sides[:-2], *map(count, sides[-2:], patch, self.dilations, strict=True)]

    def corner(self, cell: Sequence[Size], patch: Sequence[int]) -> list[Size]:
        """The first output of the patch in that row and column of the grid."""
        axes = zip(cell, patch, self.dilations, strict=True)
        return [
            at + quotient(at, lattices) * (lattices * (n - 1)) if lattices > 1 else at * n
            for at, n, lattices in axes
        ]

    def by_taps(self, weights: NDArray[Any], groups: int) -> NDArray[Any]:
        """[group, tap, depth, filter], where the depth is segment, row phase, column phase, channel."""
        filters, channels = weights.shape[0] // groups, weights.shape[1]
        rows, columns = zip(self.segments[-2:], self.taps, self.strides, strict=True)
        extra = [
            (0, math.prod(parts) - n) for parts, n in zip((rows, columns), weights.shape[-2:], strict=True)
        ]
        padded = np.pad(weights, [(0, 0)] * (weights.ndim - 2) + extra)
        parted = padded.reshape(groups, filters, channels, -1, *rows, *columns)
        return parted.transpose(0, 5, 8, 3, 4, 7, 6, 9, 2, 1).reshape(groups, -1, self.depth, filters)
