import kit
import numpy as np
import pytest

import trtamp
from trtamp.artifacts.plan import Cause, Quantizer


def attention():
    return kit.model(
        """(float[N,16,32] x) => (float[N,16,32] y) { [q] a = MatMul(x, wq)  [k] b = MatMul(x, wk)
            t = Transpose<perm=[0,2,1]>(b)  [scores] s = MatMul(a, t)  p = Softmax(s)  [mix] y = MatMul(p, x) }""",
        wq=kit.weight(32, 32, gain=0.4),
        wk=kit.weight(32, 32, gain=0.4),
    )


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp8"])
def test_a_pin_quantizes_a_product_of_two_activations(precision):
    source, kind = attention(), "fp8" if precision == "fp8" else "int8"
    data = kit.noise(source, 64)
    result = kit.convert(source, precision, data=data, keep=f"scores={kind}", tolerance="sqnr=22")
    scores, typed = result.plan.nodes["scores"], result.model
    assert (scores.type, scores.cause, kit.types(result)["mix"]) == (kind, Cause.PIN, "fp16")
    assert [kit.maker(typed, name).op_type for name in kit.node(typed, "scores").input] == ["DequantizeLinear"] * 2
    assert kit.convert(source, None, plan=result.plan, data=data, tolerance="sqnr=22").model == typed


def test_without_a_pin_it_stays_in_float_and_has_no_weight_for_int4():
    source = attention()
    data = kit.noise(source, 64)
    result = kit.convert(source, "int8", data=data)
    assert (result.plan.nodes["scores"].cause, result.calibration.scales.keys()) == (Cause.NO_GAIN, {"x"})
    with pytest.raises(trtamp.InputError, match="INT4 is for a MatMul or Gemm"):
        kit.convert(source, "int8", data=data, keep="scores=int4")


def with_first_layers_quantizers(change):
    source = kit.mlp()
    options = {"data": kit.noise(source, 64), "tolerance": "none"}
    plan = kit.convert(source, "int8", keep="second=int4", **options).plan
    first = plan.nodes["first"].replace(quantizers=change(*plan.nodes["first"].quantizers))
    return kit.convert(source, None, plan=plan.replace(nodes=plan.nodes | {"first": first}), **options)


def test_a_layers_operands_may_have_different_formats():
    result = with_first_layers_quantizers(lambda x, _: (x, Quantizer(input=1, axis=0, block=16, format="int4")))
    typed, weights = result.model, kit.weights(result.model)
    activation, weight = (kit.maker(typed, name) for name in kit.node(typed, "first").input)
    assert weights[activation.input[2]].dtype == np.int8 and weights[weight.input[0]].dtype.name == "int4"
    assert 15 < kit.worst_db(result) < 30  # the INT8 integers of the plan's edits have lapsed


@pytest.mark.parametrize(("kind", "message"), [("int4", "for another type"), ("fp16", "no quantized format")])
def test_an_activation_takes_only_a_format_that_is_for_activations(kind, message):
    with pytest.raises(trtamp.InputError, match=message):
        with_first_layers_quantizers(lambda x, weight: (x.replace(format=kind), weight))
