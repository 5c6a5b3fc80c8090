"""Adds nodes that carry numbers from anywhere in a graph, subgraphs included, out to one output."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.graph.model import Builder, Model, Node, Variable
from trtamp.numerics import FP32

Readings = Mapping[Hashable, gs.Tensor]
Probe = Callable[[Builder, Node], Readings]
"""Adds nodes that compute FP32 scalars from a node's tensors, and returns them by key."""


def attach_probes(model: Model, probe: Probe) -> list[Hashable]:
    """Append an output to `model`: a vector with each scalar's largest value, or -inf where its node never ran.

    Returns the keys in the vector's order. With none, no output is added.
    """
    builder = Builder(model)
    keys, vector = _gather(model.graph, builder, probe)
    if vector is not None:
        model.outputs.append(vector)
    return keys


def _gather(graph: gs.Graph, builder: Builder, probe: Probe) -> tuple[list[Hashable], Variable | None]:
    keys: list[Hashable] = []
    parts, nodes = [], []
    one = builder.constant("probe/shape", np.ones(1, np.int64))
    for node in graph.nodes:
        readings = probe(builder, node)
        keys += readings
        parts += [builder.add("Reshape", [scalar, one], "probe") for scalar in readings.values()]
        nodes += [node, *builder.take()]
        if node.kind in ("If", "Loop", "Scan"):
            inner = [_gather(body, builder, probe) for body in node.bodies]
            if found := [key for body_keys, _ in inner for key in body_keys]:
                keys += found
                parts.append((_through_branches if node.op == "If" else _through_loop)(node, inner, builder))
    vector = builder.add("Concat", parts, _vector(builder, len(keys)), axis=0) if keys else None
    graph.nodes = nodes + builder.take()
    return keys, vector


def _through_branches(node: Node, inner: list[tuple[list[Hashable], Variable | None]], builder: Builder) -> Variable:
    size = sum(len(keys) for keys, _ in inner)
    for taken, body in enumerate(node.bodies):
        parts = [
            vector if index == taken else _unset(builder, len(keys))
            for index, (keys, vector) in enumerate(inner)
            if keys
        ]
        body.outputs.append(builder.add("Concat", parts, _vector(builder, size), axis=0))
        body.nodes += builder.take()
    node.outputs.append(_vector(builder, size))
    return node.outputs[-1]


def _through_loop(node: Node, inner: list[tuple[list[Hashable], Variable | None]], builder: Builder) -> Variable:
    """The running maximum becomes the loop's first carried value."""
    (body,), ((keys, vector),) = node.bodies, inner
    first_input, first_output = (2, 1) if node.op == "Loop" else (0, 0)
    so_far = _vector(builder, len(keys))
    body.inputs.insert(first_input, so_far)
    body.outputs.insert(first_output, builder.add("Max", [so_far, vector], _vector(builder, len(keys))))
    body.nodes += builder.take()
    node.inputs.insert(first_input, _unset(builder, len(keys)))
    node.outputs.insert(0, _vector(builder, len(keys)))
    return node.outputs[0]


def _vector(builder: Builder, size: int) -> Variable:
    return builder.variable("probes", FP32, [size])


def _unset(builder: Builder, size: int) -> gs.Constant:
    return builder.constant("probe/unset", np.full(size, -np.inf, FP32))
