"""Statements and expressions for kernels, on TVM's IR builder.

Kernels go to LLVM as they are written: already flat and vectorised, so no scheduling pass runs.
Expressions are trees, so pass whatever is used twice through `let`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.script import builder

from tvmrun.kernels.sizes import Expr, Size, as_expr, is_one, is_static, unwrap

_SHALLOW = (tvm.ir.TensorLoad, tirx.Broadcast)

SIDE_BY_SIDE = 8


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes) if isinstance(value, tvm.ir.Expr) else 1


def dtype_of(value: Expr) -> str:
    """The type of one lane."""
    return str(_expr(value).ty.dtype).partition("x")[0]


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def _expr(value: Any) -> Expr:
    if isinstance(value, bool):
        return tirx.IntImm("bool", value)
    return value.asobject() if hasattr(value, "asobject") else as_expr(value)


def spread(value: Expr, lanes: int) -> Expr:
    """The value in every lane, unless it is a vector already."""
    value = _expr(value)
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def constant(value: float, dtype: str, lanes: int = 1) -> Expr:
    if dtype == "uint64" and value >= 1 << 63:
        return spread(tirx.reinterpret(dtype, as_expr(int(value) - (1 << 64))), lanes)
    exact = (
        tirx.FloatImm(dtype, float(value)) if dtype.startswith("float") else tirx.IntImm(dtype, int(value))
    )
    return spread(exact, lanes)


def like(model: Expr, value: float) -> Expr:
    """A constant with the type and lanes of `model`."""
    return constant(value, dtype_of(model), lanes_of(model))


def cast(value: Expr, dtype: str) -> Expr:
    value = _expr(value)
    if dtype_of(value) == dtype:
        return value
    if dtype == "bool":
        return tirx.Not(tirx.EQ(value, like(value, 0)))
    if dtype_of(value) == "bool" and lanes_of(value) > 1:  # TVM's analyser fails on a cast of a mask
        return select(value, constant(1, dtype), 0)
    return tirx.Cast(vector_type(dtype, lanes_of(value)), value)


def reinterpret(value: Expr, dtype: str) -> Expr:
    return tirx.reinterpret(vector_type(dtype, lanes_of(value)), value)


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    """Evaluates both sides. A Python number takes the other side's type, or int64."""
    if isinstance(condition, int):
        return chosen if condition else otherwise
    sides = (chosen, otherwise)
    dtype = next((dtype_of(side) for side in sides if not isinstance(side, int | float)), "int64")
    if dtype.startswith(("uint", "bool")) and lanes_of(condition) == 1:
        condition = let(condition)  # TVM's analyser aborts on seeing `unsigned < 0`
    values = [
        _expr(condition),
        *(constant(s, dtype) if isinstance(s, int | float) else _expr(s) for s in sides),
    ]
    lanes = max(map(lanes_of, values))
    return tirx.Select(*(spread(value, lanes) for value in values))


def all_of(*conditions: Expr) -> Expr:
    """The conjunction, as a Python bool where that is known now."""
    if any(isinstance(condition, int) and not condition for condition in conditions):
        return False
    open_ = [_expr(condition) for condition in conditions if not isinstance(condition, int)]
    lanes = max(map(lanes_of, open_), default=1)
    return functools.reduce(tirx.And, (spread(condition, lanes) for condition in open_)) if open_ else True


def negate(condition: Expr) -> Expr:
    return not condition if isinstance(condition, int) else tirx.Not(_expr(condition))


def any_of(*conditions: Expr) -> Expr:
    return negate(all_of(*map(negate, conditions)))


def lane(vector: Expr, position: int) -> Expr:
    return vector if lanes_of(vector) == 1 else tirx.Shuffle([vector], [position])


def join(parts: Sequence[Expr]) -> Expr:
    """One vector of all the lanes of `parts`."""
    return parts[0] if len(parts) == 1 else tirx.Shuffle(list(parts), list(range(sum(map(lanes_of, parts)))))


