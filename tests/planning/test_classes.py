"""MXNet's mixed precision: level "classes"."""

import numpy as np
import onnx
import pytest
from kit import (
    casts,
    convert,
    convnet,
    interface,
    maker,
    model,
    node,
    noise,
    norm_parameters,
    normal,
    ops,
    run,
    tensor_types,
    types,
    weight,
    weight_types,
    weights,
)

import trtamp
from trtamp.graph.op_table import OPERATORS, ROWS


def by_class(source, low, **options):
    return convert(source, low, level="classes", tolerance="none", **options)


def counts(result, low):
    """Low node outputs, Casts to low, Casts to FP32."""
    proto = result.model
    found = tensor_types(proto)
    return (
        sum(found[name] == low for each in proto.graph.node for name in each.output),
        casts(proto)[low],
        casts(proto)["fp32"],
    )


def dense(*names, size=4):
    return {name: normal(size) if name.startswith("b") else weight(size, size) for name in names}


def marked(source, *names):
    for name in names:
        node(source, name).metadata_props.add(key="trtamp.keep", value="fp32")
    return source


def test_every_operator_has_exactly_one_class():
    """A1"""
    assert sum(len(names.split()) for names, _ in ROWS) == len(OPERATORS)
    assert {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} <= set(OPERATORS)


def test_each_class_is_typed_by_its_rule(low):
    """A1"""
    source = model(
        """(float[2,4] x, float[2,4] other) => (float[2,4] a, float[2,4] b, float[2,4] c, float[2,4] d, float[2,4] e, float[2,4] f) {
            [low] h = MatMul(x, w)  [log] a = Log(h)  [softmax] b = Softmax(h)  [neutral] c = Relu(h)
            [all_low] d = Add(h, x)  [one_wide] e = Add(h, other)  [alone] f = Relu(other) }""",
        **dense("w"),
    )
    softmax = "fp32" if low == "fp16" else "bf16"
    assert types(by_class(source, low)) == {
        **{
            "low": low,
            "log": "fp32",
            "softmax": softmax,
            "neutral": low,
            "all_low": low,
            "one_wide": "fp32",
            "alone": "fp32",
        }
    }


def test_conditional_rules_match_attributes_and_their_defaults(low):
    """A2"""
    source = model(
        """(float[1,4,4,4] x) => (float[1,4,8,8] a, float[1,4,8,8] b, float[1,4,8,8] c, float[1,4,4,4] d) {
            h = Conv(x, w)  [cubic] a = Resize<mode="cubic">(h, , s)  [linear] b = Resize<mode="linear">(h, , s)
            [nearest] c = Resize(h, , s)  [elu] d = Elu(h) }""",
        w=weight(4, 4, 1, 1),
        s=[1.0, 1, 2, 2],
    )
    assert types(by_class(source, low))["elu"] == "fp32"
    found = types(
        by_class(source, low, op_lists=trtamp.OpLists(conditional=[("Resize", "mode", ["cubic", "nearest"])]))
    )
    assert [found[name] for name in ("cubic", "linear", "nearest", "elu")] == ["fp32", low, "fp32", low]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op_lists": trtamp.OpLists(low=["Conv"], fp32=["Conv"])}, "two lists"),
        ({"op_lists": trtamp.OpLists(low=["Convv"])}, "not an ONNX operator. Did you mean 'Conv'"),
        ({"op_lists": trtamp.OpLists(conditional=[("Conv", "mood", [1])])}, "no attribute of Conv"),
        ({"precision": "fp64"}, "Unknown precision"),
    ],
)
def test_bad_lists_are_errors(options, message):
    """A3"""
    with pytest.raises(trtamp.InputError, match=message):
        convert(convnet(), **options)


def test_the_interface_integers_own_casts_and_resize_scales_are_kept(low):
    """A4"""
    source = model(
        """(float[1,4,4,4] x, int64[2] index, bool[1] flag) => (float[1,2,8,8] y, int32[2] narrow_index) {
            h = Conv(x, w)  g = Gather<axis=1>(h, index)  p = Where(flag, g, g)  y = Resize(p, , scales)
            [own] narrow_index = Cast<to=6>(index) }""",
        w=weight(4, 4, 1, 1),
        scales=[1.0, 1, 2, 2],
    )
    result = by_class(source, low).model
    assert interface(result) == interface(source)
    assert casts(result) == {low: 1, "fp32": 1, None: 1} and node(result, "own").input == ["index"]
    assert weight_types(result) == {"w": low, "scales": "fp32"}


def test_a_low_class_node_that_cannot_be_low_stays_and_is_reported():
    """A4"""
    source = model("(float[1,4,4,4] x) => (float[1,4,4,4] y) { [up] y = ConvTranspose(x, w) }", w=weight(4, 4, 1, 1))
    result = by_class(source, "bf16")
    assert types(result) == {"up": "fp32"}
    assert "TensorRT has no bf16 ConvTranspose" in result.summary()


