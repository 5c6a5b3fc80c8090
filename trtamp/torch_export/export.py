"""Exports a module with PyTorch's own exporter, with the axes that the data and the options call for."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from trtamp.artifacts.verification import EXACT_DB
from trtamp.data.batch_layout import Feed
from trtamp.data.profiles import parse_profiles, resized
from trtamp.data.samples import Samples, read_samples
from trtamp.errors import InputError, one_line
from trtamp.files import Scratch, writing
from trtamp.graph.load import load_model
from trtamp.graph.model import Variable
from trtamp.options import DataOptions
from trtamp.torch_export.axes import Axis, dynamic_axes, edge_feeds, trial_feeds
from trtamp.torch_export.calls import Flat, ModuleFails, for_inference
from trtamp.torch_export.check import check_export
from trtamp.torch_export.inputs import BATCH, find_inputs
from trtamp.torch_export.tidy import drop_annotations, free_output_axes, name_nodes


class ExportedFile(os.PathLike[str]):
    """It lasts as long as this object, so a recorded command has a placeholder for it."""

    def __init__(self, name: str) -> None:
        self._scratch = Scratch()
        self._path = self._scratch.path / f"{name}.onnx"

    def __fspath__(self) -> str:
        return str(self._path)

    def __str__(self) -> str:
        return "MODEL"


def export_module[Chosen: DataOptions](
    given: torch.nn.Module, options: Chosen
) -> tuple[ExportedFile, Chosen, tuple[str, ...]]:
    with for_inference(given) as module:
        flat, sets = read_for_module(module, options)
        profiles = parse_profiles(getattr(options, "shapes", ()), [Variable(name) for name in flat.names])
        axes, feeds, notes = dynamic_axes(sets, profiles), trial_feeds(sets), []
        try:
            program = _traced(flat, feeds[0], axes)
        except InputError as error:
            if BATCH not in axes.values():
                raise
            axes = {axis: symbol for axis, symbol in axes.items() if symbol != BATCH}
            program = _traced(flat, feeds[0], axes)
            sets = {key: replace(each, joins=False) for key, each in sets.items()}
            feeds = trial_feeds(sets)
            cause = "fails on two samples" if isinstance(error, ModuleFails) else "exports for one batch size only"
            notes.append(f"The module {cause}, so the batch size is fixed at 1.")
        name_nodes(program.model.graph)
        drop_annotations(program.model.graph)
        file = _saved(program, type(module).__name__)
        calls = check_export(flat, load_model(file), feeds, edge_feeds(feeds, axes, profiles, _bounds(program)))
        if free_output_axes(program.model.graph, [each.shapes for each in calls]):
            file = _saved(program, type(module).__name__)
    kept: dict[str, Any] = {key: each for key, each in sets.items() if not _reads_again(getattr(options, key), each)}
    worst = min(each.sqnr_db for each in calls)
    closeness = "exactly" if worst == EXACT_DB else f"to {worst:.0f} dB or better"
    note = (
        f"Exported from {type(module).__name__} with PyTorch {torch.__version__}. In {len(calls)} calls, the export "
        f"gave the module's outputs {closeness}."
    )
    return file, replace(options, **kept), (note, *notes)


def read_for_module(module: torch.nn.Module, options: DataOptions) -> tuple[Flat, dict[str, Samples]]:
    first, *others = (key for key in ("data", "eval_data") if getattr(options, key, None) is not None)
    inputs, data = find_inputs(module, getattr(options, first), options)
    sets = {first: read_samples(data, inputs, options.samples, options, not others)}
    sets |= {key: read_samples(getattr(options, key), inputs, None, options, False) for key in others}
    return Flat(module, [each.name for each in inputs]), sets


def _reads_again(data: Any, samples: Samples) -> bool:
    """Reading for the exported model serves every option, such as a raw input. But it must find the same samples."""
    comes_again = isinstance(data, str | os.PathLike | Mapping | list | tuple) or hasattr(data, "__array__")
    return comes_again and all(table.joins for table in samples.tables)


def _traced(flat: Flat, feed: Feed, axes: Mapping[Axis, str]) -> Any:
    # The exporter takes a size of 1 for a constant.
    example = resized(feed, {(name, axis): max(2, feed[name].shape[axis]) for name, axis in axes})
    outputs = flat.run(example)
    shapes = [{axis: symbol for (owner, axis), symbol in axes.items() if owner == name} for name in flat.names]
    try:
        with _quietly():
            program = torch.onnx.export(
                flat,
                (flat.tensors(example),),
                input_names=flat.names,
                output_names=list(outputs),
                dynamic_shapes=(shapes,) if axes else None,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"PyTorch cannot export the module: {one_line(cause, 300)}. A branch on a tensor's values is the usual "
            "cause. Change the module so that torch.export takes it, or export it yourself and give the ONNX file."
        ) from error
    declared = {each.name: each.shape for each in program.model.graph.inputs}
    if fixed := [(name, axis) for name, axis in axes if isinstance(declared[name][axis], int)]:
        raise InputError(
            f"Axis {fixed[0][1]} of {fixed[0][0]!r} must take several sizes, and the module's code fixes it when it is "
            "exported, as a Python loop over it does. Give data of one size, or change that code."
        )
    return program


def _bounds(program: Any) -> set[int]:
    """The sizes just outside those that the exporter took its path through the code to hold for."""
    ranges = program.exported_program.range_constraints.values()
    return {int(end) for each in ranges for end in (each.lower - 1, each.upper + 1) if abs(end) < 2**31}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own insides, and prints the graph when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _saved(program: Any, name: str) -> ExportedFile:
    file = ExportedFile(name)
    with writing(os.fspath(file)), _quietly():
        program.save(os.fspath(file))
    return file
