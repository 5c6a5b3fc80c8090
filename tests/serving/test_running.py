import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import convert, mlp, model, normal, run

import trtamp
from trtamp.cli import main
from trtamp.data.samples import Batch
from trtamp.serving.calls import calls_for
from trtamp.serving.timing import time_engine


def doubling(shape):
    return model(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Add(x, x) }}")


def simulated(folder, data, **options):
    return trtamp.run(folder, data=data, simulate=True, **options)


@pytest.mark.parametrize("count", [1, 4, 7, 150])
@pytest.mark.parametrize(
    ("declared", "shapes"),
    [("N,5", ()), ("N,5", "x:4x5,4x5,6x5"), ("N,5", ["x:1x5", "x:8x5,8x5,16x5"]), ("4,5", ()), ("1,5", ()), ("5", ())],
)
def test_there_is_one_row_for_each_sample_whatever_batches_the_engine_takes(compiled, declared, shapes, count):
    x = normal(count, 5)
    outputs = simulated(compiled(doubling(declared), shapes=shapes), {"x": x})
    assert list(outputs) == ["y"] and outputs.samples == count
    np.testing.assert_array_equal(outputs["y"], 2 * x, strict=True)


@pytest.fixture(scope="module")
def gapped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gapped") / "out"
    convert(doubling("N,T"), "fp32", output=folder, shapes=["x:2x1,2x1,3x2", "x:6x1,6x1,8x1"])
    with trtamp.Engine(folder, simulate=True) as engine:
        yield engine


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 2)), min_size=1, max_size=6), st.booleans())
def test_batches_of_any_size_become_calls_that_the_profiles_hold(gapped, shapes, join):
    batches, count = [], 0
    for rows, width in shapes:
        positions, count = np.arange(count, count + rows), count + rows
        batches.append(Batch({"x": np.float32(positions)[:, None].repeat(width, 1)}, positions))
    calls = list(calls_for(gapped, batches, join))
    answers = [gapped.infer(each.feed)["y"][: len(each.positions), 0] for each in calls]
    assert np.concatenate(answers).tolist() == list(range(0, 2 * count, 2))
    assert all(len(each.feed["x"]) == each.sent for each in calls)


def test_a_model_that_mixes_its_batch_runs_one_sample_at_a_time(compiled):
    x = normal(9, 4)
    outputs = simulated(
        compiled(model("(float[N,4] x) => (float[N,4] y) { y = CumSum(x, zero) }", zero=np.int64(0))), x
    )
    np.testing.assert_array_equal(outputs["y"], x)
    assert "one at a time" in outputs.notes[0]


def test_rows_of_different_sizes_are_padded_and_their_sizes_kept(compiled):
    source = model("(float[N,T] x) => (float[N,T] y, int64[2,K] at) { y = Add(x, x)  at = NonZero(x) }")
    data = [{"x": np.float32(each)} for each in ([[1, 0]], [[0, 0, 0], [3, 4, 5]])]
    outputs = simulated(compiled(source, shapes="x:1x1,2x2,4x4", tolerance="none"), data)
    assert outputs["y"].tolist() == [[2, 0, 0], [0, 0, 0], [6, 8, 10]] and outputs["y.shapes"].tolist() == [
        [2],
        [3],
        [3],
    ]
    assert outputs["at"][:, 1].tolist() == [[0, 0, 0], [0, 0, 0], [0, 1, 2]]
    assert outputs["at.shapes"].tolist() == [[2, 1], [2, 0], [2, 3]]


def test_repeats_that_fill_a_fixed_batch_never_enter_a_result(compiled):
    folder = compiled(model("(float[4,2] x) => (float total) { total = ReduceSum<keepdims=0>(x) }"))
    assert simulated(folder, np.ones((8, 2), np.float32))["total"].tolist() == [8, 8]
    with pytest.raises(trtamp.InputError, match="multiple of 4 samples"):
        simulated(folder, np.ones((7, 2), np.float32))


def test_bf16_is_saved_as_fp32_and_a_subset_names_its_samples(compiled):
    x = np.float32(np.arange(16).reshape(8, 2))
    outputs = simulated(compiled(doubling("N,2"), precision="bf16", io_type="bf16"), x, samples=2)
    np.testing.assert_array_equal(outputs["y"], 2 * x[[0, 7]], strict=True)
    assert outputs["sample_names"].tolist() == ["sample 0", "sample 7"]


