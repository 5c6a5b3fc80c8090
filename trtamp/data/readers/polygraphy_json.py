"""Polygraphy's saved inputs and outputs, and its data-loader scripts.

Its own decoder hands PyTorch tensors to `torch.load`, so the JSON is decoded here, and only NumPy arrays are taken.
"""

from __future__ import annotations

import base64
import io
import json
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from trtamp.data.batch_layout import Feed
from trtamp.data.readers.listing import Listing
from trtamp.errors import InputError, TrtampError, one_line
from trtamp.files import PathLike, read_text
from trtamp.lazy_arrays import Header

DEFAULT_FUNCTION = "load_data"

_CLASS, _OLD_CLASS = "polygraphy_class", "__polygraphy_encoded_"


def read_saved_inputs(path: Path) -> list[Feed]:
    """The feeds in a file that `polygraphy run --save-inputs` wrote."""
    saved = _load(path, "saved inputs")
    feeds = saved if isinstance(saved, list) else [saved]
    if not all(map(_is_feed, feeds)):
        raise InputError(f"'{path}' is not what Polygraphy's --save-inputs writes. If it holds text, add --tokenizer.")
    return feeds


def read_saved_outputs(path: PathLike) -> dict[str, list[Feed]]:
    """From the file or folder that `polygraphy run --save-outputs` wrote: each runner's outputs for each iteration."""
    path = Path(path)
    files = [path / name for name in Listing.of_folder(path).only({".json"}).names] if path.is_dir() else [path]
    runners: dict[str, list[Feed]] = {}
    try:
        for file in files:
            for runner, iterations in _load(file, "saved outputs")["lst"]:
                runners.setdefault(runner, []).extend(each["outputs"] for each in iterations)
    except TrtampError:
        raise
    except (LookupError, TypeError, ValueError):
        runners = {}
    if not runners or not all(_is_feed(each) for outputs in runners.values() for each in outputs):
        raise InputError(f"'{path}' is not what Polygraphy's --save-outputs writes. Check the path.")
    return runners


@contextmanager
def script_data(path: Path, function: str) -> Iterator[Any]:
    """What the user's function returns. Read it inside the block: a generator runs only then."""
    read_text(path, "data-loader script")
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # as when it is run by itself, it may import its neighbours
    try:
        with redirect_stdout(sys.stderr):  # standard output may be JSON
            load = runpy.run_path(str(path)).get(function)
            if not callable(load):
                raise InputError(
                    f"'{path}' has no function {function!r}. Name one, as in {path.name}:{DEFAULT_FUNCTION}."
                )
            yield load()
    except (TrtampError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        raise InputError(
            f"The script '{path}' fails{f' on line {lines[-1]}' if lines else ''}: {type(error).__name__}: "
            f"{one_line(error)}. Correct it."
        ) from error
    finally:
        if folder in sys.path:
            sys.path.remove(folder)


def _is_feed(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(each, np.ndarray) for each in value.values())


def _load(path: Path, what: str) -> Any:
    text = read_text(path, what)
    try:
        return json.loads(text, object_hook=lambda fields: _decoded(fields, path))
    except TrtampError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(
            f"'{path}' is not JSON from Polygraphy: {one_line(error, 160)}. Save it again, or add --tokenizer if it "
            "holds text."
        ) from error


def _decoded(fields: dict[str, Any], path: Path) -> Any:
    old = next((key.removeprefix(_OLD_CLASS) for key in fields if key.startswith(_OLD_CLASS)), None)
    kind = str(fields.get(_CLASS, old))
    if kind == "Tensor":
        raise InputError(
            f"'{path}' holds PyTorch tensors, which are pickles, and trtamp never loads those. Save NumPy arrays: call "
            ".cpu().numpy() in the data loader."
        )
    if kind == "ndarray":
        data = base64.b64decode(fields["array"], validate=True)
        stream = io.BytesIO(data)
        header = Header.read(stream, len(data), path)
        return header.values(stream, header.shape)
    return fields["values"] if kind in ("LazyArray", "LazyNumpyArray") else fields
