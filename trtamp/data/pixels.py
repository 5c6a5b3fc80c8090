"""Data for a model whose image input takes raw pixels: pictures, uint8 arrays, or the source model's own arrays."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from trtamp.artifacts.pipeline import Geometry, Pipeline, RawInput
from trtamp.data.batch_layout import Column
from trtamp.data.samples import Data, Samples, read_samples
from trtamp.errors import InputError
from trtamp.graph.model import Variable
from trtamp.numerics import FP32
from trtamp.options import DataOptions

if TYPE_CHECKING:
    from trtamp.data.readers.image_transforms import Preprocessing


UINT8 = np.dtype(np.uint8)
_SLACK = 0.51  # grey levels
_TRIED = 16


def channels_last[Item](shape: Sequence[Item], raw: RawInput) -> list[Item]:
    """One of the source model's shapes, as the engine has it."""
    return [*shape[:-3], *shape[-2:], shape[-3]] if raw.channels_first else list(shape)


def channels_placed[Item](shape: Sequence[Item], raw: RawInput) -> list[Item]:
    """One of the engine's shapes, as the source model has it."""
    return [*shape[:-3], shape[-1], *shape[-3:-1]] if raw.channels_first else list(shape)


def source_input(pixels: Variable, raw: RawInput) -> Variable:
    return Variable(raw.name, FP32, channels_placed(pixels.shape, raw))


def geometry_of(steps: Preprocessing) -> Geometry:
    own = steps.geometry
    return Geometry(
        resize=own.resize, crop=own.crop, letterbox=own.letterbox, pad=own.pad, filter=own.filter.name.lower()
    )


def read_for(
    pipeline: Pipeline | None,
    data: Data,
    inputs: Sequence[Variable],
    limit: int | None = None,
    options: DataOptions | None = None,
    must_apply: bool = True,
) -> Samples:
    """As `read_samples`. With a raw input, pictures get only its geometry, whether or not `options` repeat that."""
    raw = pipeline and pipeline.raw_input
    pixels = next((each for each in inputs if raw and each.name == raw.name and each.dtype == UINT8), None)
    if not (raw and pixels):
        return read_samples(data, inputs, limit, options, must_apply)
    options = options or DataOptions()
    geometry = raw.geometry if options.preprocess is None else _geometry_alone(options.preprocess, pixels, raw)
    options = replace(options, preprocess=f"raw,nhwc,{geometry}")
    try:
        return read_samples(data, inputs, limit, options, False)
    except InputError as error:
        if not isinstance(data, str | os.PathLike | Mapping | np.ndarray | list | tuple):  # it may come only once
            raise
        own = [source_input(each, raw) if each is pixels else each for each in inputs]
        try:
            scaled = read_samples(data, own, limit, replace(options, preprocess=None), False)
        except InputError:
            raise error from None
    return _as_pixels(scaled, pixels, raw)


def _geometry_alone(text: str, pixels: Variable, raw: RawInput) -> Geometry:
    from trtamp.data.readers.image_transforms import parse_preprocessing, sets_values

    if text == raw.preprocess:
        return raw.geometry
    steps = parse_preprocessing(text, source_input(pixels, raw))
    same = np.allclose(steps.gain, raw.gain) and np.allclose(steps.offset, raw.offset) and steps.bgr == raw.bgr
    if sets_values(text) and not same:
        raise InputError(
            f"The engine scales its pixels itself, and not as --preprocess {text!r} says. Drop --preprocess, or give "
            f"only a geometry, as in {raw.geometry}."
        )
    return geometry_of(steps)


@dataclass(frozen=True)
class _PixelColumn(Column):
    """Turns the source model's arrays back into the pixels that they were made from."""

    scaled: Column
    raw: RawInput

    @contextmanager
    def reader(self) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
        with self.scaled.reader() as take:
            yield lambda units: self._pixels(take(units))

    def _pixels(self, values: np.ndarray) -> np.ndarray:
        levels = _levels(values, self.raw)
        if levels.min() < -_SLACK or levels.max() > 255 + _SLACK:
            raise _scaled_otherwise(self.raw, levels.min(), levels.max())
        return np.ascontiguousarray(np.rint(levels).clip(0, 255).astype(UINT8)[..., self.raw.order])


def _levels(values: np.ndarray, raw: RawInput) -> np.ndarray:
    levels = (np.moveaxis(values, -3, -1) if raw.channels_first else values) - np.array(raw.offset, FP32)
    return levels / np.array(raw.gain, FP32)


def _scaled_otherwise(raw: RawInput, low: float, high: float) -> InputError:
    return InputError(
        f"The arrays for {raw.name!r} were not scaled as --preprocess says: they would be pixels from {low:.4g} to "
        f"{high:.4g}. Correct --preprocess, or give pictures or uint8 arrays with channels last."
    )


def _as_pixels(samples: Samples, pixels: Variable, raw: RawInput) -> Samples:
    def converted(column: Column) -> Column:
        if column.variable.name != raw.name:
            return column
        return _PixelColumn(pixels, column.array, tuple(channels_last(column.shape, raw)), column.rows, column, raw)

    # Arrays that were resized as floats lie between the grey levels. But then they still use most of their range.
    some = np.concatenate([_levels(each.feed[raw.name], raw).ravel()[::7] for each in samples.spread(_TRIED)])
    if np.ptp(some) < 128 and np.abs(some - np.rint(some)).mean() > 0.1:
        raise _scaled_otherwise(raw, some.min(), some.max())
    return samples.with_tables([replace(each, columns=tuple(map(converted, each.columns))) for each in samples.tables])
