"""From a candidate's traces to a short list of layers, ranked by the error that each alone causes in the outputs."""

from __future__ import annotations

import heapq
import math
from collections.abc import Container, Iterable, Mapping

from trtamp.artifacts.verification import Verification, decibels
from trtamp.debugging.causes import Finding, find_causes
from trtamp.debugging.diagnosis import Suspect
from trtamp.debugging.splice import splice
from trtamp.progress import Advance
from trtamp.verification.layerwise.error_jumps import jumps
from trtamp.verification.layerwise.match_tensors import Pairing
from trtamp.verification.layerwise.tensor_stats import TensorRow
from trtamp.verification.layerwise.trace import Trace, Tracer
from trtamp.verification.verifier import Verifier

MOST_MEASURED = 20
_MOST_SUSPECTS = 5
_MISTAKES = ("wrong weights", "wrong weight axis", "another computation", "underflow")
_PLAINLY_WRONG = 0.02
_FEW = 3  # more are a tool's habit, which must not bury the layer that does the harm
_MOST_JUMPS = 2
_NEGLIGIBLE = 1e-3  # of the loudest layer's error
_HARMLESS = 1e-3  # as an overflow is that a Tanh or Softmax takes
_DOMINANT = 0.25  # of the outputs' error


def measure_effects(pairing: Pairing, traces: Mapping[str, Trace], few: Verifier, advance: Advance) -> dict[str, float]:
    """The error in the outputs from each of the layers that add the most, with all else in FP32."""
    broken = [name for name, each in traces.items() if math.isinf(each.own.noise)]
    finite = sorted((name for name in traces if name not in broken), key=lambda name: -traces[name].own.noise)
    loud = [name for name in finite if traces[name].own.noise > _NEGLIGIBLE * traces[finite[0]].own.noise]
    rises = jumps(pairing, {name: each.total.noise for name, each in traces.items()})[:_MOST_JUMPS]
    magnified = [
        each
        for name in rises
        if traces[name].own.noise < traces[name].total.noise / 4
        for each in pairing.before(name)
        if each in finite and traces[each].own.noise
    ]
    effects = {}
    for name in list(dict.fromkeys([*broken[:_MOST_SUSPECTS], *loud[:1], *magnified, *loud]))[
        : _MOST_SUSPECTS if broken else MOST_MEASURED
    ]:
        effects[name] = few.verify(splice(pairing.reference, pairing.candidate, pairing.twins, [name])).noise
        advance(1)
    return effects


def rank(
    traces: Mapping[str, Trace], effects: Mapping[str, float], misplaced: Container[str], verdict: Verification
) -> dict[str, float]:
    """The sensitivity of every layer that adds any error, worst first.

    An unmeasured layer is taken to pass on as much of its error as the more harmless measured ones do.
    """
    own = {name: each.own.noise for name, each in traces.items() if each.own.noise or name in misplaced}
    ratios = sorted(each / own[name] for name, each in effects.items() if own[name] < math.inf)
    usual, floor = ratios[len(ratios) // 4] if ratios else 1.0, _DOMINANT * min(verdict.noise, 1.0)
    sensitivity = {name: effects.get(name, each if math.isinf(each) else each * usual) for name, each in own.items()}

    def key(name: str) -> tuple[int, float]:
        if math.isinf(own[name]) and sensitivity[name] >= min(floor, _HARMLESS):
            return 0, 0.0  # these stay in the graph's order, since the first one spoils the rest
        dominant = verdict.failures and name in effects and sensitivity[name] >= floor
        return 1 if dominant else 2 if name in misplaced else 3, -sensitivity[name]

    return {name: sensitivity[name] for name in sorted(own, key=key)}


def describe(
    tracer: Tracer,
    traces: dict[str, Trace],
    rows: Mapping[str, TensorRow],
    ranked: Iterable[str],
    effects: Mapping[str, float],
    misplaced: Mapping[str, str],
) -> list[Suspect]:
    names = [name for name in ranked if name in effects or name in misplaced][:_MOST_SUSPECTS]
    # A layer that is plainly wrong is worth a look even if these samples' outputs barely show it.
    finite = (name for name in effects if _PLAINLY_WRONG < traces[name].own.noise < math.inf)
    loudest = heapq.nlargest(2 * _MOST_SUSPECTS, finite, key=lambda name: traces[name].own.noise)
    lone = {*loudest, *(misplaced if len(misplaced) <= _FEW else ())}
    names += [name for name in ranked if name in lone and name not in names]
    causes: dict[str, Finding] = find_causes(tracer, traces, names) if names else {}
    causes |= {name: ("wrong weight axis", text) for name, text in misplaced.items()}
    # Some layer always has the most rounding error. A mistake of about its size is the better lead.
    most = max((effects.get(name, 0.0) for name in names), default=0.0)

    def is_mistake(name: str) -> bool:
        return causes[name][0] in _MISTAKES and (name in lone or effects.get(name, 0.0) >= most / 10)

    if not (names and causes[names[0]][0] == "overflow"):
        names.sort(key=lambda name: not is_mistake(name))
    return [
        Suspect(
            **rows[name].model_dump(include={"node", "op", "tensor", "type", "own_db", "inherited_db"}),
            cause=causes[name][0],
            detail=causes[name][1],
            effect_db=decibels(1.0, math.inf if effects[name] >= 1e6 else effects[name]) if name in effects else None,
        )
        for name in names[:_MOST_SUSPECTS]
    ]
