import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import convert, interface, model, random, run, sqnr, weight

import trtamp

STEPS = ["Transpose({0})", "Identity({0})", "Gather({0}, order)", "Clip({0}, low, high)", "Div({0}, low)"]
STEPS += [f"{op}({{0}}, {other})" for op in ("Add", "Sub", "Mul", "Max") for other in ("x", "high")]


def pixels(*shape):
    return random.integers(0, 256, shape, np.uint8)


def inner_bytes(proto):
    graph = onnx.shape_inference.infer_shapes(proto).graph
    return [each.name for each in graph.value_info if each.type.tensor_type.elem_type == onnx.TensorProto.UINT8]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
def test_values_stay_exact_where_sums_wrap_too(steps):
    body = " ".join(f"t{i + 1} = {step.format(f't{i}' if i else 'x')}" for i, step in enumerate(steps))
    last = f"t{len(steps)}"
    source = model(
        f"""(uint8[3,3] x) => (uint8[3,3] {last}, bool[3,3] bright, float[3,3] real) {{
            {body}  bright = Greater({last}, high)  real = Cast<to=1>({last}) }}""",
        order=np.int64([2, 0, 1]),
        low=np.uint8(3),
        high=np.uint8(200),
    )
    result, feed = convert(source).model, {"x": pixels(3, 3)}
    assert not inner_bytes(result) and interface(result) == interface(source)
    for actual, expected in zip(run(result, feed), run(source, feed), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.rtx
def test_a_model_from_pixels_to_pixels_builds():
    source = model(
        """(uint8[N,8,8,3] x) => (uint8[N,8,8,3] y) {
            t = Transpose<perm=[0,3,1,2]>(x)  f = Cast<to=1>(t)  c = Conv(f, w)  k = Clip(c, low, high)
            b = Cast<to=2>(k)  y = Transpose<perm=[0,2,3,1]>(b) }""",
        w=np.abs(weight(3, 3, 1, 1, gain=0.5)),
        low=0.0,
        high=255.0,
    )
    feed = {"x": pixels(32, 8, 8, 3)}
    result = convert(source, data=feed, engine=True, tolerance="abs=1")
    assert result.engine and sqnr(run(source, feed)[0], run(result.model, feed)[0]) > 45
    assert trtamp.build(source).engine


def test_a_cast_at_each_edge_is_left_alone():
    source = model("(uint8[4] x) => (uint8[4] y) { f = Cast<to=1>(x)  r = Sqrt(f)  y = Cast<to=2>(r) }")
    assert [each.op_type for each in convert(source, "fp32").model.graph.node] == ["Cast", "Sqrt", "Cast"]
