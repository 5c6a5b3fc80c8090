"""Paddle's levels and statistics."""

import numpy as np
import pytest
from kit import casts, convert, mlp, model, node, norm_parameters, normal, types, weight, weight_types

import trtamp


def at_level(source, level, low="fp16", **options):
    return convert(source, low, level=level, tolerance="none", **options)


def small_net():
    return model(
        """(float[1,1,6,6] x) => (float y) {
            c = Conv(x, w)  a = Add(c, b1)  [own] k = Cast<to=1>(a)  r = Relu(k)  f = Flatten(r)  m = MatMul(f, v)
            s = Add(m, b2)  p = Softmax(s)  y = ReduceMean<keepdims=0>(p) }""",
        w=weight(6, 1, 3, 3),
        b1=normal(6, 1, 1),
        v=weight(96, 4),
        b2=normal(4),
    )


@pytest.mark.parametrize(
    ("level", "promote", "expected"),
    [
        ("O0", True, [0, 0, 0, 0, 0, 0]),
        ("OD", True, [1, 0, 0, 1, 0, 0]),
        ("O1", True, [1, 0, 0, 1, 0, 0]),
        ("O2", True, [1, 2, 0, 1, 1, 1]),
        ("O2", False, [1, 2, 1, 1, 1, 1]),
    ],
)
def test_counts_at_each_level(low, level, promote, expected):
    """P1, P3, P6, P8"""
    result = at_level(small_net(), level, low, promote=promote).model
    counts = trtamp.inspect(result)["operators"]
    assert [counts[op].get(low, 0) for op in ("Conv", "Add", "Relu", "MatMul", "Softmax", "ReduceMean")] == expected
    assert node(result, "own").op_type == "Cast"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "O3"}, "Unknown level"),
        ({"level": "O1", "promote": False}, "only at level O2"),
        ({"level": "O1", "allow": ["Relu"], "deny": ["Relu"]}, "two lists"),
    ],
)
def test_bad_levels_are_errors(options, message):
    """P1, P3, P4"""
    with pytest.raises(trtamp.InputError, match=message):
        convert(mlp(), **options)


@pytest.mark.parametrize(
    ("level", "narrow"), [("OD", {"conv"}), ("O1", {"conv", "relu"}), ("O2", {"conv", "relu", "softplus"})]
)
def test_deny_lists(level, narrow):
    """P2"""
    source = model(
        """(float[1,4,4,4] x, int64[2] ids) => (float[1,4,4,4] a, float[1,4,8,8] b, float[2,4] c) {
            [conv] h = Conv(x, w)  [relu] r = Relu(h)  [softplus] a = Softplus(r)  [resize] b = Resize(h, , scales)
            [embed] c = Gather(table, ids) }""",
        w=weight(4, 4, 1, 1),
        scales=[1.0, 1, 2, 2],
        table=normal(9, 4),
    )
    assert {name for name, kind in types(at_level(source, level)).items() if kind == "fp16"} == narrow


def test_custom_lists_edit_the_defaults():
    """P4"""
    found = trtamp.inspect(at_level(small_net(), "O1", allow=["Softmax"], deny=["Conv"]).model)["operators"]
    assert [found[op] for op in ("Conv", "MatMul", "Softmax")] == [{"fp32": 1}, {"fp16": 1}, {"fp16": 1}]
    source = model("(float[1,4,4,4] x) => (float[1,4,4,4] y) { [up] y = ConvTranspose(x, w) }", w=weight(4, 4, 1, 1))
    assert types(at_level(source, "O1", "bf16", allow=["ConvTranspose"])) == {"up": "fp32"}


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_normalisation_follows_its_data_and_keeps_fp32_parameters(level):
    """P5"""
    source = model(
        """(float[2,4] x) => (float[2,4] y, float[2,4] z) {
            h = MatMul(x, w)  r = Relu(h)  [batch] y = BatchNormalization(r, gain, offset, mean, variance)
            [layer] z = LayerNormalization(r, scale) }""",
        w=weight(4, 4),
        scale=normal(4),
        **norm_parameters(4),
    )
    result = at_level(source, level)
    assert types(result)["batch"] == types(result)["layer"] == "fp16"
    assert {name for name, kind in weight_types(result.model).items() if kind == "fp32"} == {
        "gain",
        "offset",
        "mean",
        "variance",
    }


@pytest.mark.parametrize(("promote", "last"), [(True, "fp32"), (False, "fp16")])
def test_o2_with_weights_left_in_fp32(promote, last):
    """P7"""
    source = model(
        """(float[1,4,4,4] x, float[1,4,4,4] other) => (float[1,4,4,4] y) {
            [conv] c = Conv(x, w)  [first] a = Add(c, other)  m = MatMul(a, v)  [last] y = Add(m, b) }""",
        w=weight(4, 4, 1, 1),
        v=weight(4, 4),
        b=normal(4),
    )
    found = types(at_level(source, "O2", promote=promote, narrow_weights=False, io_type="fp16"))
    assert [found[name] for name in ("conv", "first", "last")] == ["fp16", "fp16", last]


def test_statistics_by_graph_agree_with_the_plan():
    """P8"""
    source = model(
        """(int64[2] ids, bool c) => (float[2,4] y) {
            x = Gather(table, ids)  n = Not(c)
            [if] y = If(n) <then_branch = t () => (float[2,4] p) { p = MatMul(x, w) },
                            else_branch = e () => (float[2,4] q) { q = Neg(x) }> }""",
        table=normal(9, 4),
        w=weight(4, 4),
    )
    result = at_level(source, "O1")
    found = trtamp.inspect(result.model)
    assert found["operators_by_graph"]["if/then_branch"] == {"Cast": {"fp16": 1}, "MatMul": {"fp16": 1}}
    assert found["operators_by_graph"][""] == {
        "Cast": {"fp32": 1},
        "Gather": {"fp32": 1},
        "If": {"other": 1},
        "Not": {"other": 1},
    }
    assert found["operators"]["Cast"] == {"fp16": 1, "fp32": 1} and casts(result.model) == {"fp16": 1}
    assert all(found["nodes"][name]["type"] == kind for name, kind in types(result).items())


@pytest.mark.parametrize(("precision", "gpu", "needs"), [("bf16", "sm75", "sm80"), ("fp16", "6.1", "sm70")])
def test_a_gpu_that_lacks_the_type_is_named(precision, gpu, needs):
    """P10"""
    with pytest.raises(trtamp.InputError, match=f"has no {precision}, which needs {needs}"):
        convert(mlp(), precision, gpu=gpu, data=np.zeros((1, 32)))
