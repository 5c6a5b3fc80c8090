"""Settles whether the rows of a batch meet, from the graph and from two samples."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from trtamp.artifacts.manifest import Batching
from trtamp.data.batch_layout import batched_inputs
from trtamp.data.profiles import resized, with_batch
from trtamp.data.samples import Samples
from trtamp.graph.model import Model, Node
from trtamp.graph.ort_session import RunError
from trtamp.graph.subgraph import reads
from trtamp.graph.type_counts import has_quantizers
from trtamp.numerics import is_float
from trtamp.verification.emulate import reference_model
from trtamp.verification.simulator import as_array
from trtamp.verification.tensor_sizes import tensor_sizes

_MEASURED_SCALES = ("DynamicQuantizeLinear", "Requantize")
SHARED_SCALES = Batching(mixing="the samples of a batch share scales that are measured at run time", slight=True)

_SAME, _REROUNDED = 1e-3, 0.2
"""Relative errors. Another batch size may take other kernels, whose roundings an 8-bit model makes much larger."""


def examine_batching(source: Model, samples: Samples | None) -> Batching | None:
    """None where that cannot be found out."""
    batched = batched_inputs(source.inputs)
    if not batched or (samples and not samples.joins):
        return Batching(mixing="it takes no batch above one")
    if samples is None or source.opaque:
        return None
    first, *others = (with_batch(batch.feed, batched, 1) for batch in replace(samples.drawn(2), joins=False))
    second = resized(
        (others or [first])[0], {(name, axis): size for name in batched for axis, size in enumerate(first[name].shape)}
    )
    feeds = [
        first | {name: np.concatenate([each[name] for each in rows]) for name in batched}
        for rows in ([first, first], [first, second, first])
    ]
    model = reference_model(source)
    model.graph.cleanup()
    slight = any(node.op in _MEASURED_SCALES for node in source.nodes())
    makers = _made_from_rows(source, batched)
    names = [each.name for each in model.outputs]
    try:
        (of_two, two), (of_three, three) = tensor_sizes(model, makers, feeds)
    except RunError:
        return Batching(mixing="it fails on a batch of two or three")
    for name, own, mixed in zip(names, map(as_array, two), map(as_array, three), strict=True):
        if own.shape[:1] != (2,) or mixed.shape[:1] != (3,):
            return Batching(mixing=f"the first axis of {name!r} is not the batch")
        if not all(
            _close(own[0], each, _REROUNDED if has_quantizers(source) else _SAME)
            for each in (own[1], mixed[0], mixed[2])
        ):
            return Batching(mixing=f"one sample's {name!r} depends on the others in its batch")
    # A maximum over the batch, say, changes few answers, and two samples need not show it. Its size does.
    for name in (
        name
        for name in of_two
        if name in of_three and not math.isclose(of_three[name] / 3, of_two[name] / 2, rel_tol=1e-6)
    ):
        return Batching(mixing=f"{makers[name].name!r} ({makers[name].kind}) works across the samples of a batch")
    return SHARED_SCALES if slight else Batching()


def _made_from_rows(model: Model, batched: set[str]) -> dict[str, Node]:
    """The tensors whose values depend on the samples' values, other than through a measured scale, and their nodes."""
    makers: dict[str, Node] = {}
    for node in model.nodes():
        fed = not node.reads_only_shape and any(each.name in makers or each.name in batched for each in reads(node))
        results = node.outputs[:1] if node.op in _MEASURED_SCALES else node.outputs
        makers |= {each.name: node for each in results if fed and each.name}
    return makers


def _close(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    if first.shape != second.shape:
        return False
    if not is_float(first.dtype):
        return bool(np.count_nonzero(first != second) <= tolerance * first.size)
    a, b = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (first, second))
    return bool(np.linalg.norm(a - b) <= tolerance * np.linalg.norm(a))
