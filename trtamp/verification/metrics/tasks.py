"""Chooses the metrics for a model's outputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from trtamp.errors import InputError, listed
from trtamp.graph.kv_cache import find_cache
from trtamp.graph.pipeline_stamp import pipeline_of
from trtamp.verification.metrics.base import Metric
from trtamp.verification.metrics.classification import Classes
from trtamp.verification.metrics.detection import Detections
from trtamp.verification.metrics.embedding import Embeddings
from trtamp.verification.metrics.keypoints import Keypoints
from trtamp.verification.metrics.language import Language
from trtamp.verification.metrics.multilabel import Mask, Multilabel
from trtamp.verification.metrics.ranking import MapRanks, Ranks
from trtamp.verification.metrics.relevance import Relevance
from trtamp.verification.metrics.segmentation import ClassMap, Segmentation
from trtamp.verification.metrics.sequence import Sequences
from trtamp.verification.metrics.tensor import TensorMetric
from trtamp.verification.survey import Survey

METRICS: tuple[type[Metric], ...] = (
    Ranks,
    MapRanks,
    Detections,
    Language,
    Keypoints,
    Classes,
    Sequences,
    Segmentation,
    ClassMap,
    Mask,
    Multilabel,
    Relevance,
    Embeddings,
)
"""Where an output's kind is in doubt, each that fits applies."""
_EXCLUSIVE = (Ranks, MapRanks, Detections, Language, Keypoints)
"""No later metric applies to the outputs of one of these."""

TASKS = (*dict.fromkeys(each.task for each in METRICS), TensorMetric.task)


def find_metrics(survey: Survey, told: Mapping[str | None, str]) -> list[Metric]:
    """`told` has the user's task for some outputs; under None, for every output that can be read so."""
    found: list[Metric] = []
    if (pipeline := pipeline_of(survey.source)) and None not in told:
        last = {step.gives[0]: step.task for step in pipeline.steps}
        told = {**{name: task for name, task in last.items() if task and name in survey.names}, **told}
    free = [name for name in survey.names if name not in told]
    for task in dict.fromkeys(told.values()):
        named = [name for name in survey.names if told.get(name) == task]
        names = [*named, *free] if told.get(None) == task or task == Detections.task else named
        own = _fitting([kind for kind in METRICS if kind.task == task], survey, names, True)
        taken = set(names) if task == TensorMetric.task else {name for each in own for name in each.outputs}
        if not taken or not taken.issuperset(named):
            shapes = (f"{name}: {list(survey.examples[0].reference[name].shape)}" for name in named or names)
            raise InputError(f"--task {task} does not fit the outputs {listed(shapes)}. Choose another, or drop it.")
        found += own
        free = [name for name in free if name not in taken]
    # A prefill's logits come from the very keys and values that it stores, so they judge its cache too.
    cache = {each.present for each in find_cache(survey.source)}.intersection(free)
    found += _fitting(METRICS, survey, [name for name in free if name not in cache], False)
    if not any(isinstance(each, Language) for each in found):
        found, cache = found + _fitting(METRICS, survey, [name for name in free if name in cache], False), set()
    unordered = {name for each in found for name in each.unordered}
    floors = TensorMetric.find(survey, [name for name in survey.names if name not in unordered], False)
    for each in floors:
        own = [other for other in found if each.outputs[0] in other.outputs]
        each.is_backstop, each.has_floors = any(other.certain for other in own), each.outputs[0] not in cache
        each.is_relative = any(other.is_relative for other in own)
        is_sparse = any(other.has_sparse_evidence for other in own)  # most channels would be all background
        each.checks_channels = each.has_floors and not (is_sparse or any(other.has_one_unit for other in own))
    return [*floors, *found]


def _fitting(kinds: Iterable[type[Metric]], survey: Survey, names: Sequence[str], told: bool) -> list[Metric]:
    found: list[Metric] = []
    for kind in kinds:
        own = list(kind.find(survey, names, told))
        found += own
        names = [name for name in names if not (kind in _EXCLUSIVE and any(name in each.outputs for each in own))]
    return found
