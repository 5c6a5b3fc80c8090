"""TensorRT's calibration cache: a header, then `name: scale` lines with each scale as big-endian float32 in hex."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping

from trtamp.errors import InputError
from trtamp.numerics import scale_for

_ENTRY = re.compile(r"(.+):\s*([0-9a-fA-F]{8}|0)")


def is_cache(text: str) -> bool:
    return text.lstrip().startswith("TRT-")


def read_cache(text: str, origin: object) -> dict[str, float]:
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    scales: dict[str, float] = {}
    for number, line in lines[1:]:
        where = f"Line {number} of the calibration cache '{origin}'"
        if not (entry := _ENTRY.fullmatch(line)):
            raise InputError(f"{where} is not 'name: 8 hex digits': {line[:80]!r}. Repair it, or calibrate again.")
        name, (scale,) = entry[1].rstrip(), struct.unpack(">f", bytes.fromhex(entry[2].zfill(8)))
        if not (math.isfinite(scale) and scale >= 0):
            raise InputError(f"{where} gives {name!r} the scale {scale}. Remove that line, or calibrate again.")
        scale = scale or scale_for(0)
        if scales.setdefault(name, scale) != scale:
            raise InputError(f"{where} gives {name!r} a second, different scale. Remove one of the two lines.")
    if not scales:
        raise InputError(f"The calibration cache '{origin}' holds no scales. Calibrate again.")
    return scales


def write_cache(scales: Mapping[str, float], method: str) -> str:
    if broken := [name for name in scales if name != name.strip() or "\n" in name or "\r" in name]:
        raise InputError(f"A TensorRT cache cannot hold the tensor name {broken[0]!r}. Write the calibration as JSON.")
    algorithm = "MinMaxCalibration" if method == "max" else "EntropyCalibration2"
    lines = [
        f"TRT-100300-{algorithm}",
        *(f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items()),
    ]
    return "\n".join(lines) + "\n"
