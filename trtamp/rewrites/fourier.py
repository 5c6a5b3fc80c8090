"""Fourier transforms, as MatMuls with their cosines and sines."""

from __future__ import annotations

import math

from trtamp.graph.model import Node
from trtamp.numerics import FP32
from trtamp.rewrites.expressions import INT64, Ops, Size, Value, require

_LONGEST = 8192  # the matrix of a longer one takes over half a gigabyte
_USUAL_LENGTH = 1024  # for the estimate of cost, where it is dynamic


def dft(
    op: Ops, x: Value, length: Value | None = None, axis: Value | None = None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    along = (int(axis.values("axis").item()) if axis else -2) % x.rank
    given, to_real = x.size(along), bool(inverse and onesided)
    points: Size = (
        (length.cast(INT64) if length.known is None else length).entry(0)
        if length
        else 2 * (given - 1)
        if to_real
        else given
    )
    usual = points if isinstance(points, int) else _USUAL_LENGTH
    require(usual <= _LONGEST, f"it has {usual:,} points, and a matrix serves up to {_LONGEST:,}")
    op.cost = usual / (2 * math.log2(max(usual, 2)))
    half = points // 2 + 1
    used = -op.larger(-given, -(half if to_real else points))
    with op.exact():
        steps = op.range(used).trailing(1)
        turns = steps * op.range(half if onesided and not inverse else points) % points
        angles = turns.cast(FP32) / op.real(points) * (2 * math.pi if inverse else -2 * math.pi)
        cos, sin = op.Cos(angles), op.Sin(angles)
        if inverse:  # of a real signal's spectrum, each inner bin stands for its mirror too
            mirrored = (steps > 0) & (2 * steps < points)
            share = (mirrored.cast(FP32) + 1 if to_real else 1) / op.real(points)
            cos, sin = cos * share, sin * share
        signal = x.cast(FP32).slice(along, 0, used).move(along, -2)
        real = signal.at(-1, 0)
        parts = [real @ cos, real @ sin]
        if x.size(-1) != 1:  # complex, or not known to be real
            imaginary = signal.pad(-1, 0, 2 - x.size(-1)).at(-1, 1)
            parts = [parts[0] - imaginary @ sin, parts[1] + imaginary @ cos]
        result = op.concat(-1, *(each.trailing(1) for each in parts[: 1 if to_real else 2]))
    return result.move(-2, along).cast(x.dtype)


def is_beyond_a_convolution(node: Node) -> bool:
    """TensorRT's parser makes two Convs of it, so it needs a real signal and a constant window."""
    shape = node.inputs[0].shape or []
    return (len(shape) == 3 and shape[2] != 1) or any(
        node.operand(slot) and node.constant(slot) is None for slot in (1, 2, 3)
    )


def stft(
    op: Ops, x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    x = x.trailing(3 - x.rank)
    hop = (step.cast(INT64) if step.known is None else step).entry(0)
    width = (
        window.size(0)
        if window
        else (length.cast(INT64) if length.known is None else length).entry(0)
        if length
        else x.size(1)
    )
    frames = op.Gather(x, op.range((x.size(1) - width) // hop + 1).trailing(1) * hop + op.range(width), axis=1)
    with op.exact():
        frames = frames * window.trailing(1) if window else frames
    return dft(op, frames, onesided=onesided)
