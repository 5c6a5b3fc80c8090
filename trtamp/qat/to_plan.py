"""Writes a network's weights and scales into its plan, and replays that plan."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from trtamp.artifacts.plan import Cause, Plan, Quantizer, WeightEdit
from trtamp.compiler.driver import compile_model
from trtamp.files import PathLike, files_read
from trtamp.graph.model import Node
from trtamp.graph.weighted_layer import WeightedLayer
from trtamp.numerics import QUANTIZED
from trtamp.options import CompileOptions
from trtamp.progress import Progress
from trtamp.qat.config import Config
from trtamp.qat.network import Network
from trtamp.reporting.result import Draft, Result, deliver

Edits = dict[WeightEdit, np.ndarray]


def export(network: Network, output: PathLike | None = None, **options: Any) -> Result:
    """Compile the evaluation graph as it is now. `options` are those of `compile` that go with a plan.

    With `data` the result is measured against the untrained source, and is held to that only if `tolerance` is given.
    """
    blueprint, progress = network.blueprint, Progress.of(options.pop("progress", False))
    chosen = CompileOptions.of({"tolerance": "none", **options, "plan": trained_plan(network)})
    notes = _caveats(blueprint.config) if network.quantized_nodes() else []

    def replayed() -> Draft:
        draft = compile_model(blueprint.source, chosen, progress)
        return replace(draft, calibration=blueprint.calibration).described(notes=(*notes, *draft.manifest.notes))

    return deliver(replayed, output, files_read(blueprint.source, chosen))


@torch.no_grad()
def trained_plan(network: Network) -> Plan:
    """`trtamp.compile(network.blueprint.source, plan=...)` turns it into the Q/DQ model and its engine."""
    blueprint, active, operands = network.blueprint, network.quantized_nodes(), network.operands()
    nodes = {node.name: node for node in blueprint.model.graph.nodes}
    edits: Edits = {}
    for place in network.weight_at:
        # A quantized weight is stored in float too, for when its layer is given another type.
        quantized = place in network.quantizer_at
        values = (network.latent(place) if quantized else operands["constant", place]).numpy(force=True)
        if quantized and (factors := operands.get(("factors", (place[0], 1 - place[1])))) is not None:
            values = _with_factors(nodes[place[0]], values, factors.numpy(force=True))
        original = nodes[place[0]].constant(place[1])
        if original is None or not np.array_equal(values, original):
            edits[WeightEdit(node=place[0], input=place[1])] = values
    decisions = dict(blueprint.plan.nodes)
    for name, decision in blueprint.plan.nodes.items():
        if name in active:
            quantizers = tuple(_learned(network, name, each, edits) for each in decision.quantizers)
            decisions[name] = decision.replace(quantizers=quantizers)
        elif decision.is_quantized:
            decisions[name] = decision.replace(
                type=decision.float_type, cause=Cause.TRAINING, reason="training made no record of its inputs"
            )
    return blueprint.plan.replace(nodes=decisions).with_edits(edits)


def _learned(network: Network, name: str, planned: Quantizer, edits: Edits) -> Quantizer:
    """Adds the arrays of one quantized input to `edits`."""
    place, kind = (name, planned.input), network.blueprint.plan.nodes[name].format_at(planned.input)
    edit, quantizer = partial(WeightEdit, node=name, input=planned.input, type=kind), network.quantizer_at[place]
    scale = quantizer.scale()
    if place in network.weight_at:
        levels = quantizer.grid.levels(network.latent(place), scale).numpy(force=True)
        edits[edit(role="integers")] = levels.astype(QUANTIZED[kind].dtype).view(np.int8)
    for (reader, slot), factors in network.factors_at.items():
        if reader == name:
            edits[WeightEdit(node=name, input=slot, role="factors", type=kind)] = factors().numpy(force=True)
    if planned.axis is None:
        return planned.replace(scale=scale.item())
    scales = scale.numpy(force=True)
    firsts = np.arange(0, scales.shape[planned.axis], planned.block or 1)
    edits[edit(role="scales")] = scales.take(firsts, planned.axis) if planned.block else scales.ravel()
    return planned.replace(scale=None)


def _with_factors(node: Node, weight: np.ndarray, factors: np.ndarray) -> np.ndarray:
    layer = WeightedLayer(node, 1)
    return layer.from_matrix(layer.matrix(weight) * factors.reshape(layer.groups, 1, -1, 1))


def _caveats(config: Config) -> list[str]:
    settings = ["narrow_range"] * config.narrow_range + [config.round_mode] * (config.round_mode != "HALF_TO_EVEN")
    note = (
        f"Training used {' and '.join(settings)}. The weights are stored that way, but TensorRT rounds activations "
        "half to even and down to -128, so the engine differs a little from the trained network."
    )
    return [note] if settings else []
