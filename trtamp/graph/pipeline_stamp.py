"""A model carries its pipeline in its metadata, so that whatever reads data for it or judges it can know."""

from __future__ import annotations

from pydantic import ValidationError

from trtamp.artifacts.pipeline import Pipeline
from trtamp.errors import InputError
from trtamp.graph.model import Model

_KEY = "trtamp.pipeline"


def pipeline_of(model: Model) -> Pipeline | None:
    text = model.metadata.get(_KEY)
    try:
        return None if text is None else Pipeline.model_validate_json(text)
    except ValidationError as error:
        raise InputError(f"The model's metadata {_KEY!r} is damaged. Compile it again from its source.") from error


def stamp_pipeline(model: Model, pipeline: Pipeline) -> None:
    model.set_metadata(_KEY, pipeline.model_dump_json())


def inner_scores_of(model: Model) -> list[str]:
    """The scores that its last steps choose among, unless they are outputs too."""
    pipeline, outputs = pipeline_of(model), {each.name for each in model.outputs}
    return [name for name in (pipeline.inner_scores if pipeline else ()) if name not in outputs]


def with_inner_scores(source: Model) -> Model:
    """The model with the scores that its last steps choose among as further outputs."""
    if not (names := inner_scores_of(source)):
        return source
    model = source.copy()
    tensors = model.tensors()
    model.graph.outputs = [*model.outputs, *(tensors[name] for name in names if name in tensors)]
    return model
