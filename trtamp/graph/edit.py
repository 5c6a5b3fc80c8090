"""Small edits that passes and conversions share."""

from __future__ import annotations

from collections.abc import Container

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.model import Builder, Model, Node, Variable, producer, redirect
from trtamp.graph.op_table import output_axis
from trtamp.numerics import along

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def set_constant(node: Node, slot: int, values: np.ndarray, builder: Builder, label: str) -> None:
    """Other readers of the old constant keep it."""
    old = node.operand(slot)
    if isinstance(old, gs.Constant) and len(old.outputs) == 1:
        old.values = values
    else:
        node.set_operand(slot, builder.constant(f"{node.name}/{label}", values))


def is_training(node: Node) -> bool:
    """Whether it is a BatchNormalization or a Dropout that may behave as in training."""
    if node.kind == "BatchNormalization":
        return bool(node.attrs.get("training_mode")) or any(each.name for each in node.outputs[1:])
    switch = node.operand(2) if node.kind == "Dropout" else None
    return switch is not None and not (isinstance(switch, gs.Constant) and not switch.values.any())


def is_left_in_training(node: Node) -> bool:
    """Not so a BatchNormalization of a weight by its own statistics, which is how PyTorch standardises weights."""
    if not is_training(node):
        return False
    tensor = node.inputs[0]
    while (maker := producer(tensor)) and maker.kind in ("Reshape", "Flatten", "Identity", "Unsqueeze", "Cast"):
        tensor = maker.inputs[0]
    return node.kind == "Dropout" or not isinstance(tensor, gs.Constant)


def output_channels(layer: Node) -> int:
    groups = layer.attrs.get("group", 1) if layer.op == "ConvTranspose" else 1
    return layer.inputs[1].shape[output_axis(layer)] * groups


def over_weight(layer: Node, values: np.ndarray) -> np.ndarray:
    """One value for each output channel, shaped to broadcast against the layer's weight."""
    shape = layer.inputs[1].shape
    if layer.op != "ConvTranspose":
        return along(values, output_axis(layer), len(shape))
    groups = layer.attrs.get("group", 1)  # rows are input channels, and each group has its own columns
    rows = values.reshape(groups, -1).repeat(shape[0] // groups, axis=0)
    return rows.reshape(rows.shape + (1,) * (len(shape) - 2))


def bypass(node: Node, slot: int, exported: Container[str]) -> None:
    """Make the node's readers read its input `slot`. `drop_detached` then takes it out of its graph.

    Where its result leaves a graph, it becomes an Identity instead, so that the name stays.
    """
    source, result = node.inputs[slot], node.outputs[0]
    if result.name in exported:
        node.op, node.domain, node.attrs, node.inputs, node.outputs = "Identity", None, {}, [source], [result]
    else:
        redirect(result, source)
        detach(node)


def hand_result_to_producer(node: Node) -> Node:
    """The node that makes this one's first input now makes its result instead, for the readers of both."""
    maker, between, result = producer(node.inputs[0]), node.inputs[0], node.outputs[0]
    assert maker is not None
    detach(node)
    redirect(between, result)
    maker.outputs = [result if each is between else each for each in maker.outputs]
    return maker


def is_private(tensor: gs.Tensor, members: Container[Node], exported: Container[str]) -> bool:
    """Whether it is made by one of `members`, has one reader, and leaves no graph."""
    return producer(tensor) in members and len(tensor.outputs) == 1 and tensor.name not in exported


def detach(node: Node) -> None:
    node.inputs.clear()
    node.outputs.clear()


def drop_detached(model: Model) -> None:
    for graph in model.graphs():
        graph.nodes = [node for node in graph.nodes if node.outputs]


def like(tensor: Variable, builder: Builder) -> Variable:
    return builder.variable(f"{tensor.name}/step", tensor.dtype, tensor.shape)


def moved_bias(node: Node, scaled: Variable, builder: Builder) -> Variable:
    """Takes a Conv's or Gemm's bias out of it, and adds it after a scale that it must not be multiplied by."""
    bias, beta = node.inputs.pop(2), node.attrs.pop("beta", 1.0)
    if beta != 1:
        factor = builder.constant("beta", np.asarray(beta, bias.dtype))
        bias = builder.add("Mul", [bias, factor], builder.variable(f"{bias.name}/scaled", bias.dtype))
    if node.op == "Conv":
        shape = builder.constant("channels", np.array([-1, *[1] * (len(node.inputs[1].shape) - 2)]))
        bias = builder.add("Reshape", [bias, shape], builder.variable(f"{bias.name}/channels", bias.dtype))
    return builder.add("Add", [scaled, bias], like(scaled, builder))
