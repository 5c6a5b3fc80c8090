"""What the first bytes of an engine say of it. NVIDIA does not document them, so they only choose and explain."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from pathlib import Path

from trtamp.errors import InputError

_LAYOUT = struct.Struct("<4s12xQ4B")
_RTX = b"vtrt"


@dataclass(frozen=True)
class PlanHeader:
    backend: str
    version: str


def read_header(plan: bytes, path: Path) -> PlanHeader:
    if len(plan) < _LAYOUT.size or plan[1:4] != b"trt":
        raise InputError(f"'{path}' is not a TensorRT engine. {_what_it_is(plan, path)}")
    magic, size, *version = _LAYOUT.unpack_from(plan)
    if magic == _RTX and len(plan) < size:
        raise InputError(f"'{path}' is truncated: it has {len(plan):,} bytes of {size:,}. Copy or build it again.")
    return PlanHeader("rtx" if magic == _RTX else "tensorrt", ".".join(map(str, version)))


def _what_it_is(plan: bytes, path: Path) -> str:
    if path.suffix.lower() == ".onnx":
        return "Make one with `trtamp compile`, or run the file on the CPU with --simulate (simulate=True in Python)."
    if plan.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: run `git lfs pull`."
    start = 4 + int.from_bytes(plan[:4], "little")
    if plan[start + 1 : start + 4] == b"trt":
        return f"It has one after {start} bytes of metadata, as Ultralytics writes it: remove those."
    return "Give an output folder of trtamp, or a file that trtexec saved."
