"""Builds the in-memory model from ONNX protos.

graphsurgeon's own importer drops metadata and doc strings, trusts names to be unique and keeps a second copy of the
weights. This one also inlines local functions and sorts the nodes.
"""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto, helper, numpy_helper

from trtamp.errors import InputError
from trtamp.graph.external_data import WeightReader
from trtamp.graph.limits import check_structure, require_bounded
from trtamp.graph.model import Model, Names, Node, Variable, walk

Scope = ChainMap[str, gs.Tensor]
Arguments = Mapping[str, AttributeProto]


def import_model(proto: onnx.ModelProto, weights: WeightReader, arrays: Mapping[str, np.ndarray]) -> Model:
    """`arrays` holds weights, by name, that the proto only declares."""
    check_structure(proto)
    kept = {
        field.name: value
        for field, value in proto.ListFields()
        if field.name not in ("graph", "functions", "training_info")
    }
    header = onnx.ModelProto(**kept, graph=onnx.GraphProto(metadata_props=proto.graph.metadata_props))
    entries = [*(entry for function in proto.functions for entry in function.opset_import), *proto.opset_import]
    versions = {_domain(entry.domain) or "": entry.version for entry in entries}
    del header.opset_import[:]
    header.opset_import.extend(helper.make_opsetid(*entry) for entry in sorted(versions.items()))
    return Model(_Importer(proto, weights, arrays).graph(proto.graph, ChainMap(), {}, depth=0), header)


def read_type(variable: Variable, value: onnx.ValueInfoProto) -> None:
    """Take a variable's type and shape from an annotation. An unnamed or negative dimension becomes None."""
    tensor = value.type.tensor_type
    variable.dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    variable.shape = [_dimension(dim) for dim in tensor.shape.dim] if tensor.HasField("shape") else None


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?", "-1", "None") else dim.dim_param


def _domain(name: str) -> str | None:
    return None if name in ("", "ai.onnx") else name


def _detached(value: Any) -> Any:
    # A part of a proto keeps the whole of it, weights and all, in memory.
    return type(value).FromString(value.SerializeToString())


