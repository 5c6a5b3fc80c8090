"""From a candidate's traces to a short list of layers, ranked by the error that each alone causes in the outputs."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping

from trtamp.comparison.measures import EXACT_DB, decibels
from trtamp.comparison.verifier import Verification, Verifier
from trtamp.debugging.causes import Cause, Finding, find_causes
from trtamp.debugging.curing import Cure
from trtamp.debugging.pairing import Pairing
from trtamp.debugging.splicing import splice
from trtamp.debugging.statistics import TensorRow, judged
from trtamp.debugging.tracing import Trace, Tracer
from trtamp.documents import Record
from trtamp.graph.census import quantized_type, type_of
from trtamp.numerics import FP16_MAX, QUANTIZED_NAMES
from trtamp.progress import Advance

MOST_MEASURED = 20
_MOST_SUSPECTS = 5
_NEGLIGIBLE = 1e-3  # of the loudest layer's error
_DOMINANT = 0.25  # of the outputs' error


class Suspect(Record):
    node: str
    op: str
    tensor: str
    type: str
    cause: Cause
    detail: str
    own_db: float
    """SQNR of the layer's output on FP32's inputs."""
    inherited_db: float
    effect_db: float | None
    """SQNR of the model's outputs when only this layer is the candidate's."""


class EngineFault(Record):
    """The first node after which the engine and the simulator part."""

    node: str
    op: str
    sqnr_db: float


class Diagnosis(Record):
    """What `debug` found."""

    verification: Verification
    traced_samples: tuple[str, ...]
    first_non_finite: TensorRow | None
    suspects: tuple[Suspect, ...]
    cure: Cure | None
    """None if the candidate is within tolerance, or if no set of layers brings it there."""
    engine: Verification | None = None
    engine_fault: EngineFault | None = None
    layers: tuple[TensorRow, ...]
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not any(each.failures for each in (self.verification, self.engine) if each)


def tabulate(pairing: Pairing, traces: Mapping[str, Trace]) -> dict[str, TensorRow]:
    rows = {}
    for name, trace in traces.items():
        node, fp32, candidate = pairing.node(name), trace.fp32.contents(), trace.candidate.contents()
        rows[name] = TensorRow.model_validate(
            {
                "tensor": name,
                "node": node.name,
                "op": node.kind,
                "type": _type(pairing, name),
                "size": trace.fp32.size,
                "fp32": fp32,
                "candidate": candidate,
                "own_db": trace.own.db,
                "inherited_db": min((traces[each].total.db for each in pairing.before(name)), default=EXACT_DB),
                "total_db": trace.total.db,
                **judged(fp32, candidate, trace.fp32.size),
            }
        )
    return rows


def _type(pairing: Pairing, name: str) -> str:
    nodes, op = pairing.candidate_nodes(name), pairing.node(name).op
    main = next((each for each in reversed(nodes) if each.op == op), nodes[-1])
    through = (QUANTIZED_NAMES.get(each.inputs[0].dtype, "int8") for each in nodes if each.kind == "DequantizeLinear")
    return quantized_type(main) or next(through, type_of(main))


def measure_effects(pairing: Pairing, traces: Mapping[str, Trace], few: Verifier, advance: Advance) -> dict[str, float]:
    """The error in the outputs from each of the layers that add the most, with all else in FP32."""
    broken = [name for name, each in traces.items() if math.isinf(each.own.noise)]
    finite = sorted((name for name in traces if name not in broken), key=lambda name: -traces[name].own.noise)
    loud = [name for name in finite if traces[name].own.noise > _NEGLIGIBLE * traces[finite[0]].own.noise]
    effects = {}
    for name in [*broken[:_MOST_SUSPECTS], *loud][: _MOST_SUSPECTS if broken else MOST_MEASURED]:
        effects[name] = few.judge(splice(pairing.reference, pairing.candidate, pairing.twins, [name])).noise
        advance(1)
    return effects


def rank(
    traces: Mapping[str, Trace], effects: Mapping[str, float], misplaced: Container[str], verdict: Verification
) -> list[str]:
    """Every layer that adds any error. An unmeasured one is taken to pass on as much of it as the others do."""
    ratios = sorted(
        each / traces[name].own.noise for name, each in effects.items() if traces[name].own.noise < math.inf
    )
    usual, floor = ratios[len(ratios) // 4] if ratios else 1.0, _DOMINANT * min(verdict.noise, 1.0)

    def key(name: str) -> tuple[int, float]:
        own = traces[name].own.noise
        if math.isinf(own) and effects.get(name, math.inf) >= floor:
            return 0, 0.0  # these stay in the graph's order, since the first one spoils the rest
        effect = effects.get(name, own * usual)
        if verdict.failures and effect >= floor and name in effects:
            return 1, -effect
        return 2 if name in misplaced else 3, -effect

    return sorted((name for name in traces if traces[name].own.noise or name in misplaced), key=key)


def describe(
    tracer: Tracer,
    traces: dict[str, Trace],
    rows: Mapping[str, TensorRow],
    ranked: list[str],
    effects: Mapping[str, float],
    misplaced: Mapping[str, str],
) -> list[Suspect]:
    names = [name for name in ranked if name in effects or name in misplaced][:_MOST_SUSPECTS]
    causes: dict[str, Finding] = find_causes(tracer, traces, names) if names else {}
    causes |= {name: ("wrong weight axis", text) for name, text in misplaced.items()}
    return [
        Suspect(
            **rows[name].model_dump(include={"node", "op", "tensor", "type", "own_db", "inherited_db"}),
            cause=causes[name][0],
            detail=causes[name][1],
            effect_db=decibels(1.0, math.inf if effects[name] >= 1e6 else effects[name]) if name in effects else None,
        )
        for name in names
    ]


def fit_for_fp16(pairing: Pairing, rows: Mapping[str, TensorRow]) -> set[str]:
    """Quantized layers that FP16 holds with room to spare."""
    roomy = {name for name, row in rows.items() if 2**-8 < row.fp32.peak < FP16_MAX / 4}
    quantized = (name for name in roomy if rows[name].type in QUANTIZED_NAMES.values())
    return {name for name in quantized if roomy.issuperset(pairing.before(name))}
