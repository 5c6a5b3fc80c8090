"""Asks TensorRT to accumulate an FP16 MatMul in FP32."""

from __future__ import annotations

from collections.abc import Container

from trtamp.graph.model import Builder, Model
from trtamp.graph.type_counts import may_sum_in_fp16
from trtamp.numerics import FP32
from trtamp.rewrites.apply import Outcome, rewrite_nodes
from trtamp.rewrites.table import Parser, row_for


def widen_sums(model: Model, names: Container[str]) -> None:
    """It takes Casts to FP32 around a MatMul as that request. The layer still reads FP16, and attention still fuses."""
    parts = {node.name for node in model.nodes() if node.name in names and node.kind == "Attention"}
    rewrite_nodes(model, lambda node: row_for(node, Parser(is_old=True)) if node.name in parts else None, Outcome())
    builder = Builder(model)
    for graph in model.graphs():
        nodes = []
        for node in graph.nodes:
            asked = node.name in names or (node.kind == "MatMul" and not parts.isdisjoint(node.sources))
            if not (asked and may_sum_in_fp16(node)):
                nodes.append(node)
                continue
            node.inputs = [
                builder.cast(each, builder.variable(f"{each.name}/wide", FP32, each.shape)) if each.name else each
                for each in node.inputs
            ]
            result = node.outputs[0]
            node.outputs[0] = builder.variable(f"{result.name}/wide", FP32, result.shape)
            nodes += [*builder.take(), node]
            builder.cast(node.outputs[0], result)
            nodes += builder.take()
        graph.nodes = nodes
