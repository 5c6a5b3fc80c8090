import kit
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import (
    convert,
    maker,
    model,
    node,
    noise,
    normal,
    ops,
    random,
    reseed,
    run,
    sqnr,
    types,
    weight,
    weights,
    worst_db,
)

from trtamp import numerics
from trtamp.ptq.gptq import gptq_levels

SPREAD = np.float32(np.logspace(-1.5, 1.5, 32))


def quantized(source, data=None, precision="int8", **options):
    return convert(
        source, precision, data=noise(source, 128) if data is None else data, **({"tolerance": "none"} | options)
    )


def widened_again(source, result):
    """The same plan and weight edits with every node in FP32: what is left of refinement must be exact."""
    nodes = {name: each.replace(type="fp32") for name, each in result.plan.nodes.items()}
    return convert(source, None, plan=result.plan.retyped(nodes)).model


def spread_convs(between):
    return model(
        "(float[N,32,8,8] x) => (float[N,32,H,W] y) "
        f"{{ [first] c = Conv(x, a, bias)  {between}  [second] y = Conv(h, b) }}",
        a=weight(32, 32, 1, 1) * SPREAD[:, None, None, None],
        bias=normal(32) * SPREAD,
        b=weight(32, 32, 1, 1) / SPREAD[None, :, None, None],
        d=weight(32, 1, 3, 3),
        e=weight(32, 32, 1, 1) * SPREAD[:, None, None, None],
    )


@pytest.mark.parametrize(
    "between",
    [
        "h = Relu(c)",
        "r = LeakyRelu(c)  h = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)",
        "r = Relu(c)  g = Conv<group=32, pads=[1,1,1,1]>(r, d)  h = Relu(g)",
        "p = Conv(x, e)  s = Add(c, p)  h = Relu(s)",
    ],
    ids=["relu", "pool", "depthwise", "residual"],
)
def test_uneven_channels_are_balanced_inside_the_weights(between):
    source = spread_convs(between)
    result, feed = quantized(source), noise(source, 4)
    assert worst_db(result) > max(26, worst_db(quantized(source, calibrator="mse")) + 10)
    assert "Mul" not in ops(result.model)
    assert sqnr(run(source, feed)[0], run(widened_again(source, result), feed)[0]) > 110


@pytest.mark.parametrize(
    ("rest", "multiplies"), [("y = Identity(m)", 0), ("y = Add(m, n)", 0), ("t = Tanh(n)  y = Add(m, t)", 1)]
)
def test_an_outlier_channel_is_smoothed_into_the_norm_or_by_one_shared_mul(rest, multiplies):
    gain = np.where(np.arange(64) == 5, 200, 1).astype(np.float32)
    source = model(
        f"""(float[N,8,64] x) => (float[N,8,64] y, float[N,8,64] z) {{
            n = LayerNormalization(x, gain, shift)  [one] m = MatMul(n, a)  [two] z = MatMul(n, b)  {rest} }}""",
        **{"gain": gain, "shift": normal(64), "a": weight(64, 64) / gain[:, None], "b": weight(64, 64) / gain[:, None]},
    )
    result, feed = quantized(source), noise(source, 4)
    assert result.verification.outputs["z"].sqnr_db > 30
    assert ops(result.model)["QuantizeLinear"] == 1 and ops(kit.with_usual_scales(result.model))["Mul"] == (
        multiplies or "n)" in rest
    )
    assert sqnr(run(source, feed)[0], run(widened_again(source, result), feed)[0]) > 110


@pytest.mark.parametrize("options", [{"keep": ["first"]}, {"calibrator": "entropy"}, {"outputs": ["h", "y"]}])
def test_balancing_declines_around_a_pin_a_named_calibrator_or_an_output(options):
    result = quantized(spread_convs("h = Relu(c)"), **options)
    assert not [edit for edit in result.plan.edits if edit.role == "values"]


def test_smoothing_lapses_once_every_layer_has_fallen_back():
    source = spread_convs("h = Relu(c)")
    result = quantized(source, tolerance="sqnr=50")
    assert set(types(result).values()) == {"fp16"} and any(each.role == "values" for each in result.plan.edits)
    found, plain = (weights(each.model) for each in (result, quantized(source, precision="fp16")))
    assert {each.tobytes() for each in found.values()} == {each.tobytes() for each in plain.values()}


