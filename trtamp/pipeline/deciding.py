"""From a prepared model and its data to a planner: observe, choose scales, refine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trtamp.calibration.observing import Collector
from trtamp.data.samples import Samples
from trtamp.errors import InputError
from trtamp.graph.census import has_quantizers
from trtamp.graph.layers import as_layer
from trtamp.graph.model import Model, producer
from trtamp.graph.pins import resolve_pins
from trtamp.numerics import EIGHT_BIT, INT8_MAX, QUANTIZED
from trtamp.pipeline.calibrating import choose_scales, collect
from trtamp.pipeline.options import CompileOptions
from trtamp.plan import Plan
from trtamp.planning.facts import Facts
from trtamp.planning.placement import int4_block, tensors_to_quantize
from trtamp.planning.planner import Planner
from trtamp.planning.policy import Policy
from trtamp.planning.quantizing import Quantization, Sites
from trtamp.progress import Progress
from trtamp.ranges import Calibration
from trtamp.search.ranking import input_noise

if TYPE_CHECKING:
    from trtamp.refinement.refine import Task


@dataclass(frozen=True)
class Decider:
    planner: Planner
    calibration: Calibration | None
    """None unless it came from real data or from the user."""
    measured_noise: Mapping[str, float] = field(default_factory=dict)

    def own_noise(self) -> dict[str, float]:
        """Each layer's own error when it is quantized, as a share of its signal."""
        layers = self.planner.quantization.sites.layers
        return {
            node.name: self.measured_noise.get(node.name) or input_noise(each, self.calibration)
            for node, each in layers.items()
        }


def make_decider(
    model: Model,
    blank: Plan,
    policy: Policy,
    options: CompileOptions,
    samples: Samples | None,
    stored: Calibration | None,
    work: Mapping[str, float],
    progress: Progress,
) -> Decider:
    """Stored scales are kept. Where they came without ranges, as in a TensorRT cache, `samples` add those."""
    sites = Sites(model, blank.precision, options.placement, options.granularity == "channel", work)
    calibrator, calibration, task = options.calibrator, stored, None
    collector = calibrator if isinstance(calibrator, Collector) else None
    if collector and stored:
        raise InputError("A collector and a stored calibration both give the scales. Drop one of them.")
    quantizes = not (has_quantizers(model) or options.dynamic) and not QUANTIZED.keys().isdisjoint(options.types)
    if samples:
        counted = tensors_to_quantize(model, options.placement) if quantizes else []
        if sites.is_on and sites.per_channel and not stored and calibrator in (None, "auto"):
            with progress.stage("load"):
                from trtamp.refinement.recording import Recorder  # these load Numba
                from trtamp.refinement.refine import refine

            task = _task(sites, policy, options)
            recorder = Recorder(task.layers, task.shortcuts, samples.positions)
        calibration = collect(model, samples, counted, collector, progress, recorder.add if task else None)
        if stored:
            calibration = calibration.replace(method=stored.method, scales=stored.scales)
    if calibration and quantizes and not EIGHT_BIT.isdisjoint(options.types):
        if calibration.method == "none" and not samples:
            raise InputError(
                "The calibration came from a 16-bit compile, and has no histograms. Run `trtamp calibrate`."
            )
        # FP8's error is relative, so clipping buys it nothing.
        plain_fp8 = blank.precision == "fp8" and calibrator is None and calibration.method in ("none", "auto")
        calibration = choose_scales(calibration, "max" if plain_fp8 else calibrator, options.percentile, progress)
    thresholds = {name: scale * INT8_MAX for name, scale in calibration.scales.items()} if calibration else {}
    noise: Mapping[str, float] = {}
    if task:
        with progress.stage("refine", len(task.layers), "layer") as advance:
            refined = refine(task, recorder, advance)
        blank, thresholds, noise = blank.with_edits(refined.edits), thresholds | refined.thresholds, refined.noise
    real = not samples.generated if samples else bool(calibration and calibration.ranges)
    with progress.stage("plan"):
        facts = Facts(model, calibration.ranges if calibration else {}, cautious=not real)
        with_factors = {edit.node for edit in blank.edits if edit.role == "factors"}
        planner = Planner(
            facts, blank, policy, options.pins, Quantization(sites, thresholds, with_factors, options.dynamic)
        )
    return Decider(planner, calibration if real else stored, noise)


def _task(sites: Sites, policy: Policy, options: CompileOptions) -> Task:
    from trtamp.refinement.refine import Task

    pins = {node: pin.type for pin, nodes in resolve_pins(sites.model, options.pins) for node in nodes}
    untouchable = {node for node, kind in pins.items() if kind != sites.precision}
    untouchable |= {node for node in sites.model.nodes() if node.kind in policy.deny}
    shortcuts = {}
    if sites.placement == "fused":
        skips = (node.inputs[slot] for node, slots in sites.companions.items() for slot in slots)
        shortcuts = {
            each.name: maker for each in skips if len(each.outputs) == 1 and (maker := as_layer(producer(each)))
        }
    else:  # their inputs have calibrated scales of their own
        untouchable |= set(sites.companions)
    # A layer pinned to another quantized type reads its input with the calibrated scale, and so must its siblings.
    foreign = {
        sites.layers[node].input.name for node in untouchable if node in sites.layers and pins.get(node) in QUANTIZED
    }
    layers = [
        layer
        for node, layer in sites.layers.items()
        if node not in untouchable and layer.input.name not in foreign and (node in pins or not sites.objections[node])
    ]
    return Task(
        sites.model,
        sites.precision,
        layers,
        untouchable,
        shortcuts,
        int4_block if sites.precision == "int4" else lambda _: None,
    )
