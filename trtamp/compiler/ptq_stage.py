"""From a prepared model and its data to a planner: observe, choose scales, refine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from trtamp.artifacts.calibration import Calibration, Ranges
from trtamp.artifacts.manifest import Recipe
from trtamp.artifacts.plan import Plan, WeightEdit
from trtamp.artifacts.refinement import RefinementFindings
from trtamp.compiler.cache import find_earlier, recipe_of
from trtamp.compiler.search.sensitivity import input_noise
from trtamp.compiler.search.trials import Refit
from trtamp.compiler.setup import Setup
from trtamp.compiler.speed_stage import fastest_sites
from trtamp.data.samples import read_samples
from trtamp.data.spool import Spool
from trtamp.errors import InputError
from trtamp.files import PathLike
from trtamp.graph.ort_session import cuda_problem
from trtamp.graph.pins import resolve_pins
from trtamp.graph.type_counts import has_quantizers
from trtamp.numerics import CALIBRATED, FORMATS, INT8_MAX, QUANTIZED
from trtamp.planning.analysis import GraphAnalysis
from trtamp.planning.planner import Fallbacks, Planner
from trtamp.planning.policy import Policy
from trtamp.planning.qdq.assign import QdqAssigner
from trtamp.planning.qdq.sites import Sites, tensors_to_quantize
from trtamp.ptq.collect import choose_scales, collect
from trtamp.ptq.observe import Collector, observe
from trtamp.verification.emulate import reference_model
from trtamp.verification.reference import Recording


@dataclass(frozen=True)
class PtqResult:
    planner: Planner
    calibration: Calibration | None
    """None unless it came from real data or from the user."""
    refinement: RefinementFindings | None
    recipe: Recipe | None
    earlier_fallbacks: Fallbacks
    outputs: Spool | None
    """FP32's on the calibration set, if they were kept."""
    notes: tuple[str, ...]
    sparing_peaks: Callable[[], PtqResult] | None = None
    """Refines again, with thresholds that clip far less."""
    refit: Refit | None = None

    def own_noise(self) -> dict[str, float]:
        """Each layer's own error when it is quantized, as a share of its signal."""
        measured = self.refinement.noise if self.refinement else {}
        sites = self.planner.assigner.sites
        products = (node for each in sites.attention.values() for node in each.products)
        return {
            node.name: measured.get(node.name)
            or sum(
                input_noise(each.tensor.name, self.calibration) for each in sites.operands(node) if not each.is_weight
            )
            for node in (*sites.layers, *products)
        }


Refiner = Callable[[bool], tuple[dict[WeightEdit, np.ndarray], RefinementFindings]]
"""Given whether to spare rare peaks."""


def run_ptq(setup: Setup, output: PathLike | None) -> PtqResult:
    """`output` may hold an earlier compile whose calibration serves."""
    options, request, model, notes = setup.options, setup.request, setup.model, []
    blank = Plan(
        model=setup.source.digest,
        precision=setup.precision,
        opset=model.opset,
        outputs=tuple(options.outputs),
        pipeline=setup.pipeline,
        io_type=options.io_type,
        narrow_weights=options.narrow_weights,
        plugins=setup.plugins.kept,
        speedups=setup.speedups,
        profiles=setup.profiles,
        nodes={},
    )
    policy = Policy("O0") if setup.already_typed and request.policy == Policy() else request.policy
    sites = Sites(model, setup.precision, request.placement, options.granularity == "channel", setup.macs)
    resolve_pins(model, request.pins)  # a mistyped pin must not wait for the calibration
    if sites.is_on and sites.placement == "fastest":
        with setup.progress.stage("plan"):
            sites = fastest_sites(sites, setup.workload, setup.pricing, request)
    recipe = recipe_of(setup, sites.unprofitable)
    # A rewritten quantizer flips roundings, so only the source itself can be the reference of a model that has any.
    # The same holds for an NMS with fixed shapes, and a recording has none of the scores that a last step reads.
    picks = setup.pipeline and (setup.pipeline.bounds or setup.pipeline.inner_scores)
    samples, records = setup.data_split.calibration, setup.tolerance.enforced and not (has_quantizers(model) or picks)
    recording = Recording(samples.count) if samples and records else None
    with setup.progress.stage("load"):
        earlier = find_earlier(setup, recipe, output)
    calibration, refiner, refit = (
        (earlier.calibration, None, None) if earlier else _calibrated(setup, sites, policy, recording)
    )
    if earlier:
        notes.append("The calibration is that of the earlier compile of this model on this data.")
    elif samples and (problem := cuda_problem()):
        notes.append(problem)
    real = not samples.generated if samples else bool(calibration and calibration.ranges)
    if not real and setup.needs_proof:
        notes.append(
            "No real data was seen in calibration, so 16-bit types follow cautious rules. Give --data to measure them."
        )
    with setup.progress.stage("plan"):
        ranges = _with_stretched(setup, calibration.ranges) if calibration else {}
        analysis = GraphAnalysis(model, ranges, not real, setup.unsimulated)

    def result(edits: dict[WeightEdit, np.ndarray], refinement: RefinementFindings | None) -> PtqResult:
        thresholds = {name: scale * INT8_MAX for name, scale in calibration.scales.items()} if calibration else {}
        thresholds |= refinement.thresholds if refinement else {}
        with setup.progress.stage("plan"):
            with_factors = {edit.node for edit in edits if edit.role == "factors"}
            assigner = QdqAssigner(sites, thresholds, with_factors, request.dynamic)
            planner = Planner(analysis, blank.with_edits(edits), policy, request.pins, assigner)
        return PtqResult(
            planner,
            calibration if real else setup.stored,
            refinement,
            earlier.recipe if earlier else None if setup.stored else recipe,
            earlier.fallbacks if earlier else {},
            recording.spool if recording and recording.spool and recording.spool.nbytes else None,
            tuple(notes),
            refit=refit,
        )

    if earlier:
        return result(dict(zip(earlier.plan.edits, earlier.plan.edit_values, strict=True)), earlier.refinement)
    if refiner is None:
        return result({}, None)
    to = FORMATS[setup.precision]
    clips = not (to.is_floating or to.weights_only)
    return replace(result(*refiner(False)), sparing_peaks=(lambda: result(*refiner(True))) if clips else None)


