import asyncio
import gc
import os
import re
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from kit import mlp, model, normal, run, sqnr

import trtamp
from trtamp import Engine, InputError


def lookup(table):
    return model(
        "(int64[N,T] ids, float[N,T,1] gain) => (float[N,T,8] y) { e = Gather(table, ids)  y = Mul(e, gain) }",
        table=table,
    )


@pytest.fixture
def table():
    return normal(50, 8)


@pytest.fixture
def engine(compiled, table):
    with Engine(compiled(lookup(table), shapes="ids:1x1,4x8,16x32"), simulate=True, contexts=3) as opened:
        yield opened


def feed(batch=2, length=3, **changes):
    return {"ids": np.ones((batch, length), np.int64), "gain": normal(batch, length, 1)} | changes


def test_it_describes_itself_and_gives_the_rounded_models_answers(compiled):
    source, x = mlp(), normal(5, 32)
    with Engine(compiled(source, precision="fp16"), simulate=True) as engine:
        assert engine.inputs == {"x": (np.float32, ("N", 32))} and engine.outputs["y"].shape == ("N", 32)
        assert [str(each["x"]) for each in engine.profiles] == ["1x32,8x32,32x32"]
        assert engine.simulated and "simulator" in repr(engine)
        y = engine(x=x)["y"]
    assert y.dtype == np.float32 and 55 < sqnr(run(source, {"x": x})[0], y) < 80


@pytest.mark.parametrize(("name", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_inputs_and_outputs_have_their_declared_types(compiled, name, dtype):
    source, x = mlp(), normal(2, 32)
    with Engine(compiled(source, precision=name, io_type=name, tolerance="none"), simulate=True) as engine:
        y = engine(x=x.astype(dtype))["y"]
        with pytest.raises(InputError, match=f"Convert it to {np.dtype(dtype)}"):
            engine(x=x)
    assert y.dtype == dtype and sqnr(run(source, {"x": x})[0], y.astype(np.float32)) > 35


def test_names_need_not_be_identifiers_and_one_onnx_file_is_enough(tmp_path):
    onnx.save(
        model('(float[N] "in:0", float[N] self) => (float[N] "a/b") { "a/b" = Sub("in:0", self) }'),
        tmp_path / "model.onnx",
    )
    arrays = {"self": np.float32([1, 2]), "in:0": np.float32([5, 9])}
    for path in (tmp_path, tmp_path / "model.onnx"):
        with Engine(path, simulate=True) as engine:
            assert engine.infer(arrays)["a/b"].tolist() == engine(**arrays)["a/b"].tolist() == [4, 7]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: {"ids": feed()["ids"]}, r"lacks 'gain'\. Give exactly 'ids' \(int64 \[N, T\]\)"),
        (lambda: feed(idz=1), "unknown input 'idz'"),
        (lambda: list(feed().values()), "a dict by name, not a list"),
        (lambda: feed(ids=np.ones((2, 3), np.int32)), r"'ids' is int32.*Convert it to int64"),
        (lambda: feed(ids=np.ones((2, 3), ">i8")), "Convert it to int64"),
        (lambda: feed(ids=[[1, 1, 1]] * 2), r"is a list.*numpy\.asarray"),
        (lambda: feed(ids=None), "is a NoneType"),
        (lambda: feed(ids=np.ones(3, np.int64)), "Add the batch axis"),
        (lambda: feed(gain=normal(2, 3, 2)), r"\[2, 3, 2\], and the engine takes float32 \[N, T, 1\]"),
        (lambda: feed(gain=normal(1, 3, 1)), "'N' is 2 in the input 'ids' and 1 in 'gain'"),
        (lambda: feed(17), r"'ids' is 17x3, not from 1x1 to 16x32.*--shape"),
        (lambda: feed(0), "outside the profile"),
        (lambda: feed(ids=np.full((2, 3), 50)), "The model fails on the inputs"),
    ],
)
def test_a_wrong_call_says_what_to_do_and_fails_alone(engine, table, wrong, message):
    for _ in range(engine.contexts + 1):
        with pytest.raises(InputError, match=message):
            engine.infer(wrong())
    good = feed()
    np.testing.assert_array_equal(engine.infer(good)["y"], table[good["ids"]] * good["gain"])


