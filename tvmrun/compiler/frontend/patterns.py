"""Recognises the normalisations that exporters spell out, so that one kernel does each.

    layer, RMS   d / Sqrt(ReduceMean(d * d) + epsilon)   where d = x - ReduceMean(x), or d = x
    softmax      Exp(s) / ReduceSum(Exp(s))              where s = x - ReduceMax(x)
    group        Reshape(InstanceNormalization(Reshape(x, [batch, groups, -1])), Shape(x))
    log-softmax  s - Log(ReduceSum(Exp(s)))

GELU's Erf(x / sqrt(2)) also gets a multiplication in place of its division, which is slow.

The nodes before the last have been converted already; they are dropped unless something else reads them.
"""

from collections.abc import Sequence

from tvmrun.compiler.frontend.node import OnnxNode
from tvmrun.compiler.frontend.operators.normalization import normalize, normalize_groups
from tvmrun.compiler.frontend.operators.reductions import reduced_axes
from tvmrun.compiler.frontend.operators.shapes import reshape
from tvmrun.compiler.graph import Tensor
from tvmrun.kernels import math
from tvmrun.kernels.reductions import LogSoftmax, Softmax
from tvmrun.kernels.sizes import is_multiple, is_static, same
from tvmrun.kernels.tir import like


def _number(x: Tensor) -> float | None:
    return float(x.data.item()) if x.data is not None and x.data.size == 1 else None


def _either_way(node: OnnxNode | None) -> list[tuple[Tensor, Tensor]]:
    return [(node[0], node[1]), (node[1], node[0])] if node else []


class Patterns:
    def __init__(self) -> None:
        self._makers: dict[Tensor, OnnxNode] = {}

    def record(self, node: OnnxNode, results: Sequence[Tensor | None]) -> None:
        if results[0] is not None and results[0] not in node.inputs:
            self._makers[results[0]] = node

    def recognize(self, node: OnnxNode) -> Tensor | None:
        """The node's result, if it ends a pattern."""
        patterns = (self._normalization, self._groups, self._softmax, self._log_softmax, self._erf)
        return next(filter(None, (pattern(node) for pattern in patterns)), None)

    def _groups(self, node: OnnxNode) -> Tensor | None:
        norm = self._maker(node[0], "InstanceNormalization") if node.proto.op_type == "Reshape" else None
        if not norm or not (split := self._maker(norm[0], "Reshape")):
            return None
        x, (batch, groups, *_) = split[0], norm[0].shape
        if x.rank < 3 or not (
            is_static(groups) and groups and same(batch, x.shape[0]) and is_multiple(x.shape[1], groups)
        ):
            return None
        return node.graph.reshape(normalize_groups(norm, x, groups, by_channel=False), reshape(node).shape)

    def _erf(self, node: OnnxNode) -> Tensor | None:
        division = self._maker(node[0], "Div") if node.proto.op_type == "Erf" else None
        divisor = division and _number(division[1])
        if not (
            division
            and divisor
            and node[0].dtype == "float32"
            and division[0].rank == node[0].rank
            and 1 < divisor < 2
        ):
            return None
        return node.graph.elementwise("erf", lambda x: math.erf(x * like(x, 1 / divisor)), division[0])

    def _softmax(self, node: OnnxNode) -> Tensor | None:
        for powers, divisor in self._quotients(node):
            summed, exp = self._reduced(divisor, "ReduceSum"), self._maker(powers, "Exp")
            if (
                summed
                and exp
                and summed[0] == powers
                and (x := self._before_shift(exp[0], "ReduceMax", summed[1]))
            ):
                return node.graph.emit(Softmax(tuple(summed[1])), [x], x.shape)
        return None

    def _log_softmax(self, node: OnnxNode) -> Tensor | None:
        log = self._maker(node[1], "Log") if node.proto.op_type == "Sub" else None
        summed = log and self._reduced(log[0], "ReduceSum")
        exp = summed and self._maker(summed[0], "Exp")
        if (
            summed
            and exp
            and exp[0] == node[0]
            and (x := self._before_shift(node[0], "ReduceMax", summed[1]))
        ):
            return node.graph.emit(LogSoftmax(tuple(summed[1])), [x], x.shape)
        return None

    def _normalization(self, node: OnnxNode) -> Tensor | None:
        for deviation, divisor in self._quotients(node):
            root = self._maker(divisor, "Sqrt")
            for variance, epsilon in _either_way(root and self._maker(root[0], "Add")):
                number, averaged = _number(epsilon), self._reduced(variance, "ReduceMean")
                if number is None or averaged is None or divisor.rank != deviation.rank:
                    continue
                squared, axes = self._base_of_square(averaged[0]), averaged[1]
                source = self._before_shift(deviation, "ReduceMean", axes)
                if squared == deviation or (
                    source and squared and source == self._before_shift(squared, "ReduceMean", axes)
                ):
                    return normalize(node.graph, source or deviation, axes, number, source is not None)
        return None

    def _maker(self, x: Tensor, op_type: str) -> OnnxNode | None:
        node = self._makers.get(x)
        return node if node and node.proto.op_type == op_type else None

    def _quotients(self, node: OnnxNode) -> list[tuple[Tensor, Tensor]]:
        """The ways in which the node's result is one tensor over another."""
        if node.proto.op_type == "Div":
            return [(node[0], node[1])]
        found = []
        for value, factor in _either_way(node if node.proto.op_type == "Mul" else None):
            if reciprocal := self._maker(factor, "Reciprocal"):
                found.append((value, reciprocal[0]))
            elif (
                (division := self._maker(factor, "Div"))
                and _number(division[0]) == 1
                and factor.rank == division[1].rank
            ):
                found.append((value, division[1]))
        return found

    def _reduced(self, x: Tensor, op_type: str) -> tuple[Tensor, list[int]] | None:
        node = self._maker(x, op_type)
        return (node[0], reduced_axes(node)) if node and node.attribute("keepdims", 1) else None

    def _base_of_square(self, x: Tensor) -> Tensor | None:
        if (power := self._maker(x, "Pow")) and _number(power[1]) == 2 and x.rank == power[0].rank:
            return power[0]
        product = self._maker(x, "Mul")
        return product[0] if product and product[0] == product[1] else None

    def _before_shift(self, x: Tensor, op_type: str, axes: list[int]) -> Tensor | None:
        """The tensor from which subtracting its own reduction gave x."""
        difference = self._maker(x, "Sub")
        return (
            difference[0]
            if difference and self._reduced(difference[1], op_type) == (difference[0], axes)
            else None
        )
