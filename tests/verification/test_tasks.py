"""Each task's measure: it is found, it passes small errors, and it fails a loss that the floors do not see."""

import numpy as np
import pytest
from kit import normal, random


def sigmoid(logits):
    return np.float32(1 / (1 + np.exp(-logits)))


def tasks(found):
    return found.outputs["y"].tasks


def failed_by(found):
    return {each.task for each in found.outputs["y"].measures if each.excess > 1}


def test_a_clean_count_says_how_little_it_proves(verdict):
    reference = normal(64, 10)
    assert verdict(reference, reference).outputs["y"].agreement_at_least == pytest.approx(1 - 0.046, abs=1e-3)


def test_margins_predict_agreement_from_few_samples(verdict):
    reference = normal(20_000, 10, scale=4)
    candidate = reference + normal(20_000, 10, scale=0.5)
    truth = np.mean(reference.argmax(1) == candidate.argmax(1))
    found = verdict(reference[:500], candidate[:500], "head")
    assert tasks(found) == ("classes",) and found.outputs["y"].expected_agreement == pytest.approx(truth, abs=0.025)


def test_the_estimate_from_margins_yields_to_a_count_that_proves_it_wrong(verdict):
    """A bias against the commoner class flips twice as many answers as even noise of that size would."""
    reference = np.stack([random.uniform(0, 8, 4000), np.zeros(4000)], 1).astype(np.float32)
    found = verdict(reference, reference - np.float32([0.8, 0]), "head").outputs["y"]
    assert found.agreement == pytest.approx(0.9, abs=0.02)
    assert found.expected_agreement == pytest.approx(found.agreement, abs=0.01)
    assert found.score_kept == pytest.approx(0.979, abs=0.005)


def test_labels_that_prove_a_loss_outrank_the_estimate(verdict):
    reference = normal(8000, 10, scale=4)
    candidate = reference + normal(8000, 10, scale=0.08)
    assert verdict(reference, candidate, "head").passed
    assert "labels" in verdict(reference, candidate, "head", labels=reference.argmax(1)).failures[0]


