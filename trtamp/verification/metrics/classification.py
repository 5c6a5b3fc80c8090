"""Single-label classifiers: one answer for each sample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtamp.verification.chunks import Chunk
from trtamp.verification.metrics.base import Check, Finding, Part, total
from trtamp.verification.metrics.margins import Margins, lower_bound
from trtamp.verification.metrics.multilabel import tally, weakest_class
from trtamp.verification.metrics.scores import ClassScores, ScoreMetric, above, logit, softmax
from trtamp.verification.survey import Survey

_FEWEST_OF_A_CLASS = 3


class Classes(ScoreMetric):
    task = "classes"

    @classmethod
    def fits(cls, survey: Survey, scores: ClassScores, told: bool) -> bool:
        return told or not scores.is_dense

    def observe(self, chunk: Chunk) -> Part:
        reference, candidate = self.scores.rows(chunk)
        changed = np.array([np.sum(reference.argmax(1) != candidate.argmax(1)), len(reference)])
        positives = (above(logit(softmax(each))) for each in (reference, candidate))
        return Margins.of(reference, candidate).part() | {"changed": changed, "classes": tally(*positives)}

    def conclude(self, parts: Sequence[Part]) -> dict[str, Finding]:
        fields, checks = answer_findings(parts, "scores")
        checks.append(Check("the estimated share of unchanged answers", 1 - fields["expected_agreement"], 3))
        checks += weakest_class(total(parts, "classes"), _FEWEST_OF_A_CLASS)
        return {self.scores.name: Finding(checks, fields)}


def answer_findings(parts: Sequence[Part], kind: str) -> tuple[dict[str, Any], list[Check]]:
    """From the parts' margins, and their counts of changed answers."""
    changed, count = total(parts, "changed").tolist()
    expected, kept = Margins.joined(parts).estimate(lower_bound(changed / count, count) if changed else 0.0)
    fields = {
        "kind": kind,
        "agreement": 1 - changed / count,
        "agreement_at_least": lower_bound(1 - changed / count, count),
        "expected_agreement": expected,
        "score_kept": kept,
    }
    return fields, [Check("the estimated share of the task score kept", 1 - kept, 1, 1)]
