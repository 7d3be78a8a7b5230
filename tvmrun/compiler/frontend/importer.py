"""Converts a model, node by node."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from numpy.typing import NDArray

from tvmrun.artifact import TensorSpec
from tvmrun.compiler.builder import Builder
from tvmrun.compiler.frontend import loader, schemas, types
from tvmrun.compiler.frontend.folding import fold
from tvmrun.compiler.frontend.node import OnnxNode
from tvmrun.compiler.frontend.operators import CONVERTERS, sequences
from tvmrun.compiler.frontend.ordering import layer_name, names_read, needed_nodes
from tvmrun.compiler.frontend.patterns import Patterns
from tvmrun.compiler.frontend.schemas import Opsets
from tvmrun.compiler.frontend.signature import Signature
from tvmrun.compiler.frontend.size_arithmetic import on_sizes
from tvmrun.compiler.frontend.support import function_key, local_functions, refuse_unsupported
from tvmrun.compiler.graph import Function, Tensor
from tvmrun.errors import Error
from tvmrun.kernels.target import Target

Scope = ChainMap[str, Tensor | None]


class Imported(NamedTuple):
    function: Function
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    constants: dict[str, NDArray[Any]]  # the frozen inputs, each with its input's type
    model: onnx.ModelProto  # large external weights are not in it
    types: dict[str, str]  # of its top-level tensors
    target: Target  # that its kernels were chosen for; they are right on any


class _NodeError(Error):
    """A refusal that names its node already."""


class _Importer:
    def __init__(self, model: onnx.ModelProto, source: Path, target: Target | None) -> None:
        self.graph = Builder(target=target)
        self._source, self._functions = source, local_functions(model)
        self._patterns, self._in_standard_function = Patterns(), False

    def convert_graph(
        self, body: onnx.GraphProto, outputs: Sequence[str], scope: Scope, opsets: Opsets
    ) -> list[Tensor]:
        nodes = needed_nodes(body.node, outputs)
        wanted = {*outputs, *(name for node in nodes for name in names_read(node))} - scope.maps[0].keys()
        for weight in (x for x in body.initializer if x.name in wanted):
            scope[weight.name] = types.constant(loader.read_weight(weight, self._source))
        for sparse in (x for x in body.sparse_initializer if x.values.name in wanted):
            scope[sparse.values.name] = types.constant(loader.dense_array(sparse))
        self._convert_nodes(nodes, scope, opsets)
        results = [scope.get(name) for name in outputs]
        if None in results:
            raise Error(f"the model is damaged: nothing makes its output {outputs[results.index(None)]!r}")
        if any(isinstance(x, sequences.TensorSequence) for x in results):
            raise Error("a sequence cannot be the output of a model, a branch or a loop; join it first")
        return [x for x in results if x]

    def _convert_nodes(self, nodes: Sequence[onnx.NodeProto], scope: Scope, opsets: Opsets) -> None:
        for proto in nodes:
            if not self._in_standard_function:
                self.graph.layer = layer_name(proto)
            layer = self.graph.layer
            try:
                if missing := [name for name in proto.input if name and name not in scope]:
                    raise Error(f"nothing makes its input {missing[0]!r}")
                results = self._convert_node(proto, scope, opsets)
            except _NodeError:
                raise
            except Exception as error:
                reason = (
                    str(error)
                    if isinstance(error, Error)
                    else f"cannot convert it: {type(error).__name__}: {error}"
                )
                prefix = "" if reason.startswith(layer) else f"{layer} ({proto.op_type}): "
                raise _NodeError(f"{prefix}{reason:.500}") from error
            scope.update({name: x for name, x in zip(proto.output, results, strict=False) if name and x})

    def _convert_node(self, proto: onnx.NodeProto, scope: Scope, opsets: Opsets) -> Sequence[Tensor | None]:
        inputs = [scope[name] if name else None for name in proto.input]
        if function := self._functions.get(function_key(proto)):
            return self._call(function, proto, inputs, opsets)
        schema, name = schemas.schema_of(proto, opsets), schemas.operator_name(proto)
        if name in sequences.CONVERTERS:
            return [
                sequences.CONVERTERS[name](OnnxNode(proto, opsets[""], self.graph, inputs, lambda *_: []))
            ]
        if any(isinstance(x, sequences.TensorSequence) for x in inputs):
            if name == "Identity":
                return inputs
            raise Error("it cannot take a sequence; a sequence's length must be known when compiling")
        if schema and not self._in_standard_function:
            schemas.check_inputs(schema, inputs)
        if name not in CONVERTERS:
            return self._call_standard(proto, inputs, opsets)
        body_results: list[Tensor] = []

        def subgraph(body: onnx.GraphProto, arguments: Sequence[Tensor]) -> list[Tensor]:
            local = scope.new_child(
                {x.name: _as_declared(y, x) for x, y in zip(body.input, arguments, strict=True)}
            )
            layer = self.graph.layer
            body_results[:] = self.convert_graph(body, [x.name for x in body.output], local, opsets)
            self.graph.layer = layer
            return list(body_results)

        node = OnnxNode(proto, opsets.get("", 0), self.graph, inputs, subgraph)
        converted = on_sizes(node) or self._patterns.recognize(node) or CONVERTERS[name](node)
        results = fold(node, [converted] if isinstance(converted, Tensor) else converted)
        self._patterns.record(node, results)
        if body_results:  # the outputs of If, Loop and Scan have the types of their bodies' last ones
            pairs = zip(results, body_results[len(body_results) - len(results) :], strict=True)
            return [x and types.declare(x, types.declared_type(inner)) for x, inner in pairs]
        narrow = any(isinstance(x, types.Narrow) for x in inputs)
        return schemas.with_declared_types(schema, inputs, results) if schema and narrow else results

    def _call(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        inputs: Sequence[Tensor | None],
        opsets: Opsets,
    ) -> list[Tensor | None]:
        scope: Scope = ChainMap(dict.fromkeys(function.input))
        scope.update(zip(function.input, inputs, strict=False))
        wanted = [inner for inner, outer in zip(function.output, call.output, strict=False) if outer]
        nodes = needed_nodes(schemas.bound_body(function, call), wanted)
        self._convert_nodes(nodes, scope, {**opsets, **schemas.opsets_of(function)})
        return [scope.get(name) for name in function.output]

    def _call_standard(
        self, call: onnx.NodeProto, inputs: Sequence[Tensor | None], opsets: Opsets
    ) -> list[Tensor | None]:
        function = schemas.standard_function(call, opsets, [schemas.type_proto(x) for x in inputs])
        if function is None or not function.node:
            raise Error("the operator is not supported")
        around, self._in_standard_function = self._in_standard_function, True
        try:
            return self._call(function, call, inputs, opsets)
        finally:
            self._in_standard_function = around


def _as_declared(x: Tensor, value: onnx.ValueInfoProto) -> Tensor:
    code = value.type.tensor_type.elem_type
    return types.declare(x, types.type_name(code)) if code else x


def import_model(
    source: Path,
    shapes: Mapping[str, Sequence[int | str]],
    constants: Mapping[str, Any],
    outputs: Sequence[str] | None = None,
    target: Target | None = None,
) -> Imported:
    """`outputs` names top-level tensors to return in place of the model's own."""
    model = loader.read_model(source)
    names = outputs or [value.name for value in model.graph.output]
    refuse_unsupported(model, names)
    signature, importer = Signature(model.graph, shapes, constants), _Importer(model, source, target)
    declared = [signature.output_type(name) for name in names]
    graph, parameters = importer.graph, []
    scope: Scope = ChainMap({name: types.constant(data) for name, data in signature.constants.items()})
    for spec in signature.inputs:
        graph.layer = spec.name
        parameters.append(Tensor.variable(signature.shape_of(spec), types.stored_type(spec.dtype)))
        scope[spec.name] = types.from_stored(graph, parameters[-1], spec.dtype)
    results = importer.convert_graph(model.graph, names, scope, schemas.opsets_of(model))
    specs, stored = [], []
    for name, dtype, x in zip(names, declared, results, strict=True):
        graph.layer, result = name, types.declare(x, dtype) if dtype else x
        specs.append(signature.output_spec(name, result))
        stored.append(types.to_stored(graph, result))
    known = {
        name: types.declared_type(x)
        for name, x in scope.items()
        if x and not isinstance(x, sequences.TensorSequence)
    }
    function = graph.function(parameters, stored)
    return Imported(function, signature.inputs, specs, signature.constants, model, known, graph.target)
