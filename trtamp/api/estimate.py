"""`trtamp.estimate`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtamp.artifacts.manifest import MANIFEST, MODEL, Manifest
from trtamp.artifacts.shapes import Profile, ShapeRange, size_ranges
from trtamp.compiler.speed_stage import Workload
from trtamp.config import configurable
from trtamp.data.batch_layout import declared_text
from trtamp.data.profiles import ShapeSpecs, is_dynamic, parse_profiles
from trtamp.errors import InputError, require_choice
from trtamp.graph.load import ModelSource, load_model
from trtamp.graph.model import Model
from trtamp.graph.type_counts import types_in
from trtamp.options import BuildOptions
from trtamp.passes.context import Context
from trtamp.passes.standard import prepare_typed_graph
from trtamp.runtime.products import capability_of
from trtamp.runtime.targets import MODULES, likely_backend, parse_gpus, require_types
from trtamp.speed.estimate import estimate_of, with_measurement
from trtamp.speed.gpus import gpu_spec


@configurable()
def estimate(
    path: ModelSource, *, gpu: str | Iterable[str] | None = None, shapes: ShapeSpecs = (), backend: str | None = None
) -> dict[str, Any]:
    """Estimate the latency of an output folder, or of any tool's ONNX model with the types that it has.

    The options are as for `build`, and the opt shapes count. A folder's own are the defaults.
    """
    chosen = BuildOptions.of({"gpu": gpu, "shapes": shapes, "backend": backend})
    require_choice("backend", chosen.backend or "rtx", MODULES)
    manifest = None
    if isinstance(path, str | os.PathLike) and (Path(path).is_dir() or Path(path).suffix == ".engine"):
        path = path if Path(path).is_dir() else Path(path).parent
        manifest, path = Manifest.load(Path(path) / MANIFEST), Path(path) / MODEL
    earlier, engine = (manifest.estimate, manifest.engine) if manifest else (None, None)
    as_compiled = not (chosen.gpu or chosen.backend or chosen.shapes)
    if manifest and not chosen.gpu:
        product = earlier.gpu if earlier and capability_of(earlier.gpu) else None
        chosen = replace(chosen, gpu=product or manifest.build.gpus)
    backend = chosen.backend or (engine.backend if engine else manifest.build.backend if manifest else None)
    backend = likely_backend(backend, parse_gpus(chosen.gpu))
    source = load_model(path)
    spec = gpu_spec(chosen.gpu, types_in(source))
    given = parse_profiles(chosen.shapes, source.inputs)
    profile = (manifest.profiles[0] if manifest and manifest.profiles else {}) | (given[0] if given else {})
    model, _ = prepare_typed_graph(source, Context(sizes=size_ranges([profile], {})))
    require_types([spec.capability], types_in(model))
    workload = Workload(spec, backend, [_completed(profile, model)], manifest.build.shape_values if manifest else {})
    (sized,) = workload.shapes(model)
    if sized.misfit and given:
        raise InputError(
            f"The model does not take these shapes: they do not fit at {sized.misfit!r}. Give another --shape."
        )
    found = estimate_of(model, sized, spec, backend, engine if engine and engine.backend == backend else None)
    return with_measurement(found, manifest.gpu if manifest and as_compiled else None).as_json()


def _completed(profile: Profile, model: Model) -> Profile:
    """A free axis takes the size that another input gives its name. A batch axis that nothing sizes is 1."""
    named: dict[object, int] = {
        axis: size
        for each in model.inputs
        if each.name in profile and each.shape
        for axis, size in zip(each.shape, profile[each.name].opt, strict=True)
        if isinstance(axis, str)
    }
    completed = dict(profile)
    for each in (each for each in model.inputs if each.name not in profile and is_dynamic(each)):
        sizes = [named.get(axis, axis) for axis in each.shape or (None, None)]
        if not all(isinstance(size, int) for size in sizes[1:]):
            raise InputError(
                f"The time depends on the size of {each.name!r}, which is {declared_text(each)}. Give it with --shape."
            )
        shape = tuple(size if isinstance(size, int) else 1 for size in sizes)
        completed[each.name] = ShapeRange(min=shape, opt=shape, max=shape)
    return completed
