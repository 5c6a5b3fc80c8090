"""Chooses the TensorRT that builds an engine, and the GPUs that it is for."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterable
from dataclasses import dataclass

from trtamp.errors import InputError, MachineError, one_line, require_choice
from trtamp.runtime.process import run_child

MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
TITLES = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}
OLDEST_TENSORRT = (10, 3)

LEAST_CAPABILITY = {"fp16": 70, "bf16": 80, "int8": 70, "fp8": 89, "int4": 80}
_JETSONS = {72, 87}
JETSON_OPSET = 20
"""The newest opset that JetPack 6's TensorRT 10.3 documents."""


@dataclass(frozen=True)
class Installation:
    version: str | None
    problem: str | None
    capabilities: tuple[int, ...]
    gpu_name: str | None
    gpu_capability: int | None


@dataclass(frozen=True)
class Target:
    backend: str
    version: str
    capabilities: tuple[int, ...]
    chosen: bool
    """False where `capabilities` is merely every GPU that the backend knows."""

    def for_types(self, types: Iterable[str]) -> tuple[int, ...]:
        types = list(types)
        if self.chosen:
            require_types(self.capabilities, types)
        return tuple(each for each in self.capabilities if all(each >= LEAST_CAPABILITY.get(kind, 0) for kind in types))


def parse_gpus(gpu: str | int | Iterable[str] | None) -> tuple[int, ...]:
    """`sm89`, `SM_89`, `8.9` or `89`; several may be given, or joined by commas."""
    texts = [] if gpu is None else [str(gpu)] if isinstance(gpu, str | int) else list(gpu)
    capabilities = []
    for text in (part.strip() for joined in texts for part in joined.split(",")):
        if not (found := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", text, re.IGNORECASE)):
            raise InputError(f"Cannot read the GPU {text!r}. Give its compute capability, as in sm89.")
        capabilities.append(int(found[1] + found[2]))
    return tuple(sorted(set(capabilities)))


def gpu_names(capabilities: Iterable[int]) -> list[str]:
    return [f"sm{capability}" for capability in capabilities]


def is_jetson(capabilities: Iterable[int]) -> bool:
    return not _JETSONS.isdisjoint(capabilities)


def require_types(capabilities: Iterable[int], types: Iterable[str]) -> None:
    oldest = min(capabilities, default=None)
    for kind in types:
        if oldest is not None and oldest < LEAST_CAPABILITY.get(kind, 0):
            raise InputError(
                f"sm{oldest} has no {kind}, which needs sm{LEAST_CAPABILITY[kind]} or later. "
                "Choose another --precision or --gpu."
            )


def is_installed(backend: str) -> bool:
    return importlib.util.find_spec(MODULES[backend]) is not None


def examine(backend: str) -> Installation:
    seen = run_child({"module": MODULES[backend]})
    gpu, version = seen.last("gpu") or {}, seen.last("version")
    problem = None if version else one_line(seen.last("error") or seen.noise or "it crashed")
    if version and backend == "tensorrt" and tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TENSORRT:
        problem = f"version {version} is older than 10.3"
    return Installation(
        version, problem, tuple(seen.last("capabilities") or ()), gpu.get("name"), gpu.get("capability")
    )


def choose_target(backend: str | None, gpus: tuple[int, ...]) -> Target:
    """Neither backend loads the other's engines, so one never silently stands in for the other."""
    backend = backend or ("tensorrt" if is_installed("tensorrt") else "rtx")
    require_choice("backend", backend, MODULES)
    title, elsewhere = TITLES[backend], "or pass --no-engine and build on the target machine"
    if not is_installed(backend):
        package = MODULES[backend].replace("_", "-")
        raise MachineError(f"{title} is not installed. Run `pip install {package}`, {elsewhere}.")
    found = examine(backend)
    if found.problem or not found.version:
        raise MachineError(f"{title} is installed but unusable: {found.problem}. Install it again, {elsewhere}.")
    present = () if found.gpu_capability is None else (found.gpu_capability,)
    if backend == "tensorrt":
        if not present:
            raise MachineError(
                "TensorRT builds only on a GPU, and none was found. Pass --backend rtx for a TensorRT-RTX engine, "
                f"{elsewhere}."
            )
        if gpus not in ((), present):
            raise InputError(f"TensorRT builds only for the GPU present, sm{present[0]}. Drop --gpu, {elsewhere}.")
        return Target(backend, found.version, present, chosen=True)
    if strangers := [each for each in gpus or present if each not in found.capabilities]:
        raise (InputError if gpus else MachineError)(
            f"TensorRT-RTX cannot target sm{strangers[0]}, only {', '.join(gpu_names(found.capabilities))}. Name one "
            "of "
            f"those with --gpu, install `tensorrt` on a machine with that GPU, {elsewhere}."
        )
    return Target(backend, found.version, gpus or present or found.capabilities, chosen=bool(gpus or present))
