"""Finds attention that is spelled as two MatMuls around a Softmax."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import onnx_graphsurgeon as gs

from trtamp.graph.model import Node, data_readers, only_reader

CONVERTING = ("Cast", "QuantizeLinear", "DequantizeLinear", "Identity")
_BETWEEN = (*CONVERTING, "Mul", "Div", "Add", "Sub", "Where", "Max", "Clip", "Reshape", "Dropout")
_MOST_STEPS = 12


class AttentionBlock(NamedTuple):
    scores: Node
    """The MatMul of queries and keys."""
    context: Node
    """The MatMul of probabilities and values."""
    between: tuple[Node, ...]

    @property
    def products(self) -> tuple[Node, Node]:
        return self.scores, self.context

    def projection_input(self) -> gs.Tensor:
        """The result, once its heads are joined again."""
        tensor = self.context.outputs[0]
        while (reader := only_reader(tensor)) and reader.kind in ("Transpose", "Reshape", "Identity"):
            tensor = reader.outputs[0]
        return tensor


def attention_blocks(graph: gs.Graph) -> list[AttentionBlock]:
    exported = {each.name for each in graph.outputs}
    firsts = (
        node
        for node in graph.nodes
        if node.kind == "MatMul" and not any(isinstance(each, gs.Constant) for each in node.inputs)
    )
    return [block for node in firsts if (block := _block_from(node, exported))]


def _block_from(scores: Node, exported: Container[str]) -> AttentionBlock | None:
    between: list[Node] = []
    tensor = scores.outputs[0]
    while len(between) < _MOST_STEPS and tensor.name not in exported:
        readers = data_readers(tensor)
        guards = [each for each in readers if each.kind == "IsNaN"]  # PyTorch zeroes rows that are wholly masked
        if len(rest := [each for each in readers if each not in guards]) != 1:
            return None
        node, normalised = rest[0], any(each.kind == "Softmax" for each in between)
        if node.kind == "MatMul" and normalised and node.inputs[0] is tensor:
            return AttentionBlock(scores, node, tuple(between))
        if node.kind not in _BETWEEN and (node.kind != "Softmax" or normalised):
            return None
        between += [*guards, node]
        tensor = node.outputs[0]
    return None
