"""The kernels against their NumPy definitions: their tiles on the host wherever nvcc is, and whole on a GPU."""

import ctypes
import mmap
import subprocess
from pathlib import Path

import numpy as np
import pytest
from kit import normal, random

from trtamp import numerics
from trtamp.numerics import BF16, FP16, FP32
from trtamp.runtime.plugin_library import FLAGS, SOURCES, find_nvcc

pytestmark = pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc")

CODES = {FP32: 0, FP16: 1, BF16: 2, np.dtype(np.int32): 3}
BYTES, TILE = 4, 4096
POINTER, COUNT, CODE, SCALE = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32, ctypes.c_float


class Cast(ctypes.Structure):
    _fields_ = list(
        zip(
            ["source", "target", "count", "source_type", "target_type"],
            [POINTER, POINTER, COUNT, CODE, CODE],
            strict=True,
        )
    )


class Requantize(ctypes.Structure):
    _fields_ = list(
        zip(
            ["x", "y", "scale", "workspace", "count", "type", "rounding", "in_scale", "out_scale"],
            [*[POINTER] * 4, COUNT, CODE, CODE, SCALE, SCALE],
            strict=True,
        )
    )


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "harness.so"
    subprocess.run(
        [find_nvcc(), *FLAGS, "-arch=sm_75", "-I", SOURCES, Path(__file__).with_name("kernel_harness.cu"), "-o", path],
        check=True,
    )
    loaded = ctypes.CDLL(str(path))
    loaded.device_allocate.restype = POINTER
    return loaded


class Place:
    """Memory and entry points, on the host or on the device."""

    def __init__(self, library, name):
        self.library, self.name, self.held = library, name, []

    def empty(self, count, dtype, offset=0):
        size = max(count + offset, 1) * np.dtype(dtype).itemsize  # with no slack, a sanitizer sees any overrun
        if self.name == "device":
            self.held.append(self.library.device_allocate(ctypes.c_size_t(size)))
            memory = (ctypes.c_char * size).from_address(self.held[-1])
        else:
            memory = mmap.mmap(-1, size)
        return np.frombuffer(memory, dtype)[offset : offset + count]

    def holding(self, values, offset=0):
        array = self.empty(values.size, values.dtype, offset)
        array[:] = values.ravel()
        return array

    def multicast(self, arrays, narrow, offset=0):
        sources = [self.holding(each, offset) for each in arrays]
        common = numerics.multicast_type([each.dtype for each in arrays], narrow)
        targets = [
            self.empty(each.size, common if each.dtype in numerics.FLOAT_NAMES else each.dtype, offset)
            for each in arrays
        ]
        casts = [
            Cast(
                a.ctypes.data,
                b.ctypes.data,
                *(
                    (a.size, CODES[a.dtype], CODES[b.dtype])
                    if a.dtype in numerics.FLOAT_NAMES
                    else (a.nbytes, BYTES, BYTES)
                ),
            )
            for a, b in zip(sources, targets, strict=True)
        ]
        assert getattr(self.library, f"{self.name}_multicast")((Cast * len(casts))(*casts), len(casts)) == 0
        return [each.copy() for each in targets]

    def requantize(self, x, in_scale, out_scale, rounding):
        y, scale, workspace = self.empty(x.size, np.int8), self.empty(1, FP32), self.empty(1024, FP32)
        pointers = (each.ctypes.data for each in (x, y, scale, workspace))
        job = Requantize(
            *pointers, x.size, CODES[x.dtype], numerics.ROUNDINGS.index(rounding), in_scale, out_scale or 0
        )
        assert getattr(self.library, f"{self.name}_requantize")(ctypes.byref(job)) == 0
        return y, float(scale[0])


@pytest.fixture(params=["host", pytest.param("device", marks=pytest.mark.gpu)])
def place(request, library):
    chosen = Place(library, request.param)
    yield chosen
    for memory in chosen.held:
        library.device_free(POINTER(memory))


def any_bits(count, dtype):
    """Every kind of value but NaN, whose payload is not kept."""
    values = random.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(values), np.zeros((), dtype), values)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("dtypes", [(FP32, FP16), (BF16, FP32), (FP16, BF16), (FP16, FP16)], ids=str)
