"""Gives every tensor its type and shape, through ONNX's shape inference."""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx
import onnx_graphsurgeon as gs

from trtamp.errors import InputError, one_line
from trtamp.graph.exporter import node_proto, skeleton, type_proto
from trtamp.graph.importer import read_type
from trtamp.graph.model import Model, Node, Variable, producer

_LONGEST_SHAPE = 64


def infer_types(model: Model, strict: bool = False) -> None:
    """Annotate `model` in place. An output keeps its declared shape, except where that is provably stale.

    With `strict`, shapes that do not fit together are an error.
    """
    proto, _ = skeleton(model)
    tensors = model.tensors()
    settings = {each.name: each for each in proto.graph.initializer if math.prod(each.dims) <= _LONGEST_SHAPE}
    for graph in _graphs(proto.graph):
        if graph is not proto.graph:  # in a body, ONNX reads only the body's own constants
            graph.initializer.extend(
                settings[name] for name in settings.keys() & {name for node in graph.node for name in node.input}
            )
        for output in graph.output:
            maker = producer(tensors[output.name])
            if maker and not maker.is_custom and output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, strict_mode=strict)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise InputError(f"The model is not valid ONNX: {one_line(error)}. Export it again.") from error
    for graph in _graphs(inferred.graph):
        for value in (*graph.value_info, *(graph.input if graph is not inferred.graph else ())):
            tensor = tensors.get(value.name)
            if isinstance(tensor, Variable) and (tensor.declared is None or tensor.dtype is None):
                _read_inferred(tensor, value)
        for value in graph.output:
            _reconcile(tensors[value.name], value)


def infer_node(node: Node, opset: int) -> None:
    """Annotate the outputs of one new standard node, if its inputs' types are known."""
    operands = {each.name: each for each in node.inputs if each.name}
    if any(each.dtype is None for each in operands.values()):
        return
    small = (each for each in operands.values() if isinstance(each, gs.Constant) and each.values.size <= _LONGEST_SHAPE)
    found = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op, opset),
        node_proto(node),
        {name: type_proto(each) for name, each in operands.items()},
        {each.name: onnx.numpy_helper.from_array(each.values, each.name) for each in small},
        opset_imports=[onnx.helper.make_opsetid("", opset)],
    )
    for output in (each for each in node.outputs if each.name in found):
        _read_inferred(output, onnx.ValueInfoProto(type=found[output.name]))


def _read_inferred(variable: Variable, value: onnx.ValueInfoProto) -> None:
    read_type(variable, value)
    if variable.shape is not None:
        variable.shape = [None if str(size).startswith("unk__") else size for size in variable.shape]


def _reconcile(output: Variable, value: onnx.ValueInfoProto) -> None:
    declared = output.shape
    _read_inferred(output, value)
    if declared is None:
        return
    if output.shape is None:
        output.shape = declared
    elif len(declared) == len(output.shape):
        output.shape = [
            found if isinstance(said, int) and found is not None else said
            for said, found in zip(declared, output.shape, strict=True)
        ]


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)
