"""What `compare` and `debug` start from: a source, a candidate in any of its forms, and the data."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtamp.artifacts.manifest import ENGINE, MANIFEST, MODEL, Manifest
from trtamp.data.batch_layout import Feed
from trtamp.data.decoding import Decoding
from trtamp.data.profiles import shape_values
from trtamp.data.readers.polygraphy_json import read_saved_outputs
from trtamp.data.samples import Data, Samples
from trtamp.errors import InputError, MachineError, listed
from trtamp.files import PathLike, Scratch
from trtamp.graph.exporter import save_model
from trtamp.graph.load import ModelSource, load_model
from trtamp.graph.model import Model
from trtamp.graph.subgraph import cut_at
from trtamp.graph.type_counts import narrowest_type
from trtamp.lowering.lower import fit_for_tensorrt
from trtamp.progress import Progress
from trtamp.reporting.result import Result
from trtamp.runtime.builder import BuildJob, build_engine
from trtamp.runtime.plugin_library import plugin_paths
from trtamp.runtime.targets import choose_target, has_gpu
from trtamp.serving.engine_check import open_built
from trtamp.verification.emulate import simulated_outputs
from trtamp.verification.input_probe import InputProbe
from trtamp.verification.saved_outputs import batch_by_batch
from trtamp.verification.tolerance import Tolerance, ToleranceSpec, parse_tolerance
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
    plugins: list[str]
    progress: Progress
    notes: list[str] = field(default_factory=list)

    @property
    def tolerance(self) -> Tolerance:
        return self.verifier.tolerance

    @contextmanager
    def engine(self, wanted: bool) -> Iterator[Engine | None]:
        """The candidate's own engine, or one built from its graph. None, with a note, where none can run here."""
        from trtamp.serving.engine import Engine

        side, scratch, opened = self.candidate, Scratch(), None
        try:
            if side.engine and (side.model is None or (wanted and has_gpu())):
                opened = Engine(side.engine, contexts=1, plugin_libraries=self.plugins)
            elif side.model and wanted and has_gpu():
                opened = self.built(side.model, scratch)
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

    def built(self, typed: Model, scratch: Scratch) -> Engine:
        """For the shapes of the data."""
        inputs, model = InputProbe(self.source), typed.copy()
        fit_for_tensorrt(model, plugins=False)
        profiles = inputs.profiles([], self.samples.shapes, self.samples)
        job = BuildJob(choose_target(None, ()), profiles, shape_values(self.source, [self.samples]), self.plugins)
        save_model(model, scratch.path / MODEL)
        with self.progress.stage("build") as advance:
            build_engine(model, scratch.path / MODEL, scratch.path / ENGINE, job, advance)
        return open_built(scratch.path / ENGINE, self.plugins)


def open_pair(
    source: ModelSource,
    candidate: CandidateSource,
    data: Data,
    samples: int | None,
    decoding: Decoding,
    labels: Any,
    tolerance: ToleranceSpec,
    ort_libraries: Sequence[PathLike],
    plugin_libraries: Sequence[PathLike],
    progress: Progress,
) -> ModelPair:
    with progress.stage("load"):
        first, second = Artifact.open(source, ort_libraries), Artifact.open(candidate, ort_libraries)
    model, notes = first.model or second.model, []
    if model is None or (first.engine and not first.model):
        raise InputError("SOURCE is the FP32 ONNX model, or Polygraphy's saved outputs with an ONNX file as CANDIDATE.")
    if manifest := first.model and second.manifest:
        if manifest.source.sha256 != model.digest:
            notes.append(f"The candidate was compiled from {manifest.source.name!r}, which is not this source.")
        elif list(manifest.outputs) != [each.name for each in model.outputs]:
            cut_at(model, list(manifest.outputs))
    if second.model:
        _narrow_inputs(model, second.model)
    inputs = InputProbe(model, decoding)
    with progress.stage("read data"):
        read = inputs.tried(inputs.read(data, samples))
    names = list(first.saved[0]) if first.saved else simulated_outputs(model)
    limits = parse_tolerance(tolerance, narrowest_type(second.model) if second.model else "int8", names)
    verifier = Verifier(
        model,
        read,
        "given",
        limits,
        inputs.labels(labels, read, samples is not None, limits),
        progress,
        "simulate",
        batch_by_batch(first.saved, read) if first.saved else None,
    )
    return ModelPair(model, second, read, verifier, plugin_paths(plugin_libraries), progress, notes)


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
