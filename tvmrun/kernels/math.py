"""Functions of scalars or vectors, in few instructions, for epilogues.

float32 results are within about 1e-6, relatively, and NaN passes through. float64 goes to the C library.
The polynomials are minimax fits, lowest power first.
"""

import math
import operator
from collections.abc import Callable, Sequence

from tvm import tirx

from tvmrun.kernels import tir
from tvmrun.kernels.sizes import Expr
from tvmrun.kernels.tir import let, like, select

_EXP = (1.0, 0.999999706, 0.499991481, 0.166676376, 0.0418981206, 0.00829029324)
_EXP_CONSTANT, _EXP_SQUARE = 2.00001251, 0.1662505  # of sigmoid's p
_LOG = (1.0, -0.50000324, 0.333347197, -0.249711928, 0.199066707, -0.172434924, 0.161826153, -0.100843221)
_TANH_ABOVE = (1.0, 0.129303457, 0.00295579779, 1.14750027e-05)
_TANH_BELOW = (1.0, 0.462635999, 0.0238357453, 0.000239313502, 2.47319652e-07)
_ERF_ABOVE = (1.12837898, 0.280117746, 0.0624381058, 0.00705851074, 0.000259234705)
_ERF_BELOW = (1.0, 0.581575902, 0.149220135, 0.0215934036, 0.00177925564, 1.56645908e-05)
_SIN = (1.0, -0.166666595, 0.00833306563, -0.000198095607, 2.6056939e-06)

_PI_PARTS = (3.1415926534682512, 1.2154201013012384e-10)  # the first has 32 bits, so its multiples are exact
_LARGEST_ANGLE = 2.0**21
_SQRT_HALF_BITS = 0x3F3504F3
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def is_float(x: Expr) -> bool:
    return tir.dtype_of(x).startswith("float")


def _operand(x: Expr, value: Expr) -> Expr:
    return like(x, value) if isinstance(value, int | float) else tir.spread(value, tir.lanes_of(x))


def equal(x: Expr, y: Expr) -> Expr:
    y = _operand(x, y)
    if tir.dtype_of(x) == "bool":  # which TVM would compare as floats
        x, y = tir.cast(x, "uint8"), tir.cast(y, "uint8")
    return tirx.EQ(x, y)


def is_nan(x: Expr) -> Expr:
    return tirx.Not(tirx.EQ(x, x))


def at_least(x: Expr, low: Expr) -> Expr:
    """One instruction. A NaN in `x` is kept; one in `low` is not."""
    return tirx.Max(_operand(x, low), x)


def at_most(x: Expr, high: Expr) -> Expr:
    return tirx.Min(_operand(x, high), x)


def clamp(x: Expr, low: Expr, high: Expr) -> Expr:
    return at_most(at_least(x, low), high)


def maximum(x: Expr, y: Expr) -> Expr:
    """NaN if either is."""
    return select(is_nan(y), y, at_least(x, y)) if is_float(x) else at_least(x, y)


def minimum(x: Expr, y: Expr) -> Expr:
    return select(is_nan(y), y, at_most(x, y)) if is_float(x) else at_most(x, y)


