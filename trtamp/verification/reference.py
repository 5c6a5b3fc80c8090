"""FP32's outputs on a set of samples."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from trtamp.data.samples import Batch, Samples
from trtamp.data.spool import Spool
from trtamp.errors import InputError
from trtamp.graph.model import Model
from trtamp.graph.pipeline_stamp import with_inner_scores
from trtamp.progress import Progress
from trtamp.verification.chunks import Outputs
from trtamp.verification.simulator import SimulatorRunner, as_array

MOST_SURVEYED_BYTES = 2**31
"""Outputs of up to this size are always kept, and help to choose the metrics."""
_MOST_RECORDED_BYTES = 2**32


class Recording:
    """Outputs that calibration's pass gives for free. It gives up on more than the disk should hold."""

    def __init__(self, samples: int) -> None:
        self.spool: Spool | None = Spool()
        self._samples, self._seen = samples, 0
        spare = shutil.disk_usage(tempfile.gettempdir()).free // 8
        self._limit = max(MOST_SURVEYED_BYTES, min(spare, _MOST_RECORDED_BYTES))

    def add(self, outputs: Mapping[str, Any], samples: int) -> None:
        if self.spool is not None:
            self.spool.append({name: as_array(each) for name, each in outputs.items()})
            self._seen += samples
            expected = self.spool.nbytes * max(self._samples / self._seen, 1)
            if expected > self._limit and self.spool.nbytes > self._limit / 8:
                self.spool = None


class Reference:
    """Iterating gives each batch and its outputs: from the disk, or by running the source again."""

    def __init__(self, source: Model, samples: Samples, progress: Progress, spool: Spool | None = None) -> None:
        self.source, self.samples, self.progress, self.spool = source, samples, progress, spool

    @classmethod
    def kept(
        cls, source: Model, samples: Samples, progress: Progress, given: Iterable[Outputs] | None = None
    ) -> Reference:
        """`given` holds outputs for each batch that stand in for the source's own."""
        spool = Spool()
        for _, outputs in cls(source, samples, progress) if given is None else zip(samples, given, strict=True):
            spool.append(outputs)
        return cls(source, samples, progress, spool)

    @property
    def nbytes(self) -> int:
        return self.spool.nbytes if self.spool else 0

    @property
    def is_surveyed(self) -> bool:
        """Whether it is small enough to read several times. That does not vary with the disk's free space."""
        return self.spool is not None and self.nbytes <= MOST_SURVEYED_BYTES

    def __iter__(self) -> Iterator[tuple[Batch, Outputs]]:
        if self.spool is not None:
            yield from zip(self.samples, self.spool, strict=True)
            return
        with SimulatorRunner(with_inner_scores(self.source), self.samples.calls, rounding=False) as runner:
            yield from runner.run_all(self.samples, self.progress, "reference")

    def outputs(self) -> Iterable[Outputs]:
        """Those of each batch, with no need to read its inputs."""
        return (outputs for _, outputs in self) if self.spool is None else self.spool

    def require_numbers(self) -> None:
        for batch, outputs in self:
            for name in (name for name, each in outputs.items() if each.dtype.kind == "f" and np.isnan(each).any()):
                raise InputError(
                    f"The FP32 model itself gives NaN in {name!r} for the batch that starts at sample "
                    f"{batch.positions[0]}, so there is nothing to compare with. Check that batch and the model."
                )
