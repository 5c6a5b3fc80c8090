"""Moves a model to another opset with ONNX's version converter, and restores what that loses."""

from __future__ import annotations

from dataclasses import replace

import onnx.version_converter

from trtamp.errors import InputError, one_line
from trtamp.graph.exporter import skeleton
from trtamp.graph.external_data import WeightReader
from trtamp.graph.importer import import_model
from trtamp.graph.model import Model, Names
from trtamp.graph.shape_inference import infer_types
from trtamp.numerics import FORMATS, OLDEST_OPSET, QUANTIZED
from trtamp.passes.context import Context

_SUCCESSORS = {"Upsample": "Resize", "Scatter": "ScatterElements"}
_PARKING = "trtamp.parked"  # the converter refuses a plugin in the standard domain
_NEWEST_SIMULATED_QUANTIZERS = 25


def reach_opset(model: Model, context: Context) -> int:
    """Move to an opset that has all of the plan's formats, or failing that to one that makes do."""
    formats, own = [FORMATS[kind] for kind in context.types], model.opset
    wanted = max(own, OLDEST_OPSET, *(each.best_opset for each in formats))
    newest = context.newest_opset or (
        wanted if QUANTIZED.keys().isdisjoint(context.types) else _NEWEST_SIMULATED_QUANTIZERS
    )
    needed = max((QUANTIZED[kind].opset for kind in context.types if kind in QUANTIZED), default=0)
    if needed > newest:
        raise InputError(f"That precision needs opset {needed}, and the target takes up to {newest}. Choose another.")
    for attempt, opset in enumerate((min(wanted, newest), max(min(own, newest), OLDEST_OPSET))):
        try:
            converted = convert_opset(model, opset)
        except InputError as error:
            if opset < own or max(own, OLDEST_OPSET * (opset > OLDEST_OPSET)) < needed:
                raise
            context.notes.extend([] if attempt else [f"{error} Until then, some layers or scales stay in FP32."])
        else:
            if converted is not model:
                model.become(converted)
            return int(converted is not model)
    return 0


def convert_opset(model: Model, opset: int) -> Model:
    """A new model, or `model` itself if it has that opset. Raises InputError where ONNX has no conversion."""
    if model.opset == opset:
        return model
    parked = model.copy()
    for node in (node for node in parked.nodes() if node.is_custom and not node.domain):
        node.domain = _PARKING
    parked.header.opset_import.add(domain=_PARKING, version=1)
    proto, weights = skeleton(parked)
    try:
        converted = onnx.version_converter.convert_version(proto, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = one_line(str(error).rpartition("failed: ")[2], 240)
        raise InputError(
            f"ONNX cannot convert the model from opset {model.opset} to {opset}: {cause}. Export it at opset {opset}."
        ) from error
    result = import_model(converted, WeightReader(None), {each.name: each.values for each in weights.values()})
    header = model.copy().header
    next(entry for entry in header.opset_import if not entry.domain).version = opset
    result = replace(model, graph=result.graph, header=header)
    _restore(model, result)
    infer_types(result)
    return result


def _restore(source: Model, result: Model) -> None:
    old = {node.name: node for node in source.nodes()}
    new = result.nodes()
    names, tensors = Names(node.name for node in new), Names(result.tensors())
    for gone, successor in _SUCCESSORS.items():  # these come back as new nodes, in the same order
        before = [node for node in old.values() if node.kind in (gone, successor)]
        for original, node in zip(before, (node for node in new if node.kind == successor), strict=True):
            if node.name != original.name:
                node.name = names.fresh(original.name)
            if node.outputs[0].name != original.outputs[0].name:
                node.outputs[0].name = tensors.fresh(original.outputs[0].name)
            if successor == "Resize" and source.opset < 11:  # the converter leaves the new, different defaults
                node.attrs |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for node in new:
        node.domain = None if node.domain == _PARKING else node.domain
        if node.name in old:
            node.inherit(old[node.name])
    for before_io, after_io in ((source.inputs, result.inputs), (source.outputs, result.outputs)):
        for original, variable in zip(before_io, after_io, strict=True):
            variable.declared, variable.shape = original.declared, original.shape
    result.graph.name, result.graph.doc_string = source.graph.name, source.graph.doc_string
