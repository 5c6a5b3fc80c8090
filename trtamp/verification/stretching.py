"""Real samples, cut or repeated to the ends of the profiles. The engine takes those sizes too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trtamp.artifacts.shapes import Profile, Shape, shape_text
from trtamp.artifacts.verification import decibels
from trtamp.data.batch_layout import Feed, batched_inputs
from trtamp.data.profiles import resized
from trtamp.data.samples import Samples
from trtamp.graph.model import Model
from trtamp.graph.ort_session import RunError
from trtamp.verification.chunks import Outputs
from trtamp.verification.emulate import reference_model
from trtamp.verification.input_probe import InputProbe
from trtamp.verification.metrics.language import divergences
from trtamp.verification.simulator import SimulatorRunner
from trtamp.verification.tensor_sizes import tensor_sizes
from trtamp.verification.tolerance import Reading
from trtamp.verification.verifier import breakage

_LARGEST_TENSOR = 2**28  # elements; the simulator holds a few such at once
_RUINED = 0.25  # of the energy; a stretched sample is unlike those that were calibrated on, so the bar is low
_RUINED_TEXT, _RUINED_TOKEN = 0.5, 2.0  # KL divergences; single tokens lie far from the mean
_MOST_NAMED = 4
_NEGLIGIBLE_ERROR = 1e-3


class Stretched(NamedTuple):
    shapes: str
    feed: Feed
    outputs: Outputs
    is_larger: bool
    """Than any of the data."""
    next_shapes: Mapping[str, Shape] | None
    """For a step towards a default profile's min: what that min rises to if this fails."""

    def shortfalls(
        self, runner: SimulatorRunner, unmeasured: Container[str], unordered: Container[str], logits: Container[str]
    ) -> list[Reading]:
        """`logits` are a language model's. Most are of tokens that never follow, so probabilities are compared."""
        try:
            candidate, readings = runner.infer_impl(self.feed), []
        except RunError as crash:
            return [Reading(str(crash), math.inf)]
        brief = " ".join(self.shapes.split(" ")[:_MOST_NAMED]) + " ..." * (self.shapes.count(" ") >= _MOST_NAMED)
        for name, reference in self.outputs.items():
            where = f"at {brief}, in {name!r},"
            if fault := breakage(reference, candidate.get(name), name in unordered):
                readings.append(Reading(f"{where} {fault}", math.inf))
            elif name in logits:
                nats = divergences(*(each.reshape(-1, each.shape[-1]) for each in (reference, candidate[name])))
                most = _RUINED_TEXT + _RUINED_TOKEN / len(nats)
                readings.append(Reading(f"{where} the KL divergence is {nats.mean():.2g}", float(nats.mean()) / most))
            elif reference.dtype.kind == "f" and name not in unmeasured and (finite := np.isfinite(reference)).any():
                exact = reference[finite].astype(np.float64)
                error = candidate[name][finite] - exact
                share = float(error @ error) / (max(float(exact @ exact), _NEGLIGIBLE_ERROR**2 * exact.size))
                readings.append(Reading(f"{where} SQNR is only {decibels(1, share):.1f} dB", share / _RUINED))
        return readings


def stretch(
    inputs: InputProbe, samples: Samples, profiles: Sequence[Profile], given: bool, rows_meet: bool
) -> tuple[list[Stretched], list[str]]:
    """One case for each end that the data lacks, and notes on those that could not be run.

    Unless the profiles were `given`, there are cases between their min and the data's too.
    """
    source, cases, notes = inputs.source, [], []
    batched = set() if rows_meet else batched_inputs(source.inputs)
    ends = [
        {name: getattr(span, end) for name, span in profile.items()} for profile in profiles for end in ("min", "max")
    ]
    ends += [] if given or not ends else _steps_up(ends[0], samples)
    for shapes in {shapes_text(each): each for each in ends}.values():
        own = {name: (1, *shape[1:]) if name in batched else shape for name, shape in shapes.items()}
        sizes = [
            (size, low, high)
            for name, shape in own.items()
            for size, low, high in zip(shape, *samples.shapes[name], strict=True)
        ]
        if all(low <= size <= high for size, low, high in sizes) or any(size == 0 < low for size, low, _ in sizes):
            continue
        is_larger = any(size > high for size, _, high in sizes)
        fitting = _within_memory(source, samples, own) if is_larger else own
        if fitting != own:
            notes.append(f"{_brief(shapes)} is too large to simulate. {_brief(fitting)} was verified.")
        feed = shaped_feed(samples, source, fitting)
        try:
            outputs = inputs.outputs(feed)
        except RunError:
            notes += [f"The source model itself fails at {_brief(shapes)}, so that size was not verified."] * given
            continue
        if not any(each.dtype.kind == "f" and np.isnan(each).any() for each in outputs.values()):
            cases.append(
                Stretched(
                    shapes_text(fitting),
                    feed,
                    outputs,
                    is_larger,
                    None if given or is_larger else _doubled(shapes, samples),
                )
            )
    return cases, notes


