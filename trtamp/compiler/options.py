"""The options of `trtamp.compile`, checked once, before any work."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

from trtamp.artifacts.plan import Plan
from trtamp.data.decoding import Decoding
from trtamp.data.profiles import ShapeSpecs
from trtamp.data.samples import Data
from trtamp.errors import InputError, require_choice, suggestion
from trtamp.files import PathLike
from trtamp.graph.pins import Pin, PinSpecs, parse_pins
from trtamp.numerics import DTYPES, EIGHT_BIT, PRECISIONS, QUANTIZED, FloatType, Precision
from trtamp.planning.policy import OpLists, Policy
from trtamp.ptq.collect import Calibrator, check_options
from trtamp.ptq.stored import CalibrationSource
from trtamp.runtime.build_settings import BuildSettings
from trtamp.runtime.targets import MODULES, parse_gpus
from trtamp.verification.tolerance import ToleranceSpec

DECIDED_BY_A_PLAN = (
    *("calibrator", "calibration", "percentile", "granularity", "placement", "keep", "keep_op", "level", "promote"),
    *("allow", "deny", "op_lists", "narrow_weights", "outputs", "io_type"),
)


@dataclass(frozen=True)
class CompileOptions:
    """Each is the command line's option of the same name; docs/reference.md describes them."""

    precision: Precision | Literal["auto"] | None = None
    data: Data | None = None
    samples: int | None = None
    preprocess: str | None = None
    tokenizer: PathLike | None = None
    eval_data: Data | None = None
    labels: Any = None
    tolerance: ToleranceSpec = None
    require: str | Iterable[str] | Mapping[str, float] = ()
    calibrator: Calibrator = None
    percentile: float | None = None
    calibration: CalibrationSource | None = None
    reuse: bool = True
    granularity: str = "channel"
    placement: str = "fused"
    keep: PinSpecs = ()
    keep_op: PinSpecs = ()
    level: str | None = None
    promote: bool = True
    allow: Collection[str] = ()
    deny: Collection[str] = ()
    op_lists: OpLists | None = None
    narrow_weights: bool = True
    plan: PathLike | Plan | None = None
    outputs: Sequence[str] = ()
    io_type: FloatType | None = None
    shapes: ShapeSpecs = ()
    engine: bool = True
    backend: str | None = None
    gpu: str | Iterable[str] | None = None
    workspace: int | str | None = None
    timing_cache: PathLike | None = None
    version_compatible: bool = False
    hardware_compatible: bool = False
    plugins: bool = False
    include: PathLike | None = None
    ort_libraries: Sequence[PathLike] = ()
    plugin_libraries: Sequence[PathLike] = ()

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> CompileOptions:
        known = [each.name for each in fields(cls)]
        if unknown := [name for name in keywords if name not in known]:
            raise InputError(
                f"compile has no option {unknown[0]!r}.{suggestion(unknown[0], known)} See CompileOptions."
            )
        return cls(**keywords)

    def __post_init__(self) -> None:
        for name in ("tolerance", "require", "keep", "keep_op", "shapes", "gpu"):  # each is read more than once
            if isinstance(value := getattr(self, name), Iterator):
                object.__setattr__(self, name, tuple(value))
        for name in ("allow", "deny", "outputs", "ort_libraries", "plugin_libraries"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str | os.PathLike) else tuple(value))
        if self.precision == "uint8":
            raise InputError("TensorRT quantizes only to signed integers. Use --precision int8.")
        require_choice("precision", self.precision or "fp16", (*PRECISIONS, "auto"))
        if self.precision == "auto" and (self.plan is not None or not self.engine):
            raise InputError("--precision auto builds and times engines, so it takes neither --plan nor --no-engine.")
        require_choice("--io-type", self.io_type or "fp32", DTYPES)
        require_choice("granularity", self.granularity, ("channel", "tensor"))
        require_choice("backend", self.backend or "rtx", MODULES)
        check_options(None if self.dynamic else self.calibrator, self.percentile, self.placement)
        if self.dynamic and (self.calibration is not None or self.types & QUANTIZED.keys() != {"int8"}):
            raise InputError("--calibrator dynamic is for --precision int8, and takes no stored --calibration.")
        given = [
            each.name
            for each in fields(self)
            if each.name in DECIDED_BY_A_PLAN and getattr(self, each.name) not in (each.default, [])
        ]
        if self.plan is not None and given:
            raise InputError(
                f"--plan decides every type, so {given[0]} has no effect with it. Drop it, or edit the plan."
            )
        if self.calibrator is not None and EIGHT_BIT.isdisjoint(self.types) and self.precision not in ("int4", "auto"):
            raise InputError(
                f"--calibrator chooses scales, and {self.precision or 'fp16'} has none. Add --precision int8."
            )
        if self.data is None and self.eval_data is None and (self.labels is not None or self.samples is not None):
            raise InputError("--labels and --samples apply to data, and none is given. Add --data.")
        _ = self.shares, self.gpus, self.settings

    @cached_property
    def pins(self) -> tuple[Pin, ...]:
        return parse_pins(self.keep, self.keep_op)

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.preprocess, self.tokenizer)

    @property
    def dynamic(self) -> bool:
        return self.calibrator == "dynamic"

    @property
    def narrowest(self) -> Precision:
        return "fp16" if self.precision is None or self.precision == "auto" else self.precision

    @cached_property
    def settings(self) -> BuildSettings:
        return BuildSettings.of(self.workspace, self.timing_cache, self.version_compatible, self.hardware_compatible)

    @property
    def types(self) -> set[str]:
        return {self.narrowest, *(pin.type for pin in self.pins)}

    @cached_property
    def gpus(self) -> tuple[int, ...]:
        return parse_gpus(self.gpu)

    @property
    def policy(self) -> Policy:
        level = self.level or ("classes" if self.op_lists else "measured")
        return Policy(level, self.promote, self.allow, self.deny, self.op_lists, self.narrow_weights)

    @cached_property
    def shares(self) -> dict[str, float]:
        """The least share of the multiply-adds that each type must have."""
        specs = self.require
        if isinstance(specs, Mapping):
            specs = [f"{kind}={share}" for kind, share in specs.items()]
        shares = {}
        for spec in [specs] if isinstance(specs, str) else specs:
            kind, _, text = (part.strip().lower() for part in spec.partition("="))
            try:
                shares[kind] = float(text)
            except ValueError:
                shares[kind] = math.nan
            if kind not in PRECISIONS or not 0 <= shares[kind] <= 1:
                raise InputError(
                    f"Cannot read --require {spec!r}. Write a type and a share from 0 to 1, as in int8=0.8."
                )
        return shares
