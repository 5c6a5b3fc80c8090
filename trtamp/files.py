"""Reading and writing files so that a failure is explained and loses nothing."""

from __future__ import annotations

import ctypes
import errno
import glob
import hashlib
import os
import secrets
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trtamp.errors import InputError, MachineError, escaped

PathLike = str | os.PathLike[str]

HUB = "hf://"

_ABANDONED_AFTER = 24 * 3600


@contextmanager
def reading(path: PathLike, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read the {what} '{path}': {error.strerror or error}. Check the path.") from error


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # NumPy reports a short write with no error number.
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None):
            raise MachineError(
                f"There is no room to write '{path}': {error.strerror or error}. Free some disk space, or choose "
                "another place (TMPDIR holds the working files). Earlier output is untouched."
            ) from error
        raise InputError(f"Cannot write '{path}': {error.strerror}. Choose another place.") from error


def read_text(path: PathLike, what: str) -> str:
    with reading(path, what):
        try:
            return Path(path).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"The {what} '{path}' is not UTF-8 text. Check the path, or save it as UTF-8.") from error


def native_path(path: PathLike) -> str:
    """For TensorRT and ONNX Runtime, which take only UTF-8."""
    if escaped(place := os.path.abspath(path)) != place:
        raise InputError(
            f"The path '{escaped(place)}' is not UTF-8, so TensorRT and ONNX Runtime cannot open it. Rename it, or if "
            "it is a working file, set TMPDIR to another folder."
        )
    return place


def digest_of(path: PathLike) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Scratch:
    """A private folder that lasts as long as this object."""

    def __init__(self) -> None:
        with writing("a temporary folder"):
            self.path = Path(tempfile.mkdtemp(prefix="trtamp-"))
        weakref.finalize(self, _remove, self.path)


@contextmanager
def replacing(target: PathLike) -> Iterator[Path]:
    """Give a path to make a file or folder at. It takes the place of `target` only once it is whole."""
    place = Path(target).resolve()
    stem = f".{place.name[:100]}."
    draft = place.with_name(f"{stem}{secrets.token_hex(4)}.tmp")
    with writing(target):
        place.parent.mkdir(parents=True, exist_ok=True)
        for abandoned in place.parent.glob(f"{glob.escape(stem)}{'[0-9a-f]' * 8}.tmp"):  # by a run that was killed
            with suppress(OSError):
                if time.time() - abandoned.stat().st_mtime > _ABANDONED_AFTER:
                    _remove(abandoned)
        try:
            yield draft
            try:
                draft.replace(place)
            except OSError:
                if not (draft.is_dir() and place.is_dir()):
                    raise
                _swap(draft, place)
        finally:
            _remove(draft)


def _swap(first: Path, second: Path) -> None:
    """Exchange two folders; in one step where the system can, so that a reader never finds neither."""
    current_folder, exchange = -100, 2
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if rename and rename(current_folder, os.fsencode(first), current_folder, os.fsencode(second), exchange) == 0:
        return
    aside = first.with_suffix(".old")
    second.rename(aside)
    try:
        first.rename(second)
    except BaseException:
        aside.rename(second)
        raise
    aside.rename(first)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def input_files(*sources: object) -> tuple[Path, ...]:
    paths = [each for each in sources if isinstance(each, str | os.PathLike) and not str(each).startswith(HUB)]
    return tuple(Path(each).resolve() for each in paths)


def files_read(model: object, options: object) -> tuple[Path, ...]:
    """The inputs of a run, which its output must not replace."""
    names = ("data", "eval_data", "labels", "eval_labels")
    libraries = (each for name in ("ort_libraries", "plugin_libraries") for each in getattr(options, name, ()))
    return input_files(model, *(getattr(options, name, None) for name in names), *libraries)
