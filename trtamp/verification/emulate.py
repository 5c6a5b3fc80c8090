"""Rewrites a typed model to FP32 with explicit rounding.

ONNX Runtime's CPU kernels silently widen FP16, which hides overflow, and have almost no BF16. So every operator runs
in FP32, and each narrow result is cast to its type and back.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Container
from functools import partial

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from trtamp import numerics
from trtamp.graph.fp4_ops import spell_out_fp4
from trtamp.graph.model import ROUNDING_MARK, Builder, Model, Node, producer, redirect
from trtamp.graph.op_table import Trait, has
from trtamp.graph.ort_session import LARGE_MODEL, lacks_kernel
from trtamp.graph.plugin_ops import expand_plugin_nodes
from trtamp.graph.type_counts import may_sum_in_fp16
from trtamp.numerics import FP16, FP32, NARROW
from trtamp.rewrites.apply import Outcome, rewrite_nodes
from trtamp.rewrites.table import OPSET, Parser, Row, row_for
from trtamp.verification.accumulators import spell_out_attention, with_fp16_factor, with_fp16_sums
from trtamp.verification.fast_forms import multiply_in_integers, round_fp8_by_adding

NOT_AS_DECLARED = NARROW | {np.dtype(np.float64)}
"""The types that the simulator holds in FP32. TensorRT has no FP64, and runs it in FP32."""
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision", "softmax_precision")


def emulate_in_fp32(source: Model, rounding: bool = True, every_tensor: bool = False) -> Model:
    """An all-FP32 copy that rounds where the typed model does.

    It ends at the inputs of any operator that only TensorRT has. For speed, it lacks the tensors inside 8-bit layers,
    unless `every_tensor` is asked for.
    """
    model = source.copy()
    _stop_before_opaque_nodes(model)
    expand_plugin_nodes(model)
    if model.opset >= OPSET:
        rewrite_nodes(model, partial(_stand_in, model.opset), Outcome())
    # A large model's weights are widened one at a time while it runs, so that they are never all in memory twice.
    lazily, fast = model.fp32_bytes() > LARGE_MODEL, rounding and not every_tensor
    if rounding:
        spell_out_attention(model)
    if fast:
        multiply_in_integers(model)
    in_fp16 = {node: how for node in model.nodes() if rounding and (how := _done_in_fp16(node))}
    rounded = {
        tensor.name: tensor.dtype
        for node in model.nodes()
        for tensor in node.outputs
        if rounding and tensor.dtype in NARROW and _rounds(node)
    }
    spell_out_fp4(model)
    builder, exported = Builder(model), model.exported()
    replaced = NOT_AS_DECLARED if rounding else NARROW
    for tensor in model.tensors().values():
        if tensor.dtype in replaced:
            if isinstance(tensor, gs.Variable):
                tensor.dtype = FP32
            elif not lazily or tensor.values.ndim < 2 or tensor.dtype not in NARROW:
                tensor.values = as_fp32(tensor.values)
    for graph in model.graphs():
        nodes = []
        for node in graph.nodes:
            if not lazily and _dequantize_weight(node, exported):
                continue
            _make_attributes_fp32(node, {helper.np_dtype_to_tensor_dtype(dtype) for dtype in replaced})
            if node.op == "MatMulNBits":  # it would let ONNX Runtime round the input to 8 bits
                node.attrs.pop("accuracy_level", None)
            if has(node, Trait.RANDOM):  # the reference and the candidate must draw the same numbers
                node.attrs.setdefault("seed", float(zlib.crc32(node.name.encode()) % 2**20))
            for slot, tensor in enumerate(node.inputs):
                if tensor.dtype in NARROW:
                    node.inputs[slot] = builder.cast(tensor, builder.variable(f"{tensor.name}/wide", FP32))
            nodes += builder.take()
            nodes += in_fp16[node](node, builder) if node in in_fp16 else [node]
            for slot, tensor in enumerate(nodes[-1].outputs):
                if tensor.name in rounded:
                    exact = nodes[-1].outputs[slot] = builder.variable(f"{tensor.name}/exact", FP32)
                    narrow = builder.variable(f"{tensor.name}/narrow", rounded[tensor.name])
                    builder.cast(builder.cast(exact, narrow), tensor)
            nodes += builder.take()
        graph.nodes = nodes
    if fast:
        round_fp8_by_adding(model)
    return model


def _stand_in(opset: int, node: Node) -> Row | None:
    """For a node that ONNX Runtime cannot run, its equivalent is the only reference there is."""
    row = None if node.is_custom else row_for(node, Parser())
    return row if row and onnx.defs.has(node.op, opset) and lacks_kernel(node.op, opset) else None


def _done_in_fp16(node: Node) -> Callable[[Node, Builder], list[Node]] | None:
    if node.kind == "QuantizeLinear" and node.inputs[1].dtype == FP16:
        return with_fp16_factor
    return with_fp16_sums if may_sum_in_fp16(node) else None


def as_fp32(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return array.astype(FP32, copy=False)


def reference_model(source: Model) -> Model:
    """The model as its author meant it, with no rounding to 16 bits."""
    return emulate_in_fp32(source, rounding=False)


def simulated_outputs(model: Model) -> list[str]:
    """The names of its outputs, or of the tensors at which the simulation ends."""
    return [each.name for each in (reference_model(model) if model.opaque else model).outputs]


def unsimulated_nodes(model: Model) -> frozenset[str]:
    """Those whose results reach an output only through, or together with, an operator that cannot be run."""
    if not model.opaque:
        return frozenset()
    _stop_before_opaque_nodes(part := model.copy())
    run = {node.name for node in part.nodes()} if model.opaque.isdisjoint(node.kind for node in part.nodes()) else set()
    return frozenset(node.name for node in model.nodes() if node.name not in run)


def _stop_before_opaque_nodes(model: Model) -> None:
    if not model.opaque:
        return
    lost = model.downstream_of(model.opaque)
    # Only what the opaque nodes themselves read has the same name and type in every candidate.
    read = (each for node in model.graph.nodes if node.kind in model.opaque for each in node.inputs)
    ends = [*model.outputs, *(each for each in read if each.inputs and each.dtype is not None)]
    if outputs := {each.name: each for each in ends if each.name not in lost}:
        model.graph.outputs = list(outputs.values())
        model.graph.cleanup()


def _rounds(node: Node) -> bool:
    """TensorRT folds a DequantizeLinear into its reader, so that result is never rounded."""
    if node.kind == "DequantizeLinear" or node.bodies:
        return False
    if has(node, Trait.SELECTS):
        makers = filter(None, map(producer, node.inputs))
        return not has(node, Trait.MOVES) and any(maker.kind == "DequantizeLinear" for maker in makers)
    return True


def _make_attributes_fp32(node: Node, codes: Container[int]) -> None:
    for key, value in node.attrs.items():
        if key in _TYPE_ATTRIBUTES and isinstance(value, int) and value in codes:
            node.attrs[key] = onnx.TensorProto.FLOAT
        elif isinstance(value, onnx.TensorProto) and value.data_type in codes:
            node.attrs[key] = numpy_helper.from_array(as_fp32(numpy_helper.to_array(value)))


def _dequantize_weight(node: Node, exported: set[str]) -> bool:
    """Replace a symmetric weight by its values, which the runtime can then pack for speed."""
    if node.kind != "DequantizeLinear" or node.outputs[0].name in exported:
        return False
    integers, scale, zero = node.constant(0), node.constant(1), node.constant(2)
    if integers is None or scale is None or (node.operand(2) is not None and (zero is None or zero.astype(FP32).any())):
        return False
    axis, block = node.attrs.get("axis", 1), node.attrs.get("block_size")
    if not -integers.ndim <= axis < integers.ndim and (block or scale.size > 1):
        return False
    if not integers.ndim or (
        integers.shape[axis] % block if block else scale.size > 1 and scale.size != integers.shape[axis]
    ):
        return False
    axis = axis if block or scale.size > 1 else 0
    values = numerics.dequantize(integers, numerics.along(scale, axis, integers.ndim, block))
    redirect(node.outputs[0], gs.Constant(node.outputs[0].name, values))
    return True


def without_quantizers(source: Model) -> Model:
    """A copy in which each symmetric Q/DQ pair clips and does not round."""
    model = source.copy()
    builder = Builder(model)
    limits = {each.dtype: each for each in numerics.QUANTIZED.values()}
    for node in model.nodes():
        maker = producer(node.inputs[0]) if node.kind == "DequantizeLinear" else None
        scale = node.constant(1) if maker and maker.kind == "QuantizeLinear" else None
        if ROUNDING_MARK in dict(node.metadata):
            node.op = "Identity"
        elif (
            maker
            and scale is not None
            and scale.size == 1
            and scale == maker.constant(1)
            and (to := limits.get(node.inputs[0].dtype))
        ):
            ends = [
                builder.constant("limit", np.asarray(scale.item() * end, scale.dtype)) for end in (to.least, to.limit)
            ]
            node.op, node.attrs, node.inputs = "Clip", {}, [maker.inputs[0], *ends]
    model.graph.cleanup()
    return model
