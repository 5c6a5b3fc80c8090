"""Everything that a compile settles before it plans: the target, the model, the data and the shapes."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.manifest import Batching
from trtamp.artifacts.pipeline import Pipeline
from trtamp.artifacts.plan import Plan
from trtamp.artifacts.shapes import Profile, SeenShapes, ShapeValues, size_ranges
from trtamp.compiler.build import parser_of
from trtamp.compiler.data_split import DataSplit, split_data
from trtamp.compiler.evidence import require_data, require_enough, was_verified
from trtamp.compiler.pipeline_stage import assembled
from trtamp.compiler.plugins import Plugins, find_plugins
from trtamp.compiler.refusals import refuse_early
from trtamp.compiler.request import Request
from trtamp.compiler.speed_stage import Workload, with_less_work
from trtamp.data.profiles import check_profiles, parse_profiles, require_profiles, separate_dimensions, shape_values
from trtamp.errors import InputError, listed
from trtamp.graph.load import ModelSource, load_model
from trtamp.graph.macs import count_macs
from trtamp.graph.model import Model
from trtamp.graph.pipeline_stamp import with_inner_scores
from trtamp.graph.subgraph import cut_at
from trtamp.graph.type_counts import has_quantizers
from trtamp.numerics import BF16, CALIBRATED, DTYPES, FORMATS, FP32, QUANTIZED, Precision, amp_cast
from trtamp.options import CompileOptions
from trtamp.passes.context import Context
from trtamp.passes.speedups import SPEEDUPS_STAMP
from trtamp.passes.standard import prepare_graph
from trtamp.pipeline.calibrations import for_the_pipeline
from trtamp.planning.policy import Policy
from trtamp.progress import Progress
from trtamp.ptq.stored import stored_calibration
from trtamp.runtime.builder import BuildJob
from trtamp.runtime.targets import Target, choose_target, newest_opset, require_types
from trtamp.speed.gpus import estimated_for
from trtamp.speed.pricing import Pricing
from trtamp.verification.batching import examine_batching
from trtamp.verification.emulate import reference_model, simulated_outputs, unsimulated_nodes
from trtamp.verification.input_probe import InputProbe
from trtamp.verification.stretching import Stretched, stretch
from trtamp.verification.tolerance import Tolerance, parse_tolerance

PRECISION_STAMP = "trtamp.precision"
"""The key in a model's metadata that says trtamp has typed it."""


@dataclass(frozen=True)
class Setup:
    origin: ModelSource
    request: Request
    replay: Plan | None
    precision: Precision
    types: Collection[Precision]
    needs_proof: bool
    """False if no type changes, or the plan has been verified before."""
    build_job: BuildJob | None
    plugins: Plugins
    source: Model
    pipeline: Pipeline | None
    """What `source` has had added."""
    model: Model
    """The prepared graph that plans are for."""
    speedups: tuple[str, ...]
    workload: Workload
    already_typed: bool
    stored: Calibration | None
    tolerance: Tolerance
    data_split: DataSplit
    profiles: tuple[Profile, ...]
    shape_values: Mapping[str, ShapeValues]
    stretched: Sequence[Stretched]
    batching: Batching | None
    macs: Mapping[str, float]
    """By node."""
    notes: tuple[str, ...]
    progress: Progress

    @property
    def options(self) -> CompileOptions:
        return self.request.options

    @property
    def target(self) -> Target | None:
        return self.build_job.target if self.build_job else None

    @cached_property
    def pricing(self) -> Pricing:
        return self.workload.pricing(self.model)

    @cached_property
    def unsimulated(self) -> frozenset[str]:
        """The nodes that must keep their source types."""
        return unsimulated_nodes(self.model) if self.tolerance.enforced else frozenset()


