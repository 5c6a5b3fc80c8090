"""The search for weight-only formats. Weights are rounded best for one mix of formats, so the mix is guessed first."""

from __future__ import annotations

from collections.abc import Mapping

from trtamp.compiler.search.cost import Cost, cheapest
from trtamp.compiler.search.sensitivity import Group
from trtamp.compiler.search.trials import NONE, Names, Split, Trial, Trials

_LEFT_BY_REFITTING = 0.55  # of the error, on the transformers that it was measured on
_LOWEST, _AIM = 0.7, 0.83  # error ratios; a plan below the first is worth making smaller
_MOST_TRIALS = 4


def refitted_fallback(
    trials: Trials, accept: Split, sensitivity: Mapping[Group, float], cost: Cost, to_fp32: Names
) -> Trial | None:
    """None if no plan near the guess passes. The weights have learned the samples that steer, so `accept` steers."""
    costs = {group: cost.of_fallback(group) for group in sensitivity}

    def leaving(allowed: float) -> Names:
        return frozenset(name for group in cheapest(sensitivity, costs, allowed) for name in group)

    def corrected(allowed: float, ratio: float) -> float:
        """Errors add up, so a plan's error ratio says what share of the error may stay."""
        return min(max(allowed * (_AIM - floor) / max(ratio - floor, 1e-9), 0.0), 1.0)

    floor = _LEFT_BY_REFITTING * trials.floor_ratio(accept, leaving(0), to_fp32)
    allowed = corrected(1.0, _LEFT_BY_REFITTING * trials.error_ratio(accept, NONE, to_fp32))
    if not allowed:
        return None
    trials, best, good, bad = trials.refitted(trials.fallbacks(leaving(allowed), to_fp32)), None, 0.0, 2.0
    for _ in range(_MOST_TRIALS):
        found = trials.run(accept, leaving(allowed), to_fp32)
        ratio = found.verification.excess
        if found.verification.passed:
            best, good = found, allowed
            if ratio >= _LOWEST or allowed == 1:
                break
        else:
            bad = allowed
        allowed = guess if good < (guess := corrected(allowed, ratio)) < bad else (good + bad) / 2
    return best
