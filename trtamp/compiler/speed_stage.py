"""The choices that a compile makes by estimated time: exact rewrites, and which layers to quantize."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from trtamp.artifacts.estimate import Estimate
from trtamp.artifacts.manifest import EngineInfo
from trtamp.artifacts.plan import Decision
from trtamp.artifacts.shapes import Profile, ShapeValues
from trtamp.compiler.request import Request
from trtamp.data.profiles import is_dynamic
from trtamp.graph.concrete_shapes import ConcreteShapes, concrete_shapes
from trtamp.graph.model import KEEP_MARK, Model, producer
from trtamp.graph.type_counts import has_quantizers
from trtamp.numerics import CALIBRATED
from trtamp.passes.context import Context
from trtamp.passes.speedups import SPEEDUPS
from trtamp.planning.qdq.assign import QdqAssigner
from trtamp.planning.qdq.sites import Sites, tensors_to_quantize
from trtamp.speed.estimate import estimate_of
from trtamp.speed.formats import Formats, NodeFormat, format_of
from trtamp.speed.gpus import GpuSpec
from trtamp.speed.habits import why_attention_splits
from trtamp.speed.pricing import Pricing, unquantized
from trtamp.verification.emulate import unsimulated_nodes

_ANY_GAIN = 1 - 1e-6


@dataclass(frozen=True)
class Workload:
    """What the engine will run on, and at which shapes."""

    gpu: GpuSpec
    backend: str
    profiles: Sequence[Profile]
    values: Mapping[str, ShapeValues]

    def shapes(self, model: Model, end: Literal["min", "opt", "max"] = "opt") -> list[ConcreteShapes]:
        """For each profile."""
        values = {name: each[("min", "opt", "max").index(end)] for name, each in self.values.items()}
        inputs = [{name: getattr(span, end) for name, span in each.items()} for each in self.profiles] or [{}]
        return [concrete_shapes(model, each, values) for each in inputs]

    def pricing(self, model: Model) -> Pricing:
        return Pricing(model, self.shapes(model), self.gpu, self.backend)

    def estimate(self, typed: Model, engine: EngineInfo | None) -> Estimate:
        return estimate_of(
            typed, replace(self, profiles=self.profiles[:1]).shapes(typed)[0], self.gpu, self.backend, engine
        )


def with_less_work(
    model: Model, request: Request, workload: Workload, scaled: Collection[str] | None
) -> tuple[Model, tuple[str, ...]]:
    """The graph after each speedup that lowers its estimate, and their names.

    `scaled` are the tensors that a stored calibration has scales for. No speedup may need another.
    """
    precision, nodes = request.narrowest, model.nodes()
    if (
        request.placement != "fastest"
        or request.policy.level != "measured"
        or precision == "fp32"
        or has_quantizers(model)
    ):
        return model, ()
    spare = {node.name for pin in request.pins for node in pin.select(nodes)}
    spare |= {node.name for node in nodes if KEEP_MARK in dict(node.metadata) or request.policy.denies(node)}
    spare |= unsimulated_nodes(model)

    @cache
    def time_of(graph: Model) -> float:
        sites, pricing = Sites(graph, precision, "fused"), workload.pricing(graph)
        formats = proposed_formats(sites)
        return pricing.total_ms(formats | unquantized(formats, _losing(sites, formats, pricing)))

    kept = []
    for name, speedup in SPEEDUPS.items():
        if speedup.only_in_eight_bits and precision not in CALIBRATED:
            continue
        if not speedup.rewrite(changed := model.copy(), Context(request.types, spare)):
            continue
        unscaled = set(tensors_to_quantize(changed)).difference(tensors_to_quantize(model), scaled) if scaled else ()
        if not unscaled and time_of(changed) < _ANY_GAIN * time_of(model):
            model = changed
            kept.append(name)
    return model, tuple(kept)


def proposed_formats(sites: Sites) -> dict[str, NodeFormat]:
    """With every site quantized and all else in FP16. It needs no calibration."""
    decisions = dict.fromkeys(sites.model.nodes(), Decision(type="fp16"))
    thresholds = dict.fromkeys(sites.model.tensors(), 1.0)
    QdqAssigner(sites, thresholds).apply(decisions, lambda _: None, ())
    return {node.name: format_of(each) for node, each in decisions.items()}


def fastest_sites(sites: Sites, workload: Workload, pricing: Pricing, request: Request) -> Sites:
    """Without the attention that would not fuse, and the layers and islands that would gain no time."""
    sites = replace(sites, unprofitable=_unfused_attention(sites, workload))
    if sites.precision in request.shares:  # --require outranks the estimate
        return sites
    formats = proposed_formats(sites)
    kind = "fp8" if sites.precision == "nvfp4" else sites.precision
    reason = f"it would be no faster in {kind} on {pricing.gpu.name}, by estimate"
    lost = _losing(sites, formats, pricing)
    return replace(sites, unprofitable={**dict.fromkeys(lost, reason), **sites.unprofitable}) if lost else sites


def _losing(sites: Sites, formats: Formats, pricing: Pricing) -> set[str]:
    """FP4 is exempt. It is asked for to save memory too, and no timing of it stands behind the estimate."""
    groups = [each for each in quantized_groups(sites, formats) if formats[each[0]].multiplies_in != "nvfp4"]
    return pricing.losing(formats, groups)


def quantized_groups(sites: Sites, formats: Formats) -> list[list[str]]:
    """Those that are quantized. TensorRT merges no Convs, and a residual Add goes with the Conv that it fuses with."""
    adds = {producer(node.inputs[1 - edges[0].slot]): node for node, edges in sites.weightless.items()}
    groups = (
        [
            each.name
            for node in group
            for each in (node, adds.get(node))
            if each and each.name in formats and formats[each.name].reads
        ]
        for whole in sites.groups
        for group in ([(node,) for node in whole] if whole[0].kind == "Conv" else [whole])
    )
    return list(filter(None, groups))


def _unfused_attention(sites: Sites, workload: Workload) -> dict[str, str]:
    """It must fuse at both ends of every profile."""
    if not sites.attention:
        return {}
    ends = [*workload.shapes(sites.model, "min"), *workload.shapes(sites.model, "max")]
    reasons: dict[str, str] = {}
    sized = {name for each in workload.profiles for name in each}
    is_unbounded = any(is_dynamic(each) and each.name not in sized for each in sites.model.inputs)
    for block in sites.attention.values():
        queries, probabilities = ([each.of[node.inputs[0].name] for each in ends] for node in block.products)
        lengths = [size for shape in probabilities for size in shape[-2:]]
        if is_unbounded or len(queries[0]) < 3:
            reason: str | None = "attention stays in 16 bits, since its shapes do not show that it would fuse in 8"
        else:
            reason = why_attention_splits(sites.precision, queries[0][-1], min(lengths), max(lengths))
        reasons |= {node.name: reason for node in block.products if reason}
    return reasons
