"""Runs graph conversions, each checked against the source."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from trtamp.conversions import Conversion, Step
from trtamp.conversions.check import Feeds, apply
from trtamp.data.samples import Data
from trtamp.errors import InputError
from trtamp.files import PathLike, Scratch, files_read, writing
from trtamp.graph.exporter import save_model
from trtamp.graph.load import ModelSource, load_model
from trtamp.graph.model import Model
from trtamp.options import ConvertOptions
from trtamp.progress import Progress
from trtamp.reporting.text import as_text
from trtamp.verification.input_probe import InputProbe

_SAMPLES, _GENERATED_SAMPLES = 8, 3


@dataclass(frozen=True)
class Converted:
    """What `convert` made."""

    steps: tuple[Step, ...]
    checked_on: str | None
    """"given" or "generated" inputs, or None if the model was not run."""
    _model: Model
    _inputs: tuple[Path, ...]

    @property
    def model(self) -> onnx.ModelProto:
        """Made anew each time."""
        scratch = Scratch()
        save_model(self._model, scratch.path / "model.onnx")
        return onnx.load(scratch.path / "model.onnx")

    def save(self, path: PathLike) -> Path:
        """The file appears whole or not at all. Above 1 GiB, the weights go to `path`.data."""
        place = _destination(path, self._inputs)
        with writing(path):
            place.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(".tmp", ".trtamp-", place.parent) as folder:
                save_model(self._model, Path(folder, place.name))
                for name in sorted(os.listdir(folder), reverse=True):  # the weights first
                    os.replace(Path(folder, name), place.with_name(name))
        return Path(path)

    def summary(self) -> str:
        rows = []
        for step in self.steps:
            count = {None: "done", 0: "nothing changed", 1: "1 change"}.get(step.changes, f"{step.changes} changes")
            error = "" if step.largest_error is None else f"; largest error {step.largest_error:.2g}"
            rows += [("Step", f"{step.name}: {count}{error}"), *(("Declined", text) for text in step.declined)]
        checked = any(step.largest_error is not None or step.declined for step in self.steps)
        rows.append(("Checked", f"against the source, on {self.checked_on} inputs" if checked else "nothing was run"))
        return as_text([*rows, ("Nodes", str(len(self._model.nodes())))])

    def __repr__(self) -> str:
        return self.summary()


def convert_model(
    origin: ModelSource,
    steps: Sequence[Conversion],
    options: ConvertOptions,
    progress: Progress,
    output: PathLike | None = None,
) -> Converted:
    files, data = files_read(origin, options), options.data
    if output is not None:
        _destination(output, files)
    with progress.stage("load"):
        source = load_model(origin, options.ort_libraries)
    with progress.stage("read data"):
        checked = any(each.keeps_values for each in steps)
        feeds = _feeds(InputProbe(source, options), data, options.samples) if checked else []
    converted, done = apply(source, steps, feeds, progress)
    result = Converted(tuple(done), ("generated" if data is None else "given") if feeds else None, converted, files)
    if output is not None:
        with progress.stage("write"):
            result.save(output)
    return result


def _feeds(inputs: InputProbe, data: Data | None, count: int | None) -> Feeds:
    if data is not None:
        return [batch.feed for batch in inputs.read(data, _SAMPLES if count is None else count)]
    generated = inputs.generate([])
    return [batch.feed for batch in generated.spread(_GENERATED_SAMPLES)] if generated else []


def _destination(path: PathLike, inputs: Collection[Path]) -> Path:
    place = Path(path).resolve()
    if place in inputs:
        raise InputError(f"'{path}' is an input of this run, and would be lost. Choose another file with -o.")
    if place.is_dir():
        raise InputError(f"'{path}' is a folder, and the output is one ONNX file. Choose another with -o.")
    return place
