"""The table of exact rewrites, one row for each construct."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtamp.graph.model import Node
from trtamp.rewrites import (
    arithmetic,
    attention,
    fourier,
    function_bodies,
    high_rank,
    integers,
    masked,
    norms,
    packed_weights,
    recurrent,
    resize,
    rotary,
    runtime_attention,
    runtime_layers,
    sampling,
    scatter,
    sequences,
    top_k,
    windows,
)
from trtamp.rewrites.expressions import Value

OPSET = 20
"""The least opset in which rewrites are written. Every TensorRT that trtamp builds for has it."""
_RUNTIME = "com.microsoft."


@dataclass(frozen=True)
class Parser:
    """What the target's ONNX parser has."""

    is_old: bool = False
    """It is from before TensorRT 10.15, and is taken to have only what 10.3 has."""
    has_plugins: bool = False
    """It is known to have NVIDIA's own plugins."""


def _always(node: Node) -> bool:
    return True


def _never(node: Node) -> bool:
    return False


@dataclass(frozen=True)
class Row:
    kinds: str
    rewrite: Callable[..., Value | Sequence[Value | None] | None]
    """Takes an `Ops`, the node's inputs, and its attributes in lower case. Returns its outputs."""
    needed: Callable[[Node], bool] = _always
    needed_if_old: Callable[[Node], bool] = _never
    plugin_serves: Callable[[Node], bool] = _never
    only_in_bodies: bool = False
    mistranslated: bool = False
    """TensorRT may build the node into something else, so it is replaced even in a graph that has its types."""
    opset: int = OPSET
    """The one that gives its best form."""

    def applies(self, node: Node, parser: Parser) -> bool:
        if parser.has_plugins and self.plugin_serves(node):
            return False
        return self.needed(node) or (parser.is_old and self.needed_if_old(node))


def _runtime(names: str) -> str:
    return " ".join(_RUNTIME + name for name in names.split())


def _has_statistics(node: Node) -> bool:
    return any(each.name for each in node.outputs[1:])


def _has_a_newer_attribute(node: Node) -> bool:
    """The parser passes over those that it does not know."""
    return node.attrs.get("mode", "DCR") != "DCR" or not node.attrs.keys().isdisjoint(("alpha", "beta", "epsilon"))


def _has_one_group(node: Node) -> bool:
    return node.attrs.get("num_groups") == 1


