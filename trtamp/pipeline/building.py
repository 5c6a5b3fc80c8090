"""`trtamp.build`, and what it shares with `trtamp.compile`."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from trtamp.data.decoding import Decoding
from trtamp.data.profiles import ShapeSpecs, parse_profiles, separate_dimensions
from trtamp.data.samples import Data
from trtamp.errors import BuildError, InputError, TrtampError
from trtamp.files import PathLike, Scratch
from trtamp.graph.census import type_of
from trtamp.graph.exporter import save_model
from trtamp.graph.loading import ModelSource, load_model
from trtamp.graph.model import Model
from trtamp.graph.plugin_ops import plugin_nodes
from trtamp.lowering.lower import fit_for_tensorrt
from trtamp.pipeline.plugging import Plugins
from trtamp.pipeline.preparing import Inputs, input_files, require_profiles, shape_values, source_name
from trtamp.plan import Profile
from trtamp.progress import Progress
from trtamp.reporting.folder import ENGINE, MODEL, Result, check_destination, failed_folder, seal
from trtamp.reporting.manifest import Manifest, Source, TensorInfo, library_versions
from trtamp.runtime.building import BuildJob, EngineInfo, build_engine
from trtamp.runtime.settings import BuildSettings
from trtamp.runtime.targets import choose_target, parse_gpus


def build(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    shapes: ShapeSpecs = (),
    data: Data | None = None,
    samples: int | None = None,
    preprocess: str | None = None,
    tokenizer: PathLike | None = None,
    backend: str | None = None,
    gpu: str | Iterable[str] | None = None,
    workspace: int | str | None = None,
    timing_cache: PathLike | None = None,
    version_compatible: bool = False,
    hardware_compatible: bool = False,
    plugins: bool = False,
    include: PathLike | None = None,
    plugin_libraries: Sequence[PathLike] = (),
    progress: bool | Progress = False,
) -> Result:
    """Build an engine from a graph that already has its types. Nothing is verified; `data` only shows the shapes."""
    stages = Progress.of(progress)
    files = input_files(model, data, *plugin_libraries)
    if output is not None:
        check_destination(output, files)

    def run() -> Result:
        settings = BuildSettings.of(workspace, timing_cache, version_compatible, hardware_compatible)
        target = choose_target(backend, parse_gpus(gpu), settings)
        with stages.stage("load"):
            typed = load_model(model)
        own = Plugins(plugins, include, target, backend, stages)
        fit_for_tensorrt(typed, own.kept)
        inputs = Inputs(typed, Decoding(preprocess, tokenizer))
        seen = None if data is None else inputs.tried(inputs.read(data, samples))
        profiles = inputs.profiles(parse_profiles(shapes, typed.inputs), seen.shapes if seen else {}, seen)
        require_profiles(typed, profiles)
        separate_dimensions(typed.inputs, profiles, seen.feed_shapes if seen else ())
        scratch = Scratch()
        libraries = [*plugin_paths(plugin_libraries), *(own.place_in(scratch.path) if plugin_nodes(typed) else ())]
        job = BuildJob(target, profiles, shape_values(typed, [seen] if seen else []), libraries)
        save_model(typed, scratch.path / MODEL)
        try:
            with stages.stage("build") as advance:
                engine = build_engine(typed, scratch.path / MODEL, scratch.path / ENGINE, job, advance)
        except BuildError as error:
            error.result = seal(
                scratch, describe(model, typed, typed, profiles, None, error, stages), None, None, files
            )
            raise
        return seal(
            scratch,
            describe(model, typed, typed, profiles, engine, None, stages).replace(notes=(*own.notes, *target.notes)),
            None,
            None,
            files,
        )

    return deliver(run, output)


def deliver(make: Callable[[], Result], output: PathLike | None) -> Result:
    """Save the result to `output`. A failed one goes beside it, and leaves it untouched."""
    try:
        result = make()
    except TrtampError as error:
        if output is not None and error.result is not None:
            with contextlib.suppress(TrtampError):  # the first error is the one to report
                error.add_note(f"The report and the ONNX file are in '{error.result.save(failed_folder(output))}'.")
        raise
    if output is not None:
        result.save(output)
    return result


def plugin_paths(libraries: Iterable[PathLike]) -> list[str]:
    paths = list(map(os.path.abspath, libraries))
    if missing := [path for path in paths if not os.path.isfile(path)]:
        raise InputError(f"The plugin library '{missing[0]}' does not exist. Check the path.")
    return paths


def describe(
    origin: ModelSource,
    source: Model,
    typed: Model,
    profiles: Sequence[Profile],
    engine: EngineInfo | None,
    failure: Exception | None,
    progress: Progress,
) -> Manifest:
    return Manifest(
        failure=None if failure is None else str(failure),
        source=Source(name=source_name(origin), sha256=source.digest, weight_bytes=source.weight_bytes()),
        versions=library_versions(),
        inputs={each.name: TensorInfo.of(each) for each in typed.inputs},
        outputs={each.name: TensorInfo.of(each) for each in typed.outputs},
        profiles=tuple(profiles),
        node_types=Counter(map(type_of, typed.nodes())),
        engine=engine,
        seconds=progress.seconds,
    )
