"""Class labels, one for each sample of the data that verifies."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from trtamp.data.arrays import StoredArray, open_arrays
from trtamp.data.samples import Samples
from trtamp.errors import InputError


def read_labels(source: Any, samples: Samples, may_be_longer: bool) -> np.ndarray | None:
    """From a .npy file or anything that NumPy reads as an array."""
    if source is None:
        return None
    if isinstance(source, str | os.PathLike):
        stored = open_arrays(Path(source))
        source = stored.whole() if isinstance(stored, StoredArray) else [each.whole() for each in stored.values()][:1]
    labels = np.asarray(source).squeeze()
    if labels.dtype.kind not in "iu" or labels.ndim > 1:
        raise InputError(f"The labels are {labels.dtype} {list(labels.shape)}. Give one integer class for each sample.")
    total = int(samples.sizes.sum())
    if labels.size <= total - samples.sizes[-1] or (labels.size > total and not may_be_longer):
        raise InputError(
            f"There are {labels.size} labels for {total} samples. Labels belong to --eval-data if that is given, "
            "and otherwise to --data."
        )
    return np.atleast_1d(labels)
