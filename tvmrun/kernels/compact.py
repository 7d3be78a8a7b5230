"""Float weights that a model holds in fewer bits are stored so, and widened as they are read.

Widening gives back exactly the floats that a plain product would have read.
"""

import itertools
import math
import string
from dataclasses import dataclass
from typing import NamedTuple, Self

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np

from tvmrun.kernels import tir
from tvmrun.kernels.arithmetic import Arithmetic, Matrices
from tvmrun.kernels.layout import without_repeats
from tvmrun.kernels.sizes import Expr
from tvmrun.kernels.target import Target

LINES_AT_ONCE = 8  # they share their scales
DEEPEST = 1 << 14  # a task keeps a widened panel


class Steps(NamedTuple):
    """A weight is `(integer - zero) * scale`. The last two have a line for each block of the depth."""

    block: int
    integers: Matrices
    scales: Matrices
    zeros: Matrices

    @classmethod
    def of(cls, integers: Matrices, *steps: Matrices) -> Self | None:
        """From scales and zeros that broadcast to the integers."""
        steps = tuple(np.broadcast_to(x, integers.shape) for x in steps)
        changes = (np.flatnonzero((x[1:] != x[:-1]).any(1)) + 1 for x in map(without_repeats, steps))
        block = math.gcd(DEEPEST, *itertools.chain(*changes))
        scales, zeros = (np.asarray(x[::block], "f4") for x in steps)
        return cls(block, integers, scales, zeros) if block >= LINES_AT_ONCE else None


class Stored(NamedTuple):
    """A matrix as `Compact.widen` reads it. Scales and zeros have a line for each block."""

    lines: Matrices
    scales: Matrices | None = None
    zeros: Matrices | None = None


@dataclass(frozen=True)
class Compact(Arithmetic):
    """The plain product, from narrow floats."""

    dtype: str
    widens = True

    @property
    def bits(self) -> int:
        return int(self.dtype.lstrip(string.ascii_letters))

    @property
    def parts(self) -> int:
        """Of the depth, in a stored line."""
        return max(8 // self.bits, 1)

    @property
    def growth(self) -> float:  # type: ignore[override]
        return self.bits / 32

    @property
    def label(self) -> str:  # type: ignore[override]
        return f"from {self.dtype}"

    def widths(self, target: Target, depth: int) -> tuple[int, ...]:
        """With fewer, a single row would wait on its sums' latency; with more, tiles are too low."""
        return (3,)

    def holds(self, matrix: Matrices, steps: Steps | None, target: Target) -> bool:
        if self.dtype == "float16" and target.machine == "x86_64" and "f16c" not in target.features:
            return False
        with np.errstate(all="ignore"):  # one line is enough to turn most down
            return all(np.array_equal(x.astype(self.dtype).astype("f4"), x) for x in (matrix[0], matrix))

    def store(self, matrix: Matrices, steps: Steps | None) -> Stored:
        return Stored(matrix.astype(self.dtype).view("u2"))

    def widen(self, stored: Expr, part: int) -> Expr:
        if self.dtype == "float16":
            return tir.cast(tir.reinterpret(stored, "float16"), "float32")
        return tir.reinterpret(tir.cast(stored, "int32") << 16, "float32")


@dataclass(frozen=True)
class CompactIntegers(Compact):
    """They are stored signed, so that the usual zero point, in the middle, needs no subtraction."""

    def _offset(self, steps: Steps) -> int:
        half = 1 << (self.bits - 1)
        return half if steps.integers.max() >= half else 0

    def holds(self, matrix: Matrices, steps: Steps | None, target: Target) -> bool:
        if steps is None:
            return False
        least, most = (int(x) - self._offset(steps) for x in (steps.integers.min(), steps.integers.max()))
        return -(1 << (self.bits - 1)) <= least and most < 1 << (self.bits - 1)

    def store(self, matrix: Matrices, steps: Steps | None) -> Stored:
        assert steps
        offset = self._offset(steps)
        lines, zeros = (steps.integers - offset).astype("i1"), steps.zeros - offset
        if self.parts == 2:
            lines = lines[::2] & 0xF | lines[1::2] << 4
        return Stored(lines, steps.scales, zeros if zeros.any() else None)

    def widen(self, stored: Expr, part: int) -> Expr:
        whole = tir.cast(stored, "int32")
        if self.parts == 2:
            whole = whole >> 4 if part else whole << 28 >> 28
        return tir.cast(whole, "float32")
