"""The search: first what 16 bits cannot do, then which layers 8 bits cannot. It is greedy."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from trtamp.artifacts.plan import Cause, Decision
from trtamp.compiler.search.cost import Cost, cheapest
from trtamp.compiler.search.refitting import refitted_fallback
from trtamp.compiler.search.sensitivity import Group, measure_sensitivity
from trtamp.compiler.search.trials import NONE, PER_TOKEN, RUNGS, Names, Split, Trial, Trials
from trtamp.graph.model import Node
from trtamp.graph.op_table import is_heavy
from trtamp.graph.type_counts import SUMMING
from trtamp.numerics import FORMATS
from trtamp.planning.planner import Fallbacks
from trtamp.verification.layerwise.minimize import pruned

_TRIALS_FOR_16_BITS = 24
_TRIALS_FOR_SUMS = 8
_SUSPECTS_TRIED = (1, 4)
_STEERING_TRIALS = 4
_SECOND_LOOKS = 2
_MARGIN = 0.85  # aims below the tolerance, so that other samples pass too
_FAR_OFF = 2.0  # a first plan with this error ratio would fail on other samples too, so it is not run on them
_PER_TOKEN_SHARE = 0.75  # of what a layer gains, the most that its scales may take back
_TOO_LITTLE = Decision(
    type="fp16",
    cause=Cause.NO_GAIN,
    reason="so little around it could stay in 8 bits within the tolerance that FP16 is as fast",
)


def find_fallbacks(trials: Trials, own_noise: Callable[[], Mapping[str, float]], cost: Cost, guess: Fallbacks) -> Trial:
    """`guess` is an earlier search's result. If nothing passes, the result is the most exact that the pins allow."""
    if guess and (again := trials.again(Split.ALL, guess)).verification.passed:
        return again
    first = trials.run(Split.ALL)
    if first.verification.passed is not False:
        return first
    # A run on all the data is costly. So the validation set alone accepts plans, unless it is blind to the fault.
    if not trials.passes(Split.VALIDATION, NONE):
        found = _search(trials, Split.VALIDATION, own_noise, cost)
        if not found.verification.passed or (found := trials.judge(Split.ALL, found)).verification.passed:
            return found
    return _search(trials, Split.ALL, own_noise, cost)


def _search(trials: Trials, accept: Split, own_noise: Callable[[], Mapping[str, float]], cost: Cost) -> Trial:
    first = trials.run(accept)
    planner = trials.planner
    free = [node for node in planner.analysis.signatures if node not in planner.pinned]
    quantized = frozenset(node.name for node in free if first.plan.nodes[node.name].quantizers)
    kinds = {name: each.type for name, each in first.plan.nodes.items() if name in quantized and each.is_quantized}
    in_blocks = frozenset(name for name, kind in kinds.items() if FORMATS[kind].blocks)
    rung = RUNGS[FORMATS[first.plan.precision].wider or "w8a16"]
    to_fp32 = NONE
    # If 8 bits for all would pass, 16 are not at fault.
    if not (in_blocks and trials.with_instead(in_blocks, rung).passes(accept, NONE, NONE)):
        if (needs := _needs_of_16_bits(trials, accept, free, quantized)) is None:
            return trials.run(accept, quantized, frozenset(node.name for node in free))
        trials, to_fp32 = needs
    groups = planner.assigner.sites.groups_among(kinds.keys() - to_fp32)
    own = own_noise() if groups else {}
    prior = {name: own.get(name, 1e-4) for group in groups for name in group}
    if (narrowest := list(filter(in_blocks.issuperset, groups))) and not trials.passes(accept, NONE, to_fp32):
        wider = trials.with_instead(in_blocks, rung)
        fits = wider.passes(accept, NONE, to_fp32)
        trials, groups = (trials.falling_back_to(rung), narrowest) if fits else (wider, groups)
    trials, sensitivity = _with_scales_per_token(trials, accept, groups, prior, cost, to_fp32)
    refitted = refitted_fallback(trials, accept, sensitivity, cost, to_fp32) if trials.refit and sensitivity else None
    return refitted or quantized_fallback(trials, accept, sensitivity, cost, to_fp32)


