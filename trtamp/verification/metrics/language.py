"""Language models, judged by perplexity and by KL divergence from FP32."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from trtamp.graph.kv_cache import find_cache
from trtamp.verification.chunks import Chunk
from trtamp.verification.metrics.base import Check, Finding, Metric, Part, total
from trtamp.verification.metrics.margins import Z_95, lower_bound
from trtamp.verification.metrics.scores import ClassScores, ScoreMetric, as_logits
from trtamp.verification.survey import Survey

_SMALLEST_VOCABULARY = 64
_VALUES_AT_ONCE = 2**17  # they stay in the processor's cache


def token_input(survey: Survey, scores: ClassScores) -> str | None:
    """The input that holds a token of the output's own vocabulary for each step."""
    if scores.rank != 3 or scores.axis != 2 or scores.classes < _SMALLEST_VOCABULARY:
        return None
    for name, first in survey.examples[0].feed.items():
        if first.dtype.kind not in "iu" or re.search("mask|position|type|segment", name.lower()):
            continue
        pairs = [(each.feed[name], each.pair(scores.name)[0]) for each in survey.examples]
        if all(
            ids.shape == logits.shape[:2] and ids.size and 0 <= ids.min() <= ids.max() < scores.classes
            for ids, logits in pairs
        ):
            return name
    return None


class Language(ScoreMetric):
    task = "language"

    def __init__(self, scores: ClassScores, told: bool, tokens: str | None = None) -> None:
        super().__init__(scores, True)
        self._tokens = tokens

    @classmethod
    def fits(cls, survey: Survey, scores: ClassScores, told: bool) -> bool:
        return told or token_input(survey, scores) is not None

    @classmethod
    def find(cls, survey: Survey, names: Sequence[str], told: bool) -> Iterator[Metric]:
        for scores in filter(None, (survey.reading(ClassScores.of, name) for name in names)):
            if told or (survey.head(scores.name) and cls.fits(survey, scores, told)):
                metric = cls(scores, told, token_input(survey, scores))
                metric.has_sparse_evidence = bool(find_cache(survey.source))  # a decoding call has only one token
                yield metric

    def interest(self, chunk: Chunk) -> np.ndarray:
        return np.full(len(chunk.positions), chunk.reference[self.scores.name].size / len(chunk.positions))

    def observe(self, chunk: Chunk) -> Part:
        reference, candidate = self.scores.rows(chunk)
        ids = chunk.feed[self._tokens] if self._tokens else np.zeros((len(reference), 1), np.int64)
        real = chunk.real_steps(ids.shape)
        following = np.where(np.roll(real, -1, 1), np.roll(ids, -1, 1), -1)
        following[:, -1] = -1
        divergence, changed, surprise, rise = _by_token(reference, candidate, following.ravel(), np.flatnonzero(real))
        known = following[real] >= 0
        surprise, rise = surprise[known], rise[known]
        sums = [divergence.sum(), changed.sum(), len(changed), surprise.sum(), rise.sum(), rise @ rise, len(rise)]
        return {"sums": np.array(sums)}

    def conclude(self, parts: Sequence[Part]) -> dict[str, Finding]:
        divergence, changed, count, surprise, rise, squares, known = total(parts, "sums").tolist()
        # If text follows FP32's own probabilities, its perplexity rises by the exponential of the KL divergence.
        expected = math.expm1(min(max(divergence / count, 0), 50))
        checks, seen = [Check("the share of perplexity kept, by KL divergence,", expected, 1, 1)], 0.0
        if known and surprise / known < math.log(self.scores.classes):  # it does predict the next token
            seen = math.expm1(min(rise / known, 50))
            proven = math.expm1(min((rise - Z_95 * math.sqrt(squares)) / known, 50))
            checks.append(Check("the share of perplexity that the text leaves possible", max(proven, 0), 1, 1))
        fields = {
            "kind": "dense scores",
            "agreement": 1 - changed / count,
            "agreement_at_least": lower_bound(1 - changed / count, int(count)),
            "perplexity_rise": max(expected, seen),
            "task_noise": expected,
        }
        return {self.scores.name: Finding(checks, fields)}


def divergences(reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """The KL divergence of each row of scores."""
    rows = np.arange(len(reference))
    return _by_token(*as_logits(reference, candidate), np.zeros_like(rows), rows)[0]


def _by_token(reference: np.ndarray, candidate: np.ndarray, targets: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For those rows of logits: the KL divergence, whether the best token changed, FP32's surprise, and its rise."""
    found, step = np.zeros((4, len(rows))), max(_VALUES_AT_ONCE // reference.shape[1], 1)
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        exact, best, powers, mass = _softened(reference[part])
        rounded, chosen, _, other = _softened(candidate[part])
        at = np.arange(len(part)), targets[part]
        surprise, other_surprise = np.log(mass) - exact[at], np.log(other) - rounded[at]
        divergence = np.vecdot(powers, np.subtract(exact, rounded, out=rounded)) / mass + np.log(other / mass)
        found[:, start : start + step] = divergence, best != chosen, surprise, other_surprise - surprise
    return found


def _softened(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The logits less their greatest, in place; where that is; their exponentials; and each row's sum of those."""
    best = logits.argmax(1)
    logits -= np.take_along_axis(logits, best[:, None], 1)
    powers = np.exp(logits)
    return logits, best, powers, powers.sum(1).astype(np.float64)
