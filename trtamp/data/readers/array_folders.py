"""Folders of arrays: .npy and .npz files, ONNX test data sets, and Polygraphy's saved inputs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from trtamp.data.catalog import LABEL_NAMES, Contents
from trtamp.data.readers.iterables import Arrays, Collected
from trtamp.data.readers.listing import Listing, folder_of, stem_of, suffix_of
from trtamp.data.readers.polygraphy_json import read_saved_inputs
from trtamp.data.spool import Spool
from trtamp.errors import InputError, listed
from trtamp.files import reading
from trtamp.graph.external_data import WeightReader
from trtamp.graph.model import Variable
from trtamp.lazy_arrays import StoredArray, open_arrays

_TEST_INPUT = re.compile(r"input_\d+")


def read_array_files(listing: Listing, inputs: Sequence[Variable]) -> Contents:
    """Only their headers are read here."""
    collected, names = Collected(inputs), []
    for name, arrays in _array_parts(listing, inputs):
        collected.add(arrays, f"The data '{listing.root / name}'", one_feed=True)
        names.append(name)
    tables, catalog = collected.contents(names)
    classes = {"folders": list(map(folder_of, names)), **catalog.classes} if catalog.files else catalog.classes
    return Contents(tables, replace(catalog, classes=classes, unordered=listing.unordered))


def read_test_sets(listing: Listing, inputs: Sequence[Variable]) -> Contents:
    """Each folder has input_0.pb and so on, which are matched by name if they have the model's, and else in order."""
    collected, spool, names = Collected(inputs), Spool(), [each.name for each in inputs]
    sets = _by_folder([name for name in listing.names if _TEST_INPUT.fullmatch(stem_of(name))])
    for folder, files in sets.items():
        tensors = [_tensor(listing.root / name) for name in files]
        arrays = dict(tensors)
        if not arrays.keys() >= set(names):
            if len(files) != len(names):
                raise InputError(
                    f"'{listing.root / folder}' has {len(files)} inputs, and the model has {listed(names)}."
                )
            arrays = dict(zip(names, (array for _, array in tensors), strict=True))
        collected.add(arrays, f"The data '{listing.root / folder}'", True, spool)
    return collected.contents([folder or listing.root.name for folder in sets])


def read_saved_feeds(listing: Listing, inputs: Sequence[Variable]) -> Contents:
    collected, spool, names = Collected(inputs), Spool(), []
    for name in listing.names:
        feeds = read_saved_inputs(listing.root / name)
        for index, feed in enumerate(feeds):
            names.append(f"{name}, iteration {index}" if len(feeds) > 1 else name)
            collected.add(feed, f"Iteration {index} of '{listing.root / name}'", True, spool)
    return collected.contents(names)


def _array_parts(listing: Listing, inputs: Sequence[Variable]) -> Iterator[tuple[str, Arrays]]:
    """A file is one part. So is a folder whose .npy files are named after the inputs."""
    wanted = {each.name for each in inputs}
    for folder, files in _by_folder(listing.names).items():
        singles = {stem_of(name): name for name in files if suffix_of(name) == ".npy"}
        if wanted <= singles.keys():
            opened = {
                stem: open_arrays(listing.root / singles[stem]) for stem in singles.keys() & {*wanted, *LABEL_NAMES}
            }
            yield (
                folder or listing.root.name,
                {key: each for key, each in opened.items() if isinstance(each, StoredArray)},
            )
        else:
            yield from ((name, open_arrays(listing.root / name)) for name in files if stem_of(name) != "labels")


def _by_folder(names: Sequence[str]) -> dict[str, list[str]]:
    folders: dict[str, list[str]] = {}
    for name in names:
        folders.setdefault(folder_of(name), []).append(name)
    return folders


def _tensor(path: Path) -> tuple[str, np.ndarray]:
    try:
        with reading(path, "data"):
            tensor = onnx.TensorProto.FromString(path.read_bytes())
        return tensor.name, WeightReader(path.parent).array(tensor)
    except (DecodeError, InputError) as error:
        raise InputError(
            f"'{path}' cannot be read as a whole ONNX tensor. Check the file, or save it again."
        ) from error
