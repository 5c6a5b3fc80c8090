"""Compiles FP32 ONNX models to verified reduced-precision TensorRT engines."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from trtamp.errors import BuildError, InputError, MachineError, ToleranceError, TrtampError

if TYPE_CHECKING:
    from trtamp.calibration.observing import Collector
    from trtamp.pipeline.benchmarking import bench
    from trtamp.pipeline.building import build
    from trtamp.pipeline.calibrating import calibrate
    from trtamp.pipeline.comparing import compare
    from trtamp.pipeline.compiling import compile
    from trtamp.pipeline.converting import convert
    from trtamp.pipeline.debugging import debug
    from trtamp.pipeline.demonstrating import demo
    from trtamp.pipeline.diagnosing import doctor
    from trtamp.pipeline.exporting import export_triton
    from trtamp.pipeline.finetuning import finetune
    from trtamp.pipeline.inspecting import inspect
    from trtamp.pipeline.options import CompileOptions
    from trtamp.pipeline.plugging import build_plugins
    from trtamp.pipeline.running import run
    from trtamp.plan import Plan
    from trtamp.planning.policy import OpLists
    from trtamp.progress import Progress
    from trtamp.ranges import Calibration
    from trtamp.reporting.folder import Result
    from trtamp.serving.engine import Engine

__version__ = "0.1.0"

# ONNX Runtime otherwise reports the models that it loads to its maker. It reads this once, when it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "BuildError",
    "Calibration",
    "Collector",
    "CompileOptions",
    "Engine",
    "InputError",
    "MachineError",
    "OpLists",
    "Plan",
    "Progress",
    "Result",
    "ToleranceError",
    "TrtampError",
    "bench",
    "build",
    "build_plugins",
    "calibrate",
    "compare",
    "compile",
    "convert",
    "debug",
    "demo",
    "doctor",
    "export_triton",
    "finetune",
    "inspect",
    "run",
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
    "Engine": "serving.engine",
    "run": "pipeline.running",
    "bench": "pipeline.benchmarking",
    "export_triton": "pipeline.exporting",
    "convert": "pipeline.converting",
    "finetune": "pipeline.finetuning",
    "compare": "pipeline.comparing",
    "debug": "pipeline.debugging",
}


def __getattr__(name: str) -> Any:
    if name in ("numerics", "conversions", "qat"):
        return importlib.import_module(f"trtamp.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'trtamp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trtamp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
