"""An answer for each pixel, judged class by class, so that a rare class counts as much as the background."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from trtamp.verification.chunks import Chunk
from trtamp.verification.metrics.base import Check, Finding, Metric, Part, total
from trtamp.verification.metrics.classification import answer_findings
from trtamp.verification.metrics.margins import Margins
from trtamp.verification.metrics.scores import ClassScores, ScoreMetric
from trtamp.verification.survey import Survey

_TIE = 0.25  # logits; a changed answer counts in full only if FP32 was this far from a tie
_PRIOR_SHARE, _PRIOR_PIXELS = 2e-4, 16
_MOST_CLASSES = 4096
_MARGINS_PER_SAMPLE = 512


def confusion(
    reference: np.ndarray, candidate: np.ndarray, classes: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """For each class: FP32's answers, and the changes from or to it. `weights` has one value for each change."""
    changed = reference != candidate
    errors = sum(np.bincount(each[changed], weights, classes) for each in (reference, candidate))
    return np.stack([np.bincount(reference, minlength=classes), errors]).astype(np.float64)


def class_checks(tallies: np.ndarray) -> list[Check]:
    counts, errors = tallies
    losses = errors / (counts + errors / 2 + max(_PRIOR_PIXELS, _PRIOR_SHARE * counts.sum()))
    return [
        Check("the mean IoU with FP32's classes", float(losses[counts > 0].mean()), 3),
        Check(f"the IoU of class {losses.argmax()}", float(losses.max()), 7),
    ]


class Segmentation(ScoreMetric):
    task = "segmentation"

    @classmethod
    def fits(cls, survey: Survey, scores: ClassScores, told: bool) -> bool:
        return scores.is_dense and (told or scores.rank > 3 or scores.classes <= 256)

    def observe(self, chunk: Chunk) -> Part:
        reference, candidate = self.scores.rows(chunk)
        before, after = reference.argmax(1), candidate.argmax(1)
        changed = np.flatnonzero(before != after)
        leads = reference[changed, before[changed]] - reference[changed, after[changed]]
        step = -(-len(before) // (len(chunk.positions) * _MARGINS_PER_SAMPLE))
        return Margins.of(reference[::step], candidate[::step]).part() | {
            "changed": np.array([len(changed), len(before)]),
            "classes": confusion(before, after, self.scores.classes, np.minimum(leads / _TIE, 1)),
        }

    def conclude(self, parts: Sequence[Part]) -> dict[str, Finding]:
        fields, checks = answer_findings(parts, "dense scores")
        return {self.scores.name: Finding([*checks, *class_checks(total(parts, "classes"))], fields)}


class ClassMap(Metric):
    """For a model that takes the argmax or the threshold itself."""

    task = "segmentation"

    def __init__(self, name: str) -> None:
        self.outputs = [name]

    @classmethod
    def find(cls, survey: Survey, names: Sequence[str], told: bool) -> Iterator[Metric]:
        for name in names:
            arrays = survey.arrays(name)
            if arrays and all(
                each.dtype.kind in "iub" and each.min() >= 0 and each.max() < _MOST_CLASSES for each in arrays
            ):
                yield cls(name)

    def observe(self, chunk: Chunk) -> Part:
        reference, candidate = (
            each.astype(np.int64).ravel().clip(0, _MOST_CLASSES - 1) for each in chunk.pair(self.outputs[0])
        )
        return {"classes": confusion(reference, candidate, _MOST_CLASSES)}

    def conclude(self, parts: Sequence[Part]) -> dict[str, Finding]:
        return {self.outputs[0]: Finding(class_checks(total(parts, "classes")))}
