"""What an output folder holds, what it was made from, and what was verified."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from trtamp.artifacts.document import Document, Report
from trtamp.artifacts.estimate import Estimate
from trtamp.artifacts.pipeline import Pipeline
from trtamp.artifacts.shapes import Profile, ShapeValues
from trtamp.artifacts.verification import Verification

MODEL, WEIGHTS, ENGINE, PLUGIN_LIBRARY = "model.onnx", "model.onnx.data", "model.engine", "libtrtamp_plugins.so"
PLAN, CALIBRATION, REFINEMENT = "plan.json", "calibration.json", "refinement.json"
REFERENCE_INPUTS, REFERENCE_OUTPUTS = "reference.inputs.json", "reference.outputs.json"
REPORT, MANIFEST = "report.html", "manifest.json"

FileName = Annotated[str, Field(pattern=r"^[^/\\]+$")]


class TensorInfo(Report):
    dtype: str
    shape: tuple[int | str | None, ...] | None


class StoredFile(Report):
    bytes: int
    sha256: str


class Source(Report):
    name: str
    sha256: str
    weight_bytes: int


class Recipe(Report):
    """What a calibration was made from, so that a later compile can tell whether it would make the same."""

    fingerprint: str
    pins: tuple[str, ...]


class EngineLayer(Report):
    name: str
    kind: str
    eight_bit: bool
    """It multiplies two 8-bit operands."""
    nodes: tuple[str, ...]
    """The ONNX nodes that it does, or does a part of."""
    type: str | None = None
    """That of its first float operand."""
    four_bit: bool = False
    """It multiplies two FP4 operands."""

    @property
    def narrow_bits(self) -> int | None:
        return 4 if self.four_bit else 8 if self.eight_bit else None


class EngineInfo(Report):
    backend: Literal["tensorrt", "rtx"]
    version: str
    gpus: tuple[str, ...]
    bytes: int
    layers: tuple[EngineLayer, ...]
    """Those of the first profile. Empty where the builder did not describe them."""
    in_float_elsewhere: tuple[str, ...] = ()
    """Nodes that are quantized in the first profile, and not in every other."""
    version_compatible: bool = False
    """Later releases of the same major version load it too."""
    hardware_compatible: bool = False
    """Every GPU from sm80 on loads it."""
    sparse_weights: bool = False
    plugins: tuple[FileName, ...] = ()
    """File names of the plugin libraries that it was built with."""
    shape_values: dict[str, ShapeValues] = Field(default_factory=dict)
    """For each input whose values set a shape."""


class BuildRequest(Report):
    """What a build elsewhere needs to make the engine that was asked for, besides the profiles."""

    backend: Literal["tensorrt", "rtx"] | None = None
    gpus: tuple[str, ...] = ()
    """Those that were asked for."""
    workspace: int | None = None
    version_compatible: bool = False
    hardware_compatible: bool = False
    sparse_weights: bool = False
    plugins: tuple[FileName, ...] = ()
    """File names of the user's own plugin libraries."""
    shape_values: dict[str, ShapeValues] = Field(default_factory=dict)


class SavedReference(Report):
    samples: int
    mean_errors: dict[str, float]
    """By output: the most that an engine's mean absolute error may be, in any sample."""


class ShapeCheck(Report):
    shapes: str
    engine_db: float
    simulated_db: float
    passed: bool


class GpuCheck(Report):
    device: str
    latency_ms: float | None = None
    """The median at the opt shapes, without transfers."""
    fp16_latency_ms: float | None = None
    """Of the same graph with no quantizers."""
    verification: Verification | None = None
    shapes: tuple[ShapeCheck, ...] = ()


class Batching(Report):
    """Whether samples that share a call keep their own answers."""

    mixing: str | None = None
    """Why they do not."""
    slight: bool = False
    """They share only scales that are measured at run time."""


class DataInfo(Report):
    fingerprints: tuple[str, ...]
    samples: int
    calibrator: str | None
    provider: str | None = None
    recipe: Recipe | None = None


class Manifest(Document, Report):
    kind: ClassVar[str] = "manifest"

    failure: str | None = None
    precision: str | None = None
    """What was asked for. None for a graph that came with its types."""
    source: Source
    calibration: DataInfo | None = None
    versions: dict[str, str]
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    pipeline: Pipeline | None = None
    """What the engine does before and after the source model, and what stays with its caller."""
    profiles: tuple[Profile, ...] = ()
    node_types: dict[str, int]
    multiply_adds: dict[str, float] = Field(default_factory=dict)
    """The share of them in each type."""
    widened: tuple[str, ...] = ()
    """The nodes that fell back to a higher precision."""
    verification: Verification | None = None
    verified_earlier: bool = False
    """It is a replay, with no data, of a plan that was verified."""
    batching: Batching | None = None
    """None where that is not known."""
    build: BuildRequest = BuildRequest()
    reference: SavedReference | None = None
    engine: EngineInfo | None = None
    estimate: Estimate | None = None
    """At the first profile's opt shapes, with the costliest layers."""
    no_gain: bool = False
    """Most of the MACs are not in the type that was asked for, because it would be no faster."""
    ran_on_gpu: bool = False
    gpu: GpuCheck | None = None
    command: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    files: dict[FileName, StoredFile] = Field(default_factory=dict)
    seconds: dict[str, float] = Field(default_factory=dict)
