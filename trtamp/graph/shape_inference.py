"""Gives every tensor its type and shape, through ONNX's shape inference."""

from __future__ import annotations

from collections.abc import Iterator

import onnx

from trtamp.errors import InputError, one_line
from trtamp.graph.exporter import skeleton
from trtamp.graph.importer import read_type
from trtamp.graph.model import Model, Variable, producer


def infer_types(model: Model) -> None:
    """Annotate `model` in place. An output keeps its declared shape, except where that is provably stale."""
    proto, _ = skeleton(model)
    tensors = model.tensors()
    for graph in _graphs(proto.graph):
        for output in graph.output:
            maker = producer(tensors[output.name])
            if maker and not maker.is_custom and output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
    try:
        inferred = onnx.shape_inference.infer_shapes(proto)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise InputError(f"The model is not valid ONNX: {one_line(error)}. Export it again.") from error
    for graph in _graphs(inferred.graph):
        for value in (*graph.value_info, *(graph.input if graph is not inferred.graph else ())):
            tensor = tensors.get(value.name)
            if isinstance(tensor, Variable) and (tensor.declared is None or tensor.dtype is None):
                _read_inferred(tensor, value)
        for value in graph.output:
            _reconcile(tensors[value.name], value)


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
