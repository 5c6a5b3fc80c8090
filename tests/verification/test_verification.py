import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import convert, mlp, model, noise, normal, sqnr, types, weight, weights, worst_db

import trtamp
from trtamp.data.samples import read_samples
from trtamp.graph.load import load_model
from trtamp.options import CompareOptions
from trtamp.verification.tolerance import parse_tolerance


@pytest.mark.parametrize(("low", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_the_simulator_rounds_as_numpy_does(low, dtype):
    source, x = mlp(), normal(64, 32)
    a, b = weights(source).values()

    def rounded(values):
        return values.astype(dtype).astype(np.float32)

    by_hand = rounded(np.maximum(rounded(rounded(x) @ rounded(a)), 0) @ rounded(b))
    result = convert(source, low, data=x, eval_data=x)
    assert worst_db(result) == pytest.approx(sqnr(np.maximum(x @ a, 0) @ b, by_hand), abs=0.1)


def test_the_simulator_overflows_where_fp16_does():
    source = model("(float[N,4] x) => (float[N,4] y) { s = Mul(x, x)  y = Sqrt(s) }")
    with pytest.raises(trtamp.ToleranceError, match="NaN or an infinity") as caught:
        convert(source, data=300 + normal(16, 4), keep=["*=fp16"])
    assert caught.value.result.verification.passed is False


def test_the_validation_set_is_kept_out_of_calibration():
    x = normal(40, 32)
    calibration, validation = read_samples(x, load_model(mlp()).inputs).split()
    result = convert(mlp(), "int8", data=x, calibrator="max", tolerance="none")
    assert (result.calibration.samples, result.verification.samples, result.verification.data) == (30, 10, "held-out")
    assert result.calibration.scales["x"] * 127 == pytest.approx(np.abs(x[calibration.positions]).max())
    assert sorted([*calibration.positions, *validation.positions]) == list(range(40))
    assert convert(mlp(), data=x, eval_data=x).verification.data == "calibration"


@pytest.mark.parametrize(
    "tolerance",
    ["sqnr=50", "y:sqnr=50", "cosine=0.999995", "abs=0.004,rel=0.001", ["sqnr=10", "y:abs=0.004"], " SQNR = 50 "],
)
def test_each_form_of_tolerance_falls_back_until_it_holds(tolerance):
    source = mlp()
    result = convert(source, "int8", data=noise(source), tolerance=tolerance)
    assert set(types(result).values()) == {"fp16"} and worst_db(result) > 50
    assert "none of the MACs have that type" in result.summary()


def test_none_measures_and_nothing_falls_back():
    source = mlp()
    result = convert(source, "int8", data=normal(32, 32), eval_data=normal(8, 32, scale=50), tolerance="none")
    assert result.verification.passed is None and worst_db(result) < 5 and types(result)["first"] == "int8"


def test_a_function_sees_all_verification_outputs():
    def close(reference, candidate):
        assert reference["y"].shape == (50, 32)
        return np.abs(reference["y"] - candidate["y"]).max() < 1e-5

    assert set(types(convert(mlp(), data=normal(200, 32), tolerance=close)).values()) == {"fp32"}


def test_top1_drop_uses_the_labels_of_the_held_out_samples():
    source, x = mlp(), normal(400, 32)
    a, b = weights(source).values()
    labels = (np.maximum(x @ a, 0) @ b).argmax(1)
    result = convert(source, "int8", data=x, labels=labels, tolerance=["top1-drop=0", "agreement=1"])
    assert result.verification.outputs["y"].top1 == (1, 1)
    with pytest.raises(trtamp.InputError, match="399 labels for 400 samples"):
        convert(source, data=x, labels=labels[1:])


def test_only_the_sensitive_layer_falls_back():
    spiky = np.ones(32, np.float32)
    spiky[0] = 3000
    b = weight(32, 32)
    b[0] = 0
    source = model(
        """(float[N,32] x) => (float[N,32] y) {
            [first] h = MatMul(x, a)  t = Tanh(h)  s = Mul(t, spiky)  u = Softsign(t)  v = Add(s, u)
            [harmful] g = MatMul(v, b)  [last] y = MatMul(g, a) }""",
        **{"a": weight(32, 32), "b": b, "spiky": spiky},
    )
    result = convert(source, "int8", data=normal(64, 32), calibrator="max")
    assert [types(result)[name] for name in ("first", "harmful", "last")] == ["int8", "fp16", "int8"]
    assert result.plan.nodes["harmful"].reason == "fell back to meet the tolerance"


def test_the_search_finds_what_16_bits_cannot_do():
    source = model(
        """(float[N,32] x) => (float[N,32] y) {
            [one] g = MatMul(x, a)  [two] h = MatMul(g, a)  [hidden] p = Add(h, offsets)  [revealed] q = Sub(p, offsets)  [three] y = MatMul(q, a) }""",
        **{"a": weight(32, 32), "offsets": np.float32([-3000, 3000] * 16)},
    )
    result = convert(source, data=noise(source), level="O2")
    assert {name for name, kind in types(result).items() if kind == "fp32"} == {"hidden", "revealed"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": "snr=3"}, "Cannot read the tolerance"),
        ({"tolerance": 30}, "is text such as"),
        ({"tolerance": "agreement=99"}, "between 0 and 1"),
        ({"tolerance": "score=1"}, "between 0.5 and"),
        ({"tolerance": "perplexity=0.05"}, "No output of the model has a perplexity"),
        ({"task": "boxes"}, "Unknown task 'boxes'"),
        ({"task": "z:values"}, "names 'z'"),
        ({"task": ["values", "classes"]}, "two kinds"),
        ({"task": "detection"}, r"does not fit the outputs 'y: \[2, 32\]'"),
        ({"tolerance": "z:sqnr=3"}, "names 'z'"),
        ({"tolerance": "top1-drop=0.01"}, "Give --labels"),
        ({"tolerance": "sqnr=30", "data": None}, "only be checked on real inputs"),
    ],
)
def test_a_bad_tolerance_is_named(options, message):
    with pytest.raises(trtamp.InputError, match=message):
        convert(mlp(), **({"data": normal(8, 32)} | options))


@given(st.lists(st.sampled_from([*"y:=,. -e", "sqnr", "abs", "none", "nan", "1", "0"]), max_size=8).map("".join))
def test_any_tolerance_text_is_read_or_refused(text):
    try:
        tolerance = parse_tolerance(CompareOptions(tolerance=text), "fp16", ["y"])
    except trtamp.InputError:
        return
    assert not tolerance.enforced or np.isfinite(list(tolerance.limits_for("y").values())).all()
