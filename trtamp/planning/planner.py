"""The one planner: pins first, then the search's fallbacks, then the policy."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from trtamp.artifacts.plan import Cause, Decision, Plan, WeightEdit
from trtamp.errors import InputError
from trtamp.graph.model import KEEP_MARK, Node
from trtamp.graph.pins import Pin, resolve_pins
from trtamp.graph.type_counts import quantized_type
from trtamp.graph.weighted_layer import as_layer
from trtamp.numerics import DTYPES, FloatType
from trtamp.planning.analysis import UNSIMULATED, GraphAnalysis
from trtamp.planning.fp16.bf16_clip import saturate_extremes
from trtamp.planning.fp16.op_list_policy import ListPolicy
from trtamp.planning.fp16.range_policy import MeasuredPolicy
from trtamp.planning.policy import Policy
from trtamp.planning.qdq.assign import QdqAssigner

Fallbacks = Mapping[str, Decision]
"""By node name: the type that a search or TensorRT has asked for, and why. FP16 means only "not quantized"."""

_DEEPEST_FP16_SUM = 8192
"""Past this many products, a step may be lost whole beside the running sum. The simulator does not model that."""


class Planner:
    """Analyses a model once. `plan` is then cheap enough to call for each step of a search."""

    def __init__(
        self, analysis: GraphAnalysis, blank: Plan, policy: Policy, pins: Sequence[Pin], assigner: QdqAssigner
    ) -> None:
        """`blank` is a plan with everything but its nodes."""
        self.analysis, self.assigner, self._blank, self._policy = analysis, assigner, blank, policy
        self._low: FloatType = next((kind for kind in DTYPES if kind == blank.precision), "fp16")
        self.pinned = self._pinned(pins)
        self._rules: MeasuredPolicy | ListPolicy | None = None
        if self._low != "fp32" and policy.level == "measured":
            self._rules = MeasuredPolicy(analysis, self._low)
        elif self._low != "fp32" and policy.level != "O0":
            self._rules = ListPolicy(analysis, self._low, policy, narrow_inputs=blank.io_type == self._low)
        denied = {node for node in analysis.signatures if policy.denies(node) or node.name in analysis.unsimulated}
        self._barred = denied.union(self._rules.exact if self._rules else ())

    def with_edits(self, edits: dict[WeightEdit, np.ndarray]) -> Planner:
        other = copy.copy(self)
        other._blank = self._blank.with_edits(edits)
        return other

    def plan(self, fallbacks: Fallbacks | None = None) -> Plan:
        fallbacks = fallbacks or {}
        forced = {node: found for node in self.analysis.signatures if (found := self._forced(node, fallbacks))}
        decisions = self._rules.decide(forced) if self._rules else forced
        saturate_extremes(decisions, self.analysis)
        self.assigner.apply(decisions, lambda node: self.pinned.get(node) or fallbacks.get(node.name), self._barred)
        for node, decision in decisions.items():
            if (
                (asked := fallbacks.get(node.name))
                and asked.fp32_sums
                and decision.type == "fp16"
                and node not in self.pinned
            ):
                decisions[node] = decision.replace(fp32_sums=True, cause=asked.cause, reason=asked.reason)
            elif decision.computes_in == "fp16" and not decision.is_quantized and _sums_too_many(node):
                decisions[node] = decision.replace(
                    fp32_sums=True, reason=f"{decision.reason}; its sums are too long for FP16"
                )
        return self._blank.replace(nodes={node.name: _described(node, each) for node, each in decisions.items()})

    def _forced(self, node: Node, fallbacks: Fallbacks) -> Decision | None:
        """The node's float type, where no policy has a say."""
        source_type, policy = self.analysis.signatures[node].source_type, self._policy
        if node in self.pinned and not self.pinned[node].is_quantized:
            return self.pinned[node]
        if node.name in fallbacks and fallbacks[node.name].type == "fp32":
            wanted = fallbacks[node.name]
        elif policy.level == "O0":
            wanted = Decision(type=source_type, cause=Cause.SOURCE, reason="kept as in the source")
        elif self._low == "fp32":
            wanted = Decision(type="fp32", reason="fp32 was asked for")
        elif denied := policy.denies(node):
            wanted = Decision(type="fp32", reason=f"--deny {denied}")
        elif node.kind in policy.allow:
            wanted = Decision(type=self._low, reason=f"--allow {node.kind}")
        else:
            wanted = None
        if obstacle := self.analysis.obstacle(node, wanted.computes_in if wanted else self._low):
            return Decision(type=source_type, cause=Cause.UNSUPPORTED, reason=obstacle)
        return wanted

    def _pinned(self, pins: Sequence[Pin]) -> dict[Node, Decision]:
        pinned: dict[Node, Decision] = {}
        for pin, nodes in resolve_pins(self.analysis.model, pins):
            obstacles = {node: self._obstacle(node, pin) for node in nodes if node in self.analysis.signatures}
            if obstacles and all(obstacles.values()) and pin.option != KEEP_MARK:
                node, obstacle = next(iter(obstacles.items()))
                raise InputError(
                    f"{pin} cannot make {node.name!r} {pin.type}: {obstacle}. Drop the pin or change its type."
                )
            decision = Decision(type=pin.type, cause=Cause.PIN, reason=f"pinned by {pin}")
            if pin.option == KEEP_MARK and nodes[0].origin and pin.type == "fp32":
                decision = decision.replace(reason="it must be exact")
            pinned |= {node: decision for node, obstacle in obstacles.items() if not obstacle}
        return pinned

    def _obstacle(self, node: Node, pin: Pin) -> str | None:
        decision = Decision(type=pin.type)
        if decision.is_quantized:
            return UNSIMULATED if node.name in self.analysis.unsimulated else self.assigner.obstacle(node, pin.type)
        if quantized_type(node) and pin.option != KEEP_MARK:  # a mark sets the type of its sums
            return "the model's own Q/DQ nodes quantize it"
        return self.analysis.obstacle(node, decision.computes_in)


def _described(node: Node, decision: Decision) -> Decision:
    part = f"; it is part of {node.sources[0]!r} ({node.origin})" if node.origin else ""
    return decision.replace(op=node.kind, reason=decision.reason.removesuffix(part) + part)


def _sums_too_many(node: Node) -> bool:
    layer = as_layer(node)
    return bool(layer and not layer.kernel and layer.depth > _DEEPEST_FP16_SUM)
