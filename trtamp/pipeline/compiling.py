"""`trtamp.compile`: load, clean up, observe, plan, lower, verify and build."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtamp.comparison.tolerance import parse_tolerance
from trtamp.comparison.verifier import Verifier
from trtamp.data.profiles import check_profiles, parse_profiles, separate_dimensions
from trtamp.edits import cut_at
from trtamp.errors import BuildError, InputError, ToleranceError, TrtampError, listed
from trtamp.files import PathLike, Scratch
from trtamp.graph.exporter import save_model
from trtamp.graph.loading import ModelSource, load_model
from trtamp.graph.model import Model
from trtamp.graph.workload import count_multiply_adds
from trtamp.lowering.lower import lower
from trtamp.numerics import FP32, PRECISIONS, amp_cast
from trtamp.pipeline.building import deliver, describe, plugin_paths
from trtamp.pipeline.calibrating import stored_calibration
from trtamp.pipeline.evidence import calibration_for, gather_evidence
from trtamp.pipeline.options import CompileOptions
from trtamp.pipeline.preparing import Inputs, input_files, prepare, require_profiles, shape_values
from trtamp.plan import Decision, Plan
from trtamp.planning.facts import Facts
from trtamp.planning.planner import Planner, Widened
from trtamp.planning.validation import check_plan
from trtamp.progress import Progress
from trtamp.ranges import Calibration
from trtamp.reporting.folder import ENGINE, MODEL, Result, check_destination, seal
from trtamp.reporting.manifest import DataInfo, Manifest
from trtamp.runtime.building import BuildJob, EngineInfo, build_engine
from trtamp.runtime.targets import JETSON_OPSET, choose_target, is_jetson, require_types
from trtamp.search.ranking import local_harm
from trtamp.search.refusals import widen_refused
from trtamp.search.widening import Outcome, widen_to_tolerance
from trtamp.simulation.widening import widen

PRECISION_STAMP = "trtamp.precision"
"""The key in a model's metadata that says trtamp has typed it."""


def compile(
    model: ModelSource, output: PathLike | None = None, *, progress: bool | Progress = False, **options: Any
) -> Result:
    """Make a verified TensorRT engine from an FP32 ONNX model. `options` are the fields of `CompileOptions`.

    With `output`, the result is saved there. If it is out of tolerance or cannot be built, the error's `result` holds
    what was made, and that is saved to `output`.failed instead.
    """
    chosen = CompileOptions(**options)
    inputs = input_files(
        model, chosen.data, chosen.eval_data, chosen.labels, *chosen.ort_libraries, *chosen.plugin_libraries
    )
    if output is not None:
        check_destination(output, inputs)
    return deliver(_Compilation(model, chosen, inputs, Progress.of(progress)).run, output)


