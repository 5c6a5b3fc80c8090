"""Runs candidates against the FP32 source on the same samples, and holds them to a tolerance."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from polygraphy.comparator import IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from trtamp.artifacts.verification import Method, Origin, OutputErrors, Verification, WorstSample, decibels
from trtamp.data.samples import Batch, Samples
from trtamp.graph.model import Model
from trtamp.graph.ort_session import RunError
from trtamp.graph.pipeline_stamp import inner_scores_of, with_inner_scores
from trtamp.numerics import FP32
from trtamp.progress import Progress
from trtamp.verification.chunks import Chunk, Outputs, chunked
from trtamp.verification.metrics.base import Check, Metric, Part
from trtamp.verification.metrics.tasks import find_metrics
from trtamp.verification.metrics.tensor import TensorMetric
from trtamp.verification.reference import Reference
from trtamp.verification.simulator import SimulatorRunner
from trtamp.verification.survey import Survey
from trtamp.verification.tolerance import DEFAULT_SCORE, Limits, Reading, Tolerance

MISSING = "the candidate has no output of that name"

_NONE = Tolerance("int8", enforced=False)
_WORST_SAMPLES = 8
_WORTH_COLLECTING = 2**27


@dataclass
class Observed:
    """What one candidate gave on some samples. Two sets of samples add up."""

    samples: int
    positions: list[np.ndarray] = field(default_factory=list)
    parts: dict[Metric, list[Part]] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)
    """By output: why it is wrong under any tolerance."""
    culprits: list[int] = field(default_factory=list)
    """The positions of samples that break an output."""
    apart: set[str] = field(default_factory=set)
    """Outputs that fail the element-wise limits."""
    whole: list[Chunk] = field(default_factory=list)
    """Kept only for a tolerance function."""
    crash: str | None = None
    hidden: set[str] = field(default_factory=set)
    """The scores before a pipeline's last step, where the candidate does not show them, as an engine does not."""

    def __add__(self, other: Observed) -> Observed:
        return Observed(
            self.samples + other.samples,
            self.positions + other.positions,
            {metric: self.parts.get(metric, []) + other.parts.get(metric, []) for metric in self.parts | other.parts},
            other.broken | self.broken,
            self.culprits + other.culprits,
            self.apart | other.apart,
            crash=self.crash or other.crash,
            hidden=self.hidden | other.hidden,
        )


