"""The type in which each node computes and reads. It comes from a typed graph, a plan or a guess."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import onnx_graphsurgeon as gs

from trtamp.artifacts.plan import Decision, Plan
from trtamp.graph.model import Model, producer
from trtamp.graph.type_counts import SUMMING, dequantizer_of
from trtamp.numerics import FLOAT_NAMES, FORMATS, FP4_BLOCK, FP8, FP16, FP32, NVFP4, QUANTIZED_NAMES

BITS: dict[str, int] = {name: each.bits for name, each in FORMATS.items()}
FP4_BITS = NVFP4.bits + FP8.bits / FP4_BLOCK
"""For each value, with its share of its block's scale."""


class NodeFormat(NamedTuple):
    floats: str = "fp16"
    reads: tuple[tuple[int, str], ...] = ()
    """The inputs that it reads in another type."""
    fp32_sums: bool = False
    per_token: bool = False

    def read(self, slot: int) -> str:
        return next((kind for at, kind in self.reads if at == slot), self.floats)

    def fetches(self, slot: int) -> str:
        """The type in which an activation comes to it. A kernel of its own makes FP4, and goes with the layer."""
        return self.floats if self.read(slot) == "nvfp4" else self.read(slot)

    @property
    def multiplies_in(self) -> str:
        """A narrow weight alone is widened again."""
        return self.read(0) if self.read(0) == self.read(1) else self.floats


FP16_NODE = NodeFormat()
Formats = Mapping[str, NodeFormat]
"""By node name. A node that is missing is in FP16."""


def format_of(decision: Decision) -> NodeFormat:
    quantizers = decision.quantizers if decision.is_quantized else ()
    reads = tuple((each.input, decision.format_at(each.input)) for each in quantizers)
    return NodeFormat(decision.computes_in, reads, decision.fp32_sums, any(each.per_token for each in quantizers))


def planned_formats(plan: Plan) -> dict[str, NodeFormat]:
    return {name: format_of(each) for name, each in plan.nodes.items()}


def typed_formats(model: Model) -> dict[str, NodeFormat]:
    formats = {}
    for node in model.nodes():
        floats = next(
            (FLOAT_NAMES[each.dtype] for each in (*node.outputs, *node.inputs) if each.dtype in FLOAT_NAMES), "fp16"
        )
        makers = map(dequantizer_of, node.inputs)
        stored = (
            (slot, QUANTIZED_NAMES.get(maker.inputs[0].dtype, "int8")) for slot, maker in enumerate(makers) if maker
        )
        # Casts to FP32 on both sides of a product ask only for FP32 sums.
        widened = node.kind in SUMMING and all(map(_is_widened_fp16, node.inputs[:2]))
        formats[node.name] = NodeFormat("fp16" if widened else floats, tuple(stored), widened)
    return formats


def _is_widened_fp16(tensor: gs.Tensor) -> bool:
    maker = producer(tensor)
    return bool(maker and maker.kind == "Cast" and tensor.dtype == FP32 and maker.inputs[0].dtype == FP16)
