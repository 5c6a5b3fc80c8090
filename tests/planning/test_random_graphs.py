import kit
import numpy as np
import onnx
from hypothesis import given
from hypothesis import strategies as st
from kit import convert, interface, model, normal, types, weight, weights

UNARY = [
    "Relu",
    "Tanh",
    "Sigmoid",
    "Neg",
    "Abs",
    "Softmax",
    "Identity",
    "Softplus",
    "LayerNormalization",
    "MatMul",
    "MatMul",
    "Gemm",
]
BINARY = ["Add", "Sub", "Mul", "Max"]


@st.composite
def graphs(draw):
    kit.reseed(str(draw(st.integers(0, 1000))))
    tensors, lines, constants = ["x", "z"], [], {}
    for index in range(draw(st.integers(1, 12))):
        op = draw(st.sampled_from(UNARY + BINARY))
        operands = [draw(st.sampled_from(tensors[-4:])) for _ in range(2 if op in BINARY else 1)]
        if op in ("MatMul", "Gemm"):
            operands.append(draw(st.sampled_from(["shared", f"w{index}"])))
            constants.setdefault(operands[-1], weight(16, 16, gain=draw(st.sampled_from([1, 1, 1, 1e-5, 300]))))
        elif op == "LayerNormalization":
            operands.append("gain")
            constants.setdefault("gain", normal(16))
        lines.append(f"[n{index}] t{index} = {op}({', '.join(operands)})")
        tensors.append(f"t{index}")
    outputs = dict.fromkeys([tensors[-1], draw(st.sampled_from(tensors[2:]))])
    declared = ", ".join(f"float[N,16] {name}" for name in outputs)
    return [
        model(f"(float[N,16] x, float[N,16] z) => ({declared}) {{ {'  '.join(order)} }}", **constants)
        for order in (lines, draw(st.permutations(lines)))
    ]


@given(graphs(), st.sampled_from(["fp16", "bf16"]), st.sampled_from(["measured", "measured", "classes", "O1", "O2"]))
def test_any_graph_is_valid_order_independent_and_stable(pair, low, level):
    """A10"""
    source, shuffled = pair
    options = {"data": {"x": normal(16, 16), "z": normal(16, 16)}, "tolerance": "none"}

    result = convert(source, low, level=level, **options)
    once, twice = result.model, convert(result.model, low, **options).model

    assert interface(once) == interface(source)
    assert types(convert(shuffled, low, level=level, **options)) == types(result)
    assert twice == once


@given(graphs(), st.sampled_from(["fp16", "bf16", "int8"]))
def test_any_graph_ends_within_tolerance_and_replays(pair, precision):
    data = {"x": normal(32, 16), "z": normal(32, 16)}
    result = convert(pair[0], precision, data=data)
    assert result.verification.passed
    assert all(np.isfinite(np.float32(values)).all() for values in weights(result.model).values())
    replayed = convert(pair[0], precision, plan=result.plan).model
    assert onnx.printer.to_text(replayed) == onnx.printer.to_text(result.model)