def test_one_cast_serves_all_readers(low):
    """A5, M5: a tensor that already has the type needs none."""
    source = model(
        """(float[2,4] x) => (float[2,4] a, float[2,4] b) {
            p = MatMul(x, w)  q = MatMul(x, v)  s = Add(p, q)  a = Log(s)  b = Reciprocal(s) }""",
        **dense("w", "v"),
    )
    assert casts(by_class(source, low).model) == {low: 1, "fp32": 1}


@pytest.mark.parametrize("how", ["name", "op", "mark"])
def test_exclusion_beats_every_list(low, how):
    """A6"""
    source = model(
        "(float[2,4] x) => (float[2,4] y) { [fast] h = MatMul(x, w)  [kept] y = Gemm(h, v) }", **dense("w", "v")
    )
    options = {"name": {"keep": ["kept"]}, "op": {"keep_op": ["Gemm"]}, "mark": {}}[how]
    chosen = marked(onnx.ModelProto.FromString(source.SerializeToString()), "kept") if how == "mark" else source

    result = by_class(chosen, low, allow=["Gemm"], **options).model

    assert [tensor_types(result)[name] for name in node(result, "kept").input] == ["fp32", "fp32"]
    assert types(by_class(source, low)) == {"fast": low, "kept": low}  # nothing lingers


def test_a_mark_on_a_block_covers_its_nodes_and_an_unmatched_name_is_reported(low):
    """A6"""
    source = model(
        """(float[2,4] x, bool c) => (float[2,4] y) {
            [block] y = If(c) <then_branch = t () => (float[2,4] p) { [inner] p = MatMul(x, w) },
                               else_branch = e () => (float[2,4] q) { q = Neg(x) }> }""",
        **dense("w"),
    )
    assert types(by_class(source, low))["inner"] == low
    assert types(by_class(marked(source, "block"), low))["inner"] == "fp32"
    with pytest.raises(
        trtamp.InputError, match=r"'iner' matches no node\. Did you mean 'inner'.*'Conv' matches|'Conv' matches.*'iner'"
    ):
        by_class(source, low, keep=["iner"], keep_op=["Conv"])


@pytest.mark.parametrize("how", ["name", "mark"])
def test_exclusion_survives_fusion(low, how):
    """A7, A16, Q14"""
    source = model(
        """(float[1,8] x) => (float[1,8] y) {
            [first] g = Gemm(x, w, b1)  [second] h = Gemm(g, v, b2)
            [norm] y = BatchNormalization(h, gain, offset, mean, variance) }""",
        **dense("w", "v", "b1", "b2", size=8),
        **norm_parameters(8),
    )
    result = by_class(source, low, keep=["norm"]) if how == "name" else by_class(marked(source, "norm"), low)
    assert types(result) == {"first": low, "second": "fp32"}
    assert counts(result, low) == (2, 1, 1)


@pytest.mark.parametrize(("offline", "expected"), [(False, (8, 5, 1)), (True, (4, 1, 1))])
def test_weights_are_stored_low_or_behind_casts(low, offline, expected):
    """A8, A11, A20"""
    source = model(
        "(float[4,4] x) => (float[4,2,2] y) "
        "{ g = Gemm(x, w, b1)  h = Gemm(g, v, b2)  [reshape] y = Reshape(h, shape) }",
        **dense("w", "v", "b1", "b2"),
        shape=np.int64([-1, 2, 2]),
    )
    result = by_class(source, low, narrow_weights=offline)
    assert counts(result, low) == expected and types(result)["reshape"] == low
    assert weight_types(result.model) == dict.fromkeys(["w", "v", "b1", "b2"], low if offline else "fp32") | {
        "shape": None
    }
    assert maker(result.model, "y").op_type == "Cast"


@pytest.mark.parametrize("options", [{"keep": ["dense"]}, {"op_lists": trtamp.OpLists(low=["Conv"], fp32=["Gemm"])}])
def test_only_the_excluded_gemm_keeps_fp32_weights(options):
    """A12, A17. In FP16 only: TensorRT has no BF16 ConvTranspose."""
    source = model(
        """(float[4,3,16,16] x) => (float[4,4] y) {
            c = Conv(x, w, b1)  t = ConvTranspose(c, v, b2)  r = Reshape(t, shape)  [dense] y = Gemm(r, u, b3) }""",
        **dense("b1", "b2", "b3"),
        w=weight(4, 3, 3, 3),
        v=weight(4, 4, 3, 3),
        u=weight(1024, 4),
        shape=np.int64([4, -1]),
    )
    result = by_class(source, "fp16", **options)
    assert counts(result, "fp16") == (4, 1, 1)
    assert {name for name, kind in weight_types(result.model).items() if kind == "fp32"} == {"u", "b3"}


def test_a_weight_with_an_fp32_reader_stays_fp32(low):
    """A9, A13"""
    source = model(
        """(float[4,4] x) => (float[4,8] y) {
            h = Gemm(x, w, b1)  p = Gemm(h, w, b2)  [kept] q = Gemm(h, v, b2)  [join] y = Concat<axis=1>(p, q) }""",
        **dense("w", "v", "b1", "b2"),
    )
    result = by_class(source, low, keep=["kept"])
    assert counts(result, low) == (4, 2, 2) and types(result)["join"] == "fp32"
    assert weight_types(result.model) == {"w": low, "b1": low, "v": "fp32", "b2": "fp32"}
    assert np.array_equal(weights(result.model)["b2"], weights(source)["b2"])


