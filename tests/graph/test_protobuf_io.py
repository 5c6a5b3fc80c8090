import io

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from kit import model, normal, weights

from trtamp.graph.exporter import save_model
from trtamp.graph.load import load_model
from trtamp.graph.protobuf_io import read_model


def with_weights(size):
    return model("(float[N] x) => (float[N] y) { h = Mul(x, a)  y = Add(h, b) }", a=normal(size), b=normal(1))


@pytest.mark.parametrize("size", [1, 1024, 1025, 4095, 2**14, 2**19 + 1])
def test_files_agree_with_protobuf_both_ways(tmp_path, size):
    source = with_weights(size)
    onnx.save(source, tmp_path / "theirs.onnx")
    save_model(load_model(tmp_path / "theirs.onnx"), tmp_path / "ours.onnx")
    again = onnx.load(tmp_path / "ours.onnx")
    assert again.graph.initializer == source.graph.initializer and again.opset_import == source.opset_import
    assert np.array_equal(weights(again)["a"], weights(source)["a"])


@given(st.integers(0, 140), st.integers(0, 255), st.integers(0, 70_000))
def test_a_damaged_file_is_read_as_protobuf_reads_it_or_refused(place, byte, cut):
    data = bytearray(with_weights(2**14).SerializeToString())
    data[place] = byte
    data = bytes(data[: len(data) - cut * (cut % 2)])
    try:
        proto, arrays = read_model(io.BytesIO(data))
    except DecodeError:
        return
    for tensor in proto.graph.initializer:
        if tensor.name in arrays:
            tensor.raw_data = arrays[tensor.name].tobytes()
    assert proto == onnx.ModelProto.FromString(data)
