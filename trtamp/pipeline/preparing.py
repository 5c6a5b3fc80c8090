"""From a source model and its data to the graph that is planned, and the shapes that its engine takes."""

from __future__ import annotations

import os
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trtamp.comparison.tolerance import Tolerance
from trtamp.data.decoding import Decoding
from trtamp.data.generated import generate_samples
from trtamp.data.labels import read_labels
from trtamp.data.layout import Feed, batched_inputs, declared_text
from trtamp.data.profiles import DEFAULT_BATCHES, default_profile, is_dynamic, resized
from trtamp.data.samples import Data, Samples, read_samples
from trtamp.errors import InputError
from trtamp.graph.census import has_quantizers
from trtamp.graph.loading import HUB, ModelSource
from trtamp.graph.model import Model
from trtamp.graph.plugin_ops import expand_plugin_nodes
from trtamp.graph.session import CustomOperatorError, RunError, Session
from trtamp.numerics import FP32, QUANTIZED, amp_cast
from trtamp.passes.cleanup import clean_up
from trtamp.passes.integers import rewrite_integer_operators
from trtamp.passes.opset import convert_opset
from trtamp.passes.quantizers import repair_quantizers, standardise_quantizers
from trtamp.plan import Profile, ShapeRange, ShapeValues
from trtamp.ranges import SeenShapes
from trtamp.simulation.widening import widen

_OLDEST_OPSET = 13
# 16-bit scales came in 19, and BF16 Conv and pooling in 22.
_OPSET_FOR = {"int8": 19, "fp8": 19, "int4": 21, "bf16": 22}
_NEWEST_SIMULATED_QUANTIZERS = 25
_MOST_SHAPE_VALUES = 8


def prepare(
    source: Model, types: Collection[str], spare: Container[str] = (), newest: int | None = None, plugins: bool = False
) -> tuple[Model, list[str]]:
    """A cleaned copy in an opset that has `types`, and notes on what could not be done."""
    wanted = max(source.opset, _OLDEST_OPSET, *(_OPSET_FOR.get(kind, 0) for kind in types))
    newest = newest or (wanted if QUANTIZED.keys().isdisjoint(types) else _NEWEST_SIMULATED_QUANTIZERS)
    # INT8 can make do with FP32 scales, and BF16 with fewer operators.
    needed = max([0, *({"int8": _OLDEST_OPSET, "fp8": 19, "int4": 21}.get(kind, 0) for kind in types)])
    if needed > newest:
        raise InputError(f"That precision needs opset {needed}, and the target takes up to {newest}. Choose another.")
    model = source.copy()
    standardise_quantizers(model)
    if not plugins:
        expand_plugin_nodes(model)
    clean_up(model, spare)
    notes: list[str] = []
    for opset in (min(wanted, newest), max(min(source.opset, newest), _OLDEST_OPSET)):
        try:
            converted = convert_opset(model, opset)
        except InputError as error:
            if opset < source.opset or max(source.opset, _OLDEST_OPSET * (opset > _OLDEST_OPSET)) < needed:
                raise
            notes = notes or [f"{error} Until then, some layers or scales stay in FP32."]
        else:
            if converted is not model:
                clean_up(model := converted, spare)
            break
    if has_quantizers(model):
        rewrite_integer_operators(model)
        clean_up(model, spare)
    if has_quantizers(model) and (moved := repair_quantizers(model)):
        notes.append(
            f"TensorRT takes no zero points, so {moved} of the model's quantizers now have additions around them. "
            "Compiling the FP32 model gives an engine with fewer layers."
        )
    return model, notes


def input_files(*sources: object) -> tuple[Path, ...]:
    paths = [each for each in sources if isinstance(each, str | os.PathLike) and not str(each).startswith(HUB)]
    return tuple(Path(each).resolve() for each in paths)


def source_name(source: ModelSource) -> str:
    if isinstance(source, str | os.PathLike):
        return str(source) if str(source).startswith(HUB) else Path(source).name
    return source.graph.name


