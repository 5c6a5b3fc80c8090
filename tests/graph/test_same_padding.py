import kit
import numpy as np
import pytest

import trtamp


def layer(call, settings, shape="N,2,9,8"):
    text = f"(float[{shape}] x) => (float[N,2,A,B] y) {{ [dilated] y = {call.format(settings)} }}"
    return kit.model(text, opset=19, w=np.float32(np.arange(24).reshape(2, 2, 3, 2) / 24))


@pytest.mark.parametrize(
    "call", ["Conv<{}>(x, w)", *(f"{op}<kernel_shape=[3,2], {{}}>(x)" for op in ("AveragePool", "MaxPool", "LpPool"))]
)
@pytest.mark.parametrize(
    ("mode", "strides", "pads", "shape"),
    [("SAME_UPPER", "[1,1]", "[2,0,2,1]", "N,2,H,W"), ("SAME_LOWER", "[3,1]", "[1,1,1,0]", "N,2,9,8")],
)
def test_dilated_layers_with_same_padding_compile_to_what_onnx_defines(call, mode, strides, pads, shape):
    settings, x = f"dilations=[2,1], strides={strides}", kit.normal(8, 2, 9, 8)
    source, explicit = layer(call, f'{settings}, auto_pad="{mode}"', shape), layer(call, f"{settings}, pads={pads}")
    result = kit.convert(source, "fp32", data={"x": x})
    assert result.verification.passed
    assert trtamp.compare(explicit, result, {"x": x}, tolerance="abs=1e-5", engine=False).passed


def test_padding_that_depends_on_a_dynamic_size_is_refused_by_name():
    source = layer("Conv<{}>(x, w)", 'dilations=[2,1], strides=[2,1], auto_pad="SAME_UPPER"', "N,2,H,W")
    with pytest.raises(trtamp.InputError, match=r"'dilated'.*explicit pads"):
        kit.convert(source, data={"x": kit.normal(8, 2, 9, 8)})
