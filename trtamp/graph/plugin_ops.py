"""trtamp's two operators in a graph: their types, and their expansion to standard ONNX with the same bits."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtamp.errors import InputError
from trtamp.graph.model import Builder, Model, Node, Variable
from trtamp.graph.shape_inference import infer_types
from trtamp.numerics import FLOAT_NAMES, FP32, INT8, INT8_MAX, multicast_type
from trtamp.numerics.operators import check_requantize

DOMAIN, VERSION = "trtamp", 1
MULTICAST, REQUANTIZE = f"{DOMAIN}.Multicast", f"{DOMAIN}.Requantize"


def plugin_nodes(model: Model) -> list[Node]:
    return [node for node in model.nodes() if node.kind in (MULTICAST, REQUANTIZE)]


def type_plugin_nodes(model: Model) -> None:
    """ONNX infers up to each such node, and on from it once its outputs are declared."""
    pending = plugin_nodes(model)
    while pending:
        infer_types(model)
        ready = [node for node in pending if all(each.dtype is not None for each in node.inputs)]
        if not ready:
            raise InputError(f"The types of the inputs of {pending[0].name!r} are unknown. Annotate them in the model.")
        for node in ready:
            for output, (dtype, shape) in zip(node.outputs, _results(node), strict=False):
                if output.dtype is not None and output.dtype != dtype:
                    raise InputError(
                        f"{node.name!r} makes {output.name!r} as {dtype}, not {output.dtype}. Correct the model."
                    )
                output.dtype, output.declared = dtype, output.declared or onnx.ValueInfoProto()
                output.shape = shape if output.shape is None else output.shape
        pending = [node for node in pending if node not in ready]


def address_plugin_nodes(model: Model) -> None:
    """Add what TensorRT's parser needs to find and create each plugin."""
    nodes = plugin_nodes(model)
    for node in nodes:
        node.attrs |= {"plugin_namespace": DOMAIN, "plugin_version": str(VERSION)}
        node.attrs |= {"count": len(node.inputs)} if node.kind == MULTICAST else {}
    if nodes:
        builder = Builder(model)
        for node in (node for node in nodes if node.kind == REQUANTIZE):
            node.outputs = _both_results(node, builder)
    if nodes and all(entry.domain != DOMAIN for entry in model.header.opset_import):
        model.header.opset_import.add(domain=DOMAIN, version=VERSION)


def expand_plugin_nodes(model: Model) -> None:
    if not plugin_nodes(model):
        return
    builder = Builder(model)
    for graph in model.graphs():
        nodes = []
        for node in graph.nodes:
            if node.kind not in (MULTICAST, REQUANTIZE):
                nodes.append(node)
                continue
            inputs = list(node.inputs)
            outputs = _both_results(node, builder) if node.kind == REQUANTIZE else list(node.outputs)
            node.inputs, node.outputs = [], []
            if node.kind == REQUANTIZE:
                _requantize(inputs[0], *outputs, attrs=node.attrs, builder=builder)
            else:
                for given, result in (pair for pair in zip(inputs, outputs, strict=True) if pair[1].name):
                    builder.add("Identity", [given], result) if given.dtype == result.dtype else builder.cast(
                        given, result
                    )
            for part in builder.take(exact=node.kind == REQUANTIZE):
                part.inherit(node)
                nodes.append(part)
        graph.nodes = nodes
    entries = model.header.opset_import
    for index in reversed([index for index, entry in enumerate(entries) if entry.domain == DOMAIN]):
        del entries[index]


def _results(node: Node) -> list[tuple[np.dtype, Any]]:
    if node.kind == MULTICAST and len(node.inputs) == len(node.outputs) > 0:
        common = multicast_type((each.dtype for each in node.inputs), node.attrs.get("cast_narrow", 0))
        return [
            (common if each.dtype in FLOAT_NAMES else each.dtype, each.shape and list(each.shape))
            for each in node.inputs
        ]
    if node.kind == REQUANTIZE and len(node.inputs) == 1 and len(node.outputs) in (1, 2):
        attrs = node.attrs
        check_requantize(
            node.inputs[0].dtype, attrs.get("in_scale", 1.0), attrs.get("out_scale"), attrs.get("rounding", "half_even")
        )
        return [(INT8.dtype, node.inputs[0].shape), (FP32, [])]
    raise InputError(f"{node.name!r} has the wrong number of inputs or outputs for a {node.op}. Correct the model.")


def _both_results(node: Node, builder: Builder) -> list[Variable]:
    given = [*node.outputs, Variable("")]
    return [
        each if each.name else builder.variable(f"{node.name}/unused", *kind)
        for each, kind in zip(given, _results(node), strict=False)
    ]


def _requantize(x: gs.Tensor, y: Variable, scale: Variable, *, attrs: dict[str, Any], builder: Builder) -> None:
    def op(name: str, *inputs: gs.Tensor | float, **options: Any) -> Variable:
        return builder.compute(name, inputs, y.name, **options)

    real = x if x.dtype == FP32 else op("Cast", x, to=onnx.TensorProto.FLOAT)
    if attrs.get("in_scale", 1.0) != 1:
        real = op("Mul", real, attrs["in_scale"])
    if "out_scale" in attrs:
        builder.add("Identity", [builder.constant(f"{y.name}/scale", np.float32(attrs["out_scale"]))], scale)
    else:
        limits = [builder.constant(f"{y.name}/limit", each) for each in (np.finfo(FP32).tiny, np.finfo(FP32).max)]
        builder.add("Clip", [op("Div", op("ReduceMax", op("Abs", real), keepdims=0), INT8_MAX), *limits], scale)
    steps = op("Div", real, scale)
    if attrs.get("rounding") == "half_away":
        steps = op("Mul", op("Sign", steps), op("Min", op("Floor", op("Add", op("Abs", steps), 0.5)), INT8_MAX))
    # Only a QuantizeLinear can make INT8 in TensorRT. It rounds ties to even, and saturates.
    builder.add("QuantizeLinear", [steps, *builder.int8_parameters(y.name, np.float32(1))], y)
