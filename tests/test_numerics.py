import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import normal

from trtamp import numerics


def test_quantize_rounds_ties_to_even_and_reaches_minus_128():
    """Q1"""
    assert numerics.quantize(np.float32([0.5, 1.5, 2.5, -2.5, -200, 200]), 1.0).tolist() == [0, 2, 2, -2, -128, 127]


def test_amp_cast_equals_numpy_and_passes_other_types():
    """M1"""
    x = normal(1, 3, 18)
    half = numerics.amp_cast(x, np.float16)
    assert np.array_equal(numerics.amp_cast(half, np.float32), x.astype(np.float16).astype(np.float32))
    assert numerics.amp_cast(half, numerics.BF16).dtype == numerics.BF16
    for other in (np.int32, np.bool_, np.float64):
        assert numerics.amp_cast(x.astype(other), np.float16).dtype == other


@pytest.mark.parametrize("dtype", numerics.DTYPES.values())
@given(scale=st.floats(0, 1e30))
def test_a_stored_scale_is_positive_finite_and_does_not_clip(dtype, scale):
    stored = float(numerics.stored_scale(scale, dtype))
    assert 0 < stored < np.inf
    assert min(scale, 65504) * 127 / stored <= 127.5
