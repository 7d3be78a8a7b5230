"""The model as a Relax function, and the view of it that passes work with.

Each binding calls a `tvmrun.*` operator whose `op` attribute is the kernels' `Op`. Passes keep the
variables that they do not remove, so bodies of branches and loops may refer to those around them.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax

from tvmrun.kernels.kernel import Op
from tvmrun.kernels.layout import without_repeats
from tvmrun.kernels.sizes import Expr, Shape, Size, as_expr, product, simplify, unwrap
from tvmrun.kernels.views import Broadcast

type Function = Any  # relax.Function


@dataclass(frozen=True, eq=False)
class _Weights:
    """Hides an array from the FFI, which would want it dense and aligned."""

    data: NDArray[Any]


class Tensor:
    """A Relax variable or constant."""

    def __init__(self, expr: Expr) -> None:
        self.expr = expr
        self.shape: Shape = tuple(map(unwrap, expr.ty.shape.values))
        self.dtype = str(expr.ty.dtype)
        self.data: NDArray[Any] | None = expr.value.data if isinstance(expr, tvm.ir.GenericConst) else None

    @staticmethod
    def variable(shape: Iterable[Size], dtype: str) -> Tensor:
        return Tensor(relax.Var("tensor", _type(map(simplify, shape), dtype)))

    @staticmethod
    def constant(value: Any, dtype: str | None = None) -> Tensor:
        data = np.asarray(value, dtype)
        return Tensor(tvm.ir.GenericConst(_Weights(data), _type(data.shape, data.dtype.name)))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    def __hash__(self) -> int:
        return hash(self.expr)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and bool(self.expr.same_as(other.expr))


def _type(shape: Iterable[Size], dtype: str) -> Any:
    return relax.TensorType([as_expr(size) for size in shape], dtype)


@dataclass(frozen=True, eq=False)
class Effect(Op):
    """An operation of the entry point itself: it defines symbols or may fail, so it is never removed."""

    bodies: tuple[Function, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    layer: str  # the ONNX node's name


@functools.cache
def _operator(name: str, pure: bool) -> Any:
    tvm.ir.register_op_attr(name, "FPurity", pure)
    return tvm.ir.Op.get(name)


def make_function(parameters: Sequence[Tensor], nodes: Iterable[Node], results: Sequence[Tensor]) -> Function:
    bindings = []
    for node in nodes:
        operator = _operator(f"tvmrun.{type(node.op).__name__}", not isinstance(node.op, Effect))
        outputs = [output.expr for output in node.outputs]
        types = relax.TupleType([output.ty for output in outputs])
        whole = outputs[0] if len(outputs) == 1 else relax.Var("tuple", types)
        attributes = {"op": node.op, "layer": node.layer}
        call = relax.Call(operator, [x.expr for x in node.inputs], attributes, ret_ty=whole.ty)
        bindings.append(relax.VarBinding(whole, call))
        if len(outputs) > 1:
            bindings += [relax.VarBinding(x, relax.TupleGetItem(whole, n)) for n, x in enumerate(outputs)]
    body = relax.SeqExpr([relax.BindingBlock(bindings)], relax.Tuple([x.expr for x in results]))
    returns = relax.TupleType([x.expr.ty for x in results])
    return relax.Function([x.expr for x in parameters], body, returns, is_pure=False)


def parameters_of(function: Function) -> list[Tensor]:
    return [Tensor(parameter) for parameter in function.params]


def results_of(function: Function) -> list[Tensor]:
    return [Tensor(result) for result in function.body.body.fields]


def nodes_of(function: Function) -> list[Node]:
    nodes: list[Node] = []
    for binding in (binding for block in function.body.blocks for binding in block.bindings):
        value = binding.value
        if isinstance(value, relax.TupleGetItem):
            nodes[-1] = replace(nodes[-1], outputs=(*nodes[-1].outputs, Tensor(binding.var)))
        else:
            outputs = () if isinstance(binding.var.ty, relax.TupleType) else (Tensor(binding.var),)
            nodes.append(
                Node(value.attrs["op"], tuple(map(Tensor, value.args)), outputs, str(value.attrs["layer"]))
            )
    return nodes


def captures_of(function: Function) -> list[Tensor]:
    """The tensors around a body that it uses."""
    return [Tensor(x) for x in relax.analysis.free_vars(function) if isinstance(x.ty, relax.TensorType)]


class Uses:
    """Who makes each tensor of a function, and how often it is read."""

    def __init__(self, nodes: Sequence[Node], results: Sequence[Tensor]) -> None:
        self.producers = {output: node for node in nodes for output in node.outputs}
        self.positions = {output: position for position, output in enumerate(self.producers)}
        self.counts = Counter([*results, *(x for node in nodes for x in dict.fromkeys(node.inputs))])

    def constant(self, tensor: Tensor) -> NDArray[Any] | None:
        """The value of a constant; of one broadcast to dynamic sizes, with ones in their place."""
        node = self.producers.get(tensor)
        if node and isinstance(node.op, Broadcast) and (data := node.inputs[0].data) is not None:
            return data.reshape((1,) * (tensor.rank - data.ndim) + data.shape)
        return tensor.data

    def scalar(self, tensor: Tensor) -> NDArray[Any] | None:
        """The value of a constant that repeats one element."""
        data = self.constant(tensor)
        return one.reshape(()) if data is not None and (one := without_repeats(data)).size == 1 else None

    def sole_producer(self, tensor: Tensor) -> Node | None:
        """The node that makes a tensor, if that has one reader and is all that the node makes."""
        node = self.producers.get(tensor)
        return node if node and len(node.outputs) == 1 and self.counts[tensor] == 1 else None


def live_nodes(nodes: Sequence[Node], results: Sequence[Tensor]) -> list[Node]:
    needed, live = set(results), []
    for node in reversed(nodes):
        if isinstance(node.op, Effect) or needed.intersection(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return live[::-1]


type Pass = Callable[[Sequence[Node], Sequence[Tensor]], Sequence[Node]]  # (nodes, results) -> nodes


def transform(function: Function, rewrite: Pass) -> Function:
    """Apply a pass to a function and to the bodies in it, and drop what that leaves unused."""
    results = results_of(function)
    nodes = live_nodes(nodes_of(function), results)
    for position, node in enumerate(nodes):
        if isinstance(node.op, Effect) and node.op.bodies:
            bodies = tuple(transform(body, rewrite) for body in node.op.bodies)
            nodes[position] = replace(node, op=replace(node.op, bodies=bodies))
    return make_function(parameters_of(function), live_nodes(rewrite(nodes, results), results), results)


def each_node(rule: Callable[[Node, Uses], Sequence[Node] | None]) -> Pass:
    """A pass that offers each node to `rule`, which may give others that make the same outputs.

    The rule sees producers as it has already rewritten them.
    """

    def rewrite(original: Sequence[Node], results: Sequence[Tensor]) -> list[Node]:
        uses, nodes = Uses(original, results), []
        for node in original:
            for new in rule(node, uses) or [node]:
                uses.producers.update(dict.fromkeys(new.outputs, new))
                nodes.append(new)
        return nodes

    return rewrite
