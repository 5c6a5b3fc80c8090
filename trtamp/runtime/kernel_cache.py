"""Keeps the kernels that TensorRT-RTX compiles when it loads an engine. A cache that fails only costs time."""

from __future__ import annotations

import contextlib
from pathlib import Path

from platformdirs import user_cache_path

from trtamp.errors import TrtampError
from trtamp.files import replacing

MOST_ENGINES = 64
_HEADER = b"trtamp.kernels 1\n"


def cache_path(digest: str, capability: int) -> Path:
    return user_cache_path("trtamp") / "kernels" / f"{digest[:32]}-sm{capability}.cache"


def read_kernels(path: Path) -> bytes:
    """TensorRT-RTX itself refuses kernels that are damaged, or from another version, GPU or driver."""
    with contextlib.suppress(OSError):
        if (stored := path.read_bytes()).startswith(_HEADER):
            return stored[len(_HEADER) :]
    return b""


def write_kernels(path: Path, kernels: bytes) -> None:
    with contextlib.suppress(OSError, TrtampError):
        with replacing(path) as draft:
            draft.write_bytes(_HEADER + kernels)
        for old in sorted(path.parent.glob("*.cache"), key=lambda each: each.stat().st_mtime)[:-MOST_ENGINES]:
            old.unlink()
