"""Lowers plans and simulates them, on the samples that each part of a search may see."""

from __future__ import annotations

import contextlib
import heapq
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from trtamp.artifacts.plan import Plan
from trtamp.artifacts.verification import Verification
from trtamp.compiler.search.trials import Split, are_alike
from trtamp.compiler.setup import Setup
from trtamp.data.samples import Samples
from trtamp.data.spool import Spool
from trtamp.errors import InputError
from trtamp.graph.model import Model
from trtamp.graph.type_counts import has_quantizers
from trtamp.lowering.lower import lower
from trtamp.verification.chunks import chunked
from trtamp.verification.emulate import without_quantizers
from trtamp.verification.layerwise.error_jumps import jumps, tracer_for
from trtamp.verification.metrics.language import Language
from trtamp.verification.metrics.tensor import TensorMetric
from trtamp.verification.reference import MOST_SURVEYED_BYTES, Reference
from trtamp.verification.simulator import SimulatorRunner
from trtamp.verification.verifier import Observed, Verifier

_SAMPLES = {Split.SEARCH: 64, Split.SENSITIVITY: 8}
_HARD_SAMPLES = 2
_FEWEST_TEXTS = 3  # a text's logits are large, and yet a few tokens cause most of its error
_USUAL_OUTPUT_BYTES = 2**18
_NEAR_MISS = 3.0
_REROUNDED = 2.25  # rounding the same values anew doubles the squared difference


