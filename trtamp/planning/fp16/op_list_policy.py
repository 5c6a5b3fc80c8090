"""Policies that decide by lists of operators alone: MXNet's classes and Paddle's levels."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_graphsurgeon as gs

from trtamp.artifacts.plan import Decision
from trtamp.errors import InputError
from trtamp.graph.model import Node
from trtamp.graph.op_table import OpClass, Trait, has, operator_of
from trtamp.graph.type_constraints import default_attribute
from trtamp.numerics import FLOAT_NAMES, FloatType
from trtamp.options import OpLists
from trtamp.planning.analysis import GraphAnalysis
from trtamp.planning.policy import Policy

_DENIED_AT_EVERY_LEVEL = {"Resize", "Upsample", "Scatter", "ScatterElements", "ScatterND"}
_NORMALISATIONS = {"BatchNormalization", "LayerNormalization"}
_REASONS = {
    OpClass.LOW: "its operator is listed for 16 bits",
    OpClass.FP32: "its operator is listed as FP32",
    OpClass.WIDEST: "takes the widest type of its inputs",
    OpClass.NEUTRAL: "follows its input",
}


class ListPolicy:
    def __init__(self, analysis: GraphAnalysis, low: FloatType, policy: Policy, narrow_inputs: bool) -> None:
        self._analysis, self._low, self._policy = analysis, low, policy
        self._shares_casts = policy.level == "classes"
        classify = self._by_class if policy.level == "classes" else self._by_level
        self._classes = {node: classify(node) for node in analysis.signatures}
        self._given = {name for name, each in analysis.model.tensors().items() if FLOAT_NAMES.get(each.dtype) == low}
        if narrow_inputs:
            self._given |= {each.name for each in analysis.model.inputs}
        if policy.level == "O2" and policy.narrow_weights:
            self._given |= {each.name for each in analysis.model.constants()}
        self.exact: dict[Node, str] = {}

    def decide(self, forced: Mapping[Node, Decision]) -> dict[Node, Decision]:
        """A node only ever turns narrow, so the result is the same in whatever order nodes are visited."""
        analysis = self._analysis
        available, made_low, narrow = set(self._given), set(self._given), set()
        pending = list(analysis.signatures)
        while pending:
            node = pending.pop()
            if node in narrow or node not in analysis.signatures:
                continue
            if forced[node].computes_in == self._low if node in forced else self._runs_low(node, available, made_low):
                narrow.add(node)
                made_low.update(each.name for each in analysis.results(node))
                newly_cast = [
                    each for each in analysis.operands(node) if self._shares_casts and each.name not in available
                ]
                for tensor in (*analysis.results(node), *newly_cast):
                    pending += tensor.outputs
                    available.add(tensor.name)
        decisions = {}
        for node, op_class in self._classes.items():
            # Paddle keeps a normalisation's parameters in FP32. ONNX allows that for this one alone.
            mixed = node.kind == "BatchNormalization" and not self._shares_casts and analysis.model.opset >= 15
            decisions[node] = forced.get(node) or Decision(
                type=self._low if node in narrow else "fp32",
                reason=f"level {self._policy.level}: {_REASONS[op_class]}",
                fp32_inputs=(1, 2, 3, 4) if mixed and node in narrow else (),
            )
        return decisions

    def _runs_low(self, node: Node, available: set[str], made_low: set[str]) -> bool:
        op_class, operands = self._classes[node], self._analysis.operands(node)
        if op_class is OpClass.NEUTRAL:
            if node.kind == "Cast":  # another reader's rounding must not reach it
                return operands[0].name in made_low
            leading = operands[:1] if node.kind in _NORMALISATIONS else operands
            return any(each.name in available for each in leading)
        return op_class is OpClass.LOW or (
            op_class is OpClass.WIDEST and all(each.name in available for each in operands)
        )

    def _by_class(self, node: Node) -> OpClass:
        lists = self._policy.lists or OpLists()
        if node.kind in (lists.low or ()):
            return OpClass.LOW
        if node.kind in (lists.fp32 or ()):
            return OpClass.FP32
        for op, attribute, values in lists.conditional or ():
            if op == node.kind and self._attribute(node, attribute) in map(str, values):
                return OpClass.FP32
        default = operator_of(node).op_class
        conditional = node.kind in ("Softplus", "Elu", "Selu")
        replaced = {OpClass.LOW: lists.low, OpClass.FP32: lists.conditional if conditional else lists.fp32}
        if replaced.get(default) is not None or (self._low == "bf16" and has(node, Trait.BF16_SAFE)):
            return OpClass.NEUTRAL
        return OpClass.FP32 if default is OpClass.FIXED else default

    def _attribute(self, node: Node, name: str) -> str:
        value = node.attrs.get(name)
        if value is None and not node.domain:
            try:
                value = default_attribute(node.op, name, self._analysis.model.opset)
            except KeyError:
                raise InputError(f"A conditional rule names {name!r}, which is no attribute of {node.op}.") from None
        return str(float(f"{value:.7g}") if isinstance(value, float) else value)

    def _by_level(self, node: Node) -> OpClass:
        level, default = self._policy.level, operator_of(node).op_class
        if default is OpClass.LOW:
            return OpClass.LOW
        embedding = node.kind == "Gather" and isinstance(node.inputs[0], gs.Constant)
        if level == "OD" or embedding or node.kind in _DENIED_AT_EVERY_LEVEL or default is OpClass.FIXED:
            return OpClass.FP32
        if node.kind in _NORMALISATIONS or node.kind in ("Cast", "Shape", "Size"):
            return OpClass.NEUTRAL
        if level == "O1" and default is OpClass.FP32:
            return OpClass.FP32
        return OpClass.WIDEST if self._policy.promote else OpClass.LOW
