"""`trtamp.calibrate`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trtamp.artifacts.calibration import Calibration
from trtamp.config import configurable
from trtamp.data.samples import Data
from trtamp.errors import InputError
from trtamp.files import PathLike, files_read, read_text
from trtamp.graph.load import load_model
from trtamp.options import CalibrateOptions
from trtamp.passes.context import Context
from trtamp.passes.standard import prepare_graph
from trtamp.planning.qdq.sites import tensors_to_quantize
from trtamp.progress import Progress
from trtamp.ptq.collect import check_options, choose_scales, collect
from trtamp.ptq.observe import Collector
from trtamp.ptq.scales import merge_statistics
from trtamp.ptq.stored import CalibrationSource, stored_calibration
from trtamp.torch_export import ModelOrModule, as_onnx
from trtamp.verification.input_probe import InputProbe


@configurable(CalibrateOptions)
def calibrate(
    model: ModelOrModule | None = None,
    data: Data | None = None,
    output: PathLike | None = None,
    *,
    merge: Iterable[CalibrationSource] = (),
    file_format: str | None = None,
    progress: bool | Progress = False,
    **options: Any,
) -> Calibration:
    """Observe `model` on all of `data`, and choose its INT8 scales.

    `merge` joins stored calibrations with each other and with that one. One stored calibration alone is converted, or
    given new scales if a `calibrator` is named. `output` is written only once everything has worked.
    `options` are the fields of `CalibrateOptions`.
    """
    chosen, progress = CalibrateOptions.of({**options, "data": data}), Progress.of(progress)
    calibrator, percentile = chosen.calibrator, chosen.percentile
    check_options(calibrator, percentile, chosen.placement)
    merge = [merge] if isinstance(merge, str | os.PathLike | Calibration) else list(merge)
    if data is None and not merge:
        raise InputError("There is nothing to calibrate on. Give real inputs with --data, or shards with --merge.")
    if model is None and data is not None:
        raise InputError("Calibrating on data needs the model. Give its path.")
    if output is not None:
        _check_output(Path(output), files_read(model, chosen))
    if model is not None:
        model, chosen, _ = as_onnx(model, chosen, progress)
        data = chosen.data
    with progress.stage("load"):
        source = None if model is None else load_model(model, chosen.ort_libraries)
        shards = [stored_calibration(each, source) for each in merge]
    if source is not None and data is not None:
        inputs = InputProbe(source, chosen)
        with progress.stage("read data"):
            read = inputs.read(data, chosen.samples)
        with progress.stage("clean up"):
            prepared, _ = prepare_graph(source, Context(["int8"]))
        collector = calibrator if isinstance(calibrator, Collector) else None
        shards.append(collect(prepared, read, tensors_to_quantize(prepared, chosen.placement), collector, progress))
    if isinstance(calibrator, Collector) and (len(shards) > 1 or data is None):
        raise InputError("A collector sees only the data of one run, so it cannot be used with stored calibrations.")
    methods = {(shard.method, shard.percentile) for shard in shards if shard.scales}
    if calibrator is None and len(methods) > 1:
        raise InputError("The shards used different calibrators. Say which one to use with --calibrator.")
    calibration = shards[0] if len(shards) == 1 else merge_statistics(shards)
    if calibrator is None and len(shards) > 1 and methods:
        calibrator, percentile = methods.pop()
    calibration = choose_scales(calibration, calibrator, percentile, progress)
    if output is not None:
        with progress.stage("write"):
            calibration.save(output, file_format)
    return calibration


def _check_output(path: Path, inputs: tuple[Path, ...]) -> None:
    if path.is_dir() or path.resolve() in inputs:
        raise InputError(f"'{path}' is a folder or an input of this run. Choose another file with -o.")
    if path.is_file() and path.stat().st_size:
        try:
            Calibration.loads(read_text(path, "file"), path)
        except InputError:
            raise InputError(
                f"'{path}' exists and is not a calibration. Remove it, or choose another file with -o."
            ) from None
