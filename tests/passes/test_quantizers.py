import kit
import numpy as np
import onnx
import pytest
from kit import convert, convnet, maker, model, node, noise, normal, run, sqnr, types, weight, weights
from onnxruntime import quantization


def by_onnx_runtime(tmp_path, source, data, **options):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([data])

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(source, tmp_path / "float.onnx")
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "qdq.onnx", Reader(), **options)
    return onnx.load(tmp_path / "qdq.onnx")


def quantizer_inputs(proto, slot):
    return [weights(proto)[each.input[slot]] for each in proto.graph.node if each.op_type.endswith("uantizeLinear")]


@pytest.mark.rtx
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8},
        {"per_channel": True, "extra_options": {"ActivationSymmetric": True, "UseQDQContribOps": True}},
    ],
    ids=["int8 with zero points", "uint8", "contrib operators"],
)
def test_onnx_runtimes_models_are_repaired_verified_and_built(tmp_path, options):
    floats = convnet()
    data = noise(floats)
    source = by_onnx_runtime(tmp_path, floats, data, **options)

    result = convert(source, "int8", data=data, engine=True, backend="rtx", gpu="sm89")

    assert all(each.dtype == np.int8 and not each.any() for each in quantizer_inputs(result.model, 2))
    assert result.verification.passed and result.manifest.multiply_adds == {"int8": 1}
    assert sqnr(run(floats, data)[0], run(result.model, data)[0]) > sqnr(run(floats, data)[0], run(source, data)[0]) - 2
    if "weight_type" not in options:  # unsigned weights need a coarser step
        assert sqnr(run(source, data)[0], run(convert(source, "fp32").model, data)[0]) > 55


def test_symmetric_scales_are_kept_exactly_and_need_no_data():
    source = model(
        """(float[N,32] x) => (float[N,32] y) {
            q = QuantizeLinear(x, sx, middle)  d = DequantizeLinear(q, sx, middle)
            wq = QuantizeLinear<axis=1>(w, sw, zeros)  wd = DequantizeLinear<axis=1>(wq, sw, zeros)  [first] h = MatMul(d, wd)
            [second] y = MatMul(h, w) }""",
        **{
            "w": weight(32, 32),
            "sx": 0.0312345,
            "middle": np.uint8(128),
            "sw": np.float32(np.linspace(0.005, 0.006, 32)),
            "zeros": np.zeros(32, np.int8),
        },
    )
    result = convert(source, "int8")
    assert (types(result)["first"], types(result)["second"]) == ("int8", "fp16")
    found = quantizer_inputs(kit.with_usual_scales(result.model), 1)
    assert sum(np.array_equal(each, weights(source)["sx"]) for each in found) == 2
    assert any(np.array_equal(each, np.float16(weights(source)["sw"])) for each in found)


def test_a_zero_scale_and_a_missing_zero_point_are_repaired():
    scales = np.full(32, 0.01, np.float32)
    scales[3] = 0
    source = model(
        """(float[N,32] x) => (float[N,32] y) {
            q = QuantizeLinear(x, sx)  d = DequantizeLinear(q, sx)  wd = DequantizeLinear<axis=1>(w, sw)  [layer] y = MatMul(d, wd) }""",
        **{"w": np.int8(normal(32, 32, scale=30)), "sx": 0.02, "sw": scales},
    )
    data = noise(source)
    result = convert(source, "int8", data=data).model
    assert all(np.all(each > 0) for each in quantizer_inputs(result, 1))
    expected, actual = run(source, data)[0], run(result, data)[0]
    assert sqnr(expected, actual) > 38 and not actual[:, 3].any()
    assert maker(result, node(result, "layer").input[0]).op_type in ("Cast", "DequantizeLinear")
