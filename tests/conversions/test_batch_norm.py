import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import convert as compile_
from kit import interface, model, noise, norm_parameters, normal, ops, reseed, run, weights

import trtamp
from trtamp import conversions

STATISTICS = "gain, offset, mean, variance"
NORM = f"[norm] h = BatchNormalization(x, {STATISTICS})"


def converted(source, **options):
    """Each fold must be exact by itself: nothing here may be saved by the check on data."""
    result = trtamp.convert(source, **options)
    assert not any(step.declined for step in result.steps)
    onnx.checker.check_model(proto := result.model, full_check=True)
    assert interface(proto) == interface(source)
    feed = noise(source, 1)
    for expected, actual in zip(run(source, feed), run(proto, feed), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=6e-4, atol=5e-4)
    return proto


def sequence(proto):
    return [each.op_type for each in proto.graph.node]


@given(st.sampled_from(["Conv", "ConvTranspose"]), st.integers(1, 3), st.sampled_from([1, 2, 6]), st.booleans())
def test_a_norm_folds_into_any_convolution_before_it(op, rank, groups, has_bias):
    """G1"""
    reseed(f"{op}{rank}{groups}")
    inner, outer = ("".join([f",{size}"] * rank) for size in (3, 2 if op == "Conv" else 4))
    source = model(
        f"""(float[2,6{inner}] x) => (float[2,12{outer}] y) {{
            h = {op}<group={groups}>(x, w{", b" * has_bias})  y = BatchNormalization(h, {STATISTICS}) }}""",
        w=normal(*((12, 6 // groups) if op == "Conv" else (6, 12 // groups)), *[2] * rank),
        b=normal(12),
        **norm_parameters(12),
    )
    assert sequence(converted(source, fold_bn=True)) == [op]


@pytest.mark.parametrize(
    ("shapes", "layer", "kernel", "bias"),
    [
        ("float[2,4] x) => (float[2,6]", "MatMul(x, w)", (4, 6), (6,)),
        ("float[2,4,3] x) => (float[2,6,3]", "Conv(x, w, own)", (6, 4, 1), (1, 6, 1)),
    ],
)
def test_a_norm_folds_across_a_bias_that_is_an_add(shapes, layer, kernel, bias):
    """G1"""
    source = model(
        f"({shapes} y) {{ m = {layer}  h = Add(b, m)  y = BatchNormalization(h, {STATISTICS}) }}",
        w=normal(*kernel),
        b=normal(*bias),
        own=normal(6),
        **norm_parameters(6),
    )
    assert sequence(converted(source, fold_bn=True)) == [layer.partition("(")[0], "Add"]


def test_a_norm_at_a_fork_stays():
    """G2"""
    source = model(
        f"""(float[2,6,3] x) => (float[2,6,3] y, float[2,6,3] z) {{
            h = Conv(x, w)  y = BatchNormalization(h, {STATISTICS})  z = Relu(h) }}""",
        w=normal(6, 6, 1),
        **norm_parameters(6),
    )
    assert sequence(converted(source, fold_bn=True)) == sequence(source)


@pytest.mark.parametrize(
    ("shapes", "layers", "kernel", "expected"),
    [
        ("float[2,4,5] x) => (float[2,6,3]", "y = Conv(h, w)", (6, 4, 3), ["Conv"]),
        ("float[2,4,5,5] x) => (float[2,6,2,2]", "y = Conv<group=2, strides=[2,2]>(h, w, b)", (6, 2, 3, 3), ["Conv"]),
        ("float[2,4,3,3,3] x) => (float[2,6,2,2,2]", "y = Conv(h, w, b)", (6, 4, 2, 2, 2), ["Conv"]),
        ("float[2,4,5] x) => (float[2,6,5]", 'y = Conv<auto_pad="SAME_UPPER">(h, w)', (6, 4, 1), ["Conv"]),
        (
            "float[2,4,3,3] x) => (float[2,6,3,3]",
            "y = ConvTranspose<group=2>(h, w, b)",
            (4, 3, 1, 1),
            ["ConvTranspose"],
        ),
        ("float[2,4] x) => (float[2,6]", "y = Gemm<alpha=0.5, beta=2.0, transB=1>(h, w, b)", (6, 4), ["Gemm"]),
        ("float[2,4] x) => (float[2,6]", "y = MatMul(h, w)", (4, 6), ["Gemm"]),
        ("float[2,4,2,3] x) => (float[2,6]", "f = Flatten(h)  y = Gemm(f, w, b)", (24, 6), ["Flatten", "Gemm"]),
        ("float[2,4,2,3] x) => (float[2,6]", "f = Reshape(h, rows)  y = MatMul(f, w)", (24, 6), ["Reshape", "Gemm"]),
    ],
)
def test_a_norm_folds_into_the_layer_after_it(shapes, layers, kernel, expected):
    """G3"""
    constants = {"w": normal(*kernel), "b": normal(6), "rows": np.int64([2, -1]), **norm_parameters(4)}
    source = model(f"({shapes} y) {{ {NORM}  {layers} }}", **constants)
    assert sequence(converted(source, fold_bn=True)) == expected
    assert np.array_equal(weights(source)["w"], constants["w"])


def test_the_bias_sums_the_original_weight():
    """G3"""
    statistics = {"gain": [4.0, 6.0], "offset": [1.0, -1.0], "mean": [0.5, 2.0], "variance": [4.0, 4.0]}
    text = f"(float[1,2] x) => (float[1,1] y) {{ h = BatchNormalization<epsilon=0.0>(x, {STATISTICS})  y = Gemm(h, w, b) }}"
    found = weights(converted(model(text, w=[[10.0], [100.0]], b=[5.0], **statistics), fold_bn=True))
    assert found["w"].tolist() == [[20], [300]] and found["b"].tolist() == [5 + 10 * 0 + 100 * -7]


UNEVEN = [
    ("float[2,6,4,4]", "Conv<pads=[1,1,1,1]>(h, w)", (6, 4, 3, 3)),
    ("float[2,6,4,4]", 'Conv<auto_pad="SAME_LOWER">(h, w)', (6, 4, 3, 3)),
    ("float[2,6,5,5]", "ConvTranspose(h, w)", (4, 6, 2, 2)),
    ("float[2,6,7,7]", "ConvTranspose<strides=[2,2]>(h, w)", (4, 6, 1, 1)),
]


@pytest.mark.parametrize(("output", "layer", "kernel"), UNEVEN)
def test_a_shift_is_not_folded_where_taps_vary_by_position(output, layer, kernel):
    """G4"""
    text, statistics = f"(float[2,4,4,4] x) => ({output} y) {{ {NORM}  y = {layer} }}", norm_parameters(4)
    assert ops(converted(model(text, w=normal(*kernel), **statistics), fold_bn=True))["BatchNormalization"] == 1
    statistics |= {"offset": np.zeros(4), "mean": np.zeros(4)}
    assert len(converted(model(text, w=normal(*kernel), **statistics), fold_bn=True).graph.node) == 1


@pytest.mark.parametrize(
    ("shapes", "layers", "kernel"),
    [
        ("float[2,4,4] x) => (float[2,4,6] y", "y = MatMul(h, w)", (4, 6)),
        ("float[4,4] x) => (float[4,6] y", "y = Gemm<transA=1>(h, w)", (4, 6)),
        ("float[2,4,4] x) => (float[8,6] y", "f = Flatten<axis=2>(h)  y = Gemm(f, w)", (4, 6)),
        ("float[2,4,4] x) => (float[8,6] y", "f = Reshape(h, rows)  y = Gemm(f, w)", (4, 6)),
        ("float[2,4] x) => (float[2,6] y, float[2,4] h", "y = Gemm(h, w)", (4, 6)),
    ],
)
def test_a_norm_stays_where_the_next_layer_does_not_sum_its_channels_alone(shapes, layers, kernel):
    """G3"""
    source = model(f"({shapes}) {{ {NORM}  {layers} }}", w=normal(*kernel), rows=np.int64([8, 4]), **norm_parameters(4))
    assert sequence(converted(source, fold_bn=True)) == sequence(source)


@pytest.mark.parametrize("rank", [2, 3, 4, 5])
def test_self_folding_gives_a_mul_and_an_add(rank):
    """G5"""
    shape = "2,4" + ",3" * (rank - 2)
    result = converted(
        model(f"(float[{shape}] x) => (float[{shape}] h) {{ {NORM} }}", **norm_parameters(4)), self_fold_bn=True
    )
    assert sequence(result) == ["Mul", "Add"]
    assert {each.shape for each in weights(result).values()} == {(1, 4, *[1] * (rank - 2))}


def residual():
    return model(
        f"""(float[2,4,5,5] x, float[2,4,5,5] z) => (float[2,4,5,5] v, float[2,4,5,5] y, float[2,4,5,5] u) {{
            c = Conv(x, w)  n = BatchNormalization<epsilon=0.1>(c, {STATISTICS})  s = Add(z, n)  y = Relu(s)
            m = BatchNormalization(z, {STATISTICS})  u = Conv(m, w)
            k = BatchNormalization(u, {STATISTICS})  v = Relu(k) }}""",
        w=normal(4, 4, 1, 1),
        **norm_parameters(4),
    )


def test_folds_run_in_order_and_keep_the_interface():
    """G6"""
    passes = [conversions.fuse_bn(), conversions.fold_bn(), conversions.self_fold_bn()]
    assert sequence(converted(residual(), passes=passes)) == ["Conv", "Add", "Relu", "Conv", "Mul", "Add", "Relu"]


def test_fusing_and_unfusing_are_inverses_that_keep_the_parameters():
    """G7"""
    source = residual()
    fused = converted(source, fuse_bn=True)
    assert sequence(fused) == [
        "Conv",
        "FusedBatchNormalizationAdd",
        "BatchNormalization",
        "Conv",
        "FusedBatchNormalization",
    ]
    for unfused in (converted(fused), converted(source, passes=[conversions.fuse_bn(), conversions.unfuse_bn()])):
        assert sequence(unfused) == sequence(source) and not unfused.functions
        assert all(np.array_equal(values, weights(source)[name]) for name, values in weights(unfused).items())


def test_only_the_fold_that_loses_precision_is_declined():
    """The second norm centres values near 1e6, which the folded Gemm would have to cancel in FP32."""
    far = {f"{name}2": values for name, values in norm_parameters(4).items()} | {"mean2": np.full(4, 1e6)}
    source = model(
        f"""(float[2,4] x) => (float[2,6] y, float[2,6] z) {{ {NORM}  y = Gemm(h, w)
            s = Add(x, mean2)  [far] k = BatchNormalization(s, gain2, offset2, mean2, variance2)  z = Gemm(k, w) }}""",
        w=normal(4, 6),
        **norm_parameters(4),
        **far,
    )
    result = trtamp.convert(source, fold_bn=True)
    assert sequence(result.model) == ["Gemm", "Add", "BatchNormalization", "Gemm"]
    assert result.steps[0].changes == 1 and "'far': the output 'z' would change" in result.summary()


def before_a_layer(**changes):
    statistics = norm_parameters(16) | {"mean": normal(16, scale=0.1), "variance": 1 + normal(16, scale=0.1)}
    text = f"(float[N,16] x) => (float[N,16] y) {{ {NORM}  [layer] y = Gemm(h, w) }}"
    return model(text, w=normal(16, 16), **statistics | changes)


def test_compile_folds_forward_only_where_that_costs_no_bits():
    assert ops(compile_(before_a_layer(), "fp32").model) == {"Gemm": 1}
    assert ops(compile_(before_a_layer(mean=np.full(16, 50.0)), "fp32").model)["BatchNormalization"] == 1
    assert ops(compile_(before_a_layer(variance=np.geomspace(1, 100, 16)), "fp32").model)["BatchNormalization"] == 1


def test_a_plan_that_lists_the_norm_still_replays():
    source = before_a_layer()
    plan = compile_(source, "fp32", keep_op="BatchNormalization").plan
    assert set(plan.nodes) == {"norm", "layer"}
    assert ops(compile_(source, "fp32", plan=plan).model) == {"BatchNormalization": 1, "Gemm": 1}