class _Importer:
    def __init__(self, proto: onnx.ModelProto, weights: WeightReader, arrays: Mapping[str, np.ndarray]) -> None:
        self._weights, self._arrays = weights, arrays
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in proto.functions}
        graph = proto.graph
        # The main graph keeps its names, whatever a subgraph or an unnamed node that comes earlier would take.
        self._free_tensors = {name for node in graph.node for name in node.output}
        self._free_tensors |= {value.name for value in (*graph.input, *graph.initializer)}
        self._free_nodes = {node.name for node in graph.node if node.name}
        self._tensor_names, self._node_names = Names(self._free_tensors), Names(self._free_nodes)
        self._node_count = 0

    def graph(self, proto: onnx.GraphProto, outer: Scope, arguments: Arguments, depth: int) -> gs.Graph:
        scope = outer.new_child()
        for tensor in proto.initializer:
            elsewhere = tensor.name in self._arrays and (not depth or tensor.external_data)
            values = self._arrays[tensor.name] if elsewhere else self._weights.array(tensor)
            scope[tensor.name] = gs.Constant(self._tensor_name(tensor.name, depth), values)
        for sparse in proto.sparse_initializer:
            name = sparse.values.name
            scope[name] = gs.Constant(self._tensor_name(name, depth), self._weights.dense(sparse))
        inputs = []
        for value in proto.input:
            if value.name not in scope.maps[0]:  # old exporters list the weights as inputs too
                scope[value.name] = Variable(self._tensor_name(value.name, depth))
                inputs.append(self._declare(scope[value.name], value))
        nodes = self._nodes(proto.node, scope, arguments, depth)
        made = {tensor.name for node in nodes for tensor in node.outputs}
        custom = {tensor.name for node in nodes if node.is_custom for tensor in node.outputs}
        for value in proto.value_info:
            # Annotations go stale, so they count only where nothing can be inferred.
            if value.name in scope and scope[value.name].name in custom:
                self._declare(scope[value.name], value)
        outputs: list[Variable] = []
        for value in proto.output:
            tensor = self._find(scope, value.name, "The graph's output list")
            if depth and tensor.name in made:
                made.remove(tensor.name)
            elif depth or isinstance(tensor, gs.Constant) or tensor.name != value.name:
                nodes.append(self._identity(tensor, value.name, depth))
                tensor = nodes[-1].outputs[0]
            outputs.append(self._declare(tensor, value) if tensor.inputs else tensor)
        return gs.Graph(nodes, inputs, outputs, proto.name or "graph", proto.doc_string)

    def _identity(self, tensor: gs.Tensor, name: str, depth: int) -> Node:
        other = self._tensor_names.fresh(f"{name}/copy")
        if depth:
            name = other
        elif tensor.name == name:
            tensor.name = other
        return Node("Identity", self._node_names.fresh(f"Identity_{name}"), {}, [tensor], [Variable(name)])

    def _nodes(self, protos: Sequence[onnx.NodeProto], scope: Scope, arguments: Arguments, depth: int) -> list[Node]:
        self._node_count += len(protos)
        require_bounded(depth, self._node_count)  # a graph that is passed to a function may be used many times
        nodes = []
        for proto in _sorted(protos, scope):
            wanted = proto.name or f"{proto.op_type}_{next(filter(None, proto.output), '')}"
            name = _claim(wanted, self._free_nodes if proto.name and not depth else set(), self._node_names)
            inputs = [self._find(scope, each, f"Node {name!r}") if each else Variable("") for each in proto.input]
            node = Node(proto.op_type, name, {}, domain=_domain(proto.domain))
            node.doc_string = proto.doc_string
            node.metadata = tuple((entry.key, entry.value) for entry in proto.metadata_props)
            attributes = {
                each.name: arguments[each.ref_attr_name] if each.ref_attr_name else each
                for each in proto.attribute
                if not each.ref_attr_name or each.ref_attr_name in arguments
            }
            if function := self._functions.get((node.domain, proto.op_type, proto.overload)):
                body, results = self._inline(function, node, inputs, attributes, depth)
                nodes += body
                for result, output in zip(results, proto.output, strict=False):
                    if output and result.inputs and result.inputs[0] in body and result not in inputs:
                        result.name = self._tensor_name(output, depth) if results.count(result) == 1 else result.name
                    self._define(scope, output, result)
            elif node.kind == "Constant" and attributes and proto.output:
                values = self._constant(*attributes.values())
                self._define(scope, proto.output[0], gs.Constant(self._tensor_name(proto.output[0], depth), values))
            else:
                node.attrs = {key: self._attribute(each, scope, arguments, depth) for key, each in attributes.items()}
                node.inputs = inputs
                for output in proto.output:
                    node.outputs.append(Variable(output and self._tensor_name(output, depth)))
                    self._define(scope, output, node.outputs[-1])
                nodes.append(node)
        return nodes

    def _inline(
        self, function: onnx.FunctionProto, call: Node, inputs: list[gs.Tensor], given: Arguments, depth: int
    ) -> tuple[list[Node], list[gs.Tensor]]:
        omitted = [Variable("") for _ in function.input]
        scope: Scope = ChainMap(dict(zip(function.input, inputs + omitted, strict=False)))
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        body = self._nodes(function.node, scope, {**defaults, **given}, depth + 1)
        for node in walk(gs.Graph(body)):
            node.name = self._node_names.fresh(f"{call.name}/{node.name}")
            node.inherit(call)
        return body, [self._find(scope, name, f"Function {function.name!r}") for name in function.output]

    def _constant(self, attribute: AttributeProto, *_: AttributeProto) -> np.ndarray:
        if attribute.type == AttributeProto.TENSOR:
            return self._weights.array(attribute.t)
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            return self._weights.dense(attribute.sparse_tensor)
        floats, ints = (AttributeProto.FLOAT, AttributeProto.FLOATS), (AttributeProto.INT, AttributeProto.INTS)
        dtype = np.float32 if attribute.type in floats else np.int64 if attribute.type in ints else object
        return np.array(helper.get_attribute_value(attribute), dtype)

    def _attribute(self, attribute: AttributeProto, scope: Scope, arguments: Arguments, depth: int) -> Any:
        if attribute.type == AttributeProto.GRAPH:
            return self.graph(attribute.g, scope, arguments, depth + 1)
        if attribute.type == AttributeProto.TENSOR:
            return numpy_helper.from_array(self._weights.array(attribute.t))
        if attribute.type == AttributeProto.STRING and attribute.s.isascii():
            return attribute.s.decode()
        if attribute.type in (AttributeProto.INT, AttributeProto.FLOAT) or attribute.ints or attribute.floats:
            return helper.get_attribute_value(attribute)
        return _detached(attribute)  # no Python value would say which type it had

    def _tensor_name(self, name: str, depth: int) -> str:
        return _claim(name, set() if depth else self._free_tensors, self._tensor_names)

    @staticmethod
    def _declare(variable: Variable, value: onnx.ValueInfoProto) -> Variable:
        variable.declared = _detached(value)
        read_type(variable, value)
        return variable

    @staticmethod
    def _define(scope: Scope, name: str, tensor: gs.Tensor) -> None:
        if name in scope.maps[0]:
            raise InputError(f"The model is not valid ONNX: it makes the tensor {name!r} twice. Export it again.")
        if name:
            scope[name] = tensor

    @staticmethod
    def _find(scope: Scope, name: str, reader: str) -> gs.Tensor:
        if name not in scope:
            raise InputError(f"{reader} reads the tensor {name!r}, which nothing makes. Export the model again.")
        return scope[name]


def _claim(name: str, free: set[str], names: Names) -> str:
    if name in free:
        free.remove(name)
        return name
    return names.fresh(name)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        local = {name for inner in graph.node for name in inner.output}
        local |= {value.name for value in (*graph.input, *graph.initializer)}
        names = [*(name for inner in graph.node for name in _reads(inner)), *(value.name for value in graph.output)]
        yield from (name for name in names if name not in local)


def _sorted(nodes: Sequence[onnx.NodeProto], scope: Scope) -> Sequence[onnx.NodeProto]:
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name not in scope}
    needs = {index: [makers[name] for name in _reads(node) if name in makers] for index, node in enumerate(nodes)}
    if all(earlier < index for index, needed in needs.items() for earlier in needed):
        return nodes
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        node = nodes[error.args[1][0]]
        raise InputError(
            f"The model is not valid ONNX: node {node.name or node.op_type!r} depends on its own output. "
            "Export it again."
        ) from error
