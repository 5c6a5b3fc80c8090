"""The rewrites that run before every compile."""

from __future__ import annotations

from collections.abc import Container

from trtamp.graph.census import has_quantizers
from trtamp.graph.inference import infer_types
from trtamp.graph.model import Model
from trtamp.passes.attention import move_key_scales
from trtamp.passes.batch_norm import fold_batch_norms
from trtamp.passes.batch_norm_forward import fold_batch_norms_forward
from trtamp.passes.constants import fold_constants
from trtamp.passes.einsum import einsums_to_matmuls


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
