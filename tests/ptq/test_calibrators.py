import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from kit import normal, random

from trtamp.ptq.calibrators import mse_threshold, percentile_threshold
from trtamp.ptq.entropy import entropy_threshold, kl_divergences
from trtamp.ptq.histogram import Tally


def tallied(*batches):
    tally = Tally()
    assert all(tally.add(np.float32(batch)) for batch in batches)
    return tally.histogram, tally.range.peak


def literal_divergence(counts, half):
    """Steps 1 to 5 of Q8 with the smoothing of Q9, bin by bin."""

    def smoothed(values):
        zeros = np.sum(values == 0)
        return (
            None if zeros == len(values) else np.where(values == 0, 1e-4, values - 1e-4 * zeros / (len(values) - zeros))
        )

    centre = len(counts) // 2
    inside = counts[centre - half : centre + half + 1]
    p, q = inside.copy(), np.zeros(len(inside))
    p[0] += counts[: centre - half].sum()
    p[-1] += counts[centre + half + 1 :].sum()
    width = len(inside) // 255
    for group in range(255):
        part = slice(group * width, None if group == 254 else (group + 1) * width)
        q[part] = np.where(p[part] != 0, inside[part].sum() / max(np.count_nonzero(inside[part]), 1), 0)
    p, q = smoothed(p), smoothed(q)
    return np.inf if q is None else np.sum(p / p.sum() * np.log(p / p.sum() / (q / q.sum())))


def test_entropy_gives_the_reference_figures():
    """Q10"""
    source = np.random.default_rng(0)
    uniform, normals = source.uniform(-10.532, 11.3432, (8, 3, 23, 23)), source.standard_normal(100_000)
    assert entropy_threshold(*tallied(uniform)) == pytest.approx(np.abs(uniform).max(), rel=1e-3, abs=1e-3)
    assert entropy_threshold(*tallied(normals)) == pytest.approx(4.048, rel=0.01)
    assert entropy_threshold(*tallied(normals, [100])) == pytest.approx(8.01, rel=0.01)


@pytest.mark.parametrize("draw", ["standard_normal", "standard_exponential", "standard_cauchy"])
def test_fast_divergences_equal_the_literal_ones(draw):
    """Q8, Q9"""
    values = getattr(random, draw)(50_000)
    counts = np.histogram(values, 8001, (-np.abs(values).max(), np.abs(values).max()))[0].astype(float)
    fast = kl_divergences(counts)
    for half in (127, 128, 254, 255, 700, 1500, 3000, 3999, 4000, 127 + fast.argmin()):
        assert fast[half - 127] == pytest.approx(literal_divergence(counts, half), abs=1 / len(values), rel=1e-3)


def test_with_nothing_to_compare_entropy_gives_the_peak():
    """Q9"""
    assert np.isinf(kl_divergences(np.zeros(8001))).all()
    assert entropy_threshold(*tallied([3.0, -3.0])) == pytest.approx(3)


def test_zeros_after_a_relu_do_not_move_the_entropy_threshold():
    values = np.abs(normal(100_000))
    assert entropy_threshold(*tallied(values, np.zeros(300_000))) == entropy_threshold(*tallied(values)) > 3


@given(
    st.lists(
        arrays.arrays(np.float32, st.integers(0, 40), elements=st.floats(-(2.0**100), 2.0**100, width=32)), max_size=5
    )
)
def test_a_histogram_does_not_depend_on_order_batching_or_merging(batches):
    """Q7: an all-zero or tiny first batch is nothing special."""
    batches = [np.zeros(3, np.float32), np.float32([1e-30]), *batches]
    whole, peak = tallied(np.concatenate(batches))
    assert tallied(*batches) == tallied(*batches[::-1]) == (whole, peak)
    assert tallied(*batches[:3])[0].merged(tallied(*batches[3:])[0]) == whole
    values = np.concatenate(batches)
    assert np.array_equal(whole.counts, np.histogram(np.float64(values[values != 0]), whole.edges)[0])


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_are_noticed(bad):
    assert not Tally().add(np.float32([*range(5000), bad, 1]))


def test_percentile_equals_numpy():
    values = np.concatenate([normal(200_000), np.zeros(100_000)])
    assert percentile_threshold(*tallied(values), 99.9) == pytest.approx(np.percentile(np.abs(values), 99.9), rel=2e-3)


def test_mse_finds_the_least_squared_error():
    values = random.laplace(size=200_000)

    def error(threshold):
        return np.mean((np.clip(np.rint(values / threshold * 127), -128, 127) * threshold / 127 - values) ** 2)

    assert error(mse_threshold(*tallied(values))) <= 1.01 * min(map(error, np.linspace(4, 14, 60)))
