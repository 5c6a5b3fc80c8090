"""Folds nodes whose inputs are all constant, by running them on ONNX Runtime."""

from __future__ import annotations

import itertools
import math

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.errors import InputError
from trtamp.graph.model import Model, Node, Variable, redirect
from trtamp.graph.op_table import OPERATORS, OpClass, Trait, has
from trtamp.graph.ort_session import Session
from trtamp.graph.shape_inference import infer_types
from trtamp.numerics import BF16
from trtamp.passes.context import Context

# Their results' sizes come from values and attributes, and so may be anything.
_GROWING = {
    *("ConstantOfShape", "Expand", "Tile", "Range", "OneHot", "EyeLike", "Pad", "Resize", "Upsample", "CenterCropPad"),
    *("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool", "MaxUnpool", "Col2Im", "AffineGrid", "RoiAlign"),
    *("DFT", "STFT", "BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix", "ImageDecoder"),
}
_REARRANGING = {"Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "Concat"}
_VIEWS = ("Identity", "Transpose")
_NEVER = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Dropout"}
_SMALL_RESULT = 2**18  # elements
_ROOM = 2**26  # for all results together, beside a few times the weights


def settle_constants(model: Model, context: Context) -> int:
    """Exporters leave weights behind Identity and Transpose nodes, and shapes behind arithmetic."""
    if folded := fold_constants(model):
        infer_types(model)
    return folded


def fold_constants(model: Model) -> int:
    """Returns how many nodes were folded.

    It leaves Q/DQ, random and custom nodes, a node that makes a graph's output, and a node whose result would be
    large and larger than its inputs. It stops before the results together outgrow the model.
    """
    exported = model.exported()
    folded, room = 0, _ROOM + 4 * model.weight_bytes()
    for graph in model.graphs():
        while ready := _ready(graph, exported, room):
            values = _evaluate(model, ready)
            done = {node for node in ready if all(each.name in values for each in node.outputs if each.name)}
            for node in (node for node in ready if node in done):
                for output in filter(lambda each: each.name, list(node.outputs)):
                    alias = node.op == "Identity" and isinstance(node.inputs[0], gs.Constant)
                    redirect(output, node.inputs[0] if alias else gs.Constant(output.name, values[output.name]))
                node.inputs.clear()
            graph.nodes = [node for node in graph.nodes if node not in done]
            exported |= {each.name for node in ready if node not in done for each in node.outputs}  # do not retry
            folded += len(done)
            room -= sum(
                values[each.name].size for node in done if node.op not in _VIEWS for each in node.outputs if each.name
            )
    return folded


def _ready(graph: gs.Graph, exported: set[str], room: int) -> list[Node]:
    """Nodes that can be folded together, and make no more than `room` elements."""
    ready = []
    bounds: dict[str, int] = {}
    for node in graph.nodes:
        pending = [each for each in node.inputs if each.name and not isinstance(each, gs.Constant)]
        if not (all(each.name in bounds for each in pending) and _can_fold(node, exported)):
            continue
        sizes = [bounds[each.name] if each.name in bounds else _size(each) or 0 for each in node.inputs if each.name]
        if (size := _bound(node, sizes)) is not None and size <= room:
            ready.append(node)
            room -= 0 if node.op in _VIEWS else size
            bounds |= {each.name: _size(each) or size for each in node.outputs}
    return ready


def _can_fold(node: Node, exported: set[str]) -> bool:
    if node.kind not in OPERATORS or node.bodies or has(node, Trait.RANDOM) or node.op in _NEVER:
        return False
    return not any(each.name in exported or (each.name and each.dtype in (None, BF16)) for each in node.outputs)


def _bound(node: Node, inputs: list[int]) -> int | None:
    """At most how many elements it makes from inputs of these sizes. None if that may be too many."""
    size = _size(node.outputs[0])
    if size is None and node.op in _GROWING:
        # Its size may follow from an input that has only just become constant.
        values = [node.constant(slot) for slot in range(len(node.inputs))]
        if node.op not in ("ConstantOfShape", "Expand") or any(each is None for each in values):
            return None
        size = math.prod(np.asarray(values[-1]).ravel().tolist()) * (inputs[0] if node.op == "Expand" else 1)
    elif size is None and (node.op in _REARRANGING or node.op.startswith("Reduce")):
        size = sum(inputs)
    elif size is None:
        size = _broadcast_size(node) or math.prod(max(each, 1) for each in inputs)
    return size if 0 <= size <= max(_SMALL_RESULT, sum(inputs)) else None


def _broadcast_size(node: Node) -> int | None:
    if OPERATORS[node.kind].op_class is not OpClass.WIDEST or None in map(_size, node.inputs):
        return None
    axes = itertools.zip_longest(*(reversed(each.shape) for each in node.inputs), fillvalue=1)
    return math.prod(map(max, axes))


def _size(tensor: gs.Tensor) -> int | None:
    known = tensor.shape is not None and all(isinstance(size, int) for size in tensor.shape)
    return math.prod(tensor.shape) if known else None


def _evaluate(model: Model, nodes: list[Node]) -> dict[str, np.ndarray]:
    """Values by tensor name. Rearrangements of weights are views; the rest runs as one small model."""
    values: dict[str, np.ndarray] = {}
    tensors: dict[str, gs.Tensor] = {"": Variable("")}
    to_run = []
    for node in nodes:
        for each in node.inputs:
            if isinstance(each, gs.Constant):
                values[each.name] = each.values
            if each.name not in tensors:
                tensors[each.name] = gs.Constant(each.name, values[each.name])
        source = values.get(node.inputs[0].name) if node.inputs else None
        if source is not None and node.op in _VIEWS:
            values[node.outputs[0].name] = source if node.op == "Identity" else source.transpose(node.attrs.get("perm"))
            continue
        tensors |= {each.name: Variable(each.name, each.dtype) for each in node.outputs if each.name}
        inputs, outputs = ([tensors[each.name] for each in side] for side in (node.inputs, node.outputs))
        to_run.append(Node(node.op, node.name, dict(node.attrs), inputs, outputs))
    if outputs := [each for node in to_run for each in node.outputs if each.name]:
        try:
            results = Session(Model(gs.Graph(to_run, [], outputs), model.header), optimize=False).run({})
        except InputError:
            return values  # folding is optional; if the model is at fault, running it will say so
        values |= {each.name: np.asarray(result) for each, result in zip(outputs, results, strict=True)}
    return values
