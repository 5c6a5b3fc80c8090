"""Which batch sizes an engine takes, and whether samples that share a call leave each other alone."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from trtamp.artifacts.shapes import Profile
from trtamp.data.batch_layout import Feed, batched_inputs
from trtamp.data.profiles import resized
from trtamp.errors import InputError
from trtamp.graph.model import Variable
from trtamp.numerics import is_float
from trtamp.serving.engine import Engine
from trtamp.serving.io_spec import TensorSpec

_SAME_SHAPES, _OTHER_SHAPES = 1e-4, 0.2
"""Relative errors. Another batch size may take other kernels, whose roundings an 8-bit model makes much larger."""


def variables(specs: Mapping[str, TensorSpec]) -> list[Variable]:
    return [Variable(name, spec.dtype, spec.shape) for name, spec in specs.items()]


def batch_range(profile: Profile, batched: set[str]) -> range:
    """Empty where the profile leaves the batch open."""
    spans = [profile[name] for name in batched if name in profile]
    return range(max(each.min[0] for each in spans), min(each.max[0] for each in spans) + 1) if spans else range(0)


def with_batch(feed: Feed, batched: set[str], size: int) -> Feed:
    return resized(feed, {(name, 0): size for name in batched})


def mixes_samples(engine: Engine, first: Feed, second: Feed, exactly: bool = True) -> str | None:
    """Why samples must not share a call, or None if these two keep their own answers wherever they stand in one.

    A free first axis may as well be time, or the model may normalise or quantize over the whole batch. Unless
    `exactly`, changes as small as those of 8-bit rounding pass.
    """
    batched = batched_inputs(variables(engine.inputs))
    ranges = [batch_range(profile, batched) for profile in engine.profiles] or [range(1, 3)]
    size = min((max(2, each.start) for each in ranges if each and each[-1] > 1), default=0)
    if not (batched and size):
        return "it takes no batch above one"
    ours, theirs = (with_batch(with_batch(feed, batched, 1), batched, size) for feed in (first, second))
    mixed = ours | {name: np.concatenate([ours[name][:1], theirs[name][1:]]) for name in batched}
    try:
        answers = [engine.infer(feed) for feed in (ours, mixed, ours | {name: theirs[name] for name in batched})]
        alone = engine.infer(with_batch(ours, batched, 1)) if any(1 in each for each in ranges) else None
    except InputError:
        return f"it fails on a batch of {size}"
    for name in engine.outputs:
        own, both, other = (each[name] for each in answers)
        if any(each.shape[:1] != (size,) for each in (own, both, other)) or (alone and alone[name].shape[:1] != (1,)):
            return f"the first axis of {name!r} is not the batch"
        pairs = [(own[0], own[-1]), (own[0], both[0]), (other[-1], both[-1])]
        same = all(_close(*pair, _SAME_SHAPES if exactly else _OTHER_SHAPES) for pair in pairs)
        if not same or (alone and not _close(own[0], alone[name][0], _OTHER_SHAPES)):
            return f"one sample's {name!r} depends on the others in its batch"
    return None


def _close(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    if first.shape != second.shape:
        return False
    if not is_float(first.dtype):
        return bool(np.count_nonzero(first != second) <= tolerance * first.size)
    a, b = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (first, second))
    return bool(np.linalg.norm(a - b) <= tolerance * np.linalg.norm(a))
