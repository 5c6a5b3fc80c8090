"""The frozen result of planning: a type and a reason for each node. Lowering needs nothing else."""

from __future__ import annotations

import enum
import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, cast

import numpy as np
from pydantic import Field, field_serializer

from trtamp.artifacts.document import Document, Record
from trtamp.artifacts.pipeline import Pipeline
from trtamp.artifacts.shapes import Profile
from trtamp.errors import InputError
from trtamp.files import PathLike, reading, writing
from trtamp.lazy_arrays import open_arrays
from trtamp.numerics import DTYPES, FloatType, Precision

Scale = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Slot = Annotated[int, Field(ge=0)]
Shift = Annotated[int, Field(ge=-100, le=100)]


class Quantizer(Record):
    """Reads one input of a node through a quantized format."""

    input: Slot
    scale: Scale | tuple[Scale, ...] | None = None
    """None, for a weight: from its own peaks, or from the plan's edits. For an activation: measured at run time."""
    axis: Slot | None = None
    """For a weight: the axis that has one scale per index, or per block."""
    block: Annotated[int, Field(gt=0)] | None = None
    """For an activation: each block of its last axis has a scale from its own peak, and `scale` is the largest."""
    format: Precision | None = None
    """None: the node's own type."""
    per_token: bool = False
    """For an activation: each row is first divided by its own peak, so `scale` is for values within ±1."""


class Cause(enum.StrEnum):
    """Why a node has its type. Code looks at this, and people read the reason."""

    POLICY = "policy"
    """The planner's rules for the requested precision."""
    PIN = "pin"
    SOURCE = "source"
    """The source model already had this type."""
    UNSUPPORTED = "unsupported"
    """The operator, the opset or the calibration does not allow a narrower type."""
    NO_GAIN = "no-gain"
    TOLERANCE = "tolerance"
    SIZE = "size"
    """A budget for the weights had room for a wider type."""
    EVIDENCE = "evidence"
    """The data is too little, or too unlike real inputs, to prove a narrower type."""
    REFUSED = "refused"
    """TensorRT could not build it in the narrower type."""
    RAN_IN_FLOAT = "ran-in-float"
    """TensorRT ignored its quantizers."""
    TRAINING = "training"


class Decision(Record):
    """Fields that do not apply to `type` are ignored, so changing `type` alone always gives a valid plan."""

    op: str = ""
    type: Precision
    cause: Cause = Cause.POLICY
    reason: str = "set in the plan"
    quantizers: tuple[Quantizer, ...] = ()
    float_type: FloatType = "fp16"
    """For a quantized node: the type of its scales, bias and output."""
    fenced: bool = False
    """For a quantized node: a Max that changes no value follows it, so that TensorRT moves no split into it."""
    fp32_sums: bool = False
    """For a MatMul or the like in FP16: it accumulates in FP32."""
    fp32_inputs: tuple[Slot, ...] = ()
    mask_inputs: tuple[Slot, ...] = ()
    """Inputs whose huge values are made to fit: raised to `numerics.MASK_FLOOR` in FP16, and clipped in BF16."""
    input_shifts: dict[Slot, Shift] = Field(default_factory=dict)
    """In FP16: input i is read divided by 2**input_shifts[i]."""
    output_shift: Shift = 0

    @property
    def is_quantized(self) -> bool:
        return self.type not in DTYPES

    @property
    def computes_in(self) -> FloatType:
        return self.float_type if self.is_quantized else cast(FloatType, self.type)

    def format_at(self, slot: int) -> Precision:
        """The format through which a quantized node reads this input."""
        own = (each.format for each in self.quantizers if each.input == slot and self.is_quantized)
        return next(own, None) or self.type

    def because(self, cause: Cause, reason: str) -> Self:
        return self.replace(cause=cause, reason=reason)


class WeightEdit(Record):
    """An array for one input of one node. Other readers of that input are not affected.

    - values: replace a constant. Together they keep the model's function, unless they come from training.
    - integers, scales: the rounded weight.
    - factors: multiply an activation just before its quantizer. The rounded weight has their inverse.
    - correction: replaces a bias, to make up for the rounding of `layer`.

    All but the first kind lapse when their layer gets another format. Values with a `type` are smoothing, and
    lapse once nothing is quantized: they would only add rounding to weights that 16 bits may have held exactly.
    """

    node: str
    input: Slot
    role: Literal["values", "integers", "scales", "factors", "correction"] = "values"
    layer: str | None = None
    type: Precision | None = None
    """The format that the layer had at that input when the edit was made."""