def set_up(origin: ModelSource, request: Request, progress: Progress) -> Setup:
    """The checks that cost least come first."""
    options = request.options
    replay = Plan.load(options.plan) if isinstance(options.plan, str | os.PathLike) else options.plan
    precision = replay.precision if replay else request.narrowest
    if options.precision not in (None, precision):
        raise InputError(f"The plan is for {precision}, not {options.precision}. Drop --precision, or edit the plan.")
    types = replay.types if replay else request.types
    target = choose_target(options.backend, request.gpus, request.settings) if options.engine else None
    require_types(target.capabilities if target and target.chosen else request.gpus, types)
    plugins = find_plugins(options, options.plugins or bool(replay and replay.plugins), target, progress)
    with progress.stage("load"):
        source, stored = _loaded(origin, request, replay, types)
    assembly, reading = assembled(source, options, replay, target, progress)
    source, stored = assembly.reference(), stored and for_the_pipeline(stored, assembly.pipeline)
    tolerance = parse_tolerance(options, precision, simulated_outputs(with_inner_scores(source)))
    notes = [*plugins.notes, *(target.notes if target else ()), *_caveats(source)]
    typed = source.metadata.get(PRECISION_STAMP) == precision
    given = parse_profiles(options.shapes, source.inputs) or list(replay.profiles if replay else ())
    check_profiles(given, source.inputs)
    needs_proof = _needs_proof(request, replay and replay.replace(profiles=tuple(given)), typed)
    require_data(options, tolerance, needs_proof)
    if options.save_reference and (source.opaque or BF16 in (each.dtype for each in (*source.inputs, *source.outputs))):
        raise InputError(
            "--save-reference needs a model that can be simulated, with no BF16 inputs or outputs. Drop it."
        )
    with progress.stage("read data"):
        inputs = InputProbe(source, options)
        quantizes = not QUANTIZED.keys().isdisjoint(types) and not has_quantizers(source)
        data_split = split_data(reading, inputs, stored, tolerance, given, quantizes)
        if data_split.real and needs_proof and tolerance.has_default_checks:
            require_enough(data_split)
    assembly, unsized = assembly.sized(data_split.real, tolerance.enforced, progress)
    with progress.stage("read data"):
        bounded = assembly.for_the_engine()
        # TensorRT-RTX stores each profile's kernels, and fits them to a call's shapes only when it runs.
        smallest = FORMATS[precision].weights_only and target is not None and target.backend == "rtx"
        given = given or inputs.decoder_profiles(options.context, fewest=smallest)
        profiles = inputs.profiles(given, data_split.shapes(stored), data_split.validation)
        batching = examine_batching(bounded, data_split.validation or inputs.generate(profiles))
        stretched, unrun = (
            _stretched(inputs, data_split, profiles, bool(given), batching) if tolerance.enforced else ([], [])
        )
        notes += [*unsized, *unrun]
        del inputs  # and its session
    if target:
        require_profiles(source, profiles)
    if renamed := separate_dimensions(
        bounded.inputs, profiles, [s for each in data_split.real for s in each.feed_shapes]
    ):
        notes.append(f"Input dimensions named {listed(renamed)} differ in size, so they now have names of their own.")
    with progress.stage("clean up"):
        context = _context(bounded, request, replay, target, plugins.kept, profiles, data_split.shapes(stored))
        model, more = (bounded.copy(), []) if typed else prepare_graph(bounded, context)
    values = shape_values(source, data_split.real)
    job = BuildJob(target, profiles, values) if target else None
    refuse_early(model, context.rewritten, job, options, progress)
    workload, speedups = Workload(*estimated_for(options, target, types), profiles, values), context.speedups
    with progress.stage("plan"):
        if not (replay or typed):
            model, speedups = with_less_work(model, request, workload, stored.scales if stored else None)
        sample = next((each.one() for each in (data_split.validation, data_split.calibration) if each), None)
        feed = sample and {name: amp_cast(array, FP32) for name, array in sample.items()}
        macs = count_macs(reference_model(model), feed)
    return Setup(
        origin=origin,
        request=request,
        replay=replay,
        precision=precision,
        types=types,
        needs_proof=needs_proof,
        stretched=stretched,
        batching=batching,
        build_job=job,
        plugins=plugins,
        source=source,
        pipeline=assembly.pipeline,
        model=model,
        speedups=tuple(speedups),
        workload=workload,
        already_typed=typed,
        stored=stored,
        tolerance=tolerance,
        data_split=data_split,
        profiles=tuple(profiles),
        shape_values=values,
        macs=macs,
        notes=(*notes, *more),
        progress=progress,
    )


