"""Exit status 0 needs real evidence."""

import kit
import numpy as np
import pytest
from kit import convert, mlp, model, noise, normal, types, weight

import trtamp
from trtamp.artifacts.plan import Cause
from trtamp.data.samples import read_samples
from trtamp.graph.load import load_model
from trtamp.verification import stretching


def compiled(source, **options):
    return trtamp.compile(source, **{"engine": False, **options})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "bf16"},
        {"precision": "int4"},
        {"precision": "int8", "calibrator": "dynamic"},
        {"precision": "int8", "calibration": {"x": (-4, 4)}},
        {"precision": "fp32", "keep": "first=fp16"},
        {"precision": "fp32", "io_type": "fp16"},
    ],
)
def test_no_data_stops_a_compile_that_narrows_anything(options):
    with pytest.raises(trtamp.InputError, match=r"--data.*--tolerance none"):
        compiled(mlp(), **options)
    assert "NOT verified" in compiled(mlp(), tolerance="none", **options).summary() or options["precision"] == "fp32"


def test_fp32_needs_no_data():
    assert set(types(compiled(mlp(), precision="fp32")).values()) == {"fp32"}


def test_only_an_unedited_plan_that_was_verified_replays_with_no_data(tmp_path):
    source = model(
        "(float[N,T,32] x) => (float[N,T,32] y) { [first] h = MatMul(x, a)  [second] y = MatMul(h, a) }",
        a=weight(32, 32),
    )
    plan = compiled(source, output=tmp_path / "out", data=normal(32, 4, 32), keep="first").plan
    (tmp_path / "alone.json").write_bytes((tmp_path / "out/plan.json").read_bytes())
    again = compiled(source, plan=tmp_path / "alone.json", shapes="x:1x1x32,2x4x32,99x4x32")
    assert (
        "as an earlier compile verified it" in again.summary()
        and compiled(source, plan=again.plan).manifest.verified_earlier
    )
    edited = plan.replace(nodes=plan.nodes | {"first": plan.nodes["first"].replace(type="fp16")})
    unchecked = convert(source, data=normal(32, 4, 32), tolerance="none", output=tmp_path / "unchecked")
    for options in (
        {"plan": edited},
        {"plan": plan, "shapes": "x:1x9999x32"},
        {"plan": unchecked.plan},
        {"plan": tmp_path / "unchecked/plan.json"},
    ):
        with pytest.raises(trtamp.InputError, match="edited, or never verified"):
            compiled(source, **options)


@pytest.mark.parametrize(
    "data",
    [normal(7, 32), np.tile(normal(3, 32), (50, 1)), np.zeros((64, 32), np.float32)],
    ids=["few", "copies", "blank"],
)
def test_too_few_distinct_samples_cannot_pass(data):
    with pytest.raises(trtamp.InputError, match="at least 8 distinct"):
        compiled(mlp(), data=data)
    assert compiled(mlp(), data=data, tolerance="abs=0.1").verification.passed


def test_a_few_samples_prove_fp16_and_no_quantizer():
    result = compiled(mlp(), precision="int8", data=normal(20, 32))
    assert {(each.type, each.cause) for name, each in result.plan.nodes.items() if name != "relu"} == {
        ("fp16", Cause.EVIDENCE)
    }
    assert "fp16 in place of int8, within tolerance" in result.summary() and "at least 32 samples" in result.summary()
    with pytest.raises(trtamp.InputError, match="Cannot verify int8"):
        compiled(mlp(), data=normal(20, 32), keep="first=int8")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_frozen_frames_prove_nothing(precision):
    result = compiled(kit.convnet(), precision=precision, data=normal(1, 16, 8, 8) + normal(64, 16, 8, 8, scale=0.02))
    assert set(types(result).values()) == {"fp32"} and "blank or frozen" in result.summary()


