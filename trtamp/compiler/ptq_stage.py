"""From a prepared model and its data to a planner: observe, choose scales, refine."""

from __future__ import annotations

from dataclasses import dataclass

from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.manifest import Recipe
from trtamp.artifacts.plan import Plan
from trtamp.artifacts.refinement import RefinementFindings
from trtamp.compiler.cache import find_earlier, recipe_of
from trtamp.compiler.early_exit import OBSERVED, first_look, has_ample_room, is_worth_screening
from trtamp.compiler.search.sensitivity import input_noise
from trtamp.compiler.setup import Setup
from trtamp.errors import InputError
from trtamp.files import PathLike
from trtamp.graph.pins import resolve_pins
from trtamp.graph.type_counts import has_quantizers
from trtamp.numerics import CALIBRATED, FORMATS, INT8_MAX, QUANTIZED
from trtamp.planning.analysis import GraphAnalysis
from trtamp.planning.planner import Fallbacks, Planner
from trtamp.planning.policy import Policy
from trtamp.planning.qdq.assign import QdqAssigner
from trtamp.planning.qdq.sites import Sites, tensors_to_quantize
from trtamp.ptq.collect import choose_scales, collect
from trtamp.ptq.observe import Collector


@dataclass(frozen=True)
class PtqResult:
    planner: Planner
    calibration: Calibration | None
    """None unless it came from real data or from the user."""
    refinement: RefinementFindings | None
    recipe: Recipe | None
    earlier_fallbacks: Fallbacks
    notes: tuple[str, ...]

    def own_noise(self) -> dict[str, float]:
        """Each layer's own error when it is quantized, as a share of its signal."""
        measured = self.refinement.noise if self.refinement else {}
        layers = self.planner.assigner.sites.layers
        return {
            node.name: measured.get(node.name) or input_noise(each, self.calibration) for node, each in layers.items()
        }


def run_ptq(setup: Setup, output: PathLike | None) -> PtqResult:
    """`output` may hold an earlier compile whose calibration serves."""
    options, request, model, notes = setup.options, setup.request, setup.model, []
    blank = Plan(
        model=setup.source.digest,
        precision=setup.precision,
        opset=model.opset,
        outputs=tuple(options.outputs),
        io_type=options.io_type,
        narrow_weights=options.narrow_weights,
        plugins=setup.plugins.kept,
        profiles=setup.profiles,
        nodes={},
    )
    policy = Policy("O0") if setup.already_typed and request.policy == Policy() else request.policy
    sites = Sites(model, setup.precision, options.placement, options.granularity == "channel", setup.macs)
    resolve_pins(model, request.pins)  # a mistyped pin must not wait for the calibration
    recipe, calibration = recipe_of(setup), setup.stored
    with setup.progress.stage("load"):
        earlier = find_earlier(setup, recipe, output)
    if earlier:
        recipe, calibration, refinement = earlier.recipe, earlier.calibration, earlier.refinement
        blank = blank.replace(
            **{name: getattr(earlier.plan, name) for name in ("edits", "edit_values", "edits_digest")}
        )
        notes.append("The calibration is that of the earlier compile of this model on this data.")
    else:
        recipe = None if setup.stored else recipe
        calibration, refinement, blank = _calibrated(setup, sites, policy, blank)
    thresholds = {name: scale * INT8_MAX for name, scale in calibration.scales.items()} if calibration else {}
    thresholds |= refinement.thresholds if refinement else {}
    samples = setup.data_split.calibration
    real = not samples.generated if samples else bool(calibration and calibration.ranges)
    if not real and setup.precision != "fp32":
        notes.append(
            "No real data was seen in calibration, so 16-bit types follow cautious rules. Give --data to measure them."
        )
    with setup.progress.stage("plan"):
        analysis = GraphAnalysis(model, calibration.ranges if calibration else {}, cautious=not real)
        with_factors = {edit.node for edit in blank.edits if edit.role == "factors"}
        quantization = QdqAssigner(sites, thresholds, with_factors, request.dynamic)
        planner = Planner(analysis, blank, policy, request.pins, quantization)
    return PtqResult(
        planner,
        calibration if real else setup.stored,
        refinement,
        recipe,
        earlier.fallbacks if earlier else {},
        tuple(notes),
    )


def _calibrated(
    setup: Setup, sites: Sites, policy: Policy, blank: Plan
) -> tuple[Calibration | None, RefinementFindings | None, Plan]:
    """Stored scales are kept. Where they came without ranges, as in a TensorRT cache, the samples add those."""
    options, model, stored, progress = setup.options, setup.model, setup.stored, setup.progress
    request = setup.request
    samples = None if stored and stored.ranges else setup.data_split.calibration
    calibrator, calibration, task = options.calibrator, stored, None
    collector = calibrator if isinstance(calibrator, Collector) else None
    if collector and stored:
        raise InputError("A collector and a stored calibration both give the scales. Drop one of them.")
    quantizes = not (has_quantizers(model) or request.dynamic) and not QUANTIZED.keys().isdisjoint(request.types)
    if samples and not (quantizes or stored) and is_worth_screening(samples, sum(setup.macs.values())):
        calibration = collect(model, first_look(samples, max(OBSERVED, samples.count // 12)), [], None, progress)
        if has_ample_room(calibration.ranges):
            return calibration, None, blank
    if samples:
        counted = tensors_to_quantize(model, options.placement, request.pins) if quantizes else []
        if sites.is_on and sites.per_channel and not stored and calibrator in (None, "auto"):
            with progress.stage("load"):
                from trtamp.ptq.layer_inputs import Recorder  # these load Numba
                from trtamp.ptq.refine import Task, refine

            task = Task.of(sites, request.pins, policy.deny)
            recorder = Recorder(task.layers, task.shortcuts, samples.positions)
        calibration = collect(model, samples, counted, collector, progress, recorder.add if task else None)
        if stored:
            calibration = calibration.replace(method=stored.method, scales=stored.scales)
    if calibration and quantizes and not CALIBRATED.isdisjoint(request.types):
        if calibration.method == "none" and not samples:
            raise InputError(
                "The calibration came from a 16-bit compile, and has no histograms. Run `trtamp calibrate`."
            )
        unclipped = (
            sites.is_on
            and FORMATS[blank.precision].is_floating
            and calibrator is None
            and calibration.method in ("none", "auto")
        )
        calibration = choose_scales(calibration, "max" if unclipped else calibrator, options.percentile, progress)
    if task is None:
        return calibration, None, blank
    with progress.stage("refine", len(task.layers), "layer") as advance:
        refined = refine(task, recorder, advance)
    return calibration, refined.findings, blank.with_edits(refined.edits)
