"""Finds attention masks: huge negative values whose only job is to make a softmax ignore some scores.

They are computed in FP32 and raised to a floor that FP16 holds where they meet the scores, so that attention stays
in FP16 and TensorRT can fuse it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtamp.graph.model import Node
from trtamp.graph.op_table import Trait, has
from trtamp.numerics import FP16_MAX, MASK_FLOOR, MASKED
from trtamp.planning.analysis import GraphAnalysis

_LARGEST_SCORE = 4096.0  # two floors and such a score are still finite, and far below any unmasked score
_BUILDS_MASKS = {"Mul", "Add", "Sub", "Neg", "Min", "Max", "Cast", "Trilu", "Pad", "ScatterND", "ScatterElements"}


@dataclass
class Masks:
    floored: dict[Node, tuple[int, ...]] = field(default_factory=dict)
    """The inputs to raise to the floor."""
    harmless: dict[Node, set[str]] = field(default_factory=dict)
    """Each node's tensors whose measured range is huge only because of a mask."""


def find_masks(analysis: GraphAnalysis) -> Masks:
    masks = Masks()
    bound_for_softmax = _bound_for_softmax(analysis)
    raw = _raw_masks(analysis)
    layers: dict[str, int] = {}  # for masked scores: how many floors they may hold
    for node in analysis.signatures:
        operands = dict(zip(analysis.signatures[node].inputs, analysis.operands(node), strict=True))
        carries = node.name in bound_for_softmax
        if not (carries or _absorbs(node)):
            continue
        joins = (carries and node.kind in ("Add", "Where")) or node.kind == "Attention"
        fresh = {
            slot: each for slot, each in operands.items() if joins and each.name in raw and each.name not in layers
        }
        masked = [each for each in operands.values() if each.name in layers]
        plain = [each for slot, each in operands.items() if slot not in fresh and each.name not in layers]
        counts = [1] * len(fresh) + [layers[each.name] for each in masked]
        depth = sum(counts) if node.op == "Add" else max(counts, default=0)
        in_range = all((analysis.peak(each) or 0) <= _LARGEST_SCORE for each in plain)
        # Sums of masks alone are made in FP32, and floored once.
        meets_scores = masked or any(isinstance(each, gs.Variable) and each.name not in raw for each in plain)
        if not (0 < depth * -MASK_FLOOR < FP16_MAX and in_range and meets_scores):
            continue
        masks.floored[node] = tuple(slot for slot, each in fresh.items() if raw[each.name])
        masks.harmless[node] = {each.name for each in (*fresh.values(), *masked)}
        if carries:
            layers |= {each.name: depth for each in node.outputs}
            masks.harmless[node] |= {each.name for each in node.outputs}
    return masks


def _absorbs(node: Node) -> bool:
    return node.kind in ("Softmax", "Attention", "Shape")


def _bound_for_softmax(analysis: GraphAnalysis) -> set[str]:
    """Nodes whose results are only added to, moved or shrunk on their way into a softmax."""
    names: set[str] = set()
    for node in reversed(analysis.signatures):
        readers = [reader for each in node.outputs for reader in each.outputs]
        factor = node.constant(1) if node.kind in ("Mul", "Div") else None
        shrinks = factor is not None and bool(
            np.all((factor > 0) & ((factor <= 1) if node.op == "Mul" else (factor >= 1)))
        )
        passes = (
            node.kind in ("Add", "Cast")
            or has(node, Trait.MOVES)
            or (node.kind == "Sub" and node.constant(1) is not None)
        )
        kept_inside = readers and not any(each.name in analysis.exported for each in node.outputs)
        if (passes or shrinks) and kept_inside and all(each.name in names or _absorbs(each) for each in readers):
            names.add(node.name)
    return names


def _raw_masks(analysis: GraphAnalysis) -> dict[str, bool]:
    """Tensors made from a huge constant that are huge only downwards. False marks one whose constant is -inf."""
    finite: dict[str, bool] = {}
    for tensor in (*analysis.model.constants(), *analysis.model.inputs):
        span = analysis.ranges.get(tensor.name)
        if span and (span.peak > -MASK_FLOOR if isinstance(tensor, gs.Constant) else span.lo < MASKED):
            finite[tensor.name] = not math.isinf(span.peak)
    for node in analysis.model.nodes():
        if node.kind == "ConstantOfShape" and "value" in node.attrs:
            value = abs(float(onnx.numpy_helper.to_array(node.attrs["value"]).flat[0]))
            finite |= {node.outputs[0].name: not math.isinf(value)} if value > -MASK_FLOOR else {}
        elif node.kind in _BUILDS_MASKS or has(node, Trait.MOVES):
            operands = analysis.operands(node) if node in analysis.signatures else []
            origins = [finite[each.name] for each in operands if each.name in finite]
            scores = any(each.name in analysis.learned and each.name not in finite for each in operands)
            finite |= {each.name: any(origins) for each in node.outputs} if origins and not scores else {}
    unknown = (0.0, 0.0)
    return {name: kind for name, kind in finite.items() if analysis.ranges.get(name, unknown)[1] <= _LARGEST_SCORE}
