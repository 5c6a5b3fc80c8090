import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import kit
import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import convert, convnet, maker, mlp, model, node, noise, normal, types, weight, weights

import trtamp
from trtamp import parallel
from trtamp.data.samples import read_samples
from trtamp.graph.load import load_model
from trtamp.ptq.observe import observe


def input_scale(proto, name):
    return float(weights(proto)[maker(proto, node(proto, name).input[0]).input[1]])


def test_max_is_the_running_peak_of_only_the_needed_tensors():
    """Q5, Q6"""
    source, x = mlp(), normal(100, 32)
    hidden = np.maximum(x @ weights(source)["a"], 0)
    found = trtamp.calibrate(source, x, calibrator="max")
    assert found.scales == pytest.approx({"x": np.abs(x).max() / 127, "r": hidden.max() / 127})
    assert set(found.histograms) == {"x", "r"}


def test_a_collector_learns_the_tensors_sees_each_batch_and_sets_the_scales():
    """Q5"""

    class Fixed:
        def start(self, tensors):
            self.wanted, self.rows = tensors, {}

        def collect(self, name, op, array):
            self.rows[name, op] = self.rows.get((name, op), 0) + len(array)

        def ranges(self):
            return {"x": (-6.35, 1), "r": (0, 5.08)}

    collector = Fixed()
    result = convert(mlp(), "int8", data=normal(200, 32), calibrator=collector, tolerance="none")
    assert (collector.wanted, collector.rows) == (["x", "r"], {("x", ""): 150, ("r", "Relu"): 150})
    assert [input_scale(result.model, name) for name in ("first", "second")] == pytest.approx([0.05, 0.04], rel=1e-3)


def test_missing_data_and_an_unknown_mode_are_errors():
    """Q6"""
    with pytest.raises(trtamp.InputError, match="only from real inputs"):
        convert(mlp(), "int8")
    with pytest.raises(trtamp.InputError, match="nothing to calibrate on"):
        trtamp.calibrate(mlp())
    with pytest.raises(trtamp.InputError, match="Unknown calibrator 'kl'"):
        trtamp.calibrate(mlp(), normal(4, 32), calibrator="kl")


def test_nan_inside_the_model_names_the_tensor():
    """Q9"""
    source = model("(float[N,32] x) => (float[N,32] y) { root = Sqrt(x)  y = MatMul(root, a) }", a=weight(32, 32))
    with pytest.raises(trtamp.InputError, match="tensor 'root' holds NaN"):
        trtamp.calibrate(source, normal(8, 32))


def test_a_range_table_reads_back_and_rejects_a_reversed_range():
    """Q11"""
    result = convert(mlp(), "int8", calibration={"x": (-3.7, 2.2), "r": (0, 9.1)})
    assert [127 * input_scale(result.model, name) for name in ("first", "second")] == pytest.approx(
        [3.7, 9.1], rel=1e-3, abs=1e-4
    )
    assert result.verification is None and "NOT verified" in result.summary()
    with pytest.raises(trtamp.InputError, match="low <= high"):
        convert(mlp(), "int8", calibration={"x": (1, -1)})
    with pytest.raises(trtamp.InputError, match="no tensor 'z'"):
        convert(mlp(), "int8", calibration={"x": (-1, 1), "z": (-1, 1)})


@pytest.mark.parametrize("method", ["entropy", "max", "percentile", "mse", "auto"])
def test_order_and_sharding_change_nothing(tmp_path, method):
    source = convnet()
    feeds = [{"x": normal(4, 16, 8, 8, scale=scale)} for scale in (0, 1e-3, 1, 30, 2, 1)]
    whole = trtamp.calibrate(source, feeds, calibrator=method)
    for index in (0, 1):
        trtamp.calibrate(source, feeds[index::2], tmp_path / f"{index}.json", calibrator=method)

    merged = trtamp.calibrate(merge=[tmp_path / "1.json", tmp_path / "0.json"])

    assert trtamp.calibrate(source, feeds[::-1], calibrator=method).dumps() == whole.dumps()
    assert merged.replace(data=whole.data) == whole


