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


def clean_up(model: Model, spare: Container[str] = ()) -> None:
    """A BatchNormalization that is named in `spare` is not folded."""
    model.graph.cleanup()
    if fold_constants(model):
        infer_types(model)
    fold_batch_norms(model, spare)
    if not has_quantizers(model):  # its scales are for the tensors as they are
        fold_batch_norms_forward(model, spare, for_narrow_types=True)
        move_key_scales(model)
