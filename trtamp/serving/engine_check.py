"""Runs a built engine on the user's samples, and judges it beside the simulator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from trtamp.artifacts.manifest import ShapeCheck
from trtamp.artifacts.shapes import Profile
from trtamp.artifacts.verification import Verification
from trtamp.data.batch_layout import Feed, batched_inputs
from trtamp.data.samples import Batch, Samples, read_samples
from trtamp.errors import InputError, listed
from trtamp.graph.model import Model
from trtamp.graph.ort_session import RunError
from trtamp.numerics import FP32, amp_cast
from trtamp.progress import Progress
from trtamp.verification.chunks import Outputs
from trtamp.verification.stretching import shaped_feed, shapes_text
from trtamp.verification.verifier import Verifier

if TYPE_CHECKING:
    from trtamp.serving.engine import Engine

_OTHER_KERNELS = 4.0
"""Sound kernels round at other places than the simulator, and leave up to this many times its error."""
_ANY_KERNELS = 1e-5


def engine_results(engine: Engine, source: Model, samples: Samples) -> Iterator[tuple[Batch, Outputs]]:
    """Each batch is cut, or filled with repeats, to sizes that the engine takes."""
    from trtamp.serving.calls import calls_for

    batched = batched_inputs(source.inputs) & engine.inputs.keys()
    for batch in samples:
        own = samples.on_own_cache(batch, partial(_infer, engine))
        parts = [(call, _infer(engine, call.feed)) for call in calls_for(engine, [own], False, batched)]
        call, outputs = parts[0]
        for name, first in outputs.items():
            if call.sent != len(batch.positions) and first.shape[:1] == (call.sent,):
                outputs[name] = np.concatenate([found[name][: len(each.positions)] for each, found in parts])
        yield batch, outputs


def _infer(engine: Engine, feed: Feed) -> Feed:
    return {name: amp_cast(array, FP32) for name, array in engine.infer(_typed(engine, feed)).items()}


def _typed(engine: Engine, feed: Feed) -> Feed:
    """The data is read for the source, whose types an engine need not have."""
    if missing := [name for name in engine.inputs if name not in feed]:
        raise InputError(
            f"The engine has the input {listed(missing)}, and the source has {listed(feed)}. Check both paths."
        )
    return {name: feed[name].astype(spec.dtype, copy=False) for name, spec in engine.inputs.items()}


def follows(engine: Verification, simulated: Verification) -> bool:
    """Whether the engine's error is of the size that its types explain."""
    return engine.noise <= _OTHER_KERNELS * simulated.noise + _ANY_KERNELS


def check_shapes(
    engine: Engine, source: Model, typed: Model, samples: Samples, profiles: Sequence[Profile], progress: Progress
) -> list[ShapeCheck]:
    """At each profile's min, opt and max shapes.

    Samples that are cut or repeated to fit may be unlike any that were calibrated on, so the simulator sets the bar.
    """
    checks, seen = [], set()
    for profile, end in ((profile, end) for profile in profiles for end in ("min", "opt", "max")):
        shapes = {name: getattr(span, end) for name, span in profile.items()}
        if not shapes or (key := tuple(shapes.items())) in seen:
            continue
        seen.add(key)
        feed = shaped_feed(samples, source, shapes)
        whole = read_samples({name: array[None] for name, array in feed.items()}, source.inputs)
        try:
            verifier = Verifier.measuring(source, whole, progress, "verify")
        except RunError:  # the model itself does not take these shapes together
            continue
        actual = verifier.verify_outputs(((batch, _infer(engine, batch.feed)) for batch in whole), "engine")
        simulated = verifier.verify(typed)
        text = shapes_text(shapes)
        checks.append(
            ShapeCheck(shapes=text, engine_db=actual.db, simulated_db=simulated.db, passed=follows(actual, simulated))
        )
    return checks


def latency_ms(engine: Engine, source: Model, samples: Samples | None) -> float:
    """The median, at the first profile's opt shapes and without transfers."""
    from trtamp.serving.calls import whole_profiles
    from trtamp.serving.timing import time_engine

    usual = {name: span.opt for name, span in whole_profiles(engine)[0].items()}
    feed = shaped_feed(samples, source, usual) if samples else engine.example(seed=0)
    return time_engine(engine, _typed(engine, feed), seconds=0.5, transfers=False).p50_ms