def test_outputs_are_streamed(compiled, tmp_path):
    folder = compiled(doubling("N,4096"))
    np.save(tmp_path / "x.npy", normal(2500, 4096))
    simulated(folder, normal(2, 4096))
    tracemalloc.start()
    try:
        outputs = simulated(folder, tmp_path / "x.npy", contexts=2)
        assert tracemalloc.get_traced_memory()[1] < 20e6 < outputs.path.stat().st_size / 2
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(outputs["y"], 2 * np.load(tmp_path / "x.npy"))


def test_the_command_writes_a_file_and_never_over_an_input(compiled, tmp_path, monkeypatch, capsys):
    source, x = mlp(), normal(40, 32)
    compiled(source)
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", x=x)
    np.savez("wrong.npz", x=normal(4, 31))
    (tmp_path / "link.npz").symlink_to("d.npz")
    assert main("run out --data d.npz -o y.npz --simulate --json".split()) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"samples": 40, "simulated": True, "arrays": ["y"]}.items()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for tail in ("d.npz -o d.npz", "d.npz -o link.npz", "d.npz -o out/y.npz", "d.npz -o out", "wrong.npz -o y.npz"):
        assert main(f"run out --simulate --data {tail}".split()) == 2
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    np.testing.assert_allclose(np.load("y.npz")["y"], run(source, {"x": x})[0], atol=1e-5)


def test_a_sample_that_fails_is_named(compiled):
    folder = compiled(doubling("N,T"), shapes="x:1x1,2x2,4x4")
    with pytest.raises(trtamp.InputError, match=r"Cannot run sample 2\. .*'x' is 1x5, not from 1x1 to 4x4"):
        simulated(folder, [{"x": normal(2, 3)}, {"x": normal(1, 5)}])


def test_bench_has_a_row_for_each_engine_batch_and_concurrency(compiled, capsys):
    folders = [str(compiled(mlp(), name, name)) for name in ("fp32", "fp16")]
    rows = trtamp.bench(folders, simulate=True, seconds=0.005)["rows"]
    cases = [(path, size, threads) for path in folders for size in (1, 8, 32) for threads in (1, 2)]
    assert [(row["path"], row["batch"], row["concurrency"]) for row in rows] == cases
    for row, first in zip(rows, rows[:6] * 2, strict=True):
        assert row["shapes"] == {"x": [row["batch"], 32]} and row["calls"] >= 5 * row["concurrency"]
        assert 0 < row["min_ms"] <= row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"]
        assert row["samples_per_second"] == pytest.approx(row["batch"] * row["calls_per_second"])
        assert row["speedup"] == pytest.approx(row["calls_per_second"] / first["calls_per_second"])
    assert main(["bench", *folders, *"--simulate --batch 2,3 --concurrency 1 --seconds 0.005".split()]) == 0
    text = capsys.readouterr().out
    assert "say nothing of an engine's speed" in text and "Speed-up" in text and text.count("x\n") == 4


def test_bench_takes_its_shapes_from_real_data_and_times_a_fixed_batch(compiled):
    quick = {"simulate": True, "seconds": 0.005, "concurrency": 1}
    folder = compiled(doubling("N,T"), shapes="x:1x1,2x2,4x9")
    assert trtamp.bench(folder, batch=3, data=normal(5, 7), **quick)["rows"][0]["shapes"] == {"x": [3, 7]}
    half = compiled(doubling("N,T"), "half", "fp16", shapes="x:1x1,2x2,4x9", io_type="fp16")
    assert len(trtamp.bench([folder, half], batch=3, data=normal(5, 7), **quick)["rows"]) == 2
    assert [row["batch"] for row in trtamp.bench(compiled(doubling("4,5"), "fixed"), **quick)["rows"]] == [4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 33}, "batches of 1 to 32, and not 33"),
        ({"batch": 0}, "--batch is 0"),
        ({"concurrency": 0}, "--concurrency is 0"),
        ({"seconds": float("nan")}, "--seconds is nan"),
    ],
)
def test_bench_refuses_wrong_options(compiled, options, message):
    with pytest.raises(trtamp.InputError, match=message):
        trtamp.bench(compiled(mlp()), simulate=True, **options)


def test_timing_a_wrong_feed_raises_and_leaves_the_engine_usable(gapped):
    for transfers in (True, False):
        with pytest.raises(trtamp.InputError, match="No profile holds"):
            time_engine(gapped, {"x": normal(4, 1)}, concurrency=gapped.contexts, transfers=transfers)
    assert time_engine(gapped, gapped.example(), seconds=0.005, transfers=False).calls >= 5