class _Compilation:
    def __init__(
        self, origin: ModelSource, options: CompileOptions, files: tuple[Path, ...], progress: Progress
    ) -> None:
        self.origin, self.options, self.files, self.progress = origin, options, files, progress
        self.notes: list[str] = []
        self.calibration: Calibration | None = None
        self._last_lowered: tuple[Plan, Model] | None = None
        self.replay = Plan.load(options.plan) if isinstance(options.plan, str | os.PathLike) else options.plan
        replay = self.replay
        self.precision = replay.precision if replay else options.precision or "fp16"
        if options.precision not in (None, self.precision):
            raise InputError(
                f"The plan is for {self.precision}, not {options.precision}. Drop --precision, or edit the plan."
            )
        self.types = {self.precision, *(each.type for each in replay.nodes.values())} if replay else options.types
        self.target = choose_target(options.backend, options.gpus) if options.engine else None
        require_types(self.target.capabilities if self.target and self.target.chosen else options.gpus, self.types)
        with progress.stage("load"):
            self.source = load_model(origin, options.ort_libraries)
        if replay and replay.model != self.source.digest:
            raise InputError(
                "The plan is stale: it was made for another model, or an earlier state of this one. Compile without "
                "--plan."
            )
        self.stored = None if options.calibration is None else stored_calibration(options.calibration, self.source)
        self.outputs = replay.outputs if replay else tuple(options.outputs)
        if self.outputs:
            cut_at(self.source, self.outputs)
        self.tolerance = parse_tolerance(options.tolerance, self.precision, [each.name for each in self.source.outputs])
        options.policy.check({node.kind for node in self.source.nodes()})

    def run(self) -> Result:
        options, progress = self.options, self.progress
        inputs = Inputs(self.source)
        given = parse_profiles(options.shapes, self.source.inputs) or list(self.replay.profiles if self.replay else ())
        check_profiles(given, self.source.inputs)
        with progress.stage("read data"):
            self.evidence = gather_evidence(options, inputs, self.stored, self.tolerance, given, "int8" in self.types)
            self.profiles = inputs.profiles(given, self.evidence.shapes(self.stored), self.evidence.verifying)
        if self.target:
            require_profiles(self.source, self.profiles)
        feed_shapes = [shapes for samples in self.evidence.real for shapes in samples.feed_shapes]
        if renamed := separate_dimensions(self.source.inputs, self.profiles, feed_shapes):
            self.notes.append(
                f"Input dimensions named {listed(renamed)} differ in size, so they now have names of their own."
            )
        with progress.stage("clean up"):
            self.model = self._prepared()
        self.planner = None if self.replay else self._planner()
        self.verifier = None
        if verifying := self.evidence.verifying:
            evidence = self.evidence
            self.verifier = Verifier(self.source, verifying, evidence.origin, self.tolerance, evidence.labels, progress)
        with progress.stage("plan"):
            feed = verifying and {name: amp_cast(array, FP32) for name, array in verifying.one().items()}
            self.work = count_multiply_adds(widen(self.model, rounding=False), feed or None)
        return self._finished()

    def _prepared(self) -> Model:
        """A BatchNormalization that is pinned by its operator, or listed in a plan, is not folded."""
        options, replay = self.options, self.replay
        self.already_typed = any(
            (entry.key, entry.value) == (PRECISION_STAMP, self.precision) for entry in self.source.header.metadata_props
        )
        if self.already_typed:
            return self.source.copy()
        nodes = self.source.nodes()
        spare = {node.name for pin in options.pins if pin.option == "--keep-op" for node in pin.select(nodes)}
        newest = JETSON_OPSET if is_jetson(options.gpus) else None
        if replay and newest and replay.opset > newest:
            raise InputError(
                f"The plan is for opset {replay.opset}, which that GPU's TensorRT lacks. Compile without --plan."
            )
        model, notes = prepare(
            self.source, self.types, replay.nodes if replay else spare, replay.opset if replay else newest
        )
        self.notes += notes
        return model

    def _planner(self) -> Planner:
        options, evidence = self.options, self.evidence
        self.calibration = calibration_for(
            self.model, evidence, self.stored, options, "int8" in self.types, self.progress
        )
        calibration = self.calibration
        real = bool(calibration and calibration.ranges) and not (evidence.observed and evidence.observed.generated)
        blank = Plan(
            model=self.source.digest,
            precision=self.precision,
            opset=self.model.opset,
            outputs=self.outputs,
            io_type=options.io_type,
            narrow_weights=options.narrow_weights,
            profiles=tuple(self.profiles),
            nodes={},
        )
        policy = options.policy
        if self.already_typed and options.level is None and not options.op_lists:
            policy = type(policy)("O0")
        if not real and self.precision != "fp32":
            self.notes.append(
                "No real data was seen, so 16-bit types follow cautious rules. Give --data to verify them."
            )
            self.calibration = self.stored
        with self.progress.stage("plan"):
            facts = Facts(self.model, calibration.ranges if calibration else {}, cautious=not real)
            scales = calibration.scales if calibration else {}
            return Planner(facts, blank, policy, options.pins, scales, per_channel=options.granularity == "channel")

    def _lowered(self, plan: Plan) -> Model:
        if self._last_lowered is None or self._last_lowered[0] is not plan:
            self._last_lowered = None  # its weights are freed first
            with self.progress.stage("lower"):
                self._last_lowered = plan, lower(self.model, plan)
        return self._last_lowered[1]

    def _settled(self, widened: Widened) -> Outcome:
        verifier = self.verifier
        if self.planner is None:
            assert self.replay is not None
            plan = self.replay.replace(profiles=tuple(self.profiles))
            check_plan(plan, Facts(self.model, {}))
            return Outcome(plan, verifier.judge(self._lowered(plan)) if verifier else None, {})
        if verifier is None:
            return Outcome(self.planner.plan(widened), None, widened)
        return widen_to_tolerance(
            self.planner,
            widened,
            lambda plan: verifier.judge(self._lowered(plan)),
            lambda: local_harm(self.model, self.calibration) if self.calibration else {},
        )

    def _finished(self) -> Result:
        """Settle on a plan and build it. A node that TensorRT refuses is widened, and the plan settled again."""
        refused: dict[str, Decision] = {}
        while True:
            outcome, scratch = self._settled(refused), Scratch()
            typed = self._lowered(outcome.plan)
            _stamp(typed, self.precision)
            with self.progress.stage("write"):
                save_model(typed, scratch.path / MODEL)
            failure: TrtampError | None = self._shortfall(outcome)
            engine = None
            if self.target and not failure:
                try:
                    engine = self._built(typed, scratch)
                except BuildError as error:
                    failure = error
                    if self.planner and (more := widen_refused(error, typed, outcome.plan, self.planner, refused)):
                        refused |= more
                        continue
            result = seal(
                scratch, self._manifest(typed, outcome, engine, failure), outcome.plan, self.calibration, self.files
            )
            if failure:
                failure.result = result
                raise failure
            return result

    def _built(self, typed: Model, scratch: Scratch) -> EngineInfo:
        assert self.target is not None
        values = shape_values(self.source, self.evidence.real)
        job = BuildJob(self.target, self.profiles, values, plugin_paths(self.options.plugin_libraries))
        with self.progress.stage("build") as advance:
            return build_engine(typed, scratch.path / MODEL, scratch.path / ENGINE, job, advance)

    def _shortfall(self, outcome: Outcome) -> ToleranceError | None:
        if outcome.verification and outcome.verification.passed is False:
            limited = self.planner and (self.planner.pinned or self.options.io_type)
            context = "With the plan as given" if self.replay else "Even with every node that is not pinned in FP32"
            advice = (
                "Widen some of its nodes"
                if self.replay
                else "Drop a pin or --io-type"
                if limited
                else "Check the model"
            )
            failures = "; ".join(outcome.verification.failures[:3])
            return ToleranceError(
                f"{context}, the result is out of tolerance: {failures}. {advice}, or loosen --tolerance."
            )
        shares = _shares(outcome.plan, self.work)
        for kind, least in self.options.shares.items():
            if shares.get(kind, 0) < least - 1e-9:
                return ToleranceError(
                    f"Only {shares.get(kind, 0):.1%} of the multiply-adds are {kind}, and --require asks for "
                    f"{least:.1%}. "
                    "The report gives each layer's reason. Loosen --tolerance, drop a pin, or require less."
                )
        return None

    def _manifest(
        self, typed: Model, outcome: Outcome, engine: EngineInfo | None, failure: Exception | None
    ) -> Manifest:
        plan, calibration, notes = outcome.plan, self.calibration, list(self.notes)
        types = Counter(decision.type for decision in plan.nodes.values())
        shares = _shares(plan, self.work)
        share = shares.get(self.precision, 0) if shares else float(bool(types[self.precision]))
        if share < 0.5 and not failure and not self.already_typed:
            reasons = Counter(
                each.reason
                for name, each in plan.nodes.items()
                if each.type != self.precision and (name in self.work or not self.work)
            )
            cause = f" The commonest reason: {reasons.most_common(1)[0][0]}." if reasons else ""
            notes.append(
                f"{self.precision} was asked for, and {f'only {share:.0%}' if share else 'none'} of the work has "
                f"that type.{cause}"
            )
        notes += dict.fromkeys(each.reason for each in outcome.widened.values() if each.reason.startswith("TensorRT"))
        data = calibration and DataInfo(
            fingerprints=calibration.data,
            samples=calibration.samples,
            calibrator=calibration.method if calibration.scales else None,
        )
        return describe(self.origin, self.source, typed, self.profiles, engine, failure, self.progress).replace(
            precision=self.precision,
            calibration=data,
            node_types={kind: types[kind] for kind in reversed(PRECISIONS) if types[kind]},
            multiply_adds=shares,
            widened=tuple(name for name in plan.nodes if name in outcome.widened),
            verification=outcome.verification,
            notes=tuple(notes),
        )


def _shares(plan: Plan, work: Mapping[str, float]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for name, count in work.items():
        if name in plan.nodes:
            totals[plan.nodes[name].type] += count  # type: ignore[assignment]
    return {kind: totals[kind] / totals.total() for kind in reversed(PRECISIONS) if totals[kind]}


def _stamp(typed: Model, precision: str) -> None:
    entries = typed.header.metadata_props
    (
        next((each for each in entries if each.key == PRECISION_STAMP), None) or entries.add(key=PRECISION_STAMP)
    ).value = precision
