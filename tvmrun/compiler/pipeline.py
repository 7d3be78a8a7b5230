"""The passes, in order."""

from tvmrun.compiler.graph import Function, Pass, each_node, transform
from tvmrun.compiler.passes.enlarge_by_rows import enlarge_by_rows
from tvmrun.compiler.passes.fold_nan_guards import fold_nan_guard
from tvmrun.compiler.passes.fold_padding import fold_padding
from tvmrun.compiler.passes.fold_requantisation import fold_requantisation
from tvmrun.compiler.passes.fold_scales import defer_factors, fold_scale
from tvmrun.compiler.passes.fuse_attention import fuse_attention
from tvmrun.compiler.passes.fuse_convolutions import fuse_expansion, fuse_pooling
from tvmrun.compiler.passes.fuse_elementwise import fuse_elementwise
from tvmrun.compiler.passes.fuse_epilogues import fuse_epilogue
from tvmrun.compiler.passes.lift_reshapes import lift_reshape
from tvmrun.compiler.passes.mark_zeros import mark_zeros
from tvmrun.compiler.passes.move_gates import move_gate
from tvmrun.compiler.passes.move_quantisation import dequantise_early, quantise_early
from tvmrun.compiler.passes.sink_reshapes import sink_reshape
from tvmrun.compiler.passes.tabulate import tabulate
from tvmrun.kernels.target import Target

PASSES: list[Pass] = [
    each_node(lift_reshape),
    each_node(sink_reshape),
    each_node(fold_nan_guard),
    each_node(fold_padding),
    each_node(quantise_early),
    each_node(fold_requantisation),
    each_node(dequantise_early),
    each_node(fold_scale),
    each_node(defer_factors),
    each_node(move_gate),
    mark_zeros,
]
FUSIONS: list[Pass] = [fuse_elementwise, each_node(fuse_epilogue)]
# These spare a core's cache, and have no schedule for a GPU or no use there.
CACHE_FUSIONS: list[Pass] = [
    each_node(fuse_pooling),
    each_node(fuse_expansion),
    each_node(fuse_attention),
    enlarge_by_rows,
]


def optimize(function: Function, target: Target) -> Function:
    for rewrite in PASSES + (FUSIONS if target.teams else [tabulate, *FUSIONS, *CACHE_FUSIONS]):
        function = transform(function, rewrite)
    return function
