"""Says whether a compile's outcome will do, and what the user should know about it."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.manifest import CALIBRATION, Batching, DataInfo, EngineInfo, GpuCheck
from trtamp.artifacts.plan import Cause, Plan
from trtamp.compiler.build import Built
from trtamp.compiler.describe import describe
from trtamp.compiler.handover import build_request, save_reference
from trtamp.compiler.ptq_stage import PtqResult
from trtamp.compiler.report_data import illustrate
from trtamp.compiler.search.trials import RUNGS, Choice
from trtamp.compiler.setup import Setup
from trtamp.errors import InputError, ToleranceError, TrtampError, listed
from trtamp.numerics import PRECISIONS
from trtamp.options import command_line
from trtamp.pipeline.calibrations import for_the_pipeline, for_the_source
from trtamp.ptq.stored import stored_calibration
from trtamp.reporting.result import Draft
from trtamp.runtime.engine_layers import run_in_float
from trtamp.speed.estimate import with_measurement
from trtamp.verification.batching import SHARED_SCALES

_MOST_NOTES = 4
_COSTLIEST = 10


@dataclass(frozen=True)
class Attempt:
    """One plan, carried as far as it went."""

    setup: Setup
    """With the profiles that the engine has."""
    choice: Choice
    built: Built
    gpu: GpuCheck | None
    failure: TrtampError | None
    notes: tuple[str, ...]


def shortfall(setup: Setup, choice: Choice, engine: EngineInfo | None) -> ToleranceError | None:
    if choice.verification and choice.verification.passed is False:
        if setup.replay:
            context, advice = "With the plan as given", "Give some of its nodes a higher precision"
        elif setup.request.max_size:
            context, advice = "Within --max-size", "Give a larger size"
        else:
            context = "Even with FP32 for every node that is not pinned"
            advice = "Drop a pin or --io-type" if setup.request.pins or setup.options.io_type else "Check the model"
            if any(each.dtype == "float64" for each in setup.model.tensors().values()):
                advice = "TensorRT runs FP64 in FP32. Move that arithmetic out of the model"
        failures = "; ".join(choice.verification.failures[:3])
        return ToleranceError(
            f"{context}, the result is out of tolerance: {failures}. {advice}, or loosen --tolerance."
        )
    shares = _shares(choice.plan, setup.macs, engine)
    for kind, least in setup.request.shares.items():
        if shares.get(kind, 0) < least - 1e-9:
            return ToleranceError(
                f"Only {shares.get(kind, 0):.1%} of the MACs are {kind}, and --require asks for {least:.1%}. "
                "The report gives each layer's reason. Loosen --tolerance, drop a pin, or require less."
            )
    return None


def draft_of(ptq: PtqResult | None, attempt: Attempt) -> Draft:
    setup, built, verification = attempt.setup, attempt.built, attempt.choice.verification
    plan = attempt.choice.plan.replace(profiles=setup.profiles)
    proven = bool(verification and verification.passed and verification.data != "generated")
    earlier = bool(setup.replay and not verification and not setup.needs_proof and plan.types != {"fp32"})
    plan = plan.replace(verified=plan.fingerprint if proven or earlier else None)
    calibration, refinement = (ptq.calibration, ptq.refinement) if ptq else (_calibration_beside_the_plan(setup), None)
    figures = illustrate(setup, built.typed, plan, calibration, refinement)
    with setup.progress.stage("plan"):
        estimate = with_measurement(
            replace(setup.workload, profiles=setup.profiles).estimate(built.typed, built.engine), attempt.gpu
        )
    figures = replace(figures, kernels=estimate.layers)
    unprofitable = [name for name, each in plan.nodes.items() if each.cause is Cause.NO_GAIN]
    types, shares = Counter(each.type for each in plan.nodes.values()), _shares(plan, setup.macs, built.engine)
    notes = [*_plan_notes(setup, attempt, shares), *attempt.notes, *setup.notes, *(ptq.notes if ptq else ())]
    manifest = describe(setup.origin, setup.source, built.typed, setup.profiles, built.engine, setup.progress).replace(
        precision=plan.precision,
        calibration=calibration
        and DataInfo(
            fingerprints=calibration.data,
            samples=calibration.samples,
            calibrator=calibration.method if calibration.scales else None,
            provider=calibration.provider,
            recipe=ptq.recipe if ptq else None,
        ),
        node_types={kind: types[kind] for kind in reversed(PRECISIONS) if types[kind]},
        multiply_adds=shares,
        widened=tuple(
            name
            for name in plan.nodes
            if name in attempt.choice.fallbacks and not any(each.per_token for each in plan.nodes[name].quantizers)
        ),
        estimate=estimate.replace(layers=estimate.layers[:_COSTLIEST]),
        no_gain=sum(setup.macs.get(name, 0) for name in unprofitable) > 0.5 * sum(setup.macs.values()),
        verification=verification,
        verified_earlier=earlier,
        batching=_batching(setup, plan),
        build=build_request(built.typed, setup.options, setup.shape_values),
        reference=save_reference(setup, built.typed, built.scratch.path) if setup.options.save_reference else None,
        ran_on_gpu=attempt.gpu is not None,
        gpu=attempt.gpu,
        command=command_line("compile", setup.origin, setup.options),
        notes=tuple(dict.fromkeys(notes)),
    )
    calibration = calibration and for_the_source(calibration, setup.pipeline)
    return Draft(built.scratch, manifest, attempt.failure, plan, calibration, refinement, figures)


def _batching(setup: Setup, plan: Plan) -> Batching | None:
    """The source's, unless the plan adds scales that are measured over a whole batch."""
    quantized = ((node, plan.nodes[node.name]) for node in setup.model.nodes() if node.name in plan.nodes)
    measured = any(
        each.scale is None and node.constant(each.input) is None
        for node, decision in quantized
        for each in decision.quantizers
        if decision.is_quantized
    )
    return SHARED_SCALES if measured and setup.batching == Batching() else setup.batching


