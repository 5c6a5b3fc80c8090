import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import convert, mlp, model, normal, weight

import trtamp
from trtamp.data.profiles import from_trtexec, parse_profiles
from trtamp.graph.model import Variable


def spans(result):
    return [{name: str(span) for name, span in profile.items()} for profile in result.manifest.profiles]


def test_a_free_axis_runs_from_the_least_the_model_takes_to_the_most_in_the_data():
    source = model("(float[N,16,T] x) => (float[N,16,U] y) { y = Conv(x, a) }", a=weight(16, 16, 5))
    result = convert(source, data=[{"x": normal(4, 16, length)} for length in (20, 50, 30)])
    assert spans(result) == [{"x": "1x16x5,8x16x50,32x16x50"}]


def test_axes_that_must_be_equal_shrink_together():
    source = model(
        "(float[N,T] a, float[N,U] b) => (float[N,T,2] y) "
        "{ p = Unsqueeze(a, last)  q = Unsqueeze(b, last)  y = Concat<axis=2>(p, q) }",
        last=np.int64([2]),
    )
    result = convert(source, data={"a": normal(8, 9), "b": normal(8, 9)})
    assert spans(result) == [dict.fromkeys("ab", "1x1,8x9,32x9")]


def test_a_name_given_again_starts_another_profile_and_other_inputs_follow():
    source = model("(float[N,T] a, float[N,T] b) => (float[N,T] y) { y = Add(a, b) }")
    result = convert(source, shapes=["a:1x2,2x4,4x8", "a:16x16"])
    assert spans(result) == [dict.fromkeys("ab", "1x2,2x4,4x8"), dict.fromkeys("ab", "16x16,16x16,16x16")]


def test_trtexec_shapes_are_read():
    assert from_trtexec("'a:0':1x3,b:1", "'a:0':2x3,b:2", "'a:0':4x3") == ["'a:0':1x3,2x3,4x3", "b:1,2,2"]


@pytest.mark.rtx
def test_dimensions_that_only_share_a_name_are_separated():
    source = model("(float[d,16,d,d] x) => (float[d,16,d,d] y) { y = Conv(x, a) }", a=weight(16, 16, 1, 1))
    result = convert(source, data=normal(8, 16, 5, 7), engine=True, gpu="sm89", backend="rtx")
    assert result.manifest.inputs["x"].shape == ("d", 16, "x_dim2", "x_dim3")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("y:1x32", "not an input"),
        ("x:1x31", "do not fit"),
        ("x:4x32,2x32,8x32", "out of order"),
        ("x:1x32,2x32", "Cannot read"),
    ],
)
def test_a_bad_shape_is_named(spec, message):
    with pytest.raises(trtamp.InputError, match=message):
        convert(mlp(), shapes=[spec])


@given(st.text("x:,0123456789 -'scalar", max_size=24))
def test_any_shape_text_is_read_or_refused(text):
    try:
        (profile,) = parse_profiles("x:" + text, [Variable("x", np.dtype("float32"))])
    except trtamp.InputError:
        return
    assert profile["x"].min <= profile["x"].max
