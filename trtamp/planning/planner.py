"""The one planner: pins first, then what a search has widened, then the policy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trtamp.errors import InputError
from trtamp.graph.model import KEEP_MARK, Node
from trtamp.graph.pins import Pin, resolve_pins
from trtamp.numerics import FloatType, Precision
from trtamp.plan import Decision, Plan
from trtamp.planning.facts import Facts
from trtamp.planning.listed import ListPolicy
from trtamp.planning.measured import MeasuredPolicy
from trtamp.planning.placement import layer_quantizers, skip_quantizer, weighted_layers
from trtamp.planning.policy import Policy

FIRST_OPSET_WITH_16_BIT_SCALES = 19

Widened = Mapping[str, Decision]
"""By node name: the widest type that a search or TensorRT has asked for, and why."""


class Planner:
    """Analyses a model once. `plan` is then cheap enough to call for each step of a search."""

    def __init__(
        self,
        facts: Facts,
        blank: Plan,
        policy: Policy,
        pins: Sequence[Pin] = (),
        scales: Mapping[str, float] | None = None,
        per_channel: bool = True,
    ) -> None:
        """`blank` is a plan with everything but its nodes."""
        self.facts, self._blank, self._policy = facts, blank, policy
        self._scales, self._per_channel = scales or {}, per_channel
        self._low: FloatType = "fp16" if blank.precision == "int8" else blank.precision
        self._layers = weighted_layers(facts.model)
        self.pinned = self._pinned(pins)
        self._rules: MeasuredPolicy | ListPolicy | None = None
        if self._low != "fp32" and policy.level == "measured":
            self._rules = MeasuredPolicy(facts, self._low)
        elif self._low != "fp32" and policy.level != "O0":
            self._rules = ListPolicy(facts, self._low, policy, narrow_inputs=blank.io_type == self._low)

    def plan(self, widened: Widened | None = None) -> Plan:
        widened = widened or {}
        forced = {node: found for node in self.facts.signatures if (found := self._forced(node, widened))}
        decisions = self._rules.decide(forced) if self._rules else forced
        for node in self._layers:
            decisions[node] = self._quantized(node, decisions[node], self.pinned.get(node) or widened.get(node.name))
        for node in self.facts.signatures:
            free = node not in self.pinned and node.name not in widened and self._blank.precision == "int8"
            if free and (quantizer := skip_quantizer(node, decisions)) and not decisions[node].output_shift:
                reason = "a residual Add that fuses with its INT8 Conv"
                decisions[node] = Decision(
                    type="int8", reason=reason, quantizers=(quantizer,), float_type=decisions[node].computes_in
                )
        return self._blank.replace(
            nodes={node.name: decisions[node].replace(op=node.kind) for node in self.facts.signatures}
        )

    def _forced(self, node: Node, widened: Widened) -> Decision | None:
        """The node's float type, where no policy has a say."""
        source_type, policy = self.facts.signatures[node].source_type, self._policy
        if node in self.pinned and self.pinned[node].type != "int8":
            return self.pinned[node]
        if node.name in widened and widened[node.name].type == "fp32":
            wanted = widened[node.name]
        elif policy.level == "O0":
            wanted = Decision(type=source_type, reason="kept as in the source")
        elif self._low == "fp32":
            wanted = Decision(type="fp32", reason="fp32 was asked for")
        elif node.kind in policy.deny:
            wanted = Decision(type="fp32", reason=f"--deny {node.kind}")
        elif node.kind in policy.allow:
            wanted = Decision(type=self._low, reason=f"--allow {node.kind}")
        else:
            wanted = None
        if obstacle := self.facts.obstacle(node, wanted.computes_in if wanted else self._low):
            return Decision(type=source_type, reason=obstacle)
        return wanted

    def _quantized(self, node: Node, floating: Decision, wanted: Decision | None) -> Decision:
        weight = self._layers[node]
        activation = node.inputs[1 - weight].name
        if not (wanted and wanted.type == "int8") and self._blank.precision != "int8":
            return floating
        if activation not in self._scales:
            return floating.replace(reason=f"the calibration has no scale for {activation!r}")
        plain = not (floating.input_shifts or floating.output_shift)
        narrow = plain and self.facts.model.opset >= FIRST_OPSET_WITH_16_BIT_SCALES
        # A widened layer keeps its quantizers, so that changing its type in the plan is enough to undo that.
        floating = floating.replace(
            quantizers=layer_quantizers(node, weight, self._scales[activation], self._per_channel),
            float_type=floating.computes_in if narrow else "fp32",
        )
        ruled_out = node.kind in self._policy.deny or (self._rules and node in self._rules.exact)
        if wanted and wanted.type != "int8":
            return floating.replace(reason=wanted.reason)
        if ruled_out and not wanted:
            return floating
        reason = wanted.reason if wanted else "runs on INT8 tensor cores"
        return floating.replace(type="int8", reason=reason, input_shifts={}, output_shift=0)

    def _pinned(self, pins: Sequence[Pin]) -> dict[Node, Decision]:
        pinned: dict[Node, Decision] = {}
        for pin, nodes in resolve_pins(self.facts.model, pins):
            obstacles = {node: self._obstacle(node, pin.type) for node in nodes if node in self.facts.signatures}
            if obstacles and all(obstacles.values()) and pin.option != KEEP_MARK:
                node, obstacle = next(iter(obstacles.items()))
                raise InputError(
                    f"{pin} cannot make {node.name!r} {pin.type}: {obstacle}. Drop the pin or change its type."
                )
            decision = Decision(type=pin.type, reason=f"pinned by {pin}")
            pinned |= {node: decision for node, obstacle in obstacles.items() if not obstacle}
        return pinned

    def _obstacle(self, node: Node, wanted: Precision) -> str | None:
        if wanted != "int8":
            return self.facts.obstacle(node, wanted)
        if node not in self._layers:
            return "only a Conv, Gemm or MatMul with a constant weight runs in INT8"
        activation = node.inputs[1 - self._layers[node]].name
        return None if activation in self._scales else f"there is no scale for {activation!r}"