def test_multicast_gives_numpys_bits(place, dtypes, narrow, offset):
    """M2 to M5"""
    arrays = [any_bits(count, dtype) for count in (0, 1, TILE - 1, 20 * TILE + 3) for dtype in dtypes]
    arrays += [np.arange(5000), random.random(TILE * 2) > 0.5, normal(3 * TILE).astype(dtypes[0])]
    for actual, expected in zip(
        place.multicast(arrays, narrow, offset), numerics.multicast(arrays, narrow), strict=True
    ):
        assert actual.dtype == expected.dtype and actual.tobytes() == expected.tobytes()


def test_multicast_takes_more_tensors_than_one_launch_does(place):
    arrays = [normal(index) for index in range(150)] + [np.float16([1])]
    assert all(map(np.array_equal, place.multicast(arrays, True), numerics.multicast(arrays, True)))


@pytest.mark.parametrize("rounding", numerics.ROUNDINGS)
@pytest.mark.parametrize("out_scale", [None, 0.5, 1e-3])
@pytest.mark.parametrize("dtype", CODES, ids=str)
def test_requantize_gives_numpys_bits(place, dtype, out_scale, rounding):
    """Q1, Q3"""
    wide = random.integers(-(2**31), 2**31, 9 * TILE) if dtype == np.int32 else normal(9 * TILE, scale=100)
    for values in (wide, wide[: TILE + 5], np.arange(-300, 300), np.zeros(7), np.zeros(0)):
        for offset in (0, 1):
            x = place.holding(values.astype(dtype), offset)
            actual, expected = (
                place.requantize(x, 0.25, out_scale, rounding),
                numerics.requantize(x, 0.25, out_scale, rounding),
            )
            assert np.array_equal(actual[0], expected[0]) and actual[1] == expected[1]


@pytest.mark.parametrize("rounding", numerics.ROUNDINGS)
def test_requantize_divides_exactly_at_ties_and_at_any_scale(place, rounding):
    limits, ties = np.finfo(FP32), np.arange(-130, 130)[:, None] + 0.5
    for scale in np.float32(
        [limits.tiny, limits.max, 1, np.nextafter(1, 0, dtype=FP32), *2 ** random.uniform(-126, 127, 60)]
    ):
        with np.errstate(over="ignore"):
            near = np.float32(ties * float(scale) * (1 + np.arange(-4, 5) * 2.0**-24))
        x = place.holding(np.concatenate([near.ravel(), any_bits(TILE, FP32), np.float32([np.inf, -np.inf, -0.0])]))
        assert np.array_equal(
            place.requantize(x, 1.0, scale, rounding)[0], numerics.requantize(x, 1.0, scale, rounding)[0]
        )


@pytest.mark.gpu
@pytest.mark.parametrize("tiles", [4, 5, 1025, 5000])
def test_the_peak_is_found_in_any_block(library, tiles):
    device = Place(library, "device")
    x = device.holding(np.resize(np.float16(normal(TILE + 1)), tiles * TILE - 3))
    for count, where in enumerate((0, x.size // 2, -1), 1):
        x[where] = -100 * count
        actual, expected = device.requantize(x, 0.5, None, "half_even"), numerics.requantize(x, 0.5)
        assert np.array_equal(actual[0], expected[0]) and actual[1] == expected[1]
    for memory in device.held:
        library.device_free(POINTER(memory))


def test_a_tile_past_two_to_the_31_elements_is_addressed(library):
    host, count = Place(library, "host"), 2**31 + TILE + 9  # the pages that are not touched take no memory
    source, target = host.empty(count, FP16), host.empty(count, BF16)
    source[2**31 :] = 3
    for tile in (2**31 // TILE, 2**31 // TILE + 1):
        library.host_cast_tile(ctypes.byref(Cast(source.ctypes.data, target.ctypes.data, count, 1, 2)), COUNT(tile))
    assert np.all(target[2**31 :] == 3) and not target[:TILE].any()


@pytest.mark.gpu
def test_requantize_of_more_than_two_to_the_31_elements(library):
    device = Place(library, "device")
    x = device.empty(2**31 + 77, FP16)
    x[:], x[-1] = 2, -254
    y, scale = device.requantize(x, 1.0, None, "half_even")
    assert (scale, y[-1]) == (2, -127) and y[:-1].min() == y[:-1].max() == 1
    for memory in device.held:
        library.device_free(POINTER(memory))
