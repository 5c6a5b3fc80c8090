"""One output's error against FP32, summed batch by batch."""

from __future__ import annotations

import math

import numpy as np

from trtamp.artifacts.verification import OutputErrors, decibels
from trtamp.verification.metrics.classification import Margins, lower_bound

MISSING = "the candidate has no output of that name"

_GROUP_GAP = 100.0  # in energy: channels ten times apart in size are different quantities
_NEGLIGIBLE = 1e-4
_MOST_ANSWERS_PER_SAMPLE = 512


class ErrorSums:
    def __init__(self, may_be_scores: bool) -> None:
        self._may_be_scores = may_be_scores
        self._broken: str | None = None
        self._floats = False
        self._count = self._rows = self._answers = self._agreeing = self._labelled = 0
        self._total = self._signal = self._noise = self._cosines = self._worst = 0.0
        self._correct, self._latest = np.zeros(2), np.zeros(0)
        self._channels: dict[tuple[int, int], np.ndarray] = {}
        self._margins: list[Margins] = []

    def add(
        self, reference: np.ndarray, candidate: np.ndarray | None, samples: int, labels: np.ndarray | None
    ) -> np.ndarray:
        """Returns each sample's error as a share of its signal."""
        self._floats, self._latest = reference.dtype.kind == "f", np.zeros(samples)
        if candidate is None:
            self._broken = MISSING
        elif reference.shape != candidate.shape:
            self._latest += math.inf
            self._broken = f"its shape is {list(candidate.shape)} where FP32's is {list(reference.shape)}"
        elif reference.size and self._floats:
            self._add_floats(reference, candidate, samples, labels)
        elif reference.size:
            self._add_answers(reference, candidate, labels)
            if reference.dtype.kind in "iu":
                self._add_energies(reference, candidate, samples)
        return self._latest

    def _add_floats(
        self, reference: np.ndarray, candidate: np.ndarray, samples: int, labels: np.ndarray | None
    ) -> None:
        finite = np.isfinite(reference) & np.isfinite(candidate)
        if not finite.all():
            wrong = ~finite & (reference != candidate) & ~(np.isnan(reference) & np.isnan(candidate))
            if wrong.any():
                self._broken = "it holds NaN or an infinity where FP32 does not"
                count = samples if wrong.shape[:1] == (samples,) else 1
                self._latest += np.where(wrong.reshape(count, -1).any(1), math.inf, 0)
            filler = np.min(reference, where=finite, initial=0)
            reference, candidate = np.where(finite, reference, filler), np.where(finite, candidate, filler)
        self._add_energies(reference, candidate, samples)
        shape = reference.shape[:2] if set(reference.shape[2:]) == {1} else reference.shape
        axis = 1 if len(shape) > 3 else len(shape) - 1
        if shape and shape[axis] > 1 and (len(shape) > 1 or samples == 1):
            rows = [
                np.moveaxis(each.reshape(shape), axis, -1).reshape(-1, shape[axis]) for each in (reference, candidate)
            ]
            self._add_answers(rows[0].argmax(1), rows[1].argmax(1), labels)
            if self._may_be_scores:
                step = -(-len(rows[0]) // (samples * _MOST_ANSWERS_PER_SAMPLE))
                with np.errstate(over="ignore", invalid="ignore"):
                    self._margins.append(Margins.of(rows[0][::step], rows[1][::step]))

    def _add_energies(self, reference: np.ndarray, candidate: np.ndarray, samples: int) -> None:
        exact = np.atleast_1d(reference).astype(np.float64)
        error = np.atleast_1d(candidate) - exact
        rows = samples if exact.shape[0] == samples else 1
        signal, noise, cross = (
            np.einsum("ij,ij->i", a.reshape(rows, -1), b.reshape(rows, -1))
            for a, b in ((exact, exact), (error, error), (exact, error))
        )
        norms = np.sqrt(signal * np.maximum(signal + 2 * cross + noise, 0))
        self._cosines += float(np.divide(signal + cross, norms, out=(noise == 0).astype(float), where=norms > 0).sum())
        self._latest += np.divide(noise, signal, out=(noise > 0).astype(float), where=signal > 0)
        self._rows += rows
        self._count += exact.size
        self._total += float(exact.sum())
        self._signal += float(signal.sum())
        self._noise += float(noise.sum())
        self._worst = max(self._worst, float(error.max()), float(-error.min()))
        for axis in {1, exact.ndim - 1} if exact.ndim > 1 else ():
            size = exact.shape[axis]
            views = (each.reshape(math.prod(exact.shape[:axis]), size, -1) for each in (exact, error))
            sums = np.stack(
                [*(np.einsum("ijk,ijk->j", each, each) for each in views), np.full(size, exact.size / size)]
            )
            self._channels[axis, size] = self._channels.get((axis, size), 0) + sums

    def _add_answers(self, reference: np.ndarray, candidate: np.ndarray, labels: np.ndarray | None) -> None:
        self._answers += reference.size
        self._agreeing += int(np.sum(reference == candidate))
        if labels is not None and reference.size == labels.size:
            self._labelled += labels.size
            self._correct += [np.sum(each.ravel() == labels) for each in (reference, candidate)]

    def result(self) -> OutputErrors:
        margins = Margins.joined(self._margins)
        scores = margins is not None and margins.decisive
        errors = OutputErrors(kind="values" if self._floats else "integers", broken=self._broken)
        if scores:  # dense ones have an answer for each token or pixel
            errors = errors.replace(kind="scores" if self._answers <= self._rows else "dense scores")
        if self._count and not self._broken:
            variance = self._signal - self._total**2 / self._count
            errors = errors.replace(
                sqnr_db=decibels(self._signal, self._noise),
                centred_db=decibels(variance if variance > 1e-6 * self._signal else self._signal, self._noise),
                weakest_group_db=min((db for sums in self._channels.values() for db in _groups(*sums)), default=None),
                cosine=min(self._cosines / self._rows, 1.0),
                max_abs_error=self._worst,
            )
        if self._answers:
            share = self._agreeing / self._answers
            errors = errors.replace(agreement=share, agreement_at_least=lower_bound(share, self._answers))
        if margins is not None and scores and not self._broken:
            expected, kept = margins.estimate(lower_bound(1 - self._agreeing / self._answers, self._answers))
            errors = errors.replace(expected_agreement=expected, score_kept=kept)
        return errors.replace(top1=tuple((self._correct / self._labelled).tolist())) if self._labelled else errors


def _groups(signal: np.ndarray, noise: np.ndarray, counts: np.ndarray) -> list[float]:
    """The SQNR of each group of channels, if there are several. Dead channels are no group."""
    power = signal / counts
    alive = np.flatnonzero(power > _NEGLIGIBLE**2 * min(1.0, power.max()))
    order = alive[np.argsort(power[alive])]
    gaps = np.flatnonzero(power[order[1:]] > _GROUP_GAP * power[order[:-1]]) + 1
    return [decibels(signal[group].sum(), noise[group].sum()) for group in np.split(order, gaps) if len(gaps)]
