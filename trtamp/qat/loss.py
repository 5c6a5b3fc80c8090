"""What fine-tuning minimises: the distance from the float model, and with labels the cross-entropy too."""

from __future__ import annotations

import threading
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trtamp.data.batch_layout import Feed
from trtamp.data.spool import Spool
from trtamp.errors import InputError
from trtamp.graph.model import Model, Variable, producer
from trtamp.graph.ort_session import Session
from trtamp.lazy_arrays import StoredArray
from trtamp.numerics import FP32, amp_cast, is_float
from trtamp.qat.blueprint import Blueprint
from trtamp.qat.dataset import Piece
from trtamp.qat.network import Network
from trtamp.qat.operators.arithmetic import as_tensor
from trtamp.verification.emulate import reference_model

_SQUASHING = {"Softmax", "LogSoftmax", "Sigmoid", "ArgMax", "TopK"}
_POOLING = {"GlobalAveragePool", "GlobalMaxPool", "AveragePool", "ReduceMean", "ReduceMax", "Gather", "Slice"}
_BESIDE_LABELS = 0.1
_MOST_REMEMBERED = 2**32  # bytes on disk
_LARGEST_VALUE = 1e15  # past this a value is a mask, and its square would overflow


class Teacher:
    """Gives the float model's outputs and the features behind them. Safe to call from `workers` threads."""

    def __init__(self, blueprint: Blueprint, device: torch.device, workers: int, layers: Container[str] = ()) -> None:
        """The results of `layers` are features too."""
        model = blueprint.teacher()
        inner = [node.outputs[0] for node in model.graph.nodes if node.name in layers]
        outputs = [each for each in model.outputs if is_float(each.dtype)]
        matched = {each.name: each for each in (*outputs, *_features(model), *inner)}
        if not matched:
            raise InputError("No output of the model is float, so none can be trained. Cut before it with --outputs.")
        self.names, self.outputs = list(matched), len(outputs) or len(matched)
        """The first `outputs` of `names` are what the model is judged by."""
        self._device, self._spool, self._lock = device, Spool(), threading.Lock()
        self._remembered: dict[Piece, dict[str, StoredArray]] = {}
        model.graph.outputs = list(matched.values())
        if device.type == "cpu":  # ONNX Runtime takes a third of PyTorch's time there
            session = Session(reference_model(model), workers)
            self._run = lambda feed: session.run({name: amp_cast(np.asarray(x), FP32) for name, x in feed.items()})
        else:
            network = float_network(blueprint).to(device)
            operands = network.operands()
            self._run = lambda feed: network.run(feed, operands, self.names)

    def answer(self, feed: Feed, piece: Piece | None = None) -> list[Tensor]:
        """Where `feed` is that of `piece`, unchanged, the answer is worked out only once."""
        if piece in self._remembered:
            found = [each.whole() for each in self._remembered[piece].values()]
        else:
            found = self._run(feed)
            with self._lock:
                if piece and self._device.type == "cpu" and self._spool.nbytes < _MOST_REMEMBERED:
                    self._remembered[piece] = self._spool.append(dict(zip(self.names, found, strict=True)))
        return [each if isinstance(each, Tensor) else as_tensor(each) for each in found]


class Objective:
    def __init__(self, model: Model, teacher: Teacher, typical: Sequence[Piece], labelled: bool) -> None:
        """Each tensor's error counts as a share of its variance over the `typical` pieces."""
        self._teacher = teacher
        self.scores = class_scores(model)
        self.names = [*teacher.names, *([self.scores] if labelled else [])]
        """The tensors that `loss` takes."""
        columns = zip(*(teacher.answer(each.feed()) for each in typical), strict=True)
        joined = (torch.cat([each[each.abs() < _LARGEST_VALUE] for each in column]) for column in columns)
        self._variances = [(float(each.var(correction=0)) if len(each) else 0) or 1.0 for each in joined]

    def loss(self, found: Sequence[Tensor], expected: Sequence[Tensor], labels: np.ndarray | None) -> Tensor:
        errors, count = self._errors(found, expected), self._teacher.outputs
        loss = sum(errors[:count]) / count + sum(errors[count:]) / max(len(errors) - count, 1)
        return loss if labels is None else _BESIDE_LABELS * loss + self._cross_entropy(found[-1], labels)

    def score(self, found: Sequence[Tensor], expected: Sequence[Tensor], labels: np.ndarray | None) -> float:
        """What held-out states are compared by. Lower is better."""
        if labels is not None:
            return float(self._cross_entropy(found[-1], labels))
        return float(sum(self._errors(found, expected[: self._teacher.outputs]))) / self._teacher.outputs

    def _errors(self, found: Sequence[Tensor], expected: Sequence[Tensor]) -> list[Tensor]:
        errors = []
        for actual, wanted, variance in zip(found, expected, self._variances, strict=False):
            # Rounding may change how many values a selection keeps, and then there is nothing to match.
            fits = actual.shape == wanted.shape
            difference = torch.where(wanted.abs() < _LARGEST_VALUE, actual - wanted, 0) if fits else actual[:0]
            errors.append(difference.square().sum() / (max(wanted.numel(), 1) * variance))
        return errors

    def _cross_entropy(self, scores: Tensor, labels: np.ndarray) -> Tensor:
        classes = torch.as_tensor(labels.astype(np.int64), device=scores.device)
        return torch.nn.functional.cross_entropy(scores.reshape(len(labels), -1), classes)


def float_network(blueprint: Blueprint) -> Network:
    plan = blueprint.plan
    nodes = {name: each.replace(type="fp32") for name, each in plan.nodes.items()}
    return Network(replace(blueprint, plan=plan.retyped(nodes))).requires_grad_(False).eval()


def class_scores(model: Model) -> str:
    """The first output, or the logits behind it."""
    tensor = model.outputs[0]
    while (maker := producer(tensor)) and maker.kind in ("Softmax", "ArgMax", "Identity", "Cast"):
        tensor = maker.inputs[0]
    return tensor.name


def _features(model: Model) -> list[Variable]:
    """What each head squashes or pools. A few samples hold far more to learn from there than in the outputs."""
    found = []
    for tensor in model.outputs:
        while maker := producer(tensor):
            floats = [each for each in maker.inputs if isinstance(each, Variable) and is_float(each.dtype)]
            if len(floats) != 1 or not (tensor := floats[0]).inputs:
                break
            found += [tensor] if maker.kind in _SQUASHING | _POOLING else []
            if maker.kind in _POOLING:
                break
    return found
