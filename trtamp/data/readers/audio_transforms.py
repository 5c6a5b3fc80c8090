"""The steps that turn a clip into a model's input: what `--preprocess` says, completed from the model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from trtamp.data.batch_layout import Feed, declared_text
from trtamp.data.readers.spec_strings import parse_settings
from trtamp.errors import InputError
from trtamp.graph.model import Variable
from trtamp.numerics import FP32, is_float

PRESETS = ("waveform", "wav2vec2", "whisper")
_NUMBERS = {"rate": (16_000, 384_000), "seconds": (30, 600), "mels": (80, 200)}
"""The default and the most of each step."""

_WINDOW, _HOP, _HIGHEST_HZ = 400, 160, 8000  # Whisper's
_SILENCE, _RANGE = 1e-10, 8  # its least power, and how many powers of ten it keeps below a clip's peak


@dataclass(frozen=True)
class Preprocessing:
    preset: str
    signal: Variable
    counters: Sequence[Variable]
    """Inputs that tell the clip from its padding: a mask, or its length."""
    rate: int
    longest: int
    """In samples."""
    pads: bool
    mels: int
    time_axis: int

    def feed(self, clip: np.ndarray) -> Feed:
        """One sample, with no batch axis."""
        clip = clip[: self.longest]
        if self.preset == "whisper":
            values, real = log_mel(clip, self.longest // _HOP, self.mels), -(-len(clip) // _HOP)
        else:
            if self.preset == "wav2vec2":
                clip = (clip - clip.mean()) / np.sqrt(clip.var() + 1e-7)
            values, real = np.pad(clip, (0, self.longest - len(clip) if self.pads else 0)), len(clip)
        mask = np.arange(values.shape[-1]) < real
        if self.preset != "whisper" and len(self.signal.shape or ()) == 3:
            values = values[None] if self.time_axis == -1 else values[:, None]
        counts = {each.name: mask if "mask" in each.name.lower() else mask.sum() for each in self.counters}
        return {self.signal.name: values} | {
            each.name: np.asarray(counts[each.name], each.dtype) for each in self.counters
        }


def preset_of(text: object) -> str | None:
    """Which preset for audio `--preprocess` names, if any."""
    words = re.findall(r"\w+", text.lower()) if isinstance(text, str) else ()
    return next((word for word in words if word in PRESETS), None)


def parse_preprocessing(text: str, inputs: Sequence[Variable]) -> Preprocessing:
    """The length and the number of bands come from the model where it fixes them."""
    if not isinstance(text, str):
        raise InputError(f"--preprocess is text such as 'wav2vec2', not {type(text).__name__}.")
    given = parse_settings(text, [*PRESETS, *_NUMBERS], "For audio, --preprocess")
    if len(presets := [name for name in PRESETS if given.get(name) == ""]) != 1:
        raise InputError(f"For audio, --preprocess needs one of {', '.join(PRESETS)}, as in waveform,rate=8000.")
    preset, (signal, counters) = presets[0], _roles(inputs)
    if (useless := "rate" if preset == "whisper" else "mels") in given:
        raise InputError(f"In --preprocess, {useless} does not apply to {preset}. Drop it.")
    rate, seconds, mels = (_number(name, given.get(name)) for name in _NUMBERS)
    axis, step = _time_axis(signal, preset), _HOP if preset == "whisper" else 1
    fixed, longest = _size(signal, axis), max(1, round(seconds * rate / step))
    bands = _size(signal, -2) if preset == "whisper" else None
    if (fixed and "seconds" in given and fixed != longest) or (bands and "mels" in given and bands != mels):
        raise InputError(f"The model takes {declared_text(signal)}, which fixes that size. Use --preprocess {preset}.")
    longest = (fixed or longest) * step
    return Preprocessing(preset, signal, counters, int(rate), longest, bool(fixed), int(bands or mels), axis)


def log_mel(clip: np.ndarray, frames: int, mels: int) -> np.ndarray:
    """Whisper's features of a 16 kHz clip that is followed by silence, as [mels, frames]."""
    heard = np.pad(clip.astype(np.float64), (0, min(_WINDOW, frames * _HOP - len(clip))))
    centred = np.pad(heard, _WINDOW // 2, mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(centred, _WINDOW)[::_HOP][:frames]
    spectrum = np.fft.rfft(windows * np.hanning(_WINDOW + 1)[:-1])
    levels = np.log10(np.maximum(_mel_filters(mels) @ (np.abs(spectrum) ** 2).T, _SILENCE))
    floor = max(levels.max() - _RANGE, np.log10(_SILENCE))
    features = np.full((mels, frames), (floor + 4) / 4, FP32)
    features[:, : len(windows)] = (np.maximum(levels, floor) + 4) / 4
    return features


@cache
def _mel_filters(count: int) -> np.ndarray:
    """Triangles of unit area on Slaney's scale: 15 even steps to 1 kHz, and then 27 for each factor of 6.4."""
    steps = np.linspace(0, 15 + 27 * np.log(_HIGHEST_HZ / 1000) / np.log(6.4), count + 2)
    corners = np.where(steps < 15, steps * 1000 / 15, 1000 * 6.4 ** ((steps - 15) / 27))
    bins = np.linspace(0, _HIGHEST_HZ, _WINDOW // 2 + 1)
    triangles = np.lib.stride_tricks.sliding_window_view(corners, 3)
    return np.stack([np.interp(bins, each, [0, 2 / (each[2] - each[0]), 0]) for each in triangles])


def _roles(inputs: Sequence[Variable]) -> tuple[Variable, list[Variable]]:
    counters = [each for each in inputs if len(inputs) > 1 and re.search("mask|len", each.name.lower())]
    others = [each for each in inputs if not any(each is counter for counter in counters)]
    if len(others) != 1 or not is_float(others[0].dtype):
        found = ", ".join(f"{each.name!r} ({declared_text(each)})" for each in inputs[:6])
        raise InputError(
            "Audio fills one float input, and others named like attention_mask or lengths. The model has "
            f"{found or 'no inputs'}. Give arrays as --data, or for Whisper give the encoder alone."
        )
    return others[0], counters


def _time_axis(signal: Variable, preset: str) -> int:
    shape = signal.shape
    if preset == "whisper":
        fits = shape is None or (len(shape) in (2, 3) and 1 < (_size(signal, -2) or 2) <= _NUMBERS["mels"][1])
    else:
        fits = shape is None or len(shape) in (1, 2) or (len(shape) == 3 and 1 in shape[1:])
    if not fits:
        wanted = "[batch, mels, frames]" if preset == "whisper" else "[batch, samples] or [batch, 1, samples]"
        raise InputError(
            f"--preprocess {preset} gives {wanted}, and {signal.name!r} is {declared_text(signal)}. Choose another of "
            f"{', '.join(PRESETS)}, or give arrays as --data."
        )
    return -2 if preset != "whisper" and shape and len(shape) == 3 and shape[-1] == 1 else -1


def _size(variable: Variable, axis: int) -> int | None:
    size = variable.shape[axis] if variable.shape else None
    return size if isinstance(size, int) else None


def _number(step: str, text: str | None) -> float:
    default, most = _NUMBERS[step]
    if text is None:
        return default
    if not (re.fullmatch(r"\d{1,9}(\.\d+)?" if step == "seconds" else r"\d{1,9}", text) and 0 < float(text) <= most):
        raise InputError(f"Cannot use {step}={text[:20]!r} in --preprocess. Give up to {most}, as in {step}={default}.")
    return float(text)
