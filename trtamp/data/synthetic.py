"""Made-up inputs, for a 16-bit model that was given no data. They can only show that a layer needs FP32."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from trtamp.artifacts.shapes import Profile
from trtamp.data.batch_layout import Feed, batched_inputs
from trtamp.data.samples import Samples, read_samples
from trtamp.graph.model import Variable
from trtamp.numerics import is_float

_FEEDS = 8
_SIZES_TO_TRY = (32, 224, 1, 640)
_MAX_ELEMENTS = 2**26


def generate_samples(inputs: Sequence[Variable], profile: Profile, accepts: Callable[[Feed], bool]) -> Samples | None:
    """None if the model takes none of the inputs tried."""
    if not inputs or any(each.dtype is None or each.dtype == object or each.shape is None for each in inputs):
        return None
    tried = []
    for size in _SIZES_TO_TRY:
        shapes = [_shape(each, size, profile, batched_inputs(inputs)) for each in inputs]
        if shapes in tried or not 0 < sum(math.prod(shape) for shape in shapes) <= _MAX_ELEMENTS:
            continue
        tried.append(shapes)
        if all(map(accepts, _feeds(inputs, shapes))):
            return replace(read_samples(_feeds(inputs, shapes), inputs), generated=True)
    return None


def _shape(variable: Variable, size: int, profile: Profile, batched: set[str]) -> tuple[int, ...]:
    given = profile[variable.name].opt if variable.name in profile else [size] * len(variable.shape)
    shape = [fixed if isinstance(fixed, int) else free for fixed, free in zip(variable.shape, given, strict=True)]
    return (1, *shape[1:]) if variable.name in batched else tuple(shape)


def _feeds(inputs: Sequence[Variable], shapes: list[tuple[int, ...]]) -> Iterator[Feed]:
    random = np.random.default_rng(0)
    for index in range(_FEEDS):
        yield {each.name: _values(each.dtype, shape, index, random) for each, shape in zip(inputs, shapes, strict=True)}


def _values(dtype: np.dtype, shape: tuple[int, ...], index: int, random: np.random.Generator) -> np.ndarray:
    if is_float(dtype):
        return np.asarray(random.random(shape) if index % 2 else random.standard_normal(shape)).astype(dtype)
    if dtype == np.uint8:
        return random.integers(0, 256, shape, np.uint8)
    # 0 and 1 are valid as token ids, segment ids and masks alike.
    return np.asarray(random.random(shape) < 0.8).astype(dtype)
