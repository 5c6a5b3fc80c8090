"""Opens an engine on a GPU. What can be checked without one is checked first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

from trtamp.errors import InputError, MachineError, TrtampError
from trtamp.files import PathLike
from trtamp.plan import ShapeRange
from trtamp.runtime.execution import LoadedEngine, RefusedEngine
from trtamp.runtime.gpu import open_gpu
from trtamp.runtime.kernel_cache import cache_path
from trtamp.runtime.lane import Lane
from trtamp.runtime.library import Library, open_library
from trtamp.serving.backend import Backend
from trtamp.serving.bundle import Bundle
from trtamp.serving.contract import Contract, TensorSpec
from trtamp.serving.plan_header import PlanHeader, read_header


def open_on_gpu(
    bundle: Bundle,
    contexts: int,
    device: int,
    plugin_libraries: Iterable[PathLike],
    graphs: bool,
    warm_up: bool,
    kernel_cache: bool,
    allow_host_code: bool,
) -> Backend:
    built, (plan, digest) = bundle.built, bundle.read_engine()
    header = PlanHeader(built.backend, built.version) if built else read_header(plan, bundle.engine_file())
    plugins = bundle.plugins(plugin_libraries)
    library = open_library(header.backend)
    if built:
        built.require_version(library.version)
    gpu = open_gpu(device)
    if built:
        built.require_gpu(gpu.name, gpu.capability)
    kernels = cache_path(digest, gpu.capability) if kernel_cache else None
    with gpu:
        for path in plugins:
            library.load_plugins(str(path))
        try:
            engine = LoadedEngine(gpu, library, plan, allow_host_code or bool(built and built.version_compatible))
        except RefusedEngine as error:
            raise explain_refusal(str(error), bundle.engine_file(), header, library) from None
    del plan
    lanes: list[Lane] = []

    def close() -> None:
        with gpu:
            while lanes:
                lanes.pop().close()
            engine.save_kernels(kernels)
            engine.close()

    try:
        with gpu:
            contract = _contract(engine, bundle)
            engine.configure(graphs, kernels)
            for _ in range(contexts):
                lanes.append(engine.lane(graphs))
            if warm_up:
                _warm_up(contract, lanes)
                engine.save_kernels(kernels)  # a server is often killed, not closed
    except BaseException:
        close()
        raise
    description = f"{library.title} {library.version} on {gpu.name}"
    return Backend(description, contract, lanes, [port.name for port in engine.outputs], close)


def explain_refusal(reason: str, path: Path, header: PlanHeader, library: Library) -> TrtampError:
    start, lower = f"{library.title} {library.version} cannot load '{path}': {reason}.", reason.lower()
    if "host code" in lower or "hostcode" in lower:
        return InputError(
            f"{start} A version-compatible engine holds code that runs on the CPU. If you trust it, pass "
            "allow_host_code=True."
        )
    if header.version.split(".")[:3] != library.version.split(".")[:3]:
        return MachineError(
            f"{start} It was built with {header.version}. Install that version, or build it again here."
        )
    if "plugin" in lower:
        return InputError(f"{start} Name its plugin library with --plugin-library (plugin_libraries in Python).")
    if "memory" in lower:
        return MachineError(f"{start} Free some GPU memory.")
    return InputError(f"{start} It is damaged, or for another GPU or system. Copy it again, or build it again here.")


def _contract(engine: LoadedEngine, bundle: Bundle) -> Contract:
    """The manifest also knows the names of dynamic sizes, and the declared types where TensorRT has no such type."""
    if bundle.built and bundle.contents:
        (inputs, outputs), profiles = bundle.contents.specs(), list(bundle.contents.profiles)
        if (inputs.keys(), outputs.keys()) == ({p.name for p in engine.inputs}, {p.name for p in engine.outputs}):
            ordered = {port.name: inputs[port.name] for port in engine.inputs}
            return Contract(ordered, outputs, profiles, engine.value_ranges())
    inputs, outputs = (
        {
            port.name: TensorSpec(port.dtype, tuple(None if n < 0 else n for n in engine.shapes[port.name]))
            for port in side
        }
        for side in (engine.inputs, engine.outputs)
    )
    profiles = [
        {name: ShapeRange(min=least, opt=usual, max=most) for name, (least, usual, most) in spans.items()}
        for spans in engine.shape_ranges()
        if spans
    ]
    return Contract(inputs, outputs, profiles, engine.value_ranges())


def _warm_up(contract: Contract, lanes: Iterable[Lane]) -> None:
    """A context's first call in each profile loads or compiles kernels. It ends in the first profile."""
    for profile in reversed(range(max(1, len(contract.profiles)))):
        with contextlib.suppress(InputError):  # the model need not take zeros
            request = contract.accept(contract.example(profile))
            for lane in lanes:
                lane.run(request)
