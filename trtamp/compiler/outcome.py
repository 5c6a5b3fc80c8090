"""Says whether a compile's outcome will do, and what the user should know about it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.manifest import DataInfo, EngineInfo, Manifest, Recipe
from trtamp.artifacts.plan import Plan
from trtamp.compiler.options import CompileOptions
from trtamp.compiler.search.fallback import Outcome
from trtamp.errors import ToleranceError, listed
from trtamp.numerics import PRECISIONS
from trtamp.runtime.engine_layers import run_in_float

_MOST_NOTES = 4


def shortfall(
    outcome: Outcome, macs: Mapping[str, float], engine: EngineInfo | None, options: CompileOptions
) -> ToleranceError | None:
    if outcome.verification and outcome.verification.passed is False:
        if options.plan is not None:
            context, advice = "With the plan as given", "Widen some of its nodes"
        else:
            context = "Even with every node that is not pinned in FP32"
            advice = "Drop a pin or --io-type" if options.pins or options.io_type else "Check the model"
        failures = "; ".join(outcome.verification.failures[:3])
        return ToleranceError(
            f"{context}, the result is out of tolerance: {failures}. {advice}, or loosen --tolerance."
        )
    shares = _shares(outcome.plan, macs, engine)
    for kind, least in options.shares.items():
        if shares.get(kind, 0) < least - 1e-9:
            return ToleranceError(
                f"Only {shares.get(kind, 0):.1%} of the multiply-adds are {kind}, and --require asks for {least:.1%}. "
                "The report gives each layer's reason. Loosen --tolerance, drop a pin, or require less."
            )
    return None


def findings(
    manifest: Manifest,
    outcome: Outcome,
    macs: Mapping[str, float],
    calibration: Calibration | None,
    recipe: Recipe | None,
) -> Manifest:
    plan, notes = outcome.plan, list(manifest.notes)
    types = Counter(decision.type for decision in plan.nodes.values())
    shares = _shares(plan, macs, manifest.engine)
    share = shares.get(plan.precision, 0) if shares else float(bool(types[plan.precision]))
    if share < 0.5 and plan.nodes and not manifest.failure:
        reasons: dict[str, float] = defaultdict(float)
        for name, each in plan.nodes.items():
            reasons[each.reason] += 0 if each.type == plan.precision else macs.get(name, 0) if macs else 1
        cause = f" The main reason: {max(reasons, key=reasons.__getitem__)}."
        amount = f"only {share:.0%}" if share else "none"
        notes.append(f"{plan.precision} was asked for, and {amount} of the work has that type.{cause}")
    refusals = dict.fromkeys(each.reason for each in outcome.widened.values() if each.reason.startswith("TensorRT"))
    notes += [f"{reason}, so it was widened." for reason in list(refusals)[:_MOST_NOTES]]
    if unconfirmed := run_in_float(plan, manifest.engine):
        notes.append(
            f"TensorRT runs {listed(unconfirmed)} in float despite its quantizers, so that is not counted as 8-bit."
        )
    data = calibration and DataInfo(
        fingerprints=calibration.data,
        samples=calibration.samples,
        calibrator=calibration.method if calibration.scales else None,
        recipe=recipe,
    )
    return manifest.replace(
        precision=plan.precision,
        calibration=data,
        node_types={kind: types[kind] for kind in reversed(PRECISIONS) if types[kind]},
        multiply_adds=shares,
        widened=tuple(name for name in plan.nodes if name in outcome.widened),
        verification=outcome.verification,
        notes=tuple(notes),
    )


def _shares(plan: Plan, macs: Mapping[str, float], engine: EngineInfo | None) -> dict[str, float]:
    """Of the multiply-adds, by the type that they really have."""
    unconfirmed = set(run_in_float(plan, engine))
    totals: defaultdict[str, float] = defaultdict(float)
    for name in (name for name in macs if name in plan.nodes):
        totals[plan.nodes[name].computes_in if name in unconfirmed else plan.nodes[name].type] += macs[name]
    return {kind: totals[kind] / sum(totals.values()) for kind in reversed(PRECISIONS) if totals[kind]}
