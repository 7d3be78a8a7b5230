"""A rough model of what a Winograd convolution costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tvmrun.kernels import tiling
from tvmrun.kernels.blocks import LARGEST_SCRATCH
from tvmrun.kernels.knobs import Knobs
from tvmrun.kernels.methods import ALL_PAIRED_INT16, INT16, PAIRED, PAIRED_INT16, PLAIN, WIDE_BYTES
from tvmrun.kernels.winograd_form import Form

# The depth of a panel whose weights are transformed at a time; 0 if all are when compiling.
CHUNKS = (0, 16, 32, 64)
# Transforms magnify rounding errors. With this many points, a layer in 16 bits is as far off as in bfloat16.
MOST_POINTS = {PLAIN: math.inf, PAIRED: math.inf, INT16: 49, PAIRED_INT16: 48, ALL_PAIRED_INT16: 48}
# Each point that is stored is another copy of the weights, so heavy layers trade some speed for memory.
HEAVY_WEIGHTS = 24 << 20
MOST_POINTS_IF_HEAVY = 36
FEWEST_PATCHES_IF_HEAVY = 32  # with fewer, transforming late costs little
FIRST_CACHE = 36 << 10  # bytes that late weights may fill before they slow
STRIDED_EXCESS = 1.14  # of measured over modelled time, against a direct convolution's


def panels_at_once(depth: int, width: int, chunk: int) -> int:
    """The panels that a point's rows serve while in cache. With more, the products would outgrow them."""
    return 1 if chunk else max(depth // width, 1)


@dataclass(frozen=True)
class Problem(tiling.Problem):
    """Its rows are patches, and its batches the points of each group."""

    points: int = 0
    taps: int = 0
    copy_cycles: float = 0
    chunk: int = 0

    @classmethod
    def of(
        cls,
        direct: tiling.Problem,
        form: Form,
        output: Sequence[int],
        patch: Sequence[int],
        chunk: int,
        of_bytes: bool,
    ) -> Self:
        points = math.prod(n + taps - 1 for n, taps in zip(patch, form.taps, strict=True))
        patches, depth = math.prod(form.grid(output[0], output[1:], patch)), form.depth
        copied = direct.batches * direct.rows * form.run * (max(form.strides) > 1)
        copy_cycles = copied * (0.8 if form.run >= direct.lanes * math.prod(form.strides) else 2)
        accurate = tuple(n for n in direct.arithmetics if points <= MOST_POINTS.get(n, 0))
        arithmetics = (WIDE_BYTES,) if of_bytes else (PLAIN,) if chunk else accurate
        row_bytes = depth * (2 if of_bytes else 4)
        sizes = (direct.batches * points, patches, direct.columns, depth, direct.lanes, row_bytes)
        taps = math.prod(form.taps)
        return cls(
            direct.target,
            direct.threads,
            *sizes,
            arithmetics,
            1,
            direct.is_open,
            points,
            taps,
            copy_cycles,
            chunk,
        )

    def prepares(self, knobs: Knobs) -> bool:
        return True

    def _sweep(self, knobs: Knobs) -> int:
        at_once = panels_at_once(self.depth, knobs["vectors"] * self.lanes, self.chunk)
        return min(at_once, knobs["panels"], self.panels(knobs))

    def _patch_bytes(self, knobs: Knobs) -> int:
        return self.points * (self.left_bytes + 4 * self._sweep(knobs) * knobs["vectors"] * self.lanes)

    def _block_bytes(self, knobs: Knobs) -> float:
        return self._patch_bytes(knobs) * self.rows / max(self.blocks(knobs)[0], 1)

    def is_legal(self, knobs: Knobs) -> bool:
        largest = min(knobs["rows"] * knobs["block"], self.rows + knobs["rows"]) * self._patch_bytes(knobs)
        return (
            super().is_legal(knobs)
            and (largest <= 2 * LARGEST_SCRATCH or knobs["block"] == 1)
            and (self.depth % self.chunk == 0 if self.chunk else self._may_be_stored(knobs))
        )

    def _may_be_stored(self, knobs: Knobs) -> bool:
        better_late = (
            self.rows < FEWEST_PATCHES_IF_HEAVY
            and self.depth % CHUNKS[1] == 0
            and knobs["arithmetic"] in (PLAIN, PAIRED)
        )
        return self.weight_bytes(knobs) <= HEAVY_WEIGHTS or (
            self.points <= MOST_POINTS_IF_HEAVY and not better_late
        )

    def weight_bytes(self, knobs: Knobs) -> int:
        return super().weight_bytes(knobs) // self.points * (self.taps if self.chunk else self.points)

    def arithmetic(self, knobs: Knobs) -> float:
        """With the transform of late weights, if all the patches share it."""
        if not self.chunk:
            return super().arithmetic(knobs)
        tiles = self.batches * self.row_tiles(knobs) * self.panels(knobs)
        restarts = tiles * (self.depth // self.chunk) * (self.height(knobs) * knobs["vectors"] + 10)
        return super().arithmetic(knobs) + restarts + self._late_cycles(knobs)

    def _late_cycles(self, knobs: Knobs) -> float:
        stores = self.batches * self.depth * math.ceil(self.columns / self.lanes)
        staged = 4 * self.chunk * knobs["vectors"] * self.lanes * (self.taps + math.sqrt(self.points))
        return stores * (1.25 if staged <= FIRST_CACHE else 2.5) if self.chunk else 0

    def cost(self, knobs: Knobs) -> float:
        row_blocks, column_blocks = self.blocks(knobs)
        room, weights = self.target.l2_bytes * 0.6, self.weight_bytes(knobs)
        per_vector = 1.6 + self.points / 40
        transformed, patches = self.batches * self.rows * self.left_bytes, self.batches * self.rows
        vectors = math.ceil(self.left_bytes / (4 * self.lanes))
        inward = patches * (vectors + 2) * per_vector + self.scaling(knobs)
        transforms = (
            self.preparing(knobs, inward, transformed) + patches * self.columns / self.lanes * per_vector
        )
        # Past the cache, patches and products are written out and read back, the patches once for each sweep.
        spills = self.panels(knobs) / self._sweep(knobs) + 1 + 2 * self.columns / self.depth
        reads = spills * min(max(self._block_bytes(knobs) / room - 1, 0), 1)
        sweeps = self.panels(knobs) / self._sweep(knobs)
        if weights / sweeps + self._block_bytes(knobs) > room:  # a sweep's weights push the patches out
            reads = max(reads, sweeps - 1)
        if self._block_bytes(knobs) > room:
            transforms *= 1.3
        again = (row_blocks - 1) / (
            tiling.OWN_CACHE_RATE if weights + self._block_bytes(knobs) < room else tiling.SHARED_CACHE_RATE
        )
        if not knobs["by_columns"]:
            again += (min(self.threads, row_blocks) - 1) / tiling.MEMORY_RATE
        traffic = weights * (1 / tiling.MEMORY_RATE + again) + transformed * reads / tiling.SHARED_CACHE_RATE
        cold = max(self._block_bytes(knobs) - room, 0) / tiling.MEMORY_RATE  # each thread's first task
        tasks = self.batches // self.points * row_blocks * column_blocks
        product = self.elapsed(
            self.arithmetic(knobs) + (row_blocks - 1) * self._late_cycles(knobs), traffic, tasks
        )
        total = product + self.elapsed(transforms, 0, tasks) + self.copy_cycles / self.threads + cold
        return total * STRIDED_EXCESS if self.copy_cycles else total
