"""`trtamp.compile`."""

from __future__ import annotations

from typing import Any

from trtamp.compiler.auto_precision import compile_fastest
from trtamp.compiler.driver import compile_model
from trtamp.config import configurable
from trtamp.files import PathLike, files_read
from trtamp.options import CompileOptions
from trtamp.progress import Progress
from trtamp.reporting.result import Draft, Result, deliver
from trtamp.torch_export import ModelOrModule, as_onnx


@configurable(CompileOptions)
def compile(
    model: ModelOrModule, output: PathLike | None = None, *, progress: bool | Progress = False, **options: Any
) -> Result:
    """Make a verified TensorRT engine from an FP32 model. `options` are the fields of `CompileOptions`.

    With `output`, the result is saved there. If it is out of tolerance or cannot be built, the error's `result` holds
    what was made, and that is saved to `output`.failed instead.
    """
    chosen = CompileOptions.of(options)
    run = compile_fastest if chosen.precision == "auto" else compile_model

    def make() -> Draft:
        origin, settled, notes = as_onnx(model, chosen, stages := Progress.of(progress))
        return run(origin, settled, stages, output).noting(notes)

    return deliver(make, output, files_read(model, chosen))
