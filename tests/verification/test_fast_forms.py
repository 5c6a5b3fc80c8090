"""The simulator's fast forms of 8-bit layers, against its plain ones."""

import numpy as np
import pytest
from kit import model, random

from trtamp import numerics
from trtamp.graph.load import load_model
from trtamp.graph.ort_session import Session, sums_integers_exactly
from trtamp.verification import fast_forms
from trtamp.verification.emulate import emulate_in_fp32


def both(source, x):
    """The result and the operators of the plain form, and those of the fast one."""
    forms = (emulate_in_fp32(load_model(source), every_tensor=each) for each in (True, False))
    return [(Session(each).run({"x": x})[0], {node.op for node in each.nodes()}) for each in forms]


@pytest.mark.parametrize(
    ("layer", "given", "weights", "axis", "is_fast"),
    [
        ("MatMul(d, w)", (2, 5, 96), (96, 24), 1, True),
        ("MatMul(d, w)", (1, 96), (96, 1), 1, True),
        ("MatMul(d, w)", (0, 96), (96, 24), None, True),
        ("MatMul(d, w)", (3, 96), (96, 24), 0, False),
        ("Gemm<transB=1>(d, w, bias)", (1, 96), (24, 96), 0, True),
        ("Gemm<alpha=2.0>(d, w, bias)", (3, 96), (96, 24), 1, False),
        ("Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(d, w, bias)", (2, 16, 9, 9), (24, 16, 3, 3), 0, True),
        ("Conv(d, w)", (1, 64, 1, 1), (24, 64, 1, 1), None, True),
        ("Conv<pads=[2,2]>(d, w, bias)", (2, 3, 17), (24, 3, 5), 0, True),
        ("Conv(d, w)", (1, 4, 3, 4, 5), (24, 4, 2, 2, 2), 0, True),
        ("Conv<group=8>(d, w)", (1, 8, 5, 5), (24, 1, 3, 3), 0, False),
    ],
)
@pytest.mark.parametrize("may_be_signed", [True, False])
def test_int8_layers_give_what_their_float_forms_do(layer, given, weights, axis, is_fast, may_be_signed, monkeypatch):
    monkeypatch.setattr(fast_forms, "sums_integers_exactly", lambda: may_be_signed and sums_integers_exactly())
    scales = np.float16(random.uniform(0.001, 0.002, () if axis is None else weights[axis]))
    sizes = ",".join("?" * len(given))
    source = model(
        f"""(float16[{sizes}] x) => (float16[{sizes}] y) {{ q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
            w = DequantizeLinear<axis={axis or 0}>(integers, scales, zeros)  y = {layer} }}""",
        **{"integers": random.choice(np.int8([-128, -127, 3, 127]), weights), "scales": scales},
        **{"step": np.float16(0.013), "zero": np.int8(0), "zeros": np.zeros(scales.shape, np.int8)},
        opset=19,
        bias=np.float16(random.normal(size=24)),
    )
    (plain, _), (fast, ops) = both(source, np.float32(np.float16(2 * random.normal(size=given))))
    assert any("Integer" in each for each in ops) == is_fast
    assert np.array_equal(fast, np.float16(fast)) and np.sum(fast != plain) <= 2 + fast.size / 100
    np.testing.assert_allclose(fast, plain, rtol=2**-10, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "scale"), [("float", np.float32(1)), ("float", np.float32(0.37)), ("float16", np.float16(0.37))]
)
def test_fp8_rounds_bit_for_bit(kind, scale):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    finite = halves[np.isfinite(halves)]
    x = (
        halves
        if kind == "float16"
        else np.concatenate([halves, *(np.nextafter(finite, np.float32(end)) for end in (-1e9, 1e9))])
    )
    source = model(
        f"({kind}[N] x) => ({kind}[N] y) {{ q = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(q, scale, zero) }}",
        opset=19,
        scale=scale,
        zero=np.zeros((), numerics.FP8.dtype),
    )
    (plain, _), (fast, ops) = both(source, x)
    assert "QuantizeLinear" not in ops
    np.testing.assert_array_equal(fast, plain)
