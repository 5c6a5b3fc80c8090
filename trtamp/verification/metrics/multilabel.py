"""Scores that users cut at a threshold: several labels, rare events, masks and heat maps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from trtamp.verification.chunks import Chunk
from trtamp.verification.metrics.base import Check, Finding, Metric, Part, joined, total
from trtamp.verification.metrics.scores import (
    ClassScores,
    above,
    class_rows,
    from_0_to_1,
    is_one_channel,
    logit,
    sums_to_one,
)
from trtamp.verification.survey import Survey

_PRIOR = 4.0
"""Positives that are taken to be unchanged, so that one near the threshold does not decide for its class."""
_FEWEST_POSITIVES = 8
_SURE = 3.0  # the logit of 95%
_SMALLEST_MASK = 0.1  # of the mean one; a smaller mask counts for less
_MOSTLY_NEGATIVE = 0.25  # standard deviations; a softmax's logits have a mean near zero, or one winner in each row


def tally(reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """For each class, from `above`: FP32's positives, the candidate's, the changes and their squares."""
    changes = np.abs(candidate - reference)
    return np.stack([each.sum(0, np.float64) for each in (reference, candidate, changes, changes**2)])


def weakest_class(tallies: np.ndarray, fewest: float = 0, budgets: float = 5) -> list[Check]:
    before, after, changed, _ = tallies
    losses = np.where(np.maximum(before, after) >= fewest, changed / (before + after + _PRIOR), 0)
    return (
        [Check(f"the F1 of class {losses.argmax()} against FP32's answers", float(losses.max()), budgets)]
        if len(losses) > 1
        else []
    )


def shift(tallies: np.ndarray, what: str) -> Check:
    """Noise moves the count too, so one standard error is taken off."""
    before, after, _, squares = tallies.sum(1).tolist()
    moved = max(abs(after - before) - math.sqrt(squares), 0)
    return Check(f"the ratio of the two models' counts of {what}", moved / (max(before, after) + _PRIOR), 2)


class Multilabel(Metric):
    task = "multilabel"
    _F1_BUDGETS = 2.5

    def __init__(
        self, name: str, axis: int, columns: np.ndarray | slice, logits: bool, cuts: Sequence[float], sets: bool
    ) -> None:
        """`columns` are the indices of `axis` that hold scores. With `sets`, each sample's labels make one answer."""
        self.outputs, self._name, self._axis, self._columns = [name], name, axis, columns
        self._logits, self._cuts, self._sets = logits, cuts, sets

    @classmethod
    def find(cls, survey: Survey, names: Sequence[str], told: bool) -> Iterator[Metric]:
        for name in (each for each in names if survey.are_floats(each) and cls.fits(survey, each, told)):
            arrays = [each.reshape(-1, 1) if each.ndim < 2 else each for each in survey.arrays(name)]
            scores, squashed = survey.reading(ClassScores.of, name), survey.is_squashed(name)
            for axis in dict.fromkeys((scores.axis, 1) if scores else (0,)):
                if axis and {each.shape[axis] for each in arrays} != {arrays[0].shape[axis]} - {1}:
                    continue
                rows = np.concatenate([class_rows(each, axis) if axis else each.reshape(-1, 1) for each in arrays])
                bounded = from_0_to_1(rows, 0)
                sets = axis == 1 and arrays[0][0].size == rows.shape[1] > 1
                if bounded.all() or (squashed and bounded.any()):
                    if told or rows.shape[1] <= 2 or not sums_to_one(rows, 1):
                        cuts = [0.0, *(_top_cut(logit(rows[:, bounded])) if squashed or told else ())]
                        yield cls(
                            name,
                            axis,
                            np.flatnonzero(bounded),
                            False,
                            cuts,
                            sets and (squashed or told) and not sums_to_one(rows, 1),
                        )
                    break
                if told or (survey.head(name) and _may_be_logits(rows)):
                    yield cls(name, axis, slice(None), True, [0.0], sets)
                    break

    @classmethod
    def fits(cls, survey: Survey, name: str, told: bool) -> bool:
        return told or not Mask.fits(survey, name, told)

    def observe(self, chunk: Chunk) -> Part:
        arrays = chunk.pair(self._name)
        logits = list(map(self._as_logits, arrays))
        positives = [[above(each, cut) for each in logits] for cut in self._cuts]
        by_sample = self._by_sample(*(each.reshape(len(arrays[0]), -1) for each in positives[0]))
        return {"tallies": np.stack([tally(*each) for each in positives]), **by_sample}

    def _as_logits(self, array: np.ndarray) -> np.ndarray:
        rows = (class_rows(array, self._axis) if self._axis else array.reshape(-1, 1))[:, self._columns]
        return rows if self._logits else logit(rows)

    def _by_sample(self, before: np.ndarray, after: np.ndarray) -> Part:
        if not self._sets:
            return {}
        unchanged = np.prod(1 - np.abs(after - before), 1)
        return {"sets": np.array([np.sum(1 - unchanged), len(unchanged)])}

    def conclude(self, parts: Sequence[Part]) -> dict[str, Finding]:
        checks = []
        for tallies, what in zip(total(parts, "tallies"), ("positives", "highest scores"), strict=False):
            before, after, changed, _ = tallies.sum(1).tolist()
            checks += [
                Check(f"the F1 of the {what} against FP32's", changed / (before + after + _PRIOR), self._F1_BUDGETS),
                shift(tallies, what),
            ]
            checks += weakest_class(tallies) if what == "positives" else []
        if self._sets:
            changed, count = total(parts, "sets").tolist()
            checks.append(Check("the estimated share of unchanged sets of labels", changed / count, 6))
        return {self._name: Finding(checks)}


