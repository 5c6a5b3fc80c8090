"""The rewrites that run before every compile."""

from __future__ import annotations

from collections.abc import Collection, Container

from trtamp.errors import InputError
from trtamp.graph.model import Model
from trtamp.graph.plugin_ops import expand_plugin_nodes
from trtamp.graph.shape_inference import infer_types
from trtamp.graph.type_counts import has_quantizers
from trtamp.numerics import QUANTIZED
from trtamp.passes.attention import move_key_scales
from trtamp.passes.batch_norm import fold_batch_norms
from trtamp.passes.batch_norm_forward import fold_batch_norms_forward
from trtamp.passes.einsum import einsums_to_matmuls
from trtamp.passes.fold_constants import fold_constants
from trtamp.passes.integer_ops import rewrite_integer_operators
from trtamp.passes.opset import convert_opset
from trtamp.passes.qdq_repair import repair_quantizers, standardise_quantizers

_OLDEST_OPSET = 13
# 16-bit scales came in 19, and BF16 Conv and pooling in 22.
_OPSET_FOR = {"int8": 19, "fp8": 19, "int4": 21, "bf16": 22}
_NEWEST_SIMULATED_QUANTIZERS = 25


def prepare_graph(
    source: Model, types: Collection[str], spare: Container[str] = (), newest: int | None = None, plugins: bool = False
) -> tuple[Model, list[str]]:
    """A cleaned copy in an opset that has `types`, and notes on what could not be done."""
    wanted = max(source.opset, _OLDEST_OPSET, *(_OPSET_FOR.get(kind, 0) for kind in types))
    newest = newest or (wanted if QUANTIZED.keys().isdisjoint(types) else _NEWEST_SIMULATED_QUANTIZERS)
    # INT8 can make do with FP32 scales, and BF16 with fewer operators.
    needed = max([0, *({"int8": _OLDEST_OPSET, "fp8": 19, "int4": 21}.get(kind, 0) for kind in types)])
    if needed > newest:
        raise InputError(f"That precision needs opset {needed}, and the target takes up to {newest}. Choose another.")
    model = source.copy()
    standardise_quantizers(model)
    if not plugins:
        expand_plugin_nodes(model)
    clean_up(model, spare)
    notes: list[str] = []
    for opset in (min(wanted, newest), max(min(source.opset, newest), _OLDEST_OPSET)):
        try:
            converted = convert_opset(model, opset)
        except InputError as error:
            if opset < source.opset or max(source.opset, _OLDEST_OPSET * (opset > _OLDEST_OPSET)) < needed:
                raise
            notes = notes or [f"{error} Until then, some layers or scales stay in FP32."]
        else:
            if converted is not model:
                clean_up(model := converted, spare)
            break
    if has_quantizers(model):
        rewrite_integer_operators(model)
        clean_up(model, spare)
    if has_quantizers(model) and (moved := repair_quantizers(model)):
        notes.append(
            f"TensorRT takes no zero points, so {moved} of the model's quantizers now have additions around them. "
            "Compiling the FP32 model gives an engine with fewer layers."
        )
    return model, notes


def clean_up(model: Model, spare: Container[str] = ()) -> None:
    """A BatchNormalization or Einsum that is named in `spare` stays."""
    model.graph.cleanup()
    _drop_unread_outputs(model)
    if fold_constants(model):
        infer_types(model)
    fold_batch_norms(model, spare)
    if not has_quantizers(model):  # its scales are for the tensors as they are
        fold_batch_norms_forward(model, spare, for_narrow_types=True)
        move_key_scales(model)
        einsums_to_matmuls(model, spare)


def _drop_unread_outputs(model: Model) -> None:
    """TensorRT refuses these operators' optional outputs, which exporters declare whether or not they are read."""
    exported = model.exported()
    for node in (node for node in model.nodes() if node.kind in ("LayerNormalization", "MaxPool")):
        while len(node.outputs) > 1 and not (node.outputs[-1].outputs or node.outputs[-1].name in exported):
            node.outputs.pop()
