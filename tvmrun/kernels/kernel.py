"""An operation, and the kernel that it builds: stages, each a TIR function run once for every task."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder

from tvmrun.kernels import gpu_instructions, tir
from tvmrun.kernels.arrays import Array, FusedOutput, Memory
from tvmrun.kernels.knobs import Knobs, Space
from tvmrun.kernels.layout import Layout, Order, row_major
from tvmrun.kernels.sizes import Expr, Size, round_up
from tvmrun.kernels.target import Target

CACHE_LINE = 64
# Of the stage being built. An element-by-element function is not told, and one graph may serve several.
current_target: ContextVar[Target] = ContextVar("current_target")


@contextmanager
def function(arity: int, built: list[Any]) -> Iterator[list[Expr]]:
    """Build a C function of `arity` int64 arguments, and append it to `built`."""
    with IRBuilder() as ir_builder, builder.prim_func():
        builder.func_ret(tvm.ir.PrimType("int32"))
        yield [builder.arg(f"argument{n}", tirx.Var("argument", "int64")) for n in range(arity)]
    built.append(ir_builder.get())


@dataclass(frozen=True)
class Stage:
    """`function(arguments, task, scratch)`, whose arguments are int64 words.

    They are: the status word's address, the kernel's first fault code, the addresses of the kernel's
    first `array_count` arrays, and the values of `symbols`.
    """

    function: Any
    array_count: int
    symbols: list[Expr]
    tasks: Size
    work: Size  # roughly in cycles; small stages are not worth sharing out
    team: int  # members of each task
    scratch_bytes: int

    @property
    def words(self) -> int:
        return 2 + self.array_count + len(self.symbols)


class Typical(NamedTuple):
    """Of a product's left operand on real inputs, by channel."""

    mean: NDArray[Any]
    deviation: NDArray[Any]


class Kernel:
    """What `Op.build` fills in. Ask for constants and workspaces before the stages that use them."""

    def __init__(
        self, target: Target, inputs: Sequence[Array], outputs: Sequence[Array], knobs: Knobs
    ) -> None:
        self.target, self.knobs = target, knobs
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.arrays = [*self.inputs, *self.outputs]
        self.used: set[Array] = set()
        self.stages: list[Stage] = []
        self.faults: list[str] = []
        self.name = ""  # the algorithm, where the operation has several
        self.flops: Size = 0
        self.typical: Typical | None = None

    def _add(self, layout: Layout) -> Array:
        self.arrays.append(Array(layout, aligned=True))
        return self.arrays[-1]

    def constant(self, data: NDArray[Any]) -> Array:
        """An array that is stored in the artifact."""
        return self._add(replace(Layout.dense(data.shape, data.dtype.name), data=data))

    def workspace(self, shape: Sequence[Size], dtype: str = "float32", order: Order | None = None) -> Array:
        """Uninitialised memory that all tasks and stages share."""
        return self._add(Layout.dense(shape, dtype, order))

    def scratch(self, count: int, dtype: str = "float32") -> Memory:
        """Uninitialised memory that is the running task's own."""
        memory = Memory(self._scratch + self._scratch_used, dtype, self._space("shared"), aligned=True)
        self._scratch_used += round_up(count * np.dtype(dtype).itemsize, CACHE_LINE)
        return memory

    def _space(self, name: str) -> str:
        return name if self.target.gpu else ""

    @contextmanager
    def members(self) -> Iterator[Size]:
        """Yield each member's number. What follows sees all that they stored.

        On a GPU they are threads, which all run the code outside such blocks too. On a CPU they take turns.
        """
        if not self.target.gpu:
            with tir.loop(self._team) as member:
                yield member
            return
        yield gpu_instructions.member()
        gpu_instructions.barrier()

    def fail_if(self, condition: Expr, message: str) -> None:
        """End the task, and after this stage the run, with an InputError."""
        if message not in self.faults:
            self.faults.append(message)
        with tir.when(condition):
            Memory(self._words[0], "int64")[0] = self._words[1] + self.faults.index(message)
            tir.leave()

    @contextmanager
    def stage(self, tasks: Size = 1, work: Size = 0, team: int = 1) -> Iterator[Expr]:
        """Yield a task's number. Tasks run in any order, on any thread; stages run one after another."""
        built: list[Any] = []
        with current_target.set(self.target), function(3, built) as (arguments, task, self._scratch):
            self._scratch_used, self._team = 0, team
            self._words = Memory(arguments, "int64")
            for position, array in enumerate(self.arrays):
                address = self._words[2 + position]
                array.memory = Memory(address, array.dtype, self._space("global"), array.aligned)
            if self.target.gpu:  # where tasks come in whole blocks, and nothing stops launches after a fault
                with tir.when(tir.any_of(task >= tasks, Memory(self._words[0], "int64", "global")[0] != 0)):
                    tir.leave()
            yield task
        self.used.update(array for array in self.arrays if array.memory.touched)
        (open_,) = built
        symbols = list(tirx.analysis.undefined_vars(open_.body, open_.params))
        closed = _with_symbols(open_, symbols, 2 + len(self.arrays)) if symbols else open_
        self.stages.append(Stage(closed, len(self.arrays), symbols, tasks, work, team, self._scratch_used))