class Verifier:
    def __init__(
        self,
        reference: Reference,
        metrics: Sequence[Metric],
        origin: Origin,
        tolerance: Tolerance,
        labels: np.ndarray | None,
        stage: str = "verify",
    ) -> None:
        self.reference, self.samples, self.metrics, self.tolerance = reference, reference.samples, metrics, tolerance
        self._origin, self._labels, self._stage = origin, labels, stage
        self._uncollected = 0
        self._inner_scores = set(inner_scores_of(reference.source))

    @classmethod
    def of(
        cls,
        reference: Reference,
        origin: Origin,
        tolerance: Tolerance,
        labels: np.ndarray | None,
        stage: str = "verify",
        more: Sequence[Reference] = (),
    ) -> Verifier:
        """With the metrics that fit the outputs. `more` are other samples of the data, which help to choose those."""
        for each in (reference, *more) if origin != "generated" else ():
            each.require_numbers()
        metrics = find_metrics(Survey(reference.source, [reference, *more]), tolerance.tasks)
        return cls(reference, metrics, origin, tolerance, labels, stage)

    @classmethod
    def measuring(cls, source: Model, samples: Samples, progress: Progress | None = None, stage: str = "") -> Verifier:
        """One that only measures errors, and takes whatever the source gives."""
        reference = Reference.kept(source, samples, progress or Progress())
        return cls.of(reference, "generated", _NONE, None, stage)

    def on(self, reference: Reference, stage: str, labelled: bool = True) -> Verifier:
        """The same checks for other samples. If they are `labelled`, they are from the same data."""
        return Verifier(
            reference, self.metrics, self._origin, self.tolerance, self._labels if labelled else None, stage
        )

    def only_measuring(self) -> Verifier:
        return Verifier(self.reference, self.metrics, self._origin, _NONE, None, self._stage)

    def verify(self, candidate: Model) -> Verification:
        with self.simulator(candidate) as runner:
            return self.conclude(self.simulate(runner), "simulated")

    def verify_outputs(self, results: Iterable[tuple[Batch, Outputs]], method: Method) -> Verification:
        """`results` has every batch of `samples`, in order."""
        return self.conclude(self.observe(results), method)

    def simulator(self, candidate: Model) -> SimulatorRunner:
        # Its FP32 weights are the source's own arrays. The simulator copies the others.
        self._uncollected += sum(4 * each.values.size for each in candidate.constants() if each.dtype != FP32)
        if self._uncollected > _WORTH_COLLECTING:
            gc.collect()  # graphs are cycles, and an earlier candidate's still holds its weights
            self._uncollected = 0
        return SimulatorRunner(with_inner_scores(candidate), self.samples.calls)

    def simulate(self, runner: SimulatorRunner) -> Observed:
        return self.observe(runner.run_all(self.samples, self.reference.progress, self._stage))

    def observe(self, results: Iterable[tuple[Batch, Outputs]]) -> Observed:
        seen = Observed(self.samples.count, parts={metric: [] for metric in self.metrics})
        unordered = {name for metric in self.metrics for name in metric.unordered}
        triples = (
            (batch, expected, actual)
            for (batch, actual), expected in zip(results, self.reference.outputs(), strict=True)
        )
        try:
            for chunk in chunked(triples, self._labels):
                seen.hidden |= self._inner_scores - chunk.candidate.keys()
                for name, reference in (each for each in chunk.reference.items() if each[0] not in seen.hidden):
                    candidate = chunk.candidate.get(name)
                    if fault := breakage(reference, candidate, name in unordered):
                        seen.broken.setdefault(name, fault)
                        seen.culprits += _culprits(chunk, name)[:_WORST_SAMPLES]
                    elif name not in seen.apart and not _is_close(
                        reference, candidate, self.tolerance.limits_for(name)
                    ):
                        seen.apart.add(name)
                for metric in (
                    each for each in self.metrics if seen.hidden.union(seen.broken).isdisjoint(each.outputs)
                ):
                    if (
                        any(chunk.reference[name].size for name in metric.outputs)
                        or isinstance(metric, TensorMetric)
                        or metric.unordered
                    ):
                        with np.errstate(over="ignore", invalid="ignore"):
                            seen.parts[metric].append(metric.observe(chunk))
                seen.positions.append(chunk.positions)
                seen.whole += [chunk] if self.tolerance.check else []
        except RunError as error:  # FP32 ran on these inputs, so rounding has moved an index or a shape
            seen.crash = str(error)
        return seen

    def conclude(self, seen: Observed, method: Method) -> Verification:
        tolerance, positions = self.tolerance, np.concatenate([*seen.positions, np.zeros(0, np.int64)])
        outputs, by_default, noise = ({}, {}, np.zeros(0)) if seen.crash else self._errors(seen, len(positions))
        if outputs and not seen.hidden:
            tolerance.require_measurable(outputs)
        readings = {name: tolerance.shortfalls(name, each, name not in seen.apart) for name, each in outputs.items()}
        general = [Reading(seen.crash, math.inf)] if seen.crash else _in_outputs(readings)
        if tolerance.check and seen.whole and not _failures(general):
            sides = (_joined([each.reference for each in seen.whole]), _joined([each.candidate for each in seen.whole]))
            shown = ({name: each for name, each in side.items() if name not in self._inner_scores} for side in sides)
            general += [] if tolerance.check(*shown) else [Reading("the tolerance function returned false", math.inf)]
        worst = dict.fromkeys(seen.culprits, math.inf)
        for index in np.argsort(-noise, kind="stable")[:_WORST_SAMPLES]:
            worst.setdefault(int(positions[index]), float(noise[index]))
        default = _in_outputs({name: tolerance.default_readings(each) for name, each in by_default.items()})
        return Verification(
            method=method,
            samples=seen.samples,
            data=self._origin,
            tolerance=tolerance.text,
            passed=not _failures(general) if tolerance.enforced else None,
            failures=_failures(general),
            default_failures=() if tolerance.is_default or not tolerance.enforced else _failures(default),
            excess=max((each.excess for each in general), default=0.0),
            outputs={name: each.replace(failures=_failures(readings[name])) for name, each in outputs.items()},
            worst_samples=tuple(
                WorstSample(position=at, sqnr_db=decibels(1, share)) for at, share in worst.items() if share
            )[:_WORST_SAMPLES],
        )

    def _errors(
        self, seen: Observed, count: int
    ) -> tuple[dict[str, OutputErrors], dict[str, OutputErrors], np.ndarray]:
        """Each output's errors under this tolerance and under the default one, and each sample's error."""
        fields: dict[str, dict[str, Any]] = {
            name: {"kind": "values"} for metric in self.metrics for name in metric.outputs if name not in seen.hidden
        }
        checks: dict[str, list[tuple[str, Check]]] = {name: [] for name in fields}
        noises: dict[str, np.ndarray] = {}
        for metric, parts in seen.parts.items():
            if not parts or not seen.broken.keys().isdisjoint(metric.outputs):
                continue
            for name, finding in metric.conclude(parts).items():
                tasks = () if isinstance(metric, TensorMetric) else (*fields[name].get("tasks", ()), metric.task)
                fields[name] |= {**finding.fields, "tasks": tasks}
                checks[name] += [(metric.task, each) for each in finding.checks]
                if finding.by_sample is not None and len(finding.by_sample) == count:
                    noises[name] = finding.by_sample

        def errors(name: str, budget: float) -> OutputErrors:
            measures = tuple(check.measure(task, budget) for task, check in checks[name])
            return OutputErrors(**fields[name], broken=seen.broken.get(name), measures=measures)

        return (
            {name: errors(name, self.tolerance.budget(name)) for name in fields},
            {name: errors(name, 1 - DEFAULT_SCORE) for name in fields},
            sum(noises.values(), np.zeros(count)),
        )


