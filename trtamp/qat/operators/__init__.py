"""ONNX operators of opset 13 and later as PyTorch functions of a node and its inputs.

They hold no state, so any input can be a parameter or come through a quantizer. An omitted input is None. A form that
is not covered raises NotImplementedError.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trtamp.qat.operators import arithmetic, layers, movement, resize

OPERATORS: dict[str, Callable[..., Any]] = {
    **arithmetic.OPERATORS,
    **layers.OPERATORS,
    **movement.OPERATORS,
    **resize.OPERATORS,
}
