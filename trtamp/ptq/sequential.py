"""Rounds weights in the model's order, so that each layer also makes up for the error of those before it."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from trtamp import numerics
from trtamp.artifacts.plan import Plan, WeightEdit
from trtamp.data.samples import Samples
from trtamp.graph.model import Model
from trtamp.graph.weighted_layer import WeightedLayer, as_layer
from trtamp.lowering.lower import lower_untyped
from trtamp.numerics import FORMATS, FP32, INT4, Precision
from trtamp.progress import Progress
from trtamp.ptq.compensation import Compensator, Rounded
from trtamp.ptq.layer_fit import storable, weight_edits
from trtamp.ptq.streams import Streams
from trtamp.verification.emulate import reference_model

_WANTED_ROWS = 7200
_MOST_VALUES = 2**26  # in one tensor, over all the samples
_FEWEST_ROWS = 80
_TESTING_ROWS = 256
Edits = dict[WeightEdit, np.ndarray]


def enough_of(samples: Samples, rows: Mapping[WeightedLayer, int]) -> Samples:
    """`rows` says how many each layer's input has in all the samples."""
    usual = np.average(list(rows.values()), weights=[each.weight.size for each in rows])
    largest = max(count * max(layer.depth, 1) for layer, count in rows.items())
    return samples.drawn(int(samples.count * min(1, _WANTED_ROWS / max(usual, 1), _MOST_VALUES / max(largest, 1))))


def round_sequentially(source: Model, free: Container[str], samples: Samples, progress: Progress, plan: Plan) -> Edits:
    """The plan's edits, with better weights for the `free` layers, in the weight-only formats that it gives them."""
    edits = dict(zip(plan.edits, plan.edit_values, strict=True))
    refined = {each.node for each in edits if each.role == "integers"}
    names = {name for name in refined if name in free and plan.nodes[name].is_quantized}
    model = reference_model(lower_untyped(source, plan))
    siblings: dict[str, list[WeightedLayer]] = {}
    for node in (node for node in model.graph.nodes if node.name in names):
        if layer := as_layer(node):
            siblings.setdefault(layer.input.name, []).append(layer)
    streams = Streams(model, (each.feed for each in samples), list(siblings))
    if not streams.can_run:
        return edits
    with progress.stage("refine", sum(map(len, siblings.values())), "layer") as advance, threadpool_limits(1, "blas"):
        for layers, sides in zip(siblings.values(), streams, strict=True):
            exact, actual = (np.concatenate([each.reshape(-1, layers[0].depth) for each in side]) for side in sides)
            for kind in dict.fromkeys(plan.nodes[each.node.name].type for each in layers):
                alike = [each for each in layers if plan.nodes[each.node.name].type == kind]
                streams.weights |= _round_siblings(alike, kind, exact, actual, edits)
            advance(len(layers))
    return edits


def _round_siblings(
    layers: Sequence[WeightedLayer], kind: Precision, exact: np.ndarray, actual: np.ndarray, edits: Edits
) -> dict[str, np.ndarray]:
    """Changes `edits` where that helps on rows that were left out. Returns the weights that the layers then have."""
    to, found = FORMATS[kind], {}
    weights = [layer.matrix(layer.weight)[0, :, :, 0] for layer in layers]
    factors = edits.get(WeightEdit(node=layers[0].node.name, input=0, role="factors", type=kind))
    if factors is not None:
        exact, actual, weights = exact * factors, actual * factors, [each / factors for each in weights]
    held = min(len(exact) // 10, _TESTING_ROWS)
    fresh = []
    if len(exact) >= _FEWEST_ROWS:
        fresh = Compensator(exact[held:], actual[held:], INT4.block_for(exact.shape[1]) or 1).round(weights, to)
    for index, (layer, weight) in enumerate(zip(layers, weights, strict=True)):
        rivals = [_as_planned(layer, weight, kind, edits), *fresh[index : index + 1]]
        wanted = exact[:held] @ weight.T
        errors = [np.square(actual[:held] @ each.values.T - wanted, dtype=np.float64).sum() for each in rivals]
        if (best := rivals[int(errors[-1] < errors[0])]) is not rivals[0]:
            _store(layer, best, kind, edits)
        found[layer.node.name] = layer.from_matrix(best.values * (1 if factors is None else factors))
    return found


def _as_planned(layer: WeightedLayer, weight: np.ndarray, kind: Precision, edits: Edits) -> Rounded:
    to, edit = FORMATS[kind], partial(WeightEdit, node=layer.node.name, input=1, type=kind)
    if edit(role="integers") not in edits:
        block = to.block_for(layer.depth)
        scales = storable(numerics.weight_scales(weight, to, 1 if block else 0, block)).reshape(len(weight), -1)
        return Rounded(numerics.quantize(weight, scales.repeat(block or 1, 1), to).astype(FP32), scales)
    levels, scales = layer.matrix(edits[edit(role="integers")].view(to.dtype))[0, :, :, 0], edits[edit(role="scales")]
    return Rounded(levels.astype(FP32), (scales.T if layer.output_axis else scales).reshape(len(weight), -1))


def _store(layer: WeightedLayer, rounded: Rounded, kind: Precision, edits: Edits) -> None:
    for stale in [each for each in edits if (each.layer, each.type) == (layer.node.name, kind)]:
        del edits[stale]  # a bias's correction was for the old rounding
    edits |= weight_edits(layer, kind, rounded.levels.astype(FORMATS[kind].dtype), rounded.scales)
