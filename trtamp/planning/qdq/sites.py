"""Where quantizers go, so that TensorRT fuses them into the layers around them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import onnx_graphsurgeon as gs

from trtamp.artifacts.plan import Cause
from trtamp.graph.model import Model, Node, producer
from trtamp.graph.op_table import Trait, has, is_heavy
from trtamp.graph.pins import Pin, resolve_pins
from trtamp.graph.type_counts import has_quantizers
from trtamp.graph.weighted_layer import WeightedLayer, weighted_layers
from trtamp.numerics import CALIBRATED, FLOAT_NAMES, FORMATS, QUANTIZED, Precision

PLACEMENTS = ("fused", "smart", "full")

_CAPABLE = {
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Flatten", "Reshape", "Transpose", "Relu"),
    *("Concat", "Add", "Mul", "BatchNormalization", "Gather"),
}
_TENSOR_CORE_WIDTH = 16
_NEGLIGIBLE_SHARE = 0.002


class Site(NamedTuple):
    """An edge of the graph that may get a quantizer: one input of one node."""

    node: Node
    slot: int

    @property
    def tensor(self) -> gs.Tensor:
        return self.node.inputs[self.slot]

    @property
    def is_weight(self) -> bool:
        return isinstance(self.tensor, gs.Constant)


class Objection(NamedTuple):
    cause: Cause
    reason: str


@dataclass(frozen=True)
class Sites:
    """What could be quantized in one model."""

    model: Model
    precision: Precision
    placement: str = "fused"
    per_channel: bool = True
    macs: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def is_on(self) -> bool:
        """A model that comes with quantizers keeps its own placement."""
        return self.precision in QUANTIZED and not has_quantizers(self.model)

    @cached_property
    def layers(self) -> dict[Node, WeightedLayer]:
        return weighted_layers(self.model)

    @cached_property
    def products(self) -> set[Node]:
        """MatMuls of two activations. Only a pin quantizes one."""
        return {
            node for node in self.model.graph.nodes if node.kind == "MatMul" and all(map(_is_activation, node.inputs))
        }

    @cached_property
    def weightless(self) -> dict[Node, tuple[Site, ...]]:
        """The inputs of pools, Adds and the like that follow the layers around them."""
        if not (self.is_on and FORMATS[self.precision].cnn_kernels):
            return {}
        found = _weightless_inputs(self.model, self.placement)
        return {node: tuple(Site(node, slot) for slot in slots) for node, slots in found.items()}

    def operands(self, node: Node) -> tuple[Site, ...]:
        """The two inputs that a node multiplies, an activation first. Empty if it cannot be quantized."""
        if node in self.layers:
            return Site(node, 1 - self.layers[node].weight_slot), Site(node, self.layers[node].weight_slot)
        return (Site(node, 0), Site(node, 1)) if node in self.products else ()

    @cached_property
    def objections(self) -> dict[Node, Objection | None]:
        """For each heavy node: why it stays in float unless it is pinned."""
        total = sum(self.macs.values())
        return {node: self._objection(node, total) for node in self.model.nodes() if is_heavy(node)}

    def _objection(self, node: Node, total: float) -> Objection | None:
        if node not in self.layers:
            return Objection(Cause.NO_GAIN if node in self.products else Cause.UNSUPPORTED, _why_unweighted(node))
        if FORMATS[self.precision].weights_only:
            reason = why_not_alone(self.layers[node], self.precision)
            return Objection(Cause.UNSUPPORTED, reason) if reason else None
        macs = self.macs.get(node.name, math.inf)
        reason = _why_no_gain(self.layers[node], self.precision, macs, total) if self.placement == "fused" else None
        return Objection(Cause.NO_GAIN, reason) if reason else None


def _weightless_inputs(model: Model, placement: str) -> dict[Node, tuple[int, ...]]:
    """Nodes with no weights that may read inputs in INT8, and those inputs."""
    if placement == "fused":
        return {node: (slot,) for node in model.graph.nodes if (slot := _skip_input(node)) is not None}
    capable = {
        node: slots
        for node in model.graph.nodes
        if node.kind in _CAPABLE
        if (slots := tuple(slot for slot, each in enumerate(node.inputs) if _is_activation(each)))
    }
    if placement == "full":
        return capable
    after: set[Node] = set()
    before: set[Node] = set()
    for node in capable:
        if any(is_heavy(maker := producer(each)) or maker in after for each in node.inputs):
            after.add(node)
    for node in reversed(capable):
        if any(is_heavy(reader) or reader in before for each in node.outputs for reader in each.outputs):
            before.add(node)
    return {node: slots for node, slots in capable.items() if node in after and node in before}


def tensors_to_quantize(model: Model, placement: str = "fused", pins: Sequence[Pin] = ()) -> list[str]:
    """The activations that need a scale. Float pins and 16-bit decisions have no say, so one calibration serves all."""
    sites = Sites(model, "int8", placement)
    pinned = (node for pin, nodes in resolve_pins(model, pins) if pin.type in CALIBRATED for node in nodes)
    edges = [site for node in (*sites.layers, *pinned) for site in sites.operands(node)]
    edges += [Site(node, slot) for node, slots in _weightless_inputs(model, placement).items() for slot in slots]
    return list(dict.fromkeys(site.tensor.name for site in edges if not site.is_weight))


def why_not_alone(layer: WeightedLayer | None, precision: Precision) -> str | None:
    """Why the layer's weight cannot have this weights-only format."""
    to = FORMATS[precision]
    if layer and layer.is_plain and not layer.kernel and (not to.blocks or to.block_for(layer.depth)):
        return None
    depth = f" whose depth is a multiple of {min(to.blocks)}" if to.blocks else ""
    return f"{precision.upper()} is for a MatMul or Gemm{depth}"


