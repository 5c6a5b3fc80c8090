"""The plugin operators in graphs: their expansions, and where the planner uses them."""

import numpy as np
import pytest
from kit import casts, convert, convnet, model, noise, normal, ops, random, run, sqnr, types, weight, worst_db

import trtamp
from trtamp import numerics
from trtamp.graph.load import load_model
from trtamp.runtime.plugin_library import INCLUDE_VARIABLE
from trtamp.verification.simulator import SimulatorRunner

RTX = {"engine": True, "backend": "rtx", "gpu": "sm89"}


@pytest.fixture(autouse=True)
def _no_library(monkeypatch):
    monkeypatch.delenv(INCLUDE_VARIABLE, raising=False)


def with_plugins(text, **constants):
    return model(text, opset=19, domains=', "trtamp" : 1', **constants)


def simulated(proto, feed):
    with SimulatorRunner(load_model(proto)) as runner:
        return list(runner.infer(feed, check_inputs=False).values())


@pytest.mark.parametrize("rounding", numerics.ROUNDINGS)
@pytest.mark.parametrize("out_scale", [None, 0.5])
@pytest.mark.parametrize("declared", ["int32", "float", "float16"])
def test_requantize_expands_to_the_same_bits(declared, out_scale, rounding):
    """Q1, Q3"""
    attributes = f'in_scale=0.25, rounding="{rounding}"' + (f", out_scale={out_scale}" if out_scale else "")
    source = with_plugins(
        f"({declared}[N] x) => (int8[N] y, float scale) {{ y, scale = trtamp.Requantize<{attributes}>(x) }}"
    )
    result = convert(source).model
    assert not [each for each in result.graph.node if each.domain]
    wide = random.integers(-(2**31), 2**31, 5000) if declared == "int32" else normal(5000, scale=100)
    for values in (wide, np.arange(-300, 300), np.zeros(3)):
        x = values.astype({"float": "float32"}.get(declared, declared))
        for actual, expected in zip(
            simulated(result, {"x": x}), numerics.requantize(x, 0.25, out_scale, rounding), strict=True
        ):
            assert np.array_equal(actual, expected)


@pytest.mark.rtx
@pytest.mark.parametrize("plugins", [False, True])
def test_a_source_with_both_operators_builds_in_rtx_and_gives_the_defined_values(plugins):
    """M5"""
    source = with_plugins(
        """(float[N,32] a, float16[N,32] b, int32[N,32] c) => (float16[N,32] p, int8[N,32] y, float scale, float[N,32] back) {
            p, q, r = trtamp.Multicast<cast_narrow=1>(a, b, c)  y, scale = trtamp.Requantize<in_scale=0.5>(r)
            back = DequantizeLinear(y, scale) }"""
    )
    feed = {"a": normal(8, 32), "b": np.float16(normal(8, 32)), "c": np.int32(random.integers(-9999, 9999, (8, 32)))}

    result = convert(source, data=feed, plugins=plugins, **RTX)

    y, scale = numerics.requantize(feed["c"], 0.5)
    expected = [numerics.multicast(list(feed.values()), True)[0], y, scale, y * scale]
    assert all(map(np.array_equal, simulated(result.model, feed), expected))
    assert result.engine and ("aborts on plugin nodes" in result.summary()) == plugins


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('(float[2] x) => (int8[2] y) { y = trtamp.Requantize<rounding="up">(x) }', "Unknown rounding"),
        ("(float[2] x) => (int8[2] y) { y = trtamp.Requantize<out_scale=0.0>(x) }", "positive, finite"),
        ("(int64[2] x) => (int8[2] y) { y = trtamp.Requantize(x) }", "not int64"),
        ("(float[2] x) => (float[2] y) { y = trtamp.Multicast(x, x) }", "wrong number"),
        ("(float[2] x) => (float16[2] y) { y = trtamp.Multicast(x) }", "as float32, not float16"),
    ],
)
def test_a_bad_plugin_node_is_named(text, message):
    with pytest.raises(trtamp.InputError, match=message):
        convert(with_plugins(text))


def test_casts_that_one_node_alone_needs_become_a_multicast(low):
    """A5, M5: a shared Cast stays."""
    source = model(
        """(float[N,32] a, float[N,32] b, float[N,32] shared) => (float[N,32] y, float[N,32] z) {
            c = Concat<axis=1>(a, b, shared)  y = MatMul(c, w)  z = MatMul(shared, v) }""",
        w=weight(96, 32),
        v=weight(32, 32),
    )
    data = noise(source)
    plain, joined = (convert(source, low, data=data, plugins=each).model for each in (False, True))
    (multicast,) = (each for each in joined.graph.node if each.op_type == "Multicast")
    assert multicast.input[:2] == ["a", "b"] and casts(joined)[low] == casts(plain)[low] - 2 == 1
    assert {each.name: each.i or each.s for each in multicast.attribute} == {
        "cast_narrow": 1,
        "count": 3,
        "plugin_namespace": b"trtamp",
        "plugin_version": b"1",
    }
    assert all(map(np.array_equal, simulated(joined, data), simulated(plain, data)))


@pytest.mark.parametrize("plugins", [False, True])
def test_dynamic_int8_needs_no_data_and_follows_any_range(plugins):
    """Q5"""
    source = convnet()
    result = convert(source, "int8", calibrator="dynamic", plugins=plugins)
    assert [types(result)[name] for name in ("stem", "inner", "head")] == ["int8"] * 3 and result.calibration is None
    assert ops(result.model)["Requantize"] == 3 * plugins and "NOT verified" in result.summary()
    for size in (1e-2, 1, 300):
        feed = {"x": normal(4, 16, 8, 8, scale=size)}
        assert sqnr(run(source, feed)[0], simulated(result.model, feed)[0]) > 30


@pytest.mark.rtx
def test_dynamic_int8_is_verified_replays_and_builds_in_8_bits():
    source = model(
        "(float[N,64] x) => (float[N,64] y, float[N,64] z) "
        "{ [one] y = Gemm<alpha=0.5, beta=2.0>(x, a, bias)  [two] z = MatMul(x, b) }",
        **{"a": weight(64, 64), "b": weight(64, 64), "bias": normal(64)},
    )
    result = convert(source, "int8", calibrator="dynamic", data=noise(source), **RTX)
    assert (
        worst_db(result) > 33
        and result.manifest.multiply_adds == {"int8": 1}
        and ops(result.model)["QuantizeLinear"] == 1
    )
    assert convert(source, "int8", plan=result.plan).model == result.model
