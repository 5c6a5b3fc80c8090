"""Finds data that the model barely responds to. Its ranges are not those of real inputs, so it proves nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trtamp.data.catalog import evenly
from trtamp.data.profiles import resized
from trtamp.data.samples import Samples
from trtamp.graph.model import Model, Variable
from trtamp.graph.op_table import is_heavy
from trtamp.graph.ort_session import RunError, Session
from trtamp.numerics import FP32, amp_cast, is_float
from trtamp.verification.emulate import reference_model

_SAMPLES, _LAYERS = 6, 5
_BLANK, _QUIET = 0.01, 0.15
_DEEP = 10  # layers; a smaller model may well be meant for noise
_UNMOVED = 0.5
_SMALLEST_PICTURE, _WHITE = 32, 0.1


def lack_of_response(source: Model, samples: Samples) -> str | None:
    """Judged by the share of each layer's energy that varies between samples. An output's own offset has no say."""
    model = reference_model(source)
    layers = [node for node in model.graph.nodes if is_heavy(node) and node.outputs[0].name]
    fed = model.downstream_of({node.kind for node in layers})
    features = [
        each
        for node in layers[-1:]
        for each in node.inputs[:2]
        if isinstance(each, Variable) and (each.name in fed or not each.inputs)
    ]
    results = [layers[index].outputs[0] for index in evenly(len(layers), _LAYERS)]
    feeds = [batch.feed for batch in replace(samples.drawn(_SAMPLES), joins=False)]
    if not features or len(feeds) < 2:
        return None
    sizes = {
        (name, axis): min(each[name].shape[axis] for each in feeds)
        for name, array in feeds[0].items()
        for axis in range(array.ndim)
    }
    feeds = [{name: amp_cast(array, FP32) for name, array in resized(feed, sizes).items()} for feed in feeds]
    answers = [each for each in model.outputs if is_float(each.dtype)]
    model.graph.outputs = list({each.name: each for each in (features[0], *results, *answers)}.values())
    model.graph.cleanup()
    session = Session(model, len(feeds), optimize=False)
    try:
        found = zip(model.outputs, zip(*map(session.run, feeds), strict=True), strict=True)
        shares = {each.name: _varying_share(arrays) for each, arrays in found}
    except RunError:
        return None
    last, usual = shares[features[0].name], float(np.mean([shares[each.name] for each in results]))
    if last < _BLANK and max([usual, *(shares[each.name] for each in answers)]) < _QUIET:
        return "the model responds to every sample alike, as it does to blank or frozen frames"
    if last < _UNMOVED and len(layers) >= _DEEP and any(map(_is_a_picture_of_noise, feeds[0].values())):
        return "it is noise, to which the model barely responds"
    return None


def _varying_share(arrays: Sequence[np.ndarray]) -> float:
    if len({each.shape for each in arrays}) > 1:
        return 1.0
    values = np.nan_to_num(
        np.stack(arrays).reshape(len(arrays), -1)[:, :: arrays[0].size // 2**16 | 1], posinf=0, neginf=0
    ).astype(np.float64)
    return float(values.var(0, ddof=1).sum() / power) if (power := np.square(values).mean(0).sum()) else 0.0


def _is_a_picture_of_noise(array: np.ndarray) -> bool:
    """In a photo, a pixel is much like the next one."""
    sides = [axis for axis in range(1, array.ndim) if array.shape[axis] >= _SMALLEST_PICTURE]
    if (
        array.ndim != 4
        or len(sides) != 2
        or math.prod(array.shape[1:]) > 4 * math.prod(array.shape[axis] for axis in sides)
    ):
        return False
    centred = np.moveaxis(array - array.mean(tuple(sides), np.float64, keepdims=True), sides[1], 0)
    return bool(abs(np.vdot(centred[1:], centred[:-1])) < _WHITE * np.vdot(centred, centred))
