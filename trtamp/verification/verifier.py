"""Runs candidates against the FP32 source on the same samples, through Polygraphy's runners."""

from __future__ import annotations

import gc
import heapq
import math
from collections.abc import Iterable, Iterator

import numpy as np
from polygraphy.comparator import IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from trtamp.artifacts.verification import Method, Origin, Verification, WorstSample, decibels
from trtamp.data.samples import Batch, Samples
from trtamp.data.spool import Spool
from trtamp.errors import InputError
from trtamp.graph.model import Model, Variable, producer
from trtamp.graph.op_table import Trait, has, is_heavy
from trtamp.graph.ort_session import RunError
from trtamp.numerics import FP32
from trtamp.parallel import in_parallel
from trtamp.progress import Progress
from trtamp.verification.metrics.detection import Layout, Matches, find_layout, selected_outputs
from trtamp.verification.metrics.tensor import ErrorSums
from trtamp.verification.simulator import SimulatorRunner
from trtamp.verification.tolerance import Limits, Reading, Tolerance

Outputs = dict[str, np.ndarray]

_WORST_SAMPLES = 8
_WORTH_COLLECTING = 2**27
_AFTER_A_HEAD = {"Softmax", "LogSoftmax", "Cast", "GlobalAveragePool", "ReduceMean", "Resize", "BatchNormalization"}


class Verifier:
    """Runs the source once and keeps its outputs on disk."""

    def __init__(
        self,
        source: Model,
        samples: Samples,
        origin: Origin,
        tolerance: Tolerance,
        labels: np.ndarray | None,
        progress: Progress,
        stage: str = "verify",
        expected: Iterable[Outputs] | None = None,
    ) -> None:
        """`expected` holds outputs for each batch of `samples` that stand in for the source's own."""
        self.samples, self.tolerance, self._source = samples, tolerance, source
        self._origin, self._labels, self._progress, self._stage = origin, labels, progress, stage
        self._heads = {each.name for each in source.outputs if _is_head(each)}
        self._layout: Layout | None = None
        self._uncollected = 0
        self._reference, selected = Spool(), selected_outputs(source)
        run = (
            self._run(source, "reference", rounding=False) if expected is None else zip(samples, expected, strict=True)
        )
        for batch, outputs in run:
            for name, array in outputs.items():
                if origin != "generated" and array.dtype.kind == "f" and np.isnan(array).any():
                    raise InputError(
                        f"The FP32 model itself gives NaN in {name!r} for the batch that starts at sample "
                        f"{batch.positions[0]}, so there is nothing to compare with. Check that batch and the model."
                    )
            self._layout = self._layout or find_layout(outputs, selected)
            self._reference.append(outputs)

    @classmethod
    def measuring(cls, source: Model, samples: Samples, progress: Progress | None = None, stage: str = "") -> Verifier:
        """One that only measures errors, and takes whatever the source gives."""
        return cls(source, samples, "generated", Tolerance("int8", enforced=False), None, progress or Progress(), stage)

    def on(self, samples: Samples, stage: str) -> Verifier:
        """The same checks for other samples of the same data."""
        return Verifier(self._source, samples, self._origin, self.tolerance, self._labels, self._progress, stage)

    @property
    def bytes_per_sample(self) -> int:
        return self._reference.nbytes // self.samples.count + 1

    def simulate(self, candidate: Model) -> Iterator[tuple[Batch, Outputs]]:
        return self._run(candidate, self._stage, rounding=True)

    def verify(self, candidate: Model) -> Verification:
        return self.verify_outputs(self.simulate(candidate), "simulated")

    def verify_outputs(self, results: Iterable[tuple[Batch, Outputs]], method: Method) -> Verification:
        """`results` has every batch of `samples`, in order."""
        tolerance = self.tolerance
        worst: list[tuple[float, int]] = []
        sums: dict[str, ErrorSums] = {}
        apart: set[str] = set()
        matches = Matches(self._layout) if self._layout else None
        kept: list[tuple[Outputs, Outputs]] = []
        general: list[Reading] = []
        try:
            for (batch, actual), expected in zip(results, self._reference, strict=True):
                actual, expected = (
                    {n: batch.without_repeats(a) for n, a in each.items()} for each in (actual, expected)
                )
                positions = batch.without_repeats(batch.positions)
                labels = None if self._labels is None else self._labels.take(positions, mode="clip")
                noise = np.zeros(len(positions))
                for name, reference in expected.items():
                    output = sums.setdefault(name, ErrorSums(name in self._heads))
                    share = output.add(reference, actual.get(name), len(noise), labels)
                    noise += 0 if matches and matches.layout.is_unordered(name) else share
                    if name not in apart and not _is_close(reference, actual.get(name), tolerance.limits_for(name)):
                        apart.add(name)
                if matches:
                    noise += matches.add(expected, actual)
                worst = heapq.nlargest(
                    _WORST_SAMPLES, {*worst, *zip(noise.tolist(), (-positions).tolist(), strict=True)}
                )
                kept += [(expected, actual)] if tolerance.check else []
        except RunError as error:  # FP32 ran on these inputs, so rounding has moved an index or a shape
            sums, general = {}, [Reading(str(error), math.inf)]
        outputs = {name: each.result() for name, each in sums.items()}
        if outputs:
            outputs |= matches.judged(outputs) if matches else {}
            tolerance.require_measurable(outputs)
        readings = {name: tolerance.shortfalls(name, each, name not in apart) for name, each in outputs.items()}
        general += [
            Reading(f"in {name!r}, {text}", excess) for name, found in readings.items() for text, excess in found
        ]
        if tolerance.check and not _failures(general) and not tolerance.check(*map(_joined, zip(*kept, strict=True))):
            general.append(Reading("the tolerance function returned false", math.inf))
        return Verification(
            method=method,
            samples=self.samples.count,
            data=self._origin,
            tolerance=tolerance.text,
            passed=not _failures(general) if tolerance.enforced else None,
            failures=_failures(general),
            excess=max((each.excess for each in general), default=0.0),
            outputs={name: each.replace(failures=_failures(readings[name])) for name, each in outputs.items()},
            worst_samples=tuple(WorstSample(position=-at, sqnr_db=decibels(1, noise)) for noise, at in worst if noise),
        )

    def _run(self, model: Model, stage: str, rounding: bool) -> Iterator[tuple[Batch, Outputs]]:
        # Its FP32 weights are the source's own arrays. The simulator copies the others.
        self._uncollected += sum(4 * each.values.size for each in model.constants() if each.dtype != FP32)
        if self._uncollected > _WORTH_COLLECTING:
            gc.collect()  # graphs are cycles, and an earlier candidate's still holds its weights
            self._uncollected = 0
        with (
            self._progress.stage(stage, self.samples.count) as advance,
            SimulatorRunner(model, self.samples.calls, rounding) as runner,
        ):
            for batch, outputs in in_parallel(
                lambda batch: (batch, runner.infer(batch.feed, check_inputs=False)), self.samples, runner.workers
            ):
                advance(len(batch.positions))
                yield batch, outputs


