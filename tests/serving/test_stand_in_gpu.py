"""Engine's GPU path on the stand-in device. These test trtamp's calls, and nothing of CUDA or TensorRT."""

import asyncio
import gc
import shutil
import sys
from types import SimpleNamespace

import kit
import numpy as np
import pytest
from kit import mlp, model, normal

import trtamp
from trtamp import Engine, InputError, MachineError
from trtamp.errors import GpuFault
from trtamp.graph.load import load_model
from trtamp.runtime import cuda_packages
from trtamp.runtime.builder import BuildJob
from trtamp.runtime.device_arrays import DEFAULT_STREAM, device_array
from trtamp.runtime.execution import LoadedEngine
from trtamp.runtime.gpu import Buffer, open_gpu
from trtamp.runtime.trt_library import open_library
from trtamp.serving.io_spec import IoSpec, TensorSpec

GROWING = "(float[N,T] cache, float[N,1] token) => (float[N,S] longer) { longer = Concat<axis=1>(cache, token) }"


@pytest.fixture
def folder(stand_in, compiled):
    return compiled(mlp(), shapes=["x:1x32,2x32,4x32", "x:5x32,8x32,9x32"], engine=True)


def test_the_stand_in_is_strict(stand_in):
    gpu = open_gpu(0)
    cuda, buffer = gpu.cuda, Buffer(gpu)
    with pytest.raises(cuda.Error, match="INVALID_CONTEXT"):
        buffer.device(4)
    with gpu:
        stream, address, (pinned, _) = cuda.Stream(1), buffer.device(256), buffer.host((512,), np.dtype("u1"))
        with pytest.raises(cuda.Error, match="ILLEGAL_ADDRESS"):
            cuda.memcpy_htod_async(address, pinned, stream)
        pinned[:] = 7
        cuda.memcpy_htod_async(address, pinned[:256], stream)
        assert (stand_in.device.at(address, 256) != 7).all()
        stream.synchronize()
        assert (stand_in.device.at(address, 256) == 7).all()
        gpu.driver.cuStreamBeginCapture(stream.handle, 1)
        with pytest.raises(cuda.Error, match="CAPTURE_UNSUPPORTED"):
            cuda.mem_alloc(4)
        assert int(gpu.driver.cuStreamEndCapture(stream.handle)[0])
        buffer.free()
        with pytest.raises(cuda.Error, match="ILLEGAL_ADDRESS"):
            cuda.memcpy_dtod_async(address, address, 4, stream)


def test_calls_are_not_described_to_the_profiler_and_only_timing_is_eager(stand_in, folder):
    def strategies():
        found = {
            getattr(each.config.dynamic_shapes_kernel_specialization_strategy, "name", None)
            for each in stand_in.contexts
        }
        assert {level.name for each in stand_in.contexts for level in each.verbosities} == {"NONE"}
        stand_in.contexts.clear()
        return found

    assert strategies() == {"EAGER"}  # the compile's own timing
    Engine(folder).close()
    assert strategies() == {None}
    trtamp.bench(folder, batch=2, seconds=0.01)
    assert stand_in.contexts[0].config.loaded == b"kernels" and strategies() == {"EAGER"}


def test_closing_gives_all_memory_back(stand_in, folder):
    with Engine(folder) as engine:
        engine.infer({"x": normal(9, 32)}, device_outputs=True)
    gc.collect()
    assert not (stand_in.device.allocations or stand_in.device.pinned or stand_in.device.events)


@pytest.mark.parametrize(
    ("call", "said", "kind", "message"),
    [
        ("set_optimization_profile_async", "Cuda Runtime (invalid stream)", GpuFault, "failed on the GPU"),
        ("execute_async_v3", "OutOfMemory", MachineError, "too little GPU memory"),
        ("infer_shapes", "reshape would change volume", InputError, "refuses these inputs: reshape"),
    ],
)
def test_a_failed_call_is_explained_and_leaves_the_engine_usable(stand_in, folder, call, said, kind, message):
    with Engine(folder, contexts=1) as engine:
        stand_in.refuse = {call: said}.get
        with pytest.raises(kind, match=message):
            engine(x=normal(8, 32))
        stand_in.refuse = {}.get
        assert engine(x=normal(8, 32))["y"].shape == (8, 32)


@pytest.mark.parametrize(
    ("call", "said", "kind", "message"),
    [
        ("Runtime", "CUDA initialization failure", MachineError, "cannot start"),
        ("deserialize_cuda_engine", "Cannot find plugin: Twist", InputError, "--plugin-library"),
        ("deserialize_cuda_engine", "out of memory", MachineError, "Free some GPU memory"),
        ("deserialize_cuda_engine", "magic tag", InputError, "It is damaged"),
        ("create_execution_context", "OutOfMemory", MachineError, "use fewer contexts"),
    ],
)
def test_a_failure_to_open_is_explained(stand_in, folder, call, said, kind, message):
    stand_in.refuse = {call: said}.get
    with pytest.raises(kind, match=message):
        Engine(folder)


def test_a_machine_that_cannot_serve_says_why(stand_in, folder, monkeypatch):
    with pytest.raises(InputError, match="There is no GPU 1"):
        Engine(folder, device=1)
    stand_in.device.capacity = 8500
    with pytest.raises(MachineError, match="too little free memory"):
        Engine(folder)
    open_gpu.cache_clear()
    monkeypatch.setattr(cuda_packages, "version_of", {"tensorrt-rtx-cu13-libs": "1.7"}.get)
    stand_in.driver_cuda = 12
    with pytest.raises(MachineError, match=r"driver 580 or later.*pip install tensorrt-rtx-cu12"):
        Engine(folder)
    monkeypatch.setattr(cuda_packages, "version_of", {"tensorrt-rtx-cu12-libs": "1.7"}.get)
    stand_in.device.capacity = 2**30
    Engine(folder).close()
    open_gpu.cache_clear()
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    with pytest.raises(MachineError, match="`pycuda` extra"):
        Engine(folder)


