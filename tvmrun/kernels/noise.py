"""Random numbers. Each is a hash of its position and of a key, so tasks share no state."""

import math as numbers

from tvmrun.errors import Error
from tvmrun.kernels import math, tir
from tvmrun.kernels.kernel import Kernel
from tvmrun.kernels.sizes import Expr

# Those of SplitMix64, by Steele, Lea and Flood.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_FRACTION_BITS = 24


def draw_key(kernel: Kernel) -> None:
    """One uint64 from the system on every run, so that neither threads nor forked children repeat it."""
    if kernel.target.gpu:
        raise Error(f"random operators do not run on {kernel.target.name}; build for a CPU")
    with kernel.stage():
        failed = tir.call("getentropy", kernel.outputs[0].memory.address_of(0), 8) != 0
        kernel.fail_if(failed, "the system gives no random numbers")


def _fractions(key: Expr, position: Expr) -> list[Expr]:
    """Two, independent and uniform in [0, 1)."""
    bits = tir.let(math.add(key, math.multiply(tir.cast(position, "uint64"), tir.like(key, _STEP))))
    for shift, factor in _ROUNDS:
        bits = tir.let(math.multiply(bits ^ (bits >> tir.like(bits, shift)), tir.like(bits, factor)))
    bits = tir.let(bits ^ (bits >> tir.like(bits, 31)))
    halves = (tir.cast(half, "uint32") for half in (bits, bits >> tir.like(bits, 32)))
    wholes = (tir.cast(half >> tir.like(half, 32 - _FRACTION_BITS), "int32") for half in halves)
    return [tir.cast(whole, "float32") * 2.0**-_FRACTION_BITS for whole in wholes]


def uniform(key: Expr, position: Expr) -> Expr:
    return _fractions(key, position)[0]


def normal(key: Expr, position: Expr) -> Expr:
    """By Box and Muller's transform."""
    radius, turn = _fractions(key, position)
    return math.sqrt(math.log(1.0 - radius) * -2.0) * math.cos(turn * numbers.tau)
