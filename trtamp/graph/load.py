"""Finds and reads a model: a path, a Hugging Face address or a proto."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from trtamp.errors import InputError, TrtampError, one_line
from trtamp.files import HUB, PathLike, digest_of, native_path, reading
from trtamp.graph.custom_ops import examine_custom_operators, spell_out_erfc
from trtamp.graph.external_data import WeightReader
from trtamp.graph.fp4_ops import type_fp4_nodes
from trtamp.graph.hub import find_model
from trtamp.graph.importer import import_model
from trtamp.graph.limits import TOO_DEEP, check_tensor_sizes
from trtamp.graph.model import Model
from trtamp.graph.other_formats import refuse_other_formats
from trtamp.graph.plugin_ops import type_plugin_nodes
from trtamp.graph.protobuf_io import read_model
from trtamp.graph.shape_inference import infer_types

ModelSource = PathLike | onnx.ModelProto


def is_module(source: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module)


def load_model(source: ModelSource, libraries: Iterable[PathLike] = ()) -> Model:
    """Read a model and infer its types. A proto that is passed in is not changed."""
    if is_module(source):
        raise InputError(
            'This needs an ONNX model. Export the module with trtamp.convert(module, "model.onnx", data=samples).'
        )
    if not isinstance(source, str | os.PathLike | onnx.ModelProto):
        raise InputError(f"A model is a path, an onnx.ModelProto or a torch.nn.Module, not a {type(source).__name__}.")
    try:
        if isinstance(source, onnx.ModelProto):
            model = _imported(source, WeightReader(None), {}, "The model")
            digest = hashlib.sha256(source.SerializeToString()).hexdigest()
        else:
            model, digest = _read(source)
        if not 0 <= model.opset <= (newest := onnx.defs.onnx_opset_version()):
            raise InputError(
                f"The model has opset {model.opset}, and the installed onnx knows up to {newest}. Upgrade onnx."
            )
        model = replace(model, digest=digest, libraries=tuple(map(native_path, libraries)))
        spell_out_erfc(model)
        type_fp4_nodes(model)
        type_plugin_nodes(model)
        model = replace(model, opaque=examine_custom_operators(model))
        infer_types(model)
        check_tensor_sizes(model)
    except TrtampError:
        raise
    except (ValueError, TypeError, LookupError, RuntimeError, DecodeError) as error:  # its fields make no sense
        raise InputError(
            f"The model is damaged, or has names that are not UTF-8 ({type(error).__name__}: {one_line(error, 120)}). "
            "Export or copy it again."
        ) from error
    return model


def _read(source: PathLike) -> tuple[Model, str]:
    address = find_model(source) if isinstance(source, str) and source.startswith(HUB) else None
    path, source = (address.fetch(), str(address)) if address else (Path(source), source)
    with reading(source, "model"), ThreadPoolExecutor(1) as pool:
        refuse_other_formats(path, source)
        hashing = pool.submit(digest_of, path)
        try:
            with open(path, "rb") as file:
                proto, arrays = read_model(file)
        except DecodeError as error:
            if "MaxDepth" in str(error):
                raise InputError(TOO_DEEP) from error
            raise InputError(
                f"'{source}' is not an ONNX model, or it is truncated. Export, copy or download it again."
            ) from error
        digests = [hashing.result()]
    weights = WeightReader(path.parent, path.resolve().parent, address.fetch_beside if address else None)
    model = _imported(proto, weights, arrays, f"'{source}'")
    digests += sorted(map(digest_of, weights.files))
    return model, digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def _imported(proto: onnx.ModelProto, weights: WeightReader, arrays: dict[str, np.ndarray], what: str) -> Model:
    if not (proto.graph.output and proto.opset_import):
        raise InputError(f"{what} is empty or truncated: it has no outputs or no opset. Export or copy it again.")
    return import_model(proto, weights, arrays)


def source_name(source: ModelSource) -> str:
    if isinstance(source, str | os.PathLike):
        return str(source) if str(source).startswith(HUB) else Path(source).name
    return source.graph.name