def test_lists_keep_a_bias_that_an_fp32_conv_shares(low):
    """A17"""
    source = model(
        """(float[4,4] x) => (float[4,4] p, float[4,4,1] q) {
            h = Gemm(x, w, b1)  p = Gemm(h, w, b2)  u = Unsqueeze(h, last)  q = Conv(u, k, b2) }""",
        **dense("w", "b1", "b2"),
        k=weight(4, 4, 1),
        last=np.int64([2]),
    )
    result = by_class(source, low, op_lists=trtamp.OpLists(low=["Gemm"], fp32=["Conv"]))
    assert weight_types(result.model) == {"w": low, "b1": low, "k": "fp32", "b2": "fp32", "last": None}


@pytest.mark.parametrize("step", [1, -1])
def test_a_neutral_node_reuses_a_cast_in_either_order(low, step):
    """A10, A14"""
    readers = "  ".join(["[flatten] a = Flatten(p)", "c = Gemm(p, w, b)"][::step])
    source = model(
        f"(float[4,4] x) => (float[4,4] a, float[4,4] c) {{ p = Pow(two, x)  {readers} }}", two=2.0, **dense("w", "b")
    )
    result = by_class(source, low)
    assert counts(result, low) == (3, 1, 2) and types(result)["flatten"] == low


@pytest.mark.parametrize(("keep", "expected"), [(["one"], (4, 3, 1)), (["one", "two"], (0, 0, 0))])
def test_an_excluded_twin(low, keep, expected):
    """A15"""
    source = model(
        "(float[4,4] x) => (float[4,4] p, float[4,4] q) { [one] p = Gemm(x, w, b)  [two] q = Gemm(x, w, b) }",
        **dense("w", "b"),
    )
    assert counts(by_class(source, low, keep=keep, narrow_weights=False), low) == expected


@pytest.mark.parametrize("level", ["classes", "measured"])
def test_two_bidirectional_lstms(low, level):
    """A18"""
    lstm = 'LSTM<hidden_size=10, direction="bidirectional">'
    source = model(
        f"""(float[2,3,4] x, int32[3] lengths) => (float[2,3,2] y) {{
            [one] a = {lstm}(x, w1, r1, b1, lengths, start, start)  t = Transpose<perm=[0,2,1,3]>(a)  h = Reshape(t, shape)
            [two] b = {lstm}(h, w2, r2, , lengths)  u = Transpose<perm=[0,2,1,3]>(b)  g = Reshape(u, shape)  y = MatMul(g, w) }}""",
        **{"w1": weight(2, 40, 4), "r1": weight(2, 40, 10), "w2": weight(2, 40, 20), "r2": weight(2, 40, 10)},
        **{"b1": normal(2, 80), "start": normal(2, 3, 10), "w": weight(20, 2), "shape": np.int64([2, 3, 20])},
    )
    feed = {"x": np.ones((2, 3, 4), np.float32), "lengths": np.int32([2, 2, 1])}
    result = convert(source, low, level=level, data=[feed], tolerance="abs=1e-2,rel=1e-2")
    assert types(result)["one"] == types(result)["two"] == low
    assert set(weight_types(result.model).values()) == {low, None}
    assert node(result.model, "one").input[4] == "lengths"


def test_mixed_precision_hides_no_tensor_from_calibration(low):
    """A19"""
    source = convnet()
    data = noise(source)
    mixed = convert(source, low, keep_op=["Conv"], allow=["Relu"])
    assert casts(mixed.model)[low]
    assert list(trtamp.calibrate(mixed.model, data).scales) == list(trtamp.calibrate(source, data).scales)


@pytest.mark.parametrize(
    "head",
    [
        "(float[N,16] y) { h = Conv(x, w)  p = GlobalAveragePool(h)  f = Flatten(p)  y = Softmax(f) }",
        "(int64[N,1,16,16] y) { h = Conv(x, w)  u = Resize(h, , scales)  y = ArgMax<axis=1>(u) }",
        "(float[N,5] y, int64[N,5] i) { h = Conv(x, w)  f = Flatten(h)  s = Sigmoid(f)  y, i = TopK(s, k) }",
    ],
    ids=["classifier", "segmenter", "detector"],
)
def test_a_saved_model_reloads_and_runs(tmp_path, head):
    """A21"""
    source = model(f"(float[N,3,8,8] x) => {head}", w=weight(16, 3, 1, 1), scales=[1.0, 1, 2, 2], k=np.int64([5]))
    saved = onnx.load(by_class(source, "fp16").save(tmp_path / "out") / "model.onnx")
    feed = noise(source, 1)
    assert ops(saved)["Cast"] >= 1
    assert [each.shape for each in run(saved, feed)] == [each.shape for each in run(source, feed)]
