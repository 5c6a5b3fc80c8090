import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import convert, maker, model, node, normal, random, run, weight, weights

import trtamp
from trtamp import numerics


def test_quantize_rounds_ties_to_even_and_reaches_minus_128():
    """Q1"""
    assert numerics.quantize(np.float32([0.5, 1.5, 2.5, -2.5, -200, 200]), 1.0).tolist() == [0, 2, 2, -2, -128, 127]


def test_amp_cast_equals_numpy_and_passes_other_types():
    """M1"""
    x = normal(1, 3, 18)
    half = numerics.amp_cast(x, np.float16)
    assert np.array_equal(numerics.amp_cast(half, np.float32), x.astype(np.float16).astype(np.float32))
    assert numerics.amp_cast(half, numerics.BF16).dtype == numerics.BF16
    for other in (np.int32, np.bool_, np.float64):
        assert numerics.amp_cast(x.astype(other), np.float16).dtype == other


@pytest.mark.parametrize("dtype", numerics.DTYPES.values())
@given(scale=st.floats(0, 1e30))
def test_a_stored_scale_is_positive_finite_and_does_not_clip(dtype, scale):
    stored = float(numerics.stored_scale(scale, dtype))
    assert 0 < stored < np.inf
    assert min(scale, 65504) * 127 / stored <= 127.5


def test_half_away_rounds_as_mxnet_does_and_zeros_get_a_scale():
    """Q1, Q2"""
    y, scale = numerics.requantize(np.float32([0.5, 1.5, 2.5, -2.5, -200]), out_scale=1.0, rounding="half_away")
    assert y.tolist() == [1, 2, 3, -3, -127] and numerics.dequantize(y, 0.5).tolist() == [0.5, 1, 1.5, -1.5, -63.5]
    y, scale = numerics.requantize(np.zeros(4, np.int32))
    assert not y.any() and 0 < scale < np.inf


@pytest.mark.parametrize("shape", [(3, 4, 10, 10), (32, 3, 23, 23)])
@pytest.mark.parametrize("calibrated", [None, (-1050, 1040), (-134.349, 523.43)])
@pytest.mark.parametrize("reach", [1000, 2**31 - 1])
def test_requantize_from_int32(shape, calibrated, reach):
    """Q3"""
    x = np.int32(random.integers(-reach, reach, shape))
    real = x * (1020 / (2**31 - 1))
    limit = np.abs(real if calibrated is None else calibrated).max()
    y, scale = numerics.requantize(x, 1020 / (2**31 - 1), calibrated and limit / 127, "half_away")
    expected = np.sign(real) * np.minimum(np.floor(np.abs(real) / (limit / 127) + 0.5), 127)
    assert scale * 127 == pytest.approx(limit, rel=1e-6)
    assert np.abs(y - expected).max() <= 1 and np.mean(y == expected) > 0.999  # FP32 and FP64 part on near-ties


def test_uint8_is_defined_and_refused_for_an_engine():
    """Q4"""
    q = numerics.quantize_uint8(np.float32([-9, -1, 0.01, 1.55, 9]), -1, 1.55)
    assert q.tolist() == [0, 0, 101, 255, 255]
    assert numerics.dequantize_uint8(q, -1, 1.55) == pytest.approx([-1, -1, 0.01, 1.55, 1.55], abs=1e-6)
    with pytest.raises(trtamp.InputError, match="--precision int8"):
        trtamp.compile("model.onnx", precision="uint8")


