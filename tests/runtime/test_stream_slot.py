"""Buffers, streams and graphs on a GPU, with a plain kernel in place of an engine. Needs neither TensorRT nor nvcc."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from kit import normal

from trtamp import InputError, MachineError
from trtamp.runtime.gpu import Buffer, open_gpu
from trtamp.runtime.stream_slot import CALLS_BEFORE_A_GRAPH, Port, StreamSlot
from trtamp.serving.io_spec import IoSpec, TensorSpec
from trtamp.serving.pool import Pool

# y[i] = x[i] + x[i], for i below n
PTX = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry twice(.param .u64 x, .param .u64 y, .param .u32 n) {
    .reg .pred past;
    .reg .u32 i, block, width, count;
    .reg .u64 source, target, offset;
    .reg .f32 value;
    ld.param.u64 source, [x];
    ld.param.u64 target, [y];
    ld.param.u32 count, [n];
    mov.u32 i, %tid.x;
    mov.u32 block, %ctaid.x;
    mov.u32 width, %ntid.x;
    mad.lo.u32 i, block, width, i;
    setp.ge.u32 past, i, count;
    @past ret;
    mul.wide.u32 offset, i, 4;
    add.u64 source, source, offset;
    add.u64 target, target, offset;
    ld.f32 value, [source];
    add.f32 value, value, value;
    st.f32 [target], value;
    ret;
}
"""
FLOAT = np.dtype("float32")
CONTRACT = IoSpec({"x": TensorSpec(FLOAT, (None,))}, {}, ())


