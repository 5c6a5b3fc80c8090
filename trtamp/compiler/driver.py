"""`trtamp.compile`: settle on a plan, build it, and check the engine where there is a GPU."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.manifest import CALIBRATION, ENGINE, MODEL, EngineInfo, GpuCheck
from trtamp.artifacts.plan import Decision, Plan
from trtamp.compiler.build import deliver, describe
from trtamp.compiler.command_line import command_line
from trtamp.compiler.evaluator import Court
from trtamp.compiler.gpu_check import confirm, fastest, gpu_shortfall, slower_than_fp16
from trtamp.compiler.options import CompileOptions
from trtamp.compiler.outcome import findings, shortfall
from trtamp.compiler.ptq_stage import Decider, make_decider
from trtamp.compiler.report_data import illustrate
from trtamp.compiler.search.builder_feedback import widen_refused, widen_unconfirmed
from trtamp.compiler.search.fallback import Outcome, Search
from trtamp.compiler.setup import PRECISION_STAMP, Job, set_up
from trtamp.data.profiles import shape_values
from trtamp.errors import BuildError, InputError, TrtampError
from trtamp.files import PathLike, Scratch, input_files
from trtamp.graph.exporter import save_model
from trtamp.graph.load import ModelSource
from trtamp.graph.model import Model
from trtamp.graph.plugin_ops import plugin_nodes
from trtamp.numerics import EIGHT_BIT
from trtamp.planning.analysis import GraphAnalysis
from trtamp.planning.check_plan import check_plan
from trtamp.progress import Progress
from trtamp.ptq.stored import stored_calibration
from trtamp.reporting.result import Result, check_destination, seal
from trtamp.runtime.builder import BuildJob, build_engine


def compile(
    model: ModelSource, output: PathLike | None = None, *, progress: bool | Progress = False, **options: Any
) -> Result:
    """Make a verified TensorRT engine from an FP32 ONNX model. `options` are the fields of `CompileOptions`.

    With `output`, the result is saved there. If it is out of tolerance or cannot be built, the error's `result` holds
    what was made, and that is saved to `output`.failed instead.
    """
    chosen, stages = CompileOptions.of(options), Progress.of(progress)
    files = input_files(
        model, chosen.data, chosen.eval_data, chosen.labels, *chosen.ort_libraries, *chosen.plugin_libraries
    )
    if output is not None:
        check_destination(output, files)
    command = command_line(model, chosen)

    def once(options: CompileOptions) -> Result:
        return _compile(model, set_up(model, options, stages), output, files, command)

    return deliver(lambda: fastest(model, chosen, once) if chosen.precision == "auto" else once(chosen), output)


@dataclass(frozen=True)
class _Attempt:
    """One plan, carried as far as it went."""

    typed: Model
    scratch: Scratch
    engine: EngineInfo | None = None
    gpu: GpuCheck | None = None
    failure: TrtampError | None = None


def _compile(
    origin: ModelSource, job: Job, output: PathLike | None, files: tuple[Path, ...], command: tuple[str, ...]
) -> Result:
    decider = None if job.replay else make_decider(job, output)
    court = Court(job.source, job.model, job.evidence, job.tolerance, job.progress, _is_screened(job, decider))
    refused: dict[str, Decision] = {}
    while True:  # what TensorRT refuses or runs in float is widened, and the search run again
        outcome = _settled(job, decider, court, refused)
        made = _carried_out(job, court, outcome.plan, shortfall(outcome, job.macs, None, job.options))
        if more := _to_widen(made, outcome.plan, decider, refused):
            refused |= more
        elif not (decider and made.gpu and court.make_room_for(made.gpu.verification, outcome.verification)):
            break
    failure = made.failure or shortfall(outcome, job.macs, made.engine, job.options) or gpu_shortfall(made.gpu)
    notes = list(job.notes)
    if decider and made.gpu and not failure and any(each.type in EIGHT_BIT for each in outcome.plan.nodes.values()):
        half = Decision(type="fp16")
        plan = decider.planner.plan(dict.fromkeys(outcome.plan.nodes, half) | dict(outcome.widened))
        notes += slower_than_fp16(job.precision, made.gpu, _carried_out(job, court, plan, None, checks=False).gpu)
    calibration = decider.calibration if decider else _calibration_beside_the_plan(job)
    figures = illustrate(job, made.typed, outcome.plan, calibration, decider.refinement if decider else None)
    manifest = describe(origin, job.source, made.typed, job.profiles, made.engine, failure, job.progress).replace(
        notes=tuple(dict.fromkeys(notes)), ran_on_gpu=made.gpu is not None, gpu=made.gpu, command=command
    )
    manifest = findings(manifest, outcome, job.macs, calibration, decider.recipe if decider else None)
    if decider and decider.refinement:
        decider.refinement.save_in(made.scratch.path)
    result = seal(made.scratch, manifest, outcome.plan, calibration, files, figures)
    if failure:
        failure.result = result
        raise failure
    return result


def _is_screened(job: Job, decider: Decider | None) -> bool:
    """Whether a first look has settled the ranges, and the user has said nothing about how to verify."""
    seen, options = decider.calibration if decider else None, job.options
    partly = bool(seen and not seen.scales and job.evidence.observed and 0 < seen.samples < job.evidence.observed.count)
    return partly and job.tolerance.is_default and options.eval_data is None and job.evidence.labels is None


def _settled(job: Job, decider: Decider | None, court: Court, refused: dict[str, Decision]) -> Outcome:
    verifies = job.evidence.verifying is not None
    if decider is None:
        assert job.replay is not None
        plan = job.replay.replace(profiles=tuple(job.profiles), plugins=job.plugins.kept)
        check_plan(plan, GraphAnalysis(job.model, {}))
        return Outcome(plan, court.judges.held_out(plan) if verifies else None, {})
    if not verifies:
        return Outcome(decider.planner.plan(refused), None, refused)
    give_up = job.precision in EIGHT_BIT and job.precision not in job.options.shares
    return Search(decider.planner, court.judges, decider.own_noise, give_up).settle(refused, decider.widened_before)


def _carried_out(job: Job, court: Court, plan: Plan, failure: TrtampError | None, checks: bool = True) -> _Attempt:
    """Write the plan's model. Unless it has already failed, build it and run the engine."""
    made = _Attempt(_stamped(court.lowered(plan), job.precision), Scratch(), failure=failure)
    folder = made.scratch.path
    with job.progress.stage("write"):
        save_model(made.typed, folder / MODEL)
        libraries = [*job.libraries, *(job.plugins.place_in(folder) if plugin_nodes(made.typed) else ())]
    if job.target is None or failure:
        return made
    request = BuildJob(job.target, job.profiles, shape_values(job.source, job.evidence.real), libraries)
    try:
        with job.progress.stage("build") as advance:
            engine = build_engine(made.typed, folder / MODEL, folder / ENGINE, request, advance)
    except BuildError as error:
        return replace(made, failure=error)
    held_out = court.held_out if checks and job.evidence.verifying else None
    return replace(made, engine=engine, gpu=confirm(job, made.typed, folder / ENGINE, libraries, held_out))


def _to_widen(made: _Attempt, plan: Plan, decider: Decider | None, earlier: dict[str, Decision]) -> dict[str, Decision]:
    if decider and isinstance(made.failure, BuildError):
        return widen_refused(made.failure, made.typed, plan, decider.planner, earlier)
    return widen_unconfirmed(plan, made.engine, decider.planner, earlier) if decider and made.engine else {}


def _calibration_beside_the_plan(job: Job) -> Calibration | None:
    """A replay into the plan's own folder must not lose it."""
    if not isinstance(job.options.plan, str | os.PathLike):
        return None
    try:
        return stored_calibration(Path(job.options.plan).with_name(CALIBRATION), job.source)
    except InputError:
        return None


def _stamped(typed: Model, precision: str) -> Model:
    entries = typed.header.metadata_props
    entry = next((each for each in entries if each.key == PRECISION_STAMP), None) or entries.add(key=PRECISION_STAMP)
    entry.value = precision
    return typed
