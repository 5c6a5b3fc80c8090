"""Vectors that users compare, judged by whether each keeps its nearest neighbours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from trtamp.data.catalog import evenly
from trtamp.verification.chunks import Chunk
from trtamp.verification.metrics.base import Check, Finding, Metric, Part, joined
from trtamp.verification.metrics.scores import ClassScores
from trtamp.verification.survey import Survey

_FEWEST_DIMENSIONS = 16
_FEWEST_POOLED_CHANNELS = 128  # a backbone's features are wide; a narrow map of one pixel is some head's result
_FEWEST_SAMPLES, _MOST_SAMPLES = 24, 1024
_NEIGHBOURS = 5


class Embeddings(Metric):
    task = "embedding"

    def __init__(self, name: str, count: int) -> None:
        self.outputs, self._share = [name], 4 * _MOST_SAMPLES / count

    @classmethod
    def find(cls, survey: Survey, names: Sequence[str], told: bool) -> Iterator[Metric]:
        for name in filter(survey.are_floats, names):
            arrays, scores = survey.arrays(name), survey.reading(ClassScores.of, name)
            if scores is None or (scores.is_dense and not (told and scores.rank == 3)):
                continue
            is_score = scores.is_certain or survey.is_squashed(name)
            normalised = np.allclose(np.linalg.norm(arrays[0].reshape(len(arrays[0]), -1), axis=1), 1, atol=1e-2)
            is_wide = scores.classes >= (_FEWEST_POOLED_CHANNELS if scores.rank > 3 else _FEWEST_DIMENSIONS)
            if told or ((normalised or is_wide) and not is_score):
                yield cls(name, survey.count)

    def observe(self, chunk: Chunk) -> Part:
        part = {}
        # Of many samples only some are kept. Multiples of the golden ratio follow no period of the data.
        kept = chunk.positions * 0.618033988749895 % 1 < self._share
        for key, array in zip(("reference", "candidate"), chunk.pair(self.outputs[0]), strict=True):
            if array.ndim == 3 and array.shape[2] > 1:  # one vector for each token: users take their mean
                array = np.einsum("ntd,nt->nd", array, chunk.real_steps(array.shape[:2]))
            vectors = array.reshape(len(array), -1)[kept[: len(array)]].astype(np.float64)
            part[key] = (vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)).astype(np.float32)
        return part

    def conclude(self, parts: Sequence[Part]) -> dict[str, Finding]:
        reference, candidate = joined(parts, "reference"), joined(parts, "candidate")
        distinct = np.unique(reference, axis=0, return_index=True)[1]
        chosen = distinct[evenly(len(distinct), _MOST_SAMPLES)]
        if len(chosen) < _FEWEST_SAMPLES:
            return {}
        before, after = (_distances(each[chosen]) for each in (reference, candidate))
        reach = np.sort(np.partition(before, _NEIGHBOURS, 1)[:, :_NEIGHBOURS], 1)
        found = np.take_along_axis(before, np.argsort(after, 1)[:, :_NEIGHBOURS], 1)
        # Each count of neighbours loses about the same share as the nearest alone, so their mean is a steadier figure.
        lost = np.mean(
            [np.mean(found[:, :count] > reach[:, count - 1, None] * (1 + 1e-6)) for count in range(1, _NEIGHBOURS + 1)]
        )
        return {self.outputs[0]: Finding([Check("the share of unchanged nearest neighbours", float(lost), 8)])}


def _distances(vectors: np.ndarray) -> np.ndarray:
    centred = vectors - vectors.mean(0, dtype=np.float64)
    squares = np.einsum("ij,ij->i", centred, centred)
    distances = squares[:, None] + squares - 2 * centred @ centred.T
    np.fill_diagonal(distances, np.inf)
    return distances
