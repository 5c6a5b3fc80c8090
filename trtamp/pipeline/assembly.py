"""Joins a source model and what the user wants around it, twice: as the reference, and as the engine will have it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trtamp.artifacts.pipeline import MOST_CANDIDATES, MOST_ROUNDS, Bounds, Pipeline
from trtamp.data.profiles import parse_profiles
from trtamp.data.samples import Samples
from trtamp.errors import InputError, ToleranceError, listed, one_line
from trtamp.graph.model import Model
from trtamp.graph.pipeline_stamp import pipeline_of, stamp_pipeline
from trtamp.graph.subgraph import cut_at
from trtamp.options import CompileOptions
from trtamp.pipeline.bounds import measure_need, with_headroom
from trtamp.pipeline.fitting import fit_step
from trtamp.pipeline.head_cut import raw_head
from trtamp.pipeline.own_nms import nms_nodes, with_standard_nms
from trtamp.pipeline.raw_input import at_the_datas_size, attach_raw_input, describe_raw_input
from trtamp.pipeline.request import Asked, parse_steps
from trtamp.pipeline.steps import attach_step
from trtamp.pipeline.writing import reach_least_opset
from trtamp.progress import Progress
from trtamp.rewrites.expressions import DeclinedError
from trtamp.verification.input_probe import InputProbe
from trtamp.verification.reference import Reference
from trtamp.verification.survey import Survey

_SURVEYED = 8


def with_pipeline(source: Model, pipeline: Pipeline, bounded: bool = False) -> Model:
    """A copy. Unless it is `bounded`, its NMS is ONNX's own, and exact for any input."""
    model, bounds = source.copy(), (pipeline.bounds or Bounds()) if bounded else None
    try:
        if list(pipeline.outputs) != [each.name for each in model.outputs]:
            cut_at(model, pipeline.outputs)
        if pipeline.replaces_nms:
            model = with_standard_nms(model, bounds)
        if pipeline.steps or model.opset < 7:
            reach_least_opset(model)
        if pipeline.raw_input:
            attach_raw_input(model, pipeline.raw_input)
        for step in pipeline.steps:
            attach_step(model, step, bounds)
    except InputError:
        raise
    except (DeclinedError, LookupError, ValueError, TypeError) as error:
        raise InputError(
            f"The pipeline does not fit the model: {one_line(error, 200)}. If it comes from an edited plan, compile "
            "without --plan."
        ) from error
    stamp_pipeline(model, pipeline)
    return _without_unused_domains(model)


def _without_unused_domains(model: Model) -> Model:
    """A plugin that was cut off or spelled out no longer keeps anything from being simulated."""
    nodes, imports = model.nodes(), model.header.opset_import
    used = {node.domain for node in nodes}
    for index in reversed([index for index, each in enumerate(imports) if each.domain and each.domain not in used]):
        del imports[index]
    return replace(model, opaque=model.opaque.intersection(node.kind for node in nodes))


