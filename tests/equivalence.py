"""Checks that a compile replaces an operator, keeps its values at several sizes, and builds."""

import kit
import numpy as np
import onnx
import pytest

import trtamp
from trtamp.runtime.targets import is_installed

HAS_BUILDER = is_installed("rtx")
RUNTIME = ', "com.microsoft" : 1'
SIZES = ({"N": 2, "L": 7, "T": 5, "H": 9, "W": 12}, {"N": 3, "L": 12, "T": 8, "H": 14, "W": 10})


def graph(text, opset=20, **constants):
    return kit.model(text, opset, RUNTIME * ("com.microsoft" in text), **constants)


def feeds_for(source, **makers):
    """One for each of SIZES. A maker gets the input's shape, and all the sizes."""
    feeds = []
    for sizes in SIZES:
        feeds.append({})
        for each in source.graph.input:
            shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in each.type.tensor_type.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
            usual = (
                kit.normal(*shape) > 0
                if dtype.kind == "b"
                else kit.normal(*shape, scale=1 if dtype.kind == "f" else 40)
            )
            feeds[-1][each.name] = np.asarray(makers[each.name](shape, sizes) if each.name in makers else usual).astype(
                dtype
            )
    return feeds


def below(limit, low=0):
    return lambda shape, sizes: kit.random.integers(low, sizes.get(limit, limit), shape)


def compiled(source, feeds, precision="fp16", **options):
    data = [{name: each[None] for name, each in feed.items()} for feed in feeds]
    shapes = {}
    for name, first in feeds[0].items():
        ends = np.array([feed[name].shape for feed in feeds])
        shapes |= (
            {name: (ends.min(0).tolist(), first.shape, ends.max(0).tolist())} if np.ptp(ends, axis=0).any() else {}
        )
    options = {"tolerance": "none", "shapes": shapes, "gpu": "sm89", "backend": "rtx", **options}
    return kit.convert(source, precision, data=data, **options)


def all_ops(proto):
    bodies = [each.g for node in getattr(proto, "graph", proto).node for each in node.attribute if each.HasField("g")]
    return {node.op_type for node in getattr(proto, "graph", proto).node}.union(*map(all_ops, bodies))


def assert_same_values(source, result, feeds):
    for feed in feeds:
        for expected, actual in zip(kit.run(source, feed), kit.run(result.model, feed), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(
                    actual, expected, 1e-4, 2e-5 * np.abs(expected[np.isfinite(expected)]).max(initial=1)
                )
            else:
                np.testing.assert_array_equal(actual, expected)


def check(source, gone=(), feeds=None, **makers):
    """Returns the FP16 result, which has an engine if TensorRT-RTX is installed."""
    feeds = feeds or feeds_for(source, **makers)
    exact = compiled(source, feeds, "fp32")
    assert all_ops(exact.model).isdisjoint([gone] if isinstance(gone, str) else gone)
    assert_same_values(source, exact, feeds)
    narrow = compiled(source, feeds, engine=HAS_BUILDER)
    for errors in narrow.verification.outputs.values():
        assert not errors.broken and (errors.kind == "integers" or errors.sqnr_db is None or errors.sqnr_db > 40)
    return narrow


def declines(source, why, feeds=None, **makers):
    """It is refused at once, with no need for a builder."""
    with pytest.raises(trtamp.BuildError, match=why) as caught:
        compiled(source, feeds or feeds_for(source, **makers))
    assert caught.value.result is None
    return str(caught.value)


def fused_attentions(result):
    if result.engine is None:
        pytest.skip("needs TensorRT-RTX")
    return sum("_mha" in each.name for each in result.manifest.engine.layers)
