"""What a network is built from: a plan of the one planner, and the graph that it is for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtamp import numerics
from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.plan import Decision, Plan
from trtamp.errors import InputError, listed
from trtamp.files import Scratch
from trtamp.graph.load import ModelSource
from trtamp.graph.model import Builder, Model, Node
from trtamp.graph.op_table import is_heavy
from trtamp.graph.sparsity import is_sparse, summed_axis
from trtamp.graph.type_counts import has_quantizers
from trtamp.graph.weighted_layer import as_layer
from trtamp.numerics import FLOAT_NAMES, FP32, QUANTIZED
from trtamp.qat.config import Config
from trtamp.qat.gelu import fuse_gelus
from trtamp.qat.operators import OPERATORS

Place = tuple[str, int]
"""A node's name and one of its inputs."""

_NORMS = {"BatchNormalization", "LayerNormalization", "GroupNormalization", "InstanceNormalization", "RMSNormalization"}
_LARGEST_PARAMETER = 1e3  # a constant past this is a mask


@dataclass(frozen=True, eq=False)
class Blueprint:
    source: ModelSource
    """What the plan replays on."""
    model: Model
    """`source`, cleaned up as a compile does."""
    plan: Plan
    config: Config
    calibration: Calibration | None = None
    dropouts: Mapping[Place, tuple[str, float]] = field(default_factory=dict)
    """Inputs that came through a training Dropout, with its name and ratio."""
    scratch: Scratch | None = None
    """Holds `source`, where that had to be converted."""

    def __deepcopy__(self, _: Any) -> Blueprint:
        return self  # nothing in it changes, and graphs are too deep to copy by recursion

    def decision(self, name: str) -> Decision | None:
        """Only for a quantized node."""
        found = self.plan.nodes.get(name)
        return found if found and found.is_quantized else None

    def edits(self, role: str) -> dict[Place, np.ndarray]:
        """Those that are in force."""
        return {(edit.node, edit.input): values for edit, values in self.plan.edits_in_force() if edit.role == role}

    def edited(self, constants: Mapping[Place, np.ndarray]) -> Model:
        model = self.model.copy()
        builder, nodes = Builder(model), {node.name: node for node in model.graph.nodes}
        for (name, slot), values in constants.items():
            nodes[name].set_operand(slot, builder.constant(f"{name}/input{slot}", values))
        return model

    def teacher(self) -> Model:
        """The float model. Smoothing is applied, so that its inner tensors match the network's."""
        return self.edited(self.edits("values"))

    @cached_property
    def student(self) -> Model:
        """The model with every constant as the plan leaves it, rounded weights too."""
        constants, scales = self.edits("values") | self.edits("correction"), self.edits("scales")
        for (name, slot), integers in self.edits("integers").items():
            decision = self.plan.nodes[name]
            planned = next(each for each in decision.quantizers if each.input == slot)
            scale = np.asarray(scales.get((name, slot), planned.scale))
            constants[name, slot] = numerics.dequantize(
                integers.view(QUANTIZED[decision.format_at(slot)].dtype),
                numerics.along(scale, planned.axis, integers.ndim, planned.block),
            )
        model = self.edited(constants)
        fuse_gelus(model, {name for name, _ in constants} | set(filter(self.decision, self.plan.nodes)))
        return model

    def masks(self) -> dict[Place, np.ndarray]:
        """For each weight that is 2:4 sparse, where it may be other than zero."""
        layers = filter(None, map(as_layer, self.model.graph.nodes))
        return {
            (layer.node.name, layer.weight_slot): layer.weight != 0
            for layer in layers
            if is_sparse(layer.weight, summed_axis(layer.node, layer.weight_slot))
        }


def require_trainable(model: Model) -> None:
    if has_quantizers(model):
        raise InputError("The model is already quantized. Give the FP32 model: training places its own quantizers.")
    nodes = [node for node in model.graph.nodes if node.kind not in OPERATORS]
    if nodes:
        raise InputError(
            f"Training has no {listed(dict.fromkeys(node.kind for node in nodes))}, which the model uses in "
            f"{listed((node.name for node in nodes), 3)}. Cut the graph before that with --outputs, or use compile."
        )


def parameter_places(nodes: Iterable[Node]) -> set[Place]:
    """The weights and biases of layers and norms. Embedding tables, masks and other constants do not train."""
    places: set[Place] = set()
    learned: set[str] = set()
    for node in nodes:
        fed = not node.reads_only_shape and any(each.name in learned for each in node.inputs)
        for slot, each in enumerate(node.inputs):
            if not (isinstance(each, gs.Constant) and each.dtype in FLOAT_NAMES and each.values.size):
                continue
            # An exporter spells out a bias or a norm's gain as a vector in an Add or a Mul.
            spelled = fed and node.op in ("Add", "Mul") and _is_vector(each.values)
            if is_heavy(node) or spelled or (node.op in (*_NORMS, "PRelu") and slot in (1, 2)):
                places.add((node.name, slot))
                fed = True
        if fed:
            learned.update(each.name for each in node.outputs)
    return places


def _is_vector(values: np.ndarray) -> bool:
    return 1 < values.size == max(values.shape) and bool(np.abs(values.astype(FP32)).max() < _LARGEST_PARAMETER)
