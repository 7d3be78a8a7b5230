"""Any function from a byte to a byte, as shuffles on a table of its values.

A shuffle picks among 16 bytes by an index's low bits, and gives zero if the index is negative. Row r of
each half of the table is shuffled by the index less 16 r, so every row up to the right one gives a byte.
Each row holds its exclusive or with the row before, and the rest cancel.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from tvmrun.kernels import tir
from tvmrun.kernels.arrays import Lanes, Memory
from tvmrun.kernels.dot_products import shuffled_bytes, widest_shuffle
from tvmrun.kernels.kernel import Kernel, Op, current_target
from tvmrun.kernels.sizes import Expr, ceil_divide

ENTRIES = 256
ROW = 16
_ROWS_IN_HALF = ENTRIES // ROW // 2
_HEADER_WORDS = ROW // 8
TABLE_WORDS = _HEADER_WORDS + ENTRIES // 8


@dataclass(frozen=True, eq=False)
class Table(Op):
    """`apply` of inputs that have an element for each byte, in `TABLE_WORDS` of int64.

    The first word is the address of the rows. An epilogue is given one element of each operand, and with
    that one it reaches them all.
    """

    apply: Callable[..., Expr]

    def build(self, kernel: Kernel) -> None:
        (output,) = kernel.outputs
        with kernel.stage():
            output[0] = start = output.memory.address_of(_HEADER_WORDS)
            rows, before = Memory(start, "uint8"), tir.Local(tir.constant(0, "uint8", ROW))
            with tir.loop(ENTRIES // ROW) as number:
                at = Lanes(number * ROW, ROW)
                row = tir.let(tir.cast(self.apply(*(tir.let(x[at]) for x in kernel.inputs)), "uint8"))
                rows[at] = row ^ before.value
                before.value = tir.select(number + 1 == _ROWS_IN_HALF, 0, row)


def _repeated(vector: Expr, lanes: int, start: int = 0) -> Expr:
    """So many lanes from `start`, going round where the vector ends."""
    copies = [vector] * ceil_divide(start + lanes, tir.lanes_of(vector))
    return tir.let(tirx.Shuffle(copies, list(range(start, start + lanes))))


def _shuffled(values: Expr, order: Expr) -> Expr:
    if current_target.get().machine == "x86_64":
        return shuffled_bytes(values, order)
    # Arm gives zero for any index past 15.
    return tir.intrinsic("aarch64.neon.tbl1", values, order & tir.like(order, ROW - 1 - 128))


def _look_up_register(rows: Memory, indices: Expr) -> Expr:
    lanes, low = tir.lanes_of(indices), tir.let(indices & tir.like(indices, 0x7F))

    def from_half(half: int) -> Expr:
        shuffles = (
            _shuffled(
                _repeated(tir.let(rows[Lanes((half * _ROWS_IN_HALF + row) * ROW, ROW)]), lanes),
                low - tir.like(low, row * ROW),
            )
            for row in range(_ROWS_IN_HALF)
        )
        return tir.let(functools.reduce(operator.xor, shuffles))

    return tir.let(tir.select(indices < tir.like(indices, 0), from_half(1), from_half(0)))


def look_up(dtype: str, value: Expr, address: Expr) -> Expr:
    """It is quickest on a whole register of bytes, which an epilogue's vectors make up side by side."""
    count, rows = tir.lanes_of(value), Memory(tir.lane(address, 0), "int8")
    width, indices = (
        max(min(widest_shuffle(current_target.get()), count), ROW),
        tir.let(tir.cast(value, "int8")),
    )
    parts = [_look_up_register(rows, _repeated(indices, width, at)) for at in range(0, count, width)]
    return tir.cast(_repeated(tir.let(tir.join(parts)), count), dtype)
