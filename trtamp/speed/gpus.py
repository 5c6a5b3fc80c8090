"""The peaks of NVIDIA's GPUs, from their data sheets. They are dense, and for the boost clock."""

from __future__ import annotations

import csv
from collections.abc import Iterable
from functools import cache
from importlib import resources
from typing import NamedTuple, get_type_hints

from trtamp.numerics import FORMATS, Precision
from trtamp.options import BuildOptions
from trtamp.runtime.products import capability_of, plain_name
from trtamp.runtime.targets import Target, gpu_entries, likely_backend, parse_gpus

_USUAL = {70: "v100", 72: "xavier", 75: "t4", 80: "a100", 86: "rtx3090", 87: "orin", 89: "rtx4090", 90: "h100"}
_USUAL |= {100: "b200", 110: "thor", 120: "rtx5090", 121: "gb10"}
_DEFAULT = 89
_SAME = {
    "agxorin": "orin",
    "orinagx": "orin",
    "agxthor": "thor",
    "agxxavier": "xavier",
    "dgxspark": "gb10",
    "spark": "gb10",
}


class GpuSpec(NamedTuple):
    name: str
    capability: int
    sms: int
    fp32_tflops: float
    """Without tensor cores."""
    fp16_tflops: float
    fp16_fp32acc_tflops: float
    int8_tops: float
    fp8_tflops: float
    fp4_tflops: float
    memory_gbs: float
    l2_mb: float
    link_gbs: float
    """To the host, one way. 0 where the memory is shared."""
    watts: float


@cache
def gpu_table() -> dict[str, GpuSpec]:
    rows = csv.DictReader(resources.files(__package__).joinpath("gpus.csv").read_text("utf-8").splitlines())
    kinds = get_type_hints(GpuSpec)
    return {row["name"]: GpuSpec(**{key: kinds[key](text) for key, text in row.items()}) for row in rows}


def gpu_spec(gpu: str | int | Iterable[str] | None, types: Iterable[Precision] = ()) -> GpuSpec:
    """For `--gpu`'s first entry. A capability, or a product that the table lacks, gets a usual GPU of its kind.

    With no entry, it is a usual one that has these types.
    """
    if not (entries := gpu_entries(gpu)):
        return gpu_table()[_USUAL[max([_DEFAULT, *(FORMATS[each].capability for each in types)])]]
    (capability,), name = parse_gpus(entries[0]), plain_name(entries[0])
    name = _SAME.get(name, name)
    alike = [each for each in gpu_table().values() if each.capability == capability and name.startswith(each.name)]
    nearest = max((each for each in _USUAL if each <= capability), default=min(_USUAL))
    return max(alike, key=lambda each: len(each.name), default=gpu_table()[_USUAL[nearest]])


def estimated_for(options: BuildOptions, target: Target | None, types: Iterable[Precision] = ()) -> tuple[GpuSpec, str]:
    """The GPU that was named, or else the one that is here, and the backend."""
    gpu: str | int | Iterable[str] | None = options.gpu
    if not gpu and target and target.present:
        gpu = target.present_name if capability_of(target.present_name or "") == target.present else target.present
    return gpu_spec(gpu, types), target.backend if target else likely_backend(options.backend, parse_gpus(options.gpu))
