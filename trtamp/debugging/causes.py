"""Says why one layer adds error, from its own tensors on FP32's inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.data.batch_layout import Feed
from trtamp.debugging.effective_weights import stored_values
from trtamp.graph.model import Node, producer, redirect
from trtamp.numerics import (
    FLOAT_NAMES,
    FP16,
    FP16_MAX,
    FP16_MIN_NORMAL,
    FP32,
    MASKED,
    QUANTIZED,
    QUANTIZED_NAMES,
    peaks,
)
from trtamp.verification.layerwise.match_tensors import Pairing, varying
from trtamp.verification.layerwise.tensor_stats import Difference
from trtamp.verification.layerwise.trace import Tap, Trace, Tracer

Cause = Literal[
    "overflow",
    "underflow",
    "clipping",
    "an outlier channel",
    "input rounding",
    "weight rounding",
    "wrong weight axis",
    "wrong weights",
    "rounding",
    "magnified rounding",
    "another computation",
]
Finding = tuple[Cause, str]

_WASTED_RANGE = 4.0
_OUTLYING = 8.0
_ROUNDING_EXPLAINS = {8: 0.01, 4: 0.1}
"""The most error, as a share of the signal, that sound rounding of a weight to this many bits leaves."""
_NARROW_FLOATS_EXPLAIN = 1e-3


@dataclass
class _Quantizer:
    """What one Q/DQ pair on an activation does to it."""

    source: str
    result: str
    threshold: float
    clipped: float = 0.0
    rounded: float = 0.0
    signal: float = 0.0
    peak: float = 0.0
    count: int = 0
    over: int = 0
    lost: int = 0
    outlier: tuple[float, int] = (0.0, 0)
    """How many times the median channel's peak the largest is, and that channel."""

    def add(self, exact: np.ndarray, rounded: np.ndarray, axis: int) -> None:
        exact = np.nan_to_num(exact, posinf=FP16_MAX, neginf=-FP16_MAX).clip(MASKED, -MASKED)
        errors, beyond = np.square(np.nan_to_num(rounded) - exact, dtype=np.float64), np.abs(exact) > self.threshold
        self.clipped += float(errors[beyond].sum())
        self.rounded += float(errors[~beyond].sum())
        self.signal += float(np.square(exact, dtype=np.float64).sum())
        self.peak = max(self.peak, float(peaks(exact, None)))
        self.count, self.over = self.count + exact.size, self.over + int(beyond.sum())
        self.lost += int(((rounded == 0) & (exact != 0)).sum())
        if exact.ndim > 1 and (usual := float(np.median(channels := peaks(exact, axis)))):
            self.outlier = max(self.outlier, (float(channels.max()) / usual, int(channels.argmax())))

    @property
    def noise(self) -> float:
        return (self.clipped + self.rounded) / (self.signal or 1)

    def finding(self) -> Finding:
        times, channel = self.outlier
        holds = f"its input's quantizer holds ±{self.threshold:.3g}"
        if self.clipped > self.rounded:
            where = f"; channel {channel} is {times:.0f}x the usual one" if times > _OUTLYING else ""
            return "clipping", (
                f"{holds}, and values reach {self.peak:.3g}, so {self.over / self.count:.3%} are cut off{where}"
            )
        lost = f"{self.lost / max(self.count, 1):.0%} of the values round to zero"
        if self.threshold > _WASTED_RANGE * self.peak:
            return "underflow", f"{holds}, and values reach only {self.peak:.3g}, so the scale is too coarse: {lost}"
        if times > _OUTLYING:
            return (
                "an outlier channel",
                f"channel {channel} is {times:.0f}x the usual one and sets the scale, so {lost}",
            )
        return "input rounding", f"{holds}, which suits it; the layer is sensitive to steps of that size"


def find_causes(tracer: Tracer, traces: dict[str, Trace], names: Sequence[str]) -> dict[str, Finding]:
    pairing = tracer.pairing
    inputs = {each.name for each in pairing.candidate.inputs}
    computed = inputs.union(varying(pairing.candidate))
    quantizers = {
        name: [found for node in pairing.candidate_nodes(name) if (found := _quantizer(node, computed))]
        for name in names
    }
    inner = {each: None for group in quantizers.values() for found in group for each in (found.source, found.result)}
    exposed = [each for each in inner if each not in pairing.originals and each not in inputs]
    bypassed = tracer.rounded.copy()
    tensors = bypassed.tensors()
    for each in (each for group in quantizers.values() for each in group):
        redirect(tensors[each.result], tensors[each.source])
    unquantized = Tap(bypassed, [pairing.twins[name] for name in names], pairing.originals)
    rest, ideal = ({name: Difference() for name in names} for _ in range(2))
    for exact, given, alone in tracer.forced(names, exposed):
        arrays: Feed = alone | given
        for name, group in quantizers.items():
            for each in group:
                each.add(arrays[each.source], arrays[each.result], 1 if pairing.node(name).op == "Conv" else -1)
        unrounded = given | {
            twin: exact[name]
            for twin, name in pairing.originals.items()
            if twin in given and exact[name].dtype == given[twin].dtype
        }
        for sums, feed in ((rest, given), (ideal, unrounded)):
            for name, array in zip(names, unquantized(feed).values(), strict=True):
                sums[name].add(exact[name], array)
    return {
        name: _finding(pairing, name, traces, quantizers[name], rest[name].noise, ideal[name].noise) for name in names
    }