def _calibrated(
    setup: Setup, sites: Sites, policy: Policy, recording: Recording | None
) -> tuple[Calibration | None, Refiner | None, Refit | None]:
    """Stored scales are kept. Where they came without ranges, as in a TensorRT cache, the samples add those."""
    options, model, stored, progress = setup.options, setup.model, setup.stored, setup.progress
    request = setup.request
    samples = None if stored and stored.ranges else setup.data_split.calibration
    calibrator, calibration, task = options.calibrator, stored, None
    collector = calibrator if isinstance(calibrator, Collector) else None
    if collector and stored:
        raise InputError("A collector and a stored calibration both give the scales. Drop one of them.")
    quantizes = not (has_quantizers(model) or request.dynamic) and not QUANTIZED.keys().isdisjoint(request.types)
    if samples:
        counted = (
            tensors_to_quantize(model, request.placement, request.pins, sites.attention.values()) if quantizes else []
        )
        if sites.is_on and sites.per_channel and not stored and calibrator in (None, "auto"):
            with progress.stage("load"):
                from trtamp.ptq.layer_inputs import Recorder  # these load Numba
                from trtamp.ptq.refine import RARE_PEAKS, Task, refine

            task = Task.of(sites, request.pins, policy.deny)
            recorder = Recorder(task.layers, task.shortcuts, samples.positions)
        calibration = collect(model, samples, counted, collector, progress, recorder.add if task else None, recording)
        if stored:
            calibration = calibration.replace(method=stored.method, scales=stored.scales)
    if calibration and quantizes and not CALIBRATED.isdisjoint(request.types):
        if calibration.method == "none" and not samples:
            raise InputError(
                "The calibration came from a 16-bit compile, and has no histograms. Run `trtamp calibrate`."
            )
        unclipped = (
            sites.is_on
            and FORMATS[setup.precision].is_floating
            and calibrator is None
            and calibration.method in ("none", "auto")
        )
        calibration = choose_scales(calibration, "max" if unclipped else calibrator, options.percentile, progress)
    if task is None:
        return calibration, None, None

    def refiner(sparing_peaks: bool) -> tuple[dict[WeightEdit, np.ndarray], RefinementFindings]:
        with progress.stage("refine", len(task.layers), "layer") as advance:
            refined = refine(replace(task, clipping=RARE_PEAKS) if sparing_peaks else task, recorder, advance)
        return refined.edits, refined.findings

    free = [each for each in task.layers if each.node not in task.lookups]
    if not (samples and free and task.format.weights_only):
        return calibration, refiner, None
    from trtamp.ptq.sequential import enough_of, round_sequentially

    enough = enough_of(samples, {each: recorder.rows_seen(each) for each in free})
    return calibration, refiner, partial(round_sequentially, model, {each.node.name for each in free}, enough, progress)


def _with_stretched(setup: Setup, ranges: Ranges) -> Ranges:
    """A sum along an axis grows with it, so the profiles' largest sizes count too."""
    feeds = [{name: each[None] for name, each in case.feed.items()} for case in setup.stretched if case.is_larger]
    for feed in feeds if ranges else ():
        more = observe(reference_model(setup.model), read_samples(feed, setup.model.inputs), list(ranges)).ranges
        ranges = {name: span.union(more.get(name, span)) for name, span in ranges.items()}
    return ranges
