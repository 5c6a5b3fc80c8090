import json
import shlex

import kit
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import model, normal, weight
from onnx import numpy_helper

import trtamp
from trtamp.cli import main
from trtamp.data.samples import read_samples
from trtamp.debugging.bisect_engine import first_departure
from trtamp.graph.load import load_model
from trtamp.verification.layerwise import trace
from trtamp.verification.verifier import Verifier

LAYERS = ["first", "second", "third", "fourth"]


def deep():
    """Its channels differ widely in size, so a compile moves factors between the layers."""
    kit.reseed("deep")
    spread = [np.exp(normal(32)) for _ in range(3)]
    weights = [
        weight(32, 32) * after / before[:, None]
        for before, after in zip([np.ones(32, "f"), *spread], [*spread, 1], strict=True)
    ]
    return model(
        """(float[N,32] x) => (float[N,32] y) {
            [first] a = Gemm(x, w0, b0)  [relu1] ra = Relu(a)  [second] b = Gemm(ra, w1, b1)  [relu2] rb = Relu(b)
            [third] c = Gemm(rb, w2, b2)  [relu3] rc = Relu(c)  [fourth] y = Gemm(rc, w3) }""",
        **{f"w{index}": each for index, each in enumerate(weights)},
        **{f"b{index}": normal(32, scale=0.5) * each for index, each in enumerate(spread)},
    )


@pytest.fixture(scope="module")
def compiled():
    source = deep()
    data = kit.noise(source, 128)
    result = kit.convert(source, "int8", data=data)
    assert any(edit.role == "values" for edit in result.plan.edits)
    return source, data, result


def change(proto, name, edit):
    tensor = next(each for each in proto.graph.initializer if each.name == name)
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(edit(values.astype(np.float64))).astype(values.dtype), name))


def dequantizer(proto, layer, slot):
    return kit.maker(proto, kit.node(proto, layer).input[slot])


def flip_axis(node):
    node.attribute[0].i = 1 - node.attribute[0].i