def breakage(reference: np.ndarray, candidate: np.ndarray | None, unordered: bool = False) -> str | None:
    """Why an output is wrong under any tolerance."""
    if candidate is None:
        return MISSING
    differing = sum(a != b for a, b in zip(reference.shape, candidate.shape, strict=False))
    if reference.ndim != candidate.ndim or differing > unordered:  # one axis counts the detections
        return f"its shape is {list(candidate.shape)} where FP32's is {list(reference.shape)}"
    if candidate.dtype.kind != "f" or (np.isfinite(candidate).all() and np.isfinite(reference).all()):
        return None
    wrong = np.isfinite(reference).all() if unordered else _wrong_values(reference, candidate).any()
    return "it holds NaN or an infinity where FP32 does not" if wrong else None


def _wrong_values(reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    finite = np.isfinite(reference) & np.isfinite(candidate)
    return ~finite & (reference != candidate) & ~(np.isnan(reference) & np.isnan(candidate))


def _culprits(chunk: Chunk, name: str) -> list[int]:
    if name not in chunk.candidate:
        return []
    reference, candidate = chunk.reference[name], chunk.candidate[name]
    if reference.shape != candidate.shape or reference.shape[:1] != chunk.positions.shape:
        return chunk.positions.tolist()
    return chunk.positions[_wrong_values(reference, candidate).reshape(len(reference), -1).any(1)].tolist()


def _in_outputs(readings: Mapping[str, list[Reading]]) -> list[Reading]:
    named = [Reading(f"in {name!r}, {text}", excess) for name, found in readings.items() for text, excess in found]
    return sorted(named, key=lambda each: -each.excess)


def _failures(readings: list[Reading]) -> tuple[str, ...]:
    return tuple(each.complaint for each in readings if each.excess > 1)


def _is_close(reference: np.ndarray, candidate: np.ndarray | None, limits: Limits) -> bool:
    """Polygraphy's element-wise check, so that abs and rel mean what its --atol and --rtol do."""
    if not ({"abs", "rel"} & set(limits)) or reference.dtype.kind not in "fiub":
        return True
    if candidate is None or candidate.shape != reference.shape or not reference.size:
        return candidate is not None and candidate.shape == reference.shape
    compare = SimpleCompareFunc(atol=limits.get("abs", 0.0), rtol=limits.get("rel", 0.0), infinities_compare_equal=True)
    # It divides by its second argument.
    results = (IterationResult({"output": np.atleast_1d(each)}) for each in (candidate, reference))
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
        return bool(compare(*results)["output"])


def _joined(batches: Sequence[Outputs]) -> dict[str, np.ndarray | list[np.ndarray]]:
    """Each output over all batches: one array if the batches can be joined, or else a list of them."""
    columns = {name: [np.atleast_1d(batch[name]) for batch in batches] for name in batches[0]}
    return {
        name: np.concatenate(parts) if len({part.shape[1:] for part in parts}) == 1 else parts
        for name, parts in columns.items()
    }
