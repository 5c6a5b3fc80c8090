"""Compiles the plugin library with nvcc against the user's TensorRT headers, once for each version."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from trtamp.artifacts.manifest import PLUGIN_LIBRARY
from trtamp.errors import InputError, MachineError, one_line
from trtamp.files import PathLike, native_path, read_text, replacing
from trtamp.runtime.targets import OLDEST_TENSORRT

INCLUDE_VARIABLE = "TENSORRT_INCLUDE_DIR"
OLDEST_GPU = 70
"""The kernels need __grid_constant__. nvcc 12 still knows older ones."""
FLAGS = ("-std=c++17", "-O3", "--fmad=false", "-shared", "-Xcompiler", "-fPIC")

_PACKAGE = Path(__file__).resolve().parent.parent
SOURCES = next((each for each in (_PACKAGE / "plugin_sources",) if each.is_dir()), _PACKAGE.parent / "plugins")
_USUAL_FOLDERS = (
    "/usr/include/x86_64-linux-gnu",
    "/usr/include/aarch64-linux-gnu",
    "/usr/include",
    "/usr/local/tensorrt/include",
)


@dataclass(frozen=True)
class PluginLibrary:
    path: Path
    tensorrt: str
    """The version of the headers. The library loads in that major version only."""
    cached: bool


def find_nvcc() -> str | None:
    return shutil.which("nvcc") or shutil.which(
        "nvcc", path=os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    )


def build_library(include: PathLike | None = None, gpus: tuple[int, ...] = ()) -> PluginLibrary:
    """With no `gpus`, it has code for each major architecture that nvcc knows."""
    headers = _headers(include)
    version = _version(headers)
    if (nvcc := find_nvcc()) is None or sys.platform != "linux":
        raise MachineError("Building the plugins needs Linux and nvcc. Install the CUDA toolkit, or drop --plugins.")
    known = map(int, re.findall(r"compute_(\d+)\b", _run([nvcc, "--list-gpu-arch"], headers)))
    majors = {each // 10: each for each in sorted(known, reverse=True) if each >= OLDEST_GPU}
    targets = [f"-gencode=arch=compute_{each},code=[sm_{each},compute_{each}]" for each in gpus or majors.values()]
    key = hashlib.sha256(repr((version, FLAGS, targets, _run([nvcc, "--version"], headers))).encode())
    sources = sorted(each for each in SOURCES.iterdir() if each.suffix in (".cu", ".cuh", ".cpp", ".h"))
    for source in sources:
        key.update(source.read_bytes())
    path = user_cache_path("trtamp") / "plugins" / f"{version}-{key.hexdigest()[:16]}" / PLUGIN_LIBRARY
    if not (cached := path.is_file()):
        with replacing(path) as draft:
            units = [str(each) for each in sources if each.suffix in (".cu", ".cpp")]
            # nvcc hands its arguments to a shell, so the user's folder is the working directory and not one of them.
            _run([nvcc, *FLAGS, *targets, "--threads=0", "-I.", *units, "-ldl", "-o", str(draft)], headers)
    return PluginLibrary(path, version, cached)


def _headers(include: PathLike | None) -> Path:
    given = include or os.environ.get(INCLUDE_VARIABLE)
    for folder in (Path(given), Path(given) / "include") if given else map(Path, _USUAL_FOLDERS):
        if (folder / "NvInferRuntime.h").is_file():
            return folder
    raise (InputError if given else MachineError)(
        f"{f'{given} holds no' if given else 'There is no'} NvInferRuntime.h. TensorRT's headers are in its SDK and in "
        f"github.com/NVIDIA/TensorRT, not in its wheels. Name their folder with --include or {INCLUDE_VARIABLE}."
    )


def _version(headers: Path) -> str:
    macros = dict(re.findall(r"^#define (\w+) (\w+)", read_text(headers / "NvInferVersion.h", "header"), re.MULTILINE))
    parts = [macros.get(value := macros.get(f"NV_TENSORRT_{part}", ""), value) for part in ("MAJOR", "MINOR", "PATCH")]
    if not all(map(str.isdecimal, parts)) or tuple(map(int, parts[:2])) < OLDEST_TENSORRT:
        raise InputError(
            f"The headers in '{headers}' are not those of TensorRT 10.3 or later. Name others with --include."
        )
    return ".".join(parts)


def _run(command: list[str], folder: Path) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line or "fatal" in line] or [done.stderr]
        raise MachineError(
            f"nvcc cannot build the plugins: {one_line(errors[0])}. Check the CUDA toolkit, its C++ compiler and --gpu."
        )
    return done.stdout


def plugin_paths(libraries: Iterable[PathLike]) -> list[str]:
    paths = list(map(native_path, libraries))
    if missing := [path for path in paths if not os.path.isfile(path)]:
        raise InputError(f"The plugin library '{missing[0]}' does not exist. Check the path.")
    return paths
