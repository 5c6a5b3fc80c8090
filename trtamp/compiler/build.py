"""`trtamp.build`, and what it shares with `trtamp.compile`."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata

from trtamp import __version__
from trtamp.artifacts.manifest import ENGINE, MODEL, EngineInfo, Manifest, Source, TensorInfo
from trtamp.artifacts.shapes import Profile
from trtamp.compiler.plugins import Plugins
from trtamp.data.decoding import Decoding
from trtamp.data.profiles import ShapeSpecs, parse_profiles, require_profiles, separate_dimensions, shape_values
from trtamp.data.samples import Data
from trtamp.errors import BuildError, TrtampError
from trtamp.files import PathLike, Scratch, input_files
from trtamp.graph.exporter import save_model
from trtamp.graph.load import ModelSource, load_model, source_name
from trtamp.graph.model import Model, Variable
from trtamp.graph.plugin_ops import plugin_nodes
from trtamp.graph.type_counts import type_of
from trtamp.lowering.lower import fit_for_tensorrt
from trtamp.progress import Progress
from trtamp.reporting.result import Result, check_destination, failed_folder, seal
from trtamp.runtime.build_settings import BuildSettings
from trtamp.runtime.builder import BuildJob, build_engine
from trtamp.runtime.plugin_library import plugin_paths
from trtamp.runtime.targets import choose_target, parse_gpus
from trtamp.verification.input_probe import InputProbe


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
        inputs = InputProbe(typed, Decoding(preprocess, tokenizer))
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
        inputs={each.name: tensor_info(each) for each in typed.inputs},
        outputs={each.name: tensor_info(each) for each in typed.outputs},
        profiles=tuple(profiles),
        node_types=Counter(map(type_of, typed.nodes())),
        engine=engine,
        seconds=progress.seconds,
    )


def tensor_info(variable: Variable) -> TensorInfo:
    return TensorInfo(dtype=str(variable.dtype), shape=variable.shape)


def library_versions() -> dict[str, str]:
    import onnxruntime  # its distribution goes by several names

    others = {name: metadata.version(name) for name in ("numpy", "onnx", "onnx-graphsurgeon", "polygraphy")}
    return {"trtamp": __version__, **others, "onnxruntime": onnxruntime.__version__}
