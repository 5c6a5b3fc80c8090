"""Finds few layers that bring a candidate within tolerance once they are wide, by trying it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Sequence
from functools import cache

from trtamp.comparison.verifier import Verification, Verifier
from trtamp.debugging.pairing import Pairing
from trtamp.debugging.splicing import splice
from trtamp.documents import Record
from trtamp.graph.model import Model
from trtamp.graph.signature import signature_of
from trtamp.lowering.lower import lower
from trtamp.plan import Decision, Plan
from trtamp.search.subsets import pruned

_PRUNING_TRIALS = 4


class Cure(Record):
    keep: dict[str, str]
    """The type for each of the source's nodes, as `compile` takes it."""
    flags: tuple[str, ...]
    """The same as command-line arguments."""
    verification: Verification
    """Of the candidate with those nodes taken from the source."""


class Curer:
    def __init__(self, pairing: Pairing, halved: Container[str], pinnable: Container[str]) -> None:
        """Layers in `halved` need only FP16. Nodes that are not `pinnable` are gone before a pin could apply."""
        self._pairing, self._halved, self._pinnable = pairing, halved, pinnable

    def find(self, ranked: Sequence[str], quick: Verifier, full: Verifier) -> Cure | None:
        """Takes ever more of the worst layers until that is enough, and then puts back those that need not go."""

        @cache
        def tried(verifier: Verifier, chosen: frozenset[str]) -> Verification:
            return verifier.judge(self._cured(chosen))

        def enough(verifier: Verifier) -> Callable[[frozenset[str]], bool]:
            return lambda chosen: bool(chosen) and not tried(verifier, chosen).failures

        counts = sorted({min(4**power, len(ranked)) for power in range(len(ranked).bit_length())})
        count = next((each for each in counts if enough(quick)(frozenset(ranked[:each]))), len(ranked))
        too_few = count // 4
        for _ in range(2):
            if (middle := (too_few + count) // 2) > too_few:
                too_few, count = (too_few, middle) if enough(quick)(frozenset(ranked[:middle])) else (middle, count)
        chosen = frozenset(ranked[:count])
        if count <= 2 * _PRUNING_TRIALS:
            chosen = pruned(
                [[name] for name in reversed(ranked[: count - 1])],
                lambda rest: enough(quick)(rest | {ranked[count - 1]}),
                _PRUNING_TRIALS,
            ) | {ranked[count - 1]}
        while not enough(full)(chosen):
            if len(chosen) == len(ranked):
                return None
            count = min(count if len(chosen) < count else 2 * count, len(ranked))
            chosen = frozenset(ranked[:count])
        keep = self._types(chosen, self._pinnable)
        return Cure(keep=keep, flags=_flags(keep), verification=tried(full, chosen))

    def _types(self, chosen: Collection[str], among: Container[str] | None = None) -> dict[str, str]:
        pairing = self._pairing
        types: dict[str, str] = {}
        for name in (name for name in pairing.twins if name in chosen):
            for node in pairing.reference_nodes(name):
                signature = signature_of(node, pairing.reference.opset)
                if signature and node.op not in ("Shape", "Size") and (among is None or node.name in among):
                    half = name in self._halved and bool(signature.inputs) and "fp16" in signature.allowed
                    types[node.name] = "fp16" if half and types.get(node.name) != "fp32" else "fp32"
        return types

    def _cured(self, chosen: Collection[str]) -> Model:
        pairing = self._pairing
        halves = {name: Decision(type="fp16") for name, kind in self._types(chosen).items() if kind == "fp16"}
        donor = lower(pairing.reference, Plan(model="", precision="fp16", opset=pairing.reference.opset, nodes=halves))
        return splice(pairing.candidate, donor, pairing.originals, [pairing.twins[name] for name in chosen])


def _flags(keep: dict[str, str]) -> tuple[str, ...]:
    # Joined by "=", so that a name that starts with a dash is not read as an option.
    return tuple(f"--keep={name}={kind}" for name, kind in keep.items())
