"""The weights of a Winograd convolution, transformed when compiling or as they are used."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvmrun.kernels import tir
from tvmrun.kernels.arrays import Lanes, Memory
from tvmrun.kernels.gemm import panels_of
from tvmrun.kernels.kernel import CACHE_LINE, Kernel
from tvmrun.kernels.microkernel import Lookahead, Panel
from tvmrun.kernels.sizes import Size, ceil_divide, is_static
from tvmrun.kernels.toom_cook import Algorithm, transform_input


def transformed(taps: NDArray[Any], algorithms: Sequence[Algorithm]) -> NDArray[Any]:
    """[group, point, depth, filter]"""
    both = np.kron(*(each.evaluation * each.scales[:, None] for each in algorithms)).astype(np.float32)
    return np.reshape(both @ taps.reshape(*taps.shape[:2], -1), (len(taps), len(both), *taps.shape[2:]))


class LateWeights:
    """Stored as taps, which are a fraction of the points. That pays where few patches share a fetch.

    A task transforms one row of points, for a chunk of a panel's depth, into its first-level cache. The
    points' scales would cost a multiplication each here, so they are left to the inputs.
    """

    def __init__(
        self, kernel: Kernel, taps: NDArray[Any], algorithms: Sequence[Algorithm], width: int
    ) -> None:
        self._kernel, self._matrices = kernel, [each.evaluation for each in algorithms]
        self._width, self._depth, self._taps = width, kernel.knobs["chunk"], taps.shape[1]
        self._stored = kernel.constant(np.moveaxis(panels_of(taps, width), 1, 3))
        self.scales = kernel.constant(np.kron(*(each.scales for each in algorithms)).astype(np.float32))

    def chunk(self, group: Size, panel: Size, number: Size) -> Memory:
        """[depth, tap, filter]"""
        return self._stored.at([group, panel, number * self._depth, 0, 0])

    def transform_row(self, chunk: Memory, row: Size, vectors: int) -> Callable[[Size], Panel]:
        """The result gives each point's panel by its column."""
        (down, across), target = self._matrices, self._kernel.target
        pitch, wide = len(across) * self._width, across.shape[1]
        points = self._kernel.scratch(self._depth * pitch)
        for number in range(len(down)):
            with tir.when(row == number), tir.grid(self._depth, vectors) as (k, vector):
                at = Lanes(vector * target.lanes, target.lanes)
                taps = [chunk[at + (k * self._taps + tap) * self._width] for tap in range(self._taps)]
                halfway = [transform_input(down[[number]], taps[column::wide])[0] for column in range(wide)]
                for column, value in enumerate(transform_input(across, halfway)):
                    points[at + (k * pitch + column * self._width)] = value
        return lambda column: Panel(target, points.at(column * self._width), pitch, vectors)

    def fetch_next(self, chunk: Memory, point: Size, ahead: Lookahead) -> None:
        """Each turn of each point prefetches its part of the chunk that follows."""
        size = 4 * self._taps * self._depth * self._width
        per_point = ceil_divide(size, math.prod(map(len, self._matrices)))
        share = ceil_divide(per_point, ahead.turns if is_static(ahead.turns) else 1)
        start = tir.let(chunk.address_of(0) + size + point * per_point + ahead.turn * share)
        for offset in range(0, share, CACHE_LINE):
            tir.prefetch(start + offset)
