"""What holds whatever an output is."""

import numpy as np
import pytest
from kit import normal, random, sqnr


def failing(found, text):
    return found.passed is False and any(text in each for each in found.failures)


def test_measures_equal_their_definitions(verdict):
    reference = normal(200, 10) + 3 * normal(10)
    candidate = reference + normal(200, 10, scale=0.3)
    errors = verdict(reference, candidate).outputs["y"]
    cosines = (reference * candidate).sum(1) / np.linalg.norm(reference, axis=1) / np.linalg.norm(candidate, axis=1)
    assert (errors.sqnr_db, errors.cosine) == pytest.approx((sqnr(reference, candidate), cosines.mean()))
    assert errors.centred_db == pytest.approx(
        sqnr(reference - reference.mean(0), candidate - reference.mean(0)), abs=1e-3
    )
    assert errors.agreement == np.mean(reference.argmax(1) == candidate.argmax(1))
    assert errors.max_abs_error == pytest.approx(np.abs(reference - candidate).max())


@pytest.mark.parametrize("shape", [(), (1,), (2,), (12,), (7, 24), (3, 8, 8)])
def test_even_noise_of_30_db_passes_and_an_offset_at_each_position_earns_nothing(verdict, shape):
    reference, noise = normal(400, *shape), normal(400, *shape)
    assert verdict(reference, reference + 0.03 * noise).passed
    reference += 1000 * (1 + np.abs(normal(*shape)))
    found = verdict(reference, reference + 0.3 * noise)
    assert found.outputs["y"].sqnr_db > 60 and failing(found, "what varies between samples")


@pytest.mark.parametrize("width", [1, 4, 12])
def test_quiet_samples_are_not_hidden_by_loud_ones(verdict, width):
    reference = normal(400, width) * np.float32([1, 0.005] * 200)[:, None]
    assert failing(verdict(reference, reference + normal(400, width, scale=0.01)), "worst samples")


def test_one_ruined_sample_fails_and_is_named(verdict):
    reference = normal(400, 12)
    candidate = reference.copy()
    candidate[123] *= 0.3
    found = verdict(reference, candidate)
    assert (
        found.outputs["y"].centred_db > 20
        and failing(found, "worst samples")
        and found.worst_samples[0].position == 123
    )


def test_channels_of_every_size_are_judged_apart(verdict):
    reference = normal(64, 40, 6) * np.float32(np.logspace(0, 3, 40))[:, None]
    assert failing(verdict(reference, reference + normal(64, 40, 6)), "of axis 1")


def test_small_channels_beside_large_ones_need_as_much_as_the_whole(verdict):
    reference = normal(32, 40, 50) * np.float32([640] * 20 + [1] * 20)[:, None]
    assert failing(verdict(reference, reference + normal(32, 40, 50, scale=0.15)), "group of channels")


def test_quiet_steps_count_unless_they_are_padding(verdict):
    quiet = random.random((64, 30)) < 0.1
    quiet[:, 0] = False
    reference = normal(64, 30, 16) * np.where(quiet, 0.01, 1).astype(np.float32)[..., None]
    candidate = reference + normal(64, 30, 16, scale=0.02)
    assert failing(verdict(reference, candidate), "worst steps")
    assert verdict(reference, candidate, inputs={"attention_mask": np.int64(~quiet)}).passed


def test_constant_outputs_dead_channels_and_shared_infinities_do_not_fail(verdict):
    reference = {
        "anchors": np.tile(normal(1, 20), (64, 1)),
        "y": np.maximum(normal(64, 12) - np.float32([0] * 10 + [2.2, 9]), 0),
        "masked": normal(64, 6),
    }
    reference["masked"][:, 0] = -np.inf
    candidate = {name: np.float32(np.float16(each)) for name, each in reference.items()}
    assert verdict(reference, candidate).passed


@pytest.mark.parametrize("tolerance", [None, "a:sqnr=1", "score=0.5"])
@pytest.mark.parametrize("ruin", [lambda b: b * np.nan, lambda b: b[:, :3], lambda b: np.where(b > 2, np.inf, b)])
def test_a_broken_output_always_fails(verdict, tolerance, ruin):
    reference = {"a": normal(64, 8), "b": normal(64, 8)}
    found = verdict(reference, reference | {"b": ruin(reference["b"])}, tolerance=tolerance)
    assert found.passed is False and found.outputs["b"].broken and not found.outputs["a"].failures


def test_a_score_moves_every_floor_and_the_default_verdict_is_kept_beside_it(verdict):
    reference = normal(200, 8)
    good, poor = (reference + normal(200, 8, scale=each) for each in (0.05, 0.15))
    assert verdict(reference, good).passed and not verdict(reference, good, tolerance="score=0.999").passed
    for lenient in ("score=0.95", "cosine=0.9", lambda *outputs: True):
        found = verdict(reference, poor, tolerance=lenient)
        assert (
            found.passed and found.default_failures and not verdict(reference, good, tolerance=lenient).default_failures
        )
