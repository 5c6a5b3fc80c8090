"""Smooths channels, chooses thresholds, rounds weights and corrects biases, for the layers that will be quantized."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs
from threadpoolctl import threadpool_limits

from trtamp import numerics
from trtamp.artifacts.plan import WeightEdit
from trtamp.artifacts.refinement import RefinementFindings, Sketch
from trtamp.graph.model import Model, Node, producer
from trtamp.graph.pins import Pin, resolve_pins
from trtamp.graph.weighted_layer import WeightedLayer, as_layer, holds
from trtamp.numerics import CALIBRATED, FORMATS, FP16, FP32, QUANTIZED, Format, Precision
from trtamp.parallel import in_parallel
from trtamp.planning.qdq.sites import Sites
from trtamp.progress import Advance
from trtamp.ptq.layer_fit import Fit, fit_layer, weight_edits
from trtamp.ptq.layer_inputs import Recorder
from trtamp.ptq.smoothing import (
    Reader,
    channel_peaks,
    choose_block_factors,
    choose_factors,
    choose_threshold,
    choose_weight_factors,
    smoothed_magnitudes,
)
from trtamp.ptq.smoothing_regions import Region, find_region, folded, fuses_a_factor, widened, with_columns_scaled

_USUAL_PEAKS = (2.0**-8, 2.0**13)  # outside these, the recorded magnitudes or FP16's range leave no room
RARE_PEAKS = 64.0
"""A weight for clipping where the answer lies in rare peaks. They clip in many channels at once, and all one way."""
FLOAT_HEADROOM = 1.5
"""A floating format's error is relative, so room for unseen peaks costs almost nothing."""


@dataclass(frozen=True)
class Task:
    model: Model
    precision: Precision
    layers: Sequence[WeightedLayer]
    untouchable: Container[Node]
    """Nodes whose weights and inputs must stay as they are."""
    shortcuts: Mapping[str, WeightedLayer]
    """Tensors that only an Add reads in INT8, each with the Conv that makes it."""
    unfactored: Container[str] = ()
    """Tensors that may get no Mul before their quantizer, since that would split the attention that makes them."""
    clipping: float = 1.0
    """How many times more an error from clipping counts than one from rounding."""
    lookups: Mapping[Node, Sequence[Node]] = field(default_factory=dict)
    """For a layer whose weight is also an embedding table: its Gathers. They take the layer's integers."""

    @classmethod
    def of(cls, sites: Sites, pins: Sequence[Pin], denied: Container[str]) -> Task:
        """`denied` are operators that stay in FP32."""
        pinned = {node: pin.type for pin, nodes in resolve_pins(sites.model, pins) for node in nodes}
        untouchable = {node for node, kind in pinned.items() if kind != sites.precision or node in sites.products}
        untouchable |= {node for node in sites.model.nodes() if node.kind in denied or node.origin in denied}
        lookups = {
            node: [each for each, table in sites.tables.items() if holds(table, sites.tables[lookup])]
            for node, lookup in sites.tied.items()
        }
        readers = Counter(each for gathers in lookups.values() for each in gathers)
        lookups = {
            node: gathers
            for node, gathers in lookups.items()
            if readers[gathers[0]] == 1 and not (untouchable | pinned.keys()) & {node, *gathers}
        }
        untouchable |= set(sites.tied)  # the table must not be scaled with them
        wider = {node for node in sites.layers if sites.precision_of(node) != sites.precision and node not in pinned}
        shortcuts = {}
        if sites.follows_fusion:
            skips = (site.tensor for group in sites.weightless.values() for site in group)
            shortcuts = {
                each.name: maker for each in skips if len(each.outputs) == 1 and (maker := as_layer(producer(each)))
            }
        else:  # their inputs have calibrated scales of their own
            untouchable |= set(sites.weightless)
        # A node pinned to another quantized type reads its input with the calibrated scale, and so must its siblings.
        foreign = {
            site.tensor.name
            for node in untouchable - lookups.keys()
            if pinned.get(node) in QUANTIZED or (node in sites.tied and sites.precision in CALIBRATED)
            for site in sites.operands(node)
        }
        layers = [
            layer
            for node, layer in sites.layers.items()
            if (node in lookups or (node not in untouchable and node not in wider))
            and layer.input.name not in foreign
            and (node in pinned or not sites.objections[node])
        ]
        unfactored = {each.projection_input().name for each in sites.attention.values()}
        unfactored |= {sites.layers[node].input.name for node in lookups}
        return cls(sites.model, sites.precision, layers, untouchable, shortcuts, unfactored, lookups=lookups)

    def precision_of(self, layer: WeightedLayer) -> Precision:
        return (self.format.wider if layer.node in self.lookups else None) or self.precision

    @property
    def format(self) -> Format:
        return FORMATS[self.precision]


