"""What the planner knows about one model: each node's signature, each tensor's range, and what FP16 can hold."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

import onnx_graphsurgeon as gs

from trtamp.artifacts.calibration import Range, Ranges
from trtamp.graph.model import Model, Node
from trtamp.graph.op_table import OpClass, Trait, has, is_heavy, operator_of
from trtamp.graph.type_constraints import Signature, signature_of
from trtamp.numerics import FP16_MAX, FP16_MIN_NORMAL, FloatType
from trtamp.planning.fp16.intervals import infer_ranges

HEADROOM = 4.0
"""Unseen inputs may exceed the calibrated peaks by this factor."""
CAUTIOUS_HEADROOM = 16.0

SMALLEST_PEAK = 4 * FP16_MIN_NORMAL
"""With a lower peak, most of a tensor's values are subnormal in FP16 and lose bits."""

UNSIMULATED = "it cannot be verified, since it lies behind an operator that cannot be simulated"

_LOOSENESS = 256.0  # how far a bound may be above the real peak


@dataclass(frozen=True)
class GraphAnalysis:
    model: Model
    measured: Ranges
    cautious: bool = False
    """No real data was seen."""
    unsimulated: Container[str] = ()
    """Nodes that keep their source types, because no simulation could check them."""

    @cached_property
    def signatures(self) -> dict[Node, Signature]:
        """Every node that reads a float tensor, in topological order."""
        found = ((node, signature_of(node, self.model.opset)) for node in self.model.nodes())
        return {node: signature for node, signature in found if signature}

    @cached_property
    def _inferred(self) -> tuple[dict[str, Range], set[str]]:
        return infer_ranges(self.model, self.measured)

    @property
    def ranges(self) -> Ranges:
        return self._inferred[0]

    @cached_property
    def exported(self) -> set[str]:
        return self.model.exported()

    @cached_property
    def learned(self) -> set[str]:
        """Tensors whose values depend on a Conv, MatMul or the like."""
        names: set[str] = set()
        for node in self.model.nodes():
            fed = not node.reads_only_shape and any(each.name in names for each in node.inputs)
            if fed or is_heavy(node) or node.bodies:
                names.update(each.name for each in node.outputs if each.name)
        return names

    @property
    def loose(self) -> set[str]:
        """Tensors whose ranges may be far too wide."""
        return self._inferred[1]

    def in_doubt(self) -> list[str]:
        """Tensors whose bounds are too loose to say whether FP16 holds them. Measuring them settles it."""
        ranges, loose = self._inferred
        doubts = (name for name in ranges if name in loose)
        return [name for name in doubts if not _LOOSENESS * SMALLEST_PEAK <= (ranges[name].peak or 1) <= self.limit]

    @property
    def limit(self) -> float:
        return FP16_MAX / (CAUTIOUS_HEADROOM if self.cautious else HEADROOM)

    def limit_for(self, tensor: gs.Tensor) -> float:
        return FP16_MAX if isinstance(tensor, gs.Constant) else self.limit

    def peak(self, tensor: gs.Tensor) -> float | None:
        return self.ranges[tensor.name].peak if tensor.name in self.ranges else None

    def finite_peak(self, tensor: gs.Tensor) -> float:
        """0 if unknown. A constant's infinities do not count, since every float type has its own."""
        peak = self.peak(tensor) or 0
        if math.isinf(peak) and isinstance(tensor, gs.Constant):
            return max(map(abs, tensor.values[abs(tensor.values) < math.inf].tolist()), default=0)
        return peak

    def overflows(self, tensor: gs.Tensor) -> bool:
        return self.finite_peak(tensor) > self.limit_for(tensor)

    def underflows(self, tensor: gs.Tensor) -> bool:
        return 0 < (self.peak(tensor) or 0) < SMALLEST_PEAK

    def operands(self, node: Node) -> list[gs.Tensor]:
        """The inputs that take the node's type."""
        return [node.inputs[slot] for slot in self.signatures[node].inputs]

    def results(self, node: Node) -> list[gs.Tensor]:
        return [node.outputs[slot] for slot in self.signatures[node].outputs]

    def obstacle(self, node: Node, wanted: FloatType) -> str | None:
        """Why the node cannot have this type at all."""
        signature = self.signatures[node]
        if wanted == signature.source_type:
            return None
        if node.is_custom:
            return "a custom operator keeps its types"
        if node.name in self.unsimulated:
            return UNSIMULATED
        if not signature.inputs or operator_of(node).op_class is OpClass.FIXED:
            return "its types are fixed by the model"
        if wanted not in signature.allowed:
            return f"ONNX opset {self.model.opset} has no {wanted} {node.op}"
        if wanted == "bf16" and node.op == "ConvTranspose":
            return "TensorRT has no bf16 ConvTranspose"
        return None


def is_light(node: Node | None) -> bool:
    """Pointwise work, a reduction or a rearrangement: FP32 for it costs little."""
    return node is not None and not (is_heavy(node) or node.bodies or node.is_custom or has(node, Trait.STABLE))
