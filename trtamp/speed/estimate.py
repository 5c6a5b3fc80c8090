"""Estimates a typed graph's latency beside FP16's, and says where the time goes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trtamp.artifacts.estimate import Estimate, KernelCost
from trtamp.artifacts.manifest import EngineInfo, GpuCheck
from trtamp.errors import listed
from trtamp.graph.concrete_shapes import ConcreteShapes
from trtamp.graph.model import Model
from trtamp.numerics import CALIBRATED
from trtamp.runtime.engine_layers import quantized_nodes
from trtamp.runtime.targets import TITLES
from trtamp.speed.formats import FP16_NODE, Formats, typed_formats
from trtamp.speed.gpus import GpuSpec
from trtamp.speed.habits import HABITS
from trtamp.speed.kernels import Kernel, Schedule, Unit, Work
from trtamp.speed.pricing import unquantized
from trtamp.speed.steps import Role
from trtamp.speed.timing_model import HIGH, LOW, kernel_ms, latency_ms, transfer_ms

_SLOWER = 0.99
_FAR_FROM_THE_LOG = 2.0


def estimate_of(
    typed: Model, shapes: ConcreteShapes, gpu: GpuSpec, backend: str, engine: EngineInfo | None = None
) -> Estimate:
    """`engine`'s list of layers corrects the types that the graph suggests."""
    schedule, formats = Schedule(typed, shapes, HABITS[backend]), typed_formats(typed)
    if engine and engine.backend == "rtx" and engine.layers:
        confirmed = quantized_nodes(engine.layers)
        layers = (step.node for each in schedule.kernels for step in each.steps if step.role in (Role.CONV, Role.GEMM))
        formats |= unquantized(
            formats, [name for name in layers if formats[name].multiplies_in in CALIBRATED and name not in confirmed]
        )
    work, halved = ([schedule.work(kernel, each) for kernel in schedule.kernels] for each in (formats, {}))
    own, half = ([latency_ms(each, gpu, fused=fused) for fused in (True, False)] for each in (work, halved))
    estimate = Estimate(
        gpu=gpu.name,
        backend=backend,
        shapes={each.name: shapes.of[each.name] for each in typed.inputs},
        latency_ms=(_rounded(LOW * own[0]), _rounded(HIGH * own[1])),
        fp16_latency_ms=(_rounded(LOW * half[0]), _rounded(HIGH * half[1])),
        speedup=_rounded(half[0] / own[0]),
        least_speedup=_rounded(min(half[1] / own[1], half[0] / own[0])),
        transfer_ms=_rounded(
            transfer_ms(
                [size * bits / 8 for size, bits in (*schedule.inputs.values(), *schedule.outputs.values())], gpu
            )
        ),
        launches=sum(each.launches for each in work),
        megabytes=_rounded(sum(each.bytes for each in work) / 1e6),
        layers=_costs(schedule, work, formats, gpu),
    )
    return estimate.replace(warnings=tuple(_warnings(estimate, schedule, work, formats, shapes, engine)))


def with_measurement(estimate: Estimate, check: GpuCheck | None) -> Estimate:
    if not (check and check.latency_ms):
        return estimate
    own, half = check.latency_ms, check.fp16_latency_ms
    estimate = estimate.replace(gpu=check.device, latency_ms=(own, own), measured=True)
    if not half:
        return estimate
    ratio = _rounded(half / own)
    return estimate.replace(fp16_latency_ms=(half, half), speedup=ratio, least_speedup=ratio, warnings=())


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _type_of(kernel: Kernel, formats: Formats) -> str:
    own = formats.get(kernel.steps[-1].node if kernel.first.op == "Input" else kernel.first.node, FP16_NODE)
    return own.multiplies_in if kernel.first.is_heavy and kernel.first.op != "ConvTranspose" else own.floats


def _costs(schedule: Schedule, work: Sequence[Work], formats: Formats, gpu: GpuSpec) -> tuple[KernelCost, ...]:
    plain = [
        each._replace(bytes=each.bytes - each.converted, launches=int(each.bytes > each.converted))
        if each.converted
        else each
        for each in work
    ]
    times, without = kernel_ms(work, gpu), kernel_ms(plain, gpu)
    costs = [
        KernelCost(
            name=kernel.first.node,
            op="Attention" if kernel.first.role is Role.ATTENTION else kernel.first.op,
            type=_type_of(kernel, formats),
            ms=_rounded(time),
            megabytes=_rounded(each.bytes / 1e6),
            boundary_ms=_rounded(time - least),
            nodes=tuple(step.node for step in kernel.steps),
        )
        for kernel, each, time, least in zip(schedule.kernels, work, times, without, strict=True)
        if each.launches
    ]
    return tuple(sorted(costs, key=lambda each: -each.ms))


def _warnings(
    estimate: Estimate,
    schedule: Schedule,
    work: Sequence[Work],
    formats: Formats,
    shapes: ConcreteShapes,
    engine: EngineInfo | None,
) -> Iterator[str]:
    narrow = [
        (kernel, each)
        for kernel, each in zip(schedule.kernels, work, strict=True)
        if _type_of(kernel, formats) in CALIBRATED
    ]
    padded = [
        kernel
        for kernel, each in narrow
        if each.unit == Unit.DEPTHWISE and schedule.habits.pads_groups and kernel.first.group_inputs % 4
    ]
    split = [kernel for kernel, each in narrow if kernel.first.role is Role.ATTENTION and each.launches > 1]
    if narrow and estimate.speedup < _SLOWER:
        times = f"{1 / estimate.speedup:.2f} times as long"
        yield f"This model is likely slower than FP16 on {TITLES[estimate.backend]}: it takes {times}."
    if padded:
        yield f"TensorRT-RTX pads {len(padded)} 8-bit depthwise Convs to four channels a group. Leave them in FP16."
    if split:
        yield f"{len(split)} attention blocks will not fuse in 8 bits at this length and head size. Leave them in FP16."
    if unknown := list(dict.fromkeys(shapes.guessed)):
        yield f"Sizes or repeats after {listed(unknown, 3)} depend on the data, so the estimate may be far off."
    built = sum(each.kind not in ("shape_call", "signal", "wait") for each in engine.layers) if engine else 0
    if built > _FAR_FROM_THE_LOG * (estimate.launches + sum(each.spilled > 0 for each in work)) + 10:
        yield f"The builder lists {built} kernels and the estimate {estimate.launches}, so it is likely too low."
