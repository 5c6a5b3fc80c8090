"""`--precision auto`: each type that the GPU and the data allow is compiled and checked, and the fastest wins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trtamp.artifacts.manifest import Manifest
from trtamp.compiler.data_split import read_sets
from trtamp.compiler.driver import compile_model
from trtamp.compiler.gpu_check import FASTER
from trtamp.compiler.request import Request
from trtamp.errors import MachineError
from trtamp.files import PathLike
from trtamp.graph.load import ModelSource, load_model
from trtamp.numerics import EIGHT_BIT, FORMATS, PRECISIONS
from trtamp.options import CompileOptions, command_line
from trtamp.pipeline.assembly import Assembly
from trtamp.progress import Progress
from trtamp.reporting.result import Draft
from trtamp.runtime.targets import OLDEST_COMPATIBLE_GPU, choose_target
from trtamp.speed.timing_model import LOW
from trtamp.verification.input_probe import InputProbe


def compile_fastest(
    origin: ModelSource, options: CompileOptions, progress: Progress, output: PathLike | None = None
) -> Draft:
    request = Request.of(options)
    target = choose_target(options.backend, request.gpus, request.settings) if options.engine else None
    gpus, timed = target.capabilities if target and target.chosen else request.gpus, bool(target and target.runs_here)
    if timed:
        from trtamp.runtime.gpu import open_gpu

        open_gpu(0)  # it fails now if no engine could be run later
    capability = min(gpus, default=OLDEST_COMPATIBLE_GPU)  # an engine for every GPU has no FP8
    # An iterable may come only once.
    source = Assembly.begin(load_model(origin, options.ort_libraries), options, None).reference()
    data, held = read_sets(options, InputProbe(source, options))
    del source
    read = replace(options, data=data, eval_data=held)
    candidates = [replace(read, precision="fp16", calibrator=None, percentile=None)]
    if options.data is not None or options.calibration is not None:
        kinds = (name for name in PRECISIONS if name in EIGHT_BIT and capability >= FORMATS[name].capability)
        candidates += [replace(read, precision=kind) for kind in kinds]
    best = pick_fastest([compile_model(origin, each, progress, output) for each in candidates], timed)
    return best.described(command=command_line("compile", origin, options))


def pick_fastest(drafts: Sequence[Draft], measured: bool = True) -> Draft:
    """`drafts` go from the most exact type to the least. Unless they are `measured`, their estimates decide."""
    failed = [each for each in drafts if each.failure]
    timed = [(each, time) for each in drafts if not each.failure and (time := _time_of(each.manifest, measured))]
    if not timed:
        if failed:
            return failed[0]
        why = next((each for each in drafts[0].manifest.notes if each.startswith("The engine was not")), "")
        raise MachineError(f"No engine could be timed, so name a precision. {why}".strip())
    best, least = timed[0]
    for draft, time in timed[1:]:
        if time <= FASTER * least:
            best, least = draft, time
    times = ", ".join(f"{each.manifest.precision} {time:.3g} ms" for each, time in timed)
    failures = "".join(f" {each.manifest.precision} failed." for each in failed)
    how = "timed" if measured else "ran no engine, and chose by estimate:"
    return best.described(notes=(*best.manifest.notes, f"--precision auto {how} {times}.{failures}"))


def _time_of(manifest: Manifest, measured: bool) -> float | None:
    if measured:
        return manifest.gpu.latency_ms if manifest.gpu else None
    return manifest.estimate.latency_ms[0] / LOW if manifest.estimate else None