def test_views_read_only_arrays_and_array_likes_are_read_as_they_are(engine, table):
    class Wrapped:
        def __array__(self, dtype=None, copy=None):
            return gain

    ids, gain = np.arange(24).reshape(6, 4).T[::2, ::-2], np.broadcast_to(normal(1, 3, 1), (2, 3, 1))
    np.testing.assert_array_equal(engine(ids=ids, gain=Wrapped())["y"], table[ids] * gain)


def test_the_simulator_refuses_an_array_on_a_gpu(engine):
    class OnGpu:
        @property
        def __cuda_array_interface__(self):
            return {"shape": (2, 3), "typestr": "<i8", "data": (4096, False), "version": 3}

    with pytest.raises(InputError, match="the simulator runs on the CPU"):
        engine.infer(feed(ids=OnGpu()))


def test_returned_arrays_are_the_callers_own(tmp_path):
    source = model(
        "(float[4] x) => (float[4] same, float[4] fixed, float[2,2] view) "
        "{ same = Identity(x)  fixed = Identity(w)  view = Reshape(x, square) }",
        w=np.ones(4),
        square=np.int64([2, 2]),
    )
    source.graph.output.append(source.graph.input[0])
    onnx.save(source, tmp_path / "model.onnx")
    with Engine(tmp_path, simulate=True) as engine:
        x = np.float32([1, 2, 3, 4])
        first = engine(x=x)
        x[:] = 7
        for each in engine(x=x).values():
            each[...] = -1
        assert engine(x=x)["fixed"].tolist() == [1] * 4 and x.tolist() == [7] * 4
    del engine
    gc.collect()
    assert [each.ravel().tolist() for each in first.values()] == [[1, 2, 3, 4], [1] * 4, [1, 2, 3, 4], [1, 2, 3, 4]]


def test_shape_inputs_and_outputs_whose_size_depends_on_the_data(compiled):
    source = model(
        "(float[1,4] x, int64[2] size) => (float[A,B] y, int64[2,K] at) { y = Expand(x, size)  at = NonZero(y) }"
    )
    data = [{"x": normal(1, 4), "size": np.int64([rows, 4])} for rows in (1, 2, 3, 4)]
    with Engine(compiled(source, data=data), simulate=True) as engine:
        outputs = engine(x=np.float32([[0, 5, 0, 0]]), size=np.int64([3, 4]))
    assert outputs["y"].shape == (3, 4) and outputs["at"].tolist() == [[0, 1, 2], [1, 1, 1]]


@pytest.mark.rtx
def test_the_simulator_refuses_shape_values_that_the_engine_would(compiled):
    source = model(
        """(float[1,4] x, int64[2] size, int64[1] row) => (float[A,B] y, float[1,4] z)
           { y = Expand(x, size)  z = Gather(table, row) }""",
        table=normal(9, 4),
    )
    data = [{"x": normal(1, 4), "size": np.int64([rows, 4]), "row": np.int64([rows])} for rows in (2, 3, 4, 5) * 2]
    result = trtamp.compile(source, data=data)
    assert "size sets a shape, and may hold from [2, 4] to [5, 4]" in result.summary()
    with Engine(result.folder, simulate=True) as engine:
        assert engine.infer(engine.example())["y"].shape == (2, 4)
        assert engine.infer(data[3] | {"row": np.int64([8])})["y"].shape == (5, 4)
        with pytest.raises(InputError, match=r"'size' holds \[6, 4\], not from .* --data that has such values"):
            engine.infer(data[0] | {"size": np.int64([6, 4])})


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_32_threads_and_10000_mixed_calls_get_their_own_answers_in_flat_memory(engine, table):
    def call(seed):
        random = np.random.default_rng(seed)
        shape, fault = (random.integers(1, 17), random.integers(1, 33)), seed % 20
        arrays = {"ids": random.integers(0, 50, shape), "gain": random.random((*shape, 1), np.float32)}
        if fault > 3:
            return np.array_equal(engine(**arrays)["y"], table[arrays["ids"]] * arrays["gain"])
        arrays["ids"] = [arrays["ids"] + 50, np.int32(arrays["ids"]), arrays["ids"][0], np.ones((17, 1), int)][fault]
        with pytest.raises(InputError):
            engine(**arrays)
        return True

    with ThreadPoolExecutor(32) as threads:

        def calls(count):
            return sum(threads.map(lambda first: sum(map(call, range(first, count, 32))), range(32)))

        calls(3000)
        gc.collect()
        before, objects = resident_bytes(), sys.getallocatedblocks()
        assert calls(10_000) == 10_000
        gc.collect()
        # Keeping every output would take 36 MB.
        assert resident_bytes() - before < 20e6 and sys.getallocatedblocks() - objects < 2000


