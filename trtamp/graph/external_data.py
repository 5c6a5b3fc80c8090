"""Turns stored tensors into arrays. External data is mapped, not copied, and must lie in the model's folder."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trtamp.errors import InputError, one_line
from trtamp.files import reading

MAX_SPARSE_ELEMENTS = 2**31


class WeightReader:
    def __init__(
        self, folder: Path | None, links_lead_to: Path | None = None, fetch: Callable[[str], None] | None = None
    ) -> None:
        """`links_lead_to` is where the model file really lies, if that is elsewhere, as in a download cache.

        `fetch` downloads a file of weights that is not in the folder yet.
        """
        self._folder, self._fetch = folder, fetch
        self._allowed = [place.resolve() for place in (folder, links_lead_to) if place]
        self.files: dict[Path, mmap.mmap] = {}
        self._sparse_elements = 0

    def array(self, tensor: onnx.TensorProto) -> np.ndarray:
        try:
            if min(tensor.dims, default=0) < 0:  # NumPy would take it for "whatever is there"
                raise ValueError("it has a negative size")
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor)
            return numpy_helper.to_array(tensor)
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise InputError(
                f"The weight {tensor.name!r} is damaged or truncated: {one_line(error)}. Export or copy the model "
                "again."
            ) from error

    def dense(self, sparse: onnx.SparseTensorProto) -> np.ndarray:
        self._sparse_elements += abs(math.prod(sparse.dims))
        if self._sparse_elements > MAX_SPARSE_ELEMENTS:
            raise InputError(
                f"With {sparse.values.name!r}, the sparse weights are past the limit of 2^31 elements. Store them "
                "dense."
            )
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        result = np.zeros(tuple(sparse.dims), values.dtype)
        result.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), result.shape)] = values
        return result

    def _external(self, tensor: onnx.TensorProto) -> np.ndarray:
        info = {entry.key: entry.value for entry in tensor.external_data}
        data, offset = self._map(info.get("location", ""), tensor.name), int(info.get("offset", 0))
        dtype, count = helper.tensor_dtype_to_np_dtype(tensor.data_type), math.prod(tensor.dims)
        if is_packed(dtype):
            raw = data[offset : offset + int(info.get("length", len(data)))]
            return numpy_helper.to_array(onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw))
        return np.require(np.frombuffer(data, dtype, count, offset), requirements="A").reshape(tuple(tensor.dims))

    def _map(self, location: str, weight: str) -> mmap.mmap:
        if self._folder is None:
            raise InputError(f"The weight {weight!r} is stored in another file. Give the model's path, not its proto.")
        if self._fetch and not (self._folder / location).exists():
            self._fetch(location)
        path = (self._folder / location).resolve()
        if Path(location).is_absolute() or not any(path.is_relative_to(place) for place in self._allowed):
            raise InputError(
                f"The weight {weight!r} is stored at {location!r}, outside the model's folder. "
                "Save the model with its data beside it."
            )
        if path not in self.files:
            with reading(self._folder / location, "model's external data"), open(path, "rb") as file:
                self.files[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return self.files[path]


def raw_bytes(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def is_packed(dtype: np.dtype) -> bool:
    """Whether ONNX stores several values in a byte, where NumPy stores one."""
    return dtype.name in ("int4", "uint4", "int2", "uint2") or dtype.name.startswith(("float4", "float6"))
