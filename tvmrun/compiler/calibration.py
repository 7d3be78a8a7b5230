"""What each product's input is typically like, from running the model in fp32 on a sample."""

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvmrun.artifact import TensorSpec
from tvmrun.compiler.frontend.importer import Imported
from tvmrun.compiler.graph import Node, Tensor, live_nodes, make_function, nodes_of, parameters_of
from tvmrun.compiler.job import Job, write_draft
from tvmrun.compiler.precision import CALIBRATED, Feed, halves, split_sample
from tvmrun.errors import InputError
from tvmrun.kernels.convolution import Convolution
from tvmrun.kernels.depthwise import Depthwise
from tvmrun.kernels.kernel import Typical, core_of
from tvmrun.kernels.matmul import MatMul
from tvmrun.kernels.methods import LEAST_DEPTH
from tvmrun.kernels.sizes import is_static
from tvmrun.kernels.target import host_target
from tvmrun.runtime import settings
from tvmrun.runtime.model import Model

FEWEST_ROWS = 8  # that say anything about a channel


class _Operand(NamedTuple):
    tensor: Tensor
    axis: int  # of its channels


def _left_operand(node: Node) -> _Operand | None:
    """Of a product of floats with constant weights."""
    match core_of(node.op):
        case Convolution(groups=1) if node.inputs[1].data is not None:
            tensor, axis = node.inputs[0], 1
        case MatMul() if node.inputs[1].data is not None:
            tensor, axis = node.inputs[0], -1
        case Depthwise(expansion=expansion) if expansion:
            tensor, axis = node.inputs[1], 1
        case _:
            return None
    channels = tensor.shape[axis]
    suits = tensor.dtype == "float32" and is_static(channels) and channels >= LEAST_DEPTH
    return _Operand(tensor, axis) if suits else None


class _Moments:
    def __init__(self, operand: _Operand) -> None:
        self._axis, self._rows = operand.axis, 0
        self._sums = np.zeros((2, operand.tensor.shape[operand.axis]))

    def add(self, values: NDArray[Any]) -> None:
        rows = np.moveaxis(values, self._axis, -1).reshape(-1, self._sums.shape[1])
        self._rows += len(rows)
        self._sums += [rows.sum(0, "f8"), np.einsum("rc,rc->c", rows, rows, dtype="f8")]

    def typical(self) -> Typical | None:
        if self._rows < FEWEST_ROWS or not np.isfinite(self._sums).all():
            return None
        mean, square = self._sums / self._rows
        return Typical(mean.astype("f4"), np.sqrt(np.maximum(square - mean**2, 0)))


def _observe(
    job: Job, imported: Imported, operands: Sequence[_Operand], feeds: Sequence[Feed]
) -> list[_Moments]:
    tensors, moments = [operand.tensor for operand in operands], list(map(_Moments, operands))
    nodes = live_nodes(nodes_of(imported.function), tensors)
    probe = imported._replace(
        function=make_function(parameters_of(imported.function), nodes, tensors),
        outputs=[
            TensorSpec(str(number), x.dtype, [n if is_static(n) else None for n in x.shape])
            for number, x in enumerate(tensors)
        ],
    )
    build = replace(job.in_fp32(), target=host_target()).build(probe, lambda space: None)
    with (
        tempfile.TemporaryDirectory(prefix="tvmrun-") as folder,
        Model(write_draft(Path(folder, "probe.tvmrun"), probe, build), settings.resolve()) as model,
        np.errstate(all="ignore"),
    ):
        for feed in feeds:
            # Checking the build reports a sample that the model refuses.
            with contextlib.suppress(InputError):
                results = model.run(None, {x.name: feed.get(x.name) for x in imported.inputs})
                for each, values in zip(moments, results, strict=True):
                    each.add(values)
    return moments


def calibrate(job: Job, imported: Imported, sample: Feed | None) -> dict[int, Typical]:
    """A job's `typical`, by the positions of these nodes.

    Every second sample is held out, so that the error which the build reports is a fair one.
    """
    if job.precision not in CALIBRATED or not sample:
        return {}
    seen, held_out = halves(imported.inputs, split_sample(imported.inputs, sample))
    found = {at: x for at, node in enumerate(nodes_of(imported.function)) if (x := _left_operand(node))}
    if not held_out or not found:
        return {}
    operands = list(dict.fromkeys(found.values()))
    moments = dict(zip(operands, _observe(job, imported, operands, seen), strict=True))
    return {at: each for at, x in found.items() if (each := moments[x].typical())}