def test_rare_peaks_that_carry_the_signal_are_not_clipped():
    source = model(
        "(float[N,32,16,16] x) => (float[N,32,1,1] y) { c = Conv(x, a)  y = GlobalMaxPool(c) }", a=weight(32, 32, 1, 1)
    )
    x = normal(64, 32, 16, 16) + np.float32(random.random((64, 32, 16, 16)) < 1e-4) * 40
    assert worst_db(quantized(source, x, placement="fused")) > max(
        25, worst_db(quantized(source, x, placement="fused", calibrator="entropy")) + 6
    )


def test_a_bias_takes_up_what_rounding_shifts():
    source = model(
        "(float[N,64] x) => (float[N,64] y) { m = MatMul(x, a)  y = Add(m, b) }", a=np.abs(weight(64, 64)), b=normal(64)
    )
    x = np.where(random.random((2000, 64)) < 0.02, 50 * normal(2000, 64), np.float32(0.2))  # 0.2 rounds to 0
    result = quantized(source, x)
    error = run(result.model, {"x": x})[0] - run(source, {"x": x})[0]
    assert abs(error.mean()) < 0.05 and [edit for edit in result.plan.edits if edit.role == "correction"]


@given(
    st.integers(0, 99),
    st.sampled_from(list(numerics.QUANTIZED)),
    st.sampled_from([1, 3]),
    st.sampled_from([32, 64, 1024]),
)
def test_compensated_rounding_stays_on_the_grid_and_beats_plain_rounding(seed, kind, groups, depth):
    reseed(str(seed))
    to, matrix = numerics.QUANTIZED[kind], normal(groups, 16, depth)
    rows = (normal(3000, 4) @ normal(4, groups * depth) + normal(3000, groups * depth, scale=0.3)).reshape(
        -1, groups, depth
    )
    scales = np.abs(matrix).reshape(groups, 16, 2, -1).max(3) / np.float32(to.limit)
    each_scale = scales.repeat(depth // 2, 2)

    levels = gptq_levels(matrix, scales, rows[:2000], np.mean(rows**2, 0), to)

    def error(values):
        return np.sum(np.einsum("rgk,gok->rgo", rows[2000:], np.float32(values) * each_scale - matrix) ** 2)

    assert np.array_equal(levels.astype(to.dtype).astype(np.float32), levels)
    assert error(levels) < 0.7 * error(numerics.quantize(matrix, each_scale, to))


def test_the_same_data_gives_the_same_model():
    source = spread_convs("h = Relu(c)")
    data = noise(source, 64)
    assert quantized(source, data).model == quantized(source, data).model


def test_fp8_goes_through_the_same_planner():
    source = spread_convs("h = Relu(c)")
    data = noise(source, 64)
    result = quantized(source, data, "fp8", eval_data=data)
    quantizer = maker(result.model, maker(result.model, node(result.model, "second").input[0]).input[0])
    assert weights(result.model)[quantizer.input[2]].dtype == numerics.FP8.dtype and types(result)["second"] == "fp8"
    assert worst_db(result) == pytest.approx(sqnr(run(source, data)[0], run(result.model, data)[0]), abs=0.5)
    assert worst_db(result) > 22


@pytest.mark.parametrize(("layer", "axis"), [("MatMul(n, a)", 0), ("Gemm<transB=1>(n, t)", 1)])
def test_int4_is_weight_only_in_blocks_and_uses_the_activations(layer, axis):
    a = weight(128, 48)
    source = model(
        f"(float[N,128] x) => (float[N,48] y) {{ n = LayerNormalization(x, gain)  [layer] y = {layer} }}",
        **{"a": a, "t": a.T.copy(), "gain": np.float32(random.lognormal(0, 1.5, 128))},
    )
    held = normal(64, 128)
    result, plain = (
        quantized(source, normal(512, 128), "int4", eval_data=held),
        convert(source, "int4", eval_data=held, tolerance="none"),
    )
    dequantize = maker(result.model, node(result.model, "layer").input[1])
    assert {each.name: each.i for each in dequantize.attribute} == {"axis": axis, "block_size": 64}
    assert weights(result.model)[dequantize.input[0]].dtype == numerics.INT4.dtype and "QuantizeLinear" not in ops(
        result.model
    )
    assert worst_db(result) > worst_db(plain) + 1.5 > 20
