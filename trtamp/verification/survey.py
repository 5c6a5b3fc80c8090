"""What a metric may know when it decides whether it fits an output."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from trtamp.graph.model import Model, Node, Variable, producer
from trtamp.graph.op_table import Trait, has, is_heavy
from trtamp.graph.weighted_layer import as_layer
from trtamp.verification.chunks import Chunk, chunked
from trtamp.verification.reference import Reference

_EXAMPLE_BYTES = 2**25


# Operators that leave a linear layer's result what it was: a score for each class.
_AFTER_A_HEAD = {"Softmax", "LogSoftmax", "Cast", "GlobalAveragePool", "ReduceMean", "Resize", "BatchNormalization"}
_WITH_A_CONSTANT = {"Add", "Sub", "Mul", "Div"}
_RUNTIME_LAYERS = {"MatMulNBits", "FusedMatMul", "FusedGemm", "FusedConv"}
_SQUASHING = {"Sigmoid", "HardSigmoid", "Softmax"}


class Survey:
    """What the graph and FP32's outputs on all the data show."""

    def __init__(self, source: Model, references: Sequence[Reference]) -> None:
        self.source, self._references = source, references
        step = -(-sum(each.nbytes for each in references) // _EXAMPLE_BYTES) or 1
        self.count = sum(each.samples.count for each in references)
        self.examples = list(itertools.islice(self, 0, None, step))
        """From across the data, and few enough to keep in memory."""
        self.names = list(self.examples[0].reference)
        self._tensors = source.tensors()
        self._readings: dict[Hashable, Any] = {}

    def __iter__(self) -> Iterator[Chunk]:
        for reference in self._references:
            yield from chunked(((batch, outputs, outputs) for batch, outputs in reference), None)

    def reading[Reading](self, read: Callable[[Survey, str], Reading], name: str) -> Reading:
        """What several metrics need to know about an output, worked out once."""
        if (read, name) not in self._readings:
            self._readings[read, name] = read(self, name)
        return self._readings[read, name]

    def arrays(self, name: str) -> list[np.ndarray]:
        """The examples of one output, each with a row for each sample."""
        return [array for each in self.examples if (array := each.pair(name)[0]).size]

    def are_floats(self, name: str) -> bool:
        """Whether the examples are finite floats, all with the same number of axes."""
        arrays = self.arrays(name)
        return len({each.ndim for each in arrays}) == 1 and all(
            each.dtype.kind == "f" and np.isfinite(each).all() for each in arrays
        )

    def head(self, name: str) -> Node | None:
        """The linear layer that the output comes straight from, as class scores do and embeddings seldom do."""
        return self._layer_before(name, _AFTER_A_HEAD)

    def last_layer(self, name: str) -> Node | None:
        """As `head`, and also from before a Sigmoid."""
        return self._layer_before(name, _AFTER_A_HEAD | _SQUASHING)

    def channels(self, name: str) -> int | None:
        """How many values the output's last layer gives for each position. That shows which axis holds them."""
        node = self.last_layer(name)
        if node is not None and node.op == "ConvTranspose" and (weight := node.constant(1)) is not None:
            return weight.shape[1] * node.attrs.get("group", 1)
        return layer.outputs if (layer := as_layer(node)) else None

    def _layer_before(self, name: str, between: Collection[str]) -> Node | None:
        node = producer(self._tensors[name])
        while node is not None and not (is_heavy(node) or node.op in _RUNTIME_LAYERS):
            operands = node.inputs[: 2 if node.op in _WITH_A_CONSTANT else 1]
            variables = [each for each in operands if isinstance(each, Variable) and not _is_constant(each)]
            if len(variables) != 1 or not (node.op in {*between, *_WITH_A_CONSTANT} or has(node, Trait.MOVES)):
                return None
            node = producer(variables[0])
        return node

    def is_squashed(self, name: str) -> bool:
        """Whether some of the output comes from a Sigmoid or Softmax, and is at most moved or pooled after it."""
        pending, seen = [self._tensors[name]], set()
        while pending:
            node = producer(pending.pop())
            if node is None or node in seen:
                continue
            seen.add(node)
            if node.op in _SQUASHING:
                return True
            if has(node, Trait.MOVES | Trait.SELECTS) or node.op in _AFTER_A_HEAD:
                pending += node.inputs if node.op == "Concat" else node.inputs[:1]
        return False


def _is_constant(tensor: Variable) -> bool:
    maker = producer(tensor)
    return maker is not None and all(not isinstance(each, Variable) for each in maker.inputs)
