"""Reads data for a model, and finds out which inputs the model takes by running it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from trtamp.artifacts.shapes import Profile, SeenShapes, ShapeRange
from trtamp.data.batch_layout import Feed, batched_inputs
from trtamp.data.decoder_calls import (
    DEFAULT_CONTEXT,
    covering_profile,
    decoder_calls,
    decoder_profiles,
    last_call,
    takes_text,
    token_inputs,
)
from trtamp.data.labels import read_labels
from trtamp.data.pixels import read_for
from trtamp.data.profiles import DEFAULT_BATCHES, default_profile, is_dynamic, resized
from trtamp.data.readers.detect import is_text
from trtamp.data.samples import Data, Samples, read_samples
from trtamp.data.synthetic import generate_samples
from trtamp.errors import InputError
from trtamp.graph.kv_cache import CacheSlot, find_cache
from trtamp.graph.model import Model
from trtamp.graph.ort_session import CustomOperatorError, RunError, Session
from trtamp.graph.pipeline_stamp import pipeline_of, with_inner_scores
from trtamp.numerics import FP32, amp_cast
from trtamp.options import DataOptions
from trtamp.verification.chunks import Outputs
from trtamp.verification.emulate import reference_model
from trtamp.verification.simulator import as_array
from trtamp.verification.tolerance import Tolerance

_MOST_DEFAULT_PROFILES = 16
_LONGEST_CONTEXT_TRIED = 2**14  # its cache must fit in memory


class InputProbe:
    def __init__(self, source: Model, options: DataOptions | None = None) -> None:
        self.source, self._options = source, options

    @cached_property
    def _session(self) -> Session:
        return Session(reference_model(with_inner_scores(self.source)), optimize=False)

    @cached_property
    def cache(self) -> list[CacheSlot]:
        """That of a decoder that takes only text."""
        found = find_cache(self.source)
        return found if found and takes_text(self.source, found) else []

    def run(self, feed: Feed) -> list[Any]:
        return self._session.run({name: amp_cast(array, FP32) for name, array in feed.items()})

    def outputs(self, feed: Feed) -> Outputs:
        names = (each.name for each in self._session.native.get_outputs())
        return dict(zip(names, map(as_array, self.run(feed)), strict=True))

    def accepts(self, feed: Feed) -> bool:
        try:
            self.run(feed)
        except RunError:
            return False
        return True

    def read(self, data: Data, limit: int | None = None, must_decode: bool = True) -> Samples:
        if isinstance(data, Samples):
            return data
        if self._options and self._options.tokenizer is not None and self.cache and is_text(data):
            texts = read_samples(data, token_inputs(self.source, self.cache), limit, self._options)
            return decoder_calls(texts, self.source, self.cache, self.outputs)
        pipeline = pipeline_of(self.source)
        return self._tried(read_for(pipeline, data, self.source.inputs, limit, self._options, must_decode))

    def labels(self, given: Any, samples: Samples, drawn: bool, tolerance: Tolerance) -> np.ndarray | None:
        """The user's, or else the data's own. `drawn` says that `samples` are only a part of the data."""
        labels = read_labels(given, samples, drawn, self.run)
        if labels is None and any("top1-drop" in limits for limits in tolerance.limits.values()):
            raise InputError(
                "The tolerance top1-drop needs the true classes, and the data has none that match the model's answers. "
                "Give --labels, or use agreement=0.99."
            )
        return labels

    def _tried(self, samples: Samples) -> Samples:
        """The same samples, one to a call if the model declares a free batch axis and fails on two."""
        feed = samples.one()
        batched = [name for name in batched_inputs(self.source.inputs) if feed[name].shape[:1] == (1,)]
        if batched and self.accepts(resized(feed, {(name, 0): 2 for name in batched})):
            return samples
        self.run(feed)
        return replace(samples, joins=False)

    def generate(self, profiles: Sequence[Profile]) -> Samples | None:
        try:
            samples = generate_samples(self.source.inputs, profiles[0] if profiles else {}, self.accepts)
        except CustomOperatorError:
            return None
        return samples and self._tried(samples)

    def profiles(self, given: Sequence[Profile], seen: SeenShapes, samples: Samples | None) -> list[Profile]:
        """`given`, completed with the default shapes of the inputs that it leaves out."""
        inputs = self.source.inputs
        if given and all(each.name in profile for each in filter(is_dynamic, inputs) for profile in given):
            return list(given)
        feed = samples.one() if samples else None
        batches = DEFAULT_BATCHES if samples is None or samples.joins else (1, 1, 1)
        real = feed if samples and not samples.generated else None
        default, gaps = default_profile(inputs, seen, real, self.accepts, batches)
        if given or not (gaps and samples):
            return [self._completed(profile, default) for profile in given or [{}] if profile or default]
        # A profile is a range with no gaps, so each size of the data gets its own.
        if len(samples.feed_shapes) > _MOST_DEFAULT_PROFILES:
            raise InputError(
                f"The model refuses some sizes between those of the data, which has {len(samples.feed_shapes)} "
                "different ones. Say which the engine should take with --shape."
            )
        sizes = (
            {each.name: (shape, shape) for each, shape in zip(inputs, shapes, strict=True)}
            for shapes in sorted(samples.feed_shapes)
        )
        return [default_profile(inputs, each, None, self.accepts, batches)[0] for each in sizes]

    def decoder_profiles(self, context: int | None, fewest: bool) -> list[Profile]:
        """For a decoder whose data is text, or that is given a context. The default shrinks to fit the model.

        With `fewest`, one profile takes all calls, if the model has no limit that the largest of them would pass.
        """
        if context is not None and not self.cache:
            raise InputError(
                "--context is for a decoder that takes tokens and a key-value cache. Give --shape instead."
            )
        if not self.cache or (context is None and not (self._options and self._options.tokenizer is not None)):
            return []
        tokens = context or DEFAULT_CONTEXT
        while 8 <= tokens <= _LONGEST_CONTEXT_TRIED and not self._decodes(tokens, tokens - 1):
            if context:
                raise InputError(
                    f"The model fails on token {context}, so it cannot take --context {context}. Give fewer."
                )
            tokens //= 2
        if fewest and tokens <= _LONGEST_CONTEXT_TRIED and self._decodes(tokens, 2 * tokens - 2):
            return [covering_profile(self.source, self.cache, tokens)]
        return decoder_profiles(self.source, self.cache, tokens)

    def _decodes(self, context: int, past: int) -> bool:
        return self.accepts(last_call(self.source, self.cache, context, past))

    def _completed(self, profile: Profile, default: Profile) -> Profile:
        """An input that was left out follows the given ones along the axes whose names it shares."""
        ends = ("min", "opt", "max")
        shapes = {each.name: each.shape or () for each in self.source.inputs}
        sizes = {
            (symbol, end): size
            for name, span in profile.items()
            for end in ends
            for symbol, size in zip(shapes[name], getattr(span, end), strict=False)
            if isinstance(symbol, str)
        }
        completed = dict(profile)
        for variable in (each for each in self.source.inputs if is_dynamic(each) and each.name not in profile):
            own: dict[str, Any] = {end: getattr(default.get(variable.name), end, variable.shape) for end in ends}
            if own["min"] is not None:
                symbols = variable.shape or [None] * len(own["min"])
                span = {
                    end: [sizes.get((symbol, end), size) for symbol, size in zip(symbols, own[end], strict=True)]
                    for end in ends
                }
                if all(isinstance(size, int) for size in span["max"]):
                    completed[variable.name] = ShapeRange.model_validate(span)
        return completed