FAULTS = {
    "underflow": lambda proto, layer: change(proto, dequantizer(proto, layer, 0).input[1], lambda scale: scale * 50),
    "clipping": lambda proto, layer: change(proto, dequantizer(proto, layer, 0).input[1], lambda scale: scale / 50),
    "wrong weights": lambda proto, layer: change(
        proto, dequantizer(proto, layer, 1).input[1], lambda scale: scale * 50
    ),
    "overflow": lambda proto, layer: change(
        proto, dequantizer(proto, layer, 1).input[1], lambda scale: scale * 0 + 6e4
    ),
    "wrong weight axis": lambda proto, layer: flip_axis(dequantizer(proto, layer, 1)),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("cause", FAULTS)
def test_a_planted_fault_is_ranked_first_explained_and_cured(compiled, cause, layer):
    source, data, result = compiled
    candidate = kit.with_usual_scales(result.model)
    FAULTS[cause](candidate, layer)
    found = trtamp.debug(source, candidate, data, samples=32)
    assert (found.suspects[0].node, found.suspects[0].cause) == (layer, cause)
    assert not found.passed and layer in found.cure.keep and found.cure.verification.passed
    assert (found.first_non_finite and found.first_non_finite.node) == (layer if cause == "overflow" else None)


@given(st.sampled_from(LAYERS), st.integers(0, 2**16))
def test_shuffled_weights_are_found_in_a_balanced_model(compiled, layer, seed):
    source, data, result = compiled
    candidate = result.model
    change(candidate, dequantizer(candidate, layer, 1).input[0], np.random.default_rng(seed).permutation)
    assert trtamp.debug(source, candidate, data, samples=8, cure=False).suspects[0].node == layer


def test_a_sound_model_needs_no_cure_and_its_factors_are_not_errors(compiled):
    source, data, result = compiled
    found = trtamp.debug(source, result, data)
    assert found.passed and found.cure is None and found.first_non_finite is None
    assert min(row.own_db for row in found.layers) > 25


def test_a_tolerance_finer_than_fp16_is_cured_in_fp32(compiled):
    source, data, result = compiled
    cure = trtamp.debug(source, result, data, tolerance="sqnr=90").cure
    assert cure.verification.passed and {cure.keep[layer] for layer in LAYERS} == {"fp32"}


def test_later_layers_inherit_the_error_and_add_little(compiled):
    source, data, result = compiled
    candidate = result.model
    FAULTS["clipping"](candidate, "second")
    rows = {row.node: row for row in trtamp.debug(source, candidate, data, cure=False).layers}
    assert rows["second"].own_db < 10 < 25 < rows["second"].inherited_db
    assert max(rows["third"].inherited_db, rows["third"].total_db) < 10 < 25 < rows["third"].own_db


def test_windows_change_no_figure(compiled, monkeypatch):
    source, data, result = compiled
    whole = trtamp.debug(source, result, data, samples=8).layers
    monkeypatch.setattr(trace, "WINDOW_BYTES", 200)
    assert trtamp.debug(source, result, data, samples=8).layers == whole


def test_a_tool_that_renames_everything_is_followed_by_the_order_of_its_operators(compiled):
    source, data, _ = compiled
    candidate = kit.convert(source, "int8", data=data, calibrator="max", tolerance="none").model
    FAULTS["clipping"](candidate, "third")
    outer = {each.name for each in (*candidate.graph.input, *candidate.graph.output, *candidate.graph.initializer)}
    for index, node in enumerate(candidate.graph.node):
        node.name = f"n{index}"
        for names in (node.input, node.output):
            names[:] = [name if name in outer else f"t:{name}" for name in names]
    assert trtamp.debug(source, candidate, data, cure=False).suspects[0].node == "third"


def squaring(kind="float", given="x"):
    casts = "[in] h = Cast<to=10>(x)", "[out] y = Cast<to=1>(r)"
    before, after = casts if kind == "float16" else ("", "[out] y = Identity(r)")
    return model(
        f"""(float[N,4] x) => (float[N,4] y) {{ {before}
            [shift] s = Abs({"h" if before else given})  [square] q = Mul(s, s)  [root] r = Sqrt(q)  {after} }}"""
    )


def test_the_first_overflow_is_named_and_its_readers_are_in_the_cure():
    """P9"""
    data = {"x": normal(40, 4)}
    data["x"][17, 2] = 300
    found = trtamp.debug(squaring(), squaring("float16"), data)
    first = found.first_non_finite
    assert (first.tensor, first.node, first.op, first.type, first.size) == ("q", "square", "Mul", "fp16", 4)
    assert (first.fp32.max, first.fp32.infinities, first.candidate.infinities, first.candidate.nans) == (9e4, 0, 1, 0)
    assert first.abnormal and "max" in first.marked and not found.layers[0].abnormal and not found.layers[0].marked
    assert found.suspects[0].cause == "overflow" and "9e+04" in found.suspects[0].detail
    assert found.cure.keep == {"square": "fp32", "root": "fp32"} and "sample 17" in found.traced_samples


def test_values_too_small_for_fp16_are_underflow():
    found = trtamp.debug(squaring(), squaring("float16"), {"x": normal(16, 4, scale=1e-4)})
    assert (found.suspects[0].node, found.suspects[0].cause) in {("square", "underflow"), ("root", "underflow")}
    assert found.cure.verification.passed


def one_layer(w):
    return model("(float[N,32] x) => (float[N,32] y) { [layer] y = MatMul(x, w) }", w=w)


def test_an_outlier_channel_is_named():
    gains = np.float32([300 if index == 5 else 1 for index in range(32)])
    source, data = (
        one_layer(weight(32, 32) / gains[:, None] ** 0.25 * (gains == 1)[:, None]),
        {"x": normal(64, 32) * gains},
    )
    candidate = kit.convert(source, "int8", data=data, calibrator="max", tolerance="none")
    (suspect,) = trtamp.debug(source, candidate, data).suspects
    assert suspect.cause == "an outlier channel" and "channel 5 " in suspect.detail


def test_one_scale_for_uneven_weights_is_weight_rounding():
    source = one_layer(weight(32, 32) * np.float32([40 if index == 0 else 1 for index in range(32)]))
    data = kit.noise(source, 64)
    candidate = kit.convert(source, "int8", data=data, calibrator="max", granularity="tensor", tolerance="none")
    assert trtamp.debug(source, candidate, data).suspects[0].cause == "weight rounding"


def test_scales_that_do_not_fit_their_axis_are_found_though_the_model_cannot_run():
    source = model("(float[N,32] x) => (float[N,16] y) { [layer] y = MatMul(x, w) }", w=weight(32, 16))
    data = kit.noise(source)
    candidate = kit.with_usual_scales(kit.convert(source, "int8", data=data).model)
    flip_axis(dequantizer(candidate, "layer", 1))
    found = trtamp.debug(source, candidate, data)
    assert found.suspects[0].cause == "wrong weight axis" and "not valid" in found.suspects[0].detail
    assert not found.passed and found.cure.keep == {"layer": "fp16"}
    assert not trtamp.compare(source, candidate, data).passed


def test_a_factor_that_a_later_node_undoes_is_not_blamed():
    text = "(float[N,4] x) => (float[N,4] y) {{ [up] a = Mul(x, u)  [relu] r = Relu(a)  [down] b = Mul(r, d)  [last] y = {}(b) }}"
    source, candidate = model(text.format("Tanh"), u=2.0, d=0.5), model(text.format("Sigmoid"), u=16.0, d=0.0625)
    found = trtamp.debug(source, candidate, kit.noise(source))
    assert [(each.node, each.cause) for each in found.suspects] == [("last", "another computation")]


def test_a_masks_fill_value_is_not_an_error():
    text = "(float[N,8] x, float[N,8] keep) => (float[N,8] y) { d = Sub(one, keep)  [mask] m = Mul(d, fill)  s = Add(x, m)  y = Softmax(s) }"
    data = {"x": normal(16, 8), "keep": np.tile(np.float32([1, 1, 1, 1, 1, 0, 0, 0]), (16, 1))}
    found = trtamp.debug(model(text, one=1.0, fill=-3e38), model(text, one=1.0, fill=-1e4), data)
    assert found.passed and not found.suspects


def test_a_fault_inside_a_branch_is_laid_to_its_if():
    text = """(float[N,4] x) => (float[N,4] y) { [before] r = Relu(x)
        [choice] c = If(yes) <then_branch = t () => (float[N,4] a) { a = Mul(r, k) }, else_branch = e () => (float[N,4] b) { b = Neg(r) }>
        [after] y = Tanh(c) }"""
    source = model(text, yes=True, k=0.5)
    found = trtamp.debug(source, model(text, yes=True, k=0.9), kit.noise(source))
    assert [each.node for each in found.suspects] == ["choice"] and found.cure.verification.passed


def test_onnx_runtimes_integer_operators_are_traced(tmp_path):
    from onnxruntime import quantization

    source = kit.convnet()
    data = kit.noise(source, 8)
    onnx.save(source, tmp_path / "source.onnx")

    class Reader(quantization.CalibrationDataReader):
        batches = iter([data])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(
        tmp_path / "source.onnx", tmp_path / "q.onnx", Reader(), quantization.QuantFormat.QOperator
    )
    candidate = onnx.load(tmp_path / "q.onnx")
    change(candidate, "b_scale", lambda scale: scale * 3)
    assert trtamp.debug(source, candidate, data, cure=False).suspects[0].node == "inner"


def test_the_printed_flags_cure_a_compile_and_the_reproduction_fails_alone(compiled, tmp_path, capsys):
    source, data, _ = compiled
    calibration = trtamp.calibrate(source, data, calibrator="max")
    calibration.replace(scales=calibration.scales | {"rb": calibration.scales["rb"] / 50}).save(tmp_path / "bad.json")
    onnx.save(source, tmp_path / "source.onnx")
    np.savez(tmp_path / "data.npz", **data)
    common = [str(tmp_path / "source.onnx"), "--data", str(tmp_path / "data.npz")]
    compile_ = [
        "compile",
        *common,
        "--no-engine",
        "--precision=int8",
        f"--calibration={tmp_path}/bad.json",
        "--tolerance=none",
        "-o",
        str(tmp_path / "out"),
    ]
    pair = [common[0], str(tmp_path / "out"), *common[1:], "--tolerance=sqnr=12"]
    assert main(compile_) == 0 and main(["compare", *pair]) == 1
    capsys.readouterr()
    assert main(["debug", *pair, "--layers", "--reproduce", str(tmp_path / "case")]) == 0
    printed = capsys.readouterr().out
    assert "1. third (Gemm, int8)" in printed and "FP32 / candidate" in printed
    assert main([*compile_, *shlex.split(printed.splitlines()[-1])]) == 0 and main(["compare", *pair]) == 0
    case = [str(tmp_path / "case" / name) for name in ("source.onnx", "candidate.onnx", "inputs.npz")]
    assert kit.ops(onnx.load(case[0]))["Gemm"] == 1
    assert all(onnx.checker.check_model(each, full_check=True) is None for each in case[:2])
    assert main(["compare", *case[:2], "--data", case[2]]) == 1
    capsys.readouterr()
    assert main(["debug", *pair, "--abnormal", "--json"]) == 0
    assert all(row["abnormal"] for row in json.loads(capsys.readouterr().out)["layers"])


def test_a_reproduction_never_replaces_other_files(compiled, tmp_path):
    source, data, result = compiled
    (tmp_path / "source.onnx").write_text("mine")
    with pytest.raises(trtamp.InputError, match="holds other files"):
        trtamp.debug(source, result, data, reproduce=tmp_path)


@pytest.mark.parametrize("culprit", LAYERS)
def test_bisection_finds_the_first_node_after_which_two_runs_part(culprit):
    source = load_model(deep())
    samples, tried = read_samples({"x": normal(4, 32)}, source.inputs), []

    def departure(part):
        """A second graph, which differs in one node, stands where an engine would."""
        other = part.copy()
        for node in (each for each in other.nodes() if each.name == culprit):
            node.attrs["alpha"] = 2.0
        tried.append(found := Verifier.measuring(part, samples).verify(other))
        return found if found.db < 60 else None

    assert first_departure(source, departure).node == culprit and len(tried) <= 4
    assert first_departure(source, lambda part: None) is None


def large_scores():
    """The scores are near 4,000, where FP16's steps are 2 or 4, and differ by about 1."""
    chain = "  ".join(f"[t{index}] h{index + 1} = Tanh(h{index})" for index in range(30))
    text = f"(float[N,16] x, float[N,16] h0) => (float[N,16] y) {{ {chain}  [scores] s = MatMul(x, w)  [soft] p = Softmax(s)  [sum] y = Add(p, h30) }}"
    source = model(text, w=250 + weight(16, 16))
    return source, {"x": 1 + normal(32, 16, scale=0.1), "h0": normal(32, 16)}


def test_a_layer_that_magnifies_rounding_is_cured_with_the_one_before():
    source, data = large_scores()
    found = trtamp.debug(source, kit.convert(source, data=data, keep=["soft"], tolerance="none"), data)
    assert (found.suspects[0].node, found.suspects[0].cause) == ("soft", "magnified rounding")
    assert list(found.cure.keep) == ["scores", "soft"]


def test_a_compile_finds_that_layer_in_a_few_trials(monkeypatch):
    source, data = large_scores()
    trials, verify = [], Verifier.verify
    monkeypatch.setattr(Verifier, "verify", lambda *arguments: trials.append(1) or verify(*arguments))
    result = kit.convert(source, data=data)
    assert set(result.manifest.widened) == {"scores", "soft"} and len(trials) <= 7


def test_float_weights_behind_quantizers_are_traced_and_nothing_is_printed(capfd):
    w = weight(32, 32)
    candidate = model(
        """(float[N,32] x) => (float[N,32] y) {
            q = QuantizeLinear<axis=1>(w, scale, zero)  d = DequantizeLinear<axis=1>(q, scale, zero)  [layer] y = MatMul(x, d) }""",
        w=w,
        scale=np.abs(w).max(0) / 127 / 50,
        zero=np.zeros(32, np.int8),
    )
    found = trtamp.debug(one_layer(w), candidate, normal(16, 32))
    assert found.suspects[0].cause == "wrong weights" and capfd.readouterr() == ("", "")


def test_dead_channels_whose_weights_were_raised_are_not_taken_for_factors():
    text = """(float[N,32] x) => (float[N,32] y) { [dead] a = Gemm(x, u, c)  [live] b = Gemm(x, v, c)
        [sum] s = Add(a, b)  [relu] r = Relu(s)  [last] y = Gemm(r, w) }"""
    u, rest = weight(32, 32), {"v": weight(32, 32), "c": normal(32)}
    dead, w = np.arange(32) < 4, weight(32, 32)
    source = model(text, u=u * np.where(dead, np.float32(1e-12), 1), w=w, **rest)
    candidate = model(text, u=u * np.where(dead, np.float32(1e-9), 1), w=w * 50, **rest)
    assert [each.node for each in trtamp.debug(source, candidate, normal(16, 32)).suspects] == ["last"]
