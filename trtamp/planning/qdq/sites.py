"""Where quantizers go, so that TensorRT fuses them into the layers around them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import onnx_graphsurgeon as gs

from trtamp.graph.model import Model, Node, producer
from trtamp.graph.op_table import Trait, has, is_heavy
from trtamp.graph.type_counts import has_quantizers
from trtamp.graph.weighted_layer import WeightedLayer, weighted_layers
from trtamp.numerics import FLOAT_NAMES, QUANTIZED, Precision

PLACEMENTS = ("fused", "smart", "full")
INT4_BLOCKS = (64, 32, 16)

_CAPABLE = {
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Flatten", "Reshape", "Transpose", "Relu"),
    *("Concat", "Add", "Mul", "BatchNormalization", "Gather"),
}
_TENSOR_CORE_WIDTH = 16
_NEGLIGIBLE_SHARE = 0.002


@dataclass(frozen=True)
class Sites:
    """What could be quantized in one model."""

    model: Model
    precision: Precision
    placement: str = "fused"
    per_channel: bool = True
    macs: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def layers(self) -> dict[Node, WeightedLayer]:
        return weighted_layers(self.model)

    @cached_property
    def is_on(self) -> bool:
        """A model that comes with quantizers keeps its own placement."""
        return self.precision in QUANTIZED and not has_quantizers(self.model)

    @cached_property
    def objections(self) -> dict[Node, str | None]:
        total = sum(self.macs.values())
        return {
            node: why_not(each, self.precision, self.placement, self.macs, total) for node, each in self.layers.items()
        }

    @cached_property
    def weightless_sites(self) -> dict[Node, tuple[int, ...]]:
        return weightless_sites(self.model, self.placement) if self.is_on and self.precision == "int8" else {}


def weightless_sites(model: Model, placement: str) -> dict[Node, tuple[int, ...]]:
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


def tensors_to_quantize(model: Model, placement: str = "fused") -> list[str]:
    """The activations that need a scale. Pins and 16-bit decisions have no say, so one calibration serves all."""
    names = [layer.input.name for layer in weighted_layers(model).values()]
    names += [node.inputs[slot].name for node, slots in weightless_sites(model, placement).items() for slot in slots]
    return list(dict.fromkeys(names))


def why_not(
    layer: WeightedLayer, precision: str, placement: str, macs: Mapping[str, float], total: float
) -> str | None:
    """Why a layer would gain nothing from this type, or cannot have it. `macs` has each node's multiply-adds."""
    if precision == "int4":
        fits = layer.is_plain and not layer.kernel and int4_block(layer)
        return None if fits else "INT4 is for a MatMul or Gemm whose depth is a multiple of 16"
    if placement != "fused":
        return None
    inputs, outputs, taps = layer.channels // layer.groups, layer.outputs, math.prod(layer.kernel)
    one_row = macs.get(layer.node.name, math.inf) <= layer.weight.size
    if one_row and macs[layer.node.name] < _NEGLIGIBLE_SHARE * total:
        return "too small to gain from 8 bits"
    if not layer.kernel:
        fits = min(inputs, outputs) >= _TENSOR_CORE_WIDTH
    elif precision == "fp8":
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


def int4_block(layer: WeightedLayer) -> int | None:
    """TensorRT takes only whole blocks."""
    return next((size for size in INT4_BLOCKS if layer.depth % size == 0), None)


def why_never(node: Node) -> str:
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