def _needs_of_16_bits(
    trials: Trials, accept: Split, free: Sequence[Node], quantized: Names
) -> tuple[Trials, Names] | None:
    """Trials with the FP32 accumulation that is needed, and the nodes that need FP32. None if that is not enough."""
    first = trials.run(accept).plan
    summing = [node.name for node in free if node.kind in SUMMING and first.nodes[node.name].computes_in == "fp16"]
    # FP32 accumulation costs less than FP32. So all have it while FP32 is sought, and then only those that need it.
    needs_more = bool(summing) and not trials.passes(accept, quantized)
    widest = trials.summing_in_fp32(frozenset(summing)) if needs_more else trials
    if (to_fp32 := float_fallback(widest, accept, free, quantized)) is None:
        return None
    narrow = [name for name in summing if name not in to_fp32]
    return needed_fp32_sums(trials, accept, narrow, quantized, to_fp32) if needs_more else trials, to_fp32


def float_fallback(trials: Trials, accept: Split, free: Sequence[Node], quantized: Names) -> Names | None:
    """The nodes that need FP32 even with nothing quantized. None if FP32 for all that are `free` is not enough."""
    if trials.passes(accept, quantized):
        return NONE
    names = frozenset(node.name for node in free)
    # Some faults show on one sample in many, and then only the samples that showed it can steer.
    steering = accept if trials.passes(Split.SEARCH, quantized) else Split.SEARCH
    to_fp32 = _around_a_jump(trials, accept, steering, quantized, names)
    if not to_fp32 and not trials.passes(accept, quantized, names):
        return None
    halves = [[node.name for node in free if is_heavy(node) == heavy] for heavy in (True, False)]
    for split in (steering, accept):
        if not trials.passes(accept, quantized, to_fp32):
            to_fp32 = pruned(halves, partial(trials.passes, split, quantized), _TRIALS_FOR_16_BITS)
    return to_fp32


def needed_fp32_sums(trials: Trials, accept: Split, names: Sequence[str], quantized: Names, to_fp32: Names) -> Trials:
    """With FP32 accumulation for those of `names` that need it. With all of them, the plan passes."""

    def passes(split: Split, wide: Names) -> bool:
        return trials.summing_in_fp32(wide).passes(split, quantized, to_fp32)

    if passes(accept, NONE):
        return trials
    steering = accept if passes(Split.SEARCH, NONE) else Split.SEARCH
    needed = pruned([names], partial(passes, steering), _TRIALS_FOR_SUMS)
    return trials.summing_in_fp32(needed if passes(accept, needed) else frozenset(names))


