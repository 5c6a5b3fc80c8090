"""One compile, from the source model to a draft of its output folder."""

from __future__ import annotations

from dataclasses import replace

from trtamp.artifacts.plan import Decision, Plan
from trtamp.compiler.build import save_and_build
from trtamp.compiler.evaluator import Evaluator
from trtamp.compiler.evidence import find_ceiling
from trtamp.compiler.gpu_check import check_on_gpu, slower_than_fp16
from trtamp.compiler.outcome import Attempt, draft_of, shortfall
from trtamp.compiler.ptq_stage import PtqResult, run_ptq
from trtamp.compiler.request import Request
from trtamp.compiler.search.builder_feedback import BuilderFeedback
from trtamp.compiler.search.cost import Cost, MacCost, SizeCost, TimeCost
from trtamp.compiler.search.fallback import find_fallbacks
from trtamp.compiler.search.size_budget import stored_bytes, within_size
from trtamp.compiler.search.trials import Choice, Split, Trials
from trtamp.compiler.setup import Setup, set_up, stamped
from trtamp.errors import MachineError
from trtamp.files import PathLike
from trtamp.graph.load import ModelSource
from trtamp.numerics import EIGHT_BIT, FORMATS
from trtamp.options import CompileOptions
from trtamp.planning.analysis import GraphAnalysis
from trtamp.planning.check_plan import check_plan
from trtamp.planning.planner import Fallbacks, Planner
from trtamp.progress import Progress
from trtamp.reporting.result import Draft
from trtamp.verification.stretching import verified_profiles


def compile_model(
    origin: ModelSource, options: CompileOptions, progress: Progress, output: PathLike | None = None
) -> Draft:
    """`output` may hold an earlier compile whose calibration serves."""
    setup = set_up(origin, Request.of(options), progress)
    if setup.replay:
        return draft_of(None, replay(setup, setup.replay))
    return draft_of(*search(setup, run_ptq(setup, output)))


def replay(setup: Setup, given: Plan) -> Attempt:
    """Carry out a plan exactly. Nothing falls back."""
    plan = given.replace(profiles=setup.profiles, plugins=setup.plugins.kept)
    check_plan(plan, GraphAnalysis(setup.model, {}, unsimulated=setup.unsimulated if setup.needs_proof else ()))
    evaluator = Evaluator(setup)
    if setup.data_split.validation is None:
        return _carry_out(setup, evaluator, Choice(plan, None, {}))
    if ceiling := find_ceiling(setup, evaluator.validation.metrics):
        ceiling.require_kept_by(plan)
    return _carry_out(setup, evaluator, Choice(plan, evaluator.evaluate(plan, Split.ALL), {}))


def search(setup: Setup, ptq: PtqResult) -> tuple[PtqResult, Attempt]:
    """Find a plan within the tolerance, and again after each layer that TensorRT refuses or runs in float."""
    evaluator, feedback = Evaluator(setup, ptq.outputs), BuilderFeedback(ptq.planner)
    unproven, notes = _unproven(setup, ptq.planner, evaluator)
    while True:
        ptq, choice = _choose(setup, ptq, evaluator, unproven | feedback.fallbacks)
        attempt = _carry_out(setup, evaluator, choice)
        if feedback.learn(choice.plan, attempt.built):
            continue
        if not (attempt.gpu and evaluator.make_room_for(attempt.gpu.verification, choice.verification)):
            return ptq, _beside_fp16(ptq, evaluator, replace(attempt, notes=(*notes, *attempt.notes)))


def _unproven(setup: Setup, planner: Planner, evaluator: Evaluator) -> tuple[dict[str, Decision], list[str]]:
    """The fallbacks that the data's own weakness calls for, and a note that says what is needed."""
    ceiling = find_ceiling(setup, evaluator.validation.metrics) if setup.data_split.validation else None
    if ceiling is None:
        return {}, []
    fallbacks = ceiling.fallbacks(planner.analysis.signatures)
    ceiling.require_kept_by(planner.plan(fallbacks))
    return fallbacks, [f"{ceiling.advice}."]


