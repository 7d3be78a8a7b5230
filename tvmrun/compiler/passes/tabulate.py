"""An activation between two quantised tensors has only 256 results. Look them up in a table.

Each run makes the table with the same instructions, so every result stays as it was.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tvmrun.compiler.builder import Builder
from tvmrun.compiler.graph import Node, Tensor, Uses, live_nodes
from tvmrun.compiler.passes.fuse_elementwise import LARGEST_GROUP, merged
from tvmrun.kernels import lookup, tir
from tvmrun.kernels.kernel import function
from tvmrun.kernels.mapping import Elementwise
from tvmrun.kernels.sizes import is_static

BYTES = ("uint8", "int8")
FEWEST_ELEMENTS = 4 * lookup.ENTRIES
LEAST_OPERATIONS = 24  # of a function that is slower than a look-up
DIVISION = 6  # operations
_FREE = (tirx.Var, tirx.IntImm, tirx.FloatImm, tirx.Broadcast, tvm.ir.TensorLoad)


def _operations(node: Node) -> int:
    """Roughly the instructions that an Elementwise takes."""
    assert isinstance(node.op, Elementwise)
    built: list[Any] = []
    counts = []
    with function(0, built):
        tir.let(node.op.apply(*(tir.let(tir.Locals(1, x.dtype, lookup.ROW)[0]) for x in node.inputs)))

    def count(part: object) -> None:
        if not isinstance(part, _FREE):
            counts.append(DIVISION if isinstance(part, tirx.Div) else 1)

    tvm_ffi.structural_walk(built[0].body, [(tvm.ir.Expr, count)])
    return sum(counts)


def _as_lookup(whole: Node, source: Tensor, uses: Uses) -> list[Node]:
    assert isinstance(whole.op, Elementwise)
    graph, dtype = Builder(whole.layer), whole.outputs[0].dtype
    every_byte = np.arange(lookup.ENTRIES).astype(source.dtype)
    scalars = map(uses.scalar, whole.inputs)
    columns = (every_byte if each is None else np.broadcast_to(each, lookup.ENTRIES) for each in scalars)
    table = graph.emit(
        lookup.Table(whole.op.apply), [*map(Tensor.constant, columns)], [lookup.TABLE_WORDS], "int64"
    )
    apply = functools.partial(lookup.look_up, dtype)
    graph.elementwise("lookup", apply, source, graph.slice(table, 0, 0, 1), dtype=dtype)
    return graph.in_place_of(whole)


def tabulate(nodes: Sequence[Node], results: Sequence[Tensor]) -> list[Node]:
    uses = Uses(nodes, results)
    sources: dict[Tensor, Tensor] = {}  # the earliest bytes that a tensor's elements follow from
    followers: dict[Tensor, list[Node]] = defaultdict(list)

    def rewritten(node: Node) -> list[Node]:
        found = {sources.get(x, x) for x in node.inputs if uses.scalar(x) is None}
        if len(found) != 1 or not isinstance(node.op, Elementwise):
            return [node]
        (source,), (result,) = found, node.outputs
        if source.dtype not in BYTES or len(followers[source]) == LARGEST_GROUP:
            return [node]
        sources[result] = source
        followers[source].append(node)
        if result.dtype not in BYTES or (is_static(result.size) and result.size < FEWEST_ELEMENTS):
            return [node]
        whole = merged(live_nodes(followers[source], [result]))
        return _as_lookup(whole, source, uses) if _operations(whole) >= LEAST_OPERATIONS else [node]

    return [new for node in nodes for new in rewritten(node)]
