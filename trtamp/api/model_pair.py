"""What `compare` and `debug` start from: a source, a candidate in any of its forms, and the data."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trtamp.artifacts.manifest import MANIFEST, MODEL, Manifest
from trtamp.compiler.build import Built, save_and_build
from trtamp.compiler.plugins import Plugins
from trtamp.data.batch_layout import Feed
from trtamp.data.profiles import shape_values
from trtamp.data.readers.polygraphy_json import read_saved_outputs
from trtamp.data.samples import Samples
from trtamp.errors import InputError, MachineError, listed
from trtamp.files import PathLike
from trtamp.graph.load import ModelSource, load_model
from trtamp.graph.model import Model
from trtamp.graph.pipeline_stamp import pipeline_of, with_inner_scores
from trtamp.graph.subgraph import cut_at
from trtamp.graph.type_counts import narrowest_type
from trtamp.lowering.lower import fit_for_tensorrt
from trtamp.options import CompareOptions
from trtamp.pipeline.assembly import with_pipeline
from trtamp.progress import Progress
from trtamp.reporting.result import Result
from trtamp.runtime.builder import BuildJob
from trtamp.runtime.plugin_library import plugin_paths
from trtamp.runtime.targets import choose_target, has_gpu
from trtamp.torch_export import ModelOrModule, as_onnx
from trtamp.verification.emulate import simulated_outputs
from trtamp.verification.input_probe import InputProbe
from trtamp.verification.reference import Reference
from trtamp.verification.saved_outputs import batch_by_batch
from trtamp.verification.tolerance import Tolerance, parse_tolerance
from trtamp.verification.verifier import Verifier

if TYPE_CHECKING:
    from trtamp.serving.engine import Engine

CandidateSource = ModelSource | Result
_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


@dataclass(frozen=True)
class Artifact:
    """One of the two things compared, in the forms that it has."""

    model: Model | None = None
    engine: Path | None = None
    saved: list[Feed] | None = None
    manifest: Manifest | None = None

    @classmethod
    def open(cls, given: CandidateSource, libraries: Sequence[PathLike]) -> Artifact:
        given = given.folder if isinstance(given, Result) else given
        path = Path(given) if isinstance(given, str | os.PathLike) else None
        if path and (path.name == MANIFEST or (path / MANIFEST).is_file()):
            folder = path if path.is_dir() else path.parent
            manifest = Manifest.load(folder / MANIFEST)
            return cls(load_model(folder / MODEL, libraries), folder if manifest.engine else None, None, manifest)
        if path and path.suffix.lower() in _ENGINE_SUFFIXES:
            return cls(engine=path)
        if path and (path.suffix.lower() == ".json" or path.is_dir()):
            return cls(saved=next(iter(read_saved_outputs(path).values())))
        return cls(load_model(given, libraries))


@dataclass(frozen=True)
class ModelPair:
    source: Model
    candidate: Artifact
    samples: Samples
    verifier: Verifier
    plugins: Plugins
    progress: Progress
    notes: list[str]

    @property
    def tolerance(self) -> Tolerance:
        return self.verifier.tolerance

    @contextmanager
    def engine(self, wanted: bool) -> Iterator[Engine | None]:
        """The candidate's own engine, or one built from its graph. None, with a note, where none can run here."""
        from trtamp.serving.engine import Engine

        side, opened = self.candidate, None
        try:
            if side.engine and (side.model is None or (wanted and has_gpu())):
                opened = Engine(side.engine, contexts=1, plugin_libraries=self.plugins.given)
            elif side.model and wanted and has_gpu():
                opened = self.built(side.model).open()
            elif side.model and wanted:
                self.notes.append("There is no GPU, so no engine was run. The errors are those of rounding alone.")
        except MachineError as error:
            if side.model is None:
                error.add_note("With no GPU, give its ONNX file or its output folder, which is simulated.")
                raise
            self.notes.append(f"No engine was run. {error}")
        try:
            yield opened
        finally:
            if opened:
                opened.close()

    def built(self, typed: Model) -> Built:
        """For the shapes of the data."""
        inputs, model = InputProbe(self.source), typed.copy()
        fit_for_tensorrt(model, plugins=False)
        profiles = inputs.profiles([], self.samples.shapes, self.samples)
        job = BuildJob(choose_target(None, ()), profiles, shape_values(self.source, [self.samples]))
        return save_and_build(model, job, self.plugins, self.progress)


def open_pair(
    source: ModelOrModule, candidate: CandidateSource, options: CompareOptions, progress: Progress
) -> ModelPair:
    source, options, _ = as_onnx(source, options, progress)
    if options.data is None:
        raise InputError("A comparison needs real inputs. Give --data.")
    with progress.stage("load"):
        first, second = (Artifact.open(each, options.ort_libraries) for each in (source, candidate))
    model, notes = first.model or second.model, []
    if model is None or (first.engine and not first.model):
        raise InputError("SOURCE is the FP32 ONNX model, or Polygraphy's saved outputs with an ONNX file as CANDIDATE.")
    pipeline = pipeline_of(second.model) if second.model else None
    if pipeline and not pipeline_of(model):
        model = with_pipeline(model, pipeline)
    if manifest := first.model and second.manifest:
        if manifest.source.sha256 != model.digest:
            notes.append(f"The candidate was compiled from {manifest.source.name!r}, which is not this source.")
        elif list(manifest.outputs) != [each.name for each in model.outputs]:
            cut_at(model, list(manifest.outputs))
    if second.model:
        _narrow_inputs(model, second.model)
    inputs = InputProbe(model, options)
    with progress.stage("read data"):
        read = inputs.read(options.data, options.samples)
    names = list(first.saved[0]) if first.saved else simulated_outputs(with_inner_scores(model))
    limits = parse_tolerance(options, narrowest_type(second.model) if second.model else "int8", names)
    reference = Reference.kept(model, read, progress, batch_by_batch(first.saved, read) if first.saved else None)
    verifier = Verifier.of(
        reference, "given", limits, inputs.labels(options.labels, read, options.samples is not None, limits), "simulate"
    )
    return ModelPair(
        model, second, read, verifier, Plugins(tuple(plugin_paths(options.plugin_libraries))), progress, notes
    )


def _narrow_inputs(source: Model, candidate: Model) -> None:
    """The data must suit both, and many tools fix the batch size."""
    ours = {each.name: each for each in source.inputs}
    if unknown := [each.name for each in candidate.inputs if each.name not in ours]:
        raise InputError(
            f"The candidate has the input {listed(unknown)}, and the source has {listed(ours)}. Compare a model with "
            "one that was made from it."
        )
    for theirs in (each for each in candidate.inputs if each.shape is not None):
        own = ours[theirs.name]
        if own.shape is None:
            own.shape = list(theirs.shape)
        pairs = list(zip(own.shape, theirs.shape, strict=False))
        if len(own.shape) != len(theirs.shape) or any(a != b for a, b in pairs if type(a) is type(b) is int):
            raise InputError(
                f"The input {own.name!r} is {list(own.shape)} in the source and {list(theirs.shape)} in the candidate. "
                "Compare two models with the same layout."
            )
        own.shape = [b if isinstance(b, int) else a for a, b in pairs]
