"""Compiles FP32 ONNX models to verified reduced-precision TensorRT engines."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from trtamp.errors import BuildError, InputError, MachineError, ToleranceError, TrtampError

if TYPE_CHECKING:
    from trtamp.calibration.observing import Collector
    from trtamp.pipeline.building import build
    from trtamp.pipeline.calibrating import calibrate
    from trtamp.pipeline.compiling import compile
    from trtamp.pipeline.demonstrating import demo
    from trtamp.pipeline.diagnosing import doctor
    from trtamp.pipeline.inspecting import inspect
    from trtamp.pipeline.options import CompileOptions
    from trtamp.pipeline.plugging import build_plugins
    from trtamp.plan import Plan
    from trtamp.planning.policy import OpLists
    from trtamp.progress import Progress
    from trtamp.ranges import Calibration
    from trtamp.reporting.folder import Result

__version__ = "0.1.0"

# ONNX Runtime otherwise reports the models that it loads to its maker. It reads this once, when it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "BuildError",
    "Calibration",
    "Collector",
    "CompileOptions",
    "InputError",
    "MachineError",
    "OpLists",
    "Plan",
    "Progress",
    "Result",
    "ToleranceError",
    "TrtampError",
    "build",
    "build_plugins",
    "calibrate",
    "compile",
    "demo",
    "doctor",
    "inspect",
]

# Loaded on first use, so that `import trtamp` and `trtamp --help` are instant.
_HOMES = {
    "Calibration": "ranges",
    "Collector": "calibration.observing",
    "CompileOptions": "pipeline.options",
    "OpLists": "planning.policy",
    "Plan": "plan",
    "Progress": "progress",
    "Result": "reporting.folder",
    "build": "pipeline.building",
    "build_plugins": "pipeline.plugging",
    "calibrate": "pipeline.calibrating",
    "compile": "pipeline.compiling",
    "demo": "pipeline.demonstrating",
    "doctor": "pipeline.diagnosing",
    "inspect": "pipeline.inspecting",
}


def __getattr__(name: str) -> Any:
    if name == "numerics":
        return importlib.import_module("trtamp.numerics")
    if name not in _HOMES:
        raise AttributeError(f"module 'trtamp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trtamp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
