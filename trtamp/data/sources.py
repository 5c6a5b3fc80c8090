"""Tells what kind of data the user gave, and hands it to its reader."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtamp.data.arrays import open_arrays
from trtamp.data.catalog import Contents
from trtamp.data.decoding import Decoding
from trtamp.data.feeds import as_arrays, read_arrays, read_feeds
from trtamp.graph.model import Variable


def open_data(data: Any, inputs: Sequence[Variable], limit: int | None, decoding: Decoding) -> Contents:
    if isinstance(data, str | os.PathLike):
        return read_arrays(open_arrays(Path(data)), inputs, f"The data '{data}'")
    if isinstance(data, Mapping) or hasattr(data, "__array__"):
        return read_arrays(as_arrays(data, inputs), inputs, "The data")
    return read_feeds(data, inputs, limit)
