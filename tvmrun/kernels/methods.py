"""The values of the knob "arithmetic", and which of them a layer may take."""

from typing import Literal

import numpy as np

from tvmrun.kernels.arithmetic import Arithmetic, Matrices, Paired, is_dense
from tvmrun.kernels.dot_products import has_dot_products
from tvmrun.kernels.integer import Bytes, Int8, Int16, PairedInt16, WideBytes
from tvmrun.kernels.short_sums import ShortSums
from tvmrun.kernels.target import Target

# Where most bytes of a quantised tensor are expected. It affects speed only.
type Spread = Literal["near zero", "near their mean", "anywhere"]

LEAST_DEPTH = 32  # below this, preparing a row never pays
NARROW_WEIGHTS = 24  # as a root mean square; those of seven bits are under it

ARITHMETICS: tuple[Arithmetic, ...] = (
    Arithmetic(),
    Paired(),
    PairedInt16(),
    Int16(),
    Int8(),
    WideBytes(),
    Bytes(),
)
ARITHMETICS += (ShortSums(), ShortSums(centred=True), ShortSums(centred=True, longest=16))
PLAIN, PAIRED, PAIRED_INT16, INT16, INT8, WIDE_BYTES, BYTES, SHORT, CENTRED, LONG_CENTRED = range(
    len(ARITHMETICS)
)
_NAMES = {
    PAIRED: " dense",
    INT16: " 16bit",
    INT8: " 8bit",
    WIDE_BYTES: " wide-bytes",
    BYTES: " bytes",
    SHORT: " short-sums",
    CENTRED: " centred-sums",
    LONG_CENTRED: " long-centred-sums",
}


def _for_bytes(weights: Matrices, target: Target, spread: Spread) -> tuple[int, ...]:
    if weights.min() < -128 or weights.max() > 127:
        return (WIDE_BYTES,)
    if has_dot_products(target):
        return (BYTES,)
    if spread == "anywhere" or target.machine != "x86_64" or len(weights) < LEAST_DEPTH:
        return (WIDE_BYTES,)
    if spread == "near zero":
        return (WIDE_BYTES, SHORT)
    return (WIDE_BYTES, LONG_CENTRED if np.square(weights).mean() <= NARROW_WEIGHTS**2 else CENTRED)


def available(
    dtype: str,
    weights: Matrices | None,
    channels: int,
    target: Target,
    bits: int,
    spread: Spread = "anywhere",
) -> tuple[int, ...]:
    """For a left operand of `dtype`, whose floats may be multiplied in as few as `bits`.

    `weights` are None unless they are one constant matrix, whose depth is a multiple of `channels`.
    """
    if weights is None:
        return (PLAIN,)
    if dtype == "uint8" and weights.dtype == np.int32:
        return _for_bytes(weights, target, spread)
    if weights.dtype != np.float32 or channels < LEAST_DEPTH or not is_dense(weights):
        return (PLAIN,)
    halves = bits <= 16 and channels % 2 == 0 and len(weights) <= Int16.deepest
    quarters = bits <= 8 and channels % 4 == 0 and len(weights) <= Int8.deepest and has_dot_products(target)
    pairs = halves and channels >= 2 * LEAST_DEPTH and has_dot_products(target)
    return (PLAIN, PAIRED, *[PAIRED_INT16] * pairs, *[INT16] * halves, *[INT8] * quarters)


def describe(arithmetics: tuple[int, ...]) -> str:
    """For a workload's key, since they decide which knobs are legal."""
    return _NAMES.get(max(arithmetics), "")
