"""From a prepared model and its data to a planner: observe, choose scales, refine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.manifest import Recipe
from trtamp.artifacts.plan import Decision, Plan
from trtamp.artifacts.refinement import RefinementFindings
from trtamp.compiler.cache import find_earlier, recipe_of
from trtamp.compiler.early_exit import OBSERVED, first_look, has_ample_room, is_worth_screening
from trtamp.compiler.options import CompileOptions
from trtamp.compiler.search.sensitivity import input_noise
from trtamp.compiler.setup import Job
from trtamp.errors import InputError
from trtamp.files import PathLike
from trtamp.graph.model import producer
from trtamp.graph.pins import resolve_pins
from trtamp.graph.type_counts import has_quantizers
from trtamp.graph.weighted_layer import as_layer
from trtamp.numerics import EIGHT_BIT, INT8_MAX, QUANTIZED
from trtamp.planning.analysis import GraphAnalysis
from trtamp.planning.planner import Planner
from trtamp.planning.policy import Policy
from trtamp.planning.qdq.assign import Quantization
from trtamp.planning.qdq.sites import Sites, int4_block, tensors_to_quantize
from trtamp.ptq.collect import choose_scales, collect
from trtamp.ptq.observe import Collector

if TYPE_CHECKING:
    from trtamp.ptq.refine import Task


@dataclass(frozen=True)
class Decider:
    planner: Planner
    calibration: Calibration | None
    """None unless it came from real data or from the user."""
    refinement: RefinementFindings | None
    recipe: Recipe | None
    widened_before: Mapping[str, Decision] = field(default_factory=dict)

    def own_noise(self) -> dict[str, float]:
        """Each layer's own error when it is quantized, as a share of its signal."""
        measured = self.refinement.noise if self.refinement else {}
        layers = self.planner.quantization.sites.layers
        return {
            node.name: measured.get(node.name) or input_noise(each, self.calibration) for node, each in layers.items()
        }


def make_decider(job: Job, output: PathLike | None) -> Decider:
    """`output` may hold an earlier compile whose calibration serves."""
    options, model = job.options, job.model
    blank = Plan(
        model=job.source.digest,
        precision=job.precision,
        opset=model.opset,
        outputs=tuple(options.outputs),
        io_type=options.io_type,
        narrow_weights=options.narrow_weights,
        plugins=job.plugins.kept,
        profiles=tuple(job.profiles),
        nodes={},
    )
    policy = Policy("O0") if job.already_typed and options.policy == Policy() else options.policy
    sites = Sites(model, job.precision, options.placement, options.granularity == "channel", job.macs)
    resolve_pins(model, options.pins)  # a mistyped pin must not wait for the calibration
    recipe, calibration = recipe_of(job), job.stored
    with job.progress.stage("load"):
        earlier = find_earlier(job, recipe, output)
    if earlier:
        recipe, calibration, refinement = earlier.recipe, earlier.calibration, earlier.refinement
        blank = blank.replace(
            **{name: getattr(earlier.plan, name) for name in ("edits", "edit_values", "edits_digest")}
        )
        job.notes.append("The calibration is that of the earlier compile of this model on this data.")
    else:
        recipe = None if job.stored else recipe
        calibration, refinement, blank = _calibrated(job, sites, policy, blank)
    thresholds = {name: scale * INT8_MAX for name, scale in calibration.scales.items()} if calibration else {}
    thresholds |= refinement.thresholds if refinement else {}
    samples = job.evidence.observed
    real = not samples.generated if samples else bool(calibration and calibration.ranges)
    if not real and job.precision != "fp32":
        job.notes.append(
            "No real data was seen in calibration, so 16-bit types follow cautious rules. Give --data to measure them."
        )
    with job.progress.stage("plan"):
        analysis = GraphAnalysis(model, calibration.ranges if calibration else {}, cautious=not real)
        with_factors = {edit.node for edit in blank.edits if edit.role == "factors"}
        quantization = Quantization(sites, thresholds, with_factors, options.dynamic)
        planner = Planner(analysis, blank, policy, options.pins, quantization)
    return Decider(planner, calibration if real else job.stored, refinement, recipe, earlier.widened if earlier else {})


def _calibrated(
    job: Job, sites: Sites, policy: Policy, blank: Plan
) -> tuple[Calibration | None, RefinementFindings | None, Plan]:
    """Stored scales are kept. Where they came without ranges, as in a TensorRT cache, the samples add those."""
    options, model, stored, progress = job.options, job.model, job.stored, job.progress
    samples = None if stored and stored.ranges else job.evidence.observed
    calibrator, calibration, task = options.calibrator, stored, None
    collector = calibrator if isinstance(calibrator, Collector) else None
    if collector and stored:
        raise InputError("A collector and a stored calibration both give the scales. Drop one of them.")
    quantizes = not (has_quantizers(model) or options.dynamic) and not QUANTIZED.keys().isdisjoint(options.types)
    if samples and not (quantizes or stored) and is_worth_screening(samples, sum(job.macs.values())):
        calibration = collect(model, first_look(samples, max(OBSERVED, samples.count // 12)), [], None, progress)
        if has_ample_room(calibration.ranges):
            return calibration, None, blank
    if samples:
        counted = tensors_to_quantize(model, options.placement) if quantizes else []
        if sites.is_on and sites.per_channel and not stored and calibrator in (None, "auto"):
            with progress.stage("load"):
                from trtamp.ptq.layer_inputs import Recorder  # these load Numba
                from trtamp.ptq.refine import refine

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
    if task is None:
        return calibration, None, blank
    with progress.stage("refine", len(task.layers), "layer") as advance:
        refined = refine(task, recorder, advance)
    return calibration, refined.findings, blank.with_edits(refined.edits)


def _task(sites: Sites, policy: Policy, options: CompileOptions) -> Task:
    from trtamp.ptq.refine import Task

    pins = {node: pin.type for pin, nodes in resolve_pins(sites.model, options.pins) for node in nodes}
    untouchable = {node for node, kind in pins.items() if kind != sites.precision}
    untouchable |= {node for node in sites.model.nodes() if node.kind in policy.deny}
    shortcuts = {}
    if sites.placement == "fused":
        skips = (node.inputs[slot] for node, slots in sites.weightless_sites.items() for slot in slots)
        shortcuts = {
            each.name: maker for each in skips if len(each.outputs) == 1 and (maker := as_layer(producer(each)))
        }
    else:  # their inputs have calibrated scales of their own
        untouchable |= set(sites.weightless_sites)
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