class Evaluator:
    def __init__(self, setup: Setup, recorded: Spool | None = None) -> None:
        """`recorded` has FP32's outputs on the calibration set."""
        self._setup, self._recorded = setup, recorded
        data = setup.data_split
        self._calibration = data.calibration if data.origin == "held-out" else None
        self._engine_excess = 1.0
        self._stretching_failed = False
        self._last: tuple[Plan, Model] | None = None
        self._validated: tuple[Plan, Observed] | None = None
        self._subsets: dict[Split, Verifier] = {}
        self._hard: list[int] = []
        """The positions of calibration samples on which a plan has failed."""

    @cached_property
    def validation(self) -> Verifier:
        setup, data = self._setup, self._setup.data_split
        more = [self._rest] if self._calibration and self._rest.is_surveyed else []
        return Verifier.of(self._held_out, data.origin, setup.tolerance, data.labels, more=more)

    @cached_property
    def _held_out(self) -> Reference:
        assert self._setup.data_split.validation is not None
        return Reference.kept(self._setup.source, self._setup.data_split.validation, self._setup.progress)

    @cached_property
    def _rest(self) -> Reference:
        """Kept on disk if it fits, so that a reused calibration is judged by the same metrics as a fresh one."""
        setup, samples, held = self._setup, self._calibration, self._held_out
        assert samples is not None
        fits = held.nbytes * samples.count / held.samples.count <= MOST_SURVEYED_BYTES
        if self._recorded is None and setup.tolerance.enforced and fits:
            return Reference.kept(setup.source, samples, setup.progress)
        return Reference(setup.source, samples, setup.progress, self._recorded)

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
            with self._setup.progress.stage("lower"):
                self._last = plan, lower(self._setup.model, plan)
        return self._last[1]

    def evaluate(self, plan: Plan, split: Split) -> Verification:
        if split in _SAMPLES:
            return self._adjusted(self._subset(split).verify(self.lowered(plan)))
        with self.validation.simulator(self.lowered(plan)) as runner:
            if self._validated is None or not are_alike(self._validated[0], plan):
                self._validated = plan, self.validation.simulate(runner)
            seen = self._validated[1]
            found = self._adjusted(self.validation.conclude(seen, "simulated"))
            return self._on_everything(runner, seen, found) if split is Split.ALL and found.passed else found

    def suspects(self, plan: Plan, failed: Verification, split: Split) -> list[list[str]]:
        samples = (self._subset(split) if split in _SAMPLES else self.validation).samples
        if split is Split.ALL and self._calibration and self._hard:
            samples = self._calibration.at(self._hard[:1])
        elif failed.worst_samples:
            samples = samples.at([failed.worst_samples[0].position])
        with self._setup.progress.stage("search"), contextlib.suppress(InputError):
            tracer = tracer_for(self._setup.model, plan, self.lowered(plan), [samples.one()])
            pairing = tracer.pairing
            return [
                [node.name for each in (name, *pairing.before(name)) for node in pairing.reference_nodes(each)]
                for name in jumps(pairing, tracer.totals(list(pairing.twins)))
            ]
        return []

    def _on_everything(self, runner: SimulatorRunner, seen: Observed, found: Verification) -> Verification:
        """The validation set's figures stay. The checks are made again on all the samples together."""
        labelled = len(self._setup.data_split.real) == 1
        rest = self._calibration and self.validation.on(self._rest, "verify", labelled)
        with ThreadPoolExecutor(1) as beside:
            # A stretched case is one long call on one core. Once one has failed, it is better to wait for them.
            stretched = beside.submit(self._stretched, runner, found)
            more = rest.simulate(runner) if rest and runner.workers > 1 and not self._stretching_failed else None
            found = stretched.result()
        self._stretching_failed |= not found.passed
        if not (found.passed and rest):
            return found
        more = more or rest.simulate(runner)
        whole = self._adjusted(self.validation.conclude(seen + more, "simulated"))
        if not whole.passed:
            self._note_hard(rest.only_measuring().conclude(more, "simulated"))
        outputs = {
            name: each.replace(**{key: getattr(whole.outputs[name], key) for key in ("broken", "measures", "failures")})
            for name, each in found.outputs.items()
            if name in whole.outputs
        }
        return whole.replace(
            samples=found.samples,
            calibration_samples=rest.samples.count,
            stretched=found.stretched,
            excess=max(found.excess, whole.excess),
            outputs=outputs,
            worst_samples=found.worst_samples,
        )

    def _stretched(self, runner: SimulatorRunner, found: Verification) -> Verification:
        metrics = self.validation.metrics
        unordered = {name for each in metrics for name in each.unordered}
        floors = (each for each in metrics if isinstance(each, TensorMetric))
        unmeasured = unordered | {each.outputs[0] for each in floors if not each.has_floors}
        languages = (each.scores for each in metrics if isinstance(each, Language))
        logits = {each.name for each in languages if each.axis == each.rank - 1}
        results = [(case, case.shortfalls(runner, unmeasured, unordered, logits)) for case in self._setup.stretched]
        run = (case for case, own in results if not case.next_shapes or all(each.excess <= 1 for each in own))
        found = found.replace(stretched=tuple(case.shapes for case in run))
        readings = [each for case, own in results if not case.next_shapes for each in own]
        if failures := tuple(each.complaint for each in readings if each.excess > 1):
            return found.replace(passed=False, failures=failures, excess=max(each.excess for each in readings))
        return found

    def _note_hard(self, failed: Verification) -> None:
        worst = [each.position for each in failed.worst_samples[:_HARD_SAMPLES]]
        if not self._hard:  # the subsets are made again, once, to have them
            self._subsets.clear()
        self._hard = list(dict.fromkeys([*worst, *self._hard]))

    def _adjusted(self, found: Verification) -> Verification:
        if (
            found.passed is False
            and self._setup.tolerance.is_default
            and found.noise <= _REROUNDED * self._own_rounding
        ):
            outputs = {name: each.replace(failures=()) for name, each in found.outputs.items()}
            text = "the source's own rounding"
            return found.replace(passed=True, failures=(), excess=0.0, outputs=outputs, tolerance=text)
        if found.passed and (excess := found.excess * self._engine_excess) > 1:
            return found.replace(
                passed=False, excess=excess, failures=("it leaves no room for the engine's own error",)
            )
        return found

    @cached_property
    def _own_rounding(self) -> float:
        """In a model with quantizers, the least change flips roundings. No plan can stay closer than they do."""
        if not has_quantizers(self._setup.model):
            return -1.0
        found = self.validation.verify(without_quantizers(self._setup.model))
        return -1.0 if found.is_broken else found.noise

    def _subset(self, split: Split) -> Verifier:
        setup, data, validation = self._setup, self._setup.data_split, self.validation
        # Labels belong to the validation set, and a function may rely on seeing just that.
        needs_validation = setup.tolerance.check or (data.labels is not None and len(data.real) > 1)
        if split is Split.SEARCH and (needs_validation or self._calibration is None):
            return validation
        if split not in self._subsets:
            # Large outputs hold more evidence each, and take long to compare.
            share = min(1.0, _USUAL_OUTPUT_BYTES * validation.samples.count / (validation.reference.nbytes + 1))
            count = round(_SAMPLES[split] * max(share, 1 / 8))
            if any(isinstance(each, Language) for each in validation.metrics):
                count = max(count, _FEWEST_TEXTS)
            samples = self._telling(self._rest if self._calibration else validation.reference, count)
            reference = Reference.kept(setup.source, samples, setup.progress)
            verifier = validation.on(reference, "search", labelled=split is Split.SEARCH)
            self._subsets[split] = verifier if split is Split.SEARCH else verifier.only_measuring()
        return self._subsets[split]

    def _telling(self, reference: Reference, count: int) -> Samples:
        """About `count` samples: those that have failed, and those that hold the most evidence for the task."""
        samples, readable = reference.samples, reference.is_surveyed or reference is self.validation.reference
        if samples.prompts and (prefills := set(samples.positions.tolist()) - samples.prompts.keys()):
            samples = samples.at(prefills)  # a decoding call has only one token
        positions = samples.drawn(count).positions.tolist()
        for metric in (each for each in self.validation.metrics if each.has_sparse_evidence and readable):
            chunks = chunked(((batch, outputs, outputs) for batch, outputs in reference), None)
            interest = {
                int(at): each
                for chunk in chunks
                for at, each in zip(chunk.positions, metric.interest(chunk), strict=True)
            }
            positions = heapq.nlargest(count, interest, key=interest.__getitem__)
        return reference.samples.at([*self._hard[:_HARD_SAMPLES], *positions])