def _failures(readings: list[Reading]) -> tuple[str, ...]:
    return tuple(each.complaint for each in readings if each.excess > 1)


def _is_head(output: Variable) -> bool:
    """Whether the output comes straight from a linear layer, as class scores do and embeddings seldom do."""
    node = producer(output)
    while node is not None and not is_heavy(node):
        variables = [each for each in node.inputs[: 2 if node.op == "Add" else 1] if isinstance(each, Variable)]
        if len(variables) != 1 or not (node.op in _AFTER_A_HEAD or node.op == "Add" or has(node, Trait.MOVES)):
            return False
        node = producer(variables[0])
    return node is not None


def _is_close(reference: np.ndarray, candidate: np.ndarray | None, limits: Limits) -> bool:
    """Polygraphy's element-wise check, so that abs and rel mean what its --atol and --rtol do."""
    if candidate is None or candidate.shape != reference.shape:
        return False
    if not ({"abs", "rel"} & set(limits)) or not reference.size or reference.dtype.kind not in "fiub":
        return True
    compare = SimpleCompareFunc(atol=limits.get("abs", 0.0), rtol=limits.get("rel", 0.0), infinities_compare_equal=True)
    # It divides by its second argument.
    results = (IterationResult({"output": np.atleast_1d(each)}) for each in (candidate, reference))
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
        return bool(compare(*results)["output"])


def _joined(batches: tuple[Outputs, ...]) -> dict[str, np.ndarray | list[np.ndarray]]:
    """Each output over all batches: one array if the batches can be joined, or else a list of them."""
    columns = {name: [np.atleast_1d(batch[name]) for batch in batches] for name in batches[0]}
    return {
        name: np.concatenate(parts) if len({part.shape[1:] for part in parts}) == 1 else parts
        for name, parts in columns.items()
    }
