"""`trtamp.calibrate`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from trtamp.calibration.observing import Collector, Listener, observe
from trtamp.calibration.scales import check_calibrator, merge_statistics, scales_from_ranges, with_scales
from trtamp.data.decoding import Decoding
from trtamp.data.samples import Data, Samples
from trtamp.errors import InputError, listed, require_choice
from trtamp.files import PathLike, read_text
from trtamp.graph.loading import ModelSource, load_model
from trtamp.graph.model import Model
from trtamp.pipeline.preparing import Inputs, input_files, prepare
from trtamp.planning.bounds import tensors_to_measure
from trtamp.planning.facts import Facts
from trtamp.planning.placement import PLACEMENTS, tensors_to_quantize
from trtamp.progress import Progress
from trtamp.ranges import Calibration
from trtamp.simulation.widening import widen

CalibrationSource = PathLike | Calibration | Mapping[str, Sequence[float]]
Calibrator = str | Collector | None


def calibrate(
    model: ModelSource | None = None,
    data: Data | None = None,
    output: PathLike | None = None,
    *,
    samples: int | None = None,
    preprocess: str | None = None,
    tokenizer: PathLike | None = None,
    calibrator: Calibrator = None,
    percentile: float | None = None,
    placement: str = "fused",
    merge: Iterable[CalibrationSource] = (),
    file_format: str | None = None,
    ort_libraries: Iterable[PathLike] = (),
    progress: bool | Progress = False,
) -> Calibration:
    """Observe `model` on all of `data`, and choose its INT8 scales.

    `merge` joins stored calibrations with each other and with that one. One stored calibration alone is converted, or
    given new scales if a `calibrator` is named. `output` is written only once everything has worked.
    """
    progress = Progress.of(progress)
    check_options(calibrator, percentile, placement)
    merge = [merge] if isinstance(merge, str | os.PathLike | Calibration) else list(merge)
    if data is None and not merge:
        raise InputError("There is nothing to calibrate on. Give real inputs with --data, or shards with --merge.")
    if model is None and data is not None:
        raise InputError("Calibrating on data needs the model. Give its path.")
    if output is not None:
        _check_output(Path(output), input_files(model, data))
    with progress.stage("load"):
        source = None if model is None else load_model(model, ort_libraries)
        shards = [stored_calibration(each, source) for each in merge]
    if source is not None and data is not None:
        inputs = Inputs(source, Decoding(preprocess, tokenizer))
        with progress.stage("read data"):
            read = inputs.tried(inputs.read(data, samples))
        with progress.stage("clean up"):
            prepared, _ = prepare(source, ["int8"])
        collector = calibrator if isinstance(calibrator, Collector) else None
        shards.append(collect(prepared, read, tensors_to_quantize(prepared, placement), collector, progress))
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


def check_options(calibrator: Calibrator, percentile: float | None, placement: str) -> None:
    require_choice("placement", placement, PLACEMENTS)
    if not isinstance(calibrator, str | Collector | None):
        raise InputError("A calibrator is a name, or an object with the methods start, collect and ranges.")
    check_calibrator(calibrator if isinstance(calibrator, str) else "auto", percentile)


def collect(
    model: Model,
    samples: Samples,
    counted: Sequence[str],
    collector: Collector | None,
    progress: Progress,
    listener: Listener | None = None,
) -> Calibration:
    """The ranges that planning needs, and histograms of `counted`. It has scales only if a collector chose them."""
    if counted:
        with progress.stage("load"):
            from trtamp.calibration.counting import warm_up  # Numba takes a third of a second to load

            warm_up()
    if collector:
        collector.start(list(counted))
    with progress.stage("observe", samples.count) as advance:
        seen = observe(
            widen(model, rounding=False), samples, tensors_to_measure(model), counted, collector, advance, listener
        )
    ranges = seen.ranges
    if doubts := Facts(model, ranges).in_doubt():
        with progress.stage("observe", samples.count) as advance:
            ranges = ranges | observe(widen(model, rounding=False), samples, doubts, advance=advance).ranges
    calibration = Calibration(
        model=model.digest,
        data=(samples.digest,),
        samples=samples.count,
        method="custom" if collector else "none",
        shapes=samples.shapes,
        ranges=ranges,
        histograms=seen.histograms,
    )
    if not collector:
        return calibration
    table = collector.ranges()
    if missing := [name for name in seen.histograms if name not in table]:
        raise InputError(
            f"The collector gave no range for {listed(missing)}. It must give one for each tensor it was told of."
        )
    return calibration.replace(
        scales=scales_from_ranges({name: table[name] for name in seen.histograms}, "The collector")
    )


def choose_scales(
    calibration: Calibration, calibrator: Calibrator, percentile: float | None, progress: Progress
) -> Calibration:
    """Scales that are already there stay, unless a calibrator is named."""
    if isinstance(calibrator, Collector) or (calibrator is None and calibration.scales):
        return calibration
    with progress.stage("choose scales"):
        return with_scales(calibration, calibrator or "auto", percentile)


def stored_calibration(stored: CalibrationSource, source: Model | None) -> Calibration:
    """Read a calibration, a TensorRT cache or a {tensor: (low, high)} table, and refuse it if it is stale."""
    if isinstance(stored, Mapping):
        calibration = Calibration(method="table", scales=scales_from_ranges(stored, "The range table"))
    else:
        calibration = stored if isinstance(stored, Calibration) else Calibration.load(stored)
    what = f"The calibration '{stored}'" if isinstance(stored, str | os.PathLike) else "The calibration"
    if source is None:
        return calibration
    if calibration.model not in (None, source.digest):
        raise InputError(
            f"{what} is stale: it was made for another model, or an earlier state of this one. Calibrate again."
        )
    if calibration.model is None:
        # A cache has no hash. It also names TensorRT's own tensors, so most of its names need not be the model's.
        tensors = source.tensors()
        unknown = [name for name in calibration.scales if name not in tensors]
        known = set(calibration.scales) - set(unknown) - {each.name for each in (*source.inputs, *source.outputs)}
        if unknown and (
            calibration.method == "table" or (not known and any(not name.startswith("(") for name in unknown))
        ):
            raise InputError(f"{what} does not fit this model, which has no tensor {listed(unknown)}. Calibrate again.")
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