@dataclass
class Refinement:
    edits: dict[WeightEdit, np.ndarray] = field(default_factory=dict)
    thresholds: dict[str, float] = field(default_factory=dict)
    """By tensor, after its factors."""
    noise: dict[str, float] = field(default_factory=dict)
    """By layer: the error in its output, as a share of the signal."""
    balanced: dict[str, Sketch] = field(default_factory=dict)

    @property
    def findings(self) -> RefinementFindings:
        return RefinementFindings(thresholds=self.thresholds, noise=self.noise, balanced=self.balanced)


def refine(task: Task, recorder: Recorder, advance: Advance) -> Refinement:
    usable = {each for each in task.layers if _is_usable(each, recorder)}
    # Layers share a tensor's scale, so either all of them are refined or none is.
    mixed = {each.input.name for each in task.layers if each not in usable}
    axes: dict[str, int] = {}
    mixed |= {
        each.input.name for each in usable if axes.setdefault(each.input.name, each.channel_axis) != each.channel_axis
    }
    layers = [each for each in task.layers if each.input.name not in mixed]
    with threadpool_limits(1, "blas"):
        refiner = _Refiner(task, layers, recorder)
        for layer, fit in zip(layers, in_parallel(refiner.fit, layers), strict=True):
            refiner.keep(layer, fit)
            advance(1)
    return refiner.result


def _is_usable(layer: WeightedLayer, recorder: Recorder) -> bool:
    if not layer.is_plain or layer.weight.dtype != FP32:
        return False
    peak = channel_peaks(recorder.magnitudes(layer.input.name, layer.channel_axis).sum(0)).max()
    return _USUAL_PEAKS[0] < peak < _USUAL_PEAKS[1] and float(numerics.peaks(layer.weight, None)) < _USUAL_PEAKS[1]