@dataclass(frozen=True)
class Assembly:
    source: Model
    pipeline: Pipeline | None = None
    """None where nothing is added."""
    is_replayed: bool = False

    @classmethod
    def begin(cls, source: Model, options: CompileOptions, backend: str | None) -> Assembly:
        """With all that needs no data, so that its inputs are final."""
        asked, outputs = parse_steps(options.postprocess), [each.name for each in source.outputs]
        if (asked or options.raw_input) and pipeline_of(source):
            raise InputError("The model already has a pipeline that trtamp added. Compile its source instead.")
        if cuts := bool(nms_nodes(source) and any(each.kind == "nms" for each in asked)):
            outputs = raw_head(source)[0]
        replaces = backend == "rtx" and bool(nms_nodes(source)) and not cuts
        if not (asked or options.raw_input or replaces):
            return cls(source)
        raw = describe_raw_input(source, options.preprocess or "") if options.raw_input else None
        begun = cls(source, Pipeline(outputs=tuple(outputs), raw_input=raw, replaces_nms=replaces))
        if replaces:
            begun.for_the_engine()  # a refusal must not wait for the data
        return begun

    def reference(self) -> Model:
        return with_pipeline(self.source, self.pipeline) if self.pipeline else self.source

    def for_the_engine(self) -> Model:
        return with_pipeline(self.source, self.pipeline, bounded=True) if self.pipeline else self.source

    def fitted(self, options: CompileOptions, sets: Sequence[Samples]) -> Assembly:
        """With the steps, each fitted to what the model gives on a few of the samples, or else on made-up ones."""
        if self.pipeline is None or self.is_replayed:
            return self
        pipeline, asked = self.pipeline, parse_steps(options.postprocess)
        if pipeline.raw_input and sets:
            pipeline = pipeline.replace(raw_input=at_the_datas_size(pipeline.raw_input, self.reference(), sets))
        for each in asked:
            if each.kind == "nms" and nms_nodes(self.source):
                each = replace(each, settings=raw_head(self.source)[1] | each.settings)
            survey = _survey(with_pipeline(self.source, pipeline), each, options, sets)
            finished = [name for step in pipeline.steps if step.picks for name in step.gives]
            pipeline = pipeline.replace(steps=(*pipeline.steps, fit_step(each, survey, finished)))
        if pipeline.replaces_nms or any(each.kind == "nms" for each in asked):
            least = {key: each.settings[key] for each in asked for key in Bounds.model_fields if key in each.settings}
            pipeline = pipeline.replace(bounds=Bounds(**least))
        return replace(self, pipeline=pipeline)

    def sized(self, sets: Sequence[Samples], enforced: bool, progress: Progress) -> tuple[Assembly, list[str]]:
        """With an NMS that equals greedy NMS on all the data, and has room to spare; and notes on that."""
        if not (self.pipeline and (least := self.pipeline.bounds)):
            return self, []
        if not sets:
            return self, [] if self.is_replayed else ["With no data, it is not known whether the NMS is large enough."]
        need = measure_need(self.reference(), sets, progress)
        bounds = least if self.is_replayed else with_headroom(need, least)
        sized = replace(self, pipeline=self.pipeline.replace(bounds=bounds))
        if not need.exceeds(bounds):
            return sized, []
        if self.is_replayed:
            limit, advice = f"the plan has {bounds.candidates:,} and {bounds.rounds}", "Compile without --plan"
        else:
            limit = f"an engine has at most {MOST_CANDIDATES:,} and {MOST_ROUNDS}"
            advice = "Raise the threshold, as in --postprocess nms,score=0.25, or lower its max"
        text = f"To equal greedy NMS on this data takes {need}, and {limit}."
        # A source may use only the first of the boxes that its node selects. Its outputs show whether any is missed.
        if enforced and not self.pipeline.replaces_nms:
            raise ToleranceError(f"{text} {advice}.")
        return sized, [text]


def buildable_on_rtx(source: Model, sets: Sequence[Samples], progress: Progress) -> tuple[Model, list[str]]:
    """For a graph that is built as it is: with fixed shapes for any NMS of its own, and notes on that."""
    if not nms_nodes(source):
        return source, []
    pipeline = Pipeline(outputs=tuple(each.name for each in source.outputs), replaces_nms=True, bounds=Bounds())
    sized, notes = Assembly(source, pipeline).sized(sets, False, progress)
    return sized.for_the_engine(), notes


def _survey(model: Model, asked: Asked, options: CompileOptions, sets: Sequence[Samples]) -> Survey:
    if model.opaque:
        raise InputError(
            f"--postprocess {asked.kind} is fitted to what the model gives, and ONNX Runtime has no "
            f"{listed(sorted(model.opaque))}. Give --ort-library, or drop the step."
        )
    inputs = InputProbe(model)
    samples = sets[0] if sets else inputs.generate(parse_profiles(options.shapes, model.inputs))
    if samples is None:
        raise InputError(f"--postprocess {asked.kind} is fitted to what the model gives on some inputs. Give --data.")
    survey = Survey(model, [Reference.kept(model, samples.drawn(_SURVEYED), Progress())])
    if output := next((each for each in model.outputs if each.shape is None), None):
        raise InputError(f"--postprocess needs the number of axes of {output.name!r}. Export the model with its shape.")
    return survey