def quantized_fallback(
    trials: Trials, accept: Split, sensitivity: Mapping[Group, float], cost: Cost, to_fp32: Names
) -> Trial:
    """Leave in float the groups with the most error for their cost, until the plan passes."""
    costs = {group: cost.of_fallback(group) for group in sensitivity}

    def leaving(allowed: float) -> Names:
        return frozenset(name for group in cheapest(sensitivity, costs, allowed) for name in group)

    # Errors add up, so a plan's error ratio says what share of the error may stay. Each trial corrects that.
    allowed, good, bad, steps, second_looks, aim = 1.0, 0.0, 1.0, 0, 0, math.inf
    floor = trials.floor_ratio(accept, leaving(0), to_fp32)
    far_off = not to_fp32 and _FAR_OFF < trials.error_ratio(accept, NONE, to_fp32) < math.inf
    while sensitivity:
        chosen = leaving(allowed)
        ratio = trials.error_ratio(accept if far_off and not chosen else Split.SEARCH, chosen, to_fp32)
        good, bad = (allowed, bad) if ratio <= _MARGIN else (good, allowed)
        if good == 1.0 or (good == allowed and ratio > _MARGIN * 0.7) or (steps := steps + 1) > _STEERING_TRIALS:
            break
        kept = [group for group in sensitivity if chosen.isdisjoint(group)]
        if _FAR_OFF * aim < ratio < math.inf and len(kept) > 1 and second_looks < _SECOND_LOOKS:
            # A sensitive layer hides among those that stayed, in a stretch that was not worth halving before.
            prior = {name: sensitivity[group] / len(group) for group in kept for name in group}
            probe = partial(trials.error_alone, trials.planner.plan(trials.fallbacks(chosen, to_fp32)))
            sensitivity = {**sensitivity, **measure_sensitivity(kept, prior, probe)}
            allowed = sum(sensitivity[group] for group in kept) / sum(sensitivity.values())
            good, bad, second_looks, steps = 0.0, allowed, second_looks + 1, steps - 1
        guess, aim = allowed * (_MARGIN * 0.95 - floor) / (ratio - floor) if floor < ratio < math.inf else 0.0, _MARGIN
        allowed = guess if good < guess < bad else math.sqrt(max(good, bad / 64) * bad)
    allowed = good or allowed
    while not trials.passes(accept, chosen := leaving(allowed), to_fp32):
        factor = min(max(_MARGIN / trials.error_ratio(accept, chosen, to_fp32), 0.25), 0.8)
        while leaving(allowed) == chosen and allowed:
            allowed = allowed * factor if allowed > 1e-9 else 0.0
        if not allowed and leaving(0) == chosen:
            break
    found = trials.run(accept, chosen, to_fp32)
    searched = {name for group in sensitivity for name in group}
    if chosen and (losing := cost.at_a_loss(found.plan) & searched):
        why = searched if losing >= searched - chosen else losing
        fewer = trials.again(
            accept, {**found.fallbacks, **{name: _TOO_LITTLE for name in why if not found.plan.nodes[name].fp32_sums}}
        )
        return fewer if fewer.verification.passed or not found.verification.passed else found
    return found


def _with_scales_per_token(
    trials: Trials, accept: Split, groups: Sequence[Group], prior: Mapping[str, float], cost: Cost, to_fp32: Names
) -> tuple[Trials, dict[Group, float]]:
    """For the layers where that costs nothing, and for those that would otherwise fall back. Also the sensitivities."""
    layers = {node.name: layer for node, layer in trials.planner.assigner.sites.layers.items()}
    able = [
        group
        for group in groups
        if all(name in layers and trials.planner.assigner.scales_per_token(layers[name]) for name in group)
    ]
    prices = {group: cost.of_per_token(group) for group in able}
    trials = trials.with_instead((name for group in able if prices[group] <= 0 for name in group), PER_TOKEN)
    first = trials.run(accept, NONE, to_fp32)
    if first.verification.passed and prices and min(prices.values()) <= 0:
        return trials, {}
    sensitivity = measure_sensitivity(groups, prior, partial(trials.error_alone, first.plan))
    costs = {group: cost.of_fallback(group) for group in groups}
    allowed = _MARGIN / max(first.verification.excess, 1.0)
    worst = set(cheapest(sensitivity, costs, allowed if allowed > 0 else 0.0))
    if not (
        more := [group for group in able if group in worst and 0 < prices[group] < _PER_TOKEN_SHARE * costs[group]]
    ):
        return trials, sensitivity
    names = [name for group in more for name in group]
    trials = trials.with_instead(names, PER_TOKEN)
    left = trials.error_alone(trials.planner.plan(trials.fallbacks(NONE, to_fp32)), names) / sum(
        sensitivity[group] for group in more
    )
    return trials, sensitivity | {group: sensitivity[group] * min(left, 1.0) + 1e-30 for group in more}


def _around_a_jump(trials: Trials, accept: Split, split: Split, quantized: Names, free: Names) -> Names:
    """Most 16-bit faults lie in one place, which a trace finds sooner than halving. Empty if this one does not."""
    failed = trials.run(split, quantized)
    suspects = trials.evaluator.suspects(failed.plan, failed.verification, split)
    for count in _SUSPECTS_TRIED:
        names = dict.fromkeys(name for group in suspects[:count] for name in group if name in free)
        narrow = [name for name in names if failed.plan.nodes[name].type != "fp32"]
        if trials.passes(split, quantized, frozenset(narrow)):
            needed = pruned([narrow], partial(trials.passes, split, quantized), _TRIALS_FOR_16_BITS // 2)
            return needed if trials.passes(accept, quantized, needed) else NONE
    return NONE
