"""Builds a strongly typed engine, and on failure finds the node at fault."""

from __future__ import annotations

import os
import re
import shutil
import signal
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx.parser

from trtamp.artifacts.manifest import EngineInfo
from trtamp.artifacts.shapes import Profile, ShapeValues
from trtamp.errors import BuildError, InputError, MachineError, one_line
from trtamp.files import Scratch, native_path, replacing, writing
from trtamp.graph.exporter import save_model
from trtamp.graph.model import Model, Node
from trtamp.graph.sparsity import has_sparse_layers
from trtamp.graph.subgraph import prefix, prefix_ends
from trtamp.graph.type_counts import quantized_type, types_in
from trtamp.progress import Advance
from trtamp.runtime.build_settings import BuildSettings
from trtamp.runtime.builder_client import Transcript, run_child
from trtamp.runtime.cuda_packages import package_for
from trtamp.runtime.engine_layers import from_inspector, from_log
from trtamp.runtime.gaps import ANOTHER_EXPORT, known_gap, refusal
from trtamp.runtime.targets import MODULES, TITLES, Target, gpu_names

_NO_DRIVER = re.compile(r"CUDA driver version is insufficient|cudaError 35|Unable to determine GPU")
_NO_MEMORY = re.compile(r"out ?of ?memory|bad_alloc|MemoryError|cannot allocate memory", re.IGNORECASE)
_SIMPLEST_MODEL = '<ir_version: 8, opset_import: ["" : 17]> one (float[4] x) => (float[4] y) { y = Relu(x) }'
_NO_SUCH_OPERATOR = re.compile(r"^false$|Plugin not found|not found in plugin registry|failed to load \w+ plugin")
_ASSERTION = re.compile(r'^(?:Assertion failed: )?.*&& "(.*?)\.?"$')


@dataclass(frozen=True)
class BuildJob:
    target: Target
    profiles: Sequence[Profile] = ()
    shape_values: Mapping[str, ShapeValues] = field(default_factory=dict)
    """For each input that may be a shape tensor."""
    plugins: Sequence[str] = ()
    sparse: bool = False
    parses_only: bool = False
    declined: Mapping[str, str] = field(default_factory=dict)
    """By node: why trtamp has no equivalent for it."""


def build_engine(model: Model, onnx_path: Path, engine_path: Path, job: BuildJob, advance: Advance) -> EngineInfo:
    """`onnx_path` holds `model`."""
    types = types_in(model)
    convolves = any(node.op == "Conv" and quantized_type(node) == "int8" for node in model.nodes())
    target = replace(job.target, capabilities=job.target.for_types(types, convolves))
    job = replace(job, target=target, sparse=has_sparse_layers(model))
    seen = _attempt(onnx_path, engine_path, job, advance)
    while not job.target.chosen and (rest := _without_refusing_gpus(job.target.capabilities, seen)):
        job = replace(job, target=replace(job.target, capabilities=rest))
        seen = _attempt(onnx_path, engine_path, job, advance)
    if not seen.last("built"):
        raise _explained(model, seen, job, advance)
    listing = (
        from_log(seen.last("layers") or "")
        if job.target.backend == "rtx"
        else from_inspector(seen.last("inspected") or "")
    )
    return EngineInfo(
        backend="rtx" if job.target.backend == "rtx" else "tensorrt",
        version=job.target.version,
        gpus=tuple(gpu_names(job.target.capabilities)),
        bytes=engine_path.stat().st_size,
        layers=listing.layers,
        in_float_elsewhere=listing.in_float_elsewhere,
        version_compatible=job.target.settings.version_compatible,
        hardware_compatible=job.target.settings.hardware_compatible and job.target.backend == "tensorrt",
        sparse_weights=job.sparse,
        plugins=tuple(map(os.path.basename, job.plugins)),
        shape_values={name: job.shape_values[name] for name in seen.all("sets_a_shape")},
    )


def try_out(model: Model, job: BuildJob, advance: Advance) -> None:
    """Raise what a build would, for a model that has no types yet.

    Parsing finds nearly all. Control flow fails only in the builder, which in TensorRT-RTX is quick enough to ask.
    """
    builds = job.target.backend == "rtx" and any(node.bodies for node in model.nodes())
    target = replace(job.target, capabilities=job.target.capabilities[-1:], settings=BuildSettings())
    job, scratch = replace(job, target=target, parses_only=not builds), Scratch()
    save_model(model, scratch.path / "trial.onnx")
    seen = _attempt(scratch.path / "trial.onnx", scratch.path / "trial.engine", job, advance)
    if not (seen.last("built") or _refusing_gpus(seen)):
        raise _explained(model, seen, job, advance)


def _refusing_gpus(seen: Transcript) -> set[int]:
    """Some GPUs lack an operation in one type only, as sm75 lacks an FP32 MatMul."""
    return {int(each) for text in seen.all("error") for each in re.findall(r"\(SM(\d+)\)", text)}


def _without_refusing_gpus(capabilities: tuple[int, ...], seen: Transcript) -> tuple[int, ...]:
    """Empty if there is nothing to try again."""
    refusing = set() if seen.last("built") else _refusing_gpus(seen).intersection(capabilities)
    return tuple(each for each in capabilities if refusing and each not in refusing)


