"""Lowers plans and judges them, on the samples that each part of a search may see."""

from __future__ import annotations

import contextlib
from functools import cached_property

from trtamp.artifacts.plan import Plan
from trtamp.artifacts.verification import Verification
from trtamp.compiler.data_split import Evidence
from trtamp.compiler.early_exit import AMPLE_MARGIN, VERIFIED, first_look
from trtamp.compiler.search.fallback import Judges
from trtamp.errors import InputError
from trtamp.graph.model import Model
from trtamp.graph.type_counts import has_quantizers
from trtamp.lowering.lower import lower
from trtamp.progress import Progress
from trtamp.verification.emulate import without_quantizers
from trtamp.verification.layerwise.error_jumps import jumps, tracer_for
from trtamp.verification.tolerance import Tolerance
from trtamp.verification.verifier import Verifier

_STEERING_SAMPLES = 64
_PROBING_SAMPLES = 8
_USUAL_OUTPUT_BYTES = 2**18
_NEAR_MISS = 3.0
_REROUNDED = 2.25  # rounding the same values anew doubles the squared difference


class Court:
    def __init__(
        self,
        source: Model,
        model: Model,
        evidence: Evidence,
        tolerance: Tolerance,
        progress: Progress,
        screened: bool = False,
    ) -> None:
        """`model` is the prepared graph that plans are for. If `screened`, a plan that is far within tolerance on some
        of the held-out samples is not run on the rest.
        """
        self._source, self._model, self._evidence = source, model, evidence
        self._tolerance, self._progress = tolerance, progress
        self._engine_excess, self._screened = 1.0, screened
        self._last: tuple[Plan, Model] | None = None
        self._verifiers: dict[int | None, Verifier] = {}

    @property
    def judges(self) -> Judges:
        return Judges(
            held_out=lambda plan: self._judge(plan, None),
            steering=lambda plan: self._judge(plan, _STEERING_SAMPLES),
            probing=lambda plan: self._judge(plan, _PROBING_SAMPLES),
            suspects=self._suspects,
        )

    @property
    def held_out(self) -> Verifier:
        return self._verifier(None)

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

    def _suspects(self, plan: Plan, failed: Verification, held_out: bool) -> list[list[str]]:
        samples = self._verifier(None if held_out else _STEERING_SAMPLES).samples
        worst = samples.at(each.position for each in failed.worst_samples[:1]) if failed.worst_samples else samples
        with self._progress.stage("search"), contextlib.suppress(InputError):
            tracer = tracer_for(self._model, plan, self.lowered(plan), [worst.one()])
            pairing = tracer.pairing
            return [
                [node.name for each in (name, *pairing.before(name)) for node in pairing.reference_nodes(each)]
                for name in jumps(pairing, tracer.totals(list(pairing.twins)))
            ]
        return []

    def _judge(self, plan: Plan, count: int | None) -> Verification:
        if count is None and (found := self._first_look(plan)):
            return found
        found = self._verifier(count).judge(self.lowered(plan))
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
        evidence, screened, self._screened = self._evidence, self._screened, False
        if not (screened and evidence.verifying and evidence.verifying.count >= 2 * VERIFIED):
            return None
        samples = first_look(evidence.verifying, evidence.verifying.count // 2)
        verifier = Verifier(self._source, samples, evidence.origin, self._tolerance, None, self._progress)
        found = verifier.judge(self.lowered(plan))
        return found if found.excess * AMPLE_MARGIN <= 1 else None

    @cached_property
    def _own_rounding(self) -> float:
        """In a model with quantizers, the least change flips roundings. No plan can stay closer than they do."""
        if not has_quantizers(self._model):
            return -1.0
        found = self._verifier(None).judge(without_quantizers(self._model))
        return -1.0 if found.is_broken else found.noise

    def _verifier(self, count: int | None) -> Verifier:
        """For the held-out samples, or for that many of the others."""
        evidence = self._evidence
        assert evidence.verifying is not None
        # Labels belong to the held-out samples, and a function may rely on seeing just those.
        needs_held_out = self._tolerance.check or (evidence.labels is not None and len(evidence.real) > 1)
        if count == _STEERING_SAMPLES and (needs_held_out or not evidence.observed or evidence.observed.generated):
            count = None
        if count not in self._verifiers:
            real = evidence.observed if evidence.observed and not evidence.observed.generated else evidence.verifying
            samples = evidence.verifying
            if count is not None:  # large outputs hold more evidence each, and take long to compare
                share = min(1.0, _USUAL_OUTPUT_BYTES / self._verifier(None).bytes_per_sample)
                samples = real.spread(round(count * max(share, 1 / 8)))
            stage = "verify" if count is None else "search"
            self._verifiers[count] = (
                Verifier.measuring(self._source, samples, self._progress, stage)
                if count == _PROBING_SAMPLES
                else Verifier(
                    self._source, samples, evidence.origin, self._tolerance, evidence.labels, self._progress, stage
                )
            )
        return self._verifiers[count]
