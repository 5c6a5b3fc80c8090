"""Where quantizers go, so that TensorRT fuses them into the layers around them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.artifacts.plan import Cause
from trtamp.graph.attention_blocks import AttentionBlock, attention_blocks
from trtamp.graph.model import Model, Node, only_reader, producer
from trtamp.graph.op_table import Trait, has, is_heavy
from trtamp.graph.pins import Pin, resolve_pins
from trtamp.graph.type_counts import has_quantizers
from trtamp.graph.weighted_layer import WeightedLayer, holds, weighted_layers
from trtamp.numerics import CALIBRATED, EIGHT_BIT, FLOAT_NAMES, FORMATS, FP32, QUANTIZED, Precision

FIXED_PLACEMENTS = ("fused", "smart", "full")
PLACEMENTS = ("fastest", *FIXED_PLACEMENTS)
_FUSED = ("fastest", "fused")

_CAPABLE = {
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Flatten", "Reshape", "Transpose", "Relu"),
    *("Concat", "Add", "Mul", "BatchNormalization", "Gather"),
}
_TENSOR_CORE_WIDTH = 16
_NEGLIGIBLE_SHARE = 0.002
_LARGE_WEIGHT = 2**18
_SHALLOWEST_FP4 = 32  # TensorRT-RTX multiplies a single block in float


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
    unprofitable: Mapping[str, str] = field(default_factory=dict)
    """By node name: why 8 bits would gain it no time."""

    @property
    def follows_fusion(self) -> bool:
        return self.placement in _FUSED

    @cached_property
    def attention(self) -> dict[Node, AttentionBlock]:
        """By its second MatMul: each that may be 8-bit along with the layer that reads it."""
        if not (self.is_on and self.placement == "fastest" and self.precision in EIGHT_BIT):
            return {}
        blocks = (each for each in attention_blocks(self.model.graph) if self.products.issuperset(each.products))
        return {
            each.context: each
            for each in blocks
            if (reader := only_reader(each.projection_input())) in self.layers
            and not self.objections[reader]
            and each.context.name not in self.unprofitable
        }

    @cached_property
    def tables(self) -> dict[Node, np.ndarray]:
        """The Gathers that look rows up in a large weight."""
        if not (self.is_on and self.placement == "fastest"):
            return {}
        lookups = (node for node in self.model.graph.nodes if node.kind == "Gather" and not node.attrs.get("axis"))
        return {
            node: table
            for node in lookups
            if (table := node.constant(0)) is not None and table.dtype == FP32 and table.ndim == 2
            if table.size >= _LARGE_WEIGHT and table.shape[1] >= _TENSOR_CORE_WIDTH and np.isfinite(table).all()
        }

    @property
    def table_precision(self) -> Precision:
        """Of tables and of the layers that share them. Four bits would cost an output layer too much."""
        return FORMATS[self.precision].wider or self.precision

    @cached_property
    def tied(self) -> dict[Node, Node]:
        """Each layer whose weight is a table, with that table's Gather."""
        return {
            node: lookup
            for node, layer in self.layers.items()
            for lookup, table in self.tables.items()
            if layer.is_plain and holds(layer.weight.T if layer.output_axis else layer.weight, table)
        }

    @cached_property
    def groups(self) -> list[tuple[Node, ...]]:
        """Nodes that are quantized together or not at all.

        Layers that read one tensor share its quantizer, and TensorRT merges them. A tied table is stored once.
        """
        groups: dict[str, list[Node]] = defaultdict(list)
        keys = {node: layer.input.name for node, layer in self.layers.items()}
        keys |= {node: block.context.name for block in self.attention.values() for node in block.products}
        keys |= {lookup: keys[node] for node, lookup in self.tied.items()}
        for node in self.model.graph.nodes:
            if node in keys or node in self.tables or (node in self.weightless and not self.follows_fusion):
                groups[keys.get(node) or node.inputs[0].name * (node in self.tables) or node.name].append(node)
        return list(map(tuple, groups.values()))

    @cached_property
    def is_on(self) -> bool:
        """A model that comes with quantizers keeps its own placement."""
        return self.precision in QUANTIZED and not has_quantizers(self.model)

    @cached_property
    def layers(self) -> dict[Node, WeightedLayer]:
        return weighted_layers(self.model)

    @cached_property
    def products(self) -> set[Node]:
        """MatMuls of two activations."""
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

    def groups_among(self, names: Container[str]) -> list[tuple[str, ...]]:
        """The parts of `groups` that are among these nodes, by name."""
        parts = (tuple(node.name for node in group if node.name in names) for group in self.groups)
        return list(filter(None, parts))

    def precision_of(self, node: Node) -> Precision:
        """The narrowest that the node may have."""
        to = FORMATS[self.precision]
        may_widen = to.wider and (self.placement == "fastest" or not to.weights_only)
        has_no_blocks = may_widen and why_unfit(self.layers.get(node), self.precision)
        return self.table_precision if node in self.tables or node in self.tied or has_no_blocks else self.precision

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
        if node.name in self.unprofitable:
            return Objection(Cause.NO_GAIN, self.unprofitable[node.name])
        if node not in self.layers:
            return Objection(Cause.NO_GAIN if node in self.products else Cause.UNSUPPORTED, _why_unweighted(node))
        if FORMATS[self.precision].weights_only:
            reason = why_unfit(self.layers[node], self.precision_of(node))
            return Objection(Cause.UNSUPPORTED, reason) if reason else None
        layer, macs = self.layers[node], self.macs.get(node.name, math.inf)
        saves_memory = self.placement == "fastest" and layer.weight.size >= _LARGE_WEIGHT
        reason = (
            _why_no_gain(layer, self.precision_of(node), math.inf if saves_memory else macs, total)
            if self.follows_fusion
            else None
        )
        return Objection(Cause.NO_GAIN, reason) if reason else None


