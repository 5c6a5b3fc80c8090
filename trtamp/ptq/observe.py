"""One streamed pass of the FP32 model over the data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from trtamp.artifacts.calibration import Histogram, Range
from trtamp.data.samples import Batch, Samples
from trtamp.errors import InputError
from trtamp.graph.model import Builder, Model, Node, producer
from trtamp.graph.op_table import is_heavy
from trtamp.graph.ort_session import Session
from trtamp.graph.probes import Readings, attach_probes
from trtamp.numerics import FP32, amp_cast
from trtamp.parallel import in_parallel
from trtamp.progress import Advance
from trtamp.verification.reference import Recording

Listener = Callable[[str, np.ndarray, np.ndarray], None]
"""Sees a counted tensor's name, one batch of it and that batch's positions in the data, from any thread."""


@runtime_checkable
class Collector(Protocol):
    """A user's own calibrator. Its methods are called from one thread, with the batches in order."""

    def start(self, tensors: Sequence[str]) -> None:
        """Learn which tensors need a range."""

    def collect(self, name: str, op: str, array: np.ndarray) -> None:
        """See one batch of one tensor. `op` made it, and is "" for an input of the model."""

    def ranges(self) -> Mapping[str, tuple[float, float]]:
        """The (low, high) to quantize each tensor to."""


@dataclass(frozen=True)
class Observation:
    ranges: dict[str, Range]
    histograms: dict[str, Histogram]
    provider: str


def observe(
    model: Model,
    samples: Samples,
    ranged: Sequence[str],
    counted: Sequence[str] = (),
    collector: Collector | None = None,
    advance: Advance = lambda count: None,
    listener: Listener | None = None,
    recording: Recording | None = None,
) -> Observation:
    """Find the range of each tensor in `ranged`, and the range and histogram of each in `counted`.

    `model` is all FP32, and is used up. Ranges are reduced inside the graph, so only counted tensors leave it.
    `recording` gets the model's own outputs.
    """
    tensors = model.tensors()
    counted = [name for name in counted if name in tensors]  # the rest lie past an operator that cannot be run
    makers = {name: producer(tensors[name]) for name in counted}
    computed = [name for name, maker in makers.items() if maker]
    answers = [each.name for each in model.outputs] if recording else []
    computed = list(dict.fromkeys([*computed, *answers]))
    model.graph.outputs = [tensors[name] for name in computed]
    # A mask may hold infinities. It then gets no histogram, which is an error only where a layer reads it.
    optional = {name for name in counted if not any(map(is_heavy, tensors[name].outputs))}
    wanted, unbounded = set(ranged) - (set(counted) - optional), set[str]()
    keys = attach_probes(model, lambda builder, node: _extremes(builder, node, wanted))
    if not model.outputs and not counted:
        return Observation({}, {}, "")
    model.graph.cleanup()
    session = Session(model, samples.calls, gpu=True) if model.outputs else None
    tallies = {}
    if counted:
        from trtamp.ptq.histogram import Tally  # loads Numba, which 16-bit compiles never need

        tallies = {name: Tally() for name in counted}

    def run(batch: Batch) -> tuple[int, np.ndarray | None, dict[str, np.ndarray]]:
        feed = {name: amp_cast(array, FP32) for name, array in batch.feed.items()}
        results = session.run(feed) if session else []
        arrays = feed | dict(zip(computed, results, strict=False))
        for name, tally in tallies.items():
            finite = tally.add(arrays[name])
            if not finite and name in optional:
                unbounded.add(name)
            elif not finite:
                raise InputError(
                    f"The tensor {name!r} holds NaN or an infinity when the FP32 model runs on the batch that starts "
                    f"at sample {batch.positions[0]}. Check that batch's preprocessing, or remove it."
                )
            if listener:
                listener(name, arrays[name], batch.positions)
        return (
            len(batch.positions),
            results[-1] if keys else None,
            arrays if collector else {name: arrays[name] for name in answers},
        )

    largest = np.full(len(keys), -np.inf, FP32)
    for size, readings, arrays in in_parallel(run, samples, session.workers if session else 1):
        if readings is not None:
            np.fmax(largest, readings, out=largest)
        for name, maker in makers.items():
            if collector:
                collector.collect(name, maker.op if maker else "", arrays[name])
        if recording:
            recording.add({name: arrays[name] for name in answers}, size)
        advance(size)
    tallies = {name: tally for name, tally in tallies.items() if name not in unbounded}
    ranges = _ranges(keys, largest) | {name: tally.range for name, tally in tallies.items()}
    histograms = {name: tally.histogram for name, tally in tallies.items()}
    return Observation(ranges, histograms, session.provider if session else "")


def _extremes(builder: Builder, node: Node, wanted: set[str]) -> Readings:
    readings: dict[Hashable, object] = {}
    inputs = (each for each in node.inputs if not each.inputs)  # they have no node of their own
    for tensor in {each.name: each for each in (*inputs, *node.outputs) if each.name in wanted}.values():
        least = builder.add("ReduceMin", [tensor], "probe", keepdims=0)
        readings[tensor.name, node.name, "lo"] = builder.add("Neg", [least], "probe")
        readings[tensor.name, node.name, "hi"] = builder.add("ReduceMax", [tensor], "probe", keepdims=0)
    return readings


def _ranges(keys: Sequence[Hashable], largest: np.ndarray) -> dict[str, Range]:
    ranges: dict[str, Range] = {}
    for key, (negated, high) in zip(keys[::2], largest.reshape(-1, 2).tolist(), strict=True):
        name, span = key[0], Range(0.0 - negated, high + 0.0)  # type: ignore[index]
        if span.lo <= span.hi:  # otherwise its node never ran
            ranges[name] = span.union(ranges.get(name, span))
    return ranges
