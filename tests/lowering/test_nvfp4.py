"""NVFP4: its arithmetic against ONNX's own reference, its form against the builder, and its fallbacks."""

import json

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import trtamp
from tests import kit
from trtamp import numerics
from trtamp.graph.load import load_model
from trtamp.graph.ort_session import Session
from trtamp.verification import emulate

FP4, FP8 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn


class TRT_FP4DynamicQuantize(OpRun):
    """From the format's definition, with the casts of ml_dtypes."""

    op_domain = "trt"

    def _run(self, x, top, axis, block_size, scale_type):
        rows = np.moveaxis(x.astype(np.float32), axis, -1)
        blocks = rows.reshape(*rows.shape[:-1], rows.shape[-1] // block_size, block_size)
        scales = np.minimum(np.abs(blocks).max(-1, keepdims=True) / np.float32(6) / top, 448).astype(FP8)
        steps = scales.astype(np.float32) * top
        values = np.divide(blocks, steps, out=np.zeros_like(blocks), where=steps > 0).clip(-6, 6).astype(FP4)
        return np.moveaxis(values.reshape(rows.shape), -1, axis), np.moveaxis(scales[..., 0], -1, axis)


def by_onnx(proto, feed):
    return ReferenceEvaluator(proto, new_ops=[TRT_FP4DynamicQuantize]).run(None, feed)


def simulated(proto, feed):
    return Session(emulate.emulate_in_fp32(load_model(proto))).run(feed)


def quantizer(axis=-1, top=2.0**-6, block=16, shape="A,B,C"):
    """As other tools write it, with no annotations."""
    return kit.model(
        f"""(float[{shape}] x) => (float[{shape}] y) {{
            q, s = trt.TRT_FP4DynamicQuantize<axis={axis}, block_size={block}, scale_type=17>(x, top)
            scales = DequantizeLinear(s, top)  y = DequantizeLinear<axis={axis}, block_size={block}>(q, scales) }}""",
        opset=23,
        domains=', "trt" : 1',
        top=top,
    )


def hard_blocks():
    """Every finite FP16 value beside a peak of 6; blocks of every size, from vanishing to saturating; and zeros."""
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    small = np.resize(halves[np.abs(halves) <= 6], (2560, 15))
    ties = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 2, 4, 1])
    near = np.resize([np.nextafter(ties, 0), np.nextafter(ties, 9), -ties], (32, 15))
    spread = kit.normal(2048, 16) * np.exp2(kit.random.uniform(-22, 10, (2048, 1)))
    on_a_tie = np.ones((1024, 16)) * (6 * np.arange(1024) * 2.0**-17)[:, None]  # between two FP8 scales
    beside_six = np.pad(np.concatenate([small, near]), [(0, 0), (1, 0)], constant_values=6)
    return np.concatenate([beside_six, spread, on_a_tie, np.zeros((32, 16))]).astype(np.float32).reshape(2, -1, 32)


@pytest.mark.parametrize(("axis", "top"), [(-1, 2.0**-6), (2, 0.0123), (-2, 2.0**-6), (1, 0.0123)])
def test_the_simulated_quantizer_has_the_bits_of_the_definition(axis, top):
    x = hard_blocks() if axis in (-1, 2) else np.ascontiguousarray(hard_blocks().swapaxes(1, 2))
    (expected,) = by_onnx(quantizer(axis, top), {"x": x})
    assert np.array_equal(simulated(quantizer(axis, top), {"x": x})[0], expected)
    assert axis != -1 or np.array_equal(numerics.through_fp4(x, top), expected)


def test_the_simulated_quantizer_takes_no_rows():
    assert simulated(quantizer(), {"x": np.zeros((2, 0, 32), np.float32)})[0].shape == (2, 0, 32)


def test_a_quantizer_with_other_blocks_is_refused():
    with pytest.raises(trtamp.InputError, match="is no NVFP4 quantizer"):
        load_model(quantizer(block=32))


@pytest.mark.parametrize("size", [1e-9, 1e-3, 1.0, 3e4])
def test_a_weights_scales_are_exact_in_fp16_and_split_the_same_way_again(size):
    wanted = np.append(np.abs(kit.normal(500)) * np.float32(size), np.float32(0))
    stored, top = numerics.split_block_scales(wanted)
    scales = numerics.dequantize(stored, top)
    assert float(np.float16(top)) == top and scales.min() > 0 and np.isfinite(scales).all()
    assert np.array_equal(numerics.dequantize(*numerics.split_block_scales(scales)), scales)
    assert abs(scales.max() / wanted.max() - 1) <= 1 / 16


