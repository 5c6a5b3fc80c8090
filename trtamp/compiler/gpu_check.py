"""What a compile does with a GPU: checks the engine's own outputs, times it, and picks the fastest precision."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trtamp.artifacts.manifest import GpuCheck
from trtamp.compiler.data_split import read_sets
from trtamp.compiler.options import CompileOptions
from trtamp.compiler.setup import Job
from trtamp.errors import BuildError, InputError, MachineError, ToleranceError, TrtampError
from trtamp.graph.load import ModelSource, load_model
from trtamp.graph.model import Model
from trtamp.numerics import Precision
from trtamp.reporting.result import Result
from trtamp.runtime.targets import LEAST_CAPABILITY, choose_target
from trtamp.serving.engine_check import check_shapes, engine_results, latency_ms, open_built
from trtamp.verification.input_probe import InputProbe
from trtamp.verification.verifier import Verifier

if TYPE_CHECKING:
    from trtamp.serving.engine import Engine

_FASTER = 0.95
"""A narrower type must take at most this share of the time to be worth its error."""


def confirm(job: Job, typed: Model, path: Path, libraries: Sequence[str], held_out: Verifier | None) -> GpuCheck | None:
    """None where this machine cannot run the engine. With no `held_out` samples it is only timed."""
    if not (job.target and job.target.runs_here):
        return None
    try:
        with job.progress.stage("run the engine"), open_built(path, libraries) as engine:
            return examine(engine, job, typed, held_out)
    except MachineError as error:
        job.notes.append(f"The engine was not run. {error}")
        return None


def examine(engine: Engine, job: Job, typed: Model, held_out: Verifier | None) -> GpuCheck:
    samples = job.evidence.verifying
    check = GpuCheck(device=engine.runs_on, latency_ms=latency_ms(engine, job.source, samples))
    if held_out is None or job.source.opaque:  # the reference ends before the engine's outputs
        return check
    shapes = check_shapes(engine, job.source, typed, held_out.samples, job.profiles, job.progress)
    try:
        verification = held_out.judge_outputs(engine_results(engine, held_out.samples), "engine")
    except InputError:
        job.notes.append("The data's shapes are outside the profiles, so the engine ran only on cuts of it that fit.")
        verification = None
    return check.replace(verification=verification, shapes=tuple(shapes))


def gpu_shortfall(check: GpuCheck | None) -> ToleranceError | None:
    faults = [
        f"at {each.shapes} it has {each.engine_db:.1f} dB where the simulator has {each.simulated_db:.1f}"
        for each in (check.shapes if check else ())
        if not each.passed
    ]
    if check and check.verification and check.verification.passed is False:
        faults += check.verification.failures
    if not faults:
        return None
    return ToleranceError(
        f"The graph is within tolerance and its engine is not: {'; '.join(faults[:3])}. `trtamp debug` on the failed "
        "folder finds the node; pin it with --keep, or try another TensorRT version."
    )


def slower_than_fp16(precision: str, narrow: GpuCheck, half: GpuCheck | None) -> list[str]:
    if half is None or narrow.latency_ms <= _FASTER * half.latency_ms:
        return []
    return [
        f"The {precision} engine is no faster than FP16 here: {narrow.latency_ms:.3g} ms against "
        f"{half.latency_ms:.3g} ms. Use --precision fp16 or auto, unless its smaller weights are what you need."
    ]


def fastest(origin: ModelSource, options: CompileOptions, compile_once: Callable[[CompileOptions], Result]) -> Result:
    """`--precision auto`: each type that the GPU and the data allow is compiled, checked and timed."""
    target = choose_target(options.backend, options.gpus, options.settings)
    if not target.runs_here:
        raise MachineError("--precision auto times engines, so it needs the GPU that they are for. Name a precision.")
    from trtamp.runtime.gpu import open_gpu

    capability = open_gpu(0).capability  # it fails now if no engine could be run later
    kinds: list[Precision] = ["fp16"]
    if options.data is not None or options.calibration is not None:
        kinds += ["int8", "fp8"] if capability >= LEAST_CAPABILITY["fp8"] else ["int8"]
    inputs = InputProbe(load_model(origin, options.ort_libraries), options.decoding)
    # An iterable may come only once.
    data, held = read_sets(options, inputs)
    results, errors = [], []
    for kind in kinds:
        own = replace(options, calibrator=None, percentile=None) if kind == "fp16" else options
        try:
            results.append(compile_once(replace(own, precision=kind, data=data, eval_data=held)))
        except (ToleranceError, BuildError) as error:
            errors.append(error)
    return pick_fastest(results, errors)


def pick_fastest(results: Sequence[Result], errors: Sequence[TrtampError]) -> Result:
    """`results` go from the most exact type to the least."""
    timed = [(each, each.manifest.gpu.latency_ms) for each in results if each.manifest.gpu]
    if not timed:
        raise errors[0] if errors else MachineError("No engine could be run, so none was timed. Name a precision.")
    best, least = timed[0]
    for result, time in timed[1:]:
        if time <= _FASTER * least:
            best, least = result, time
    times = ", ".join(f"{each.manifest.precision} {time:.3g} ms" for each, time in timed)
    failed = "".join(f" {each.result.manifest.precision} failed." for each in errors if each.result)
    notes = (*best.manifest.notes, f"--precision auto timed {times}.{failed}")
    return best.amended(best.manifest.replace(notes=notes), best.calibration)
