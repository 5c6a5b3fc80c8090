"""Turns a kernel's work into time: a roofline with a launch cost, a cache and a GPU that small work cannot fill."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from trtamp.speed.gpus import GpuSpec
from trtamp.speed.kernels import Unit, Work


class Constants(NamedTuple):
    """`scripts/benchmarks/fit_timing_model.py` fits them to published timings, starting from these."""

    call_us: float = 30.0
    launch_us: float = 3.0
    """On Ampere."""
    gemm_share: float = 0.8
    """Of the tensor cores' peak."""
    conv_share: float = 0.6
    eight_bit_share: float = 0.85
    """Times the two above."""
    fp32_share: float = 0.7
    depthwise_share: float = 0.2
    idle_outputs: float = 4000.0
    """With this many outputs for each SM, a layer reaches half its rate."""
    memory_share: float = 0.8
    cache_gain: float = 2.0
    """How much faster a kernel moves data that fit in the L2 cache."""
    tflops_per_watt: float = 0.8
    """In FP16 on Ampere: what the power limit sustains."""
    generation_gain: float = 1.3
    """In `tflops_per_watt`, for each later generation."""
    score_flops: float = 10.0
    overlap: float = 2.0
    """Arithmetic and memory time add as a norm of this order."""
    conv_overlap: float = 2.0
    launch_gain: float = 1.1
    """How much faster each later generation starts a kernel."""


FITTED = Constants(
    call_us=106.0,
    launch_us=5.92,
    gemm_share=1.0,
    conv_share=0.973,
    eight_bit_share=1.0,
    fp32_share=1.0,
    depthwise_share=0.17,
    idle_outputs=1070.0,
    memory_share=0.629,
    cache_gain=5.68,
    tflops_per_watt=0.96,
    generation_gain=1.61,
    score_flops=11.1,
    overlap=1.09,
    conv_overlap=1.79,
    launch_gain=1.98,
)
LOW, HIGH = 0.69, 1.47
"""Four in five published timings lie between these multiples of the estimate, on a GPU left out of the fit."""
_LINK_SHARE = 0.75
_COPY_US = 10.0
_GENERATIONS = {70: -1.5, 75: -1, 80: 0, 89: 1, 100: 1.5}


def kernel_ms(
    work: Sequence[Work] | np.ndarray, gpu: GpuSpec, fit: Constants = FITTED, fused: bool = True
) -> np.ndarray:
    """For each kernel. Without `fused`, epilogues that are in doubt run apart."""
    launches, moved, macs, units, outputs, is_conv, scores, pointwise, spilled, _ = (
        np.asarray(work, float).reshape(-1, len(Work._fields)).T
    )
    rate = _tflops(gpu, fit)[units.astype(int)] * np.where(is_conv, fit.conv_share, fit.gemm_share)
    filled = (outputs + 1) / (outputs + 1 + fit.idle_outputs * gpu.sms)
    # A layer with few outputs splits its sums, so it is never as idle as they alone suggest.
    arithmetic = (2 * macs / (rate * np.sqrt(filled)) + (fit.score_flops * scores + pointwise) / gpu.fp32_tflops) / 1e9

    def memory(count: np.ndarray) -> np.ndarray:
        cached = 1 / (1 + count / (gpu.l2_mb * 1e6))
        return count * (1 - cached + cached / fit.cache_gain) / (gpu.memory_gbs * fit.memory_share * 1e6)

    order, launch = (
        np.where(is_conv, fit.conv_overlap, fit.overlap),
        fit.launch_us / 1e3 / fit.launch_gain ** _generation(gpu),
    )
    total = launches * launch + (arithmetic**order + memory(moved) ** order) ** (1 / order)
    return total if fused else total + (spilled > 0) * launch + memory(spilled)


def latency_ms(work: Sequence[Work] | np.ndarray, gpu: GpuSpec, fit: Constants = FITTED, fused: bool = True) -> float:
    return fit.call_us / 1e3 + float(kernel_ms(work, gpu, fit, fused).sum())


def transfer_ms(sizes: Collection[float], gpu: GpuSpec) -> float:
    """To copy arrays of these many bytes from or to pinned memory, one after another."""
    rate = gpu.link_gbs * _LINK_SHARE or gpu.memory_gbs / 4
    return len(sizes) * _COPY_US / 1e3 + sum(sizes) / (rate * 1e6)


@lru_cache(maxsize=64)
def _tflops(gpu: GpuSpec, fit: Constants) -> np.ndarray:
    """By `Unit`."""
    sustained = gpu.watts * fit.tflops_per_watt * fit.generation_gain ** _generation(gpu)
    clock = (1 + (gpu.fp16_tflops / sustained) ** 2) ** -0.5
    rates = {
        Unit.FP32: gpu.fp32_tflops * fit.fp32_share,
        Unit.FP16: gpu.fp16_tflops,
        Unit.FP16_WITH_FP32_SUMS: gpu.fp16_fp32acc_tflops,
        Unit.INT8: gpu.int8_tops * fit.eight_bit_share,
        Unit.FP8: gpu.fp8_tflops * fit.eight_bit_share,
        Unit.FP4: gpu.fp4_tflops * fit.eight_bit_share,
        Unit.DEPTHWISE: gpu.fp32_tflops * fit.depthwise_share,
    }
    return clock * np.array([1.0, *(rates[each] or gpu.fp16_tflops for each in Unit)])


def _generation(gpu: GpuSpec) -> float:
    return _GENERATIONS[max((each for each in _GENERATIONS if each <= gpu.capability), default=70)]
