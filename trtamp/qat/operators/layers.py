"""Convolutions, matrix products, pools and normalizations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trtamp.graph.model import Node

_WORTH_ONEDNN = 2**22  # multiply-adds


def _steps(node: Node, rank: int) -> tuple[list[int], list[int]]:
    return node.attrs.get("strides", [1] * rank), node.attrs.get("dilations", [1] * rank)


def _spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]


def _halves(node: Node, totals: Sequence[int]) -> tuple[list[int], list[int]]:
    smaller, larger = [each // 2 for each in totals], [each - each // 2 for each in totals]
    return (smaller, larger) if node.attrs.get("auto_pad") == "SAME_UPPER" else (larger, smaller)


def _margins(node: Node, x: Tensor, kernel: Sequence[int]) -> tuple[list[int], list[int]]:
    """The padding before and after each spatial axis."""
    rank = len(kernel)
    if not node.attrs.get("auto_pad", "").startswith("SAME"):
        pads = node.attrs.get("pads", [0] * 2 * rank)
        return pads[:rank], pads[rank:]
    strides, dilations = _steps(node, rank)
    axes = zip(x.shape[2:], strides, _spans(kernel, dilations), strict=True)
    return _halves(node, [max(0, (size - 1) // stride * stride + span - size) for size, stride, span in axes])


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], mode: str = "constant", fill: Any = None) -> Tensor:
    """On the last axes. A negative margin crops."""
    pairs = zip(reversed(before), reversed(after), strict=True)
    return functional.pad(x, [each for pair in pairs for each in pair], mode, fill)


def windows(node: Node, x: Tensor, kernel: Sequence[int]) -> Tensor:
    """What a Conv reads, as [batch, channels, *places, *taps]."""
    (strides, dilations), x = _steps(node, len(kernel)), padded(x, *_margins(node, x, kernel))
    for axis, (span, stride, gap) in enumerate(zip(_spans(kernel, dilations), strides, dilations, strict=True), 2):
        x = x.unfold(axis, span, stride)[..., ::gap]
    return x


def _conv(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rank = weight.ndim - 2
    (strides, dilations), (before, after) = _steps(node, rank), _margins(node, x, weight.shape[2:])
    if before != after:
        x, before = padded(x, before, after), [0] * rank
    if rank == 2:  # several times faster, for depthwise kernels most of all
        x = x.contiguous(memory_format=torch.channels_last)
        if x.is_cpu and weight.shape[2:] == (1, 1) != x.shape[2:]:
            dilations = [2, 2]  # means nothing to one tap, and makes PyTorch take oneDNN's kernel even on one thread
    return getattr(functional, f"conv{rank}d")(x, weight, bias, strides, before, dilations, node.attrs.get("group", 1))


def _conv_transpose(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rank = weight.ndim - 2
    strides, dilations = _steps(node, rank)
    function = getattr(functional, f"conv_transpose{rank}d")
    whole = function(x, weight, None, strides, groups=node.attrs.get("group", 1), dilation=dilations)
    whole = padded(whole, [0] * rank, node.attrs.get("output_padding", [0] * rank))
    wanted = node.attrs.get("output_shape")
    if wanted is None and node.attrs.get("auto_pad", "").startswith("SAME"):
        wanted = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    if wanted is None:
        before, after = _margins(node, x, weight.shape[2:])
    else:
        before, after = _halves(node, [made - size for made, size in zip(whole.shape[2:], wanted[-rank:], strict=True)])
    result = padded(whole, [-each for each in before], [-each for each in after])
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def _product(a: Tensor, b: Tensor) -> Tensor:
    large = b.ndim == 2 and a.numel() * b.shape[1] >= _WORTH_ONEDNN and a.shape[-1:] == b.shape[:1]
    if not (large and a.is_cpu and a.dtype == torch.float32 and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return a @ b
    return _OneDnnProduct.apply(a.reshape(-1, len(b)), b).reshape(*a.shape[:-1], -1)


class _OneDnnProduct(torch.autograd.Function):
    """PyTorch multiplies matrices with MKL, which on AMD's CPUs takes twice as long as the oneDNN that it also has."""

    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor) -> Tensor:
        context.save_for_backward(a, b)
        return _multiplied(a, b)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b = context.saved_tensors
        pairs = zip(((gradient, b.T), (a.T, gradient)), context.needs_input_grad, strict=True)
        return tuple(_multiplied(*pair) if needed else None for pair, needed in pairs)


