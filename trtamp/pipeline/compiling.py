"""`trtamp.compile`: load, clean up, observe, plan, lower, verify and build."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from trtamp.comparison.tolerance import parse_tolerance
from trtamp.data.profiles import check_profiles, parse_profiles, separate_dimensions
from trtamp.edits import cut_at
from trtamp.errors import BuildError, InputError, TrtampError, listed
from trtamp.files import PathLike, Scratch
from trtamp.graph.census import has_quantizers
from trtamp.graph.exporter import save_model
from trtamp.graph.loading import ModelSource, load_model
from trtamp.graph.model import Model
from trtamp.graph.plugin_ops import plugin_nodes
from trtamp.graph.workload import count_multiply_adds
from trtamp.numerics import EIGHT_BIT, FP32, QUANTIZED, amp_cast
from trtamp.pipeline.building import deliver, describe, plugin_paths
from trtamp.pipeline.calibrating import stored_calibration
from trtamp.pipeline.deciding import Decider, make_decider
from trtamp.pipeline.evidence import gather_evidence
from trtamp.pipeline.judging import Court
from trtamp.pipeline.options import CompileOptions
from trtamp.pipeline.plugging import Plugins
from trtamp.pipeline.preparing import Inputs, input_files, prepare, require_profiles, shape_values
from trtamp.pipeline.verdicts import findings, shortfall
from trtamp.plan import Decision, Plan
from trtamp.planning.facts import Facts
from trtamp.planning.policy import Policy
from trtamp.planning.validation import check_plan
from trtamp.progress import Progress
from trtamp.ranges import Calibration
from trtamp.reporting.folder import CALIBRATION, ENGINE, MODEL, Result, check_destination, seal
from trtamp.runtime.building import BuildJob, EngineInfo, build_engine
from trtamp.runtime.targets import JETSON_OPSET, choose_target, is_jetson, require_types
from trtamp.search.refusals import widen_refused, widen_unconfirmed
from trtamp.search.widening import Outcome, Search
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
    files = input_files(
        model, chosen.data, chosen.eval_data, chosen.labels, *chosen.ort_libraries, *chosen.plugin_libraries
    )
    if output is not None:
        check_destination(output, files)
    return deliver(_Compilation(model, chosen, files, Progress.of(progress)).run, output)


class _Compilation:
    """Each step reads what the ones before it have set."""

    def __init__(
        self, origin: ModelSource, options: CompileOptions, files: tuple[Path, ...], progress: Progress
    ) -> None:
        self.origin, self.options, self.files, self.progress = origin, options, files, progress
        self.notes: list[str] = []
        self.replay = replay = Plan.load(options.plan) if isinstance(options.plan, str | os.PathLike) else options.plan
        self.precision = replay.precision if replay else options.precision or "fp16"
        if options.precision not in (None, self.precision):
            raise InputError(
                f"The plan is for {self.precision}, not {options.precision}. Drop --precision, or edit the plan."
            )
        self.types = {self.precision, *(each.type for each in replay.nodes.values())} if replay else options.types
        self.libraries = plugin_paths(options.plugin_libraries)
        self.target = choose_target(options.backend, options.gpus) if options.engine else None
        require_types(self.target.capabilities if self.target and self.target.chosen else options.gpus, self.types)
        wanted = options.plugins or bool(replay and replay.plugins)
        self.plugins = Plugins(wanted, options.include, self.target, options.backend, progress)
        self.notes += self.plugins.notes

    def run(self) -> Result:
        with self.progress.stage("load"):
            self._load()
        with self.progress.stage("read data"):
            self._read_data()
        with self.progress.stage("clean up"):
            self.model = self.source.copy() if self.already_typed else self._prepared()
        with self.progress.stage("plan"):
            sample = next((each.one() for each in (self.evidence.verifying, self.evidence.observed) if each), None)
            feed = sample and {name: amp_cast(array, FP32) for name, array in sample.items()}
            self.work = count_multiply_adds(widen(self.model, rounding=False), feed)
        self.decider = None if self.replay else self._decider()
        return self._finished(Court(self.source, self.model, self.evidence, self.tolerance, self.progress))

    def _load(self) -> None:
        options, replay = self.options, self.replay
        self.source = source = load_model(self.origin, options.ort_libraries)
        if replay and replay.model != source.digest:
            raise InputError(
                "The plan is stale: it was made for another model, or an earlier state of this one. Compile without "
                "--plan."
            )
        self.stored = None if options.calibration is None else stored_calibration(options.calibration, source)
        self.outputs = replay.outputs if replay else tuple(options.outputs)
        if self.outputs:
            cut_at(source, self.outputs)
        needs_scales = not (replay or options.dynamic or has_quantizers(source) or EIGHT_BIT.isdisjoint(self.types))
        if needs_scales and options.data is None and self.stored is None:
            raise InputError(
                "8-bit scales come only from real inputs. Give --data with a few hundred samples, or a stored "
                "--calibration, or use --calibrator dynamic."
            )
        self.already_typed = any(
            (each.key, each.value) == (PRECISION_STAMP, self.precision) for each in source.header.metadata_props
        )
        judged = widen(source, rounding=False) if source.opaque else source
        self.tolerance = parse_tolerance(options.tolerance, self.precision, [each.name for each in judged.outputs])
        options.policy.check({node.kind for node in source.nodes()})
        if doubles := [node.name for node in source.nodes() if any(each.dtype == "float64" for each in node.outputs)]:
            self.notes.append(
                f"{listed(doubles, 3)} stay in FP64, which is never narrowed. TensorRT has no FP64 and runs them in "
                "FP32."
            )
        if opaque := sorted(source.opaque.intersection(node.kind for node in source.nodes())):
            self.notes.append(
                f"ONNX Runtime has no {listed(opaque)}, so nothing from there on is calibrated or verified."
            )

    def _read_data(self) -> None:
        variables, inputs = self.source.inputs, Inputs(self.source, self.options.decoding)
        given = parse_profiles(self.options.shapes, variables) or list(self.replay.profiles if self.replay else ())
        check_profiles(given, variables)
        quantizes = not QUANTIZED.keys().isdisjoint(self.types) and not has_quantizers(self.source)
        self.evidence = evidence = gather_evidence(self.options, inputs, self.stored, self.tolerance, given, quantizes)
        self.profiles = inputs.profiles(given, evidence.shapes(self.stored), evidence.verifying)
        if self.target:
            require_profiles(self.source, self.profiles)
        if renamed := separate_dimensions(
            variables, self.profiles, [shapes for each in evidence.real for shapes in each.feed_shapes]
        ):
            self.notes.append(
                f"Input dimensions named {listed(renamed)} differ in size, so they now have names of their own."
            )

    def _prepared(self) -> Model:
        """A BatchNormalization that is pinned by its operator, or listed in a plan, is not folded."""
        options, replay, nodes = self.options, self.replay, self.source.nodes()
        spare = {node.name for pin in options.pins if pin.option == "--keep-op" for node in pin.select(nodes)}
        newest = JETSON_OPSET if is_jetson(options.gpus) else None
        if replay and newest and replay.opset > newest:
            raise InputError(
                f"The plan is for opset {replay.opset}, which that GPU's TensorRT lacks. Compile without --plan."
            )
        model, notes = prepare(
            self.source,
            self.types,
            replay.nodes if replay else spare,
            replay.opset if replay else newest,
            self.plugins.kept,
        )
        self.notes += notes
        return model

    def _decider(self) -> Decider:
        options = self.options
        blank = Plan(
            model=self.source.digest,
            precision=self.precision,
            opset=self.model.opset,
            outputs=self.outputs,
            io_type=options.io_type,
            narrow_weights=options.narrow_weights,
            plugins=self.plugins.kept,
            profiles=tuple(self.profiles),
            nodes={},
        )
        policy = Policy("O0") if self.already_typed and options.policy == Policy() else options.policy
        decider = make_decider(
            self.model, blank, policy, options, self.evidence.observed, self.stored, self.work, self.progress
        )
        if decider.planner.facts.cautious and self.precision != "fp32":
            self.notes.append(
                "No real data was seen in calibration, so 16-bit types follow cautious rules. Give --data to "
                "measure them."
            )
        return decider

    def _settled(self, court: Court, refused: dict[str, Decision]) -> Outcome:
        verifies, decider = self.evidence.verifying is not None, self.decider
        if decider is None:
            assert self.replay is not None
            plan = self.replay.replace(profiles=tuple(self.profiles), plugins=self.plugins.kept)
            check_plan(plan, Facts(self.model, {}))
            return Outcome(plan, court.judges.held_out(plan) if verifies else None, {})
        if not verifies:
            return Outcome(decider.planner.plan(refused), None, refused)
        give_up = self.precision in EIGHT_BIT and self.precision not in self.options.shares
        return Search(decider.planner, court.judges, decider.own_noise, give_up).settle(refused)

    def _finished(self, court: Court) -> Result:
        """Settle on a plan and build it. What TensorRT refuses or runs in float is widened, and the search rerun."""
        planner = self.decider.planner if self.decider else None
        refused: dict[str, Decision] = {}
        while True:
            outcome, scratch = self._settled(court, refused), Scratch()
            typed = court.lowered(outcome.plan)
            _stamp(typed, self.precision)
            with self.progress.stage("write"):
                save_model(typed, scratch.path / MODEL)
                libraries = self.plugins.place_in(scratch.path) if plugin_nodes(typed) else []
            failure: TrtampError | None = shortfall(outcome, self.work, None, self.options)
            engine, more = None, {}
            if self.target and not failure:
                try:
                    engine = self._built(typed, scratch, libraries)
                    more = widen_unconfirmed(outcome.plan, engine, planner, refused) if planner else {}
                    failure = shortfall(outcome, self.work, engine, self.options)
                except BuildError as error:
                    failure = error
                    more = widen_refused(error, typed, outcome.plan, planner, refused) if planner else {}
            if not more:
                break
            refused |= more
        calibration = self.decider.calibration if self.decider else self._calibration_beside_the_plan()
        manifest = describe(self.origin, self.source, typed, self.profiles, engine, failure, self.progress)
        manifest = findings(manifest.replace(notes=tuple(self.notes)), outcome, self.work, calibration)
        result = seal(scratch, manifest, outcome.plan, calibration, self.files)
        if failure:
            failure.result = result
            raise failure
        return result

    def _calibration_beside_the_plan(self) -> Calibration | None:
        """A replay into the plan's own folder must not lose it."""
        if not isinstance(self.options.plan, str | os.PathLike):
            return None
        try:
            return stored_calibration(Path(self.options.plan).with_name(CALIBRATION), self.source)
        except InputError:
            return None

    def _built(self, typed: Model, scratch: Scratch, libraries: list[str]) -> EngineInfo:
        assert self.target is not None
        job = BuildJob(
            self.target, self.profiles, shape_values(self.source, self.evidence.real), [*self.libraries, *libraries]
        )
        with self.progress.stage("build") as advance:
            return build_engine(typed, scratch.path / MODEL, scratch.path / ENGINE, job, advance)


def _stamp(typed: Model, precision: str) -> None:
    entries = typed.header.metadata_props
    entry = next((each for each in entries if each.key == PRECISION_STAMP), None) or entries.add(key=PRECISION_STAMP)
    entry.value = precision
