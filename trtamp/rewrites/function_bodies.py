"""Operators that ONNX itself defines in terms of others."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import helper

from trtamp.graph.exporter import node_proto, type_proto
from trtamp.graph.external_data import WeightReader
from trtamp.graph.importer import import_model
from trtamp.graph.model import Node, redirect, walk
from trtamp.rewrites.expressions import DeclinedError, Ops, Value, require

_LOCAL = "trtamp.function"


def function_body(op: Ops, *operands: Value | None, **_: Any) -> list[Value | None]:
    call, schema = node_proto(op.source), onnx.defs.get_schema(op.source.op, op.opset, op.source.domain or "")
    call.attribute.extend(
        each.default_value
        for name, each in schema.attributes.items()
        if name not in op.source.attrs and each.default_value.name
    )
    body = _body(op, schema, call)
    call.domain = body.domain = _LOCAL
    del body.output[len(call.output) :]
    given = {each.tensor.name: each.tensor for each in operands if each}
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names if name] for names in (given, call.output))
    proto = helper.make_model(helper.make_graph([call], "call", inputs, outputs), functions=[body])
    inlined = import_model(proto, WeightReader(None), {})
    results = {each.name: each for each in inlined.outputs}
    for name, tensor in inlined.tensors().items():
        if name in given:
            redirect(tensor, given[name])
        else:
            tensor.name, tensor.declared = op.builder.tensor_names.fresh(f"{op.source.name}/{name}"), None
    for node in inlined.graph.nodes:
        op.adopt(node)
        for inner in (each for graph in node.bodies for each in walk(graph)):
            inner.name = op.builder.node_names.fresh(inner.name)
    return [op.value(results[name]) if name else None for name in call.output]


def _body(op: Ops, schema: Any, call: onnx.NodeProto) -> onnx.FunctionProto:
    """The newest that the model's opset allows."""
    typed = schema.has_context_dependent_function
    versions = schema.context_dependent_function_opset_versions if typed else schema.function_opset_versions
    version = max((each for each in versions if each <= op.opset), default=min(versions, default=None))
    require(version, "ONNX does not define it by other operators")
    types = [type_proto(each).SerializeToString() for each in op.source.inputs]
    try:
        text = (
            schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
            if typed
            else schema.get_function_with_opset_version(version)
        )
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise DeclinedError("ONNX has no definition of it for these inputs") from error
    require(text, "ONNX has no definition of it for these inputs")
    return onnx.FunctionProto.FromString(text)


def is_a_linear_layer(node: Node) -> bool:
    """Gemm takes any rank since opset 29."""
    return node.inputs[0].shape is not None and len(node.inputs[0].shape) != 2
