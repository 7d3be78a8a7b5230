"""Merge element-by-element operations, so that their intermediate values stay in registers.

A group has one result: a node joins the group that all its readers are in.
"""

from collections import defaultdict
from collections.abc import Sequence

from tvmrun.compiler.graph import Node, Tensor
from tvmrun.compiler.passes.fold_requantisation import OF_SUMS
from tvmrun.kernels import tir
from tvmrun.kernels.mapping import Elementwise
from tvmrun.kernels.sizes import Expr

LARGEST_GROUP = 48


def fuse_elementwise(nodes: Sequence[Node], results: Sequence[Tensor]) -> list[Node]:
    readers: dict[Tensor, set[Node | None]] = defaultdict(set, {result: {None} for result in results})
    groups: dict[Node, list[Node]] = {}
    for node in reversed(nodes):
        last = node
        joins = isinstance(node.op, Elementwise) and node.op.label != OF_SUMS
        if joins and len(readers[node.outputs[0]]) == 1:
            (reader,) = readers[node.outputs[0]]
            if reader and isinstance(reader.op, Elementwise) and len(groups[reader]) < LARGEST_GROUP:
                last = reader
        groups.setdefault(last, []).insert(0, node)
        for tensor in node.inputs:
            readers[tensor].add(last)
    return [merged(groups[node]) for node in nodes if node in groups]


def merged(group: Sequence[Node]) -> Node:
    if len(group) == 1:
        return group[0]
    made = {node.outputs[0] for node in group}
    inputs = tuple(dict.fromkeys(x for node in group for x in node.inputs if x not in made))

    def apply(*arguments: Expr) -> Expr:
        values = dict(zip(inputs, arguments, strict=True))
        for node in group:
            assert isinstance(node.op, Elementwise)
            value = node.op.apply(*(values[x] for x in node.inputs))
            values[node.outputs[0]] = tir.let(tir.spread(value, tir.lanes_of(arguments[0])))
        return values[group[-1].outputs[0]]

    label = "+".join(node.op.name for node in group)
    return Node(Elementwise(apply, label), inputs, group[-1].outputs, group[0].layer)
