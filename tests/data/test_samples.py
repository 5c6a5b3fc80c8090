import itertools
import tracemalloc

import numpy as np
import pytest
from kit import convert, mlp, model, normal, ops, weight

import trtamp
from trtamp.data.samples import read_samples
from trtamp.graph.load import load_model


def scales(source, data, **options):
    return trtamp.calibrate(source, data, calibrator="max", **options).scales


def test_every_form_of_the_same_data_gives_the_same_calibration(tmp_path):
    source, x = mlp(), normal(40, 32)
    np.savez(tmp_path / "plain.npz", x=x, labels=np.arange(40))
    np.savez_compressed(tmp_path / "packed.npz", x=x)
    np.save(tmp_path / "plain.npy", x)
    np.save(tmp_path / "fortran.npy", np.asfortranarray(x))
    np.save(tmp_path / "big_endian_double.npy", x.astype(">f8"))
    np.save(tmp_path / "stacked.npy", x[:, None])

    def reusing_one_buffer():
        buffer = np.empty((8, 32), np.float32)
        for part in np.split(x, 5):
            buffer[:] = part
            yield {"x": buffer}

    expected = trtamp.calibrate(source, {"x": x})
    for data in (*tmp_path.iterdir(), x, [{"x": x[:7]}, {"x": x[7:]}], reusing_one_buffer()):
        found = trtamp.calibrate(source, data)
        assert (found.samples, found.data) == (40, expected.data), data
        assert found.scales == pytest.approx(expected.scales, rel=1e-5)


def test_a_limit_ends_an_endless_iterator():
    """Q6"""
    feeds = ({"x": np.full((4, 32), step, np.float32)} for step in itertools.count(1))
    assert scales(mlp(), feeds, samples=10)["x"] == pytest.approx(3 / 127)


def test_a_limit_draws_from_the_whole_file():
    x = np.concatenate([normal(50, 32), normal(50, 32, scale=100)])
    assert scales(mlp(), x, samples=10)["x"] > 100 / 127


def test_a_fixed_batch_takes_a_short_last_one():
    source = model("(float[4,32] x) => (float[4,32] y) { y = MatMul(x, a) }", a=weight(32, 32))
    x = normal(10, 32)
    x[-1, 0] = 50
    assert scales(source, x)["x"] == pytest.approx(50 / 127)


def test_an_input_with_no_batch_axis_is_shared_by_all_samples():
    source = model(
        "(float[N,32] x, float gain, float[32] bias) => (float[N,32] y) "
        "{ m = Mul(x, gain)  h = Add(m, bias)  y = MatMul(h, a) }",
        a=weight(32, 32),
    )
    data = {"x": normal(12, 32), "gain": np.float32(3), "bias": normal(32)}
    assert scales(source, data)["h"] == pytest.approx(np.abs(data["x"] * 3 + data["bias"]).max() / 127)


def test_a_sequence_first_feed_is_not_split():
    source = model(
        "(float[steps,batch,32] x) => (float[batch,32] y) { s = ReduceSum<keepdims=0>(x, axes)  y = MatMul(s, a) }",
        a=weight(32, 32),
        axes=np.int64([0]),
    )
    x = normal(200, 2, 32)
    assert scales(source, [{"x": x}])["s"] == pytest.approx(np.abs(x.sum(0)).max() / 127, rel=1e-4)


