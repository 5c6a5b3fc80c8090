"""Chooses the TensorRT that builds an engine, and the GPUs that it is for."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from trtamp.errors import InputError, MachineError, one_line, require_choice
from trtamp.numerics import FORMATS, Precision
from trtamp.runtime.build_settings import BuildSettings
from trtamp.runtime.builder_client import run_child
from trtamp.runtime.builder_process import find_gpu
from trtamp.runtime.cuda_packages import PACKAGES, driver_problem
from trtamp.runtime.products import capability_of

MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
TITLES = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}
OLDEST_TENSORRT = (10, 3)

OLDEST_COMPATIBLE_GPU = 80
_RTX_INT8_CONVOLUTIONS = 80  # on sm75 it runs them in float
_JETSONS = {72, 87}
_RTX_GPUS = {75, 80, 86, 89, 120, 121}
_WITH_OPSET_23 = (10, 15)
_WITH_OPSET_21 = (10, 9)


@dataclass(frozen=True)
class Installation:
    version: str | None
    problem: str | None
    capabilities: tuple[int, ...]
    gpu_name: str | None
    gpu_capability: int | None
    driver_problem: str | None = None


@dataclass(frozen=True)
class Target:
    backend: str
    version: str
    capabilities: tuple[int, ...]
    chosen: bool
    """False where `capabilities` is merely every GPU that the backend knows."""
    present: int | None = None
    """The capability of this machine's GPU."""
    settings: BuildSettings = field(default_factory=BuildSettings)
    present_name: str | None = None

    @property
    def runs_here(self) -> bool:
        return self.present in self.capabilities

    @property
    def notes(self) -> list[str]:
        unused = self.backend == "rtx" and self.settings.timing_cache is not None
        return ["TensorRT-RTX times no kernels, so it has no use for --timing-cache."] * unused

    def for_types(self, types: Iterable[Precision], int8_convolutions: bool) -> tuple[int, ...]:
        types = list(types)
        if self.chosen:
            require_types(self.capabilities, types)
            return self.capabilities
        least = max([_RTX_INT8_CONVOLUTIONS * int8_convolutions, *(FORMATS[kind].capability for kind in types)])
        return tuple(each for each in self.capabilities if each >= least)


def gpu_entries(gpu: str | int | Iterable[str] | None) -> list[str]:
    """What `--gpu` names, in the order given."""
    texts = [] if gpu is None else [str(gpu)] if isinstance(gpu, str | int) else gpu
    return [part.strip() for joined in texts for part in joined.split(",")]


def parse_gpus(gpu: str | int | Iterable[str] | None) -> tuple[int, ...]:
    """`sm89`, `SM_89`, `8.9`, `89` or a product; several may be given, or joined by commas."""
    capabilities = []
    for text in gpu_entries(gpu):
        found = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", text, re.IGNORECASE)
        if not (capability := int(found[1] + found[2]) if found else capability_of(text)):
            raise InputError(
                f"Cannot read the GPU {text!r}. Give a product such as rtx4090, l4, h100 or orin, or a compute "
                "capability such as sm89."
            )
        capabilities.append(capability)
    return tuple(sorted(set(capabilities)))


def gpu_names(capabilities: Iterable[int]) -> list[str]:
    return [f"sm{capability}" for capability in capabilities]


def newest_opset(target: Target | None, gpus: Iterable[int]) -> int | None:
    """For an older TensorRT. JetPack 6 has 10.3."""
    version = _numbers(target.version) if target and target.backend == "tensorrt" else None
    if version is None:
        return None if _JETSONS.isdisjoint(gpus) else 20
    return 20 if version < _WITH_OPSET_21 else 22 if version < _WITH_OPSET_23 else None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def require_types(capabilities: Iterable[int], types: Iterable[Precision]) -> None:
    oldest = min(capabilities, default=None)
    for kind in types:
        if oldest is not None and oldest < (needed := FORMATS[kind].capability):
            raise InputError(
                f"sm{oldest} has no {kind}, which needs sm{needed} or later. Choose another --precision or --gpu."
            )