def photo_classifier():
    body = " ".join(
        f"c{index} = Conv(h{index}, w{index}, bias)  h{index + 1} = Relu(c{index})" for index in range(1, 10)
    )
    weights = {f"w{index}": weight(16, 16, 1, 1, gain=1.4) for index in range(1, 10)}
    text = f"(float[N,3,32,32] x) => (float[N,10] y) {{ h1 = Conv(x, stem) {body} p = GlobalAveragePool(h10)  f = Flatten(p)  y = MatMul(f, last) }}"
    return model(text, stem=weight(16, 3, 3, 3), last=weight(16, 10), bias=normal(16, scale=0.1), **weights)


def test_noise_proves_nothing_about_a_photo_classifier():
    source = photo_classifier()
    assert "it is noise" in compiled(source, data=normal(32, 3, 32, 32)).summary()
    photos = normal(32, 3, 4, 4).repeat(8, 2).repeat(8, 3) + 2 * normal(32, 3, 1, 1)
    assert compiled(source, data=photos).manifest.multiply_adds == {"fp16": 1}


def test_a_detector_needs_data_that_has_objects():
    source = model(
        "(float[N,64,16] x) => (float[N,64,4] boxes, float[N,64,3] scores) { b = MatMul(x, a)  boxes = Add(b, anchors)  l = MatMul(x, c)  m = Add(l, bias)  scores = Sigmoid(m) }",
        a=weight(16, 4),
        c=weight(16, 3),
        anchors=np.arange(64)[:, None] * 50.0 + [0, 0, 40, 40],
        bias=-4.0,
    )
    assert "detects almost nothing" in compiled(source, data=normal(32, 64, 16, scale=0.2)).summary()
    assert compiled(source, data=normal(32, 64, 16, scale=1.3)).manifest.multiply_adds == {"fp16": 1}


def test_the_split_does_not_depend_on_the_order_and_keeps_copies_together():
    inputs, x = load_model(mlp()).inputs, normal(60, 32)
    x = np.concatenate([x, x[:20]])
    held = [
        np.unique(each[read_samples(each, inputs).split()[1].positions], axis=0)
        for each in (x, x[::-1], x[np.argsort(x[:, 0])])
    ]
    calibration, validation = read_samples(x, inputs).split()
    assert len(held[0]) == 15 and all(np.array_equal(held[0], each) for each in held)
    assert not np.isin(x[calibration.positions, 0], x[validation.positions, 0]).any()


def test_a_fault_on_one_calibration_sample_is_found():
    """Its values are in range, so only running it shows that they cancel."""
    source = model(
        "(float[N,32] x) => (float[N,32] y) { h = MatMul(x, a)  y = LayerNormalization<epsilon=1e-12>(h, gain) }",
        a=np.eye(32),
        gain=np.ones(32),
    )
    x = normal(200, 32)
    for _ in range(20):
        x[0] = 3 + normal(32, scale=1e-4)
        if 0 in read_samples(x, load_model(source).inputs).split()[0].positions:
            break
    result = compiled(source, data=x)
    assert result.verification.calibration_samples == 150 and set(types(result).values()) == {"fp32"}


SUMMED = "(float[N,T,32] x) => (float[N,32] y) { h = MatMul(x, a)  r = Relu(h)  s = ReduceSum<keepdims=0>(r, axis)  [last] y = MatMul(s, a) }"


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_profiles_max_is_simulated(precision):
    source = model(SUMMED, a=weight(32, 32), axis=np.int64([1]))
    result = compiled(
        source, precision=precision, data=normal(64, 8, 32, scale=30), shapes="x:1x8x32,1x8x32,2x20000x32"
    )
    long = {"x": normal(2, 20000, 32, scale=30)}
    assert (
        result.verification.stretched == ("x:1x20000x32",)
        and trtamp.compare(source, result, long, tolerance="sqnr=20", engine=False).passed
    )