def side_by_side(apply: Callable[..., Expr], calls: Sequence[Sequence[Expr]]) -> list[Expr]:
    """`apply` of each list of vectors, a few at a time as one wide vector.

    That interleaves their instructions. One after another, a long function such as an activation would
    run at the speed of its latency.
    """
    lanes, results = lanes_of(calls[0][0]), []
    groups = -(-len(calls) // SIDE_BY_SIDE) if lanes > 1 else len(calls)
    for number in range(groups):
        group = calls[number * len(calls) // groups : (number + 1) * len(calls) // groups]
        # LLVM splits a power of two cleanly, and drops the repeats.
        padded = [*group, *[group[0]] * ((1 << (len(group) - 1).bit_length()) - len(group))]
        wide = let(
            spread(apply(*(let(join(parts)) for parts in zip(*padded, strict=True))), lanes * len(padded))
        )
        starts = range(0, lanes * len(group), lanes)
        results += (
            [let(tirx.Shuffle([wide], list(range(at, at + lanes)))) for at in starts]
            if padded[1:]
            else [wide]
        )
    return results


def fold_lanes(combine: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
    """Reduce a vector, whose width is a power of two, to a scalar."""
    while (half := lanes_of(vector) // 2) > 0:
        vector = let(vector)
        vector = combine(*(let(tirx.Shuffle([vector], list(range(at, at + half)))) for at in (0, half)))
    return vector


def intrinsic(name: str, *arguments: Expr) -> Expr:
    """An LLVM intrinsic, such as "sqrt" or "floor", whose result has its first argument's type."""
    return tirx.call_llvm_pure_intrin(arguments[0].ty, f"llvm.{name}", *arguments)


def opaque(words: Expr) -> Expr:
    """The same vector of int32, which LLVM cannot see into. It costs no instruction."""
    return reinterpret(intrinsic("arithmetic.fence", reinterpret(words, "float32")), "int32")


def libm(name: str, *arguments: Expr) -> Expr:
    """A function of the C maths library, lane by lane."""
    dtype, values = dtype_of(arguments[0]), [let(argument) for argument in arguments]
    symbol = f"{name}f" if dtype == "float32" else name
    lanes = range(lanes_of(values[0]))
    return join([tirx.call_pure_extern(dtype, symbol, *(lane(v, at) for v in values)) for at in lanes])


def call(name: str, *arguments: Size, returns: str = "int32") -> Expr:
    """Call a C function now, with int64 arguments."""
    return let(tirx.call_extern(returns, name, *map(_expr, arguments)))


def prefetch(address: Expr, near: bool = False) -> None:
    """Ask for a line in the second-level cache, or if `near` in the first. Any address is safe."""
    pointer = tirx.reinterpret("handle", address)
    builder.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", pointer, 0, 2 + near, 1))


def let(value: Expr) -> Expr:
    """Compute a value here, once."""
    if isinstance(value, int | tirx.Var):
        return value
    if lanes_of(value) > 1 and dtype_of(value) == "bool":  # TVM's analyser fails on binding a mask
        return cast(let(select(value, constant(-1, "int32"), 0)), "bool")
    if (lanes_of(value) > 1 or dtype_of(value) != "int64") and not isinstance(value, _SHALLOW):
        # The analyser writes each binding out in full wherever it is used, which takes exponential time
        # on a chain of them. It cannot see through a cell, and LLVM removes that.
        value = Local(_expr(value)).value
    return builder.bind(_expr(value))


@contextmanager
def loop(extent: Size, start: Size = 0) -> Iterator[Size]:
    """Count `extent` steps up from `start`."""
    if is_one(unwrap(extent)):
        yield start
        return
    with builder.serial(as_expr(0), as_expr(extent)) as step:
        yield let(step + start)


@contextmanager
def grid(*extents: Size) -> Iterator[list[Size]]:
    """Nested loops, the last innermost."""
    if not extents:
        yield []
        return
    with loop(extents[0]) as outer, grid(*extents[1:]) as inner:
        yield [outer, *inner]


@contextmanager
def loop_while(condition: Expr) -> Iterator[None]:
    with builder.While(_expr(condition)):
        yield


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    if condition is True:
        yield
        return
    with builder.If(_expr(condition)), builder.Then():
        yield


def either(condition: Expr, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
    if is_static(condition):
        (then if condition else otherwise)()
        return
    with builder.If(_expr(condition)):
        with builder.Then():
            then()
        with builder.Else():
            otherwise()


def leave() -> None:
    """Return from the function."""
    builder.Return(tirx.IntImm("int32", 0))


class Locals:
    """A fixed number of values on the stack; LLVM keeps them in registers where indices are constant."""

    def __init__(self, count: int, dtype: str, lanes: int = 1) -> None:
        self.dtype, self.lanes = dtype, lanes
        # TVM gives bool one size in memory and another in registers.
        self._stored = "uint8" if dtype == "bool" else dtype
        self.buffer = builder.alloc_buffer(
            (count,), vector_type(self._stored, lanes), scope="local", layout=None
        )

    def __getitem__(self, index: Size) -> Expr:
        return cast(tirx.BufferLoad(self.buffer, [as_expr(index)]), self.dtype)

    def __setitem__(self, index: Size, value: Expr) -> None:
        value = constant(value, self.dtype) if isinstance(value, int | float) else value
        builder.buffer_store(self.buffer, spread(cast(value, self._stored), self.lanes), [as_expr(index)])

    @property
    def address(self) -> Expr:
        return tirx.reinterpret("int64", tirx.address_of(self.buffer))


class Local:
    """A variable, of its first value's type. `value` reads it where the expression is used."""

    def __init__(self, initial: Expr) -> None:
        self._cell = Locals(1, dtype_of(initial), lanes_of(initial))
        self.value = initial

    @property
    def value(self) -> Expr:
        return self._cell[0]

    @value.setter
    def value(self, value: Expr) -> None:
        self._cell[0] = value


class Reduction:
    """Of vectors, in a loop. A few running values take turns, so that none waits on the last."""

    def __init__(self, combine: Callable[[Expr, Expr], Expr], initial: Expr, turns: int = 4) -> None:
        self._combine, self._running = combine, [Local(initial) for _ in range(turns)]

    def update(self, step: Callable[[Expr], Expr]) -> None:
        first, *others = (let(each.value) for each in self._running)
        for each, value in zip(self._running, [*others, let(step(first))], strict=True):
            each.value = value

    def take(self, value: Expr) -> None:
        self.update(lambda running: self._combine(value, running))

    def result(self) -> Expr:
        """Over all the lanes."""
        whole = functools.reduce(self._combine, (each.value for each in self._running))
        return let(fold_lanes(self._combine, whole))