def _attempt(onnx_path: Path, engine_path: Path, job: BuildJob, advance: Advance) -> Transcript:
    settings, scratch = job.target.settings, Scratch()
    cache = settings.timing_cache if job.target.backend == "tensorrt" else None
    request = {
        "module": MODULES[job.target.backend],
        "model": native_path(onnx_path),
        "engine": str(engine_path),
        "capabilities": job.target.capabilities,
        "profiles": [{name: span.as_json() for name, span in profile.items()} for profile in job.profiles],
        "values": job.shape_values,
        "plugins": job.plugins,
        "sparse": job.sparse,
        "parses_only": job.parses_only,
        "workspace": settings.workspace,
        "version_compatible": settings.version_compatible,
        "hardware_compatible": settings.hardware_compatible,
        "timing_cache": cache and {"old": str(cache) if cache.exists() else None, "new": str(scratch.path / "timings")},
    }
    seen = run_child(request, advance)
    if seen.last("foreign_cache"):
        raise InputError(f"'{cache}' is not a timing cache of this TensorRT and GPU. Name another with --timing-cache.")
    if cache and seen.last("built"):
        with replacing(cache) as draft:
            shutil.copyfile(scratch.path / "timings", draft)
    if code := seen.last("errno"):
        with writing(engine_path):
            raise OSError(code, os.strerror(code))
    if name := seen.last("needs_values"):
        raise InputError(f"The values of the input {name!r} set a shape, so the engine needs their range. Give --data.")
    if seen.status == -signal.SIGINT:
        raise KeyboardInterrupt
    if seen.status == -getattr(signal, "SIGKILL", 9):
        raise MachineError("The builder was killed, most likely for lack of memory. Free some, or use smaller shapes.")
    return seen


def _require_a_working_machine(seen: Transcript, job: BuildJob, advance: Advance) -> None:
    """A failure is the model's only if there is memory, and the same builder can build a model of one node."""
    title, said = TITLES[job.target.backend], [*seen.all("error"), seen.noise]
    if lack := next(filter(_NO_MEMORY.search, said), None):
        raise MachineError(
            f"{title} ran out of memory: {one_line(lack)}. Free some, or use smaller shapes or a smaller --workspace."
        )
    if seen.all("refused"):
        return
    scratch = Scratch()
    onnx.save(onnx.parser.parse_model(_SIMPLEST_MODEL), scratch.path / "one.onnx")
    target = replace(job.target, settings=replace(job.target.settings, timing_cache=None))
    seen = _attempt(scratch.path / "one.onnx", scratch.path / "one.engine", BuildJob(target), advance)
    if seen.last("built"):
        return
    cause = next(iter(seen.all("error")), seen.noise or "it gives no reason")
    advice = "`trtamp doctor` checks the driver and the packages"
    if "lean" in cause:
        package = package_for("tensorrt").replace("tensorrt", "tensorrt-lean")
        advice = f"--version-compatible needs the lean runtime: run `pip install {package}=={job.target.version}`"
    raise MachineError(f"{title} cannot build any engine on this machine: {one_line(cause)}. {advice}.")


def _explained(model: Model, seen: Transcript, job: BuildJob, advance: Advance) -> BuildError:
    _require_a_working_machine(seen, job, advance)
    nodes = {node.name: node for node in model.nodes()}
    title = TITLES[job.target.backend]
    errors = [text for text in (*seen.all("why"), *seen.all("error")) if not _NO_DRIVER.search(text)]
    if seen.status:
        what, cause = "aborts on", seen.noise or f"exit status {seen.status}"
    else:
        what, cause = (
            "cannot parse" if seen.all("refused") else "cannot build",
            errors[0] if errors else "it gives no reason",
        )
    named = [*reversed(seen.all("refused")), seen.last("parsing")]
    node = next((nodes[name] for name in named if name in nodes), None) or _first_failing(model, job, advance)
    if node is None:
        return BuildError(f"{title} {what} the model: {one_line(cause)}. Check the shapes, or try the other --backend.")
    cause, advice = _cause_and_advice(node, one_line(_ASSERTION.sub(r"\1", cause.strip())), seen, job)
    return refusal(model, node, f"{title} {what}", cause, advice)


def _cause_and_advice(node: Node, said: str, seen: Transcript, job: BuildJob) -> tuple[str, str]:
    if gap := known_gap(node, job.target.backend):
        return gap
    if node.is_custom:
        return said, "Give its plugin with --plugin-library and --backend tensorrt"
    if node.kind == "RoiAlign" and job.target.present is None:
        why = job.declined.get(node.name, "the plan keeps it")
        cause = f"its plugin builds only with an NVIDIA driver, and trtamp has no exact equivalent because {why}"
        return cause, "Build on a machine with a GPU, or export it with a fixed sampling_ratio and mode avg"
    if node.kind == "If":
        return (
            said,
            "Its branches must give the same shapes. If a size decides between them, fix that size with --shape",
        )
    if _NO_SUCH_OPERATOR.search(said):
        return f"it has no {node.op}", ANOTHER_EXPORT
    if _refusing_gpus(seen):
        return said, "Give it another type with --keep, choose another --gpu"
    return said, "Check the shapes, try the other --backend"


def _first_failing(model: Model, job: BuildJob, advance: Advance) -> Node | None:
    """The builder's errors name fused regions, or nothing. So build ever shorter prefixes of the graph."""
    scratch, nodes, ends = Scratch(), model.graph.nodes, prefix_ends(model)
    job = replace(job, target=replace(job.target, capabilities=job.target.capabilities[:1]))

    def fails(end: int) -> bool:
        save_model(prefix(model, end), scratch.path / "part.onnx")
        return not _attempt(scratch.path / "part.onnx", scratch.path / "part.engine", job, advance).last("built")

    first = bisect_left(ends, True, key=fails)
    return nodes[ends[first]] if first < len(ends) else None
