"""Finds GELU where an exporter has spelled it out. As one operator it trains in two passes over memory, not fifteen."""

from __future__ import annotations

import math
from collections.abc import Container

import onnx_graphsurgeon as gs

from trtamp.graph.model import Model, Node, producer


def fuse_gelus(model: Model, spare: Container[str]) -> None:
    """x * (erf(x / √2) + 1) * 0.5, with the half in any place. It stays if one of its nodes is named in `spare`."""
    for last in (node for node in model.graph.nodes if node.kind == "Mul"):
        nodes: list[Node] = []
        terms = _factors(last, nodes)
        for gate in terms if len(terms) == 3 else ():
            erf = producer(plain) if (plain := _beside(producer(gate), "Add", 1.0)) else None
            if erf is None or erf.kind != "Erf":
                continue
            scaling = producer(erf.inputs[0])
            x = _beside(scaling, "Div", math.sqrt(2)) or _beside(scaling, "Mul", math.sqrt(0.5))
            whole = any(each is x for each in terms) and any(_is_number(each, 0.5) for each in terms)
            if whole and not any(each.name in spare for each in (*nodes, gate.inputs[0], erf, erf.inputs[0].inputs[0])):
                last.op, last.inputs = "Gelu", [x]
    model.graph.cleanup()


def _factors(product: Node, nodes: list[Node], depth: int = 1) -> list[gs.Tensor]:
    nodes.append(product)
    terms = []
    for each in product.inputs:
        maker = producer(each)
        inner = depth and maker is not None and maker.kind == "Mul" and len(each.outputs) == 1
        terms += _factors(maker, nodes, 0) if maker and inner else [each]
    return terms


def _beside(node: Node | None, kind: str, number: float) -> gs.Tensor | None:
    """The other input of such a node, if one is that number."""
    slots = () if node is None or node.kind != kind else (1,) if kind == "Div" else (0, 1)
    return next((node.inputs[1 - slot] for slot in slots if node and _is_number(node.inputs[slot], number)), None)


def _is_number(tensor: gs.Tensor, number: float) -> bool:
    scalar = isinstance(tensor, gs.Constant) and tensor.values.shape in ((), (1,))
    return scalar and math.isclose(tensor.values.item(), number, rel_tol=1e-6)
