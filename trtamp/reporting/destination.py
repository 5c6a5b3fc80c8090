"""Decides whether a folder may be replaced by a result."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from trtamp.artifacts.manifest import MANIFEST, REPORT, Manifest
from trtamp.errors import InputError, listed
from trtamp.files import PathLike, writing


def check_destination(folder: PathLike, inputs: Iterable[Path]) -> None:
    """Refuse a folder whose replacement would lose anything of the user's."""
    path = Path(folder).resolve()
    with writing(folder):
        nearest = next(each for each in (path, *path.parents) if each.exists())
        if not nearest.is_dir():
            raise InputError(f"'{nearest}' is a file, and the output is a folder. Choose another with -o.")
        if not os.access(path.parent if nearest == path else nearest, os.W_OK):
            raise InputError(f"Cannot write '{folder}': permission denied. Choose another place.")
    if inside := [each for each in inputs if each.is_relative_to(path)]:
        raise InputError(
            f"Replacing '{folder}' would delete '{inside[0]}', an input of this run. Choose another with -o."
        )
    while nearest == path:
        with writing(folder):
            seen = path.stat()
            problem, now = _foreign_contents(path), path.stat()
        if not problem:
            return
        # If it has changed, another compile has just replaced it, so look again.
        if (seen.st_ino, seen.st_ctime_ns) == (now.st_ino, now.st_ctime_ns):
            raise InputError(f"'{folder}' {problem}")


def _foreign_contents(path: Path) -> str | None:
    if not (names := set(os.listdir(path))):
        return None
    try:
        ours = {*Manifest.load(path / MANIFEST).files, REPORT, MANIFEST}
    except InputError:
        return "is not empty, and trtamp did not write it. Choose another with -o."
    if foreign := sorted(names - ours):
        return f"holds {listed(foreign)}, which trtamp did not write. Move that away, or choose another -o."
    return None