def _plan_notes(setup: Setup, attempt: Attempt, shares: Mapping[str, float]) -> list[str]:
    plan, macs, notes = attempt.choice.plan, setup.macs, []
    share = (
        shares.get(plan.precision, 0)
        if shares
        else float(any(each.type == plan.precision for each in plan.nodes.values()))
    )
    if share < 0.5 and plan.nodes and not attempt.failure:
        reasons: dict[str, float] = defaultdict(float)
        for name, each in plan.nodes.items():
            reasons[each.reason] += 0 if each.type == plan.precision else macs.get(name, 0) if macs else 1
        amount, reason = f"only {share:.0%}" if share else "none", max(reasons, key=reasons.__getitem__)
        notes.append(
            f"Most layers take 8 bits to meet the tolerance. A looser --tolerance leaves more in {plan.precision}."
            if any(reason == each.reason for each in RUNGS.values())
            else f"{plan.precision} was asked for, and {amount} of the MACs have that type. The main reason: {reason}."
        )
    by_builder = (
        each for each in attempt.choice.fallbacks.values() if each.cause in (Cause.REFUSED, Cause.RAN_IN_FLOAT)
    )
    notes += [f"{reason}, so it fell back." for reason in dict.fromkeys(each.reason for each in by_builder)][
        :_MOST_NOTES
    ]
    if unconfirmed := run_in_float(plan, attempt.built.engine):
        notes.append(
            f"TensorRT runs {listed(unconfirmed)} in float despite its quantizers, so that is not counted as quantized."
        )
    return notes


def _calibration_beside_the_plan(setup: Setup) -> Calibration | None:
    """A replay into the plan's own folder must not lose it."""
    if not isinstance(setup.options.plan, str | os.PathLike):
        return None
    try:
        stored = stored_calibration(Path(setup.options.plan).with_name(CALIBRATION), setup.source)
        return for_the_pipeline(stored, setup.pipeline)
    except InputError:
        return None


def _shares(plan: Plan, macs: Mapping[str, float], engine: EngineInfo | None) -> dict[str, float]:
    """Of the MACs, by the type that they really have."""
    unconfirmed = set(run_in_float(plan, engine))
    totals: defaultdict[str, float] = defaultdict(float)
    for name in (name for name in macs if name in plan.nodes):
        totals[plan.nodes[name].computes_in if name in unconfirmed else plan.nodes[name].type] += macs[name]
    return {kind: totals[kind] / sum(totals.values()) for kind in reversed(PRECISIONS) if totals[kind]}
