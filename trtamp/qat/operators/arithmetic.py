"""Pointwise operators and reductions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from trtamp.graph.model import Node
from trtamp.numerics import is_float


def as_tensor(array: np.ndarray) -> Tensor:
    """A copy. Training is in FP32, whatever float type the graph has."""
    return torch.from_numpy(np.array(array, np.float32 if is_float(array.dtype) else None, order="C"))


def _cast(node: Node, x: Tensor) -> Tensor:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(node.attrs["to"])
    if dtype.kind not in "fiub" and not is_float(dtype):
        raise NotImplementedError(f"a cast to {dtype}")
    return x.to(as_tensor(np.empty(0, dtype)).dtype)


def _clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if low is not None and high is not None and x.is_floating_point() and float(low) <= float(high):
        return functional.hardtanh(x, float(low), float(high))  # one pass each way, where clamp's gradient takes four
    return x if low is None and high is None else x.clamp(low, high)


def _hard_sigmoid(node: Node, x: Tensor) -> Tensor:
    return functional.hardtanh(x * node.attrs.get("alpha", 0.2) + node.attrs.get("beta", 0.5), 0, 1)


def _is_inf(node: Node, x: Tensor) -> Tensor:
    positive, negative = (bool(node.attrs.get(f"detect_{sign}", 1)) for sign in ("positive", "negative"))
    return (x.isposinf() & positive) | (x.isneginf() & negative)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(node: Node, x: Tensor, given: Tensor | None = None) -> Tensor:
        axes = node.attrs.get("axes", []) if given is None else given.tolist()
        if not axes and node.attrs.get("noop_with_empty_axes"):
            return function(x[None], [0], False).to(x.dtype)
        return function(x, axes or list(range(x.ndim)), bool(node.attrs.get("keepdims", 1))).to(x.dtype)

    return run


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    total = x.sum(axes, keep)  # unlike mean's, its gradient is a view
    return total / (x.numel() // max(total.numel(), 1))


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    product = reduce(lambda part, axis: part.prod(axis, True), axes, x)
    return product if keep else product.squeeze(axes)


def _arg(function: Callable[..., Tensor], node: Node, x: Tensor) -> Tensor:
    axis, keep = node.attrs.get("axis", 0), bool(node.attrs.get("keepdims", 1))
    if node.attrs.get("select_last_index"):
        return x.shape[axis] - 1 - function(x.flip(axis), axis, keep)
    return function(x, axis, keep)


def _cumulative_sum(node: Node, x: Tensor, axis: Tensor) -> Tensor:
    flipped = [int(axis)] if node.attrs.get("reverse") else []
    sums = x.flip(flipped).cumsum(int(axis), dtype=x.dtype).flip(flipped)
    return sums - x if node.attrs.get("exclusive") else sums


def _top_k(node: Node, x: Tensor, count: Tensor) -> list[Tensor]:
    axis = node.attrs.get("axis", -1)
    ordered = x.sort(dim=axis, descending=bool(node.attrs.get("largest", 1)), stable=True)  # ties go as in ONNX
    return [each.narrow(axis, 0, int(count)) for each in ordered]


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda node, *inputs: function(*inputs)


_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Greater IsNaN Less Log Mul Neg Reciprocal "
    "Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where"
)
_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    **{name: getattr(functional, name.lower()) for name in ("HardSwish", "Mish", "Softplus", "Softsign")},
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "CastLike": lambda x, like: x.to(like.dtype),
    "Div": lambda x, y: x.div(y, rounding_mode=None if x.is_floating_point() else "trunc"),
    "Pow": lambda x, y: x.pow(y if y.ndim or y.requires_grad else y.item()).to(x.dtype),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Max": lambda *inputs: reduce(torch.maximum, inputs),
    "Min": lambda *inputs: reduce(torch.minimum, inputs),
    "Sum": lambda *inputs: reduce(torch.add, inputs),
    "Mean": lambda *inputs: reduce(torch.add, inputs) / len(inputs),
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceSum": torch.sum,
    "ReduceMean": _mean,
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceProd": _product,
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceLogSum": lambda x, *how: x.sum(*how).log(),
    "ReduceSumSquare": lambda x, *how: x.square().sum(*how),
    "ReduceL1": lambda x, *how: x.abs().sum(*how),
    "ReduceL2": lambda x, *how: torch.linalg.vector_norm(x.float(), 2, *how),
}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _plain(function) for name, function in _PLAIN.items()},
    **{name: _reduction(function) for name, function in _REDUCTIONS.items()},
    "ArgMax": partial(_arg, torch.argmax),
    "ArgMin": partial(_arg, torch.argmin),
    "Cast": _cast,
    "Celu": lambda node, x: functional.celu(x, node.attrs.get("alpha", 1.0)),
    "Clip": _clip,
    "CumSum": _cumulative_sum,
    "Elu": lambda node, x: functional.elu(x, node.attrs.get("alpha", 1.0)),
    "Gelu": lambda node, x: functional.gelu(x, approximate=node.attrs.get("approximate", "none")),
    "HardSigmoid": _hard_sigmoid,
    "IsInf": _is_inf,
    "LeakyRelu": lambda node, x: functional.leaky_relu(x, node.attrs.get("alpha", 0.01)),
    "LogSoftmax": lambda node, x: x.log_softmax(node.attrs.get("axis", -1)),
    "Mod": lambda node, x, y: x.fmod(y) if node.attrs.get("fmod") else x.remainder(y),
    "Selu": lambda node, x: node.attrs.get("gamma", 1.050701) * functional.elu(x, node.attrs.get("alpha", 1.6732632)),
    "Softmax": lambda node, x: x.softmax(node.attrs.get("axis", -1)),
    "Swish": lambda node, x: x * torch.sigmoid(node.attrs.get("alpha", 1.0) * x),
    "TopK": _top_k,
}
