"""The parts of running an engine that need no GPU."""

import gc
import os
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from kit import convert, mlp

from trtamp import InputError
from trtamp.runtime import kernel_cache
from trtamp.runtime.device_arrays import device_array, from_capsule
from trtamp.runtime.execution import LoadedEngine, RefusedEngine, output_allocator
from trtamp.runtime.gpu import grown
from trtamp.runtime.trt_library import open_library

TYPES = st.sampled_from(["float32", "float16", "int64", "int8", "uint8", "bool"])


def as_cuda(array, **changes):
    """NumPy describes its arrays in the same fields."""
    return SimpleNamespace(__cuda_array_interface__=array.__array_interface__ | {"strides": array.strides} | changes)


@given(TYPES, arrays.array_shapes(min_dims=0, max_dims=4, max_side=3), st.data())
def test_both_protocols_give_the_memory_of_exactly_the_contiguous_arrays(dtype, shape, data):
    view = np.zeros(shape, dtype)[(*(data.draw(st.slices(size)) for size in shape), ...)]
    view = view.transpose(data.draw(st.permutations(range(view.ndim))))
    for read in (lambda: from_capsule("x", view.__dlpack__()), lambda: device_array("x", as_cuda(view))):
        if view.flags.c_contiguous:
            found = read()
            assert (found.address, found.shape, found.dtype) == (view.ctypes.data, view.shape, view.dtype)
        else:
            with pytest.raises(InputError, match="not contiguous"):
                read()


def test_a_capsule_keeps_its_array_alive_and_then_lets_it_go():
    array = np.zeros(4, np.float32)
    alive, found = weakref.ref(array), from_capsule("x", array.__dlpack__())
    del array
    assert alive() is not None
    del found
    gc.collect()
    assert alive() is None


def test_pytorch_types_that_numpy_lacks_are_read():
    torch = pytest.importorskip("torch")
    for name, dtype in (("bfloat16", torch.bfloat16), ("float8_e4m3fn", torch.float8_e4m3fn)):
        tensor = torch.zeros(4, 6, dtype=dtype)[1:]
        found = from_capsule("x", tensor.__dlpack__())
        assert (found.address, found.shape, found.dtype.name) == (tensor.data_ptr(), (3, 6), name)
    assert device_array("x", tensor) is None


def test_the_producers_stream_is_waited_for():
    array, asked = np.zeros(4, np.float32), []
    streams = [device_array("x", as_cuda(array, stream=each)).stream for each in (None, 1, 2, 0x7F00)]
    assert streams == [1, 1, 1, 0x7F00]
    producer = SimpleNamespace(
        __dlpack_device__=lambda: (2, 0), __dlpack__=lambda stream: asked.append(stream) or array.__dlpack__()
    )
    assert [device_array("x", producer).stream] == asked == [1]


@pytest.mark.parametrize("changes", [{"mask": 1}, {"typestr": "?!"}, {"data": ()}, {"strides": (4, 4)}])
def test_a_wrong_array_interface_is_an_input_error(changes):
    with pytest.raises(InputError, match="'x'"):
        device_array("x", as_cuda(np.zeros(4, np.float32), **changes))


def test_buffers_are_aligned_never_empty_and_grow_seldom():
    capacities = [grown(0, 0)]
    for needed in range(1, 10**6, 97):
        if needed > capacities[-1]:
            capacities.append(grown(capacities[-1], needed))
        assert needed <= capacities[-1] <= 1.5 * needed + 256
    assert capacities[0] == 256 and len(capacities) < 25 and not any(each % 256 for each in capacities)


def test_the_kernel_cache_is_bounded_and_never_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "MOST_ENGINES", 2)
    for index in range(3):
        kernel_cache.write_kernels(tmp_path / f"{index}.cache", b"kernels")
        os.utime(tmp_path / f"{index}.cache", (index, index))
    (tmp_path / "1.cache").write_bytes(b"trtamp.kernels 2\nlater")
    kernel_cache.write_kernels(tmp_path / "2.cache/below_a_file.cache", b"kernels")
    assert [kernel_cache.read_kernels(tmp_path / f"{index}.cache") for index in range(3)] == [b"", b"", b"kernels"]


@pytest.mark.rtx
def test_the_runtimes_own_reason_for_a_refusal_is_kept(capfd):
    plan = convert(mlp(), engine=True, backend="rtx", gpu="sm89").engine
    with pytest.raises(RefusedEngine) as caught:
        LoadedEngine(None, open_library("rtx"), b"junk" + plan[4:], allow_host_code=False)
    assert "gives no reason" not in str(caught.value) and capfd.readouterr() == ("", "")


@pytest.mark.rtx
def test_a_plugin_library_that_does_not_load_is_named(tmp_path):
    (tmp_path / "libacme.so").write_bytes(b"not a library")
    with pytest.raises(InputError, match=r"Cannot load the plugin library '.*libacme\.so'"):
        open_library("rtx").load_plugins(str(tmp_path / "libacme.so"))


@pytest.mark.rtx
def test_the_output_allocator_reports_shapes_and_lets_no_exception_out():
    trt, shapes = open_library("rtx").trt, {}
    allocator = output_allocator(trt, SimpleNamespace(device=lambda size: 4096 // size), shapes)
    allocator.notify_shape("y", trt.Dims([2, 0]))
    assert isinstance(allocator, trt.IOutputAllocator) and shapes == {"y": (2, 0)}
    assert [allocator.reallocate_output_async("y", None, size, 256, 0) for size in (1, 0)] == [4096, 0]
