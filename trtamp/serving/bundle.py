"""The files behind an Engine, checked against their manifest before TensorRT or the simulator reads them."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import ConfigDict, Field

from trtamp.documents import Document, Record
from trtamp.errors import InputError, MachineError
from trtamp.files import PathLike, digest_of, read_text, reading
from trtamp.plan import Profile, ShapeValues
from trtamp.runtime.targets import MODULES, OLDEST_COMPATIBLE_GPU, TITLES
from trtamp.serving.contract import TensorSpec

MODEL, WEIGHTS, ENGINE, MANIFEST = "model.onnx", "model.onnx.data", "model.engine", "manifest.json"
OWN_PLUGINS = "libtrtamp_plugins.so"

FileName = Annotated[str, Field(pattern=r"^[^/\\]+$")]


class _Part(Record):
    model_config = ConfigDict(extra="ignore")


class Declared(_Part):
    dtype: str
    shape: tuple[int | str | None, ...] | None


class Stored(_Part):
    bytes: int
    sha256: str


class Built(_Part):
    backend: Annotated[str, Field(pattern=f"^({'|'.join(MODULES)})$")]
    version: str
    gpus: tuple[str, ...]
    version_compatible: bool = False
    hardware_compatible: bool = False
    plugins: tuple[FileName, ...] = ()
    shape_values: dict[str, ShapeValues] = Field(default_factory=dict)

    def require_version(self, installed: str) -> None:
        built, found = (list(map(int, re.findall(r"\d+", each)[:3])) for each in (self.version, installed))
        if found != built and not (self.version_compatible and found[:1] == built[:1] and found > built):
            raise MachineError(
                f"The engine was built with {TITLES[self.backend]} {self.version}, and {installed} is installed. Run "
                f"`pip install {MODULES[self.backend].replace('_', '-')}=={self.version}`, or build it again here "
                f"from the folder's {MODEL} with `trtamp build`."
            )

    def require_gpu(self, name: str, capability: int) -> None:
        if f"sm{capability}" in self.gpus or (self.hardware_compatible and capability >= OLDEST_COMPATIBLE_GPU):
            return
        targets = "sm80 and later" if self.hardware_compatible else ", ".join(self.gpus)
        raise MachineError(
            f"The engine was built for {targets}, and this {name} is sm{capability}. Build it again here from the "
            f"folder's {MODEL} with `trtamp build`."
        )


class Contents(Document):
    """The part of the manifest that serving reads. The whole one would import the compiler and ONNX Runtime."""

    model_config = ConfigDict(extra="ignore")
    kind: ClassVar[str] = "manifest"

    failure: str | None = None
    inputs: dict[str, Declared]
    outputs: dict[str, Declared]
    profiles: tuple[Profile, ...] = ()
    engine: Built | None = None
    files: dict[FileName, Stored]

    def specs(self) -> tuple[dict[str, TensorSpec], dict[str, TensorSpec]]:
        inputs, outputs = (
            {name: tensor_spec(name, each.dtype, each.shape) for name, each in side.items()}
            for side in (self.inputs, self.outputs)
        )
        return inputs, outputs


def tensor_spec(name: str, dtype: object, shape: Iterable[int | str | None] | None) -> TensorSpec:
    try:
        known = np.dtype(str(dtype))
    except TypeError:
        known = np.dtype(object)
    if known.kind in "OSU":
        raise InputError(f"{name!r} is not a numeric tensor, so no engine has it. Cut the graph with --outputs.")
    return TensorSpec(known, None if shape is None else tuple(shape))


@dataclass(frozen=True)
class Bundle:
    path: Path
    """As given: an output folder, or one file."""
    folder: Path
    contents: Contents | None

    @classmethod
    def open(cls, given: PathLike) -> Bundle:
        if not isinstance(given, str | os.PathLike):
            raise InputError(f"An engine is a path, not a {type(given).__name__}. Save a result with its `save` first.")
        path = Path(given)
        with reading(path, "engine"):
            path.stat()
        folder = path if path.is_dir() else path.parent
        if not (folder / MANIFEST).exists() or (folder != path and path.name not in (MODEL, ENGINE)):
            return cls(path, folder, None)
        # A file that is named inside its output folder gets the folder's checks. Other tools write manifests too.
        text = read_text(folder / MANIFEST, "manifest")
        ours = folder == path or "trtamp.manifest" in text
        return cls(path, folder, Contents.loads(text, folder / MANIFEST) if ours else None)

    @property
    def built(self) -> Built | None:
        return self.contents.engine if self.contents else None

    def model_file(self) -> Path:
        if self.path == self.folder or self.contents:
            path = self.folder / MODEL
        elif self.path.suffix.lower() == ".onnx":
            path = self.path
        else:
            raise InputError(
                f"The simulator runs ONNX, and cannot run '{self.path}'. Give the folder that `trtamp compile` wrote."
            )
        self._require_size(path.name)
        return path

    def engine_file(self) -> Path:
        path = self.folder / ENGINE if self.path == self.folder or self.contents else self.path
        if self.path == self.folder and not self.built and not path.exists():
            raise InputError(
                f"'{self.folder}' holds no engine. Give a folder that `trtamp compile` wrote without --no-engine, or "
                "run its ONNX file on the CPU with --simulate (simulate=True in Python)."
            )
        self._require_size(path.name)
        return path

    def read_engine(self) -> tuple[bytes, str]:
        """The bytes that were checked are the bytes that are loaded. Also returns their SHA-256."""
        path = self.engine_file()
        with reading(path, "engine"):
            plan = path.read_bytes()
        digest = hashlib.sha256(plan).hexdigest()
        self.verify(path.name, digest)
        return plan, digest

    def verify(self, name: str, digest: str | None = None) -> None:
        """A file that the manifest does not list passes."""
        if stored := self._require_size(name):
            with reading(self.folder / name, "file"):
                if (digest or digest_of(self.folder / name)) != stored.sha256:
                    raise self._damaged(name, "has been altered: its SHA-256 is not the manifest's")

    def plugins(self, given: Iterable[PathLike]) -> list[Path]:
        """Every library that the engine needs. One that is given stands in for the folder's of the same name."""
        paths = [Path(each).absolute() for each in ([given] if isinstance(given, str | os.PathLike) else given)]
        if missing := [path for path in paths if not path.is_file()]:
            raise InputError(f"The plugin library '{missing[0]}' does not exist. Check the path.")
        stored = self.contents.files if self.contents else {}
        for name in dict.fromkeys([*(self.built.plugins if self.built else ()), *({OWN_PLUGINS} & stored.keys())]):
            if name in {path.name for path in paths}:
                continue
            if not (self.folder / name).is_file():
                raise InputError(
                    f"The engine needs the plugin library {name!r}, which is not in '{self.folder}'. Put it there, or "
                    "name it with --plugin-library (plugin_libraries in Python)."
                )
            self.verify(name)
            paths.append((self.folder / name).absolute())
        return paths

    def _require_size(self, name: str) -> Stored | None:
        if stored := self.contents.files.get(name) if self.contents else None:
            if not (self.folder / name).is_file():
                raise self._damaged(name, "is missing")
            if (size := (self.folder / name).stat().st_size) != stored.bytes:
                what = "is truncated" if size < stored.bytes else "has been altered"
                raise self._damaged(name, f"{what}: it has {size:,} bytes, and the manifest says {stored.bytes:,}")
        return stored

    def _damaged(self, name: str, how: str) -> InputError:
        return InputError(f"'{self.folder / name}' {how}. Copy the whole folder again, or compile the model again.")