class Plan(Document):
    kind: ClassVar[str] = "plan"

    model: str
    """SHA-256 of the source model."""
    precision: Precision
    opset: int
    outputs: tuple[str, ...] = ()
    pipeline: Pipeline | None = None
    io_type: FloatType | None = None
    narrow_weights: bool = True
    """Whether weights are stored in the type that reads them, rather than in FP32 behind a Cast."""
    plugins: bool = False
    """Whether Multicast and Requantize nodes are kept, rather than expanded."""
    speedups: tuple[str, ...] = ()
    """The exact rewrites that were made because they save work."""
    profiles: tuple[Profile, ...] = ()
    edits: tuple[WeightEdit, ...] = ()
    edits_digest: str | None = None
    verified: str | None = None
    """Its `fingerprint` when it was found to be within tolerance on real data."""
    nodes: dict[str, Decision]
    edit_values: tuple[Any, ...] = Field(default=(), exclude=True, repr=False)
    """One array for each of `edits`. They are stored beside the plan."""

    @field_serializer("nodes")
    def _brief(self, nodes: dict[str, Decision]) -> dict[str, Any]:
        return {name: decision.model_dump(exclude_defaults=True) for name, decision in nodes.items()}

    @property
    def types(self) -> set[Precision]:
        """Every format that it names."""
        formats = (each.format_at(quantizer.input) for each in self.nodes.values() for quantizer in each.quantizers)
        return {self.precision, *(each.type for each in self.nodes.values()), *formats}

    @property
    def fingerprint(self) -> str:
        """Of all that decides the engine's answers. Reasons and batch sizes do not."""
        fields = self.model_dump(mode="json", exclude_defaults=True, exclude={"verified", "plugins", "profiles"})
        fields["nodes"] = {
            name: {key: value for key, value in each.items() if key not in ("cause", "reason")}
            for name, each in fields["nodes"].items()
        }
        fields["sizes"] = sorted(
            {(name, span.min[1:], span.max[1:]) for each in self.profiles for name, span in each.items()}
        )
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    @property
    def keeps_smoothing(self) -> bool:
        return any(each.is_quantized for each in self.nodes.values())

    def edits_in_force(self) -> Iterator[tuple[WeightEdit, np.ndarray]]:
        smooths = self.keeps_smoothing
        for edit, values in zip(self.edits, self.edit_values, strict=True):
            if edit.role == "values" and edit.type and not smooths:
                continue
            layer = self.nodes.get(edit.layer or edit.node)
            # Factors and corrections belong to the rounded weight, which is input 1 of every refined layer.
            slot = edit.input if edit.role in ("integers", "scales") else 1
            if edit.role == "values" or (layer and layer.format_at(slot) == edit.type):
                yield edit, values

    def retyped(self, nodes: dict[str, Decision]) -> Self:
        """With other types, and smoothed as it is now, so that both plans' inner tensors can be compared."""
        smooths = self.keeps_smoothing
        edits = (each.replace(type=None) if smooths and each.role == "values" else each for each in self.edits)
        return self.replace(nodes=nodes, edits=tuple(edits))

    def with_edits(self, edits: dict[WeightEdit, np.ndarray]) -> Self:
        values = tuple(edits.values())
        return self.replace(edits=tuple(edits), edit_values=values, edits_digest=_digest(values))

    def save(self, path: PathLike) -> None:
        with writing(path):
            if self.edits:
                np.savez(_edits_path(path), *self.edit_values)
            Path(path).write_text(self.dumps(), encoding="utf-8")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        plan = super().load(path)
        if not plan.edits:
            return plan
        beside = _edits_path(path)
        with reading(beside, "plan's weight edits"):
            beside.stat()
        try:
            open_arrays(beside)  # it refuses sizes that the file cannot hold
            with np.load(beside, allow_pickle=False) as arrays:
                values = tuple(arrays[name] for name in arrays.files)
        except (ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error):
            values = ()
        if _digest(values) != plan.edits_digest or len(values) != len(plan.edits):
            raise InputError(f"'{beside}' is damaged or belongs to another plan. Copy it together with '{path}'.")
        return plan.replace(edit_values=values)


def _edits_path(path: PathLike) -> Path:
    return Path(path).with_name("plan.weights.npz")


def _digest(arrays: tuple[np.ndarray, ...]) -> str | None:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest() if arrays else None