def test_a_default_profile_starts_where_the_plan_holds():
    source = model(
        SUMMED.replace("ReduceSum<keepdims=0>(r, axis)", "ReduceMean<keepdims=0, axes=[1]>(h)").replace(
            "r = Relu(h)", ""
        ),
        a=weight(32, 32),
    )
    result = compiled(source, precision="int8", data=normal(64, 256, 32), task="values")
    assert types(result)["last"] == "int8" and 4 <= result.manifest.profiles[0]["x"].min[1] <= 256
    assert result.plan.profiles == result.manifest.profiles
    assert compiled(source, data=normal(64, 256, 32)).manifest.profiles[0]["x"].min == (1, 1, 32)


def test_a_size_that_is_too_large_to_simulate_is_named(monkeypatch):
    monkeypatch.setattr(stretching, "_LARGEST_TENSOR", 2**16)
    source = model(
        "(float[N,T,16] x) => (float[N,T,16] y) { t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x) }"
    )
    result = compiled(source, data=normal(16, 8, 16), shapes="x:1x8x16,1x8x16,1x1000000x16")
    assert result.verification.stretched == ("x:1x256x16",) and "too large to simulate" in result.summary()


def test_default_profiles_offer_only_sizes_that_the_model_accepts():
    source = model(
        "(float[N,4,H,W] x) => (float[N,4,H,W] y) { d = MaxPool<kernel_shape=[4,4], strides=[4,4], ceil_mode=1>(x)  u = Resize(d, , scales)  y = Add(u, x) }",
        scales=[1.0, 1, 4, 4],
    )
    (profile,) = compiled(source, data=normal(16, 4, 32, 32)).manifest.profiles
    assert profile["x"].min == (1, 4, 32, 32)
    several = compiled(source, data=[normal(8, 4, 16, 24), normal(8, 4, 32, 32)]).manifest.profiles
    assert [(each["x"].min, each["x"].max) for each in several] == [
        ((1, 4, 16, 24), (32, 4, 16, 24)),
        ((1, 4, 32, 32), (32, 4, 32, 32)),
    ]


@pytest.mark.parametrize("precision", ["fp16", "int4"])
def test_what_cannot_be_simulated_keeps_its_type(precision):
    source = model(
        """(float[N,32] x) => (float[N,32] y) <float[N,32] c> {
            [before] p = MatMul(x, a)  c = acme.Op(p)  [beside] b = MatMul(x, a)  [behind] d = MatMul(c, a)  [sum] y = Add(d, b) }""",
        domains=', "acme" : 1',
        a=weight(32, 32),
    )
    found = types(compiled(source, precision=precision, data=noise(source, 64), tolerance="sqnr=10"))
    assert [found[name] for name in ("before", "beside", "behind", "sum")] == [precision, "fp32", "fp32", "fp32"]
    assert types(compiled(source, precision=precision, tolerance="none"))["behind"] == precision
    with pytest.raises(trtamp.InputError, match="cannot be simulated"):
        compiled(source, data=noise(source), keep=f"behind={precision}")


def test_fp64_is_simulated_as_the_fp32_that_tensorrt_runs(tmp_path):
    source = model(
        "(double[N,4] x) => (double[N,4] y) { s = Cast<to=11>(start)  y = Sub(x, s) }", start=np.int64(1_700_000_000)
    )
    x = 1.7e9 + np.float64(normal(32, 4))
    with pytest.raises(trtamp.ToleranceError, match="FP64"):
        compiled(source, precision="fp32", data=x)
    compiled(source, output=tmp_path / "out", precision="fp32", data=x, tolerance="none")
    with trtamp.Engine(tmp_path / "out", simulate=True) as engine:
        y = engine(x=x)["y"]
    assert y.dtype == np.float64 and not y.any()


def test_the_headline_names_the_engines_type_and_a_tolerance_that_passes_too_much():
    source = mlp()
    data = noise(source, 64)
    assert (
        compiled(source, precision="fp8", data=data, tolerance="sqnr=50")
        .summary()
        .startswith("Result        fp16 in place of fp8,")
    )
    lenient = compiled(source, precision="int4", data=data, tolerance="cosine=0.9").summary()
    assert "int4, within tolerance (cosine=0.9); it would FAIL the default one" in lenient and "By default" in lenient