def test_a_rare_class_counts(verdict):
    reference = np.float32(np.eye(4)[np.minimum(random.integers(0, 300, 2000) // 99, 3)] * [9, 9, 9, 1.5]) + normal(
        2000, 4, scale=0.1
    )
    assert "class 3" in " ".join(verdict(reference, reference - np.float32([0, 0, 0, 0.7]), "head").failures)


@pytest.mark.parametrize("squash", [np.float32, sigmoid])
def test_several_labels_are_judged_by_their_signs(verdict, squash):
    logits = normal(1000, 20, scale=3) + np.float32([12] + [-3] * 19)
    tail = "sigmoid" if squash is sigmoid else "head"
    good, poor = (verdict(squash(logits), squash(logits + normal(1000, 20, scale=each)), tail) for each in (0.02, 0.15))
    assert "multilabel" in tasks(good) and good.passed and "multilabel" in failed_by(poor)


@pytest.mark.parametrize("shape", [(4000,), (4000, 1), (64, 1, 16, 16)])
@pytest.mark.parametrize("offset", [-4.5, -12])
def test_a_shift_in_rare_positives_counts(verdict, shape, offset):
    logits = normal(*shape, scale=2) + offset
    assert verdict(sigmoid(logits), sigmoid(logits + normal(*shape, scale=0.02)), "sigmoid").passed
    found = verdict(sigmoid(logits), sigmoid(logits - 0.12), "sigmoid")
    assert ("segmentation" if len(shape) > 2 else "multilabel") in failed_by(found)


@pytest.mark.parametrize("form", ["scores", "classes"])
def test_segmentation_is_judged_class_by_class(verdict, form):
    reference = normal(16, 3, 32, 32, scale=0.5) + 8 * np.eye(3, dtype=np.float32)[
        random.integers(0, 2, (16, 32, 32))
    ].transpose(0, 3, 1, 2)
    reference[:, :, :2, :3] = np.float32([0, -8, 1.2])[:, None, None] + normal(16, 3, 2, 3, scale=0.3)
    candidate = reference.copy()
    candidate[:, 2, :2, :3] -= 1.2
    read = (lambda each: each) if form == "scores" else (lambda each: each.argmax(1))
    found = verdict(read(reference), read(candidate), "head")
    assert found.outputs["y"].agreement > 0.99 and "IoU of class 2" in " ".join(found.failures)
    assert verdict(read(reference), read(reference + normal(16, 3, 32, 32, scale=0.01)), "head").passed


def test_embeddings_are_judged_by_their_neighbours(verdict):
    reference = normal(500, 64)
    good, poor = (verdict(reference, reference + normal(500, 64, scale=each)) for each in (0.01, 0.08))
    assert tasks(good) == ("embedding",) and good.passed and failed_by(poor) == {"embedding"}
    assert verdict(reference, reference + normal(500, 64, scale=0.08), task="y:values").passed
    assert verdict(np.tile(reference[:50], (4, 1)), np.tile(reference[:50], (4, 1))).passed


def test_one_changed_token_spoils_a_line(verdict):
    reference = normal(100, 40, 300, scale=8)
    good, poor = (verdict(reference, reference + normal(100, 40, 300, scale=each), "head") for each in (0.001, 0.02))
    assert tasks(good) == ("sequence",) and good.passed
    assert poor.outputs["y"].agreement > 0.99 and "unchanged lines" in poor.failures[0]


def test_frames_that_decode_to_the_same_text_are_no_loss(verdict):
    frames = np.zeros((64, 40), np.int64)
    frames[:, 1::4] = frames[:, 2::4] = random.integers(1, 300, (64, 10))
    reference = np.float32(np.eye(300)[frames] * 12)
    reference[:, 2, 0] = 11.99  # the first letter's second frame is nearly a blank

    def changed(column):
        candidate = reference.copy()
        candidate[:, 2, column] = 12.01
        return verdict(reference, candidate, "head").failures

    assert "unchanged lines" not in " ".join(changed(0)) and "unchanged lines" in " ".join(changed(299))


def test_a_language_model_is_judged_by_perplexity(verdict):
    logits = normal(32, 24, 200, scale=2) + normal(32, 24, 1, scale=50)
    ids = np.roll((logits + np.float32(random.gumbel(size=logits.shape))).argmax(2), 1, 1)
    options = {"tail": "head", "inputs": {"input_ids": ids}}
    noisy = logits + normal(32, 24, 200, scale=0.25)

    def perplexity(each):
        chosen = np.take_along_axis(each[:, :-1], ids[:, 1:, None], 2)[..., 0]
        return np.exp(np.mean(np.logaddexp.reduce(np.float64(each[:, :-1]), 2) - chosen))

    found = verdict(logits, noisy, **options)
    assert tasks(found) == ("language",) and failed_by(found) == {"language"}
    assert perplexity(noisy) / perplexity(logits) - 1 <= found.outputs["y"].perplexity_rise + 1e-4 < 0.06
    assert verdict(logits, noisy, tolerance="perplexity=0.06", **options).passed
    assert not verdict(logits, noisy, tolerance="perplexity=0.02", **options).passed
    assert verdict(logits, logits + normal(32, 24, 200, scale=0.05), **options).passed


@pytest.mark.parametrize(
    ("task", "shape"),
    [
        ("classes", (5,)),
        ("multilabel", (5,)),
        ("embedding", (9, 8)),
        ("sequence", (9, 8)),
        ("segmentation", (9, 8)),
        ("language", (9, 8)),
        ("segmentation", (1, 8, 8)),
        ("keypoints", (17, 2)),
    ],
)
def test_a_task_can_be_set(verdict, task, shape):
    reference = normal(64, *shape, scale=0.1)
    assert tasks(verdict(reference, reference)) == ()
    assert (
        tasks(verdict(reference, reference, task=task))
        == tasks(verdict(reference, reference, task={"y": task}))
        == (task,)
    )
