"""Rounding weights in the model's order."""

import kit
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import convert, model, normal, run, sqnr, weight

from trtamp.graph.load import load_model
from trtamp.numerics import FORMATS, INT4
from trtamp.ptq import compensation
from trtamp.ptq.compensation import Compensator
from trtamp.ptq.descent import descend
from trtamp.ptq.gptq import parts_of
from trtamp.ptq.streams import Streams


def chain(depth=6, width=64):
    """Residual blocks that read a few strong directions, as trained layers do."""
    blocks = " ".join(
        f"[up{i}] u{i} = MatMul(x{i}, a{i})  r{i} = Tanh(u{i})  [down{i}] d{i} = Gemm<transB=1>(r{i}, b{i}, c{i})"
        f"  x{i + 1} = Add(x{i}, d{i})"
        for i in range(depth)
    )
    constants = {f"{name}{i}": weight(width, width) for i in range(depth) for name in "ab"}
    constants |= {f"c{i}": normal(width) / 8 for i in range(depth)}
    return model(f"(float[N,{width}] x0) => (float[N,{width}] x{depth}) {{ {blocks} }}", **constants)


def correlated(rows, mixing):
    return normal(rows, len(mixing)) @ mixing


def test_it_beats_rounding_each_layer_alone_on_unseen_inputs():
    source, mixing = chain(), weight(12, 64)
    data, unseen = correlated(2048, mixing), correlated(256, mixing)
    alone = convert(source, "int4", data=data, tolerance="sqnr=1")  # it passes at once
    together = convert(source, "int4", data=data, tolerance="none")
    errors = [sqnr(run(source, {"x0": unseen})[0], run(each.model, {"x0": unseen})[0]) for each in (alone, together)]
    assert set(kit.types(together).values()) == {"int4", "fp16"} and errors[1] > errors[0] + 0.5


def test_a_reused_calibration_gives_the_same_weights_and_another_tolerance_starts_again(tmp_path):
    source, data = chain(2), correlated(512, weight(12, 64))
    results = [
        convert(source, "int4", data=data, tolerance=tolerance, output=tmp_path / folder).model
        for tolerance, folder in (("sqnr=34", "a"), ("sqnr=34", "a"), ("sqnr=38", "a"), ("sqnr=38", "b"))
    ]
    assert results[0] == results[1] != results[2] == results[3]


def test_streams_hold_only_what_is_still_to_be_read():
    source, data = chain(8), normal(5, 64)
    stops = [f"x{i}" for i in range(9)]
    streams, held = Streams(load_model(source), [{"x0": data[:2]}, {"x0": data[2:]}], stops), []
    for stop, (exact, changed) in zip(stops, streams, strict=True):
        held.append(len(streams._exact[0]))
        assert np.array_equal(exact[1], changed[1]) == (stop <= "x3")
        if stop == "x3":
            streams.weights["up3"] = weight(64, 64)
    np.testing.assert_allclose(np.concatenate(exact), run(source, {"x0": data})[0], atol=1e-4)
    assert max(held) == 2 and not streams.weights


def test_a_sequence_between_layers_leaves_each_rounded_alone():
    source = model(
        """(float[N,64] x) => (float[N,64] y) { s = SequenceConstruct(x, x)  p = SequenceAt(s, first)  h = MatMul(p, a)
            q = SequenceAt(s, second)  t = Add(h, q)  y = MatMul(t, b) }""",
        **{"a": weight(64, 64), "b": weight(64, 64), "first": np.int64(0), "second": np.int64(1)},
    )
    assert not Streams(load_model(source), [], ["p", "t"]).can_run
    assert convert(source, "int4", data=normal(256, 64), tolerance="none").verification.db > 15


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 2**16), st.sampled_from([16, 48, 128]), st.integers(1, 5), st.floats(-6, 3))
def test_descent_never_adds_error_and_keeps_zeros(seed, depth, outputs, exponent):
    random, block = np.random.default_rng(seed), INT4.block_for(depth)
    inputs = random.normal(size=(depth, depth)) * random.lognormal(0, 2, depth)
    target = np.float32(random.normal(size=(outputs, depth)) * (random.random((outputs, depth)) < 0.7) * 10**exponent)
    scales = compensation.fitted_scales(target[None], np.ones(depth), INT4, block)[0]
    before = compensation.Rounded(np.rint(target / scales.repeat(block, 1)).clip(-8, 7), scales)
    after = compensation.Rounded(*descend(target, *before, inputs.T @ inputs, INT4))
    errors = [np.square((each.values - target) @ inputs.T).sum() for each in (before, after)]
    assert errors[1] <= errors[0] * 1.01 and not after.levels[target == 0].any()
    assert (after.scales > 0).all() and -8 <= after.levels.min() <= after.levels.max() <= 7


@pytest.mark.parametrize("kind", ["int4", "w8a16"])
def test_a_deep_layer_makes_up_for_its_inputs_error_in_parts(kind, monkeypatch):
    monkeypatch.setattr(compensation, "_LARGEST_PART", 128)
    exact, matrix = correlated(1200, weight(8, 320)), weight(24, 320)
    exact[:, 7] = 0
    actual = 0.8 * exact
    (rounded,) = Compensator(exact[200:], actual[200:], 64).round([matrix], FORMATS[kind])
    wanted = exact[:200] @ matrix.T
    assert sqnr(wanted, actual[:200] @ rounded.values.T) > sqnr(wanted, actual[:200] @ matrix.T) + 10


@given(st.integers(1, 200), st.sampled_from([1, 16, 64]), st.integers(64, 900))
def test_parts_cover_the_inputs_in_whole_blocks(blocks, unit, largest):
    parts = parts_of(blocks * unit, largest, unit)
    assert [each.start for each in parts] == [0, *(each.stop for each in parts[:-1])] and parts[
        -1
    ].stop == blocks * unit
    assert all(0 < each.stop - each.start < largest + unit and each.start % unit == 0 for each in parts)
