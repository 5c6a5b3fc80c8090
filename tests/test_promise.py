"""Whenever a compile succeeds, its user's own check passes on fresh samples.

The models and data are random and awkward. The results run on ONNX's reference evaluator, whose FP16 is NumPy's, and
the checks share no code with trtamp. `python tests/test_promise.py 1000` tries more seeds, and prints the counts.
"""

import itertools
import sys
from collections import Counter

import kit
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import trtamp

WIDTH, SAMPLES, FRESH = 48, 384, 2048
TAILS = {"values": "Neg", "classes": "Softmax", "labels": "Sigmoid", "embedding": "LpNormalization"}


def make_data(random):
    """Returns a function that draws samples, and the offset and scale that the first layer must take out."""
    offset_in, mixed, loud, common, rare, in_order = random.random(6) < 0.3
    offset = random.standard_normal(WIDTH) * 10 ** random.uniform(0, 2.5) * offset_in
    scale = 10 ** (random.uniform(-2, 3, WIDTH) * mixed)
    decades, spike, hum = random.uniform(1, 3) * loud, random.uniform(5, 40) * rare, random.uniform(2, 20) * common
    column = random.integers(WIDTH)

    def draw(count):
        x = random.standard_normal((count, WIDTH)) * 10 ** random.uniform(-decades, 0, (count, 1))
        x += hum * random.standard_normal((count, 1))
        x[:: SAMPLES // 6, column] += spike
        x = x[np.argsort(np.abs(x).max(1))] if in_order else random.permutation(x)
        return np.float32((x + offset) * scale)

    return draw, offset, scale


def make_model(random, task, offset, scale):
    outputs = random.choice(
        {"values": [1, 2, 8, 40], "classes": [2, 10, 100], "labels": [1, 20], "embedding": [32, 64]}[task]
    )
    sizes, nodes, constants = [WIDTH, *random.choice([32, 64], random.integers(1, 4)), outputs], [], {}
    for index, (inputs, results) in enumerate(itertools.pairwise(sizes)):
        w, b = (
            random.standard_normal((inputs, results)) * np.sqrt(2 / inputs),
            random.standard_normal(results) * random.choice([0, 0.3]),
        )
        if index == 0:
            w -= w.mean(0)
            w, b = w / scale[:, None], b - offset @ w
        last = index == len(sizes) - 2
        if last and task in ("classes", "labels"):
            w, b = w * random.uniform(1, 6), b - random.uniform(0, 8) * (task == "labels")
        elif last:
            spread = 10 ** random.uniform(-2, 2, results) if task == "values" and random.random() < 0.4 else 1
            w, b = w * spread, (b + random.choice([0, 3, 300]) * random.standard_normal(results)) * spread
        constants |= {f"w{index}": w, f"b{index}": b}
        activation = TAILS[task] if last else random.choice(["Relu", "Tanh", "LeakyRelu"])
        nodes.append(f"g{index} = Gemm(t{index}, w{index}, b{index})  t{index + 1} = {activation}(g{index})")
    return kit.model(
        f"(float[N,{WIDTH}] t0) => (float[N,{outputs}] t{len(nodes)}) {{ {' '.join(nodes)} }}", **constants
    )


def complaint(task, want, got):
    want, got = np.float64(want), np.float64(got)
    if not np.isfinite(got).all():
        return "not finite"
    error, varying = got - want, want - want.mean(0)
    if task == "classes":
        return "answers" * bool(np.mean(want.argmax(1) == got.argmax(1)) < 0.95)
    if task == "labels":
        before, after = want > 0.5, got > 0.5
        return "positives" * bool(np.sum(before != after) > 0.05 * (before.sum() + after.sum()) + 3)
    if task == "embedding":
        nearest = [
            (np.sum(each**2, 1) - 2 * each @ each.T + 9 * np.eye(len(each))).argmin(1)
            for each in (varying, got - want.mean(0))
        ]
        return "neighbours" * bool(np.mean(nearest[0] == nearest[1]) < 0.85)
    columns = np.sum(error**2, 0) > np.sum(varying**2, 0) / (50 if want.shape[1] <= 8 else 8)
    ruined = np.sum(error**2, 1) > 0.2 * np.sum(want**2, 1) if want.shape[1] >= 8 else np.zeros(1)
    return "a column" * bool(columns.any()) or "samples" * bool(ruined.mean() > 0.01)


def outcome(seed):
    random = np.random.default_rng(seed)
    task, precision = list(TAILS)[seed % 4], str(random.choice(["int8", "int8", "fp8", "fp16"]))
    draw, offset, scale = make_data(random)
    source = make_model(random, task, offset, scale)
    try:
        result = trtamp.compile(source, precision=precision, data=draw(SAMPLES), engine=False)
    except (trtamp.ToleranceError, trtamp.InputError):
        return "refused", ""
    fresh = {"t0": draw(FRESH)}
    with np.errstate(all="ignore"):
        want, got = (ReferenceEvaluator(each).run(None, fresh)[0] for each in (source, result.model))
    share = result.manifest.multiply_adds.get(precision, 0)
    return "as asked" if share > 0.999 else "partly" if share else "fell back", complaint(task, want, got)


@pytest.mark.parametrize("start", range(0, 48, 12))
def test_a_compile_that_succeeds_keeps_the_answers(start):
    found = {seed: outcome(seed) for seed in range(start, start + 12)}
    assert not {seed: each for seed, each in found.items() if each[1]}
    assert {"as asked", "partly"} & {
        kind for kind, _ in found.values()
    }  # falling back to FP32 is not always the answer


if __name__ == "__main__":
    results = {seed: outcome(seed) for seed in range(int(sys.argv[1]))}
    print(Counter(kind for kind, _ in results.values()), {seed: each for seed, each in results.items() if each[1]})
