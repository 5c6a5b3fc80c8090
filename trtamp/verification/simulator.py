"""The simulator as a Polygraphy runner."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from polygraphy.backend.onnxrt import OnnxrtRunner

from trtamp.data.samples import Batch, Samples
from trtamp.graph.model import Model
from trtamp.graph.ort_session import Session
from trtamp.numerics import FP32
from trtamp.parallel import in_parallel
from trtamp.progress import Progress
from trtamp.verification.emulate import emulate_in_fp32


class SimulatorRunner(OnnxrtRunner):
    """Runs a typed model on the CPU with real rounding, or without it as the FP32 reference.

    While it is active, `workers` threads may call `infer` at once. Float outputs are FP32.
    """

    def __init__(self, model: Model, batches: int = 1, rounding: bool = True) -> None:
        super().__init__(None, name="simulator" if rounding else "fp32")
        self._model, self._batches, self._rounding = model, batches, rounding

    def activate_impl(self) -> None:
        wide = emulate_in_fp32(self._model, self._rounding)
        self._types = {each.name: each.dtype for each in wide.inputs}
        self._outputs = [each.name for each in wide.outputs]
        self._session = Session(wide, self._batches)
        self.sess, self.workers = self._session.native, self._session.workers

    def infer_impl(self, feed_dict: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        feed = {
            each.name: _as_input(feed_dict[each.name], each.dtype, self._types[each.name])
            for each in self._model.inputs
        }
        start = time.perf_counter()
        results = self._session.run(feed)
        self.inference_time = time.perf_counter() - start
        return dict(zip(self._outputs, map(as_array, results), strict=True))

    def run_all(
        self, samples: Samples, progress: Progress, stage: str
    ) -> Iterator[tuple[Batch, dict[str, np.ndarray]]]:
        def run(batch: Batch) -> tuple[Batch, dict[str, np.ndarray]]:
            own = samples.on_own_cache(batch, self.infer_impl) if self._rounding else batch
            return batch, self.infer_impl(own.feed)

        with progress.stage(stage, samples.count) as advance:
            for batch, outputs in in_parallel(run, samples, self.workers):
                advance(len(batch.positions))
                yield batch, outputs

    def deactivate_impl(self) -> None:
        del self.sess, self._session


def _as_input(array: np.ndarray, declared: np.dtype, simulated: np.dtype) -> np.ndarray:
    """A candidate may take narrower floats or integers than its source."""
    with np.errstate(over="ignore"):
        return array.astype(declared, copy=False).astype(simulated, copy=False)


def as_array(value: Any) -> np.ndarray:
    """A sequence is judged as all its values in a row."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list) or value is None:
        return np.concatenate([as_array(each).ravel() for each in value]) if value else np.zeros(0, FP32)
    array = np.asarray(value)
    return array.astype(str) if array.dtype == object else array