class Mask(Multilabel):
    """One score for each pixel."""

    task = "segmentation"
    has_one_unit = True
    _F1_BUDGETS = 1.5  # an IoU of 97%, as for several classes
    _saturates = False

    @classmethod
    def find(cls, survey: Survey, names: Sequence[str], told: bool) -> Iterator[Metric]:
        for mask in super().find(survey, names, told):
            assert isinstance(mask, Mask)
            mask._saturates = _saturate([mask._as_logits(each) for each in survey.arrays(mask._name)])
            # Without a Sigmoid, large values of either sign may as well be measurements.
            mask.certain = told or (mask._saturates and survey.is_squashed(mask._name))
            yield mask

    @classmethod
    def fits(cls, survey: Survey, name: str, told: bool) -> bool:
        return survey.reading(ClassScores.of, name) is None and is_one_channel(survey, name)

    def _by_sample(self, before: np.ndarray, after: np.ndarray) -> Part:
        return {"changed": np.abs(after - before).sum(1, np.float64), "areas": (before + after).sum(1, np.float64)}

    def conclude(self, parts: Sequence[Part]) -> dict[str, Finding]:
        """Large masks would hide what happens to small ones, so each sample also counts once."""
        changed, areas = joined(parts, "changed"), joined(parts, "areas")
        least = max(_SMALLEST_MASK * float(areas.mean()), _PRIOR)
        loss = np.sum(changed / np.maximum(areas, least)) / max(np.minimum(areas / least, 1).sum(), 1)
        mean = Check("the samples' mean F1 against FP32's masks", float(loss), self._F1_BUDGETS)
        checks = super().conclude(parts)[self._name].checks
        return {self._name: Finding([*checks, mean], {"saturates": self._saturates})}


def _saturate(logits: Sequence[np.ndarray]) -> bool:
    """Whether most scores on each side of the threshold are far from it, unlike those of a depth map or a picture."""
    counts = sum(np.array([np.sum(x > 0), np.sum(x > _SURE), np.sum(x < 0), np.sum(x < -_SURE)]) for x in logits)
    every, sure = np.reshape(counts, (2, 2)).T
    return bool(np.all(sure > every / 2))


def _top_cut(logits: np.ndarray) -> list[float]:
    """Where positives are rare, users cut lower, and the highest scores are the only evidence."""
    values = np.sort(logits, None)
    rare = len(values) >= 4 * _FEWEST_POSITIVES and values[-_FEWEST_POSITIVES] < -1
    return [float(values[-_FEWEST_POSITIVES])] if rare else []


def _may_be_logits(rows: np.ndarray) -> bool:
    """Whether the caller may apply a sigmoid: there is one score, or few are positive and not always one in a row."""
    positives = np.sum(rows > 0, 1)
    if not positives.any() or positives.min() == rows.shape[1]:
        return False
    if rows.shape[1] == 1:
        return True
    sparse = (
        rows.mean(dtype=np.float64) < -_MOSTLY_NEGATIVE * rows.std(dtype=np.float64)
        and positives.mean() < rows.shape[1] / 3
    )
    return bool(sparse and (np.mean(positives > 1) >= 0.1 or np.mean(positives == 0) >= 0.5))