ROWS = (
    # TensorRT builds these into an engine with other answers.
    Row("GroupNormalization", norms.group_norm, _has_one_group, _always, mistranslated=True),
    Row("Attention", attention.attention, attention.is_beyond_the_kernel, _always, mistranslated=True),
    Row(
        "SpaceToDepth HammingWindow MeanVarianceNormalization",
        function_bodies.function_body,
        _has_a_newer_attribute,
        mistranslated=True,
    ),
    # ONNX Runtime's operators.
    Row(_runtime("Attention"), runtime_attention.packed_attention),
    Row(_runtime("MultiHeadAttention"), runtime_attention.multi_head_attention),
    Row(_runtime("GroupQueryAttention"), runtime_attention.group_query_attention),
    Row(_runtime("RotaryEmbedding"), rotary.runtime_rotary_embedding),
    Row(_runtime("SkipLayerNormalization"), norms.skip_layer_norm),
    Row(_runtime("SkipSimplifiedLayerNormalization"), norms.skip_root_mean_square),
    Row(_runtime("EmbedLayerNormalization"), norms.embed_layer_norm),
    Row("SimplifiedLayerNormalization", norms.root_mean_square),
    Row(_runtime("Gelu BiasGelu"), runtime_layers.gelu),
    Row(_runtime("FastGelu"), runtime_layers.fast_gelu),
    Row(_runtime("QuickGelu"), runtime_layers.quick_gelu),
    Row(_runtime("FusedConv"), runtime_layers.fused_conv),
    Row(_runtime("FusedGemm"), runtime_layers.fused_gemm),
    Row(_runtime("FusedMatMul TransposeMatMul"), runtime_layers.fused_matmul),
    Row(_runtime("MatMulNBits"), packed_weights.matmul_n_bits, opset=21),
    Row(_runtime("GatherBlockQuantized"), packed_weights.gather_block_quantized, opset=21),
    # Values whose number or kind TensorRT cannot hold.
    Row("Loop", sequences.loop, sequences.needs_a_plainer_loop),
    Row("SequenceAt", sequences.sequence_at),
    Row("SequenceLength", sequences.sequence_length),
    Row("ConcatFromSequence", sequences.concat_from_sequence),
    Row("OptionalHasElement", sequences.optional_has_element),
    Row("OptionalGetElement", sequences.optional_get_element),
    Row(
        "ScatterND",
        masked.masked_assignment,
        masked.assigns_through_a_mask,
        plugin_serves=lambda node: not scatter.reduces(node),
    ),
    Row(
        "ReduceSum ReduceMean ReduceMax ReduceMin",
        masked.masked_reduction,
        masked.reduces_picked_elements,
        plugin_serves=_always,
    ),
    Row("Compress", masked.compress),
    Row("Reshape Flatten Squeeze Shape", high_rank.from_high_rank, high_rank.leaves_a_high_rank),
    Row(" ".join(("Cast", *integers.ARITHMETIC)), integers.in_int64, integers.reads_a_foreign_integer),
    # Settings that its layers lack.
    Row("ScatterElements", scatter.scatter_elements, scatter.has_more_updates_than_places),
    Row("ScatterElements", scatter.scatter_elements, scatter.reduces, plugin_serves=_always),
    Row("ScatterND", scatter.scatter_nd, scatter.reduces),
    Row("TensorScatter", scatter.tensor_scatter, scatter.is_an_unusual_cache, _always),
    Row("TopK", top_k.top_k, top_k.may_ask_for_too_many),
    Row("Resize", resize.resize, resize.is_beyond_the_layer),
    Row("MaxPool", windows.max_pool, windows.is_beyond_the_pooling_layer),
    Row("AveragePool", windows.average_pool, windows.is_beyond_the_pooling_layer),
    Row("LpPool", windows.lp_pool, windows.is_beyond_the_pooling_layer),
    Row("GlobalLpPool", windows.global_lp_pool, windows.is_beyond_the_pooling_layer),
    Row("ConvTranspose", windows.conv_transpose, windows.is_strided_and_dilated),
    Row("LSTM GRU RNN", recurrent.recurrent, recurrent.has_refused_settings),
    Row("LSTM GRU RNN", recurrent.last_state_from_steps, recurrent.has_unread_steps, only_in_bodies=True),
    Row("LayerNormalization", norms.layer_norm_with_statistics, _has_statistics),
    Row("LRN", norms.local_response_norm, norms.has_an_unusual_window),
    Row("STFT", fourier.stft, fourier.is_beyond_a_convolution, _always),
    Row("Einsum", arithmetic.einsum, arithmetic.has_capitals, arithmetic.has_an_ellipsis),
    Row("Mod", arithmetic.floored_remainder, arithmetic.is_a_floored_remainder),
    Row("MatMul", arithmetic.vector_matmul, arithmetic.multiplies_a_stack_by_a_vector),
    Row("MatMul", integers.integer_matmul, integers.has_integer_operands),
    Row("Gemm", function_bodies.function_body, function_bodies.is_a_linear_layer),
    Row("Range Celu", arithmetic.in_fp32, arithmetic.has_a_narrow_float),
    Row("Clip Mod ReduceMax ReduceMin", integers.in_int32, integers.has_small_operands),
    Row("QuantizeLinear", integers.quantize, integers.gives_an_asymmetric_output),
    Row("DequantizeLinear", integers.dequantize, integers.reads_an_asymmetric_input),
    # Operators that it lacks, or has only as plugins.
    Row("DeformConv", sampling.deform_conv),
    Row("RoiAlign", sampling.roi_align, plugin_serves=_always),
    Row("AffineGrid", sampling.affine_grid),
    Row("Col2Im", windows.col2im),
    Row("MaxUnpool", scatter.max_unpool),
    Row("DFT", fourier.dft),
    Row("BitShift", integers.bit_shift),
    Row("BitwiseAnd BitwiseOr BitwiseXor", integers.bitwise),
    Row("BitwiseNot", integers.bitwise_not),
    Row("CumProd", arithmetic.cumulative_product),
    Row("Det", arithmetic.determinant),
    Row("Log1p", arithmetic.log1p),
    Row("Expm1", arithmetic.expm1),
    Row(
        "Bernoulli CenterCropPad NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss SwiGLU GeGLU "
        "LogCumSumExp GroupedMatMul CausalConvWithState LinearAttention Pack Unpack",
        function_bodies.function_body,
    ),
    # Newer than TensorRT 10.3.
    Row("RMSNormalization", norms.root_mean_square, _never, _always),
    Row("RotaryEmbedding", rotary.rotary_embedding, _never, _always),
    Row("Swish BlackmanWindow HammingWindow HannWindow", function_bodies.function_body, _never, _always),
)

_BY_KIND: dict[str, list[Row]] = {}
for _row in ROWS:
    for _kind in _row.kinds.split():
        _BY_KIND.setdefault(_kind, []).append(_row)


def row_for(node: Node, parser: Parser, in_a_body: bool = False) -> Row | None:
    rows = (row for row in _BY_KIND.get(node.kind, ()) if in_a_body or not row.only_in_bodies)
    return next((row for row in rows if row.applies(node, parser)), None)
