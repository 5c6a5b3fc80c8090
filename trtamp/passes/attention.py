"""Moves a scalar factor from attention's keys to its queries.

PyTorch exports scale both by a root. TensorRT folds the queries' factor into the kernel before it, and spends two
kernels on the keys', which comes after a Transpose.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtamp.graph.model import Builder, Model, producer
from trtamp.passes.context import Context


def move_key_scales(model: Model, context: Context) -> int:
    """Returns how many were moved. One stays if anything else reads the scaled keys."""
    builder, exported, moved = Builder(model), model.exported(), 0
    for graph in model.graphs():
        members, before = set(graph.nodes), {}
        for product in (node for node in graph.nodes if node.kind == "MatMul"):
            queries, keys = product.inputs
            scaling = producer(keys)
            if scaling not in members or scaling is None or scaling.kind != "Mul" or isinstance(queries, gs.Constant):
                continue
            plain, factor = scaling.inputs
            transposed = (maker := producer(plain)) is not None and maker.kind in ("Transpose", "Reshape")
            scalar = factor.shape is not None and list(factor.shape) in ([], [1])
            if transposed and scalar and len(keys.outputs) == 1 and keys.name not in exported:
                scaling.inputs[0] = queries
                scaling.outputs = [builder.variable(f"{queries.name}/scaled", queries.dtype, queries.shape)]
                product.inputs = [scaling.outputs[0], plain]
                before[product] = scaling
        scalings = set(before.values())
        graph.nodes = [
            each for node in graph.nodes if node not in scalings for each in (before.get(node), node) if each
        ]
        moved += len(before)
    return moved
