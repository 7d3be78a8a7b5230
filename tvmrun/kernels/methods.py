"""The values of the knob "arithmetic", and which of them a layer may take."""

import itertools
from typing import Literal

import numpy as np

from tvmrun.kernels import compact
from tvmrun.kernels.arithmetic import Arithmetic, Matrices, Paired, Sparse, is_dense
from tvmrun.kernels.compact import Compact, CompactIntegers, Steps
from tvmrun.kernels.dot_products import has_dot_products
from tvmrun.kernels.eight_bit import Int8, ShortInt8
from tvmrun.kernels.exact_bytes import Bytes, SafePairs, ShortSums, SparseBytes, WideBytes
from tvmrun.kernels.integer import Int16, PairedInt16, RoundedInt16
from tvmrun.kernels.kernel import Kernel
from tvmrun.kernels.pairing import Pairing
from tvmrun.kernels.strassen import Strassen
from tvmrun.kernels.target import Target

# What a left operand's values are expected to be like. It affects speed only.
# Bytes that are often zero are otherwise near it, unless a ReLU6 has cut off the rare large values.
type Spread = Literal["often zero", "zero or anywhere", "near zero", "near their mean", "anywhere"]

LEAST_DEPTH = 32  # below this, preparing a row never pays
LEAST_FOR_STRASSEN = 192  # of the depth; below it, adding up the seven products costs what they save
# By words in a run of short sums, the root mean square of weights up to which most runs stay safe.
WIDEST_WEIGHTS = {4: 128, 8: 30, 16: 24}
# For any length. A pair of weights times a byte near 128 soon saturates, and a ReLU leaves more large values
# than a smooth activation does.
WIDEST_BY_SPREAD = {"near their mean": 55, "often zero": 37, "near zero": 128}

_SHORT_SUMS = [ShortSums(centred, longest) for centred in (False, True) for longest in WIDEST_WEIGHTS]
_COMPACT = CompactIntegers("int4"), CompactIntegers("int8"), Compact("bfloat16"), Compact("float16")
ARITHMETICS = (
    Arithmetic(),
    Paired(),
    PairedInt16(Paired.pairing),
    Int16(),
    Int8(),
    WideBytes(),
    Bytes(),
    ShortInt8(),
    Sparse(),
    *_SHORT_SUMS,
    RoundedInt16(),
    SparseBytes(),
    PairedInt16(Pairing(2, rereads=True)),  # for a single pipe that multiplies
    Strassen(),
    *_COMPACT,
    SafePairs(),
)
SAFE_PAIRS = ARITHMETICS.index(SafePairs())
COMPACT = tuple(map(ARITHMETICS.index, _COMPACT))
PLAIN, PAIRED, PAIRED_INT16, INT16, INT8, WIDE_BYTES, BYTES, SHORT_INT8, SPARSE = range(9)
*SHORT_SUMS, SPARSE_INT16, SPARSE_BYTES, ALL_PAIRED_INT16, STRASSEN = range(SPARSE + 1, COMPACT[0])
_NAMES = {
    PAIRED: " dense",
    INT16: " 16bit",
    INT8: " 8bit",
    WIDE_BYTES: " wide-bytes",
    BYTES: " bytes",
    SHORT_INT8: " short-8bit",
    **{ARITHMETICS.index(x): f" {'centred-' * x.centred}runs{x.longest}" for x in _SHORT_SUMS},
}


def chosen(kernel: Kernel) -> Arithmetic:
    return ARITHMETICS[kernel.knobs["arithmetic"]].fitted(kernel.typical)


def _may_skip(weights: Matrices, channels: int, spread: Spread) -> bool:
    fits = channels >= LEAST_DEPTH and channels % Sparse.GROUP == 0 and len(weights) <= Sparse.DEEPEST
    return fits and spread in ("often zero", "zero or anywhere")


def _for_bytes(weights: Matrices, channels: int, target: Target, spread: Spread) -> tuple[int, ...]:
    are_bytes = weights.min() >= -128 and weights.max() <= 127
    if are_bytes and has_dot_products(target):
        return (BYTES,)
    if target.machine != "x86_64" or len(weights) < LEAST_DEPTH:
        return (WIDE_BYTES,)
    widened = (WIDE_BYTES, SPARSE_BYTES) if _may_skip(weights, channels, spread) else (WIDE_BYTES,)
    if not are_bytes or spread not in WIDEST_BY_SPREAD:
        return widened
    width, centred = np.sqrt(np.square(weights).mean()), spread == "near their mean"
    suited = (
        x
        for x in _SHORT_SUMS
        if x.centred == centred and width <= min(WIDEST_WEIGHTS[x.longest], WIDEST_BY_SPREAD[spread])
    )
    return (*widened, *map(ARITHMETICS.index, suited), *[SAFE_PAIRS] * (not centred))


def available(
    dtype: str,
    weights: Matrices | None,
    channels: int,
    target: Target,
    bits: int,
    spread: Spread = "anywhere",
    may_group: bool = False,
) -> tuple[int, ...]:
    """For a left operand of `dtype`, whose floats may be multiplied in as few as `bits`.

    `weights` are None unless they are one constant matrix, whose depth is a multiple of `channels`.
    Rows may be grouped if their number is fixed and each gives a result of its own.
    """
    if weights is None:
        return (PLAIN,)
    if dtype == "uint8" and weights.dtype == np.int32:
        return _for_bytes(weights, channels, target, spread)
    if weights.dtype != np.float32 or channels < LEAST_DEPTH:
        return (PLAIN,)
    skips = _may_skip(weights, channels, spread)
    plain = (PLAIN, SPARSE) if skips and np.isfinite(weights).all() else (PLAIN,)
    if not is_dense(weights):
        return plain
    halves = bits <= 16 and channels % 2 == 0 and len(weights) <= Int16.deepest
    is_x86 = target.machine == "x86_64"
    quarters = bits <= 8 and channels % 4 == 0 and len(weights) <= Int8.deepest and is_x86
    eight = INT8 if has_dot_products(target) else SHORT_INT8
    pairs = halves and channels >= 2 * LEAST_DEPTH
    is_deep = LEAST_FOR_STRASSEN <= len(weights) <= Strassen.deepest and len(weights) % 4 == 0
    offered = {
        PAIRED_INT16: pairs and has_dot_products(target),
        ALL_PAIRED_INT16: pairs and target.integer_share < 1,
        INT16: halves,
        STRASSEN: halves and may_group and is_deep and is_x86 and not has_dot_products(target),
        SPARSE_INT16: halves and skips and "avx2" in target.features,
        eight: quarters,
    }
    return (*plain, PAIRED, *itertools.compress(offered, offered.values()))


def most_compact(weights: Matrices | None, steps: Steps | None, target: Target) -> tuple[int, ...]:
    """The smallest form that holds a matrix of floats exactly, if any does."""
    if weights is None or weights.dtype != np.float32 or weights.shape[1] <= 2 * target.lanes:
        return ()
    if not LEAST_DEPTH <= len(weights) <= compact.DEEPEST or len(weights) % compact.LINES_AT_ONCE:
        return ()
    forms = (x for x in _COMPACT if x.holds(weights, steps, target))
    return tuple(map(ARITHMETICS.index, itertools.islice(forms, 1)))


def describe(arithmetics: tuple[int, ...]) -> str:
    """For a workload's key, since they decide which knobs are legal."""
    last = max(set(arithmetics) & set(_NAMES), default=PLAIN)
    forms = "".join(f" {ARITHMETICS[n].label}" for n in arithmetics if n in COMPACT)
    return _NAMES.get(last, "") + " rectified" * (SPARSE in arithmetics) + forms
