"""Turns the in-memory model into ONNX protos and files, without copying weights that need not be copied."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from trtamp.files import writing
from trtamp.graph.external_data import is_packed, raw_bytes
from trtamp.graph.model import Model, Node, Variable
from trtamp.graph.protobuf_io import write_model

LARGEST_INLINE_MODEL = 2**30
"""Half of protobuf's limit: other tools need three times an inline model's size in memory to read it."""

_SMALL_WEIGHT = 4096  # bytes; shape inference must be able to read shapes, axes and scales
_ALIGNMENT = 4096

Store = Callable[[gs.Constant], tuple[str, int]]


def _to_proto(model: Model, store: Store) -> onnx.ModelProto:
    """Each large weight only refers to the file name and offset that `store` returns for it."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.header)
    known = [entry for entry in proto.opset_import if not entry.domain]
    proto.ir_version = max(proto.ir_version, 4, helper.find_min_ir_version_for(known, ignore_unknown=True))
    _write_graph(model.graph, proto.graph)
    for constant in model.constants():
        values = constant.values
        if values.nbytes > _SMALL_WEIGHT and values.dtype != object and not is_packed(values.dtype):
            tensor = proto.graph.initializer.add(name=constant.name, dims=values.shape)
            tensor.data_type = helper.np_dtype_to_tensor_dtype(values.dtype)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in zip(("location", "offset", "length"), (*store(constant), values.nbytes), strict=True):
                tensor.external_data.add(key=key, value=str(value))
        else:
            proto.graph.initializer.append(numpy_helper.from_array(values, constant.name))
    return proto


def skeleton(model: Model) -> tuple[onnx.ModelProto, dict[str, gs.Constant]]:
    """A small proto, and the large weights by the file names that it gives them."""
    weights: dict[str, gs.Constant] = {}

    def store(constant: gs.Constant) -> tuple[str, int]:
        location = f"weight{len(weights)}"
        weights[location] = constant
        return location, 0

    return _to_proto(model, store), weights


def save_model(model: Model, path: Path) -> None:
    """Write `path`, and for a large model `path`.data beside it."""
    with writing(path):
        if model.weight_bytes() <= LARGEST_INLINE_MODEL:
            proto, weights = skeleton(model)
            with open(path, "wb") as file:
                write_model(file, proto, {each.name: each.values for each in weights.values()})
            return
        with open(f"{path}.data", "wb") as data:

            def store(constant: gs.Constant) -> tuple[str, int]:
                data.write(bytes(-data.tell() % _ALIGNMENT))
                offset = data.tell()
                data.write(raw_bytes(constant.values).data)
                return f"{path.name}.data", offset

            path.write_bytes(_to_proto(model, store).SerializeToString())


def _write_graph(graph: gs.Graph, proto: onnx.GraphProto) -> None:
    proto.name = graph.name
    if graph.doc_string:
        proto.doc_string = graph.doc_string
    proto.input.extend(map(_value_info, graph.inputs))
    proto.output.extend(map(_value_info, graph.outputs))
    exported = {tensor.name for tensor in graph.outputs}
    for node in graph.nodes:
        _write_node(node, proto.node.add())
        if node.is_custom:
            typed = (each for each in node.outputs if each.dtype is not None and each.name not in exported)
            proto.value_info.extend(map(_value_info, typed))


def node_proto(node: Node) -> onnx.NodeProto:
    _write_node(node, proto := onnx.NodeProto())
    return proto


def type_proto(tensor: gs.Tensor) -> onnx.TypeProto:
    """Empty where it is unknown."""
    if tensor.dtype is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)


def _write_node(node: Node, proto: onnx.NodeProto) -> None:
    proto.op_type, proto.name = node.op, node.name
    proto.input.extend([tensor.name for tensor in node.inputs])
    proto.output.extend([tensor.name for tensor in node.outputs])
    if node.domain:
        proto.domain = node.domain
    if node.doc_string:
        proto.doc_string = node.doc_string
    for key, text in node.metadata:
        proto.metadata_props.add(key=key, value=text)
    for key, value in node.attrs.items():
        if isinstance(value, gs.Graph):
            _write_graph(value, proto.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g)
        else:
            proto.attribute.append(
                value if isinstance(value, onnx.AttributeProto) else helper.make_attribute(key, value)
            )
            proto.attribute[-1].name = key


def _value_info(variable: Variable) -> onnx.ValueInfoProto:
    info = onnx.ValueInfoProto()
    if variable.declared is not None:
        info.CopyFrom(variable.declared)
    info.name = variable.name
    if variable.dtype is not None:
        info.type.CopyFrom(type_proto(variable))
    return info
