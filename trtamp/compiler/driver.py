"""One compile, from the source model to a draft of its output folder."""

from __future__ import annotations

from dataclasses import replace

from trtamp.artifacts.plan import Decision, Plan
from trtamp.compiler.build import save_and_build
from trtamp.compiler.early_exit import may_exit_early
from trtamp.compiler.evaluator import Evaluator
from trtamp.compiler.gpu_check import check_on_gpu, gpu_shortfall, slower_than_fp16
from trtamp.compiler.outcome import Attempt, draft_of, shortfall
from trtamp.compiler.ptq_stage import PtqResult, run_ptq
from trtamp.compiler.request import Request
from trtamp.compiler.search.builder_feedback import BuilderFeedback
from trtamp.compiler.search.cost import MacCost
from trtamp.compiler.search.fallback import find_fallbacks
from trtamp.compiler.search.trials import Choice, Split, Trials
from trtamp.compiler.setup import Setup, set_up, stamped
from trtamp.files import PathLike
from trtamp.graph.load import ModelSource
from trtamp.numerics import EIGHT_BIT
from trtamp.options import CompileOptions
from trtamp.planning.analysis import GraphAnalysis
from trtamp.planning.check_plan import check_plan
from trtamp.planning.planner import Fallbacks
from trtamp.progress import Progress
from trtamp.reporting.result import Draft


def compile_model(
    origin: ModelSource, options: CompileOptions, progress: Progress, output: PathLike | None = None
) -> Draft:
    """`output` may hold an earlier compile whose calibration serves."""
    setup = set_up(origin, Request.of(options), progress)
    if setup.replay:
        ptq, attempt = None, replay(setup, setup.replay)
    else:
        ptq = run_ptq(setup, output)
        attempt = search(setup, ptq)
    return draft_of(setup, ptq, attempt)


def replay(setup: Setup, given: Plan) -> Attempt:
    """Carry out a plan exactly. Nothing falls back."""
    plan = given.replace(profiles=setup.profiles, plugins=setup.plugins.kept)
    check_plan(plan, GraphAnalysis(setup.model, {}))
    evaluator = Evaluator(setup)
    verification = evaluator.evaluate(plan, Split.VALIDATION) if setup.data_split.validation else None
    return _carry_out(setup, evaluator, Choice(plan, verification, {}))


def search(setup: Setup, ptq: PtqResult) -> Attempt:
    """Find a plan within the tolerance, and again after each layer that TensorRT refuses or runs in float."""
    evaluator = Evaluator(setup, may_exit_early(setup, ptq.calibration))
    feedback = BuilderFeedback(ptq.planner)
    while True:
        choice = _choose(setup, ptq, evaluator, feedback.fallbacks)
        attempt = _carry_out(setup, evaluator, choice)
        if feedback.learn(choice.plan, attempt.built):
            continue
        if not (attempt.gpu and evaluator.make_room_for(attempt.gpu.verification, choice.verification)):
            return replace(attempt, notes=(*attempt.notes, *_beside_fp16(setup, ptq, evaluator, attempt)))


def _choose(setup: Setup, ptq: PtqResult, evaluator: Evaluator, given: Fallbacks) -> Choice:
    if setup.data_split.validation is None:
        return Choice(ptq.planner.plan(given), None, given)
    cost = MacCost(setup.macs, gives_up=setup.precision in EIGHT_BIT and setup.precision not in setup.request.shares)
    return find_fallbacks(Trials(ptq.planner, evaluator, given), ptq.own_noise, cost, ptq.earlier_fallbacks)


def _carry_out(setup: Setup, evaluator: Evaluator, choice: Choice) -> Attempt:
    """Write the plan's model. Unless it has already failed, build it and run the engine."""
    missed = shortfall(setup, choice, None)
    typed = stamped(evaluator.lowered(choice.plan), setup.precision)
    built = save_and_build(typed, None if missed else setup.build_job, setup.plugins, setup.progress)
    gpu, notes = check_on_gpu(setup, built, evaluator.verifier(Split.VALIDATION) if choice.verification else None)
    failure = missed or built.error or shortfall(setup, choice, built.engine) or gpu_shortfall(gpu)
    return Attempt(choice, built, gpu, failure, tuple(notes))


def _beside_fp16(setup: Setup, ptq: PtqResult, evaluator: Evaluator, attempt: Attempt) -> list[str]:
    """With a GPU, a note if 8 bits gain no speed."""
    choice = attempt.choice
    if attempt.failure or not attempt.gpu or all(each.type not in EIGHT_BIT for each in choice.plan.nodes.values()):
        return []
    plan = ptq.planner.plan(dict.fromkeys(choice.plan.nodes, Decision(type="fp16")) | dict(choice.fallbacks))
    half = save_and_build(evaluator.lowered(plan), setup.build_job, setup.plugins, setup.progress)
    return slower_than_fp16(setup.precision, attempt.gpu, check_on_gpu(setup, half, None)[0])
