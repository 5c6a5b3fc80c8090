"""Reads and writes an ONNX file with its large weights going straight between the file and their arrays.

Through protobuf, each weight would be copied three times, which takes most of a compile's time on a large model. So
only the framing around the weights is handled here, and protobuf still parses and writes everything else.
"""

from __future__ import annotations

import io
import math
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from trtamp.graph.external_data import is_packed, raw_bytes

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
_LARGE = 2**16


def read_model(file: BinaryIO) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The model with its large weights left empty, and their values by name. Raises DecodeError."""
    size = file.seek(0, io.SEEK_END)
    rest, graphs = _without(file, 0, size, _GRAPH)
    proto = onnx.ModelProto.FromString(rest)
    arrays = {}
    for graph in graphs:
        rest, tensors = _without(file, *graph, _INITIALIZER)
        proto.graph.MergeFromString(rest)
        for place in tensors:
            rest, data = _without(file, *place, _RAW_DATA)
            tensor = proto.graph.initializer.add()
            tensor.MergeFromString(rest)
            for start, end in data[-1:]:
                file.seek(start)
                if (dtype := _plain_dtype(tensor, end - start)) is not None:
                    arrays[tensor.name] = np.empty(tuple(tensor.dims), dtype)
                    file.readinto(raw_bytes(arrays[tensor.name]))  # type: ignore[attr-defined]
                else:
                    tensor.raw_data = file.read(end - start)
    return proto, arrays


def write_model(file: BinaryIO, proto: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> None:
    """`arrays` has the values of the weights that `proto` marks as external. `proto` is used up."""
    pieces: list[bytes | memoryview] = []
    for tensor in proto.graph.initializer:
        data = b""
        if tensor.name in arrays:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            data = _heading(_RAW_DATA, arrays[tensor.name].nbytes)
        fields = tensor.SerializeToString() + data
        values = raw_bytes(arrays[tensor.name]).data if data else b""
        pieces += [_heading(_INITIALIZER, len(fields) + len(values)), fields, values]
    proto.graph.ClearField("initializer")
    pieces.insert(0, proto.graph.SerializeToString())
    proto.ClearField("graph")
    # With the opsets last, a truncated file can never pass for a whole one.
    opsets = onnx.ModelProto(opset_import=proto.opset_import).SerializeToString()
    proto.ClearField("opset_import")
    file.writelines([proto.SerializeToString(), _heading(_GRAPH, sum(map(len, pieces))), *pieces, opsets])


def _plain_dtype(tensor: onnx.TensorProto, size: int) -> np.dtype | None:
    if size < _LARGE or tensor.data_type not in onnx.helper.get_all_tensor_dtypes() or min(tensor.dims, default=0) < 1:
        return None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    plain = not (is_packed(dtype) or dtype.hasobject) and math.prod(tensor.dims) * dtype.itemsize == size
    return dtype if plain else None


def _without(file: BinaryIO, start: int, end: int, number: int) -> tuple[bytes, list[tuple[int, int]]]:
    """The message between two offsets less one field, and where each value of that field lies."""
    kept, places = [], []
    for found, first, body, last in list(_sized_fields(file, start, end)):
        if found == number:
            file.seek(start)
            kept.append(file.read(first - start))
            places.append((body, last))
            start = last
    file.seek(start)
    return b"".join([*kept, file.read(end - start)]), places


def _sized_fields(file: BinaryIO, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each one's number, and the offsets of its heading, its value and its end."""
    while position < end:
        file.seek(position)
        number, kind = divmod(_read_varint(file), 8)
        if not number or kind not in (_VARINT, _FIXED_64, _SIZED, _FIXED_32):
            raise DecodeError("not a protobuf field")
        value = _read_varint(file) if kind in (_VARINT, _SIZED) else 0
        first, body = position, file.tell()
        position = body + {_VARINT: 0, _FIXED_64: 8, _SIZED: value, _FIXED_32: 4}[kind]
        if position > end:
            raise DecodeError("a field runs past its message")
        if kind == _SIZED:
            yield number, first, body, position


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number is cut short")


def _heading(number: int, size: int) -> bytes:
    groups = [(size >> shift) & 0x7F for shift in range(0, max(size.bit_length(), 1), 7)]
    return bytes([number << 3 | _SIZED, *(group | 0x80 for group in groups[:-1]), groups[-1]])
