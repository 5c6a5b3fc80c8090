"""ONNX Runtime's fused layers and activations, taken apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trtamp.rewrites.expressions import Ops, Value, require

_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def gelu(op: Ops, x: Value, bias: Value | None = None) -> Value:
    return op.Gelu(x.plus(bias))


def fast_gelu(op: Ops, x: Value, bias: Value | None = None) -> Value:
    return op.Gelu(x.plus(bias), approximate="tanh")


def quick_gelu(op: Ops, x: Value, *, alpha: float = 1.702) -> Value:
    return x * op.Sigmoid(x if alpha == 1 else x * alpha)


def fused_conv(
    op: Ops,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **settings: Any,
) -> Value:
    result = op.Conv(x, weight, bias, **settings).plus(skip)
    if activation == "Clip":
        return op.Clip(result, *activation_params)
    return _activated(op, result, activation, dict(zip(("alpha", "beta"), activation_params, strict=False)))


def fused_gemm(op: Ops, *operands: Value | None, activation: str = "", **settings: Any) -> Value:
    given = {key: settings.pop(f"activation_{key}", None) for key in ("alpha", "beta", "gamma")}
    transposes = {"transA": settings.pop("transa", 0), "transB": settings.pop("transb", 0)}
    return _activated(op, op.Gemm(*operands, **transposes, **settings), activation, given)


def _activated(op: Ops, x: Value, name: str, given: dict[str, Any]) -> Value:
    require(not name or name in _PARAMETERS, f"its activation {name!r} is unknown")
    return op.add(name, x, **{key: given.get(key) for key in _PARAMETERS[name]}) if name else x


def fused_matmul(
    op: Ops,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transa: int = 0,
    transb: int = 0,
    transbatcha: int = 0,
    transbatchb: int = 0,
) -> Value:
    def arranged(x: Value, batch_follows: int, transposed: int) -> Value:
        x = x.move(0, -2) if batch_follows else x
        return x.move(-1, -2) if transposed and x.rank > 1 else x

    result = arranged(a, transbatcha, transa) @ arranged(b, transbatchb, transb)
    return result if alpha == 1 else result * alpha