class _Refiner:
    def __init__(self, task: Task, layers: list[WeightedLayer], recorder: Recorder) -> None:
        self._task, self._recorder, self.result = task, recorder, Refinement()
        self._constants: dict[tuple[Node, int], np.ndarray] = {}
        self._factors: dict[str, np.ndarray] = {}
        self._unfolded: set[str] = set()
        self._readers = dict(zip(layers, in_parallel(self._reader, layers), strict=True))
        siblings: dict[str, list[WeightedLayer]] = {}
        for layer in layers:
            siblings.setdefault(layer.input.name, []).append(layer)
        jobs = (
            []
            if (task.format.is_floating or task.format.weights_only) and not task.format.blocks
            else self._jobs(siblings)
        )
        # A part of a Concat is scaled to match the other part, so it waits for that.
        for is_part in (False, True):
            due = [each for each in jobs if is_part == bool(each[1] and each[1].window != slice(None))]
            for (members, region), factors in zip(due, list(in_parallel(self._choose, due)), strict=True):
                if factors is not None:
                    self._apply(members[0], region, factors)
        self.result.edits |= {
            WeightEdit(node=node.name, input=slot, type=task.precision): each
            for (node, slot), each in self._constants.items()
        }
        readers = {name: [self._readers[each] for each in group] for name, group in siblings.items()}
        for name, maker in task.shortcuts.items():
            if name in self._factors:  # otherwise its calibrated scale still holds
                readers[name] = [
                    Reader.of(
                        name,
                        recorder.magnitudes(name, maker.channel_axis),
                        np.ones((1, 1, maker.outputs, 1), FP32),
                        task.clipping,
                    )
                ]
        for name, group in readers.items() if not task.format.weights_only else ():
            threshold, peak = choose_threshold(group, self._factors.get(name, np.ones(len(group[0].gains))))
            self.result.thresholds[name] = peak * FLOAT_HEADROOM if task.format.is_floating else threshold
            if name in self._factors:
                self.result.balanced[name] = Sketch.of(
                    *smoothed_magnitudes(group[0].counts.sum(0), self._factors[name])
                )

    def _apply(self, first: WeightedLayer, region: Region | None, factors: np.ndarray) -> None:
        if region is None:
            self._factors[first.input.name] = factors
            self._unfolded.add(first.input.name)
        elif self._fold(region, factors[region.window]):
            self._factors |= dict.fromkeys(region.tensors, factors)
            for layer, window in region.joined:
                name = layer.input.name
                self._factors[name] = self._factors.get(name, 1.0) * widened(factors, layer, window)

    def _reader(self, layer: WeightedLayer) -> Reader:
        name = layer.input.name
        return Reader.of(
            name, self._recorder.magnitudes(name, layer.channel_axis), layer.matrix(layer.weight), self._task.clipping
        )

    def _jobs(self, siblings: Mapping[str, list[WeightedLayer]]) -> list[tuple[list[WeightedLayer], Region | None]]:
        """Sets of layers that share factors: those that read one region, or else one tensor through a Mul."""
        task, exported = self._task, self._task.model.exported()
        unrefined = set(task.layers) - set(self._readers)
        jobs: list[tuple[list[WeightedLayer], Region | None]] = []
        seen: set[str] = set()
        for name, group in siblings.items():
            region = None if name in seen else find_region(group[0], task.untouchable, exported)
            if region and unrefined.isdisjoint((*region.readers, *(each for each, _ in region.joined))):
                jobs.append(([each for each in region.readers if each in self._readers], region))
                seen.update(region.tensors)
            elif name not in seen and name not in task.unfactored and fuses_a_factor(group[0].input):
                jobs.append((group, None))
        return jobs

    def _choose(self, job: tuple[list[WeightedLayer], Region | None]) -> np.ndarray | None:
        readers, block = [self._readers[each] for each in job[0]], self._task.format.block_for(job[0][0].depth)
        for layer, window in (each for each in (job[1].joined if job[1] else ()) if each[0] in self._readers):
            whole = self._readers[layer]
            part = Reader.of(
                whole.tensor, whole.counts[:, window], layer.matrix(layer.weight)[:, :, window], whole.clipping
            )
            readers.append(part)
        fixed = None
        if job[1] and job[1].window != slice(None):
            fixed = self._factors.get(job[0][0].input.name, np.ones(job[0][0].channels)).copy()
            fixed[job[1].window] = np.nan
        in_blocks = choose_weight_factors if self._task.format.weights_only else choose_block_factors
        factors = in_blocks(readers, block) if block else choose_factors(readers, fixed)
        # The graph multiplies by the inverse, which must be exact in FP16.
        return None if factors is None else 1 / (1 / factors).astype(FP16).astype(np.float64)

    def _constant(self, node: Node, slot: int) -> np.ndarray:
        return self._constants.get((node, slot), node.inputs[slot].values)

    def _fold(self, region: Region, factors: np.ndarray) -> bool:
        changed = folded(region, factors, self._constants)
        if not all(
            each.dtype == FP32 and numerics.peaks(each, None) < numerics.FP16_MAX / 2 for each in changed.values()
        ):
            return False
        self._constants |= changed
        return True

    def fit(self, layer: WeightedLayer) -> Fit:
        name, to = layer.input.name, FORMATS[self._task.precision_of(layer)]
        factors = self._factors.get(name, np.ones(layer.channels))
        matrix = layer.matrix(self._constant(layer.node, 1))
        matrix = with_columns_scaled(matrix, factors) if name in self._unfolded else matrix
        fitting, testing = (
            np.multiply(rows, (1 / factors).astype(FP32)[:, None], out=rows).reshape(
                len(rows), layer.groups, layer.depth
            )
            for rows in self._recorder.rows(layer)
        )
        power = (self._readers[layer].power / factors**2).repeat(matrix.shape[3]).reshape(layer.groups, -1)
        step = self.result.thresholds[name] / to.limit if name in self.result.thresholds else None
        matrix = matrix.reshape(layer.groups, -1, layer.depth)
        return fit_layer(matrix, (fitting, testing), power, to, step, to.block_for(layer.depth))

    def keep(self, layer: WeightedLayer, fit: Fit) -> None:
        node, name, edits = layer.node, layer.input.name, self.result.edits
        kind = self._task.precision_of(layer)
        edit = partial(WeightEdit, node=node.name, type=kind)
        if name in self._unfolded:
            edits[edit(input=0, role="factors")] = (
                (1 / self._factors[name]).astype(FP32).reshape(-1, *[1] * len(layer.kernel))
            )
        edits |= weight_edits(layer, kind, fit.levels, fit.scales)
        for lookup in self._task.lookups.get(node, ()):
            edits[edit(node=lookup.name, input=0, role="integers")] = np.ascontiguousarray(fit.levels[0].view(np.int8))
            edits[edit(node=lookup.name, input=0, role="scales")] = fit.scales.ravel()
        if fit.drift is not None and (place := self._bias_of(layer)):
            bias = self._constant(*place) if place[0].operand(place[1]) is not None else np.float32(0)
            corrected = bias - fit.drift * node.attrs.get("alpha", 1.0) / node.attrs.get("beta", 1.0)
            edits[edit(node=place[0].name, input=place[1], role="correction", layer=node.name)] = np.asarray(
                corrected, FP32
            )
        if fit.noise is not None:
            self.result.noise[node.name] = fit.noise

    def _bias_of(self, layer: WeightedLayer) -> tuple[Node, int] | None:
        """Where a correction can go with no new node: the layer's own bias, or the Add that is its only reader."""
        node = layer.node
        if node.op != "MatMul":
            bias = node.operand(2)
            return (node, 2) if node.attrs.get("beta", 1.0) and not isinstance(bias, gs.Variable) else None
        readers = node.outputs[0].outputs
        if len(readers) == 1 and readers[0].kind == "Add" and readers[0] not in self._task.untouchable:
            return next(((readers[0], slot) for slot in (0, 1) if readers[0].constant(slot) is not None), None)
        return None
