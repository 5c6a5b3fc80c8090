"""Measures how many candidates and rounds an NMS with fixed shapes needs to equal greedy NMS on the data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtamp.artifacts.pipeline import MOST_CANDIDATES, MOST_ROUNDS, Bounds
from trtamp.data.samples import Samples
from trtamp.graph.model import Model, Node, Variable
from trtamp.pipeline.suppression import LIMIT_MARK
from trtamp.progress import Progress
from trtamp.verification.metrics.detector_heads import as_corners, overlaps
from trtamp.verification.simulator import SimulatorRunner

_HEADROOM = 2  # unseen images may be this much more crowded


class Need(NamedTuple):
    candidates: int = 0
    rounds: int = 0

    def exceeds(self, bounds: Bounds) -> bool:
        return self.candidates > bounds.candidates or self.rounds > bounds.rounds

    def __str__(self) -> str:
        rounds = f" and {self.rounds} rounds" * (self.candidates <= MOST_CANDIDATES)
        return f"{self.candidates:,} candidates{rounds}"


def with_headroom(need: Need, least: Bounds) -> Bounds:
    rounds = max(least.rounds, _HEADROOM * need.rounds)
    return Bounds(
        candidates=min(max(least.candidates, _HEADROOM * need.candidates), MOST_CANDIDATES),
        # After an even number, a box that is not settled is kept. A double is less harm than a miss.
        rounds=min(rounds + rounds % 2, MOST_ROUNDS),
    )


def measure_need(reference: Model, sets: Sequence[Samples], progress: Progress) -> Need:
    """The most that any NonMaxSuppression node of the main graph needs, for any image."""
    model = reference.copy()
    nodes = [node for node in model.graph.nodes if node.kind == "NonMaxSuppression"]
    ends = (
        each for node in nodes for each in (*node.inputs, *node.outputs) if isinstance(each, Variable) and each.name
    )
    model.graph.outputs = list({each.name: each for each in ends}.values())
    model.graph.cleanup()
    needs = [Need()]
    for samples in sets:
        with SimulatorRunner(model, samples.calls, rounding=False) as runner:
            for _, values in runner.run_all(samples, progress, "size the NMS"):
                needs += [each for node in nodes for each in _needs(node, values)]
    return Need(*map(max, zip(*needs, strict=True)))


def _needs(node: Node, values: dict[str, np.ndarray]) -> Iterable[Need]:
    given = [values.get(each.name, node.constant(slot)) for slot, each in enumerate(node.inputs)]
    boxes, scores, threshold = (
        np.asarray(given[0]),
        np.asarray(given[1]),
        np.asarray(given[3] if node.operand(3) else 0),
    )
    chosen, most = values[node.outputs[0].name], dict(node.metadata).get(LIMIT_MARK)
    for image in np.unique(chosen[:, 0]):
        _, classes, anchors = chosen[chosen[:, 0] == image].T
        lowest = np.sort(scores[image, classes, anchors])[::-1][: most and int(most)][-1]
        # What scores lower than the last box that is used changes nothing.
        classes, anchors = np.nonzero(scores[image] >= lowest)
        if len(anchors) > MOST_CANDIDATES:
            yield Need(len(anchors))
            continue
        order = np.lexsort((classes, anchors, -scores[image, classes, anchors]))
        own, classes = boxes[image, anchors[order]], classes[order]
        if node.attrs.get("center_point_box"):
            own = as_corners(own)
        own = np.sort(own.reshape(-1, 2, 2), 1).reshape(-1, 4)
        groups = (own[classes == each] for each in np.unique(classes))
        yield Need(len(own), max(_rounds(np.triu(overlaps(each, each) > threshold.item(), 1)) for each in groups))


def _rounds(threatens: np.ndarray) -> int:
    kept: Any = np.ones(len(threatens), bool)
    rounds = 0
    while not np.array_equal(kept, after := ~threatens[kept].any(0)):
        kept, rounds = after, rounds + 1
    return rounds
