import kit
import numpy as np
import pytest
from kit import model, noise, normal, weight

import trtamp
from trtamp.graph.load import load_model
from trtamp.verification.simulator import SimulatorRunner


def scale_behind(proto, name, slot):
    return kit.weights(proto)[kit.maker(proto, kit.node(proto, name).input[slot]).input[1]]


def simulated(proto, feed):
    with SimulatorRunner(load_model(proto)) as runner:
        return runner.infer_impl(feed)["y"]


@pytest.mark.parametrize(("precision", "limit"), [("int8", 128), ("fp8", 448)])
@pytest.mark.parametrize(
    ("shape", "node", "slot"),
    [
        ("N,4,512", "MatMul(x, w)", 1),
        ("N,512", "Gemm<transB=1, beta=0.5>(x, w, b)", 1),
        ("N,512,24", "MatMul(w, x)", 0),
    ],
)
def test_no_sum_can_overflow_and_the_values_stay(precision, limit, shape, node, slot):
    source = model(
        f"(float[{shape}] x) => (float[{shape}] y) {{ [layer] y = {node} }}",
        w=weight(512, 512) * np.exp(normal(512)),
        b=normal(512),
    )
    typed = kit.convert(source, precision, data=noise(source), tolerance="none").model
    common, step = scale_behind(typed, "layer", slot), scale_behind(typed, "layer", 1 - slot)
    assert common.shape == () and 512 * limit**2 * float(common) * float(step) <= 65504 * 1.01
    feed = noise(source, 4)
    assert kit.sqnr(simulated(kit.with_usual_scales(typed), feed), simulated(typed, feed)) > 60


@pytest.mark.rtx
def test_it_costs_no_kernel_and_siblings_still_merge():
    source = model(
        """(float[N,16,64] x) => (float[N,16,64] y) {
            [q] a = MatMul(x, wq)  [k] b = MatMul(x, wk)  [v] c = MatMul(x, wv)  d = Add(a, bias)  e = Mul(d, b)  y = Add(e, c) }""",
        **{"wq": weight(64, 64), "wk": weight(64, 64) * 9, "wv": weight(64, 64) / 9, "bias": normal(64)},
    )
    result = kit.convert(source, "int8", data=noise(source), tolerance="none", engine=True, gpu="sm89")
    assert len({float(scale_behind(result.model, name, 1)) for name in "qkv"}) == 1
    assert [each.eight_bit for each in result.manifest.engine.layers if each.kind == "gemm"] == [True]


@pytest.mark.rtx
def test_another_tools_weights_are_split_when_they_are_built():
    text = """(float16[N,32] x) => (float16[N,16] y) {
        q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        wq = QuantizeLinear<axis=0>(w, scales, zeros)  wd = DequantizeLinear<axis=0>(wq, scales, zeros)
        t = Transpose(wd)  [layer] y = MatMul(d, t) }"""
    w = np.float16(weight(32, 16).T)
    source = model(
        text,
        19,
        w=w,
        scales=np.abs(w).max(1) / np.float16(127),
        zeros=np.zeros(16, np.int8),
        step=np.float16(0.03),
        zero=np.int8(0),
    )
    built, feed = trtamp.build(source, gpu="sm89"), {"x": normal(8, 32)}
    assert scale_behind(built.model, "layer", 1).shape == () and any(
        each.eight_bit for each in built.manifest.engine.layers
    )
    assert kit.sqnr(simulated(source, feed), simulated(built.model, feed)) > 60
