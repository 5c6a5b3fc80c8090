"""Outputs that look like another task's: masks, coordinates and maps of scores."""

import numpy as np
import pytest
from kit import model, normal, weight

import trtamp

PADDED = "<pads=[1,1,1,1]>"


def tasks(tail, shape, **constants):
    source = model(f"(float[N,4,12,12] x) => (float[N,{shape}] y) {{ {tail} }}", **constants)
    return trtamp.compare(source, source, data=normal(32, 4, 12, 12)).simulated.outputs["y"].tasks


@pytest.mark.parametrize("last", ["Identity", "Sigmoid"])
@pytest.mark.parametrize("shape", ["1,12,12", "12,12,1", "12,12"])
def test_a_masks_rows_and_columns_are_not_classes(last, shape):
    sizes = np.int64([-1, *shape.split(",")])
    tail = f"c = Conv{PADDED}(x, w)  r = Reshape(c, sizes)  y = {last}(r)"
    assert tasks(tail, shape, w=weight(1, 4, 3, 3, gain=8), sizes=sizes) == ("segmentation",)


def test_a_mask_needs_an_iou_of_97_percent_and_no_floor_on_its_quiet_border(verdict):
    logits = normal(32, 1, 16, 16, scale=6)
    logits[..., 0] = normal(32, 1, 16, scale=0.3) - 3

    def judged(noise):
        return verdict(*(np.float32(1 / (1 + np.exp(-each))) for each in (logits, logits + noise)), "sigmoid")

    assert judged(normal(32, 1, 16, 16, scale=0.2)).passed
    assert ["F1" in each for each in judged(normal(32, 1, 16, 16, scale=0.34)).failures] == [True] * 2


def test_a_mask_may_overshoot_1_and_a_nearly_empty_one_is_not_ruined_by_a_little_noise(verdict):
    reference = np.float32(normal(32, 1, 16, 16) > 0) * np.float32(1.0000001)
    reference[0] = 1e-4
    candidate = reference.copy()
    candidate[0] = 1e-3
    found = verdict(reference, candidate, "sigmoid")
    assert found.passed and found.outputs["y"].tasks == ("segmentation",)


def test_the_last_layer_shows_which_axis_holds_the_classes():
    tail = "c = ConvTranspose(x, w)  s = Sigmoid(c)  y = Transpose<perm=[0,2,3,1]>(s)"
    w = np.zeros((4, 3, 1, 1), np.float32)
    w[:3, :, 0, 0] = 4 * np.eye(3)
    source, changed = (
        model(f"(float[N,4,12,12] x) => (float[N,12,12,3] y) {{ {tail} }}", w=each)
        for each in (w, w * np.float32([1, 1, -1])[:, None, None])
    )
    found = trtamp.compare(source, changed, data=normal(32, 4, 12, 12)).simulated
    assert "F1 of class 2 " in " ".join(found.failures)


@pytest.mark.parametrize(("offset", "gain", "task"), [(96, 10, "keypoints"), (0, 300, "classes"), (25, 4, "classes")])
def test_coordinates_are_told_from_large_logits_and_from_positive_ones(offset, gain, task):
    b = offset + normal(40, scale=30 * (task == "keypoints"))
    assert tasks("f = Flatten(x)  y = Gemm(f, w, b)", "40", w=normal(576, 40, scale=gain / 24), b=b) == (task,)


def test_pixels_are_not_class_scores():
    assert tasks("y = Conv(x, w, b)", "3,12,12", w=normal(3, 4, 1, 1, scale=20), b=[120.0] * 3) == ()


def test_keypoints_need_30_db_and_share_one_unit_only_if_told(verdict):
    points = normal(200, 17, 3, scale=0.2) + normal(17, 3)
    points[:, 0] = normal(200, 3, scale=1e-4)  # the origin
    good, poor = (points + normal(200, 17, 3, scale=each) for each in (0.004, 0.01))
    assert verdict(points, good, task="keypoints").passed and not verdict(points, good).passed
    assert ["keypoints" in each for each in verdict(points, poor, task="keypoints").failures] == [True]


def test_scores_that_depend_on_their_place_are_not_a_detectors_boxes(verdict):
    """As the notes in a piano roll do."""
    roll = np.float32(1 / (1 + np.exp(2 - normal(40, 1, scale=0.3) - normal(32, 40, 24, scale=0.1))))
    assert verdict(roll, roll, "sigmoid").outputs["y"].tasks == ("multilabel",)


def squares(*sides, inside=1.0, outside=0.0):
    masks = np.full((len(sides), 1, 48, 48), outside, np.float32)
    for mask, side in zip(masks, sides, strict=True):
        mask[0, :side, :side] = inside
    return masks


def test_large_masks_do_not_hide_a_loss_in_small_ones(verdict):
    reference = squares(*[46, 12] * 16)
    candidate = reference.copy()
    candidate[1::2, 0, 11] = 0
    (failure,) = verdict(reference, candidate, "sigmoid").failures
    assert "the samples' mean F1" in failure


@pytest.mark.parametrize(("inside", "outside", "passes"), [(1, 0, True), (0.8, 0.001, False)])
def test_one_doubtful_sample_fails_a_soft_map_and_not_a_mask(verdict, inside, outside, passes):
    reference = squares(*range(14, 46), inside=inside, outside=outside)
    reference[0] = squares(30, inside=0.1, outside=outside)[0]
    candidate = reference.copy()
    candidate[0] = squares(30, inside=0.14, outside=outside)[0]
    assert ["worst samples" in each for each in verdict(reference, candidate, "sigmoid").failures] == [True][passes:]


def test_error_in_saturated_logits_is_no_fault_of_fp16(verdict):
    def failures(scale, noise, **options):
        logits = squares(*range(8, 40), inside=scale, outside=-scale)
        changed = logits * (1 + normal(*logits.shape, scale=noise))
        return " ".join(verdict(logits, changed, "head", precision="fp16", **options).failures)

    assert not failures(100, 0.04)
    assert "below 35" in failures(0.05, 0.04)  # a residual, whose every value counts
    assert "below 20" in failures(100, 0.11) and not failures(100, 0.11, task="segmentation")


def test_a_rerankers_best_scores_must_keep_their_order(verdict):
    scores = np.r_[normal(200, 1, scale=0.05) - 13, normal(100, 1) - 5]
    pairs = {"token_type_ids": np.tile([0, 1], (300, 1))}

    def judged(noise, inputs=pairs, **options):
        return verdict(scores, scores + normal(300, 1, scale=noise), "head", inputs, **options)

    assert judged(0.04).passed  # though the irrelevant ones are shuffled
    assert ["keep their order" in each for each in judged(0.2).failures] == [True]
    single = {"token_type_ids": np.zeros((300, 2), np.int64)}
    assert judged(0.2, single).passed and not judged(0.2, single, task="ranking").passed


def test_a_ranking_score_near_zero_is_not_a_quiet_sample(verdict):
    scores = np.r_[normal(200, 1, scale=0.002), normal(100, 1) + 8]
    changed = scores + normal(300, 1, scale=0.03)
    assert verdict(scores, changed, task="ranking").passed
    assert ["worst samples" in each for each in verdict(scores, changed).failures] == [True]
