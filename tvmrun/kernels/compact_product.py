"""A product that widens compact weights: in registers for a single row, else once for all of a task's."""

import functools
from collections.abc import Callable
from dataclasses import replace

from tvmrun.kernels import methods, tir
from tvmrun.kernels.arrays import Lanes, Memory
from tvmrun.kernels.blocks import Task
from tvmrun.kernels.compact import LINES_AT_ONCE, Compact, Steps
from tvmrun.kernels.gemm import Locate, Operand, Product, panels_of
from tvmrun.kernels.kernel import Kernel
from tvmrun.kernels.layout import Layout
from tvmrun.kernels.microkernel import UNROLL, Loader, Lookahead, Panel, Tile
from tvmrun.kernels.sizes import Expr, Size, is_static, quotient


class CompactProduct(Product):
    """The right operand is one matrix."""

    def __init__(self, kernel: Kernel, left: Operand, right: Operand, locate: Locate, steps: Steps | None):
        form, matrix = methods.chosen(kernel), right.layout.data
        assert isinstance(form, Compact) and matrix is not None
        stored = form.store(matrix, steps)
        layout = replace(Layout.dense(stored.lines.shape, stored.lines.dtype.name), data=stored.lines)
        super().__init__(kernel, left, replace(right, layout=layout), locate)
        self.form, self.block = form, steps.block if steps else 1
        self.scales, self.zeros = (
            None if x is None else kernel.constant(panels_of(x, self.width)) for x in stored[1:]
        )

    def _each_line(self, tile: Tile, start: Size, use: Callable[[Size, Loader, int], None]) -> None:
        """Call `use(depth, widened line, way)` all down the panel whose first column is `start`."""
        parts = self.form.parts
        scales, zeros = (x and x.at([quotient(start, self.width), 0, 0]) for x in (self.scales, self.zeros))

        def step(group: Size, _: int) -> None:
            first = tir.let(group * LINES_AT_ONCE)
            scale, zero = (x and tile.line(quotient(first, self.block), x) for x in (scales, zeros))

            def widened(stored: Loader, part: int, vector: int) -> Expr:
                value = self.form.widen(stored(vector), part)
                value = value - zero(vector) if zero else value
                return tir.let(value * scale(vector) if scale else value)

            for at in range(0, LINES_AT_ONCE, parts):
                stored = tile.line(group * (LINES_AT_ONCE // parts) + at // parts)
                for part in range(parts):
                    use(first + at + part, functools.partial(widened, stored, part), at + part)

        tile.sweep(self.depth // LINES_AT_ONCE, step, LINES_AT_ONCE // parts, unroll=1)

    def _sweep(self, task: Task, memory: Memory, vectors: list[Lanes]) -> None:
        ahead = Lookahead(self.panel_bytes, 0, 1)
        panel = Panel(self.kernel.target, memory, self.width, len(vectors), ahead)

        def in_registers() -> None:
            row = self._row(task.batch, 0, 0)
            tile = Tile(1, panel, "float32", UNROLL if is_static(self.units) else 1)

            def add(k: Size, line: Loader, way: int) -> None:
                tile.add_products(tile.elements([row], k * self.stride), line, way)

            self._each_line(tile, vectors[0].start, add)
            self._store(task, vectors, 0, tile.results())

        def by_scratch() -> None:
            def keep(k: Size, line: Loader, _: int) -> None:
                for at in range(len(vectors)):
                    self.widened[Lanes(k * self.width + at * self.lanes, self.lanes)] = line(at)

            self._each_line(Tile(1, panel, "float32"), vectors[0].start, keep)
            Product._sweep(self, task, self.widened, vectors)

        tir.either(self.units == 1, in_registers, by_scratch)

    def _begin(self, task: Task) -> None:
        self.widened = self.kernel.scratch(self.depth * self.width)

    def _lookahead(self, task: Task, turn: Size) -> None:
        return None
