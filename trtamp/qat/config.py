"""How a network is quantized for training."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from trtamp.errors import InputError, listed, require_choice, suggestion
from trtamp.graph.op_table import OPERATORS
from trtamp.numerics import FORMATS, PRECISIONS, Precision
from trtamp.planning.qdq.sites import FIXED_PLACEMENTS
from trtamp.qat.observers import RECORDERS

POWERS_OF_TWO = ("CEIL", "ROUND", "FLOOR", "NOTROUND")
ROUND_MODES = ("HALF_TO_EVEN", "HALF_AWAY_FROM_ZERO")

_OPERATOR_LISTS = ("record_layers", "skip_inputs_layers", "skip_outputs_layers", "shared_scales")


@dataclass(frozen=True)
class Config:
    """The defaults are NNabla's. docs/training.md describes each field."""

    dtype: Precision = "int8"
    precision_mode: str = "SIM_QNN"
    zero_point: bool = False
    channel_wise: bool = False
    channel_last: bool = False
    narrow_range: bool = False
    round_mode: str = "HALF_TO_EVEN"
    pow2: str = "ROUND"
    bn_folding: bool = False
    bn_self_folding: bool = False
    skip_bias: bool = False
    recorder_weight: str = "MinMaxMinMax"
    recorder_activation: str = "MaxMva"
    recorder_position: str = "BEFORE"
    record_layers: Collection[str] = ()
    skip_inputs_layers: Collection[str] = ("Conv", "ConvTranspose")
    skip_outputs_layers: Collection[str] = ("Gemm",)
    niter_to_recording: int = 0
    niter_to_training: int | None = None
    learning_rate_scale: float = 0.1
    placement: str = "full"
    shared_scales: Collection[str] = ("Add", "Concat")
    learn_scales: bool = False
    post_training: bool = False

    def __post_init__(self) -> None:
        for name, choices in {
            "dtype": PRECISIONS,
            "placement": FIXED_PLACEMENTS,
            "pow2": POWERS_OF_TWO,
            "round_mode": ROUND_MODES,
            "recorder_weight": RECORDERS,
            "recorder_activation": RECORDERS,
            "recorder_position": ("BEFORE", "BOTH"),
        }.items():
            require_choice(name, getattr(self, name), choices)
        for name in _OPERATOR_LISTS:
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
            if unknown := [each for each in getattr(self, name) if each not in OPERATORS]:
                hint = suggestion(unknown[0], OPERATORS)
                raise InputError(f"{name} holds {listed(unknown)}, which is not an ONNX operator.{hint}")
        if self.precision_mode != "SIM_QNN":
            raise InputError(
                f"Training runs float operators between quantizers, so precision_mode is 'SIM_QNN', not "
                f"{self.precision_mode!r}. The exported engine is the form that uses integers where it can."
            )
        if self.dtype == "nvfp4":
            raise InputError("Training has no NVFP4. Use `trtamp compile --precision nvfp4`, or train for fp8.")
        if self.zero_point:
            raise InputError("TensorRT takes no zero points. Leave zero_point off.")
        if not 0 < self.learning_rate_scale < float("inf"):
            raise InputError(f"learning_rate_scale is {self.learning_rate_scale}. Give a number above zero.")
        if FORMATS[self.dtype].blocks and not self.post_training:
            raise InputError(
                f"{self.dtype.upper()}'s blocks have no recorder. Use Config.from_post_training(dtype={self.dtype!r})."
            )

    @classmethod
    def tensorrt(cls, **changes: Any) -> Config:
        """NNabla's preset for TensorRT."""
        layers = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Relu")
        return cls(**{"bn_folding": True, "bn_self_folding": True, "record_layers": layers, **changes})

    @classmethod
    def from_post_training(cls, **changes: Any) -> Config:
        """What `finetune` uses: it starts from the result of `compile`, and learns the scales too."""
        preset: dict[str, Any] = {
            "post_training": True,
            "learn_scales": True,
            "channel_wise": True,
            "bn_folding": True,
            "skip_bias": True,
            "pow2": "NOTROUND",
            "placement": "fused",
            "skip_inputs_layers": (),
            "skip_outputs_layers": (),
            "shared_scales": ("Concat",),
        }
        return cls(**preset | changes)
