"""PyTorch exports attention with `Where(IsNaN(p), 0, p)` after its softmax, for rows that are all masked."""

from dataclasses import replace

import numpy as np

from tvmrun.compiler.graph import Node, Uses
from tvmrun.kernels.layout import without_repeats
from tvmrun.kernels.reductions import Softmax


def fold_nan_guard(node: Node, uses: Uses) -> list[Node] | None:
    if node.op.name != "where":
        return None
    condition, filler, weights = node.inputs
    test, softmax, zero = uses.sole_producer(condition), uses.producers.get(weights), uses.constant(filler)
    if not test or test.op.name != "isnan" or test.inputs != (weights,) or uses.counts[weights] > 2:
        return None
    if not softmax or not isinstance(softmax.op, Softmax) or zero is None or np.any(without_repeats(zero)):
        return None
    return [replace(softmax, op=replace(softmax.op, nan_to_zero=True), outputs=node.outputs)]