def test_a_batch_of_one_that_is_baked_into_the_graph_is_found():
    source = model(
        "(float[N,4,8] x) => (float[1,32] y) { r = Reshape(x, shape)  y = MatMul(r, a) }",
        a=weight(32, 32),
        shape=np.int64([1, 32]),
    )
    result = convert(source, data=normal(16, 4, 8))
    assert str(result.manifest.profiles[0]["x"]) == "1x4x8,1x4x8,1x4x8"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: {"image": normal(8, 32)}, r"no array for the input 'x' \(float32 \[N, 32\]\); it has 'image'"),
        (lambda: normal(8, 31), r"shape \[8, 31\], and the model takes float32 \[N, 32\]"),
        (lambda: np.zeros((8, 32), np.uint8), "as uint8"),
        (lambda: np.zeros((0, 32), np.float32), "no samples"),
        (lambda: iter([]), "no samples"),
        (lambda: np.where(np.arange(8)[:, None] == 5, np.nan, normal(8, 32)), "NaN in sample 5"),
        (lambda: np.full((8, 32), 1e300), "infinity in sample 0"),
        (lambda: [7], "must be a dict"),
        (lambda: [(normal(8, 32), 1, 2)], "has 3 parts"),
        (lambda: 7, "not int"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(trtamp.InputError, match=message):
        convert(mlp(), data=data())


def test_inputs_of_different_lengths_are_refused():
    source = model("(float[N,2] a, float[N,2] b) => (float[N,2] y) { y = Add(a, b) }")
    with pytest.raises(trtamp.InputError, match="'a' has 8, 'b' has 6"):
        convert(source, data={"a": normal(8, 2), "b": normal(6, 2)})


def test_damaged_and_pickled_files_are_refused(tmp_path):
    np.savez(tmp_path / "whole.npz", x=normal(64, 32))
    np.save(tmp_path / "whole.npy", normal(64, 32))
    for name in ("whole.npz", "whole.npy"):
        (tmp_path / "cut").write_bytes((tmp_path / name).read_bytes()[:5000])
        with pytest.raises(trtamp.InputError, match=r"not a whole \.npz or \.npy"):
            convert(mlp(), data=tmp_path / "cut")
    np.savez(tmp_path / "pickled.npz", x=np.array([{}], object))
    with pytest.raises(trtamp.InputError, match="pickled"):
        convert(mlp(), data=tmp_path / "pickled.npz")


def test_memory_does_not_grow_with_the_samples(tmp_path):
    source = model("(float[N,16,64,64] x) => (float[N,16,64,64] y) { y = Conv(x, a) }", a=weight(16, 16, 1, 1))

    def peak(count):
        np.savez(tmp_path / "data.npz", x=normal(count, 16, 64, 64))
        tracemalloc.start()
        trtamp.compile(source, data=tmp_path / "data.npz", engine=False)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = 400
    assert peak(4 * few) - peak(few) < 0.25 * 3 * few * 16 * 64 * 64 * 4


@pytest.mark.parametrize("pieces", [1, 2, 3, 10])
def test_repeats_that_fill_a_fixed_batch_are_told_from_real_samples(pieces):
    inputs = load_model(model("(float[4,32] x) => (float[4,32] y) { y = Relu(x) }")).inputs
    x = normal(10, 32)
    samples = read_samples(np.array_split(x, pieces), inputs)
    batches = list(samples)
    assert samples.count == 10 and [batch.real for batch in batches] == [4, 4, 2]
    assert batches[-1].positions.tolist() == [8, 9, 8, 9] and samples.name(9) == "sample 9"
    assert all(np.array_equal(batch.feed["x"], x[batch.positions]) for batch in batches)
    assert np.array_equal(np.concatenate([batch.without_repeats(batch.feed["x"]) for batch in batches]), x)


@pytest.mark.parametrize(("size", "advice"), [("T", "Give inputs with"), ("0", "Export the model with")])
def test_inputs_with_no_elements_are_named_and_only_given_data_is_blamed(size, advice):
    source = model(f"(float[N,{size}] x) => (float[N,{size}] y) {{ y = Relu(x) }}")
    with pytest.raises(trtamp.InputError, match=rf"'x' has the shape \[16, 0\].*\[N, {size}\]\. {advice}"):
        convert(source, data={"x": np.zeros((16, 0), np.float32)})
    assert ops(trtamp.convert(source, fold_bn=True).model) == {"Relu": 1}