class Twice:
    inputs, outputs = (Port("x", FLOAT),), (Port("y", FLOAT),)

    def __init__(self, gpu, growing=False, waits=False):
        self.kernel = gpu.cuda.module_from_buffer(PTX).get_function("twice").prepare("PPI")
        self.gpu, self.growing, self.waits, self.launches, self.fails = gpu, growing, waits, 0, False

    def configure(self, profile, shapes, addresses, stream):
        (self.count,), self.x = shapes[0], addresses[0]
        return [(-1,) if self.growing else shapes[0]]

    def bind(self, name, address):
        self.y = address

    def bind_growing(self, name, buffer):
        self.buffer = buffer

    def enqueue(self, stream):
        if self.fails:
            raise InputError("refused")
        if self.waits and int(self.gpu.driver.cuStreamSynchronize(stream)[0]):  # as an engine with a loop does
            raise MachineError("cannot wait")
        if self.growing:
            self.y = self.buffer.device(4 * self.count)
        self.launches += 1
        self.kernel.prepared_async_call(
            (self.count // 128 + 1, 1), (128, 1, 1), self.stream, self.x, self.y, self.count
        )
        return {"y": (self.count,)}

    def close(self):
        self.kernel = self.stream = None


@pytest.fixture
def gpu(any_gpu):
    return open_gpu(0)


@pytest.fixture
def make(gpu):
    slots = []

    def slot(graphs=True, **options):
        with gpu:
            program = Twice(gpu, **options)
            slots.append(StreamSlot(gpu, program, graphs))
        program.stream = slots[-1]._stream.native
        return slots[-1], program

    yield slot
    with ThreadPoolExecutor(1) as elsewhere:
        list(elsewhere.map(StreamSlot.close, slots))


def doubled(slot, x):
    return slot.run(CONTRACT.accept({"x": x}))[0]


@pytest.mark.parametrize("options", [{}, {"graphs": False}, {"growing": True}, {"waits": True}], ids=str)
def test_every_size_gets_its_answer_and_no_answer_is_overwritten(make, options):
    slot, _ = make(**options)
    inputs = [normal(size) for size in (5, 0, 100_000, 1, 100_001) for _ in range(CALLS_BEFORE_A_GRAPH + 2)]
    answers = [doubled(slot, x) for x in inputs]
    assert all(np.array_equal(y, 2 * x) for x, y in zip(inputs, answers, strict=True))
    assert slot.has_graph == (not options)


def test_a_repeated_shape_is_replayed_and_another_drops_the_graph(make):
    slot, program = make()
    for x in normal(20, 64):
        np.testing.assert_array_equal(doubled(slot, x[::-1]), 2 * x[::-1])
    assert program.launches == CALLS_BEFORE_A_GRAPH
    doubled(slot, normal(65))
    assert not slot.has_graph


def test_a_failed_call_and_calls_without_transfers_leave_the_lane_usable(make):
    (slot, program), x = make(), normal(8)
    program.fails = True
    with pytest.raises(InputError, match="refused"):
        doubled(slot, normal(8))
    program.fails = False
    doubled(slot, normal(8))
    assert [slot.run(CONTRACT.accept({"x": x}), transfers=False) for _ in range(5)] == [[]] * 5 and slot.has_graph
    np.testing.assert_array_equal(doubled(slot, x), 2 * x)


@pytest.mark.parametrize("skipped", [0, 1], ids=["aligned", "misaligned"])
def test_a_device_array_is_read_after_its_stream_and_in_place_where_it_can_be(gpu, make, skipped):
    (slot, program), count, buffer = make(), 2**22, Buffer(gpu)
    with gpu:
        stream, address, (pinned, host) = gpu.cuda.Stream(1), buffer.device(4 * count), buffer.host((count,), FLOAT)
    start = address + 4 * skipped
    interface = {"shape": (count - skipped,), "typestr": "<f4", "data": (start, False), "stream": stream.handle}
    for _ in range(CALLS_BEFORE_A_GRAPH + 2):
        host[...] = normal(count)
        with gpu:
            gpu.cuda.memcpy_htod_async(address, pinned, stream)
        y = doubled(slot, SimpleNamespace(__cuda_array_interface__=interface))
        assert np.array_equal(y, 2 * host[skipped:]) and (program.x == start) == (not skipped)
    with pytest.raises(InputError, match="not on GPU 0"):
        doubled(slot, SimpleNamespace(__cuda_array_interface__=interface | {"data": (y.ctypes.data, False)}))


def test_it_lives_beside_pytorch(any_gpu, make):
    torch = pytest.importorskip("torch")
    if any_gpu or not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    slot, program = make()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(CALLS_BEFORE_A_GRAPH + 2):
            x = (torch.randn(2048, 2048, device="cuda") @ torch.randn(2048, 2048, device="cuda")).ravel()
            y = doubled(slot, x)
            assert program.x == x.data_ptr() and np.array_equal(y, 2 * x.cpu().numpy())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch", "cupy", "jax.numpy"])
def test_other_libraries_arrays_go_in_and_outputs_stay_on_the_gpu(name, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    pytest.importorskip("pycuda.driver")
    library, gpu = pytest.importorskip(name), open_gpu(0)
    with gpu:
        slot = StreamSlot(gpu, program := Twice(gpu))
    program.stream, kept = slot._stream.native, []

    def on_gpu(x):
        return slot.run(CONTRACT.accept({"x": x})._replace(device_outputs=True))[0]

    for x in normal(CALLS_BEFORE_A_GRAPH + 3, 100_000):
        theirs = library.from_dlpack(on_gpu(on_gpu(x)))
        kept.append((x, theirs, on_gpu(theirs + 1)))
    slot.close()
    for x, theirs, last in kept:
        assert theirs.tolist() == (4 * x).tolist() and np.array_equal(last.numpy(), 2 * (4 * x + 1))


def test_32_threads_that_never_made_a_context_share_three_lanes(make):
    pool = Pool(make()[0] for _ in range(3))

    def call(seed):
        x = np.random.default_rng(seed).random(1 + 1000 * (seed // 50 % 4), np.float32)
        request = CONTRACT.accept({"x": x})
        slot = pool.take(request.key)
        try:
            return np.array_equal(slot.run(request)[0], 2 * x)
        finally:
            pool.give(slot, request.key)

    with ThreadPoolExecutor(32) as threads:
        assert all(threads.map(call, range(10_000)))


def test_close_gives_the_memory_back(gpu):
    with gpu:
        program, free = Twice(gpu), gpu.cuda.mem_get_info()[0]
        slot = StreamSlot(gpu, program)
        program.stream = slot._stream.native
        doubled(slot, np.zeros(2**26, np.float32))
        assert free - gpu.cuda.mem_get_info()[0] >= 2**29
        slot.close()
        assert free - gpu.cuda.mem_get_info()[0] < 2**26
