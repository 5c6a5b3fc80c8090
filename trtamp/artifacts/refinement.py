"""What refinement found besides its weight edits. The report shows it, and a later compile can take it up."""

from __future__ import annotations

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from trtamp.artifacts.document import Document, Record
from trtamp.artifacts.plan import Scale

OCTAVES, BINS = 12, 48


class Sketch(Record):
    """A tensor's magnitudes in equal bins of their logarithm, over the octaves below its peak."""

    peak: Scale
    counts: Annotated[tuple[int, ...], Field(min_length=BINS, max_length=BINS)]

    @classmethod
    def of(cls, magnitudes: np.ndarray, counts: np.ndarray) -> Sketch:
        filled = (counts > 0) & (magnitudes > 0)
        magnitudes, counts = magnitudes[filled], counts[filled]
        peak = float(magnitudes.max(initial=0)) or 1.0
        bins, _ = np.histogram(np.log2(magnitudes / peak), BINS, (-OCTAVES, 0), weights=counts)
        return cls(peak=peak, counts=tuple(bins.astype(np.int64).tolist()))


class RefinementFindings(Document):
    kind: ClassVar[str] = "refinement"

    thresholds: dict[str, Scale]
    """By tensor, after its factors."""
    noise: dict[str, float]
    """By layer: the error in its output, as a share of the signal."""
    balanced: dict[str, Sketch]
    """The tensors whose channels were rescaled, and which the calibration's histograms no longer describe."""