def has_gpu() -> bool:
    return find_gpu() is not None


def is_installed(backend: str) -> bool:
    return importlib.util.find_spec(MODULES[backend]) is not None


def examine(backend: str) -> Installation:
    seen = run_child({"module": MODULES[backend]})
    gpu, version = seen.last("gpu") or {}, seen.last("version")
    problem = None if version else one_line(seen.last("error") or seen.noise or "it crashed")
    if version and backend == "tensorrt" and _numbers(version) < OLDEST_TENSORRT:
        problem = f"version {version} is older than 10.3"
    capabilities, old_driver = tuple(seen.last("capabilities") or ()), driver_problem(backend, gpu.get("cuda"))
    return Installation(version, problem, capabilities, gpu.get("name"), gpu.get("capability"), old_driver)


def choose_target(backend: str | None, gpus: tuple[int, ...], settings: BuildSettings | None = None) -> Target:
    """Neither backend loads the other's engines, so one never silently stands in for the other."""
    backend = backend or ("tensorrt" if is_installed("tensorrt") else "rtx")
    require_choice("backend", backend, MODULES)
    title, elsewhere = TITLES[backend], "or pass --no-engine and build on the target machine"
    if not is_installed(backend):
        package = PACKAGES[backend]
        raise MachineError(
            f"{title} is not installed. Run `pip install {package}` (before driver 580, {package}-cu12), {elsewhere}."
        )
    found = examine(backend)
    if found.driver_problem and (backend == "tensorrt" or found.problem):  # TensorRT-RTX builds with no driver at all
        raise MachineError(found.driver_problem)
    if found.problem or not found.version:
        raise MachineError(f"{title} is installed but unusable: {found.problem}. Install it again, {elsewhere}.")
    present = () if found.gpu_capability is None else (found.gpu_capability,)
    settings = settings or BuildSettings()
    if backend == "tensorrt":
        if not present:
            raise MachineError(
                "TensorRT builds only on a GPU, and none was found. Pass --backend rtx for a TensorRT-RTX engine, "
                f"{elsewhere}."
            )
        if gpus not in ((), present):
            raise InputError(f"TensorRT builds only for the GPU present, sm{present[0]}. Drop --gpu, {elsewhere}.")
        if settings.hardware_compatible and present[0] < OLDEST_COMPATIBLE_GPU:
            raise MachineError(f"--hardware-compatible needs sm80 or later, and this GPU is sm{present[0]}. Drop it.")
        return Target(backend, found.version, present, True, present[0], settings, found.gpu_name)
    if settings.version_compatible:
        raise InputError(
            "TensorRT-RTX has no lean runtime, so no --version-compatible. Drop it, or use --backend tensorrt."
        )
    if settings.hardware_compatible and gpus:
        raise InputError("--hardware-compatible builds for every GPU from sm80 on. Drop it, or drop --gpu.")
    wanted = () if settings.hardware_compatible else gpus or present
    if strangers := [each for each in wanted if each not in found.capabilities]:
        known = ", ".join(gpu_names(found.capabilities))
        if strangers == list(present):
            raise (InputError if gpus else MachineError)(
                f"TensorRT-RTX cannot target this machine's {found.gpu_name} (sm{strangers[0]}), only {known}. To "
                "build for it, run `pip install tensorrt` and use that backend. Or name another GPU with --gpu, or "
                "pass --no-engine."
            )
        raise InputError(
            f"TensorRT-RTX cannot target sm{strangers[0]}, only {known}. Name one of those with --gpu, install "
            f"`tensorrt` on a machine with that GPU, {elsewhere}."
        )
    every = tuple(each for each in found.capabilities if each >= OLDEST_COMPATIBLE_GPU * settings.hardware_compatible)
    return Target(backend, found.version, wanted or every, bool(wanted), found.gpu_capability, settings, found.gpu_name)


def likely_backend(backend: str | None, gpus: Iterable[int]) -> str:
    """The one that will build for these GPUs, where none has been loaded."""
    return backend or ("rtx" if _RTX_GPUS.issuperset(gpus) and not is_installed("tensorrt") else "tensorrt")