def compiled(source, **options):
    return kit.convert(source, "nvfp4", **{"data": kit.noise(source), "tolerance": "none", **options})


@pytest.mark.parametrize("large", [False, True])
def test_a_compiled_layer_is_simulated_as_onnx_runs_it(large, monkeypatch):
    monkeypatch.setattr(emulate, "LARGE_MODEL", 0 if large else emulate.LARGE_MODEL)
    source = kit.model("(float[N,64] x) => (float[N,48] y) { [layer] y = MatMul(x, w) }", w=kit.weight(64, 48))
    plan = compiled(source).plan
    wide = plan.replace(nodes={"layer": plan.nodes["layer"].replace(float_type="fp32")})
    typed, feed = kit.convert(source, None, plan=wide).model, kit.noise(source)
    # A sum of so few products of 6-bit factors is exact in FP32, in any order.
    assert np.array_equal(simulated(typed, feed)[0], by_onnx(typed, feed)[0])
    assert 16 < kit.sqnr(kit.run(source, feed)[0], simulated(typed, feed)[0]) < 20


def test_refinement_beats_plain_rounding():
    source = kit.model("(float[N,64] x) => (float[N,48] y) { y = MatMul(x, w) }", w=kit.weight(64, 48))
    data = {"x": kit.normal(1024, 16) @ kit.weight(16, 64) + kit.normal(1024, 64, scale=0.1)}
    assert kit.worst_db(compiled(source, data=data)) > kit.worst_db(compiled(source, data=data, calibrator="max")) + 1


def test_smoothing_tames_outlier_channels_and_a_fallback_to_fp8_survives_it():
    loud = np.where(np.arange(64) % 16, 1, 30).astype(np.float32)
    source = kit.model(
        "(float[N,64] x) => (float[N,48] y) { [layer] y = MatMul(x, w) }", w=kit.weight(64, 48) / loud[:, None]
    )
    data = {"x": kit.normal(256, 64) * loud}
    assert (
        kit.worst_db(compiled(source, data=data, calibrator="max")) < 8 < 16 < kit.worst_db(compiled(source, data=data))
    )
    assert kit.types(compiled(source, data=data, tolerance="sqnr=25"))["layer"] == "fp8"


def in_four_bits(result):
    return {name for layer in result.manifest.engine.layers if layer.four_bit for name in layer.nodes}


def test_a_transformer_builds_to_fp4_gemms_and_every_command_takes_it(tmp_path):
    source = kit.encoder(width=64, length=16)
    data = kit.noise(source)
    result = compiled(source, data=data, engine=True)
    layers = {name for name, kind in kit.types(result).items() if kind == "nvfp4"}
    manifest = result.manifest
    assert len(layers) == 4 and layers <= in_four_bits(result)  # queries, keys and values are one
    assert not any(each.eight_bit for each in manifest.engine.layers) and manifest.multiply_adds["nvfp4"] > 0.9
    assert manifest.engine.gpus == ("sm120", "sm121") and manifest.estimate.gpu == "rtx5090"
    assert "4 in 4 bits" in result.summary() and kit.worst_db(result) > 14
    assert not any("depend on the data" in each for each in manifest.estimate.warnings)
    result.save(folder := tmp_path / "out")
    with trtamp.Engine(folder, simulate=True) as engine:
        found = engine(x=data["x"][:4])["y"]
    assert np.array_equal(found, simulated(result.model, {"x": data["x"][:4]})[0])
    compared = trtamp.compare(source, folder / "model.onnx", data=data, tolerance="none")
    assert compared.simulated.outputs["y"].sqnr_db == pytest.approx(kit.worst_db(result), abs=1)
    assert layers <= in_four_bits(trtamp.build(folder / "model.onnx", shapes="x:4x16x64"))
    assert trtamp.estimate(folder / "model.onnx")["gpu"] == "rtx5090"
    assert kit.convert(source, None, plan=folder / "plan.json").model == result.model
    again = kit.convert(folder / "model.onnx", "fp16", data=data)
    assert sum(kind == "nvfp4" for kind in kit.types(again).values()) == 4


