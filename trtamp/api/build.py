"""`trtamp.build`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtamp.artifacts.shapes import Profile, size_ranges
from trtamp.compiler.build import parser_of, save_and_build
from trtamp.compiler.describe import describe
from trtamp.compiler.folder_build import build_folder
from trtamp.compiler.handover import build_request
from trtamp.compiler.plugins import find_plugins
from trtamp.compiler.refusals import refuse_known_gaps
from trtamp.config import configurable
from trtamp.data.profiles import parse_profiles, require_profiles, separate_dimensions, shape_values
from trtamp.data.samples import Samples
from trtamp.errors import InputError
from trtamp.files import PathLike, files_read
from trtamp.graph.load import ModelSource, load_model
from trtamp.lowering.lower import fit_for_tensorrt
from trtamp.options import BuildOptions
from trtamp.passes.context import Context
from trtamp.passes.standard import prepare_typed_graph
from trtamp.pipeline.assembly import buildable_on_rtx
from trtamp.progress import Progress
from trtamp.reporting.result import Draft, Result, deliver
from trtamp.runtime.build_settings import BuildSettings
from trtamp.runtime.builder import BuildJob
from trtamp.runtime.targets import choose_target, parse_gpus
from trtamp.verification.batching import examine_batching
from trtamp.verification.input_probe import InputProbe


@configurable(BuildOptions)
def build(
    model: ModelSource, output: PathLike | None = None, *, progress: bool | Progress = False, **options: Any
) -> Result:
    """Build an engine from a graph that already has its types. `options` are the fields of `BuildOptions`.

    Nothing is verified: `data` only shows the shapes. But `model` may also be an output folder. That is built with its
    own shapes and options, in place unless there is an `output`, and with a GPU its engine is checked.
    """
    chosen = BuildOptions.of(options)
    if isinstance(model, str | os.PathLike) and (folder := Path(model)).is_dir():
        return deliver(
            lambda: build_folder(folder, chosen, Progress.of(progress)), output or folder, files_read(None, chosen)
        )
    return deliver(lambda: _build(model, chosen, Progress.of(progress)), output, files_read(model, chosen))


def _build(origin: ModelSource, options: BuildOptions, progress: Progress) -> Draft:
    target = choose_target(options.backend, parse_gpus(options.gpu), BuildSettings.of(options))
    with progress.stage("load"):
        source = load_model(origin)
    plugins = find_plugins(options, options.plugins, target, progress)
    inputs = InputProbe(source, options)
    seen = None if options.data is None else inputs.read(options.data, options.samples)
    profiles = inputs.profiles(parse_profiles(options.shapes, source.inputs), seen.shapes if seen else {}, seen)
    require_profiles(source, profiles)
    separate_dimensions(source.inputs, profiles, seen.feed_shapes if seen else ())
    context = Context(parser=parser_of(target, (), None), sizes=size_ranges(profiles, {}))
    sets = [seen] if seen else []
    bounded, unsized = buildable_on_rtx(source, sets, progress) if target.backend == "rtx" else (source, [])
    typed, notes = prepare_typed_graph(bounded, context)
    fit_for_tensorrt(typed, plugins.kept)
    refuse_known_gaps(typed, context.rewritten, target.backend, bool(options.plugin_libraries or plugins.kept))
    job = BuildJob(target, profiles, shape_values(source, sets), declined=context.rewritten.declined)
    built = save_and_build(typed, job, plugins, progress)
    manifest = describe(origin, source, typed, profiles, built.engine, progress)
    manifest = manifest.replace(build=build_request(typed, options, job.shape_values))
    batching = None if built.error else examine_batching(typed, seen or _generated(inputs, profiles))
    return Draft(
        built.scratch,
        manifest.replace(notes=(*plugins.notes, *target.notes, *unsized, *notes), batching=batching),
        built.error,
    )


def _generated(inputs: InputProbe, profiles: Sequence[Profile]) -> Samples | None:
    try:
        return inputs.generate(profiles)
    except InputError:  # TensorRT builds some graphs that ONNX Runtime cannot load
        return None
