"""The floors that hold whatever an output is.

Signal is what varies between samples. Beside the average, each sample, channel and step has a floor of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trtamp.artifacts.verification import decibels
from trtamp.verification.chunks import Chunk
from trtamp.verification.metrics.base import Check, Finding, Metric, Part, joined, total
from trtamp.verification.metrics.margins import Z_95, lower_bound
from trtamp.verification.metrics.scores import class_rows, from_0_to_1, usual_class_axis
from trtamp.verification.survey import Survey

_GROUP_GAP = 100.0  # in energy: channels ten times apart in size are different quantities
_NEGLIGIBLE = 1e-8  # in energy
_CONSTANT = 1e-13  # FP32's own rounding, in energy
_FEW_CHANNELS = 16  # each of so few is a quantity of its own
_FEW_VALUES = 8  # so few may all lie near zero by chance
_LEAST_PROBABILITY = 0.03  # less than this is nobody's signal
_SAMPLES_PER_WORST, _STEPS_PER_WORST = 500, 50


class TensorMetric(Metric):
    task = "values"

    def __init__(self, name: str, centre: np.ndarray, squashed: bool) -> None:
        """`centre` has size 1 along each axis whose size varies."""
        self.outputs, self._name, self._centre, self._squashed = [name], name, centre, squashed
        self.is_backstop, self.checks_channels, self.has_floors = False, True, True

    @classmethod
    def find(cls, survey: Survey, names: Sequence[str], told: bool) -> list[TensorMetric]:
        moments = {name: _Moments() for name in names}
        for chunk in survey:
            for name in names:
                moments[name].add(chunk.pair(name)[0])
        return [
            cls(name, each.centre(), each.is_bounded and survey.is_squashed(name)) for name, each in moments.items()
        ]

    def observe(self, chunk: Chunk) -> Part:
        reference, candidate = chunk.pair(self._name)
        count = len(chunk.positions)
        part: Part = {"samples": np.zeros((count, 5)), "floats": np.array(reference.dtype.kind == "f")}
        if not reference.size:
            return part
        rows = [class_rows(each, usual_class_axis(each)) if each.ndim > 1 else each for each in (reference, candidate)]
        if reference.dtype.kind != "f" or (reference.ndim > 1 and rows[0].shape[1] > 1 and self.has_floors):
            answers = [each.argmax(1) for each in rows] if reference.dtype.kind == "f" else [reference, candidate]
            part["answers"] = np.array([np.sum(answers[0] == answers[1]), answers[0].size])
            if chunk.labels is not None and answers[0].size == count:
                right = [each.ravel() == chunk.labels for each in answers]
                part["labelled"] = np.array([*map(np.sum, (*right, right[0] != right[1])), count])
        return part | self._energies(reference, candidate, chunk) if reference.dtype.kind in "fiu" else part

    def _energies(self, reference: np.ndarray, candidate: np.ndarray, chunk: Chunk) -> Part:
        count = len(chunk.positions)
        low, high = float(reference.min()), float(reference.max())
        if not math.isfinite(high - low):  # both models have the same infinities
            reference, candidate = (np.where(np.isfinite(reference), each, 0) for each in (reference, candidate))
        # FP32 is twice as fast, where it holds the squares. The errors of a ruined candidate may still overflow.
        usual = reference.dtype == np.float32 and 1e-6 < max(high, -low) < 1e12
        exact = reference if usual else reference.astype(np.float64)
        error = np.subtract(candidate, exact, dtype=exact.dtype)
        worst = max(float(error.max()), -float(error.min()))
        if usual and worst > 1e12:
            exact, error = exact.astype(np.float64), error.astype(np.float64)
        fits = self._centre.ndim == exact.ndim and all(
            a in (1, b) for a, b in zip(self._centre.shape, exact.shape, strict=True)
        )
        varying = exact - self._centre.astype(exact.dtype, copy=False) if fits else exact
        pairs = ((exact, exact), (varying, varying), (error, error), (exact, error))
        sums = [np.einsum("ij,ij->i", a.reshape(len(a), -1), b.reshape(len(a), -1)) for a, b in pairs]
        samples = np.stack([*sums, np.full(len(exact), exact.size / len(exact))], 1)
        part = {"samples": samples if len(exact) == count else samples.repeat(count, 0) / count}
        part["worst"] = np.array([worst])
        for axis in {1, exact.ndim - 1} if exact.ndim > 1 and fits and self.checks_channels else ():
            size = exact.shape[axis]
            if size > 1 and size == self._centre.shape[axis]:
                views = [each.reshape(math.prod(exact.shape[:axis]), size, -1) for each in (exact, varying, error)]
                energies = [np.einsum("ijk,ijk->j", each, each) for each in views]
                part[f"axis {axis}"] = np.stack(
                    [*energies, np.einsum("ijk->j", views[0] != 0, dtype=np.int64), np.full(size, exact.size / size)]
                )
        if exact.ndim == 3 and exact.shape[2] >= _FEW_CHANNELS and not self.is_backstop:
            real = chunk.real_steps(exact.shape[:2])
            power, noise = (np.einsum("ijk,ijk->ij", each, each)[real] for each in (exact, error))
            part["steps"] = _share(
                noise, np.maximum(power, self._least(exact.shape[2], power.max(initial=0) / exact.shape[2]))
            )
        return part

    def _least(self, values: Any, greatest_power: float) -> Any:
        """The energy below which so many values hold no signal."""
        return values * (_LEAST_PROBABILITY**2 if self._squashed else _NEGLIGIBLE * min(1.0, greatest_power))

    def conclude(self, parts: Sequence[Part]) -> dict[str, Finding]:
        floats = bool(parts[0]["floats"])
        fields: dict[str, Any] = {"kind": "values" if floats else "integers"}
        checks = []
        if np.ndim(answers := total(parts, "answers")):
            share = float(answers[0] / answers[1])
            fields |= {"agreement": share, "agreement_at_least": lower_bound(share, int(answers[1]))}
            checks += [] if floats else [Check("the share of unchanged values", 1 - share, 1)]
        if np.ndim(labelled := total(parts, "labelled")):
            before, after, changed, count = labelled.tolist()
            fields["top1"] = (before / count, after / count)
            proven = (before - after - Z_95 * math.sqrt(changed)) / max(before, 1)
            checks.append(Check("the share of top-1 that the labels leave possible", max(proven, 0), 1))
        power, signal, noise, cross, sizes = joined(parts, "samples").T
        if not sizes.any():
            return {self._name: Finding(checks, fields)}
        norms = np.sqrt(power * np.maximum(power + 2 * cross + noise, 0))
        cosines = np.divide(power + cross, norms, out=(noise == 0).astype(float), where=norms > 0)[sizes > 0]
        fields |= {
            "sqnr_db": decibels(power.sum(), noise.sum()),
            "centred_db": decibels(signal.sum(), noise.sum()),
            "cosine": min(float(cosines.mean()), 1.0),
            "max_abs_error": float(joined(parts, "worst").max()),
        }
        by_sample = _share(noise, self._sample_signals(power, signal, sizes))
        if not self.has_floors:
            return {self._name: Finding(fields=fields | {"task_noise": 0.0})}
        if floats:
            average = Check(
                "SQNR of what varies between samples, in dB,",
                float(_share(noise.sum(), signal.sum())),
                4 if self.is_backstop else 1,
                0,
            )
            sample = Check(
                "SQNR of the worst samples, in dB,",
                _worst(by_sample, _SAMPLES_PER_WORST),
                40 if self.is_backstop else 10,
                0,
            )
            groups, channels = self._channel_checks(parts)
            checks += [average, sample, *groups, *channels]
            if (steps := joined(parts, "steps")).size:
                checks.append(Check("SQNR of the worst steps, in dB,", _worst(steps, _STEPS_PER_WORST), 20, 0))
            fields["weakest_group_db"] = min((decibels(1, each.loss) for each in groups), default=None)
            # Quiet samples and small channels must show in what the search ranks layers by.
            local = (each.loss / each.budgets for each in (sample, *groups, *channels))
            fields["task_noise"] = max(average.loss, average.budgets * max(local))
        return {self._name: Finding(checks, fields, by_sample)}

    def _sample_signals(self, power: np.ndarray, signal: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """A quiet sample's signal is its own size. One that merely lies near the mean has the usual signal."""
        usual = np.median(signal / np.maximum(sizes, 1)) * sizes
        if (width := sizes.max()) < _FEW_VALUES:
            # The quietest fifth, over what that fifth of a chi-squared variable is (Wilson and Hilferty).
            ninths = 2 / (9 * max(width, 1))
            power = np.maximum(
                power,
                np.quantile(power[power > 0] if power.any() else power, 0.2) / (1 - ninths - 0.84 * ninths**0.5) ** 3,
            )
            usual = np.maximum(usual, signal.mean())
        own = np.where(power > 0, np.minimum(np.inf if self.is_relative else power, np.maximum(signal, usual)), usual)
        return np.maximum(own, self._least(sizes, float((signal / np.maximum(sizes, 1)).max())))

    def _channel_checks(self, parts: Sequence[Part]) -> tuple[list[Check], list[Check]]:
        groups, channels = [], []
        for key in sorted({key for part in parts for key in part if key.startswith("axis")}):
            power, signal, noise, active, counts = total(parts, key)
            signal = np.where(signal > _CONSTANT * power, signal, power)
            # A channel that is nearly always zero shows too little of its signal.
            signal = np.where(
                active < counts / 4, np.maximum(signal, np.median(signal[active > 0]) if active.any() else 0), signal
            )
            signal = np.maximum(signal, self._least(counts, float((signal / counts).max())))
            shares = _share(noise, signal)
            budgets = (1 if len(shares) <= _FEW_CHANNELS else 10) * (4 if self.is_backstop else 1)
            name = f"SQNR at index {shares.argmax()} of {key}, in dB,"
            channels.append(Check(name, _worst(shares, _SAMPLES_PER_WORST), budgets, 0))
            order = np.argsort(signal)
            gaps = np.flatnonzero(signal[order[1:]] > _GROUP_GAP * signal[order[:-1]]) + 1
            worst = [
                float(_share(noise[each].sum(), signal[each].sum())) for each in np.split(order, gaps) if len(gaps)
            ]
            groups += [Check("SQNR of one group of channels, in dB,", max(worst), 1, 0)] if worst else []
        return groups, channels


