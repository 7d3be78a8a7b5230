"""The knobs that all products share, a rough model of their cost, and the defaults that follow from it."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tvmrun.kernels.blocks import LARGEST_SCRATCH
from tvmrun.kernels.knobs import Knobs
from tvmrun.kernels.methods import ARITHMETICS, PLAIN, SPARSE_INT16
from tvmrun.kernels.microkernel import SUMS_IN_FLIGHT
from tvmrun.kernels.target import Target

# rows, vectors: the register tile. block: tiles of rows in a task. panels: panels of columns in a task.
# by_columns: whether threads take different columns, rather than different rows.
# shared: whether rows that need preparing get it once, in a stage of their own, or from each task.
CHOICES = {
    "rows": (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 14, 16),
    "vectors": (1, 2, 3, 4, 6, 8, 12, 16),
    "block": (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64),
    "panels": (1, 2, 4, 8, 16, 4096),
    "by_columns": (0, 1),
    "arithmetic": tuple(range(len(ARITHMETICS))),
    "shared": (0, 1),
}

# Bytes a cycle, for one core.
MEMORY_RATE = 6.0
SHARED_CACHE_RATE = 12.0
OWN_CACHE_RATE = 28.0
CROSSING_RATE = 1.2  # writing lines that another core has read, and reading them from there
TASK_CYCLES = 150.0


def tiles_for(target: Target, arithmetic: int = 0, depth: int = 0) -> Iterator[tuple[int, int]]:
    """The tallest tile of each width; one of more than 8 rows runs out of pointers."""
    method = ARITHMETICS[arithmetic]
    for vectors in method.widths(target, depth):
        fitting = [rows for rows in range(1, 8 * method.group + 1) if method.fits(target, rows, vectors)]
        if fitting:
            yield max(fitting), vectors


def kernel_name(base: str, knobs: Knobs) -> str:
    return " ".join(filter(None, [base, ARITHMETICS[knobs["arithmetic"]].label]))


@functools.cache
def _needed(name: str, count: int) -> Sequence[int]:
    """A knob's values up to the first that covers `count`."""
    return CHOICES[name][: bisect.bisect_left(CHOICES[name], count) + 1]


