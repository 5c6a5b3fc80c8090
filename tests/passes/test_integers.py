import copy

import numpy as np
import onnx
import pytest
from kit import convert, model, noise, normal, random, run, sqnr, weight
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from trtamp.graph.load import load_model
from trtamp.graph.ort_session import Session

RTX = {"engine": True, "backend": "rtx", "gpu": "sm89"}


def classifier():
    return model(
        """(float[N,16,8,8] x) => (float[N,32] y) {
            [one] c = Conv<pads=[1,1,1,1]>(x, a, bias)  [r] h = Relu(c)  [two] d = Conv(h, b)  [add] s = Add(d, h)
            [pool] p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(s)  [gate] g = Sigmoid(p)  [mul] m = Mul(p, g)
            [join] j = Concat<axis=1>(m, g)  [mean] v = GlobalAveragePool(j)  [flat] f = Flatten(v)
            [dense] e = Gemm<transB=1>(f, w, last)  [out] y = MatMul(e, u) }""",
        **{
            "a": weight(16, 16, 3, 3),
            "bias": normal(16),
            "b": weight(16, 16, 1, 1),
            "w": weight(32, 32),
            "last": normal(32),
            "u": weight(32, 32),
        },
    )


def is_standard(proto):
    return not [
        each
        for each in proto.graph.node
        if each.domain or "Integer" in each.op_type or each.op_type.startswith(("QL", "Dynamic"))
    ]


@pytest.mark.rtx
@pytest.mark.parametrize(
    "options",
    [{"activation_type": QuantType.QUInt8}, {"per_channel": True, "extra_options": {"ActivationSymmetric": True}}],
)
def test_qlinear_graphs_are_rewritten_verified_and_built(tmp_path, options):
    floats = classifier()
    data = noise(floats)

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([data])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(
        copy.deepcopy(floats), tmp_path / "q.onnx", Reader(), quant_format=QuantFormat.QOperator, **options
    )
    source = onnx.load(tmp_path / "q.onnx")
    assert {"QLinearConv", "QLinearAdd", "QGemm", "QLinearMatMul"} <= {each.op_type for each in source.graph.node}

    result = convert(source, "int8", data=data, **RTX)

    assert is_standard(result.model) and result.verification.passed and result.manifest.multiply_adds == {"int8": 1}
    assert sqnr(run(floats, data)[0], run(result.model, data)[0]) > 25


@pytest.mark.rtx
@pytest.mark.parametrize("options", [{}, {"per_channel": True}, {"weight_type": QuantType.QUInt8}], ids=str)
def test_dynamically_quantized_graphs_keep_their_values_and_build(tmp_path, options):
    floats = classifier()
    quantization.quantize_dynamic(copy.deepcopy(floats), tmp_path / "q.onnx", **options)
    source, feed = onnx.load(tmp_path / "q.onnx"), noise(floats, 4)
    assert {"ConvInteger", "MatMulInteger", "DynamicQuantizeLinear"} <= {each.op_type for each in source.graph.node}

    exact, result = convert(source, "fp32").model, convert(source, "int8", data=noise(floats), **RTX)

    assert is_standard(exact) and sqnr(run(source, feed)[0], run(exact, feed)[0]) > 60
    assert result.verification.passed and result.engine
    assert "weight_type" in options or result.manifest.multiply_adds == {"int8": 1}


@pytest.mark.parametrize("declared", ["int8", "uint8"])
def test_an_integer_product_of_the_models_inputs_is_exact(declared):
    source = model(
        f"({declared}[N,64] x) => (int32[N,32] y) {{ y = MatMulInteger(x, w, zero) }}",
        w=np.int8(random.integers(-128, 128, (64, 32))),
        zero=np.array(9, declared),
    )
    feed = {"x": random.integers(0, 256, (8, 64)).astype(declared)}
    expected = (np.int32(feed["x"]) - 9) @ np.int32(onnx.numpy_helper.to_array(source.graph.initializer[0]))
    assert np.array_equal(run(convert(source, "int8", data=feed).model, feed)[0], expected)


@pytest.mark.parametrize("optimize", [False, True])
def test_reference_runs_of_integer_models_do_not_saturate(optimize):
    w = np.full((64, 16), 127, np.int8)
    source = model(
        """(uint8[4,64] x, int8[64,16] given) => (int32[4,16] y, int32[4,16] z) {
            y = MatMulInteger(x, w)  z = MatMulInteger(x, given) }""",
        w=w,
    )
    sums = Session(load_model(source), optimize=optimize).run({"x": np.full((4, 64), 255, np.uint8), "given": w})
    assert (np.array(sums) == 64 * 255 * 127).all()
