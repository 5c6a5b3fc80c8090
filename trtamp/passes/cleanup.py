"""The rewrites that run before every compile."""

from __future__ import annotations

from collections.abc import Container

from trtamp.graph.inference import infer_types
from trtamp.graph.model import Model
from trtamp.passes.batch_norm import fold_batch_norms
from trtamp.passes.constants import fold_constants


def clean_up(model: Model, spare: Container[str] = ()) -> None:
    """Drop dead nodes, and fold constants and each BatchNormalization that is not named in `spare`."""
    model.graph.cleanup()
    if fold_constants(model):
        infer_types(model)
    fold_batch_norms(model, spare)