def _with_symbols(open_: Any, symbols: Sequence[Expr], first_word: int) -> Any:
    """Define a function's free symbols from its arguments."""
    with IRBuilder() as ir_builder, builder.prim_func():
        words = Memory(open_.params[0], "int64")
        for position, symbol in enumerate(symbols, first_word):
            builder.bind(words[position], var=symbol)
    return open_.with_body(tirx.stmt_seq(ir_builder.get().body, open_.body))


@dataclass(frozen=True, eq=False)
class Op:
    """An operation of the graph. It may be given any strides, unless `unit_axes` says otherwise."""

    # Whether it writes its one output only by `output[index] = value`, once an element, never reading it.
    takes_epilogue: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def unit_axes(self, inputs: Sequence[Layout]) -> Mapping[int, int]:
        """By input, an axis that must have stride one. A copy is made where it has not."""
        return {}

    def order(self, inputs: Sequence[Layout], rank: int) -> Order:
        """How an output of this rank should lie in memory. It may still be a window of a larger tensor."""
        return row_major(rank)

    def space(self, inputs: Sequence[Layout], target: Target, threads: int, bits: int) -> Space | None:
        """Its knobs, if it has any. They may multiply floats in as few as `bits`."""
        return None

    def build(self, kernel: Kernel) -> None:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Fused(Op):
    """`finish(op(*inputs[:arity]), *inputs[arity:])`, element by element, as `op` stores its result."""

    op: Op
    arity: int
    finish: Callable[..., Expr]
    label: str
    takes_epilogue = True

    @property
    def name(self) -> str:
        return f"{self.op.name}+{self.label}"

    def unit_axes(self, inputs: Sequence[Layout]) -> Mapping[int, int]:
        return self.op.unit_axes(inputs[: self.arity])

    def order(self, inputs: Sequence[Layout], rank: int) -> Order:
        return self.op.order(inputs[: self.arity], rank)

    def space(self, inputs: Sequence[Layout], target: Target, threads: int, bits: int) -> Space | None:
        return self.op.space(inputs[: self.arity], target, threads, bits)

    @staticmethod
    def unwrap(op: Op, inputs: Sequence[Array], output: Array) -> tuple[Op, Sequence[Array], Array]:
        """The operation under any epilogues, its own inputs, and an output that applies them."""
        while isinstance(op, Fused):
            output = FusedOutput(output, op.finish, inputs[op.arity :])
            inputs = inputs[: op.arity]
            op = op.op
        return op, inputs, output

    def build(self, kernel: Kernel) -> None:
        kernel.outputs = [FusedOutput(kernel.outputs[0], self.finish, kernel.inputs[self.arity :])]
        kernel.inputs = kernel.inputs[: self.arity]
        self.op.build(kernel)
        kernel.name = f"{kernel.name or self.op.name}+{self.label}"


def core_of(op: Op) -> Op:
    """The operation under any epilogues."""
    return core_of(op.op) if isinstance(op, Fused) else op


def core_arity(op: Op, arity: int) -> int:
    """How many of the inputs are not the epilogues'."""
    return core_arity(op.op, op.arity) if isinstance(op, Fused) else arity


def with_core(op: Op, core: Op, more_inputs: int = 0) -> Op:
    """The same epilogues on another operation."""
    if not isinstance(op, Fused):
        return core
    return replace(op, op=with_core(op.op, core, more_inputs), arity=op.arity + more_inputs)


@dataclass(frozen=True, eq=False)
class Routine(Op):
    """An operation written as `body(kernel)`, with row-major outputs."""

    body: Callable[[Kernel], None]
    label: str = field(default="routine")

    @property
    def name(self) -> str:
        return self.label

    def build(self, kernel: Kernel) -> None:
        self.body(kernel)