def test_coroutines_share_it_without_blocking_the_loop(engine, table):
    async def main():
        feeds = [feed(1 + index % 16) for index in range(100)]
        answers = await asyncio.gather(*map(engine.infer_async, [*feeds, feed(99)]), return_exceptions=True)
        assert isinstance(answers.pop(), InputError)
        assert all(np.array_equal(a["y"], table[f["ids"]] * f["gain"]) for a, f in zip(answers, feeds, strict=True))
        with engine.resident(feed()), engine.resident(feed()), engine.resident(feed()):
            waiting = [asyncio.create_task(engine.infer_async(feed())) for _ in range(6)]
            await asyncio.sleep(0.01)
            assert not any(each.done() for each in waiting)
            for each in waiting[:5]:
                each.cancel()
        assert (await waiting[5])["y"].shape == (2, 3, 8)
        engine.close()
        with pytest.raises(InputError, match="closed"):
            await engine.infer_async(feed())

    asyncio.run(main())


def test_close_waits_for_calls_in_flight_and_refuses_later_ones(engine):
    closing = threading.Thread(target=engine.close)
    with engine.resident(feed()) as compute:
        closing.start()
        closing.join(0.05)
        assert closing.is_alive() and compute()
    closing.join()
    engine.close()
    with pytest.raises(InputError, match="closed"):
        engine.infer(feed())


def test_close_frees_the_weights(compiled):
    folder = compiled(
        model("(float[N,1024] x) => (float[N,1024] y) { y = MatMul(x, a) }", a=normal(1024, 1024)), precision="fp16"
    )
    tracemalloc.start()
    try:
        engine = Engine(folder, simulate=True)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        engine.close()
        gc.collect()
        assert held - tracemalloc.get_traced_memory()[0] > 4e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [{"contexts": 0}, {"contexts": 1.5}, {"contexts": 10**6}, {"device": "cuda:0"}])
def test_wrong_options_are_refused(tmp_path, options):
    with pytest.raises(InputError, match="Give"):
        Engine(tmp_path, **options)


def test_a_custom_operator_with_no_implementation_is_named(compiled):
    source = model("(float[2,4] x) => (float[2,4] y) { r = Relu(x)  y = acme.Twist(r) }", domains=', "acme" : 1')
    with pytest.raises(InputError, match=r"acme\.Twist.*--ort-library"):
        Engine(compiled(source), simulate=True)


def test_neither_kind_of_engine_imports_the_compiler(compiled):
    code = (
        "import sys, trtamp.serving.engine as e, trtamp.serving.gpu_backend; before = set(sys.modules);"
        "e.Engine(sys.argv[1], simulate=True);"
        "print({'onnx', 'onnxruntime'} & before, {'polygraphy', 'numba', 'tensorrt_rtx', 'cuda', 'jinja2'} & "
        "set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, compiled(mlp())], text=True).strip() == "set() set()"


def test_the_fastapi_example_in_the_guide(compiled, monkeypatch):
    testing = pytest.importorskip("fastapi.testclient")
    guide = (Path(trtamp.__file__).parent.parent / "docs/serving.md").read_text()
    (code,) = [each for each in re.findall(r"```python\n(.*?)```", guide, re.DOTALL) if "FastAPI" in each]
    source, x = mlp(), normal(2, 32)
    monkeypatch.setenv("MODEL", str(compiled(source)))
    monkeypatch.setenv("SIMULATE", "1")
    exec(code, server := {})
    with testing.TestClient(server["app"]) as client:
        for wrong in ({"x": [[1.0]]}, {"z": x.tolist()}, {"x": [[1.0], [1.0, 2.0]]}, {"x": ["a"]}, {"x": [{}]}):
            assert client.post("/infer", json=wrong).status_code == 422
        answer = client.post("/infer", json={"x": x.tolist()}).json()
    np.testing.assert_allclose(answer["y"], run(source, {"x": x})[0], atol=1e-5)
