"""Lowers plans and simulates them, on the samples that each part of a search may see."""

from __future__ import annotations

import contextlib
from functools import cached_property

from trtamp.artifacts.plan import Plan
from trtamp.artifacts.verification import Verification
from trtamp.compiler.early_exit import AMPLE_MARGIN, VERIFIED, first_look
from trtamp.compiler.search.trials import Split
from trtamp.compiler.setup import Setup
from trtamp.errors import InputError
from trtamp.graph.model import Model
from trtamp.graph.type_counts import has_quantizers
from trtamp.lowering.lower import lower
from trtamp.verification.emulate import without_quantizers
from trtamp.verification.layerwise.error_jumps import jumps, tracer_for
from trtamp.verification.verifier import Verifier

_SEARCH_SAMPLES = 64
_SENSITIVITY_SAMPLES = 8
_USUAL_OUTPUT_BYTES = 2**18
_NEAR_MISS = 3.0
_REROUNDED = 2.25  # rounding the same values anew doubles the squared difference


class Evaluator:
    def __init__(self, setup: Setup, early_exit: bool = False) -> None:
        """With `early_exit`, a first plan that is far within tolerance on some of the validation set skips the rest."""
        self._source, self._model, self._data = setup.source, setup.model, setup.data_split
        self._tolerance, self._progress = setup.tolerance, setup.progress
        self._engine_excess, self._early_exit = 1.0, early_exit
        self._last: tuple[Plan, Model] | None = None
        self._verifiers: dict[Split, Verifier] = {}

    def make_room_for(self, engine: Verification | None, simulated: Verification | None) -> bool:
        """An engine's kernels may tip a narrow pass over the line. Then, once, plans must pass by that much more."""
        if not (engine and simulated and engine.passed is False and self._engine_excess == 1):
            return False
        if not engine.excess <= _NEAR_MISS * simulated.excess:
            return False
        self._engine_excess = engine.excess / simulated.excess
        return True

    def lowered(self, plan: Plan) -> Model:
        if self._last is None or self._last[0] is not plan:
            self._last = None  # its weights are freed first
            with self._progress.stage("lower"):
                self._last = plan, lower(self._model, plan)
        return self._last[1]

    def suspects(self, plan: Plan, failed: Verification, split: Split) -> list[list[str]]:
        samples = self.verifier(split).samples
        worst = samples.at(each.position for each in failed.worst_samples[:1]) if failed.worst_samples else samples
        with self._progress.stage("search"), contextlib.suppress(InputError):
            tracer = tracer_for(self._model, plan, self.lowered(plan), [worst.one()])
            pairing = tracer.pairing
            return [
                [node.name for each in (name, *pairing.before(name)) for node in pairing.reference_nodes(each)]
                for name in jumps(pairing, tracer.totals(list(pairing.twins)))
            ]
        return []

    def evaluate(self, plan: Plan, split: Split) -> Verification:
        if split is Split.VALIDATION and (found := self._first_look(plan)):
            return found
        found = self.verifier(split).verify(self.lowered(plan))
        if found.passed is False and self._tolerance.is_default and found.noise <= _REROUNDED * self._own_rounding:
            outputs = {name: each.replace(failures=()) for name, each in found.outputs.items()}
            text = "the source's own rounding"
            return found.replace(passed=True, failures=(), excess=0.0, outputs=outputs, tolerance=text)
        if found.passed and (excess := found.excess * self._engine_excess) > 1:
            return found.replace(
                passed=False, excess=excess, failures=("it leaves no room for the engine's own error",)
            )
        return found

    def _first_look(self, plan: Plan) -> Verification | None:
        data_split, early, self._early_exit = self._data, self._early_exit, False
        if not (early and data_split.validation and data_split.validation.count >= 2 * VERIFIED):
            return None
        samples = first_look(data_split.validation, data_split.validation.count // 2)
        verifier = Verifier(self._source, samples, data_split.origin, self._tolerance, None, self._progress)
        found = verifier.verify(self.lowered(plan))
        return found if found.excess * AMPLE_MARGIN <= 1 else None

    @cached_property
    def _own_rounding(self) -> float:
        """In a model with quantizers, the least change flips roundings. No plan can stay closer than they do."""
        if not has_quantizers(self._model):
            return -1.0
        found = self.verifier(Split.VALIDATION).verify(without_quantizers(self._model))
        return -1.0 if found.is_broken else found.noise

    def verifier(self, split: Split) -> Verifier:
        data = self._data
        calibration = data.calibration if data.calibration and not data.calibration.generated else None
        # Labels belong to the validation set, and a function may rely on seeing just that.
        needs_validation = self._tolerance.check or (data.labels is not None and len(data.real) > 1)
        if split is Split.SEARCH and (needs_validation or calibration is None):
            split = Split.VALIDATION
        if split not in self._verifiers:
            assert data.validation is not None
            samples, stage = data.validation, "verify"
            if split is not Split.VALIDATION:  # large outputs hold more evidence each, and take long to compare
                share = min(1.0, _USUAL_OUTPUT_BYTES / self.verifier(Split.VALIDATION).bytes_per_sample)
                count = _SEARCH_SAMPLES if split is Split.SEARCH else _SENSITIVITY_SAMPLES
                samples, stage = (calibration or samples).spread(round(count * max(share, 1 / 8))), "search"
            self._verifiers[split] = (
                Verifier.measuring(self._source, samples, self._progress, stage)
                if split is Split.SENSITIVITY
                else Verifier(self._source, samples, data.origin, self._tolerance, data.labels, self._progress, stage)
            )
        return self._verifiers[split]