def test_shards_of_other_models_or_the_same_data_do_not_merge():
    x = normal(8, 32)
    one, other = trtamp.calibrate(mlp(), x), trtamp.calibrate(mlp(), x)
    with pytest.raises(trtamp.InputError, match="different models"):
        trtamp.calibrate(merge=[one, other])
    with pytest.raises(trtamp.InputError, match="same data"):
        trtamp.calibrate(merge=[one, one])


def test_a_stale_calibration_is_refused():
    with pytest.raises(trtamp.InputError, match="stale"):
        convert(mlp(), "int8", calibration=trtamp.calibrate(mlp(), normal(8, 32)))


def test_a_tensorrt_cache_is_written_and_its_scales_are_kept(tmp_path):
    source, x = mlp(), normal(64, 32)
    made = trtamp.calibrate(source, x, tmp_path / "m.cache", calibrator="entropy")
    lines = (tmp_path / "m.cache").read_text().splitlines()
    assert lines == [
        "TRT-100300-EntropyCalibration2",
        *(f"{n}: {struct.pack('>f', s).hex()}" for n, s in made.scales.items()),
    ]

    theirs = "\ufeffTRT-8601-EntropyCalibration2\r\nx: 3d000000\r\n(Unnamed Layer* 0) [Constant]_output: 3c010204\r\n\r\nr: 3d800000\r\n"
    (tmp_path / "theirs").write_text(theirs, newline="")
    result = convert(source, "int8", calibration=tmp_path / "theirs", data=x, tolerance="none")
    assert [input_scale(result.model, name) for name in ("first", "second")] == [2**-5, 2**-4]


def test_a_layer_with_no_cached_scale_stays_in_float(tmp_path):
    (tmp_path / "c").write_text("TRT-100300-MinMaxCalibration\nr: 3d000000\n")
    result = convert(mlp(), "int8", calibration=tmp_path / "c")
    assert (types(result)["first"], types(result)["second"]) == ("fp16", "int8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x 3c010204", "Line 2"),
        ("x: 7fc00000", "scale nan"),
        ("other:0: 3c010204", "no tensor 'other:0'"),
        ("", "no scales"),
    ],
)
def test_a_bad_cache_is_named(tmp_path, line, message):
    (tmp_path / "c").write_text(f"TRT-100300-EntropyCalibration2\n{line}\n")
    with pytest.raises(trtamp.InputError, match=message):
        convert(mlp(), "int8", calibration=tmp_path / "c")


@given(st.data())
def test_a_damaged_calibration_is_read_or_refused(data):
    fields = json.loads(trtamp.calibrate(mlp(), normal(2, 32)).dumps())
    table = data.draw(st.sampled_from([fields, fields["ranges"], fields["scales"], fields["histograms"]["x"]]))
    table[data.draw(st.sampled_from(sorted(table)))] = data.draw(
        st.sampled_from([None, -1, 1e999, "x", [], [2, 1], {}])
    )
    try:
        assert trtamp.Calibration.loads(json.dumps(fields), "file").samples == fields["samples"]
    except trtamp.InputError as error:
        assert "'file'" in str(error)


@pytest.mark.gpu
@pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"
)
def test_calibration_runs_on_the_gpu():
    source = mlp()
    loaded, data = load_model(source), noise(source)
    seen = observe(loaded, read_samples(data, loaded.inputs), ["h"], ["r"])
    assert seen.provider == "CUDAExecutionProvider"
    assert seen.ranges["r"].hi == pytest.approx((data["x"] @ weights(source)["a"]).max(), rel=1e-5)


def test_16_cores_are_all_given_work_and_change_no_result(monkeypatch):
    source = kit.convnet()
    data = kit.noise(source, 2048)
    before = kit.convert(source, "int8", data=data)
    pools = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(parallel, "ThreadPoolExecutor", lambda size: pools.append(size) or ThreadPoolExecutor(size))
    after = kit.convert(source, "int8", data=data)
    assert min(pools) >= 8 and pools.count(16) > 3
    assert after.manifest.files == before.manifest.files
