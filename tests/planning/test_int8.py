import kit
import numpy as np
import pytest
from kit import (
    convert,
    convnet,
    maker,
    model,
    node,
    noise,
    norm_parameters,
    normal,
    ops,
    run,
    sqnr,
    types,
    weight,
    weight_types,
    weights,
)

import trtamp


def quantized(source, data=None, **options):
    options = {"calibrator": "max", "tolerance": "none"} | options
    return convert(source, "int8", data=noise(source) if data is None else data, **options)


def stored(proto, name, slot=1):
    """The integers, scale, zero point and axis behind one input of a node."""
    dequantize = maker(proto, node(proto, name).input[slot])
    return (*(weights(proto)[each] for each in dequantize.input), [each.i for each in dequantize.attribute])


@pytest.mark.parametrize(
    ("text", "shape", "slot", "axis"),
    [
        ("(float[N,32,4,4] x) => (float[N,16,4,4] y) { [layer] y = Conv(x, w) }", (16, 32, 1, 1), 1, 0),
        ("(float[N,32] x) => (float[N,16] y) { [layer] y = Gemm(x, w) }", (32, 16), 1, 1),
        ("(float[N,32] x) => (float[N,16] y) { [layer] y = Gemm<transB=1>(x, w) }", (16, 32), 1, 0),
        ("(float[N,4,32] x) => (float[N,4,16] y) { [layer] y = MatMul(x, w) }", (32, 16), 1, 1),
        ("(float[N,32,24] x) => (float[N,16,24] y) { [layer] y = MatMul(w, x) }", (16, 32), 0, 0),
    ],
)
@pytest.mark.parametrize("granularity", ["channel", "tensor"])
def test_weights_are_quantized_offline_from_their_own_peaks(text, shape, slot, axis, granularity):
    """Q13, Q15"""
    w = weight(*shape)
    result = kit.with_usual_scales(quantized(model(text, w=w), granularity=granularity).model)

    integers, scale, zero, axes = stored(result, "layer", slot)
    others = tuple(index for index in range(w.ndim) if index != axis or granularity == "tensor")
    assert axes == ([axis] if granularity == "channel" else [])
    np.testing.assert_allclose(scale, np.abs(w).max(others) / 127, rtol=1e-3)
    step = np.expand_dims(np.float32(scale), others)
    assert np.array_equal(integers, np.rint(w / step)) and integers.dtype == zero.dtype == np.int8 and not zero.any()
    assert "w" not in weights(result)


def test_the_bias_stays_float_and_the_rest_is_fp16():
    """Q16"""
    source = convnet()
    data = noise(source)
    result = quantized(source, data).model
    assert node(result, "stem").input[2] == "bias" and weight_types(result)["bias"] == "fp16"
    assert sqnr(run(source, data)[0], run(result, data)[0]) > 28


def test_a_residual_add_shares_its_skips_quantizer():
    result = quantized(convnet()).model
    assert node(result, "sum").input[1] == node(result, "inner").input[0]
    assert maker(result, node(result, "sum").input[0]).name == "inner"
    assert ops(result)["QuantizeLinear"] == 3


@pytest.mark.parametrize(
    "options", [{"keep": ["inner"]}, {"keep": ["*nne*"]}, {"keep_op": ["Conv"], "keep": ["stem=int8", "head=int8"]}]
)
def test_an_excluded_layer_keeps_its_weights_bit_for_bit(options):
    """Q14"""
    source = convnet()
    result = quantized(source, calibrator="auto", **options)
    assert [types(result)[name] for name in ("stem", "inner", "head")] == ["int8", "fp32", "int8"]
    assert weights(result.model)["b"].tobytes() == weights(source)["b"].tobytes()


def test_a_batch_norm_left_in_float_keeps_its_parameters():
    """Q15"""
    parameters = norm_parameters(16)
    source = model(
        """(float[4,4,10,10] x) => (float[4,16] y) {
            [conv] c = Conv(x, w)  n = BatchNormalization(c, gain, offset, mean, variance)  r = Relu(n)
            p = AveragePool<kernel_shape=[4,4], strides=[4,4]>(r)  f = Flatten(p)  [dense] g = Gemm(f, v)  y = Softmax(g) }""",
        w=weight(16, 4, 3, 3),
        v=weight(64, 16),
        **parameters,
    )
    result = quantized(source, keep_op=["BatchNormalization"])
    assert types(result)["conv"] == types(result)["dense"] == "int8"
    assert all(np.array_equal(weights(result.model)[name], values) for name, values in parameters.items())


def test_dead_filters_and_dead_inputs_get_positive_finite_scales():
    """Q1"""
    w = weight(16, 16, 1, 1)
    w[0], w[1] = 0, 1e-9
    source = model("(float[N,16,4,4] x) => (float[N,16,4,4] y) { y = Conv(x, w) }", w=w)
    result = quantized(source, np.zeros((8, 16, 4, 4), np.float32)).model
    scales = [weights(result)[each.input[1]] for each in result.graph.node if "Linear" in each.op_type]
    assert len(scales) == 3 and all(np.all((each > 0) & np.isfinite(each)) for each in scales)


def test_a_layer_whose_output_overflows_fp16_is_int8_with_fp32_scales():
    source = model("(float[N,32] x) => (float[N,32] y) { [layer] y = MatMul(x, w) }", w=weight(32, 32, gain=1e5))
    result = quantized(source)
    assert types(result) == {"layer": "int8"} and stored(result.model, "layer")[1].dtype == np.float32
    assert result.verification.outputs["y"].sqnr_db > 30


def test_a_pin_that_cannot_hold_is_an_error():
    with pytest.raises(trtamp.InputError, match="cannot make 'relu' int8"):
        quantized(convnet(), normal(8, 16, 8, 8), keep=["relu=int8"])
