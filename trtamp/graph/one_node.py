"""Works out one node's results from stand-ins for its inputs, with no session.

A stand-in is a `gs.Constant` where the values are known, and otherwise a `Variable` with a type and a fixed shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.exporter import node_proto
from trtamp.graph.model import Node, Variable
from trtamp.graph.shape_inference import infer_node


def output_shapes(node: Node, inputs: Sequence[gs.Tensor], opset: int) -> list[tuple[int, ...] | None]:
    """None for an output whose size depends on unknown values. ONNX's errors for inputs that do not fit pass on."""
    infer_node(twin := _reading(node, inputs), opset)
    shapes = (each.shape for each in twin.outputs)
    return [
        tuple(each) if each is not None and all(isinstance(size, int) for size in each) else None for each in shapes
    ]


def output_values(node: Node, inputs: Sequence[gs.Tensor], opset: int) -> list[np.ndarray] | None:
    """None unless they follow from the stand-ins."""
    if node.reads_only_shape:
        sizes = inputs[0].shape[node.attrs.get("start") : node.attrs.get("end")]
        return [np.array(sizes if node.kind == "Shape" else math.prod(sizes), np.int64)]
    operands = [each for each in inputs if each.name]
    if not all(isinstance(each, gs.Constant) for each in operands):
        return None
    from onnx.reference import ReferenceEvaluator  # slow to load, and a static export never needs it

    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(node_proto(_reading(node, inputs)), opsets={"": opset})
            results = evaluator.run(None, {each.name: each.values for each in operands})
    except Exception:  # its operators raise whatever NumPy does
        return None
    return [np.asarray(each) for each in results] if len(results) == len(node.outputs) else None


def _reading(node: Node, inputs: Sequence[gs.Tensor]) -> Node:
    return Node(node.op, node.name, node.attrs, list(inputs), [Variable(each.name) for each in node.outputs])
