"""The forms in which a tensor is made and read, and the nodes and constants that convert between them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from trtamp import numerics
from trtamp.artifacts.plan import Quantizer
from trtamp.graph.edit import like
from trtamp.graph.fp4_ops import quantized_to_fp4
from trtamp.graph.model import Builder, Variable
from trtamp.graph.plugin_ops import DOMAIN
from trtamp.numerics import BF16_MAX, DTYPES, FLOAT_NAMES, FP32, MASK_FLOOR, NVFP4, FloatType, Format

_LARGEST_FP16_SHIFT = 14
_LEAST_PEAK = 2.0**-14  # a row of zeros must not divide by zero
_UNIT_STEP = 2.0**-7  # run-time quantized values enter their layer within ±1, so that its sums fit FP16


@dataclass(frozen=True, eq=False)
class Refined:
    """The arrays of a plan's edits for one quantized input. Siblings with equal factors share one quantizer."""

    factors: np.ndarray | None = None
    integers: np.ndarray | None = None
    scales: np.ndarray | None = None

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Refined) or self.factors is None or other.factors is None:
            return self is other
        return np.array_equal(self.factors, other.factors)


@dataclass(frozen=True)
class Form:
    type: FloatType
    shift: int = 0
    floored: bool = False
    quantizer: Quantizer | None = None
    through: Format | None = None
    refined: Refined | None = None
    measure: bool = False
    """Not the tensor, but the scalar by which its run-time quantized form must be multiplied."""

    @property
    def dtype(self) -> np.dtype:
        return DTYPES[self.type]

    @property
    def label(self) -> str:
        parts = [
            self.type,
            f"shift{self.shift}" * bool(self.shift),
            "floored" * self.floored,
            "peak" * self.measure,
            "dq" * (not self.measure) if self.quantizer else "balanced" * bool(self.refined),
        ]
        return "_".join(filter(None, parts))


WIDE = Form("fp32")