@pytest.mark.parametrize(
    ("given", "widest", "narrowest"),
    [
        ("fp32 fp16", "fp32 fp32", "fp16 fp16"),
        ("fp32 bf16", "fp32 fp32", "bf16 bf16"),
        ("bf16 bf16", "bf16 bf16", "bf16 bf16"),
        ("int32 fp16", "int32 fp16", "int32 fp16"),
        ("fp16 bf16", "fp32 fp32", "fp16 fp16"),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_multicast_types_in_any_order(given, widest, narrowest, step):
    """M2, M3, M4"""

    def dtypes(text):
        return [numerics.DTYPES.get(name) or np.dtype(name) for name in text.split()[::step]]

    arrays = [np.ones(shape, dtype) for shape, dtype in zip([(2, 3), (5,)], dtypes(given), strict=True)]
    for narrow, expected in ((False, widest), (True, narrowest)):
        results = numerics.multicast(arrays, narrow)
        assert [each.dtype for each in results] == dtypes(expected) and [each.shape for each in results] == [
            (2, 3),
            (5,),
        ]


def int8(*shape):
    return np.int8(random.integers(-127, 128, shape))


def in_float(op, x, **constants):
    rank = ",".join("ABCD"[: x.ndim])
    return run(model(f"(float[{rank}] x) => (float[] y) {{ y = {op} }}", **constants), {"x": np.float32(x)})[0]


def test_integer_conv_and_gemm_equal_fp32():
    """Q17"""
    x, w, b = int8(3, 4, 28, 28), int8(128, 4, 3, 3), int8(128)
    assert np.array_equal(
        numerics.conv(x, w, b, pads=1), in_float("Conv<pads=[1,1,1,1]>(x, w, b)", x, w=np.float32(w), b=np.float32(b))
    )
    expected = in_float("Conv<group=2, strides=[2,1], dilations=[1,3]>(x, w)", x, w=np.float32(w[:, :2]))
    assert np.array_equal(numerics.conv(x, w[:, :2], strides=(2, 1), dilations=(1, 3), groups=2), expected)
    for channels in (512, 111):
        x, w = int8(32, channels, 2, 2), int8(100, channels * 4)
        assert np.array_equal(numerics.gemm(x, w), in_float("Gemm<transB=1>(x, w)", x.reshape(32, -1), w=np.float32(w)))


def test_the_qdq_form_computes_what_int32_sums_and_requantization_would():
    """Q11, Q17"""
    source = model(
        "(float[N,16,8,8] x) => (float[N,16,8,8] y) { [conv] h = Conv<pads=[1,1,1,1]>(x, a)  y = Conv(h, b) }",
        a=weight(16, 16, 3, 3),
        b=weight(16, 16, 1, 1),
    )
    x = normal(8, 16, 8, 8)
    proto = convert(source, "int8", data=x, calibrator="max", granularity="tensor", tolerance="none", level="O0").model
    stored = weights(proto)
    (_, x_scale, _), (integers, w_scale, _) = (
        [stored.get(name) for name in maker(proto, each).input] for each in node(proto, "conv").input
    )
    following = next(each for each in proto.graph.node if each.op_type == "QuantizeLinear" and each.input[0] == "h")
    proto.graph.output.add(name=following.output[0])

    sums = numerics.conv(numerics.quantize(x, x_scale), integers, pads=1)
    expected, _ = numerics.requantize(sums, float(x_scale * w_scale), float(stored[following.input[1]]))

    actual = run(proto, {"x": x})[1]
    assert np.abs(np.int32(actual) - expected).max() <= 1 and np.mean(actual == expected) > 0.999


def test_integer_pooling_keeps_the_scale():
    """Q18"""
    x = int8(3, 4, 56, 56)
    assert np.array_equal(
        numerics.max_pool(x, (3, 3), 2, 1), in_float("MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)", x)
    )
    assert np.array_equal(numerics.max_pool(x), in_float("GlobalMaxPool(x)", x))
    x = int8(3, 512, 7, 7)
    for pooled in (numerics.average_pool(x, (7, 7)), numerics.average_pool(x)):
        assert pooled.dtype == np.int8 and np.abs(pooled - in_float("GlobalAveragePool(x)", x)).max() <= 0.5


@pytest.mark.parametrize(("shape", "flat"), [((10,), (10, 1)), ((10, 15, 18), (10, 270))])
def test_flatten_keeps_the_bytes(shape, flat):
    """Q19"""
    x = int8(*shape)
    assert numerics.flatten(x).shape == flat and numerics.flatten(x).tobytes() == x.tobytes()
