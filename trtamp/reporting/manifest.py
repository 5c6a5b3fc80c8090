"""What an output folder holds, what it was made from, and what was verified."""

from __future__ import annotations

from importlib import metadata
from typing import ClassVar

from pydantic import Field

from trtamp import __version__
from trtamp.comparison.verifier import Verification
from trtamp.documents import Document, Record
from trtamp.graph.model import Variable
from trtamp.plan import Profile
from trtamp.runtime.building import EngineInfo


class TensorInfo(Record):
    dtype: str
    shape: tuple[int | str | None, ...] | None

    @classmethod
    def of(cls, variable: Variable) -> TensorInfo:
        return cls(dtype=str(variable.dtype), shape=variable.shape)


class StoredFile(Record):
    bytes: int
    sha256: str


class Source(Record):
    name: str
    sha256: str
    weight_bytes: int


class Recipe(Record):
    """What a calibration was made from, so that a later compile can tell whether it would make the same."""

    fingerprint: str
    pins: tuple[str, ...]


class ShapeCheck(Record):
    shapes: str
    engine_db: float
    simulated_db: float
    passed: bool


class GpuCheck(Record):
    device: str
    latency_ms: float
    """The median at the usual shapes, without transfers."""
    verification: Verification | None = None
    shapes: tuple[ShapeCheck, ...] = ()


class DataInfo(Record):
    fingerprints: tuple[str, ...]
    samples: int
    calibrator: str | None
    recipe: Recipe | None = None


class Manifest(Document):
    kind: ClassVar[str] = "manifest"

    failure: str | None = None
    precision: str | None = None
    """What was asked for. None for a graph that came with its types."""
    source: Source
    calibration: DataInfo | None = None
    versions: dict[str, str]
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    profiles: tuple[Profile, ...] = ()
    node_types: dict[str, int]
    multiply_adds: dict[str, float] = Field(default_factory=dict)
    """The share of them in each type."""
    widened: tuple[str, ...] = ()
    verification: Verification | None = None
    engine: EngineInfo | None = None
    ran_on_gpu: bool = False
    gpu: GpuCheck | None = None
    command: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    files: dict[str, StoredFile] = Field(default_factory=dict)
    seconds: dict[str, float] = Field(default_factory=dict)


def library_versions() -> dict[str, str]:
    import onnxruntime  # its distribution goes by several names

    others = {name: metadata.version(name) for name in ("numpy", "onnx", "onnx-graphsurgeon", "polygraphy")}
    return {"trtamp": __version__, **others, "onnxruntime": onnxruntime.__version__}
