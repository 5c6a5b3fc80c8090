"""Lazy loaders in Polygraphy's manner: nothing happens until one is called or iterated."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from polygraphy.backend.base import BaseLoader

from trtamp.api.compile import compile
from trtamp.data.batch_layout import Feed
from trtamp.data.samples import Data
from trtamp.files import PathLike
from trtamp.graph.load import ModelSource, load_model
from trtamp.options import DataOptions
from trtamp.reporting.result import Result
from trtamp.verification.input_probe import InputProbe


class CompiledModel(BaseLoader):
    """Compiles when it is called. `model` may be another loader, and `options` are those of `trtamp.compile`."""

    def __init__(self, model: Any, **options: Any) -> None:
        self._model, self._options = model, options

    def call_impl(self) -> Result:
        return compile(self._model() if callable(self._model) else self._model, **self._options)


class DataFromFiles:
    """Anything that `--data` takes, as a data loader for `Comparator.run`."""

    def __init__(
        self,
        model: ModelSource,
        data: Data,
        *,
        samples: int | None = None,
        preprocess: str | None = None,
        tokenizer: PathLike | None = None,
    ) -> None:
        self._model, self._data, self._limit, self._decoding = (
            model,
            data,
            samples,
            DataOptions(preprocess=preprocess, tokenizer=tokenizer),
        )

    def __iter__(self) -> Iterator[Feed]:
        inputs = InputProbe(load_model(self._model), self._decoding)
        return (batch.feed for batch in inputs.read(self._data, self._limit))
