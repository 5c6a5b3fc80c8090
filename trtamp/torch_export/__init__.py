"""Lets a `torch.nn.Module` stand in for an ONNX model. PyTorch is imported only where one is given."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, NamedTuple

from trtamp.errors import InputError, MachineError
from trtamp.graph.load import ModelSource, is_module
from trtamp.options import DataOptions
from trtamp.progress import Progress

if TYPE_CHECKING:
    from torch.nn import Module

type ModelOrModule = ModelSource | Module


class AsOnnx[Chosen: DataOptions](NamedTuple):
    model: ModelSource
    options: Chosen
    """With the samples in place of data that may come only once."""
    notes: tuple[str, ...] = ()


def as_onnx[Chosen: DataOptions](model: ModelOrModule, options: Chosen, progress: Progress) -> AsOnnx[Chosen]:
    """Anything but a module is returned as it is."""
    if not is_module(model):
        return AsOnnx(model, options)
    if options.data is None and getattr(options, "eval_data", None) is None:
        raise InputError("A module is exported on real inputs, and checked on them. Give them as data=.")
    if importlib.util.find_spec("onnxscript") is None:
        raise MachineError(
            "PyTorch's exporter needs onnxscript, which is not installed. Run: pip install 'trtamp[torch]'"
        )
    from trtamp.torch_export.export import export_module

    with progress.stage("export"):
        return AsOnnx(*export_module(model, options))
