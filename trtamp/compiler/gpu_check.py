"""What a compile does with a GPU: checks the engine's own outputs, and times it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trtamp.artifacts.manifest import GpuCheck
from trtamp.compiler.build import Built
from trtamp.compiler.setup import Setup
from trtamp.errors import InputError, MachineError, ToleranceError
from trtamp.graph.model import Model
from trtamp.serving.engine_check import check_shapes, engine_results, latency_ms
from trtamp.verification.verifier import Verifier

if TYPE_CHECKING:
    from trtamp.serving.engine import Engine

FASTER = 0.95
"""A narrower type must take at most this share of the time to be worth its error."""


def check_on_gpu(setup: Setup, built: Built, validation: Verifier | None) -> tuple[GpuCheck | None, list[str]]:
    """None where this machine cannot run the engine, and notes. With no `validation` it is only timed."""
    if not (built.engine and setup.target and setup.target.runs_here):
        return None, []
    try:
        with setup.progress.stage("run the engine"), built.open() as engine:
            return examine(engine, setup, built.typed, validation)
    except MachineError as error:
        return None, [f"The engine was not run. {error}"]


def examine(engine: Engine, setup: Setup, typed: Model, validation: Verifier | None) -> tuple[GpuCheck, list[str]]:
    check = GpuCheck(device=engine.runs_on, latency_ms=latency_ms(engine, setup.source, setup.data_split.validation))
    if validation is None or setup.source.opaque:  # the reference ends before the engine's outputs
        return check, []
    shapes = check_shapes(engine, setup.source, typed, validation.samples, setup.profiles, setup.progress)
    check = check.replace(shapes=tuple(shapes))
    try:
        return check.replace(
            verification=validation.verify_outputs(engine_results(engine, validation.samples), "engine")
        ), []
    except InputError:
        return check, ["The data's shapes are outside the profiles, so the engine ran only on cuts of it that fit."]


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
    if half is None or narrow.latency_ms <= FASTER * half.latency_ms:
        return []
    return [
        f"The {precision} engine is no faster than FP16 here: {narrow.latency_ms:.3g} ms against "
        f"{half.latency_ms:.3g} ms. Use --precision fp16 or auto, unless its smaller weights are what you need."
    ]
