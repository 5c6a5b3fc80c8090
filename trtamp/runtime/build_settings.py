"""The builder's options besides shapes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from trtamp.errors import InputError
from trtamp.options import BuildOptions

_WORKSPACES = range(2**20, 2**48)


@dataclass(frozen=True)
class BuildSettings:
    workspace: int | None = None
    """In bytes."""
    timing_cache: Path | None = None
    version_compatible: bool = False
    hardware_compatible: bool = False

    @classmethod
    def of(cls, options: BuildOptions) -> BuildSettings:
        cache = None if options.timing_cache is None else Path(options.timing_cache)
        return cls(_bytes(options.workspace), cache, options.version_compatible, options.hardware_compatible)


def _bytes(size: int | str | None) -> int | None:
    if size is None:
        return None
    try:
        count = int(TypeAdapter(ByteSize).validate_python(size))
    except (ValidationError, OverflowError):
        count = 0
    if count not in _WORKSPACES or "," in str(size):
        raise InputError(f"Cannot use the workspace {size!r}. Give at least 1MiB, with its unit, as in 512MiB or 4GiB.")
    return count