def _quantizer(node: Node, computed: set[str]) -> _Quantizer | None:
    maker = producer(node.inputs[0]) if node.kind == "DequantizeLinear" else None
    if not maker or maker.kind != "QuantizeLinear" or maker.inputs[0].name not in computed:
        return None
    scale, kind = stored_values(maker.inputs[1]), QUANTIZED_NAMES.get(node.inputs[0].dtype)
    if scale is None:
        return None
    zero = stored_values(maker.operand(2))
    offset = 0.0 if zero is None else float(zero.max())
    steps = max(QUANTIZED[kind].limit - offset, offset - QUANTIZED[kind].least) if kind else max(255 - offset, offset)
    return _Quantizer(maker.inputs[0].name, node.outputs[0].name, float(scale.max()) * steps)


def _finding(
    pairing: Pairing,
    name: str,
    traces: dict[str, Trace],
    quantizers: list[_Quantizer],
    unquantized: float,
    unrounded: float,
) -> Finding:
    """`unquantized` is the layer's error with no quantizer on its activations, and `unrounded` with FP32 inputs too."""
    trace, nodes = traces[name], pairing.candidate_nodes(name)
    peak, own = trace.fp32.contents().peak, trace.own.noise
    half = any(each.dtype == FP16 for node in nodes for each in (*node.inputs, *node.outputs))
    read = {each: traces[each].fp32.contents().peak for each in pairing.before(name)}
    weights = [values for node in nodes for each in node.inputs if (values := _weight(each)) is not None]
    if math.isinf(own) or (half and max([peak, *read.values()]) > FP16_MAX and own > _NARROW_FLOATS_EXPLAIN):
        return "overflow", _overflow(peak, read, weights) if half else "it gives NaN or an infinity on FP32's inputs"
    if quantizers and unquantized < own / 2:
        return max(quantizers, key=lambda each: each.noise).finding()
    if half and 0 < (least := min([peak, *filter(None, read.values())])) < 16 * FP16_MIN_NORMAL:
        return "underflow", f"its values peak at {least:.3g}, and FP16 loses bits below {FP16_MIN_NORMAL:.2g}"
    if read and unquantized > _NARROW_FLOATS_EXPLAIN / 10 and unrounded < unquantized / 10:
        largest = max(read, key=read.__getitem__)
        return (
            "magnified rounding",
            f"it reads {largest!r} in 16 bits, at up to {read[largest]:.3g}, and needs its small differences",
        )
    stored = (
        node.inputs[0] for node in nodes if node.kind == "DequantizeLinear" and _weight(node.outputs[0]) is not None
    )
    kinds = [QUANTIZED_NAMES.get(each.dtype, "int8") for each in stored]  # NVFP4's scales are among them
    kind = min(kinds, key=lambda each: QUANTIZED[each].bits, default=None)
    if kind == "nvfp4" and unquantized <= _ROUNDING_EXPLAINS[QUANTIZED[kind].bits]:
        return "rounding", "NVFP4 has too few bits for its input and weights"
    if kind and unquantized <= _ROUNDING_EXPLAINS[QUANTIZED[kind].bits]:
        return "weight rounding", f"its {kind} weights cause most of its error"
    if unquantized <= _NARROW_FLOATS_EXPLAIN:
        return "rounding", "16-bit floats have too few bits for it"
    if kind or any(each.size > 1 for each in weights):
        return _wrong_weights(pairing, name, kind)
    return "another computation", "it gives other values than the source's nodes do, by more than rounding explains"


def _weight(tensor: gs.Tensor) -> np.ndarray | None:
    return stored_values(tensor) if tensor.dtype in FLOAT_NAMES else None


def _overflow(peak: float, read: dict[str, float], weights: list[np.ndarray]) -> str:
    limit = f"past FP16's {FP16_MAX:.0f}"
    if (largest := max(read.values(), default=0)) > FP16_MAX:
        return f"it reads {max(read, key=read.__getitem__)!r}, which reaches {largest:.3g} in FP32, {limit}"
    if peak > FP16_MAX:
        return f"its output reaches {peak:.3g} in FP32, {limit}"
    if not all(np.isfinite(each).all() for each in weights):
        return f"one of its constants is {limit}"
    return f"its values pass FP16's {FP16_MAX:.0f}, though FP32's output reaches only {peak:.3g}"


def _wrong_weights(pairing: Pairing, name: str, kind: str | None) -> Finding:
    """Rounding moves no weight by more than a few steps; anything else was not made from the source's."""
    node = pairing.node(name)
    twin = next((each for each in reversed(pairing.candidate_nodes(name)) if each.op == node.op), None)
    ours, theirs = stored_values(node.operand(1)), stored_values(twin.operand(1)) if twin else None
    if ours is None or theirs is None or ours.shape != theirs.shape or not ours.any():
        return "wrong weights", "its constants give other values than the source's, by more than rounding explains"
    ours, theirs = ours.astype(np.float64), theirs.astype(FP32)
    if kind and np.abs(theirs - ours).max() <= peaks(ours, None) / QUANTIZED[kind].limit:
        return "weight rounding", f"its {kind} steps are too coarse for its smaller weights; it needs finer scales"
    gain = float(np.vdot(ours, theirs) / np.vdot(ours, ours))
    if np.square(theirs - gain * ours).sum() < 0.01 * np.square(theirs).sum() and abs(gain - 1) > 0.05:
        return "wrong weights", f"its weights are {gain:.3g} times the source's; check their scale"
    return "wrong weights", "its weights or bias differ from the source's by more than rounding explains"
