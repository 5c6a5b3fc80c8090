"""`trtamp.run`: an engine's outputs for every sample of some data."""

from __future__ import annotations

import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trtamp.config import configurable
from trtamp.data.batch_layout import Feed
from trtamp.data.pixels import read_for
from trtamp.data.samples import Data, Samples
from trtamp.errors import InputError
from trtamp.files import PathLike, Scratch, input_files, replacing
from trtamp.options import DataOptions, RunOptions
from trtamp.parallel import core_count, in_parallel
from trtamp.progress import Advance, Progress
from trtamp.serving.batching import variables, why_not_joined
from trtamp.serving.bundle import Bundle
from trtamp.serving.calls import Call, calls_for
from trtamp.serving.engine import MOST_CONTEXTS, Engine
from trtamp.serving.npz_writer import Rows, unused, write_array

SAMPLE_NAMES = "sample_names"
_HANDOVER_SECONDS, _FIRST_CALL_ALLOWANCE = 1e-4, 100

Answer = tuple[Call, Feed]


@dataclass(frozen=True, eq=False)
class Outputs(Mapping[str, np.ndarray]):
    """The arrays that `run` wrote, by name. Each is read from `path` when it is asked for."""

    path: Path
    names: tuple[str, ...]
    samples: int
    runs_on: str
    simulated: bool
    notes: tuple[str, ...]
    _scratch: Scratch | None = field(repr=False)

    def __getitem__(self, name: str) -> np.ndarray:
        with np.load(self.path, allow_pickle=False) as arrays:
            return arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


@configurable(RunOptions)
def run(
    path: PathLike,
    output: PathLike | None = None,
    *,
    data: Data,
    progress: bool | Progress = False,
    **options: Any,
) -> Outputs:
    """Write each output with one row for each sample, in order. `options` are `DataOptions`, and `Engine`'s.

    With no `output`, the file lasts as long as the result.
    """
    reading, stages, scratch = DataOptions.take(options), Progress.of(progress), None
    if output is None:
        output = (scratch := Scratch()).path / "outputs.npz"
    _check_destination(Path(output), input_files(path, data, *_listed_archives(data)))
    if options.get("simulate"):
        options.setdefault("contexts", min(core_count(), MOST_CONTEXTS))  # one call for each core is the fastest
    with stages.stage("load"):
        engine = Engine(path, **options)
    with engine, replacing(output) as draft:
        draft.touch()  # a place that cannot be written fails before the work
        with stages.stage("read"):
            manifest = Bundle.open(path).manifest
            pipeline = manifest.pipeline if manifest else None
            found = read_for(pipeline, data, variables(engine.inputs), reading.samples, reading)
        notes = []
        if found.count > 1 and any(table.joins for table in found.tables):
            if reason := why_not_joined(manifest):
                notes.append(f"Samples ran one at a time, because {reason}.")
            found = replace(found, joins=not reason)
        with stages.stage("run", found.count) as advance:
            # Blank lines and stray files are no samples, so a row's number alone may not tell whose it is.
            named = (
                reading.tokenizer is not None
                or bool(found.catalog.files)
                or found.catalog.total not in (None, found.count)
            )
            names = _write(engine, found, named, draft, notes, advance)
    return Outputs(Path(output), names, found.count, engine.runs_on, engine.simulated, tuple(notes), scratch)


def _write(
    engine: Engine, found: Samples, named: bool, path: Path, notes: list[str], advance: Advance
) -> tuple[str, ...]:
    def answer(call: Call) -> Answer:
        try:
            return call, engine.infer(call.feed)
        except InputError as error:
            where = "the batch that starts at " * (len(call.positions) > 1) + found.name(call.positions[0])
            raise InputError(f"Cannot run {where}. {error}") from error

    spools, specs = Scratch(), engine.outputs
    rows = [Rows(name, spec.dtype, spools.path / str(index)) for index, (name, spec) in enumerate(specs.items())]
    # The simulator is fastest on the small batches that the data comes in, and a GPU on large ones.
    join = found.joins and not engine.simulated and all(table.joins for table in found.tables)
    for call, outputs in _answered(answer, calls_for(engine, found, join), engine.contexts):
        for each in rows:
            each.append(outputs[each.name], call.sent, len(call.positions))
        advance(len(call.positions))
    with zipfile.ZipFile(path, "w") as archive:
        for each in rows:
            notes += each.write(archive, unused(f"{each.name}.shapes", specs))
        if named:
            write_array(archive, unused(SAMPLE_NAMES, specs), np.array(list(map(found.name, found.positions))))
        return tuple(name.removesuffix(".npy") for name in archive.namelist())


def _answered(answer: Callable[[Call], Answer], calls: Iterator[Call], workers: int) -> Iterator[Answer]:
    """In order. While calls are shorter than handing them to a thread, they stay on this one."""
    spent = 0.0
    for count, call in enumerate(calls, 1):
        start = time.perf_counter()
        answered = answer(call)
        spent += time.perf_counter() - start
        yield answered
        if spent > (count + _FIRST_CALL_ALLOWANCE) * _HANDOVER_SECONDS:
            yield from in_parallel(answer, calls, workers)


def _listed_archives(data: Data) -> list[PathLike]:
    """A list may as well hold feeds or sentences."""
    items = data if isinstance(data, list | tuple) else ()
    return [each for each in items if isinstance(each, str | Path) and str(each).lower().endswith(".npz")]


def _check_destination(output: Path, inputs: Iterable[Path]) -> None:
    if output.suffix.lower() != ".npz" or output.is_dir():
        raise InputError(f"The output is a .npz file, and '{output}' is not one. Choose another with -o.")
    for each in inputs:
        if output.resolve().is_relative_to(each):
            where = "lies inside" if each.is_dir() else "is"
            raise InputError(f"The output '{output}' {where} '{each}', an input of this run. Choose another with -o.")
