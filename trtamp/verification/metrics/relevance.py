"""A reranker's scores, judged by whether they keep their order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from trtamp.data.catalog import evenly
from trtamp.verification.chunks import Chunk
from trtamp.verification.metrics.base import Check, Finding, Metric, Part, joined
from trtamp.verification.survey import Survey

_BUDGETS = 0.5
"""One query's candidates lie closer together than any two samples do, so more of their pairs are swapped."""
_FEWEST_SCORES, _MOST_SCORES = 24, 2048


class Relevance(Metric):
    task = "ranking"
    is_relative = True

    def __init__(self, name: str) -> None:
        self.outputs = [name]

    @classmethod
    def find(cls, survey: Survey, names: Sequence[str], told: bool) -> Iterator[Metric]:
        for name in filter(survey.are_floats, names):
            is_one_score = all(each.size == len(each) for each in survey.arrays(name))
            if is_one_score and (told or (survey.last_layer(name) and _reads_pairs(survey))):
                yield cls(name)

    def observe(self, chunk: Chunk) -> Part:
        reference, candidate = chunk.pair(self.outputs[0])
        return {"reference": reference.ravel(), "candidate": candidate.ravel()}

    def conclude(self, parts: Sequence[Part]) -> dict[str, Finding]:
        reference, candidate = joined(parts, "reference"), joined(parts, "candidate")
        distinct = np.unique(reference, return_index=True)[1]  # from the lowest score up
        distinct = distinct[np.isfinite(reference[distinct])]
        if len(distinct) < _FEWEST_SCORES:
            return {}
        chosen = distinct[evenly(len(distinct), _MOST_SCORES)]
        before, after = reference[chosen], candidate[chosen]
        # Irrelevant passages all score alike, and nobody reads their order.
        pairs = np.tri(len(chosen), k=-1, dtype=bool) & (before >= before.mean(dtype=np.float64))[:, None]
        swapped = (np.sum(pairs & (after[:, None] < after)) + np.sum(pairs & (after[:, None] == after)) / 2).item()
        check = Check("the share of pairs that keep their order", swapped / int(pairs.sum()), _BUDGETS)
        return {self.outputs[0]: Finding([check])}


def _reads_pairs(survey: Survey) -> bool:
    """Whether the tokens have a second segment, as a query with its passage has."""
    return any(
        ("type" in name.lower() or "segment" in name.lower()) and each.dtype.kind in "iu" and each.any()
        for chunk in survey.examples
        for name, each in chunk.feed.items()
    )
