"""The default policy: everything is narrow, except what the graph's structure or its ranges show must not be."""

from __future__ import annotations

from collections.abc import Container, Mapping

import onnx_graphsurgeon as gs

from trtamp.artifacts.plan import Decision
from trtamp.graph.model import Node, producer
from trtamp.graph.op_table import OpClass, Trait, has, is_heavy, operator_of
from trtamp.numerics import FLOAT_NAMES, FloatType
from trtamp.planning.analysis import GraphAnalysis
from trtamp.planning.fp16.attention_masks import Masks, find_masks
from trtamp.planning.fp16.index_math import exact_nodes
from trtamp.planning.fp16.intervals import small_power
from trtamp.planning.fp16.norm_patterns import cancelling_nodes, statistic_nodes
from trtamp.planning.fp16.pow2_rescale import rescale

_LARGE_TABLE = 2**16  # elements: storing such a constant narrow is worth a Cast


class MeasuredPolicy:
    def __init__(self, analysis: GraphAnalysis, low: FloatType) -> None:
        self._analysis, self._low = analysis, low
        self.exact = cancelling_nodes(analysis, low) | exact_nodes(analysis)
        """Nodes that no narrower type may touch, 8 bits included."""
        by_class = {node: operator_of(node).why for node in analysis.signatures if _needs_fp32(node)}
        wide = by_class | statistic_nodes(analysis) | self.exact
        # A node that the source already has in this type was someone's choice.
        self._wide = {node: why for node, why in wide.items() if analysis.signatures[node].source_type != low}
        self._masks = find_masks(analysis) if low == "fp16" else Masks()
        found = ((node, self._out_of_range(node)) for node in analysis.signatures if low == "fp16")
        self._troubled = {node: tensors for node, tensors in found if tensors}

    def decide(self, forced: Mapping[Node, Decision]) -> dict[Node, Decision]:
        analysis, low = self._analysis, self._low
        wide = {node: reason for node, reason in self._wide.items() if node not in forced}
        shifts = rescale(analysis, self._troubled, {*wide, *forced})
        for node, tensors in self._troubled.items():
            if node not in shifts and node not in forced:
                wide.setdefault(node, self._range_text(tensors[0]) + ", outside FP16's safe range")
        free = {node: None for node in analysis.signatures if node not in wide and node not in forced}
        working = {node: None for node in free if not has(node, Trait.READS)}
        fixed_low = {node for node, decision in forced.items() if decision.computes_in == low}
        wide |= dict.fromkeys(self._islands(working, fixed_low), "16 bits would cost more in Casts than they save")
        decisions: dict[Node, Decision] = {}
        for node in analysis.signatures:
            floored = self._masks.floored.get(node, ())
            if node in forced:
                decisions[node] = forced[node].replace(mask_inputs=floored) if node in fixed_low else forced[node]
            elif node in wide:
                decisions[node] = Decision(type="fp32", reason=wide[node])
            elif node in shifts:
                reason = self._range_text(self._troubled[node][0]) + "; a power of two brings it into range"
                inputs = {slot: shift for slot, shift in shifts[node].inputs.items() if shift}
                decisions[node] = Decision(
                    type=low, reason=reason, input_shifts=inputs, output_shift=shifts[node].output
                )
            elif has(node, Trait.READS):
                decisions[node] = self._following(node, decisions)
            else:
                decisions[node] = Decision(type=low, reason=self._why_narrow(node), mask_inputs=floored)
        return decisions

    def _out_of_range(self, node: Node) -> list[gs.Tensor]:
        analysis = self._analysis
        if analysis.signatures[node].source_type == "fp16" or node.reads_only_shape:
            return []
        harmless = self._masks.harmless.get(node, set())
        operands = analysis.operands(node)
        # A tiny bias or term vanishes beside the rest. If there is no rest, the result is tiny too.
        additive = operands[2:] if has(node, Trait.BILINEAR) else operands if node.op in ("Add", "Sub", "Sum") else []
        return [
            each
            for each in (*analysis.results(node), *operands)
            if each.name not in harmless
            and (
                analysis.overflows(each) or (analysis.underflows(each) and not any(each is other for other in additive))
            )
        ]

    def _range_text(self, tensor: gs.Tensor) -> str:
        return f"{tensor.name!r} peaks at {self._analysis.peak(tensor):.3g}"

    def _why_narrow(self, node: Node) -> str:
        if self._masks.floored.get(node):
            return "applies a mask, whose fill value is raised to fit"
        if is_heavy(node):
            return operator_of(node).why
        known = self._low != "fp16" or all(each.name in self._analysis.ranges for each in self._analysis.results(node))
        return "its values fit" if known else "its operator is safe; its range was not seen"

    def _following(self, node: Node, decisions: Mapping[Node, Decision]) -> Decision:
        """A node that only looks at its inputs takes them as they come, so that it never needs a Cast to narrow."""
        variables = [each for each in self._analysis.operands(node) if isinstance(each, gs.Variable)]
        made = [made_as(each, decisions, self._analysis) for each in variables]
        if not made or any(kind != self._low or (shift and not node.reads_only_shape) for kind, shift in made):
            return Decision(type="fp32", reason="follows its input")
        return Decision(type=self._low, reason="follows its input", input_shifts={0: made[0][1]} if made[0][1] else {})

    def _islands(self, narrow: Mapping[Node, None], anchors: Container[Node]) -> list[Node]:
        """Connected narrow nodes that hold no heavy node, and need at least as many Casts as they do work."""
        analysis = self._analysis
        islands, seen, crossed = [], set(), set()
        for start in narrow:
            if start in seen:
                continue
            seen.add(start)
            members, casts, anchored = [start], 0, False
            for node in members:
                anchored |= is_heavy(node) or analysis.signatures[node].source_type == self._low
                for tensor in (*analysis.operands(node), *analysis.results(node)):
                    if isinstance(tensor, gs.Constant):
                        anchored |= tensor.values.size >= _LARGE_TABLE
                    elif tensor.name not in crossed:
                        crossed.add(tensor.name)
                        ends = [*tensor.inputs, *(each for each in tensor.outputs if not has(each, Trait.READS))]
                        anchored |= any(each in anchors for each in ends)
                        leaves = not tensor.inputs or tensor.name in analysis.exported
                        casts += leaves or any(each not in narrow for each in ends)
                        members += [each for each in dict.fromkeys(ends) if each in narrow and each not in seen]
                        seen.update(each for each in ends if each in narrow)
            if not anchored and sum(not has(node, Trait.MOVES) for node in members) <= casts:
                islands += members
        return islands


def made_as(
    tensor: gs.Tensor, decisions: Mapping[Node, Decision], analysis: GraphAnalysis
) -> tuple[FloatType | None, int]:
    """The type and shift in which a tensor leaves its producer."""
    maker = producer(tensor)
    if maker is None or maker not in decisions or not any(each is tensor for each in analysis.results(maker)):
        return FLOAT_NAMES.get(tensor.dtype), 0
    return decisions[maker].computes_in, decisions[maker].output_shift


def _needs_fp32(node: Node) -> bool:
    return operator_of(node).op_class is OpClass.FP32 and not has(node, Trait.STABLE) and not small_power(node)
