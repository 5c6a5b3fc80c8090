"""Looks at the start of some data before it is known what inputs it is for."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trtamp.data.readers.detect import ARRAYS, SCRIPT, is_text
from trtamp.data.readers.listing import Listing, folder_of, stem_of, suffix_of
from trtamp.data.readers.polygraphy_json import DEFAULT_FUNCTION, script_data
from trtamp.lazy_arrays import open_arrays


class First(NamedTuple):
    item: Any
    is_whole: bool
    """Whether it is all of the data, and not one batch or one sample."""


def first_item(data: Any, names: Collection[str]) -> tuple[First | None, Any]:
    """None unless the data is arrays. Also returns data that still has that item. The inputs are among `names`."""
    if isinstance(data, str | os.PathLike):
        if os.path.isdir(data):
            return _first_file(Listing.of_folder(Path(data)), names), data
        if script := SCRIPT.fullmatch(os.fspath(data)):
            with script_data(Path(script[1]), script[2] or DEFAULT_FUNCTION) as loaded:
                return first_item(loaded, names)[0], data
        return First(open_arrays(Path(data)), True) if suffix_of(os.fspath(data)) in ARRAYS else None, data
    if isinstance(data, Mapping) or hasattr(data, "__array__"):
        return First(data, True), data
    if is_text(data):
        files = [Path(each).as_posix() for each in data if isinstance(each, str | os.PathLike) and os.path.isfile(each)]
        return _first_file(Listing(Path(), files), names), data
    if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        return None, data
    start = list(itertools.islice(data, 1))
    return First(start[0], False) if start else None, itertools.chain(start, data) if isinstance(
        data, Iterator
    ) else data


def _first_file(listing: Listing, names: Collection[str]) -> First | None:
    if not (files := [name for name in listing.only(ARRAYS).names if stem_of(name) != "labels"]):
        return None
    beside = (name for name in files if folder_of(name) == folder_of(files[0]) and suffix_of(name) == ".npy")
    named = {stem_of(name): open_arrays(listing.root / name) for name in beside if stem_of(name) in names}
    return First(named or open_arrays(listing.root / files[0]), False)