def _choose(setup: Setup, ptq: PtqResult, evaluator: Evaluator, given: Fallbacks) -> tuple[PtqResult, Choice]:
    if setup.data_split.validation is None:
        return ptq, Choice(ptq.planner.plan(given), None, given)
    trials = Trials(ptq.planner, evaluator, given, ptq.refit)
    if ptq.sparing_peaks and trials.run(Split.ALL).verification.passed is False:
        # A layer's own error favours the thresholds that suit its background. Only the task can say which are right.
        other = ptq.sparing_peaks()
        rivals = [(ptq, trials), (other, Trials(other.planner, evaluator, given))]
        ptq, trials = min(rivals, key=lambda each: each[1].run(Split.SEARCH).verification.task_noise)
    ptq = replace(ptq, sparing_peaks=None)
    sites, gives_up = (
        ptq.planner.assigner.sites,
        setup.precision in EIGHT_BIT and setup.precision not in setup.request.shares,
    )
    cost: Cost = MacCost(setup.macs, gives_up)
    if sites.is_on and FORMATS[setup.precision].weights_only:
        return ptq, _smallest(setup, ptq, evaluator, trials)
    if sites.is_on and sites.placement == "fastest" and setup.precision in EIGHT_BIT:
        cost = TimeCost(setup.pricing, sites, ptq.planner.plan(given), gives_up)
    return ptq, find_fallbacks(trials, ptq.own_noise, cost, ptq.earlier_fallbacks)


def _smallest(setup: Setup, ptq: PtqResult, evaluator: Evaluator, trials: Trials) -> Choice:
    """For weights that are quantized alone. Their sizes predict their effect better than their own errors do."""
    cost = SizeCost(ptq.planner.assigner.sites)
    if budget := setup.request.max_size:
        return within_size(trials, cost, budget, lambda plan: stored_bytes(evaluator.lowered(plan)))
    if not setup.tolerance.enforced and FORMATS[setup.precision].blocks:
        return trials.refitted({}).run(Split.ALL)
    return find_fallbacks(trials, lambda: cost.weights, cost, ptq.earlier_fallbacks)


def _carry_out(setup: Setup, evaluator: Evaluator, choice: Choice) -> Attempt:
    """Write the plan's model. Unless it has already failed, build it and run the engine."""
    missed = shortfall(setup, choice, None)
    if choice.verification and choice.verification.passed:
        profiles = verified_profiles(setup.profiles, setup.stretched, choice.verification.stretched)
        job = setup.build_job and replace(setup.build_job, profiles=profiles)
        setup = replace(setup, profiles=profiles, build_job=job)
    typed = stamped(evaluator.lowered(choice.plan), choice.plan)
    built = save_and_build(typed, None if missed else setup.build_job, setup.plugins, setup.progress)
    ran = check_on_gpu(setup, built, evaluator.validation if choice.verification else None)
    failure = missed or built.error or shortfall(setup, choice, built.engine) or ran.failure
    return Attempt(setup, choice, built, ran.check, failure, ran.notes)


def _beside_fp16(ptq: PtqResult, evaluator: Evaluator, attempt: Attempt) -> Attempt:
    """With a GPU: FP16's time too, and a note if 8 bits gain no speed."""
    setup, choice = attempt.setup, attempt.choice
    if attempt.failure or not attempt.gpu or all(each.type not in EIGHT_BIT for each in choice.plan.nodes.values()):
        return attempt
    floats = {name: each for name, each in choice.fallbacks.items() if not each.is_quantized}
    plan = ptq.planner.plan(dict.fromkeys(choice.plan.nodes, Decision(type="fp16")) | floats)
    try:
        built = save_and_build(evaluator.lowered(plan), setup.build_job, setup.plugins, setup.progress)
    except MachineError:  # the comparison is not worth the result
        return attempt
    half = check_on_gpu(setup, built, None).check
    notes = (*attempt.notes, *slower_than_fp16(setup.precision, attempt.gpu, half))
    return replace(attempt, gpu=attempt.gpu.replace(fp16_latency_ms=half and half.latency_ms), notes=notes)
