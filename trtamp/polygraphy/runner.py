"""`trtamp.Engine` as a Polygraphy runner."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata
from polygraphy.logger import G_LOGGER

from trtamp.errors import TrtampError, printable
from trtamp.numerics import BF16, FP32
from trtamp.reporting.result import Result
from trtamp.serving.engine import Engine


class TrtampRunner(BaseRunner):
    """Runs an output folder, an engine, a `Result` or a loader of one. `options` are those of `trtamp.Engine`.

    With `simulate` it runs on the CPU, and also takes a typed ONNX file from any tool.
    """

    def __init__(self, model: Any, *, simulate: bool = False, name: str | None = None, **options: Any) -> None:
        super().__init__(name=name, prefix="trtamp-simulator" if simulate else "trtamp-engine")
        self._model, self._options = model, {"simulate": simulate, "contexts": 1, **options}

    def activate_impl(self) -> None:
        with _reported():
            model = self._model() if callable(self._model) else self._model
            if isinstance(model, Result):
                G_LOGGER.info(model.summary())
            self._opened = model, Engine(model.folder if isinstance(model, Result) else model, **self._options)

    def get_input_metadata_impl(self) -> TensorMetadata:
        metadata = TensorMetadata()
        for name, (dtype, shape) in self._opened[1].inputs.items():
            sizes = None if shape is None else [-1 if size is None else size for size in shape]
            metadata.add(name, FP32 if dtype == BF16 else dtype, sizes)  # Polygraphy's NumPy has no BF16
        return metadata

    def infer_impl(self, feed_dict: Mapping[str, Any]) -> dict[str, np.ndarray]:
        engine = self._opened[1]
        narrow = {name: np.asarray(feed_dict[name], BF16) for name, each in engine.inputs.items() if each.dtype == BF16}
        start = time.perf_counter()
        with _reported():
            outputs = engine.infer({**feed_dict, **narrow})
        self.inference_time = time.perf_counter() - start
        return {name: each.astype(FP32) if each.dtype == BF16 else each for name, each in outputs.items()}

    def deactivate_impl(self) -> None:
        self._opened[1].close()
        del self._opened


@contextmanager
def _reported() -> Iterator[None]:
    """Polygraphy shows a traceback for any error but its own."""
    try:
        yield
    except TrtampError as error:
        G_LOGGER.critical(printable(str(error)))