class Inputs:
    """Finds out, by running the source model, which inputs it takes."""

    def __init__(self, source: Model, decoding: Decoding | None = None) -> None:
        self._source, self._decoding = source, decoding or Decoding()

    @cached_property
    def _session(self) -> Session:
        return Session(widen(self._source, rounding=False), optimize=False)

    def run(self, feed: Feed) -> list[Any]:
        return self._session.run({name: amp_cast(array, FP32) for name, array in feed.items()})

    def accepts(self, feed: Feed) -> bool:
        try:
            self.run(feed)
        except RunError:
            return False
        return True

    def read(self, data: Data, limit: int | None = None, must_decode: bool = True) -> Samples:
        if isinstance(data, Samples):
            return data
        return read_samples(data, self._source.inputs, limit, replace(self._decoding, must_apply=must_decode))

    def labels(self, given: Any, samples: Samples, drawn: bool, tolerance: Tolerance) -> np.ndarray | None:
        """The user's, or else the data's own. `drawn` says that `samples` are only a part of the data."""
        labels = read_labels(given, samples, drawn, self.run)
        if labels is None and any("top1-drop" in limits for limits in tolerance.limits.values()):
            raise InputError(
                "The tolerance top1-drop needs the true classes, and the data has none that match the model's answers. "
                "Give --labels, or use agreement=0.99."
            )
        return labels

    def tried(self, samples: Samples) -> Samples:
        """The same samples, one to a call if the model declares a free batch axis and fails on two."""
        feed = samples.one()
        batched = [name for name in batched_inputs(self._source.inputs) if feed[name].shape[:1] == (1,)]
        if batched and self.accepts(resized(feed, {(name, 0): 2 for name in batched})):
            return samples
        self.run(feed)
        return replace(samples, joins=False)

    def generate(self, profiles: Sequence[Profile]) -> Samples | None:
        try:
            samples = generate_samples(self._source.inputs, profiles[0] if profiles else {}, self.accepts)
        except CustomOperatorError:
            return None
        return samples and self.tried(samples)

    def profiles(self, given: Sequence[Profile], seen: SeenShapes, samples: Samples | None) -> list[Profile]:
        """`given`, completed with the default shapes of the inputs that it leaves out."""
        inputs = self._source.inputs
        if given and all(each.name in profile for each in filter(is_dynamic, inputs) for profile in given):
            return list(given)
        feed = samples.one() if samples else None
        batches = DEFAULT_BATCHES if samples is None or samples.joins else (1, 1, 1)
        default = default_profile(
            inputs, seen, feed if samples and not samples.generated else None, self.accepts, batches
        )
        return [self._completed(profile, default) for profile in given or [{}] if profile or default]

    def _completed(self, profile: Profile, default: Profile) -> Profile:
        """An input that was left out follows the given ones along the axes whose names it shares."""
        ends = ("min", "opt", "max")
        shapes = {each.name: each.shape or () for each in self._source.inputs}
        sizes = {
            (symbol, end): size
            for name, span in profile.items()
            for end in ends
            for symbol, size in zip(shapes[name], getattr(span, end), strict=False)
            if isinstance(symbol, str)
        }
        completed = dict(profile)
        for variable in (each for each in self._source.inputs if is_dynamic(each) and each.name not in profile):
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


def require_profiles(model: Model, profiles: Sequence[Profile]) -> None:
    for variable in filter(is_dynamic, model.inputs):
        if not profiles or any(variable.name not in profile for profile in profiles):
            raise InputError(
                f"An engine needs the range of sizes of the input {variable.name!r}, which is "
                f"{declared_text(variable)}. Give --data, or --shape {variable.name}:MIN,OPT,MAX."
            )


def shape_values(model: Model, sets: Iterable[Samples]) -> dict[str, ShapeValues]:
    """For each small integer input, which may set a shape."""
    small = [
        each.name
        for each in model.inputs
        if not is_dynamic(each)
        and each.dtype.kind == "i"
        and len(each.shape) < 2
        and np.prod(each.shape) <= _MOST_SHAPE_VALUES
    ]
    rows = [{name: batch.feed[name].ravel() for name in small} for samples in sets if small for batch in samples]
    columns = {name: np.stack([row[name] for row in rows]) for name in small if rows}
    return {name: (each.min(0).tolist(), each[0].tolist(), each.max(0).tolist()) for name, each in columns.items()}