class _Moments:
    """The mean of each position of an output. Axes whose size varies are averaged over."""

    def __init__(self) -> None:
        self._sums = self._counts = np.zeros(0)
        self._power, self.is_bounded = 0.0, True

    def add(self, array: np.ndarray) -> None:
        if not array.size or array.dtype.kind not in "fiu":
            return
        values = (array if np.isfinite(array).all() else np.nan_to_num(array, posinf=0, neginf=0)).astype(np.float64)
        sums = values.sum(0, keepdims=True)
        counts = np.full([1] * sums.ndim, float(len(values)))
        self._power += float(np.vdot(values, values))
        self.is_bounded &= bool(from_0_to_1(values))
        if self._sums.size:
            shared = [a if a == b else 1 for a, b in zip(sums.shape, self._sums.shape, strict=False)]
            shape = shared if sums.ndim == self._sums.ndim else [1] * self._sums.ndim
            (sums, counts), (earlier, more) = _reduced(sums, counts, shape), _reduced(self._sums, self._counts, shape)
            sums, counts = sums + earlier, counts + more
        self._sums, self._counts = sums, counts

    def centre(self) -> np.ndarray:
        """An output that never varies, or has one sample, has only its own values for a signal."""
        for shape in (self._sums.shape, [1] * self._sums.ndim) if self._sums.size else ():
            sums, counts = _reduced(self._sums, self._counts, shape)
            if self._power - float((sums**2 / counts).sum()) > _CONSTANT * self._power:
                return np.broadcast_to(sums / counts, self._sums.shape)
        return np.zeros(self._sums.shape)


def _reduced(sums: np.ndarray, counts: np.ndarray, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    axes = tuple(axis for axis in range(sums.ndim) if len(shape) != sums.ndim or shape[axis] != sums.shape[axis])
    summed = sums.sum(axes, keepdims=True).reshape(shape)
    return summed, counts.reshape([1] * len(shape)) * (sums.size / summed.size)


def _share(noise: Any, signal: Any) -> np.ndarray:
    noise = np.asarray(noise, np.float64)
    return np.divide(noise, signal, out=np.array(noise > 0, np.float64), where=signal > 0)


def _worst(shares: np.ndarray, among: int) -> float:
    """The mean of the worst one in so many, so that more data is no stricter."""
    return float(np.sort(shares)[len(shares) // -among :].mean())