def verified_profiles(
    profiles: tuple[Profile, ...], cases: Sequence[Stretched], passed: Container[str]
) -> tuple[Profile, ...]:
    """With a default min raised past the sizes that failed. The cases are in rising order."""
    raised = [each.next_shapes for each in cases if each.next_shapes and each.shapes not in passed]
    if not raised:
        return profiles
    (profile,) = profiles
    return ({name: span.replace(min=raised[-1][name]) for name, span in profile.items()},)


def _steps_up(least: Mapping[str, Shape], samples: Samples) -> list[dict[str, Shape]]:
    steps = [dict(least)]
    while (step := _doubled(steps[-1], samples)) != steps[-1]:
        steps.append(step)
    return steps[1:]


def _doubled(shapes: Mapping[str, Shape], samples: Samples) -> dict[str, Shape]:
    """Up to the data's smallest."""
    return {
        name: tuple(max(size, min(2 * size, low)) for size, low in zip(shape, samples.shapes[name][0], strict=True))
        for name, shape in shapes.items()
    }


def _within_memory(source: Model, samples: Samples, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Attention's scores grow with the square of the length. Two small steps towards `shapes` show how tensors grow."""
    seen = {name: tuple(map(min, shape, samples.shapes[name][1])) for name, shape in shapes.items()}
    growth = max(
        size / own for name, shape in shapes.items() for size, own in zip(shape, seen[name], strict=True) if own
    )

    def grown(factor: float) -> dict[str, Shape]:
        return {
            name: tuple(min(size, int(own * factor)) for size, own in zip(shape, seen[name], strict=True))
            for name, shape in shapes.items()
        }

    if growth <= 2:
        return dict(shapes)
    model = reference_model(source)
    try:
        (before, _), (after, _) = tensor_sizes(
            model, model.tensors(), [shaped_feed(samples, source, grown(each)) for each in (1, 2)]
        )
    except RunError:
        return dict(shapes)
    doublings = [
        math.log(_LARGEST_TENSOR / size) / math.log(after[name] / size)
        for name, size in before.items()
        if 0 < size < after.get(name, 0)
    ]
    most = min(doublings, default=math.inf)
    return dict(shapes) if most >= math.log2(growth) else grown(2 ** max(int(most), 1))


def shapes_text(shapes: Mapping[str, Shape]) -> str:
    return " ".join(f"{name}:{shape_text(shape)}" for name, shape in shapes.items())


def _brief(shapes: Mapping[str, Shape]) -> str:
    more = f" and {len(shapes) - _MOST_NAMED} more" * (len(shapes) > _MOST_NAMED)
    return shapes_text(dict(itertools.islice(shapes.items(), _MOST_NAMED))) + more


def shaped_feed(samples: Samples, source: Model, shapes: Mapping[str, Sequence[int]]) -> Feed:
    """Different samples in each row, since an engine may mix its rows up."""
    batched = batched_inputs(source.inputs) & shapes.keys()
    inner = {(name, axis): size for name, shape in shapes.items() for axis, size in enumerate(shape)}
    rows = {(name, 0): inner.pop((name, 0)) for name in batched}
    count = max(rows.values(), default=1)
    if any(
        0 in low for low, _ in samples.shapes.values()
    ):  # an empty cache cannot grow, and a full one does not fit a prompt
        alike = (
            each.feed
            for each in samples
            if all((0 in each.feed[name].shape) == (0 in shape) for name, shape in shapes.items())
        )
        prompt = next((each.feed for each in samples if any(0 in array.shape for array in each.feed.values())), {})
        # One token, repeated, is unlike any text.
        longer = {
            name: each for name, each in prompt.items() if name in shapes and 0 < each.size < math.prod(shapes[name])
        }
        chosen = [each | longer for each in itertools.islice(alike, count)] or [samples.one()]
    else:
        chosen = [each.feed for each in samples.spread(count)]
    feeds = [resized(each, inner) for each in chosen]
    return resized(feeds[0] | {name: np.concatenate([each[name] for each in feeds]) for name in batched}, rows)
