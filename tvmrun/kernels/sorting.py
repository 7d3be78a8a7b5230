"""A binary heap of keys with their positions, and on it the largest or smallest few of each row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvmrun.kernels import math, tir
from tvmrun.kernels.arrays import Lanes, Memory, for_lanes
from tvmrun.kernels.kernel import Kernel, Op
from tvmrun.kernels.layout import Layout
from tvmrun.kernels.sizes import Expr, Size, as_expr, ceil_divide, maximum, minimum, quotient

TASK_ELEMENTS = 1 << 12


class Entry(NamedTuple):
    key: Expr
    position: Size


def _exceeds(left: Expr, right: Expr) -> Expr:
    """NaN is the greatest of all, as in NumPy and PyTorch."""
    if math.is_float(left):
        return tir.all_of(tir.negate(left <= right), math.equal(right, right))
    return left > right


def ranks_before(left: Entry, right: Entry, largest: bool) -> Expr:
    """Of equal keys, the earlier comes first."""
    first, second = (left.key, right.key) if largest else (right.key, left.key)
    earlier = tir.all_of(tir.negate(_exceeds(second, first)), left.position < right.position)
    return tir.any_of(_exceeds(first, second), earlier)


@dataclass(frozen=True)
class Heap:
    """Its root is `above` every other entry."""

    keys: Memory
    positions: Memory
    above: Callable[[Entry, Entry], Expr]

    def __getitem__(self, slot: Size) -> Entry:
        return Entry(tir.let(self.keys[slot]), tir.let(self.positions[slot]))

    def __setitem__(self, slot: Size, entry: Entry) -> None:
        self.keys[slot], self.positions[slot] = entry

    def sink(self, entry: Entry, slot: Size, count: Size) -> None:
        """Put an entry in place of the one in `slot`, among the first `count`."""
        hole, child = tir.Local(as_expr(slot)), tir.Local(as_expr(2 * slot + 1))
        with tir.loop_while(child.value < count):
            left, right = tir.let(child.value), tir.let(minimum(child.value + 1, count - 1))
            upper = tir.let(tir.select(self.above(self[right], self[left]), right, left))
            rising = self[upper]
            child.value = as_expr(count)
            with tir.when(self.above(rising, entry)):
                self[hole.value] = rising
                hole.value, child.value = upper, 2 * upper + 1
        self[hole.value] = entry

    def arrange(self, count: Size) -> None:
        with tir.loop(parents := quotient(count, 2)) as step:
            slot = tir.let(parents - 1 - step)
            self.sink(self[slot], slot, count)

    def pop(self, count: Size) -> Entry:
        """Take the root of `count` entries, which frees the last slot."""
        root = self[0]
        self.sink(self[count - 1], 0, count - 1)
        return root


def any_lane(mask: Expr) -> Expr:
    return tir.fold_lanes(math.at_least, tir.select(mask, tir.constant(1, "int32"), 0)) > 0


@dataclass(frozen=True, eq=False)
class TopK(Op):
    """The values and positions of the best of each row of a matrix, in order.

    The worst entry kept is the heap's root, so most of a long row is passed over several vectors at a time.
    """

    largest: bool

    def unit_axes(self, inputs: Sequence[Layout]) -> Mapping[int, int]:
        return {0: 1}

    def build(self, kernel: Kernel) -> None:
        (source,), (values, positions) = kernel.inputs, kernel.outputs
        (rows, length), count = source.shape, values.shape[1]
        each = maximum(quotient(TASK_ELEMENTS, maximum(length, 1)), 1)
        tasks = tir.select(count > 0, ceil_divide(rows, each), 0)
        with (
            kernel.stage(tasks, work=rows * (length + 200 * count)) as task,
            tir.loop(minimum(each, rows - task * each), task * each) as row,
        ):
            line, *kept = (x.at([row, 0]) for x in (source, values, positions))
            heap = Heap(kept[0], kept[1], lambda a, b: ranks_before(b, a, self.largest))
            with tir.loop(count) as at:
                heap[at] = Entry(line[at], at)
            heap.arrange(count)

            def offer(block: Lanes) -> None:
                keys, bar = line[block], tir.spread(heap.keys[0], block.count)
                beaten = keys <= bar if self.largest else keys >= bar
                with (
                    tir.when(any_lane(tir.all_of(block.mask, tir.negate(beaten)))),
                    tir.loop(block.count if block.valid is None else block.valid, block.start) as at,
                ):
                    entry = Entry(tir.let(line[at]), at)
                    with tir.when(ranks_before(entry, heap[0], self.largest)):
                        heap.sink(entry, 0, count)

            for_lanes(length - count, 2 * kernel.target.lanes, offer, count)
            with tir.loop(count) as step:
                left = tir.let(count - step)
                heap[left - 1] = heap.pop(left)