def _needs_proof(request: Request, replay: Plan | None, already_typed: bool) -> bool:
    options = request.options
    if replay:
        narrows = replay.types != {"fp32"} or replay.io_type not in (None, "fp32")
        return narrows and not was_verified(replay, options.plan)
    policy = request.policy
    as_it_is = (policy.level == "O0" and request.narrowest in DTYPES) or (already_typed and policy == Policy())
    asked = {options.io_type or "fp32", *(pin.type for pin in request.pins), "fp32" if as_it_is else request.narrowest}
    return asked != {"fp32"}


def _stretched(
    inputs: InputProbe, data: DataSplit, profiles: Sequence[Profile], given: bool, batching: Batching | None
) -> tuple[list[Stretched], list[str]]:
    if not (data.real and data.validation):
        return [], []
    # Across a batch, a sum grows as it does along any other axis.
    return stretch(
        inputs, data.validation, profiles, given, rows_meet=bool(batching and batching.mixing and data.validation.joins)
    )


def _loaded(
    origin: ModelSource, request: Request, replay: Plan | None, types: Collection[Precision]
) -> tuple[Model, Calibration | None]:
    options = request.options
    source = load_model(origin, options.ort_libraries)
    if replay and replay.model != source.digest:
        raise InputError(
            "The plan is stale: it was made for another model, or an earlier state of this one. Compile without --plan."
        )
    stored = None if options.calibration is None else stored_calibration(options.calibration, source)
    if outputs := replay.outputs if replay else options.outputs:
        cut_at(source, outputs)
    needs_scales = not (replay or request.dynamic or has_quantizers(source) or CALIBRATED.isdisjoint(types))
    if needs_scales and options.data is None and stored is None:
        raise InputError(
            "Activations' scales come only from real inputs. Give --data with a few hundred samples, or a stored "
            "--calibration, or use --calibrator dynamic."
        )
    request.policy.check({node.kind for node in source.nodes()})
    return source, stored


def _caveats(source: Model) -> list[str]:
    notes = []
    if doubles := [node.name for node in source.nodes() if any(each.dtype == "float64" for each in node.outputs)]:
        notes.append(
            f"{listed(doubles, 3)} stay in FP64, which is never narrowed. TensorRT has no FP64 and runs them in FP32."
        )
    if opaque := sorted(source.opaque.intersection(node.kind for node in source.nodes())):
        notes.append(
            f"ONNX Runtime has no {listed(opaque)}, so nothing from there on is calibrated or verified, and it "
            "keeps its types. Give --ort-library to change that."
        )
    return notes


def _context(
    source: Model,
    request: Request,
    replay: Plan | None,
    target: Target | None,
    plugins: bool,
    profiles: Sequence[Profile],
    seen: SeenShapes,
) -> Context:
    """A BatchNormalization or Einsum that is pinned by its operator, or listed in a plan, stays what it is."""
    newest = newest_opset(target, request.gpus)
    if replay and newest and replay.opset > newest:
        raise InputError(
            f"The plan is for opset {replay.opset}, which the target's TensorRT lacks. Compile without --plan."
        )
    if replay:
        return replace(Context.replaying(replay.replace(profiles=tuple(profiles)), seen), keep_plugins=plugins)
    spare = {node.name for pin in request.pins if pin.option == "--keep-op" for node in pin.select(source.nodes())}
    if QUANTIZED.keys().isdisjoint(request.types) or "Einsum" in request.policy.deny:
        spare |= {node.name for node in source.nodes() if node.kind == "Einsum"}
    parser = parser_of(target, request.gpus, request.options.backend)
    return Context(request.types, spare, newest, plugins, parser, sizes=size_ranges(profiles, seen))


def stamped(typed: Model, plan: Plan) -> Model:
    for key, value in ((PRECISION_STAMP, plan.precision), (SPEEDUPS_STAMP, " ".join(plan.speedups))):
        if value:
            typed.set_metadata(key, value)
    return typed
