import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from kit import convert, model, noise, normal, weight

from trtamp.graph.load import load_model
from trtamp.graph.sparsity import has_sparse_layers, is_sparse, strongest_pairs

LAYERS = {
    "conv": ("(float[N,32,4,4] x) => (float[N,32,2,2] y) { y = Conv(x, w) }", (32, 32, 3, 3), 1),
    "gemm": ("(float[N,32] x) => (float[N,32] y) { y = Gemm<transB=1>(x, w) }", (32, 32), 1),
    "matmul": ("(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", (32, 32), 0),
}


def pruned(shape, axis):
    values = weight(*shape)
    return values * strongest_pairs(values, axis)


@given(arrays(np.float32, (3, 8, 2), elements=st.integers(-3, 3)))
def test_the_two_largest_of_each_four_are_kept(values):
    groups = np.abs(values).transpose(0, 2, 1).reshape(-1, 4)
    expected = np.argsort(np.argsort(-groups, kind="stable"), kind="stable") < 2
    kept = strongest_pairs(values, 1)
    assert np.array_equal(kept.transpose(0, 2, 1).reshape(-1, 4), expected)
    assert is_sparse(values * kept, 1)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "fp8"])
def test_refinement_and_lowering_keep_the_zeros(layer, precision):
    text, shape, axis = LAYERS[layer]
    source = model(text, w=pruned(shape, axis))
    # Inputs that move together make compensated rounding shift weights furthest.
    data = {"x": (x := noise(source, 256)["x"]) * 0.1 + x[:, :1]}
    result = convert(source, precision, data=data, tolerance="none")
    assert {each.type for each in result.plan.nodes.values()} == {precision}
    assert has_sparse_layers(load_model(result.model))


@pytest.mark.parametrize("layer", LAYERS)
def test_zeros_along_another_axis_do_not_count(layer):
    text, shape, axis = LAYERS[layer]
    assert not has_sparse_layers(load_model(model(text, w=pruned(shape, 1 - axis))))
    assert not has_sparse_layers(load_model(model(text, w=normal(*shape))))


def test_a_zero_point_moves_the_zeros():
    text = """(float[N,32] x) => (float[N,32] y) {
        v = DequantizeLinear(w, scale, zero)  t = Transpose(v)  y = MatMul(x, t) }"""
    integers = np.int8(np.sign(pruned((32, 32), 1)))
    assert has_sparse_layers(load_model(model(text, w=integers, scale=0.1, zero=np.int8(0))))
    assert not has_sparse_layers(load_model(model(text, w=integers, scale=0.1, zero=np.int8(3))))
