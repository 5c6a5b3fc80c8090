"""Gives the input of each NVFP4 layer a shape that TensorRT's quantizer takes, before types are applied."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.artifacts.plan import Decision, Plan
from trtamp.graph.model import Builder, Model, Variable
from trtamp.graph.weighted_layer import WeightedLayer, as_layer

_RANKS = (2, 3)
_INT64 = np.dtype(np.int64)


def as_rows(model: Model, plan: Plan, builder: Builder) -> dict[str, Decision]:
    """That is two or three axes, the last of a size that is known when it builds. Returns the new nodes' decisions."""
    decisions: dict[str, Decision] = {}
    nodes, reshaped = [], {}
    for node in model.graph.nodes:
        decision = plan.nodes.get(node.name)
        layer = as_layer(node) if decision and decision.type == "nvfp4" else None
        if not (layer and decision) or (_keeps_rank(layer.input) and layer.input.shape[-1] == layer.depth):
            nodes.append(node)
            continue
        source, key = layer.input, (layer.input.name, decision.float_type)
        if key not in reshaped:  # layers that read one tensor still share its quantizer
            reshaped[key] = _rows(layer, builder)
        node.inputs[0], before = reshaped[key], builder.take()
        if not _keeps_rank(source) and node.kind == "MatMul":
            _restore_axes(layer, source, builder)
        after = builder.take()
        floats = (each for each in (*before, *after) if each.inputs[0].dtype != _INT64)
        decisions |= dict.fromkeys((each.name for each in floats), Decision(type=decision.float_type))
        nodes += [*before, node, *after]
    model.graph.nodes = nodes
    return decisions


def _keeps_rank(tensor: gs.Tensor) -> bool:
    return len(tensor.shape or ()) in _RANKS


def _rows(layer: WeightedLayer, builder: Builder) -> Variable:
    source, keeps_rank = layer.input, _keeps_rank(layer.input)
    sizes = [0] * (len(source.shape) - 1) if keeps_rank else [-1]
    shape = builder.constant(f"{source.name}/rows_shape", np.array([*sizes, layer.depth], np.int64))
    known = [*(source.shape[:-1] if keeps_rank else [None]), layer.depth]
    return builder.add("Reshape", [source, shape], builder.variable(f"{source.name}/rows", source.dtype, known))


def _restore_axes(layer: WeightedLayer, source: gs.Tensor, builder: Builder) -> None:
    result = layer.node.outputs[0]
    rows = layer.node.outputs[0] = builder.variable(f"{result.name}/rows", result.dtype, [None, layer.outputs])
    leading = builder.add("Shape", [source], builder.variable(f"{result.name}/leading", _INT64), end=-1)
    last = builder.constant(f"{result.name}/outputs", np.array([layer.outputs], np.int64))
    shape = builder.add("Concat", [leading, last], builder.variable(f"{result.name}/shape", _INT64), axis=0)
    builder.add("Reshape", [rows, shape], result, allowzero=1)
