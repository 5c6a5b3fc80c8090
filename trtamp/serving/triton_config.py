"""Writes Triton's config.pbtxt from an engine's inputs, outputs and profiles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from trtamp.artifacts.shapes import Profile
from trtamp.data.batch_layout import batched_inputs
from trtamp.errors import InputError
from trtamp.serving.batching import batch_range, variables
from trtamp.serving.io_spec import IoSpec, TensorSpec

_TYPES = {
    **{name: name.upper() for name in ("bool", "int8", "int16", "int32", "int64")},
    **{name: name.upper() for name in ("uint8", "uint16", "uint32", "uint64")},
    **{"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64"},
}
_NOT_IN_PYTHON = {"bfloat16"}
_NOT_IN_TENSORRT = {"int16", "uint16", "uint32", "uint64", "float64"}


@dataclass(frozen=True)
class TritonModel:
    name: str
    io_spec: IoSpec
    backend: str
    """tensorrt or python."""
    simulate: bool
    instances: int
    max_batch: int
    queue_delay_us: int
    warm_up: bool


def needs_python(io_spec: IoSpec) -> str | None:
    """What keeps an engine from Triton's TensorRT backend."""
    for name, spec in (*io_spec.inputs.items(), *io_spec.outputs.items()):
        if spec.shape == () or spec.dtype.name in _NOT_IN_TENSORRT:
            return f"Triton's TensorRT backend cannot pass {name!r}, which is {spec}"
    return None


def largest_batch(io_spec: IoSpec) -> tuple[int, str | None]:
    """The most samples that Triton may join, or 0 and the reason."""
    batched = batched_inputs(variables(io_spec.inputs))
    if fixed := [name for name in io_spec.inputs if name not in batched]:
        return 0, f"the input {fixed[0]!r} has no free batch axis"
    if fixed := [name for name, spec in io_spec.outputs.items() if not spec.shape or isinstance(spec.shape[0], int)]:
        return 0, f"the output {fixed[0]!r} has no free batch axis"
    ranges = [batch_range(profile, batched) for profile in io_spec.profiles]
    if not (ranges and all(ranges)):
        return 0, "no profile gives the range of batch sizes"
    most = max(each[-1] for each in ranges)
    # Triton joins any requests of one shape, so every shape that is taken must be taken at every batch size.
    for profile in io_spec.profiles:
        reach = 0
        wider = (sizes for other, sizes in zip(io_spec.profiles, ranges, strict=True) if _covers(other, profile))
        for sizes in sorted(wider, key=lambda each: each.start):
            reach = max(reach, sizes[-1]) if sizes.start <= reach + 1 else reach
        if reach < most:
            return 0, f"the profiles do not take every batch size from 1 to {most} for every shape"
    return (most, None) if most > 1 else (0, "it takes no batch above one")


def config_text(model: TritonModel) -> str:
    io_spec = model.io_spec
    lines = [f"name: {_quoted(model.name)}", f'backend: "{model.backend}"', f"max_batch_size: {model.max_batch}"]
    for side, specs in (("input", io_spec.inputs), ("output", io_spec.outputs)):
        lines += [f"{side} {{ {_tensor(model, name, spec)} }}" for name, spec in specs.items()]
    if model.max_batch:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {model.queue_delay_us} }}")
    group = f"kind: {'KIND_CPU' if model.simulate else 'KIND_GPU'} count: {model.instances}"
    if model.backend == "tensorrt" and io_spec.profiles:
        group += f" profile: [{', '.join(_quoted(str(index)) for index in range(len(io_spec.profiles)))}]"
    lines.append(f"instance_group {{ {group} }}")
    if model.backend == "python":
        lines.append(f'parameters {{ key: "simulate" value {{ string_value: "{str(model.simulate).lower()}" }} }}')
    if model.warm_up:
        lines += _warm_ups(model)
    return "\n".join(lines) + "\n"


def _covers(wide: Profile, narrow: Profile) -> bool:
    """Whether `wide` takes each shape of `narrow`, batch aside."""
    return all(
        a <= b and c <= d
        for name, span in narrow.items()
        for a, b, c, d in zip(*(each[1:] for each in (wide[name].min, span.min, span.max, wide[name].max)), strict=True)
    )


def _tensor(model: TritonModel, name: str, spec: TensorSpec) -> str:
    if spec.dtype.name not in _TYPES or (model.backend == "python" and spec.dtype.name in _NOT_IN_PYTHON):
        raise InputError(
            f"Triton's {model.backend} backend cannot pass {name!r}, which is {spec.dtype}. Compile the model with "
            "--io-type fp16 or fp32."
        )
    if spec.shape is None:
        raise InputError(f"Triton needs the number of axes of {name!r}. Export the model with a shape for it.")
    dims = [size if isinstance(size, int) else -1 for size in spec.shape][bool(model.max_batch) :]
    # `dims` cannot be empty. Without a batch axis, the Python model does the reshaping.
    reshape = " reshape { shape: [] }" if model.max_batch and not dims else ""
    return f"name: {_quoted(name)} data_type: TYPE_{_TYPES[spec.dtype.name]} dims: {dims or [1]}{reshape}"


def _warm_ups(model: TritonModel) -> Iterator[str]:
    """One request of zeros for each profile, in its opt shapes."""
    for index in range(max(1, len(model.io_spec.profiles))):
        shapes: Mapping[str, Sequence[int]] = model.io_spec.usual_shapes(index)
        batch = min(model.max_batch, *(shape[0] for shape in shapes.values())) if model.max_batch else 1
        yield from ("model_warmup {", f'  name: "profile {index}"', f"  batch_size: {max(batch, 1)}")
        for name, shape in shapes.items():
            kind, dims = _TYPES[model.io_spec.inputs[name].dtype.name], list(shape[bool(model.max_batch) :]) or [1]
            yield f"  inputs {{ key: {_quoted(name)} value {{ data_type: TYPE_{kind} dims: {dims} zero_data: true }} }}"
        yield "}"


def _quoted(text: str) -> str:
    plain = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(plain)}"'