def _weightless_inputs(model: Model, placement: str) -> dict[Node, tuple[int, ...]]:
    """Nodes with no weights that may read inputs in INT8, and those inputs."""
    if placement in _FUSED:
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


def tensors_to_quantize(
    model: Model, placement: str = "fused", pins: Sequence[Pin] = (), attention: Iterable[AttentionBlock] | None = None
) -> list[str]:
    """The activations that need a scale. Float pins and 16-bit decisions have no say, so one calibration serves all."""
    sites = Sites(model, "int8", placement)
    pinned = (node for pin, nodes in resolve_pins(model, pins) if pin.type in CALIBRATED for node in nodes)
    products = (
        node for each in (sites.attention.values() if attention is None else attention) for node in each.products
    )
    edges = [site for node in (*sites.layers, *pinned, *products) for site in sites.operands(node)]
    edges += [Site(node, slot) for node, slots in _weightless_inputs(model, placement).items() for slot in slots]
    return list(dict.fromkeys(site.tensor.name for site in edges if not site.is_weight))


def why_unfit(layer: WeightedLayer | None, precision: Precision) -> str | None:
    """Why the layer cannot have this format, which is one in blocks or for weights alone."""
    to, least = FORMATS[precision], _SHALLOWEST_FP4 if precision == "nvfp4" else 0
    is_matrix = layer and layer.is_plain and not layer.kernel
    if layer and is_matrix and layer.depth >= least and (not to.blocks or to.block_for(layer.depth)):
        return None
    depth = f" whose depth is a multiple of {min(to.blocks)}" if to.blocks else ""
    depth += f", and {least} or more" if least else ""
    return f"{precision.upper()} is for a MatMul or Gemm{depth}"


def _why_no_gain(layer: WeightedLayer, precision: Precision, macs: float, total: float) -> str | None:
    inputs, outputs, taps = layer.channels // layer.groups, layer.outputs, math.prod(layer.kernel)
    one_row = macs <= layer.weight.size
    if one_row and macs < _NEGLIGIBLE_SHARE * total:
        return f"too small to gain from {FORMATS[precision].bits} bits"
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
