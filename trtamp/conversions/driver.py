"""`trtamp.convert`: graph conversions alone, checked against the source."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from trtamp import conversions
from trtamp.conversions import Conversion, Step
from trtamp.conversions.check import Feeds, apply
from trtamp.data.decoding import Decoding
from trtamp.data.samples import Data
from trtamp.errors import InputError
from trtamp.files import PathLike, Scratch, input_files, writing
from trtamp.graph.exporter import save_model
from trtamp.graph.load import ModelSource, load_model
from trtamp.graph.model import Model
from trtamp.progress import Progress
from trtamp.reporting.summary import as_text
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


def convert(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    test_mode: bool = False,
    remove: str | Collection[str] = (),
    fold_bn: bool = False,
    self_fold_bn: bool = False,
    prune: float | str | None = None,
    prune_ops: str | Collection[str] = (),
    batch: int | str | None = None,
    channels_last: bool = False,
    channels_first: bool = False,
    layout_of: str | Collection[str] = (),
    fuse_bn: bool = False,
    passes: Iterable[Conversion | Callable[[Model], Any]] = (),
    data: Data | None = None,
    samples: int | None = None,
    preprocess: str | None = None,
    tokenizer: PathLike | None = None,
    ort_libraries: Sequence[PathLike] = (),
    progress: bool | Progress = False,
) -> Converted:
    """Run the chosen conversions in the order of their keywords, and then `passes`. With none, it makes a copy.

    A plain function in `passes` edits the `Model` that it is given, and is undone if that changes the outputs.
    """
    if channels_last and channels_first:
        raise InputError("--channels-last and --channels-first undo each other. Choose one.")
    if layout_of and not (channels_last or channels_first):
        raise InputError("--layout-of says what to transpose. Add --channels-last or --channels-first.")
    if prune_ops and prune is None:
        raise InputError("--prune-op says what to prune. Add --prune.")
    if data is None and (samples is not None or preprocess or tokenizer):
        raise InputError("--samples, --preprocess and --tokenizer apply to data, and none is given. Add --data.")
    chosen = [
        test_mode and conversions.to_test_mode(),
        bool(remove) and conversions.remove(remove),
        fold_bn and conversions.fold_bn(),
        self_fold_bn and conversions.self_fold_bn(),
        prune is not None and conversions.prune(prune, prune_ops),
        channels_last and conversions.channels_last(layout_of),
        channels_first and conversions.channels_first(layout_of),
        batch is not None and conversions.rebatch(batch),
        fuse_bn and conversions.fuse_bn(),
    ]
    steps = [*(each for each in chosen if isinstance(each, Conversion)), *map(_as_conversion, passes)]
    files, stages = input_files(model, data), Progress.of(progress)
    if output is not None:
        _destination(output, files)
    with stages.stage("load"):
        source = load_model(model, ort_libraries)
    with stages.stage("read data"):
        inputs = InputProbe(source, Decoding(preprocess, tokenizer))
        feeds = _feeds(inputs, data, samples) if any(each.keeps_values for each in steps) else []
        del inputs  # its session holds memory
    converted, done = apply(source, steps, feeds, stages)
    result = Converted(tuple(done), ("generated" if data is None else "given") if feeds else None, converted, files)
    if output is not None:
        with stages.stage("write"):
            result.save(output)
    return result


def _as_conversion(given: Conversion | Callable[[Model], Any]) -> Conversion:
    if isinstance(given, Conversion):
        return given
    if not callable(given):
        raise InputError(f"A pass is a Conversion or a function of a model, not {type(given).__name__}.")
    if given in vars(conversions).values():
        raise InputError(f"conversions.{given.__name__} makes a pass. Call it: {given.__name__}().")
    return Conversion(getattr(given, "__name__", "your pass"), given)


def _feeds(inputs: InputProbe, data: Data | None, count: int | None) -> Feeds:
    if data is not None:
        return [batch.feed for batch in inputs.tried(inputs.read(data, _SAMPLES if count is None else count))]
    generated = inputs.generate([])
    return [batch.feed for batch in generated.spread(_GENERATED_SAMPLES)] if generated else []


def _destination(path: PathLike, inputs: Collection[Path]) -> Path:
    place = Path(path).resolve()
    if place in inputs:
        raise InputError(f"'{path}' is an input of this run, and would be lost. Choose another file with -o.")
    if place.is_dir():
        raise InputError(f"'{path}' is a folder, and the output is one ONNX file. Choose another with -o.")
    return place