def _wrapping(apply: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """Whole numbers wrap round. TVM promises LLVM that they never overflow, and LLVM then takes an unsigned
    0 - x for 0. So they are widened until that is true, which LLVM undoes.
    """

    def wrapped(x: Expr, y: Expr) -> Expr:
        if "int" not in (dtype := tir.dtype_of(x)):
            return apply(x, y)
        bits = int(dtype.partition("int")[2])
        wide = apply(*(tir.cast(let(tir.cast(each, f"int{bits}")), f"int{2 * bits}") for each in (x, y)))
        return tir.cast(wide, dtype)

    return wrapped


add, subtract, multiply = map(_wrapping, (operator.add, operator.sub, operator.mul))


def negative(x: Expr) -> Expr:
    return x * like(x, -1) if is_float(x) else subtract(like(x, 0), x)


def absolute(x: Expr) -> Expr:
    return tir.intrinsic("fabs", x) if is_float(x) else select(x < like(x, 0), negative(x), x)


def multiply_add(x: Expr, factor: Expr, addend: Expr) -> Expr:
    return tir.intrinsic("fmuladd", x, _operand(x, factor), _operand(x, addend))


def round_even(x: Expr) -> Expr:
    return tir.intrinsic("nearbyint", x)


def in_low_bits(x: Expr, whole: Expr) -> Expr:
    """An int32 whose low 22 bits are those of `whole` plus the whole number nearest x, ties to even.

    It adds floats, since LLVM would pack a sum of integers into bytes even where the next step unpacks them.
    """
    if tir.dtype_of(x) == "float64":
        return tir.cast(round_even(x) + whole, "int32")
    return tir.reinterpret(let(x + like(x, ROUNDER)) + whole, "int32")


def sqrt(x: Expr) -> Expr:
    return tir.intrinsic("sqrt", x)


def reciprocal(x: Expr) -> Expr:
    return like(x, 1) / x


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return let(total)


def exp(x: Expr) -> Expr:
    """exp(r) * 2^n, where x = r + n ln 2. Results under 2e-38 become zero: denormals are slow."""
    if tir.dtype_of(x) == "float64":
        return tir.libm("exp", x)
    x = let(clamp(x, -87.4, 89.0))
    # Adding this rounds to an integer, and leaves the exponent field of 2^(n - 1) in the low bits.
    # That power is finite for the largest n, and zero for the smallest.
    rounder = ROUNDER + 126
    shifted = let(multiply_add(x, math.log2(math.e), rounder))
    remainder = let(multiply_add(shifted - like(x, rounder), -math.log(2), x))
    bits = tir.reinterpret(shifted, "uint32")
    half_power = tir.reinterpret(bits << like(bits, 23), "float32")
    return _polynomial(remainder, [2 * coefficient for coefficient in _EXP]) * half_power


def expm1(x: Expr) -> Expr:
    if tir.dtype_of(x) == "float64":
        return tir.libm("expm1", x)
    x = let(x)
    series = x * _polynomial(x, [1 / math.factorial(power) for power in range(1, 8)])
    return select(absolute(x) < like(x, 0.4), series, exp(x) - like(x, 1))


def log(x: Expr) -> Expr:
    """log(m) + n ln 2, where x = m * 2^n and m is within a factor of sqrt(2) of one."""
    if tir.dtype_of(x) == "float64":
        return tir.libm("log", x)
    x = let(x)
    denormal = let(x < like(x, 2.0**-126))
    bits = let(tir.reinterpret(select(denormal, x * like(x, 2.0**23), x), "int32"))
    power = let((absolute(bits) - like(bits, _SQRT_HALF_BITS)) >> like(bits, 23))
    fraction = let(tir.reinterpret(bits - (power << like(bits, 23)), "float32") - like(x, 1))
    exponent = tir.cast(power, "float32") - select(denormal, like(x, 23), 0)
    ordinary = multiply_add(exponent, math.log(2), fraction * _polynomial(fraction, _LOG))
    not_positive = select(equal(x, 0), like(x, -math.inf), math.nan)
    return select(x > like(x, 0), select(x < like(x, math.inf), ordinary, x), not_positive)


def log1p(x: Expr) -> Expr:
    """Scaling by x / ((1 + x) - 1) undoes the rounding of the sum."""
    if tir.dtype_of(x) == "float64":
        return tir.libm("log1p", x)
    x = let(x)
    rounded = let(x + like(x, 1))
    unchanged = tir.any_of(equal(rounded, 1), equal(x, math.inf))
    return select(unchanged, x, log(rounded) * (x / (rounded - like(x, 1))))


def sigmoid(x: Expr) -> Expr:
    """1 / (1 + 2^n exp(-r)), with exp(-r) as (p - r) / (p + r), so that the one division serves both."""
    if tir.dtype_of(x) == "float64":
        return reciprocal(like(x, 1) + exp(negative(x)))
    x = let(clamp(x, -88.8, 87.9))
    rounder = ROUNDER + 127
    shifted = let(multiply_add(x, -math.log2(math.e), rounder))
    r = let(multiply_add(shifted - like(x, rounder), math.log(2), x))
    p = let(multiply_add(r * like(r, _EXP_SQUARE), r, _EXP_CONSTANT))
    below, above = let(p + r), p - r
    bits = tir.reinterpret(shifted, "uint32")
    return below / multiply_add(tir.reinterpret(bits << like(bits, 23), "float32"), above, below)


def softplus(x: Expr) -> Expr:
    x = let(x)
    return at_least(x, 0) + log1p(exp(negative(absolute(x))))


def _saturating(x: Expr, limit: float, above: Sequence[float], below: Sequence[float]) -> Expr:
    """An odd rational function. Past `limit` it grows linearly, so the clamp gives exactly one."""
    x = let(x)
    square = let(at_most(x * x, limit * limit))
    return clamp(x * _polynomial(square, above) / _polynomial(square, below), -1, 1)


def tanh(x: Expr) -> Expr:
    return (
        tir.libm("tanh", x) if tir.dtype_of(x) == "float64" else _saturating(x, 8, _TANH_ABOVE, _TANH_BELOW)
    )


def erf(x: Expr) -> Expr:
    return (
        tir.libm("erf", x) if tir.dtype_of(x) == "float64" else _saturating(x, 3.75, _ERF_ABOVE, _ERF_BELOW)
    )


def _sine(x: Expr, name: str, half_turns: float) -> Expr:
    """sin(x + half_turns * pi). It takes off multiples of pi in float64, and leaves huge angles to C."""
    if tir.dtype_of(x) == "float64":
        return tir.libm(name, x)
    x = let(x)
    wide, rounder = let(tir.cast(x, "float64")), 1.5 * 2.0**52
    shifted = let(let(multiply_add(wide, 1 / math.pi, half_turns)) + like(wide, rounder))
    turns = let(shifted - like(wide, rounder) - like(wide, half_turns))
    for part in _PI_PARTS:
        wide = wide - turns * like(wide, part)
    rest, is_odd = let(tir.cast(wide, "float32")), tir.cast(tir.reinterpret(shifted, "uint64"), "uint32")
    bits = tir.reinterpret(rest * _polynomial(let(rest * rest), _SIN), "uint32")
    result = tir.Local(clamp(tir.reinterpret(bits ^ (is_odd << like(bits, 31)), "float32"), -1, 1))
    is_huge = let(tir.cast(absolute(x) > like(x, _LARGEST_ANGLE), "int32"))
    with tir.when(tir.fold_lanes(operator.or_, is_huge) != 0):
        result.value = select(tir.cast(is_huge, "bool"), tir.libm(name, x), result.value)
    return let(result.value)


def sin(x: Expr) -> Expr:
    return _sine(x, "sin", 0)


def cos(x: Expr) -> Expr:
    return _sine(x, "cos", 0.5)


def whole_power(x: Expr, exponent: int) -> Expr:
    """By repeated squaring; the exponent is positive."""
    if exponent == 1:
        return x
    x = let(x)
    even = whole_power(multiply(x, x), exponent // 2)
    return multiply(even, x) if exponent % 2 else even


def _safe_divisor(y: Expr) -> Expr:
    """Division traps on zero, and on the least integer over minus one."""
    return let(select(tir.any_of(equal(y, 0), _is_minus_one(y)), 1, y))


def _is_minus_one(y: Expr) -> Expr:
    return False if tir.dtype_of(y).startswith("uint") else equal(y, -1)


def divide(x: Expr, y: Expr) -> Expr:
    """Integers round towards zero, and give zero when divided by zero."""
    if is_float(x):
        return x / y
    return select(equal(y, 0), 0, select(_is_minus_one(y), negative(x), tirx.Div(x, _safe_divisor(y))))


def remainder(x: Expr, y: Expr) -> Expr:
    """With the sign of `x`."""
    return tir.libm("fmod", x, y) if is_float(x) else tirx.Mod(x, _safe_divisor(y))


def modulo(x: Expr, y: Expr) -> Expr:
    """With the sign of `y`."""
    left, zero = let(remainder(x, y)), like(x, 0)
    opposed = select(y < zero, left > zero, left < zero)
    result = select(opposed, left + y, left)
    return tir.intrinsic("copysign", result, y) if is_float(x) else result


def convert(x: Expr, dtype: str) -> Expr:
    """A cast that is defined for every value: as on x86, a float out of range gives the least integer."""
    if not (is_float(x) and "int" in dtype):
        return tir.cast(x, dtype)
    bits = 64 if dtype in ("uint32", "int64", "uint64") else 32
    fits = absolute(x) < like(x, 2.0 ** (bits - 1))
    signed = tir.cast(select(fits, tir.cast(x, f"int{bits}"), -(1 << (bits - 1))), dtype)
    if dtype != "uint64":
        return signed
    return select(tir.all_of(x >= like(x, 0), x < like(x, 2.0**64)), tir.cast(x, dtype), signed)