class Variants:
    """One tensor in each form that is asked for. Each is made once, whoever reads it."""

    def __init__(self, name: str, made: gs.Tensor, form: Form, builder: Builder) -> None:
        self._name, self._source, self._form, self._builder = name, made, form, builder
        self.forms = {form: made}
        self._measured: dict[FloatType, list[Variable]] = {}

    def get(self, form: Form, fold: bool = False) -> gs.Tensor:
        """With `fold`, a constant is converted now rather than by a Cast."""
        if form not in self.forms:
            offline = isinstance(self._source, gs.Constant) and (fold or form != Form(form.type))
            self.forms[form] = self._stored(form) if offline else self._computed(form)
        return self.forms[form]

    def _computed(self, form: Form) -> gs.Tensor:
        builder, made = self._builder, self._form
        result = self._variable(form.label, form.dtype)
        if form.quantizer and form.quantizer.per_token and form.measure:
            return self._row_peaks(self.get(Form(form.type, refined=form.refined)), result)
        if form.measure:
            result.shape = []
            scale = self._requantized(form.type)[1]
            peak = builder.compute("Mul", [scale, 1 / _UNIT_STEP], self._name)
            return peak if form.type == "fp32" else builder.cast(peak, result)
        if form.quantizer and form.quantizer.scale is None:
            parameters = builder.int8_parameters(self._name, np.asarray(_UNIT_STEP, form.dtype))
            return builder.add("DequantizeLinear", [self._requantized(form.type)[0], *parameters], result)
        if form.quantizer and form.through == NVFP4:
            top = numerics.tensor_scale(float(np.asarray(form.quantizer.scale)))
            values, scales = quantized_to_fp4(self.get(Form(form.type, refined=form.refined)), top, builder)
            inputs = [values, self._block_scales(scales, top, form)]
            return builder.add("DequantizeLinear", inputs, result, axis=-1, block_size=form.quantizer.block)
        if form.quantizer and form.through:
            scale, zero = self._scale(numerics.stored_scale(np.asarray(form.quantizer.scale), form.dtype), form.through)
            floats = self.get(Form(form.type, refined=form.refined))
            if form.quantizer.per_token:
                peaks = self.get(replace(form, measure=True))
                floats = builder.add("Div", [floats, peaks], self._variable("per_token", form.dtype))
            integers = builder.add("QuantizeLinear", [floats, scale, zero], self._variable("q", form.through.dtype))
            return builder.add("DequantizeLinear", [integers, scale, zero], result)
        if form.refined and form.refined.factors is not None:
            factors = builder.constant(f"{self._name}/factors", numerics.amp_cast(form.refined.factors, form.dtype))
            return builder.add("Mul", [self.get(Form(form.type)), factors], result)
        if form.floored and form.type == "bf16":
            ends = [builder.constant(f"{self._name}/limit", np.float32(each)) for each in (-BF16_MAX, BF16_MAX)]
            return builder.cast(builder.add("Clip", [self.get(WIDE), *ends], self._variable("clipped", FP32)), result)
        if form.floored:
            floor = builder.constant(f"{self._name}/floor", np.float32(MASK_FLOOR))
            return builder.cast(builder.add("Max", [self.get(WIDE), floor], self._variable("floored", FP32)), result)
        if form.shift == made.shift:
            return builder.cast(self._source, result)
        if form.type == made.type and abs(form.shift - made.shift) <= _LARGEST_FP16_SHIFT:
            return self._times(self._source, made.shift - form.shift, result)
        if form.type == "fp32":
            return self._times(self.get(Form("fp32", made.shift)), made.shift - form.shift, result)
        return builder.cast(self.get(Form("fp32", form.shift)), result)

    def _row_peaks(self, floats: gs.Tensor, result: Variable) -> Variable:
        builder = self._builder
        result.shape = result.shape and [*result.shape[:-1], 1]
        magnitudes = builder.add("Abs", [floats], self._variable("magnitudes", result.dtype))
        last = builder.constant(f"{self._name}/last_axis", np.array([-1], np.int64))
        peaks = builder.add("ReduceMax", [magnitudes, last], like(result, builder))
        return builder.add(
            "Max", [peaks, builder.constant(f"{self._name}/least", np.asarray(_LEAST_PEAK, result.dtype))], result
        )

    def _requantized(self, kind: FloatType) -> list[Variable]:
        """The tensor in INT8 by its own peak, and that scale."""
        if kind not in self._measured:
            integers = self._builder.add("Requantize", [self.get(Form(kind))], self._variable("q", numerics.INT8.dtype))
            node = integers.inputs[0]
            node.domain = DOMAIN
            node.outputs.append(self._builder.variable(f"{self._name}/measured_scale", FP32, []))
            self._measured[kind] = list(node.outputs)
        return self._measured[kind]

    def _stored(self, form: Form) -> gs.Tensor:
        values, builder = self._source.values, self._builder
        if form.quantizer and form.through:
            axis, block, refined = form.quantizer.axis, form.quantizer.block, form.refined or Refined()
            wanted = form.quantizer.scale if refined.scales is None else refined.scales
            if wanted is None:
                wanted = numerics.weight_scales(values, form.through, axis, block)
            if form.through == NVFP4:
                stored, top = numerics.split_block_scales(np.asarray(wanted))
                scales = numerics.dequantize(stored, top)
                parameters = [self._block_scales(builder.constant(f"{self._name}/block_scales", stored), top, form)]
            else:
                scales = numerics.stored_scale(np.asarray(wanted), form.dtype)
                parameters = list(self._scale(scales, form.through))[: 1 if block else 2]
            if refined.integers is None:
                integers = numerics.quantize(values, numerics.along(scales, axis, values.ndim, block), form.through)
            else:  # NumPy's files hold only its own types
                integers = refined.integers.view(form.through.dtype)
            inputs = [builder.constant(f"{self._name}/quantized", integers), *parameters]
            attrs = {name: value for name, value in (("axis", axis), ("block_size", block)) if value is not None}
            return builder.add("DequantizeLinear", inputs, self._variable(form.label, form.dtype), **attrs)
        if form.shift:
            values = np.ldexp(numerics.amp_cast(values, FP32), -form.shift)
        if form.floored and form.type == "bf16":
            values = np.where(np.isinf(values), values, values.clip(-BF16_MAX, BF16_MAX))
        elif form.floored:
            values = np.maximum(numerics.amp_cast(values, FP32), np.float32(MASK_FLOOR))
        return builder.constant(f"{self._name}/{form.label}", numerics.amp_cast(np.asarray(values), form.dtype))

    def _scale(self, scales: np.ndarray, through: Format) -> tuple[gs.Constant, gs.Constant]:
        # With no zero point, ONNX means uint8 and TensorRT means int8.
        zero = self._builder.constant(f"{self._name}/zero_point", np.zeros(scales.shape, through.dtype))
        return self._builder.constant(f"{self._name}/scale", scales), zero

    def _block_scales(self, stored: gs.Tensor, top: float, form: Form) -> Variable:
        """TensorRT gives the FP8 scales to its FP4 gemm as they are, and `top` goes into that gemm's FP32 alpha."""
        unit = self._builder.constant(f"{self._name}/scale", numerics.stored_scale(top, form.dtype))
        result = self._builder.variable(f"{self._name}/scales", form.dtype, stored.shape and list(stored.shape))
        return self._builder.add("DequantizeLinear", [stored, unit], result)

    def _times(self, tensor: gs.Tensor, exponent: int, result: Variable) -> Variable:
        factor = self._builder.constant(f"{self._name}/factor", np.asarray(2.0**exponent, result.dtype))
        return self._builder.add("Mul", [tensor, factor], result)

    def _variable(self, label: str, dtype: np.dtype) -> Variable:
        shape = self._source.shape
        return self._builder.variable(f"{self._name}/{label}", dtype, None if shape is None else list(shape))


def form_of(tensor: gs.Tensor) -> Form:
    return Form(FLOAT_NAMES[tensor.dtype])