def test_debug_blames_the_format_and_not_the_weights():
    source = kit.mlp()
    found = trtamp.debug(source, compiled(source).model, data=kit.noise(source))
    assert {(each.node, each.cause) for each in found.suspects} >= {("first", "rounding"), ("second", "rounding")}


def test_by_estimate_fp4_pays_only_in_large_layers():
    def times(rows, width):
        source = kit.model(
            f"(float[N,{width}] x) => (float[N,{width}] y) {{ y = MatMul(x, w) }}", w=kit.weight(width, width)
        )
        typed = (kit.convert(source, each, data=kit.noise(source), **plainly).model for each in ("fp8", "nvfp4"))
        return [trtamp.estimate(each, gpu="rtx5050", shapes=f"x:{rows}x{width}")["latency_ms"][0] for each in typed]

    plainly = {"tolerance": "none", "calibrator": "max", "placement": "fused"}
    (fp8, fp4), (small_fp8, small_fp4) = times(8192, 2048), times(1, 64)
    assert fp4 < fp8 and small_fp4 > small_fp8


def test_any_rank_builds_and_what_cannot_have_fp4_takes_fp8():
    source = kit.model(
        """(float[N,32,4,4] x) => (float[N,32] y) {
            [conv] c = Conv(x, k)  t = Transpose<perm=[0,2,3,1]>(c)  [four_axes] h = MatMul(t, a)  r = Relu(h)
            [uneven] u = MatMul(r, b)  g = Relu(u)  [shallow] s = MatMul(g, d)  f = Flatten(s)
            [gemm] y = Gemm<transB=1, alpha=0.5>(f, e, bias) }""",
        **{"k": kit.weight(32, 32, 1, 1), "a": kit.weight(32, 40), "b": kit.weight(40, 16), "d": kit.weight(16, 16)},
        **{"e": kit.weight(32, 256), "bias": kit.normal(32)},
    )
    result = compiled(source, engine=True, placement="smart", gpu="rtx5070")
    found = {name: kit.types(result)[name] for name in ("conv", "four_axes", "uneven", "shallow", "gemm")}
    assert list(found.values()) == ["fp8", "nvfp4", "fp8", "fp8", "nvfp4"]
    assert {"four_axes", "gemm"} <= in_four_bits(result) and kit.worst_db(result) > 12
    assert "a multiple of 16" in result.plan.nodes["uneven"].reason


def test_the_search_tries_fp8_before_fp16():
    source = kit.model(
        """(float[N,64] x, float[N,64] z) => (float[N,64] y) {
            [loud] a = MatMul(x, u)  [quiet] b = MatMul(z, v)  y = Add(a, b) }""",
        u=kit.weight(64, 64),
        v=kit.weight(64, 64, gain=0.01),
    )
    for decibels, expected in ((12, ("nvfp4", "nvfp4")), (24, ("fp8", "nvfp4")), (45, ("fp16", "fp8"))):
        types = kit.types(compiled(source, data=kit.noise(source, 128), tolerance=f"sqnr={decibels}"))
        assert (types["loud"], types["quiet"]) == expected


def test_what_cannot_be_is_refused_by_name(tmp_path):
    with pytest.raises(trtamp.InputError, match="sm89 has no nvfp4, which needs sm120"):
        compiled(kit.mlp(), gpu="rtx4090")
    with pytest.raises(trtamp.InputError, match="NVFP4 is for a MatMul or Gemm"):
        compiled(kit.convnet(), keep=["stem=nvfp4"])
    with pytest.raises(trtamp.InputError, match="Training has no NVFP4"):
        trtamp.finetune(kit.mlp(), precision="nvfp4", data=kit.noise(kit.mlp()))
    compiled(source := kit.mlp()).save(tmp_path / "out")
    with pytest.raises(trtamp.InputError, match="sm89 has no nvfp4"):
        trtamp.estimate(tmp_path / "out", gpu="sm89")
    plan = json.loads((path := tmp_path / "out/plan.json").read_text())
    plan["nodes"]["first"]["quantizers"][1]["block"] = 32
    path.write_text(json.dumps(plan))
    with pytest.raises(trtamp.InputError, match="in blocks of 16"):
        kit.convert(source, None, plan=path)