def test_a_tensorrt_engine_is_replayed_from_trtamps_own_graph(stand_in, folder, edit_engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", sys.modules["tensorrt_rtx"])
    edit_engine(folder, backend="tensorrt")
    with Engine(folder, contexts=1) as engine, Engine(folder, simulate=True) as simulator:
        for x in normal(6, 3, 32):
            np.testing.assert_array_equal(engine(x=x)["y"], simulator(x=x)["y"])
        assert len(stand_in.device.graphs) == 1
    assert not stand_in.device.graphs


def test_a_cache_never_crosses_to_the_host(stand_in, compiled):
    folder = compiled(model(GROWING), shapes=["cache:2x0,2x8,2x80", "token:2x1"], engine=True)
    tokens, stand_in.device.copied_to_host = normal(70, 2, 1), 0
    with Engine(folder, warm_up=False) as engine:
        first = cache = engine.infer({"cache": normal(2, 0), "token": tokens[0]}, device_outputs=True)["longer"]
        for token in tokens[1:]:
            cache = asyncio.run(engine.infer_async({"cache": cache, "token": token}, device_outputs=True))["longer"]
        assert not stand_in.device.copied_to_host and len(stand_in.device.allocations) < 16
        np.testing.assert_array_equal(engine(cache=cache, token=tokens[0])["longer"][:, :-1], tokens[..., 0].T)
    np.testing.assert_array_equal(first.numpy(), tokens[0])  # no later call took its memory, and it outlives the engine
    assert repr(cache) == "<DeviceOutput float32 [2, 70] on GPU 0>"
    with Engine(folder, simulate=True) as simulator:
        assert simulator.infer({"cache": normal(2, 1), "token": tokens[0]}, device_outputs=True)["longer"].shape == (
            2,
            2,
        )


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_device_output_is_shared_by_both_protocols_and_waits_for_its_reader(stand_in, compiled, own_stream):
    folder = compiled(
        model("(float[4] x) => (float[4] y) { y = Neg(x) }"), precision="bf16", io_type="bf16", engine=True
    )
    x, gpu = np.arange(4).astype(trtamp.numerics.BF16), open_gpu(0)
    with Engine(folder) as engine:
        y = engine.infer({"x": x}, device_outputs=True)["y"]
        shared = device_array("y", y)
        assert (shared.address, shared.shape, shared.dtype) == (y.address, (4,), x.dtype)
        assert y.__cuda_array_interface__["data"][0] == y.address and y.__dlpack_device__() == (2, 0)
        with gpu:
            stream = gpu.cuda.Stream(1).handle if own_stream else DEFAULT_STREAM
            pinned, read = (buffer := Buffer(gpu)).host((4,), x.dtype)
            capsule = y.__dlpack__(stream=stream)
            gpu.cuda.memcpy_dtoh_async(pinned, address := y.address, stream)
        del y, shared
        assert not gpu.spare_blocks  # the capsule keeps it
        del capsule
        if own_stream:  # its owner destroys it, and the work on it goes on
            stand_in.device.queues["destroyed"] = stand_in.device.queues.pop(stream)
        assert engine.infer({"x": 2 * x}, device_outputs=True)["y"].address == address or own_stream
        np.testing.assert_array_equal(read, -x)
    del buffer


@pytest.mark.parametrize("device_outputs", [False, True])
def test_an_output_whose_size_depends_on_the_data(stand_in, device_outputs):
    source = load_model(model("(float[2000] x) => (int64[1,K] at) { at = NonZero(x) }"))
    stand_in.know(b"plan", source, BuildJob(None))
    gpu, takes = open_gpu(0), IoSpec({"x": TensorSpec(np.dtype("f"), (2000,))}, {}, ())
    with gpu:
        slot = LoadedEngine(gpu, open_library("rtx"), b"plan", False).slot(True)
    for count in (3, 0, 1000, 1, 1, 1, 1):
        (found,) = slot.run(takes.accept({"x": np.float32(np.arange(2000) < count)}, device_outputs))
        assert (found.numpy() if device_outputs else found).tolist() == [list(range(count))]
    stand_in.device.capacity -= stand_in.device.free_bytes()
    with pytest.raises(MachineError, match="too little GPU memory"):
        slot.run(takes.accept({"x": np.ones(2000, "f")}, device_outputs))
    slot.close()


def test_a_tensor_of_another_device_is_exported_with_that_device_current(stand_in, monkeypatch):
    current, x = ["cuda:0"], np.ones(4, "f")

    class Tensor:
        device = "cuda:1"

        def __dlpack_device__(self):
            return 2, 1

        def __dlpack__(self, stream):
            if current[-1] != self.device:
                raise BufferError("Can't export tensors on a different CUDA device index.")
            return x.__dlpack__()

    switch = type(
        "device",
        (),
        {
            "__init__": lambda _, to: current.append(to),
            "__enter__": lambda _: None,
            "__exit__": lambda *_: current.pop() and None,
        },
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=SimpleNamespace(device=switch)))
    assert device_array("x", Tensor()).address == x.ctypes.data and current == ["cuda:0"]


def test_compare_runs_a_bare_engine_of_one_fixed_batch(stand_in, compiled, tmp_path):
    source = mlp()
    bare = shutil.copy(compiled(source, shapes="x:5x32", engine=True) / "model.engine", tmp_path / "bare.plan")
    found = trtamp.compare(source, bare, kit.noise(source, 33))
    assert found.passed and found.engine.samples == 33
