"""Turns float decisions into 8-bit and 4-bit ones, where placement, scales and pins allow."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

from trtamp.artifacts.plan import Decision, Quantizer
from trtamp.graph.model import Node, producer
from trtamp.graph.op_table import is_heavy
from trtamp.graph.type_counts import quantized_type
from trtamp.graph.weighted_layer import WeightedLayer
from trtamp.numerics import MASKED, QUANTIZED, Precision
from trtamp.planning.qdq.sites import Sites, int4_block, is_split_later, why_never, why_not

FIRST_OPSET_WITH_16_BIT_SCALES = 19


@dataclass(frozen=True)
class Quantization:
    sites: Sites
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """The largest magnitude to hold, by tensor."""
    with_factors: Container[str] = ()
    """Layers that multiply their input before they quantize it."""
    dynamic: bool = False
    """INT8 inputs are scaled by their own peak at run time, and need no threshold."""

    def obstacle(self, node: Node, wanted: Precision) -> str | None:
        """Why not even a pin can give the node this type."""
        layer = self.sites.layers.get(node)
        if layer is None:
            return (
                None
                if quantized_type(node) == wanted
                else "only a Conv, Gemm or MatMul with a constant weight is quantized"
            )
        if wanted == "int4":
            return why_not(layer, wanted, "full", {}, 0)
        if self.dynamic and wanted == "int8":
            return None
        return None if layer.input.name in self.thresholds else f"the calibration has no scale for {layer.input.name!r}"

    def apply(
        self, decisions: dict[Node, Decision], given: Callable[[Node], Decision | None], barred: Container[Node]
    ) -> None:
        """`given` is a node's pin or widening, if any. `barred` nodes stay float unless they are pinned."""
        sites = self.sites
        for node, floating in decisions.items():
            wanted = given(node)
            if kind := quantized_type(node):
                decisions[node] = _narrowed(floating, kind, "quantized in the source", ())
            elif node in sites.layers and (sites.is_on or (wanted and wanted.is_quantized)):
                decisions[node] = self._layer(sites.layers[node], floating, wanted, node in barred)
            elif sites.is_on and is_heavy(node) and not wanted and floating.type != "fp32":
                decisions[node] = floating.replace(reason=why_never(node))
        for node, slots in sites.weightless_sites.items():
            if not given(node) and node not in barred and (quantizers := self._weightless(node, slots, decisions)):
                reason = (
                    "a residual Add that fuses with its INT8 Conv"
                    if sites.placement == "fused"
                    else f"placement {sites.placement}"
                )
                decisions[node] = self._typed(decisions[node], "int8", reason, quantizers)

    def _layer(self, layer: WeightedLayer, floating: Decision, wanted: Decision | None, barred: bool) -> Decision:
        pinned = wanted is not None and wanted.is_quantized
        kind = wanted.type if wanted and pinned else self.sites.precision
        if objection := self.obstacle(layer.node, kind) or (None if pinned else self.sites.objections[layer.node]):
            return floating if wanted else floating.replace(reason=objection)
        if kind == "int4":
            quantizers: tuple[Quantizer, ...] = (
                Quantizer(input=1, axis=1 - layer.output_axis, block=int4_block(layer)),
            )
        else:
            scale = None if self.dynamic else self.thresholds[layer.input.name] / QUANTIZED[kind].limit
            axis = layer.output_axis if self.sites.per_channel else None
            quantizers = (
                Quantizer(input=1 - layer.weight_slot, scale=scale),
                Quantizer(input=layer.weight_slot, axis=axis),
            )
        reason = (
            wanted.reason
            if wanted
            else "its weight takes a quarter of the memory"
            if kind == "int4"
            else "runs on 8-bit tensor cores"
        )
        quantized = self._typed(floating, kind, reason, quantizers).replace(fenced=is_split_later(layer))
        if pinned or not (wanted or barred):
            return quantized
        # A widened layer keeps its quantizers, so that changing its type in the plan is enough to undo that.
        return floating.replace(
            quantizers=quantizers,
            float_type=quantized.float_type,
            fenced=quantized.fenced,
            reason=reason if wanted else floating.reason,
        )

    def _typed(self, floating: Decision, kind: str, reason: str, quantizers: tuple[Quantizer, ...]) -> Decision:
        if self.sites.model.opset < FIRST_OPSET_WITH_16_BIT_SCALES or floating.mask_inputs:
            floating = floating.replace(type="fp32")
        return _narrowed(floating, kind, reason, quantizers)

    def _weightless(
        self, node: Node, slots: tuple[int, ...], decisions: Mapping[Node, Decision]
    ) -> tuple[Quantizer, ...]:
        def is_int8(other: Node | None) -> bool:
            return other in self.sites.layers and decisions[other].type == "int8"

        names = [node.inputs[slot].name for slot in slots]
        readers = [each for slot in slots for each in node.inputs[slot].outputs if each in self.sites.layers]
        # Beside a mask's fill, every other value would round to zero.
        scaled = all(self.thresholds.get(name, math.inf) < -MASKED for name in names)
        if not scaled or any(each.name in self.with_factors for each in readers):
            return ()
        if self.sites.placement == "fused":
            skip, branch = node.inputs[slots[0]], node.inputs[1 - slots[0]]
            if not (is_int8(producer(branch)) and any(map(is_int8, readers or skip.inputs))):
                return ()
        # TensorRT keeps a Concat in INT8 only if its inputs share one scale.
        shared = max(self.thresholds[name] for name in names) if node.op == "Concat" else None
        return tuple(
            Quantizer(input=slot, scale=(shared or self.thresholds[name]) / QUANTIZED["int8"].limit)
            for slot, name in zip(slots, names, strict=True)
        )


def _narrowed(floating: Decision, kind: str, reason: str, quantizers: tuple[Quantizer, ...]) -> Decision:
    """Values that needed a shift to fit FP16 get FP32 scales instead."""
    plain = not (floating.input_shifts or floating.output_shift)
    fields = {
        "type": kind,
        "reason": reason,
        "quantizers": quantizers,
        "float_type": floating.computes_in if plain else "fp32",
    }
    return Decision.model_validate(fields)