@dataclass(frozen=True)
class Problem:
    """`batches` products of `rows` by `depth` and `depth` by `columns`, with likely values for symbols."""

    target: Target
    threads: int
    batches: int
    rows: int
    columns: int
    depth: int
    lanes: int
    left_bytes: int  # distinct bytes that a row reads; less than its depth where windows overlap
    arithmetics: tuple[int, ...] = (PLAIN,)
    row_multiple: int = 1  # rows that must share a tile
    is_open: bool = False  # if so, tiles are not evened out, and the last one is filled up

    def height(self, knobs: Knobs) -> float:
        return knobs["rows"] if self.is_open else max(self.rows / max(self.row_tiles(knobs), 1), 1)

    def row_tiles(self, knobs: Knobs) -> int:
        return math.ceil(self.rows / knobs["rows"])

    def panels(self, knobs: Knobs) -> int:
        return math.ceil(self.columns / (knobs["vectors"] * self.lanes))

    def blocks(self, knobs: Knobs) -> tuple[int, int]:
        return math.ceil(self.row_tiles(knobs) / knobs["block"]), math.ceil(
            self.panels(knobs) / knobs["panels"]
        )

    def prepares(self, knobs: Knobs) -> bool:
        """Whether rows are prepared one by one, so that tasks can share them."""
        method = ARITHMETICS[knobs["arithmetic"]]
        return method.prepares and not method.skips

    def prepared_depth(self, knobs: Knobs) -> int:
        """For each row. It is less than the depth where a stage prepares each pixel for all its windows."""
        return self.left_bytes // 4 if knobs["arithmetic"] == SPARSE_INT16 else self.depth

    def preparing(self, knobs: Knobs, cycles: float, size: float) -> float:
        """The cost of rows that take `cycles` to prepare and then fill `size` bytes."""
        if not knobs["shared"] and self.prepared_depth(knobs) == self.depth:
            return cycles * self.blocks(knobs)[1]
        return cycles + size / (CROSSING_RATE if self.threads > 1 else SHARED_CACHE_RATE)

    def is_legal(self, knobs: Knobs) -> bool:
        return (
            knobs["arithmetic"] in self.arithmetics
            and knobs["vectors"] <= ARITHMETICS[knobs["arithmetic"]].widest
            and ARITHMETICS[knobs["arithmetic"]].fits(self.target, knobs["rows"], knobs["vectors"])
            and knobs["rows"] % self.row_multiple == 0
            and (knobs["vectors"] - 1) * self.lanes < max(self.columns, 1)
            and knobs["block"] in _needed("block", self.row_tiles(knobs))
            and knobs["panels"] in _needed("panels", self.panels(knobs))
            and (not knobs["shared"] or (self.prepares(knobs) and self.blocks(knobs)[1] > 1))
            and (not knobs["by_columns"] or min(self.blocks(knobs)) > 1)
            and self._has_room(knobs)
        )

    def _has_room(self, knobs: Knobs) -> bool:
        """Prepared rows that cannot be shared must fit a task's scratch."""
        unshared = ARITHMETICS[knobs["arithmetic"]].prepares and not self.prepares(knobs)
        size = 2 * self.depth * knobs["rows"] * knobs["block"]
        return not unshared or knobs["block"] == 1 or size <= LARGEST_SCRATCH

    def arithmetic(self, knobs: Knobs) -> float:
        """Cycles in the micro-kernel, if its operands are at hand."""
        height, method = self.height(knobs), ARITHMETICS[knobs.get("arithmetic", 0)]
        total = 0.0
        whole, rest = divmod(math.ceil(self.columns / self.lanes), knobs["vectors"])
        for vectors, count in ((knobs["vectors"], whole), (rest, bool(rest))):
            sums = height * vectors
            latency = SUMS_IN_FLIGHT / 2 * (sums > 4 or method.skips)
            step = max(sums / 2, (height + vectors) / 1.8, latency) + 0.1 * (height + vectors)
            total += count * (
                step * self.depth * method.share(height, self.depth) / method.speed(self.target)
                + sums * (1 + 2 * method.prepares)
                + 10
            )
        return self.batches * self.row_tiles(knobs) * total

    def scaling(self, knobs: Knobs) -> float:
        """Cycles that the arithmetic takes to prepare every row."""
        vectors = self.prepared_depth(knobs) / self.lanes
        return self.batches * self.rows * ARITHMETICS[knobs["arithmetic"]].row_cycles(vectors)

    def weight_bytes(self, knobs: Knobs) -> int:
        method = ARITHMETICS[knobs["arithmetic"]]
        return int(method.growth * method.weight_bytes * self.batches * self.depth * self.columns)

    def elapsed(self, cycles: float, traffic: float, tasks: int) -> float:
        """Computing and fetching overlap, though not wholly; the last task leaves the other threads idle."""
        one_thread = max(cycles, traffic) + 0.3 * min(cycles, traffic) + tasks * TASK_CYCLES
        tasks = max(tasks, 1)
        rounds = math.ceil(tasks / self.threads) + (0.08 if self.threads > 1 else 0)
        return one_thread * rounds / tasks

    def _widening(self, row_blocks: int) -> float:
        """Cycles. A single row needs no copy of the weights."""
        return self.depth * self.columns / self.lanes * (3 * row_blocks if self.rows > 1 else 0.5)

    def cost(self, knobs: Knobs) -> float:
        row_blocks, column_blocks = self.blocks(knobs)
        method = ARITHMETICS[knobs["arithmetic"]]
        row_bytes = method.row_bytes(self.prepared_depth(knobs)) if method.prepares else self.left_bytes
        left, room = self.batches * self.rows * row_bytes, self.target.l2_bytes / 2
        block_bytes = left / max(self.batches * row_blocks, 1)
        panel_bytes = method.growth * method.weight_bytes * self.depth * knobs["vectors"] * self.lanes
        kept = panel_bytes * min(knobs["panels"] if knobs["by_columns"] else 1 << 30, self.panels(knobs))
        left_reads = column_blocks if knobs["by_columns"] and left > room else 1
        in_use = 2 * min(panel_bytes, method.PIECE_BYTES)  # the next is being fetched
        if block_bytes + in_use > room * 1.5:
            left_reads = self.panels(knobs)
        again = (row_blocks - 1) / (OWN_CACHE_RATE * 4 if kept + block_bytes < room else SHARED_CACHE_RATE)
        again += self.row_tiles(knobs) / OWN_CACHE_RATE / 4 * (in_use > self.target.l2_bytes)
        if not knobs["by_columns"]:
            again += (min(self.threads, row_blocks) - 1) / MEMORY_RATE
        traffic = self.weight_bytes(knobs) * (1 / MEMORY_RATE + again) + left * left_reads / SHARED_CACHE_RATE
        # A task that writes a few lines of very many rows defeats the hardware's prefetching.
        scatter = 1 + 0.002 * min(knobs["block"], self.row_tiles(knobs)) * (self.depth < 256)
        cycles = self.arithmetic(knobs) * scatter + self.preparing(knobs, self.scaling(knobs), left)
        cycles += method.widens * self._widening(row_blocks)
        # Skipping fetches each piece of a panel whole for every task, which its few products do not hide.
        cycles += method.skips * (row_blocks - 1) * self.weight_bytes(knobs) / OWN_CACHE_RATE
        # Threads that split the columns read the rows that the others wrote.
        if self.threads > 1 and (knobs["by_columns"] or row_blocks < self.threads) and not knobs["shared"]:
            cycles += self.batches * self.rows * self.left_bytes / (4 * CROSSING_RATE)
        return self.elapsed(cycles, traffic, self.batches * row_blocks * column_blocks)

    def tiles(self) -> list[dict[str, int]]:
        """The register tiles worth considering for a default, best first."""
        unit, found = self.row_multiple, []
        for arithmetic in self.arithmetics:
            tallest = tiles_for(self.target, arithmetic, self.depth)
            shapes = {(rows // unit * unit, vectors) for rows, vectors in tallest}
            shapes |= {(unit, 4)} if self.rows <= 2 else {(unit, 2)} if unit > 1 else set()
            whole = {"block": 1, "panels": 1, "by_columns": 0, "arithmetic": arithmetic, "shared": 0}
            found += [{"rows": rows, "vectors": vectors, **whole} for rows, vectors in sorted(shapes) if rows]
        return sorted(
            filter(self.is_legal, found), key=lambda tile: self.arithmetic(tile) + self.scaling(tile)
        )

    def least_cost(self) -> float:
        """A quick guess at the default's cost."""
        tile = self.tiles()[0]
        return self.elapsed(self.arithmetic(tile), self.weight_bytes(tile) / MEMORY_RATE, 64)


@functools.lru_cache(1024)
def default_knobs(problem: Problem) -> Knobs:
    tiles = problem.tiles()
    candidates = (
        tile | {"block": block, "panels": panels, "by_columns": by_columns, "shared": shared}
        for tile in tiles[:4]
        for block, panels, by_columns, shared in itertools.product(
            _needed("block", problem.row_tiles(tile)), _needed("panels", problem.panels(tile)), (0, 1), (0, 1)
        )
    )
    return min(filter(problem.is_legal, candidates), key=problem.cost)


def rival_knobs(problem: Problem) -> list[Knobs]:
    """Defaults for each arithmetic whose time depends on the data, and for the others together."""
    varying = [(n,) for n in problem.arithmetics if ARITHMETICS[n].skips]
    steady = tuple(n for n in problem.arithmetics if not ARITHMETICS[n].skips)
    rivals = (replace(problem, arithmetics=some) for some in (*varying, steady) if varying)
    return [default_knobs(rival) for rival in rivals if rival.tiles()]
