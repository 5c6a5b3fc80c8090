"""A greedy search for a small set of layers whose fallback brings a candidate within tolerance."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from trtamp.artifacts.plan import Decision, Plan
from trtamp.artifacts.verification import EXACT_DB, Verification
from trtamp.debugging.diagnosis import Cure, Suspect
from trtamp.debugging.splice import splice
from trtamp.graph.model import Model
from trtamp.graph.op_table import Trait, has
from trtamp.graph.type_constraints import signature_of
from trtamp.lowering.lower import lower
from trtamp.numerics import FP16_MAX, MASKED, QUANTIZED_NAMES
from trtamp.planning.analysis import HEADROOM
from trtamp.verification.layerwise.match_tensors import Pairing
from trtamp.verification.layerwise.minimize import pruned
from trtamp.verification.layerwise.tensor_stats import TensorRow
from trtamp.verification.verifier import Verifier

_WORTH_PRUNING = 8


class Curer:
    def __init__(self, pairing: Pairing, halved: Container[str], pinnable: Mapping[str, str]) -> None:
        """Layers in `halved` need only FP16. `pinnable` has the operator of each node that a compile would keep."""
        self._pairing, self._halved, self._pinnable = pairing, halved, pinnable

    def find(self, ranked: Sequence[str], counts: Sequence[int], quick: Verifier, full: Verifier) -> Cure | None:
        """Takes each of `counts` of the worst layers, then ever more, until that is enough. Needless ones go back."""

        @cache
        def tried(verifier: Verifier, chosen: frozenset[str]) -> Verification:
            return verifier.verify(self._cured(chosen))

        def enough(chosen: Iterable[str], verifier: Verifier = quick) -> bool:
            return not tried(verifier, frozenset(chosen)).failures

        too_few, count = counts[0] - 1, counts[0]
        while count < len(ranked) and not enough(ranked[:count]):
            too_few, count = count, next((each for each in counts if each > count), min(2 * count, len(ranked)))
        if (middle := (too_few + count) // 2) > too_few and enough(ranked[:middle]):
            count = middle
        chosen = frozenset(ranked[:count])
        if count <= _WORTH_PRUNING:
            last, others = ranked[count - 1], [[name] for name in reversed(ranked[: count - 1])]
            chosen = pruned(others, lambda rest: enough(rest | {last}), _WORTH_PRUNING) | {last}
        while not enough(chosen, full):
            if len(chosen) == len(ranked):
                return None
            count = count if len(chosen) < count else min(2 * count, len(ranked))
            chosen = frozenset(ranked[:count])
        keep = {name: kind for name, kind in self._types(chosen).items() if name in self._pinnable}
        return Cure(keep=keep, flags=self._flags(keep), verification=tried(full, chosen))

    def _flags(self, keep: Mapping[str, str]) -> tuple[str, ...]:
        """Joined by "=", so that a name that starts with a dash is not read as an option."""
        by_op: dict[str, list[str]] = {}
        for name, op in self._pinnable.items():
            by_op.setdefault(op, []).append(name)
        types = {op: {keep.get(name) for name in names} for op, names in by_op.items() if len(names) > 2}
        whole = {op: kind for op, found in types.items() if len(found) == 1 and (kind := found.pop())}
        singles = (f"--keep={name}={kind}" for name, kind in keep.items() if self._pinnable[name] not in whole)
        return (*(f"--keep-op={op}={kind}" for op, kind in whole.items()), *singles)

    def _types(self, chosen: Collection[str]) -> dict[str, str]:
        pairing = self._pairing
        types: dict[str, str] = {}
        for name in (name for name in pairing.twins if name in chosen):
            half = name in self._halved
            for node in pairing.reference_nodes(name):
                signature = signature_of(node, pairing.reference.opset)
                # What only moves values is exact in FP16, unless they overflow it.
                if signature and not node.reads_only_shape and not (half and has(node, Trait.MOVES)):
                    fits = half and bool(signature.inputs) and "fp16" in signature.allowed
                    types[node.name] = "fp16" if fits and types.get(node.name) != "fp32" else "fp32"
        return types

    def _cured(self, chosen: Collection[str]) -> Model:
        pairing = self._pairing
        halves = {name: Decision(type="fp16") for name, kind in self._types(chosen).items() if kind == "fp16"}
        donor = lower(pairing.reference, Plan(model="", precision="fp16", opset=pairing.reference.opset, nodes=halves))
        return splice(pairing.candidate, donor, pairing.originals, [pairing.twins[name] for name in chosen])


def cure_order(
    pairing: Pairing,
    rows: Mapping[str, TensorRow],
    sensitivity: Mapping[str, float],
    suspects: Iterable[Suspect],
    verdict: Verification,
) -> tuple[list[str], list[int]]:
    """The layers in the order in which they fall back, and how many are worth trying first."""
    broken = [name for name in sensitivity if rows[name].own_db == -EXACT_DB]
    if not broken:  # errors add up, so fewer of the worst layers than this cannot be enough
        left = np.cumsum(list(sensitivity.values())[::-1])[::-1]
        # A layer that magnifies its input's rounding is cured only together with the layer that makes that input.
        makers = {each.tensor: pairing.before(each.tensor) for each in suspects if each.cause == "magnified rounding"}
        order = dict.fromkeys(each for name in sensitivity for each in (name, *makers.get(name, ())))
        return list(order), [1 if verdict.is_broken else max(1, int((left > 2 * left[0] / verdict.excess).sum()))]
    # What comes near FP16's limit on the traced samples may pass it on others.
    high = {name for name, row in rows.items() if FP16_MAX / HEADROOM < row.fp32.peak < -MASKED}
    near = [name for name in rows if rows[name].type == "fp16" and not high.isdisjoint([name, *pairing.before(name)])]
    return list(dict.fromkeys([*broken, *near, *sensitivity])), [1, len(broken), len({*broken, *near})]


def fit_for_fp16(pairing: Pairing, rows: Mapping[str, TensorRow]) -> set[str]:
    """Quantized layers that FP16 holds with room to spare."""
    roomy = {name for name, row in rows.items() if 2**-8 < row.fp32.peak < FP16_MAX / HEADROOM}
    quantized = (name for name in roomy if rows[name].type in QUANTIZED_NAMES.values())
    return {name for name in quantized if roomy.issuperset(pairing.before(name))}
