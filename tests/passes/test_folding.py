import numpy as np
import pytest
from kit import convert, model, noise, norm_parameters, normal, ops, run, weight, weights

import trtamp

NORM = "[norm] y = BatchNormalization(h, gain, offset, mean, variance)"


def assert_same(source, result):
    feed = noise(source, 1)
    for expected, actual in zip(run(source, feed), run(result, feed), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=6e-4, atol=5e-4)


@pytest.mark.parametrize(
    ("shapes", "layer", "kernel"),
    [
        ("float[2,4,5] x) => (float[2,6,3]", "Conv(x, w)", (6, 4, 3)),
        ("float[2,4,5,5] x) => (float[2,6,3,3]", "Conv(x, w, b)", (6, 4, 3, 3)),
        ("float[2,4,3,3,3] x) => (float[2,6,2,2,2]", "Conv<group=2>(x, w, b)", (6, 2, 2, 2, 2)),
        ("float[2,4,3,3] x) => (float[2,6,4,4]", "ConvTranspose(x, w)", (4, 6, 2, 2)),
        ("float[2,4,3,3] x) => (float[2,6,4,4]", "ConvTranspose<group=2>(x, w, b)", (4, 3, 2, 2)),
        ("float[2,4] x) => (float[2,6]", "Gemm<alpha=0.5, beta=2.0>(x, w, b)", (4, 6)),
        ("float[2,4] x) => (float[2,6]", "Gemm<transB=1>(x, w)", (6, 4)),
        ("float[2,4] x) => (float[2,6]", "MatMul(x, w)", (4, 6)),
    ],
)
def test_batch_norm_folds_into_its_producer(shapes, layer, kernel):
    """G1"""
    source = model(f"({shapes} y) {{ h = {layer}  {NORM} }}", w=normal(*kernel), b=normal(6), **norm_parameters(6))
    result = convert(source, "fp32").model
    assert len(result.graph.node) == 1
    assert_same(source, result)


@pytest.mark.parametrize(
    "text",
    [
        f"(float[2,6,3] x) => (float[2,6,3] y, float[2,6,3] h) {{ h = Conv(x, w)  {NORM} }}",
        f"(float[2,6,3] x) => (float[2,6,3] y, float[2,6,3] z) {{ h = Conv(x, w)  z = Relu(h)  {NORM} }}",
        f"(float[2,6,3] x, float[6,6,1] v) => (float[2,6,3] y) {{ h = Conv(x, v)  {NORM} }}",
        f"(float[2,6,6] x) => (float[2,6,6] y) {{ h = MatMul(x, m)  {NORM} }}",
    ],
    ids=["graph output", "fork", "weight is an input", "channels are rows"],
)
def test_batch_norm_stays_where_folding_would_be_wrong(text):
    """G2"""
    source = model(text, w=normal(6, 6, 1), m=normal(6, 6), **norm_parameters(6))
    result = convert(source, "fp32").model
    assert ops(result)["BatchNormalization"] == 1
    assert_same(source, result)


def test_a_training_batch_norm_stays():
    """G2"""
    source = model(
        """(float[2,6,3] x) => (float[2,6,3] y) {
            h = Conv(x, w)  y, m, v = BatchNormalization<training_mode=1>(h, gain, offset, mean, variance) }""",
        w=normal(6, 6, 1),
        **norm_parameters(6),
    )
    with pytest.raises(trtamp.BuildError, match=r"\(BatchNormalization\): it is in training mode.*--test-mode"):
        convert(source, "fp32")


def test_a_shared_weight_is_copied_before_folding():
    """G2"""
    source = model(
        f"(float[2,6,3] x) => (float[2,6,3] y, float[2,6,3] z) {{ h = Conv(x, w)  {NORM}  z = Conv(x, w) }}",
        w=normal(6, 6, 1),
        **norm_parameters(6),
    )
    result = convert(source, "fp32").model
    assert ops(result) == {"Conv": 2}
    assert np.array_equal(weights(result)["w"], weights(source)["w"])
    assert_same(source, result)


def test_constants_fold_into_weights():
    source = model(
        """(float[2,4] x) => (float[2,6] y) {
            two = Constant<value_float=2.0>()  t = Transpose(w)  s = Mul(t, two)  i = Identity(s)  y = MatMul(x, i) }""",
        w=weight(6, 4),
    )
    result = convert(source, "fp32").model
    assert ops(result) == {"MatMul": 1}
    assert_same(source, result)


def test_large_and_random_results_are_not_folded():
    source = model(
        """(float[1,1] x) => (float[1024,1024] y) {
            big = Expand(one, shape)  r = RandomUniform<shape=[1]>()  h = Mul(x, r)  y = Add(h, big) }""",
        one=1.0,
        shape=np.int64([1024, 1024]),
    )
    assert {"Expand", "RandomUniform"} <= set(ops(convert(source, "fp32").model))
