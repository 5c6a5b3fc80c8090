"""An answer for each step, judged by the decoded text: one changed token spoils a line."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Sequence

import numpy as np

from trtamp.verification.chunks import Chunk
from trtamp.verification.metrics.base import Check, Finding, Metric, Part, total
from trtamp.verification.metrics.classification import answer_findings
from trtamp.verification.metrics.language import token_input
from trtamp.verification.metrics.margins import Margins, lower_bound
from trtamp.verification.metrics.scores import ClassScores, ScoreMetric
from trtamp.verification.survey import Survey

_LINE = 48  # tokens; a longer text counts as several lines
_BLANK_SHARE = 0.3


class Sequences(ScoreMetric):
    task = "sequence"

    def __init__(self, scores: ClassScores, told: bool, blank: int | None = None) -> None:
        """With a `blank`, repeats are merged and blanks dropped, as in CTC."""
        super().__init__(scores, told)
        self._blank = blank

    @classmethod
    def fits(cls, survey: Survey, scores: ClassScores, told: bool) -> bool:
        return scores.rank == 3 and scores.is_dense and (told or token_input(survey, scores) is None)

    @classmethod
    def find(cls, survey: Survey, names: Sequence[str], told: bool) -> Iterator[Metric]:
        for found in super().find(survey, names, told):
            scores = survey.reading(ClassScores.of, found.outputs[0])
            assert scores is not None
            answers = np.concatenate([each.argmax(scores.axis).ravel() for each in survey.arrays(scores.name)])
            counts, first = np.bincount(answers), survey.examples[0]
            # A tagger has an answer for each token that it is given, and its commonest tag is no blank.
            steps = first.pair(scores.name)[0].shape[3 - scores.axis]
            tags = any(each.dtype.kind in "iu" and each.shape[1:] == (steps,) for each in first.feed.values())
            yield cls(
                scores, told, None if tags or counts.max() < _BLANK_SHARE * len(answers) else int(counts.argmax())
            )

    def observe(self, chunk: Chunk) -> Part:
        reference, candidate = self.scores.rows(chunk)
        count = len(chunk.pair(self.scores.name)[0])
        real = chunk.real_steps((count, len(reference) // count))
        before, after = (each.argmax(1).reshape(real.shape) for each in (reference, candidate))
        totals = np.zeros(4)
        for ours, theirs, steps in zip(before, after, real, strict=True):
            text, other = self._decoded(ours[steps]), self._decoded(theirs[steps])
            edits = _edits(text, other)
            lines = len({start // _LINE for start, _ in edits})
            totals += [lines, max(1, -(-len(text) // _LINE)), sum(size for _, size in edits), max(len(text), 1)]
        changed = np.array([np.sum((before != after) & real), real.sum()])
        return Margins.of(reference[real.ravel()], candidate[real.ravel()]).part() | {
            "changed": changed,
            "texts": totals,
        }

    def _decoded(self, answers: np.ndarray) -> list[int]:
        if self._blank is not None:
            answers = answers[(np.diff(answers, prepend=-1) != 0) & (answers != self._blank)]
        return answers.tolist()

    def conclude(self, parts: Sequence[Part]) -> dict[str, Finding]:
        fields, checks = answer_findings(parts, "dense scores")
        changed_lines, lines, changed_tokens, tokens = total(parts, "texts").tolist()
        loss = changed_lines / lines
        if (
            self._blank is None
        ):  # every changed step then changes its line, so the margins estimate that better than a count
            estimate = 1 - fields["expected_agreement"] ** (tokens / lines)
            loss = max(estimate, lower_bound(loss, int(lines)) if loss else 0.0)
        checks.append(Check("the share of unchanged lines", loss, 7))
        checks.append(Check("the share of unchanged tokens", max(changed_tokens - 1, 0) / tokens, 1))
        return {self.scores.name: Finding(checks, fields)}


def _edits(text: list[int], other: list[int]) -> list[tuple[int, int]]:
    """Where each change starts, and its length."""
    if len(text) == len(other):
        return [(index, 1) for index, (ours, theirs) in enumerate(zip(text, other, strict=True)) if ours != theirs]
    changes = difflib.SequenceMatcher(None, text, other, autojunk=False).get_opcodes()
    return [(a, max(b - a, d - c)) for kind, a, b, c, d in changes if kind != "equal"]
