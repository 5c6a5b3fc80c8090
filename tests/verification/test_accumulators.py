"""The simulator's FP16 sums and FP16 quantizers, beside NumPy doing the same step by step."""

import kit
import numpy as np
import pytest
from kit import model, normal, weight

import trtamp
from trtamp.graph.load import load_model
from trtamp.verification.simulator import SimulatorRunner


def simulated(proto, **feed):
    with SimulatorRunner(load_model(proto)) as runner:
        return runner.infer_impl(feed)["y"]


def stepwise(x, w):
    total = np.zeros((len(x), w.shape[1]), np.float16)
    for start in range(0, len(w), 16):
        total = np.float16(total + np.float32(x[:, start : start + 16]) @ np.float32(w[start : start + 16]))
    return np.float32(total)


def operands(kind, depth):
    x, w = normal(64, depth), weight(depth, 32)
    if kind == "growing":
        return np.abs(x), np.abs(w)
    return (x + 30, w - w.mean(0)) if kind == "cancelling" else (x, w)


@pytest.mark.parametrize("depth", [64, 768, 4096])
@pytest.mark.parametrize("kind", ["wandering", "growing", "cancelling"])
@pytest.mark.parametrize(
    "node",
    ["MatMul(x, w)", "MatMul(x, given)", "Gemm<transB=1>(x, turned)", 'Einsum<equation="...k,ok->...o">(x, turned)'],
)
def test_the_error_of_fp16_sums_is_within_3_db_of_rounding_at_every_step(kind, depth, node):
    x, w = map(np.float16, operands(kind, depth))
    text = f"(float16[N,K] x, float16[K,32] given) => (float16[N,32] y) {{ y = {node} }}"
    exact, found = np.float64(x) @ w, simulated(model(text, w=w, turned=w.T), x=x, given=w)
    assert abs(kit.sqnr(exact, found) - kit.sqnr(exact, stepwise(x, w))) < 3


def test_a_sum_that_overflows_on_the_way_is_seen():
    w = np.float16(np.repeat([[20], [-20]], 128, 0))
    assert not np.isfinite(
        simulated(model("(float16[N,256] x) => (float16[N,1] y) { y = MatMul(x, w) }", w=w), x=np.full((1, 256), 100))
    ).any()


def test_quantizing_is_done_in_fp16():
    text = "(float16[N] x) => (int8[N] y) { y = QuantizeLinear(x, scale, zero) }"
    x, scale = np.float16(normal(4096)), np.float16(0.0213)
    found = simulated(model(text, 19, scale=scale, zero=np.int8(0)), x=x)
    np.testing.assert_array_equal(found, np.rint(x * (1 / scale)).clip(-128, 127))
    assert (found != np.rint(np.float32(x) / scale).clip(-128, 127)).any()


def two_layers():
    w = weight(2048, 32)
    source = model(
        "(float[N,2048] x) => (float[N,32] y) { [long] h = MatMul(x, w)  [short] y = MatMul(h, v) }",
        w=w,
        v=weight(32, 32),
    )
    return source, {"x": normal(64, 2048)}


def test_the_search_asks_for_fp32_sums_before_fp32(tmp_path):
    source, data = two_layers()
    assert kit.worst_db(kit.convert(source, data=data)) < 58
    result = kit.convert(source, data=data, tolerance="sqnr=62", output=tmp_path / "out")
    assert {name: (each.type, each.fp32_sums) for name, each in result.plan.nodes.items()} == {
        "long": ("fp16", True),
        "short": ("fp16", False),
    }
    assert (
        kit.weight_types(result.model)["w"] == "fp16"
        and kit.tensor_types(result.model)[kit.node(result.model, "long").input[0]] == "fp32"
    )
    assert trtamp.compile(source, plan=tmp_path / "out/plan.json", engine=False).model == result.model
    assert kit.convert(source, data=data, tolerance="sqnr=62", output=tmp_path / "out").model == result.model


def test_sums_too_long_to_simulate_are_always_in_fp32():
    source = model("(float[N,16384] x) => (float[N,16] y) { [layer] y = MatMul(x, w) }", w=weight(16384, 16))
    assert kit.convert(source).plan.nodes["layer"].fp32_sums


@pytest.mark.rtx
def test_attention_sums_in_fp16_and_still_fuses_with_fp32_sums():
    text = "(float[N,2,8,32] q, float[N,2,2048,32] k, float[N,2,2048,32] v) => (float[N,2,8,32] y) { [block] y = Attention(q, k, v) }"
    source = model(text, 23)
    data = {"q": normal(8, 2, 8, 32) / 4, "k": normal(8, 2, 2048, 32), "v": normal(8, 2, 2048, 32)}
    assert kit.worst_db(kit.convert(source, data=data)) < 58
    result = kit.convert(source, data=data, tolerance="sqnr=62", engine=True, gpu="sm89")
    assert result.plan.nodes["block"].fp32_sums and any("_mha" in each.name for each in result.manifest.engine.layers)