def _why_no_gain(layer: WeightedLayer, precision: Precision, macs: float, total: float) -> str | None:
    inputs, outputs, taps = layer.channels // layer.groups, layer.outputs, math.prod(layer.kernel)
    one_row = macs <= layer.weight.size
    if one_row and macs < _NEGLIGIBLE_SHARE * total:
        return "too small to gain from 8 bits"
    if not layer.kernel:
        fits = min(inputs, outputs) >= _TENSOR_CORE_WIDTH
    elif not FORMATS[precision].cnn_kernels:
        fits = min(inputs, outputs) > _TENSOR_CORE_WIDTH and taps <= 32
    elif min(inputs, outputs) >= _TENSOR_CORE_WIDTH:
        fits = True
    elif layer.groups > 1:
        fits = outputs % 8 == 0 and min(layer.kernel) >= 3
    else:  # an RGB stem counts
        fits = (inputs % 8 == 0 or outputs % 8 == 0) and max(inputs, outputs) >= _TENSOR_CORE_WIDTH
    return None if fits else f"its shape has no fast {precision} kernel"


def is_split_later(layer: WeightedLayer) -> bool:
    """Whether the result is cut into parts, as a packed query, key and value projection is.

    TensorRT would move the cut into the weight, after dequantizing it, and so run the layer in float.
    """
    tensor = layer.node.outputs[0]
    while not layer.kernel:
        readers = [each for each in tensor.outputs if each.op != "Shape"]
        if any(each.op in ("Split", "Slice", "Gather") for each in readers):
            return True
        if (
            len(readers) != 1
            or not (has(readers[0], Trait.MOVES) or readers[0].op == "Add")
            or readers[0].op == "Concat"
        ):
            break
        if readers[0].op == "Add" and all(map(_is_activation, readers[0].inputs)):
            break
        tensor = readers[0].outputs[0]
    return False


def _why_unweighted(node: Node) -> str:
    """For a heavy node that is not a weighted layer of the main graph."""
    if node.op in ("MatMul", "Einsum", "Attention") and not any(
        isinstance(each, gs.Constant) for each in node.inputs[:2]
    ):
        return "multiplies two activations; attention stays whole in 16 bits, where TensorRT fuses it"
    if node.op in ("Conv", "Gemm", "MatMul"):
        return "only a layer of the main graph with a constant weight is quantized"
    return f"TensorRT runs {node.op} in float"


def _is_activation(tensor: gs.Tensor) -> bool:
    return isinstance(tensor, gs.Variable) and tensor.dtype in FLOAT_NAMES


def _skip_input(node: Node) -> int | None:
    """For a residual Add after a Conv: its other input.

    With that in INT8, TensorRT fuses Conv, Add, activation and the next quantizer. The Conv's own result stays float.
    """
    if node.kind != "Add" or not all(map(_is_activation, node.inputs)):
        return None
    branches = [
        (maker := producer(each)) is not None and maker.kind == "Conv" and len(each.outputs) == 1
        for each in node.inputs
    ]
    if all(branches):  # a projection shortcut reads a tensor that the main branch reads too
        return int(len(node.inputs[1].inputs[0].inputs[0].outputs) >= len(node.inputs[0].inputs[0].inputs[0].outputs))
    slot = branches.index(False)
    return slot if any(branches) and any(each.kind == "Conv" for each in node.inputs[slot].outputs) else None
