"""The loop behind `trtamp finetune`."""

from __future__ import annotations

import hashlib
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trtamp.data.samples import Samples
from trtamp.errors import InputError, MachineError, one_line
from trtamp.files import PathLike
from trtamp.options import TrainOptions
from trtamp.parallel import core_count
from trtamp.progress import Progress
from trtamp.qat.augment import augmented, channel_axis
from trtamp.qat.checkpoints import Standing, load_checkpoint, save_checkpoint
from trtamp.qat.dataset import Piece, batches, cut_into_pieces
from trtamp.qat.learning_rates import parameter_groups
from trtamp.qat.loss import Objective, Teacher, float_network
from trtamp.qat.network import Network, Operands, is_out_of_memory
from trtamp.qat.sparse_refit import refit

_SMALLEST_PIECE, _MOST_PIECES = 4, 4
_TYPICAL_PIECES = 4
_WORTH_A_THREAD = 2**16  # values
_WARM_UP_STEPS = 20
_EVALUATIONS = 12
_SAMPLES_BETWEEN_EVALUATIONS = 4  # for each held-out one, so that judging takes under a tenth of the time
_CHECKPOINT_SECONDS = 60.0
_SAME_FUNCTION = 1e-4  # 40 dB


class Labelled(NamedTuple):
    samples: Samples
    labels: np.ndarray | None = None


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"Unknown device {name!r}. Give cpu, cuda or cuda:N.") from error
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise MachineError(
            f"PyTorch cannot use the device '{device}': {one_line(error, 160)}. Install a build of it for that device, "
            "or use --device cpu."
        ) from error
    return device