def _multiplied(a: Tensor, b: Tensor) -> Tensor:
    dense = b if b.T.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a.detach().contiguous(), dense.detach().T, None, "none", [], "")


def _gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    a, b = (each.mT if node.attrs.get(flag) else each for each, flag in ((a, "transA"), (b, "transB")))
    alpha, beta = node.attrs.get("alpha", 1.0), node.attrs.get("beta", 1.0)
    product = _product(a, b) if alpha == 1 else alpha * _product(a, b)
    return product if c is None else product.add(c, alpha=beta)


def _pool(node: Node, x: Tensor) -> Tensor:
    kernel = node.attrs["kernel_shape"]
    rank = len(kernel)
    (strides, dilations), (before, after) = _steps(node, rank), _margins(node, x, kernel)
    overhang = [0] * rank
    if node.attrs.get("ceil_mode"):
        for axis, (size, stride, span) in enumerate(zip(x.shape[2:], strides, _spans(kernel, dilations), strict=True)):
            room = size + before[axis] + after[axis] - span
            # The last window must start inside the input or the padding before it.
            overhang[axis] = -room % stride if room + -room % stride < size + before[axis] else 0
    ends = [margin + extra for margin, extra in zip(after, overhang, strict=True)]
    if node.op == "MaxPool":
        if before != ends or any(2 * margin > size for margin, size in zip(before, kernel, strict=True)):
            x, before = padded(x, before, ends, fill=-torch.inf), [0] * rank
        return getattr(functional, f"max_pool{rank}d")(x, kernel, strides, before, dilations)
    if set(dilations) != {1}:
        raise NotImplementedError("dilations")
    average = getattr(functional, f"avg_pool{rank}d")
    if not any([*before, *ends]):
        return average(x, kernel, strides)
    counted = padded(torch.ones_like(x[:1, :1]), before, after, fill=node.attrs.get("count_include_pad", 0))
    shares = average(padded(counted, [0] * rank, overhang), kernel, strides)
    return average(padded(x, before, ends), kernel, strides) / shares


def _epsilon(node: Node) -> float:
    return node.attrs.get("epsilon", 1e-5)


def _batch_norm(node: Node, x: Tensor, gain: Tensor, offset: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    if node.attrs.get("training_mode"):
        raise NotImplementedError("training_mode")
    return functional.batch_norm(x, mean, variance, gain, offset, eps=_epsilon(node))


def _layer_norm(node: Node, x: Tensor, gain: Tensor, offset: Tensor | None = None) -> Tensor:
    shape = x.shape[node.attrs.get("axis", -1) :]
    if gain.shape == shape and (offset is None or offset.shape == shape):
        return functional.layer_norm(x, shape, gain, offset, _epsilon(node))
    return functional.layer_norm(x, shape, eps=_epsilon(node)) * gain + (0 if offset is None else offset)


def _group_norm(node: Node, x: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    # Before opset 21 there is one gain for each group.
    gain, offset = (each.repeat_interleave(x.shape[1] // len(each)) for each in (gain, offset))
    return functional.group_norm(x, node.attrs.get("num_groups", x.shape[1]), gain, offset, _epsilon(node))


def _rms_norm(node: Node, x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[node.attrs.get("axis", -1) :], eps=_epsilon(node)) * gain


OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": _pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Einsum": lambda node, *inputs: torch.einsum(node.attrs["equation"], *inputs),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda node, x: x.sum(list(range(2, x.ndim)), True) / x.shape[2:].numel(),
    "GlobalMaxPool": lambda node, x: x.amax(list(range(2, x.ndim)), True),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": lambda node, x: functional.normalize(x, node.attrs.get("p", 2), node.attrs.get("axis", -1)),
    "MatMul": lambda node, a, b: _product(a, b),
    "MaxPool": _pool,
    "RMSNormalization": _rms_norm,
}
