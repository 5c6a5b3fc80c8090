"""Runs a model a few nodes at a time on all its samples, with and without changed weights side by side."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtamp.data.batch_layout import Feed
from trtamp.graph.model import Model, Node, Variable
from trtamp.graph.ort_session import Session
from trtamp.graph.subgraph import upstream
from trtamp.numerics import FP32, amp_cast
from trtamp.parallel import in_parallel


class Streams:
    """Only the tensors that are still to be read are held, so memory does not grow with the model's depth."""

    def __init__(self, model: Model, feeds: Iterable[Feed], stops: Sequence[str]) -> None:
        """`model` is all FP32. `stops` are the tensors to be seen, each after those that it depends on."""
        self._model, tensors = model, model.tensors()
        self._stages: list[tuple[str, list[Node], list[Variable]]] = []
        self._last_read: dict[str, int] = {}
        made: set[str] = set()
        for index, name in enumerate(stops):
            nodes, given = upstream([] if name in made else [tensors[name]], made)
            self._stages.append((name, nodes, given))
            self._last_read |= dict.fromkeys([name, *(each.name for each in given)], index)
            made.update(each.name for node in nodes for each in node.outputs)
        self._exact = [{name: amp_cast(each, FP32) for name, each in feed.items()} for feed in feeds]
        self._changed = [dict(each) for each in self._exact]
        self.weights: dict[str, np.ndarray] = {}
        """By node: its input 1 in the second stream. It is forgotten once that node has run."""

    @property
    def can_run(self) -> bool:
        """What passes from one stage to the next must be a tensor of a known type."""
        return all(each.dtype is not None for _, _, given in self._stages for each in given)

    def __iter__(self) -> Iterator[tuple[list[np.ndarray], list[np.ndarray]]]:
        """Each stop's batches, in the model as it is and with the `weights` that have been set so far."""
        for index, (name, nodes, given) in enumerate(self._stages):
            results = [each for node in nodes for each in node.outputs if self._last_read.get(each.name, -1) >= index]
            for values, weights in ((self._exact, {}), (self._changed, self.weights)) if nodes else ():
                _advance(self._part(nodes, given, results, weights), values)
            yield [each[name] for each in self._exact], [each[name] for each in self._changed]
            for values_of_batch in (*self._exact, *self._changed):
                for done in [each for each in values_of_batch if self._last_read.get(each, -1) <= index]:
                    del values_of_batch[done]

    def _part(
        self, nodes: list[Node], given: list[Variable], results: list[Variable], weights: dict[str, np.ndarray]
    ) -> Model:
        part = replace(self._model, graph=gs.Graph(nodes, given, results)).copy()
        for each in (*part.inputs, *part.outputs):
            each.shape = None  # exporters get the shapes inside a graph wrong
        for node in (node for node in part.graph.nodes if node.name in weights):
            node.inputs[1] = gs.Constant(f"{node.name}/{node.inputs[1].name}/changed", weights.pop(node.name))
        return part


def _advance(part: Model, batches: Sequence[dict[str, Any]]) -> None:
    session = Session(part, len(batches), gpu=True)

    def run(values: Mapping[str, Any]) -> list[Any]:
        return session.run({each.name: values[each.name] for each in part.inputs})

    for values, results in zip(batches, in_parallel(run, batches, session.workers), strict=True):
        values.update(zip((each.name for each in part.outputs), results, strict=True))