def train(
    network: Network,
    learning: Labelled,
    validation: Labelled,
    options: TrainOptions,
    checkpoint: PathLike | None,
    progress: Progress,
) -> Standing:
    """Leaves the network in the state that was best on `validation`, which may be the one that it came in."""
    device = choose_device(options.device)
    on_cpu = device.type == "cpu"
    size = max(_SMALLEST_PIECE, -(-options.batch_size // _MOST_PIECES)) if on_cpu else options.batch_size
    size = min(size, options.batch_size)
    workers = min(core_count(), -(-options.batch_size // size))
    try:
        # Left alone, cuDNN rounds FP32 operands to TF32, and sums gradients in an order that differs between runs.
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            network.to(device).eval()
            if options.sparsity:
                with progress.stage("prune"):
                    refit(network, learning.samples)
            with _workers(workers) as spread:
                with progress.stage("set up training"):
                    run = _Run(network, learning, validation, options, size, spread, workers)
                    run.start(checkpoint)
                run.finish(checkpoint, progress)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise MachineError("There is too little memory to train. Use a smaller --batch-size.") from error
        raise
    network.load_state_dict(run.best)
    return run.standing


@contextmanager
def _workers(count: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A map over threads that share the cores. A small piece on each core beats one batch spread over them."""
    usual = torch.get_num_threads()
    torch.set_num_threads(max(1, usual // count))  # new threads take this up too
    pool = ThreadPoolExecutor(count)
    try:
        yield pool.map if count > 1 else map
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(usual)


@dataclass
class _Run:
    network: Network
    learning: Labelled
    validation: Labelled
    options: TrainOptions
    piece_size: int
    spread: Callable[..., Iterator[Any]]
    workers: int

    def __post_init__(self) -> None:
        network, blueprint, options = self.network, self.network.blueprint, self.options
        self.pieces, self.held_pieces = (
            cut_into_pieces(each.samples, self.piece_size, options.seed) for each in (self.learning, self.validation)
        )
        typical = self.pieces[:: -(-len(self.pieces) // _TYPICAL_PIECES)]
        # Pruned layers are too far off for the outputs alone to steer them.
        pruned = {name for (name, _), each in network.weight_at.items() if options.sparsity and each.mask is not None}
        self.teacher = Teacher(blueprint, network.phase.device, self.workers, pruned)
        self.objective = Objective(blueprint.student, self.teacher, typical, self.learning.labels is not None)
        self._rehearse(float_network(blueprint), typical[0])
        self.image_axis = channel_axis(blueprint.student) if options.augment and self.learning.labels is None else None
        groups = parameter_groups(network, (each.feed() for each in typical), options.rate)
        if not groups:
            raise InputError("The model has no weights to train. Use compile.")
        self.is_heavy = np.mean([each.values.numel() for each in network.weights]) >= _WORTH_A_THREAD
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-15, fused=True)

    def _rehearse(self, plain: Network, piece: Piece) -> None:
        """Before any time is spent: PyTorch must compute what ONNX Runtime does, and the labels must fit."""
        feed = piece.feed()
        found = plain.run(feed, plain.operands(), self.objective.names)
        runtime = self.teacher if self.network.phase.is_cpu else Teacher(plain.blueprint, torch.device("cpu"), 1)
        if not (error := self.objective.score(found, runtime.answer(feed), None)) < _SAME_FUNCTION:
            raise InputError(
                f"In PyTorch the float model differs from itself in ONNX Runtime, by {error:.1%} of its variance, so "
                "it "
                "cannot be trained. Cut the graph with --outputs before any node that is unstable, or use compile."
            )
        scores, count = found[-1], len(piece.positions)
        for labels in (each.labels for each in (self.learning, self.validation) if each.labels is not None):
            classes = scores.numel() // count
            if not scores.is_floating_point() or classes < 2 or classes not in scores.shape:
                raise InputError(
                    f"--labels needs one row of class scores for each sample, and the first output has the shape "
                    f"{list(scores.shape)}. Drop --labels to learn from the float model."
                )
            if labels.min() < 0 or labels.max() >= classes:
                raise InputError(
                    f"The labels run from {labels.min()} to {labels.max()}, and the model has {classes} classes. "
                    "Number them from 0."
                )

    def start(self, checkpoint: PathLike | None) -> None:
        if checkpoint is None or not os.path.exists(checkpoint):
            score = self._held_out_score()
            self.standing, self.best = Standing(run=self._identity(), best_score=score), self._copy()
            return
        self.standing, tensors = load_checkpoint(checkpoint, self._identity())
        self.network.load_state_dict({name: tensors[f"now/{name}"] for name in self.network.state_dict()})
        self.best = {name: tensors[f"best/{name}"] for name in self.network.state_dict()}
        moments: dict[int, dict[str, Tensor]] = {}
        for _, index, key in (name.split("/") for name in tensors if name.startswith("optimizer/")):
            moments.setdefault(int(index), {})[key] = tensors[f"optimizer/{index}/{key}"]
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

    def finish(self, checkpoint: PathLike | None, progress: Progress) -> None:
        options, count = self.options, self.learning.samples.count
        stream = itertools.islice(batches(self.pieces, options.batch_size, options.seed), self.standing.step, None)
        saved = time.monotonic()
        began, saved_step, shown = saved - self.standing.seconds, self.standing.step, 0
        rest = _SAMPLES_BETWEEN_EVALUATIONS * self.validation.samples.count

        def share_done() -> float:
            return options.share_done(self.standing.step, self.standing.samples / count, self.standing.seconds)

        try:
            with progress.stage("train", 100, "%") as advance:
                while (done := share_done()) < 1:
                    self._step(batch := next(stream), done)
                    samples = self.standing.samples + sum(len(each.positions) for each in batch)
                    seconds = time.monotonic() - began
                    self.standing = self.standing.replace(step=self.standing.step + 1, samples=samples, seconds=seconds)
                    due = int(share_done() * _EVALUATIONS) > int(done * _EVALUATIONS)
                    if share_done() == 1 or (due and samples - self.standing.judged_at >= rest):
                        self._evaluate()
                    if checkpoint is not None and time.monotonic() - saved > _CHECKPOINT_SECONDS:
                        self._save(checkpoint)
                        saved, saved_step = time.monotonic(), self.standing.step
                    advance((percent := int(100 * share_done())) - shown)
                    shown = percent
        finally:  # an interrupted run, or one that then fails to build, loses nothing
            if checkpoint is not None and self.standing.step > saved_step:
                self._save(checkpoint)

    def _step(self, batch: Sequence[Piece], done: float) -> None:
        """The weights are quantized once for all the pieces, and the pieces' gradients go back through that once."""
        operands = self.network.operands(self.spread if self.is_heavy else map)
        cut = {key: each.detach().requires_grad_(each.requires_grad) for key, each in operands.items()}
        total, step = sum(len(each.positions) for each in batch), self.standing.step
        learned = [key for key, each in cut.items() if each.requires_grad]

        def gradients(index: int) -> Sequence[Tensor | None]:
            piece = batch[index]
            feed: dict[str, Any] = piece.feed()
            if self.image_axis:
                random = np.random.default_rng([self.options.seed, step, index])
                feed = augmented(feed, self.image_axis, random, self.network.phase.device)
            expected = self.teacher.answer(feed, None if self.image_axis else piece)
            found = self.network.run(feed, cut, self.objective.names)
            loss = self.objective.loss(found, expected, _labels(self.learning, piece)) * (len(piece.positions) / total)
            if not (loss.requires_grad and loss.isfinite()):
                return [None] * len(learned)
            return torch.autograd.grad(loss, [cut[key] for key in learned], allow_unused=True)

        found = dict(zip(learned, zip(*self.spread(gradients, range(len(batch))), strict=True), strict=True))

        def pass_back(keys: Sequence[Any]) -> None:
            parts = {key: present for key in keys if (present := [each for each in found.pop(key) if each is not None])}
            torch.autograd.backward(
                [operands[key] for key in parts], [reduce(torch.add, each) for each in parts.values()]
            )

        self.optimizer.zero_grad()
        large = {key for key in learned if cut[key].numel() >= _WORTH_A_THREAD}
        list(self.spread(pass_back, [[key for key in learned if key not in large], *([key] for key in large)]))
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * min(1, (step + 1) / _WARM_UP_STEPS) * (1 + math.cos(math.pi * done)) / 2
        self.optimizer.step()

    def _evaluate(self) -> None:
        self.standing = self.standing.replace(judged_at=self.standing.samples)
        if (score := self._held_out_score()) < self.standing.best_score:
            self.best = self._copy()
            self.standing = self.standing.replace(best_score=score, best_step=self.standing.step)

    def _held_out_score(self) -> float:
        with torch.no_grad():
            operands: Operands = self.network.operands()

        def total(piece: Piece) -> float:
            found = self.network.run(feed := piece.feed(), operands, self.objective.names)
            expected = self.teacher.answer(feed, piece)
            return self.objective.score(found, expected, _labels(self.validation, piece)) * len(piece.positions)

        return sum(self.spread(total, self.held_pieces)) / sum(len(each.positions) for each in self.held_pieces)

    def _copy(self) -> dict[str, Tensor]:
        return {name: each.to("cpu", copy=True) for name, each in self.network.state_dict().items()}

    def _save(self, checkpoint: PathLike) -> None:
        tensors = {f"now/{name}": each for name, each in self.network.state_dict().items()}
        tensors |= {f"best/{name}": each for name, each in self.best.items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{key}": each for key, each in moments.items()}
        save_checkpoint(checkpoint, self.standing, tensors)

    def _identity(self) -> str:
        """A run may go on for longer, or on another device, and still be the same run."""
        plan, options = self.network.blueprint.plan, self.options
        facts = [
            (plan.model, plan.outputs, plan.edits, [(name, each.type) for name, each in plan.nodes.items()]),
            [(name, tuple(each.shape)) for name, each in self.network.state_dict().items()],
            [
                (each.samples.digest, None if each.labels is None else each.labels.tolist())
                for each in (self.learning, self.validation)
            ],
            (options.batch_size, float(options.rate), options.seed, options.augment),
        ]
        return hashlib.sha256(repr(facts).encode()).hexdigest()


def _labels(data: Labelled, piece: Piece) -> np.ndarray | None:
    return None if data.labels is None else data.labels.take(piece.positions, mode="clip")
