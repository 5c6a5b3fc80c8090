"""Edits what PyTorch's exporter has made, in its own representation. No value changes."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Sequence

import onnx_ir

_SCOPES = "pkg.torch.onnx.name_scopes"
_FOLDED_INTO = ("Conv", "ConvTranspose", "Gemm")


def name_nodes(graph: onnx_ir.Graph) -> None:
    """After their submodules, as in /layer1/0/conv1/Conv, so that pins can select them."""
    taken: Counter[str] = Counter()
    for node in graph.all_nodes():
        scopes = ast.literal_eval(node.metadata_props.get(_SCOPES, "[]"))[:-1]  # the last is the operator
        weight = node.inputs[1].name if node.op_type in _FOLDED_INTO else ""
        # A layer that has taken in a BatchNorm has that one's scope, and still its own weight's name.
        scope = weight.removesuffix(".weight") if weight.endswith(".weight") else "".join(scopes[-1:])
        name = "/".join(["", *scope.split(".")[1:], node.op_type])
        node.name = f"{name}_{taken[name]}" if taken[name] else name
        taken[name] += 1


def drop_annotations(graph: onnx_ir.Graph) -> None:
    """The exporter's notes hold the user's paths and code. Its shapes can be just the example's, as after an LSTM."""
    for owner in (graph, *graph.inputs, *graph.initializers.values()):
        owner.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
            value.shape = value.shape if value.is_graph_output() else None


def free_output_axes(graph: onnx_ir.Graph, calls: Sequence[Sequence[tuple[int, ...]]]) -> bool:
    """Give a plain name to those that are declared as a formula, or with a size that some call did not give.

    Returns whether there were any.
    """
    changed = False
    for output, seen in zip(graph.outputs, zip(*calls, strict=True), strict=True):
        declared = list(output.shape or ())
        for axis, size in enumerate(declared):
            sizes = {shape[axis] for shape in seen if len(shape) == len(declared)}
            if sizes - {size} if isinstance(size, int) else not str(size).isidentifier():
                declared[axis] = f"{output.name}_dim{axis}"
                output.shape, changed = onnx_ir.Shape(declared), True
    return changed
