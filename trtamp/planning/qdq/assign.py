"""Turns float decisions into 8-bit and 4-bit ones, where placement, scales and pins allow."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

from trtamp.artifacts.plan import Cause, Decision, Quantizer
from trtamp.graph.attention_blocks import AttentionBlock
from trtamp.graph.model import Node, data_readers, producer
from trtamp.graph.type_counts import quantized_type
from trtamp.graph.weighted_layer import WeightedLayer
from trtamp.numerics import FORMATS, MASKED, OPSET_WITH_16_BIT_SCALES, Format, Precision
from trtamp.planning.qdq.sites import Objection, Site, Sites, is_split_later, why_unfit


@dataclass(frozen=True)
class QdqAssigner:
    sites: Sites
    thresholds: Mapping[str, float] = field(default_factory=dict)
    """The largest magnitude to hold, by tensor."""
    with_factors: Container[str] = ()
    """Layers that multiply their input before they quantize it."""
    dynamic: bool = False
    """INT8 inputs are scaled by their own peak at run time, and need no threshold."""

    def obstacle(self, node: Node, wanted: Precision) -> str | None:
        """Why not even a pin can give the node this type."""
        if quantized_type(node) == wanted:
            return None
        if not (operands := self.sites.operands(node)):
            return "only a Conv, Gemm or MatMul of the main graph is quantized"
        to = FORMATS[wanted]
        unfit = why_unfit(self.sites.layers.get(node), wanted) if to.blocks or to.weights_only else None
        if unfit or to.weights_only:
            return unfit
        if self.dynamic and wanted == "int8" and node in self.sites.layers:
            return None
        unscaled = (site.tensor.name for site in operands if not site.is_weight)
        return next(
            (f"the calibration has no scale for {name!r}" for name in unscaled if name not in self.thresholds), None
        )

    def scales_per_token(self, layer: WeightedLayer) -> bool:
        fits = self.sites.precision == "int8" and self.sites.model.opset >= OPSET_WITH_16_BIT_SCALES
        return fits and not self.dynamic and layer.is_plain and not layer.kernel

    def apply(
        self, decisions: dict[Node, Decision], given: Callable[[Node], Decision | None], barred: Container[Node]
    ) -> None:
        """`given` is a node's pin or fallback, if any. `barred` nodes stay float unless they are pinned."""
        sites = self.sites
        for node, floating in decisions.items():
            wanted = given(node)
            if kind := quantized_type(node):
                decisions[node] = _narrowed(floating, kind, ()).because(Cause.SOURCE, "quantized in the source")
            elif wanted and wanted.is_quantized and node not in sites.tables:
                per_token = any(each.per_token for each in wanted.quantizers)
                decisions[node] = self._product(node, floating, wanted.type, per_token).because(
                    wanted.cause, wanted.reason
                )
            elif sites.is_on and node in sites.objections:
                decisions[node] = self._unpinned(node, floating, wanted, node in barred)
            elif node in sites.tables:
                decisions[node] = self._table(
                    floating, None if wanted and wanted.is_quantized else wanted, node in barred
                )
        for block in sites.attention.values():
            if not any(node in barred or given(node) for node in block.products):
                decisions |= self._attention(block, decisions)
            else:
                asked = ((node, given(node)) for node in block.products)
                decisions |= {node: decisions[node].because(why.cause, why.reason) for node, why in asked if why}
        reason = (
            "a residual Add that fuses with its INT8 Conv" if sites.follows_fusion else f"placement {sites.placement}"
        )
        for node, edges in sites.weightless.items():
            if not given(node) and node not in barred and (quantizers := self._weightless(node, edges, decisions)):
                decisions[node] = self._typed(decisions[node], sites.precision, quantizers).because(
                    Cause.POLICY, reason
                )

    def _unpinned(self, node: Node, floating: Decision, fallback: Decision | None, barred: bool) -> Decision:
        precision, objection = self.sites.precision_of(node), self.sites.objections[node]
        if node in self.sites.layers and (obstacle := self.obstacle(node, precision)):
            objection = Objection(Cause.UNSUPPORTED, obstacle)
        if objection:
            explained = fallback or (node not in self.sites.layers and floating.type == "fp32")
            return floating if explained else floating.because(*objection)
        quantized, to = self._product(node, floating, precision), FORMATS[precision]
        if not (fallback or barred):
            reason = f"its weight takes {to.bits} bits" if to.weights_only else f"runs on {to.bits}-bit tensor cores"
            if precision != self.sites.precision and (unfit := self.obstacle(node, self.sites.precision)):
                reason = f"{reason}, since {unfit}"
            return quantized.because(Cause.POLICY, reason)
        # It keeps its quantizers, so that changing its type in the plan is enough to undo the fallback.
        kept = floating.replace(
            quantizers=quantized.quantizers, float_type=quantized.float_type, fenced=quantized.fenced
        )
        return kept.because(fallback.cause, fallback.reason) if fallback else kept

    def _table(self, floating: Decision, fallback: Decision | None, barred: bool) -> Decision:
        if fallback or barred:
            return floating.because(fallback.cause, fallback.reason) if fallback else floating
        quantized = self._typed(floating, self.sites.table_precision, (Quantizer(input=0, axis=0),))
        return quantized.because(Cause.POLICY, "its table takes 8 bits, with a scale for each row")

    def _attention(self, block: AttentionBlock, decisions: Mapping[Node, Decision]) -> dict[Node, Decision]:
        """It is one kernel only between 16-bit values, and with a fixed quantizer right after it."""
        kind, reader = self.sites.precision, data_readers(block.projection_input())[0]
        after = decisions[reader]
        fixed = reader.name not in self.with_factors and not any(each.per_token for each in after.quantizers)
        plain = all(
            each.computes_in == "fp16" and not (each.output_shift or each.input_shifts or each.fp32_sums)
            for each in (decisions[block.scores], decisions[block.context], after)
        )
        if not (after.type == kind and fixed and plain) or any(self.obstacle(node, kind) for node in block.products):
            return {}
        reason = "attention that TensorRT fuses in 8 bits"
        return {
            node: self._product(node, decisions[node], kind).because(Cause.POLICY, reason) for node in block.products
        }

    def _product(self, node: Node, floating: Decision, kind: Precision, per_token: bool = False) -> Decision:
        to, layer = FORMATS[kind], self.sites.layers.get(node)
        quantizers = tuple(
            self._quantizer(site, to) for site in self.sites.operands(node) if site.is_weight or not to.weights_only
        )
        if per_token:
            quantizers = (Quantizer(input=0, scale=1 / to.limit, per_token=True), *quantizers[1:])
        return self._typed(floating, kind, quantizers).replace(fenced=bool(layer and is_split_later(layer)))

    def _quantizer(self, site: Site, to: Format) -> Quantizer:
        if not site.is_weight:
            scale = None if self.dynamic else self.thresholds[site.tensor.name] / to.limit
            return Quantizer(input=site.slot, scale=scale, block=to.blocks[0] if to.blocks else None)
        layer = self.sites.layers[site.node]
        if to.blocks:
            return Quantizer(input=site.slot, axis=1 - layer.output_axis, block=to.block_for(layer.depth))
        return Quantizer(input=site.slot, axis=layer.output_axis if self.sites.per_channel else None)

    def _typed(self, floating: Decision, kind: Precision, quantizers: tuple[Quantizer, ...]) -> Decision:
        if self.sites.model.opset < OPSET_WITH_16_BIT_SCALES or floating.mask_inputs:
            floating = floating.replace(type="fp32")
        return _narrowed(floating, kind, quantizers)

    def _weightless(
        self, node: Node, edges: tuple[Site, ...], decisions: Mapping[Node, Decision]
    ) -> tuple[Quantizer, ...]:
        def is_quantized(other: Node | None) -> bool:
            return other in self.sites.layers and decisions[other].type == self.sites.precision

        thresholds = [self.thresholds.get(site.tensor.name, math.inf) for site in edges]
        readers = [each for site in edges for each in site.tensor.outputs if each in self.sites.layers]
        # Beside a mask's fill, every other value would round to zero.
        if max(thresholds) >= -MASKED or any(each.name in self.with_factors for each in readers):
            return ()
        if self.sites.follows_fusion:
            skip, branch = edges[0].tensor, node.inputs[1 - edges[0].slot]
            if not (is_quantized(producer(branch)) and any(map(is_quantized, readers or skip.inputs))):
                return ()
        if node.op == "Concat":  # TensorRT keeps it in INT8 only if its inputs share one scale
            thresholds = [max(thresholds)] * len(edges)
        limit = FORMATS[self.sites.precision].limit
        return tuple(
            Quantizer(input=site.slot, scale=each / limit) for site, each in zip(edges, thresholds, strict=True)
        )


def _narrowed(floating: Decision, kind: Precision, quantizers: tuple[Quantizer, ...]) -> Decision:
    """Values that needed a shift to fit FP16 get FP32 scales instead."""
    plain = not (floating.input_shifts or floating.output_shift)
    return Decision(type=kind, quantizers=quantizers, float_type=floating.computes_in if plain else "fp32")
