import copy
from dataclasses import asdict

import numpy as np
import onnx
import pytest
from kit import convnet, maker, mlp, model, node, noise, norm_parameters, normal, ops, run, sqnr, types, weight, weights

import trtamp
from trtamp import InputError

torch = pytest.importorskip("torch")

from trtamp import qat  # noqa: E402
from trtamp.qat import Config, Scheduler, State  # noqa: E402
from trtamp.qat.observers import Recorder  # noqa: E402

EVERY_LAYER = {"skip_inputs_layers": (), "skip_outputs_layers": ()}


def prepared(source, config=None, **settings):
    """At level O0 the float layers stay FP32, so plain ONNX Runtime runs the export as PyTorch runs the network."""
    config = config or Config(**{"niter_to_training": 1, **settings})
    return qat.prepare(source, config, data=noise(source), level="O0")


def recorded(source, feed=None, config=None, **settings):
    network = prepared(source, config, **settings)
    scheduler = Scheduler(network)
    scheduler.step()
    network(**feed or noise(source))
    scheduler.step()
    return network


def exported(network):
    result = qat.export(network, engine=False)
    onnx.checker.check_model(result.model, full_check=True)
    return result


def quantized(network):
    return {name for name, kind in types(exported(network)).items() if kind == "int8"}


def operand(proto, name, slot):
    """The integers, if they are stored, and the scale with which a node reads one input."""
    found = maker(proto, node(proto, name).input[slot])
    assert found.op_type == "DequantizeLinear"
    return weights(proto).get(found.input[0]), weights(proto)[found.input[1]]


def assert_agree(network, source):
    feed = noise(source)
    assert sqnr(network.eval()(**feed).detach().numpy(), run(exported(network).model, feed)[0]) > 50


def learn(network, optimizer, source):
    optimizer.zero_grad()
    network(**noise(source, 4)).square().mean().backward()
    optimizer.step()


def chain():
    return model(
        """(float[N,4,3,3] x) => (float[N,8] y) {
            [c1] a = Conv(x, w1)  [norm] n = BatchNormalization(a, gain, offset, mean, variance)  [relu] r = Relu(n)
            [c2] b = Conv(r, w2, bias)  [pool] p = GlobalAveragePool(b)  [flat] f = Flatten(p)
            [g1] g = Gemm(f, w3, bias)  [g2] y = Gemm(g, w4) }""",
        w1=weight(8, 4, 1, 1),
        w2=weight(8, 8, 1, 1),
        w3=weight(8, 8),
        w4=weight(8, 8),
        bias=normal(8),
        **norm_parameters(8),
    )


def test_states_switch_at_the_set_iterations():
    """T1"""
    scheduler = Scheduler(prepared(mlp(), niter_to_recording=1, niter_to_training=3))
    assert [scheduler.step() for _ in range(5)] == [State.FLOAT, *[State.RECORDING] * 2, *[State.TRAINING] * 2]


@pytest.mark.parametrize(("recording", "training"), [(0, None), (2, 2), (3, 1), (-1, 4)])
def test_a_schedule_out_of_order_is_an_error(recording, training):
    """T1"""
    with pytest.raises(InputError, match="0 <= niter_to_recording < niter_to_training"):
        Scheduler(prepared(mlp(), niter_to_recording=recording, niter_to_training=training))


def test_recording_passes_values_unchanged_and_trains_nothing():
    """T2"""
    network = prepared(source := chain(), niter_to_recording=1, niter_to_training=3, learn_scales=True)
    optimizer = torch.optim.SGD(network.weights.parameters(), 0.01, momentum=0.9, weight_decay=0.1)
    scheduler, feed = Scheduler(network, optimizer), noise(source)
    np.testing.assert_allclose(network(**feed).detach(), run(source, feed)[0], 1e-4, 1e-5)
    moved = []
    for _ in range(4):
        before, floats = copy.deepcopy(network), network.eval()(**feed)
        if scheduler.step() is State.RECORDING:
            assert torch.equal(network.train()(**feed), floats)
        learn(network.train(), optimizer, source)
        moved.append(
            any(not torch.equal(*pair) for pair in zip(before.parameters(), network.parameters(), strict=True))
        )
    assert moved == [True, False, False, True]
    assert set(optimizer.param_groups[1]["params"]) == set(network.quantizers.parameters())


@pytest.mark.parametrize(
    ("settings", "left"),
    [({}, {"BatchNormalization"}), ({"bn_self_folding": True}, {"Mul", "Add"}), ({"bn_folding": True}, set())],
)
def test_batch_norm_is_folded_as_configured(settings, left):
    """T2"""
    network = recorded(source := chain(), **settings)
    assert set(ops(exported(network).model)) & {"BatchNormalization", "Mul", "Add"} == left
    assert_agree(network, source)


def test_training_freezes_the_scales_and_a_tensor_with_no_record_stays_float():
    """T3"""
    network = prepared(source := mlp(), pow2="NOTROUND", recorder_activation="AbsMax")
    scheduler, x = Scheduler(network), normal(8, 32)
    scheduler.step()
    network(x)
    network.quantizer_at["second", 0].recorder.batches.zero_()
    scheduler.step()
    network(x * 100)
    assert quantized(network) == {"first", "relu"}
    assert operand(exported(network).model, "first", 0)[1] == pytest.approx(2 * np.abs(x).max() / 255)
    assert_agree(network, source)
    assert ops(exported(prepared(source)).model) == ops(source)


def test_the_defaults_are_nnablas():
    """T4"""
    config = asdict(Config())
    off = "zero_point channel_wise channel_last narrow_range bn_folding bn_self_folding skip_bias record_layers"
    assert not any(config[name] for name in off.split())
    assert [config[name] for name in "dtype pow2 round_mode recorder_weight recorder_activation".split()] == [
        *("int8", "ROUND", "HALF_TO_EVEN", "MinMaxMinMax", "MaxMva")
    ]
    assert quantized(recorded(chain(), **EVERY_LAYER)) == {"c1", "relu", "c2", "pool", "flat", "g1", "g2"}
    preset = recorded(chain(), config=Config.tensorrt(niter_to_training=1, **EVERY_LAYER))
    assert quantized(preset) == {"c1", "relu", "c2", "g1", "g2"} and "norm" not in types(exported(preset))


def test_channel_last_takes_nhwc():
    """T4"""
    source, x = chain(), normal(8, 3, 3, 4)
    network = qat.prepare(source, Config(channel_last=True), data=x)
    np.testing.assert_allclose(network(x).detach(), run(source, {"x": x.transpose(0, 3, 1, 2)})[0], 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("recorder", "peak"),
    [
        ("MinMaxMinMax", 8),
        ("MinMaxMva", 0.99 * 4 + 0.01 * 8),
        ("AbsMax", 8),
        ("MaxMax", 6),
        ("MaxMva", 0.99 * 2 + 0.01 * 6),
    ],
)
@pytest.mark.parametrize(("narrow", "steps"), [(False, 255), (True, 254)])
def test_recorders(recorder, peak, narrow, steps):
    """T5, T6: averages start at the first batch."""
    network = prepared(mlp(), niter_to_training=2, recorder_activation=recorder, narrow_range=narrow, pow2="NOTROUND")
    scheduler = Scheduler(network)
    for low, high in ((-4, 2), (-8, 6)):
        scheduler.step()
        network(np.linspace(low, high, 32)[None])
    scheduler.step()
    result = exported(network).model
    assert operand(result, "first", 0)[1] == pytest.approx(2 * peak / steps)
    assert operand(result, "first", 1)[1] == pytest.approx(
        2 * np.abs(network.blueprint.model.nodes()[0].constant(1)).max() / steps
    )


def test_recorders_clip_no_positive_data_and_never_give_a_zero_scale():
    """T6"""
    for kind, values, peak in (
        ("MinMaxMinMax", [0, 6], 6),
        ("MaxMax", [-3, -1], 1),
        ("MaxMva", [-3, -1], 1),
        ("AbsMax", [0, 0], 1),
    ):
        recorder = Recorder(kind)
        recorder.record(torch.tensor(values, dtype=torch.float32))
        assert recorder.peak() == peak
    network = prepared(mlp())
    Scheduler(network).step()
    with pytest.raises(InputError, match="input of 'first' holds NaN"):
        network(np.full((1, 32), np.nan))


@pytest.mark.parametrize(("pow2", "scale"), [("CEIL", 2**-6), ("ROUND", 2**-7), ("FLOOR", 2**-7), ("NOTROUND", 0.01)])
def test_power_of_two_scales(pow2, scale):
    """T7"""
    network = recorded(mlp(), {"x": np.full((1, 32), 0.01 * 255 / 2)}, pow2=pow2)
    assert operand(exported(network).model, "first", 0)[1] == pytest.approx(scale, 1e-6)


@pytest.mark.parametrize(
    ("settings", "integers"),
    [
        ({}, [2, -2, -128, 127]),
        ({"round_mode": "HALF_AWAY_FROM_ZERO"}, [3, -3, -128, 127]),
        ({"narrow_range": True}, [2, -2, -127, 127]),
    ],
)
def test_rounding_and_range_export_exactly_for_weights_and_the_rest_is_said(settings, integers):
    """T8"""
    source = model("(float[N,1] x) => (float[N,4] y) { [layer] y = MatMul(x, w) }", w=[[2.5, -2.5, -140, 140]])
    result = exported(recorded(source, **settings))
    found, scale = operand(result.model, "layer", 1)
    assert scale == 1 and found.ravel().tolist() == integers
    assert ("TensorRT rounds activations half to even" in result.summary()) == bool(settings)


def test_position_both_quantizes_outputs_too():
    """T9"""
    settings = {"record_layers": ["Conv"], "bn_folding": True, **EVERY_LAYER}
    assert quantized(recorded(chain(), **settings)) == {"c1", "c2"}
    both = recorded(source := chain(), recorder_position="BOTH", **settings)
    assert quantized(both) == {"c1", "relu", "c2", "pool"}
    assert_agree(both, source)


@pytest.mark.parametrize("join", ["Add", "Concat<axis=1>"])
def test_a_tensor_has_one_recorder_and_a_join_shares_one(join):
    """T9"""
    source = model(
        "(float[N,4] x, float[N,4] z) => (float[N,?] y, float[N,4] r) "
        f"{{ [relu] r = Relu(x)  [join] y = {join}(x, z) }}"
    )
    network = recorded(source, {"x": np.full((1, 4), 1.0), "z": np.full((1, 4), 5.0)}, pow2="NOTROUND")
    result = exported(network).model
    assert len(network.quantizers) == 1 and ops(result)["QuantizeLinear"] == 2
    assert [operand(result, *place)[1] for place in (("relu", 0), ("join", 0), ("join", 1))] == pytest.approx(
        [10 / 255] * 3
    )


def test_the_first_and_last_layers_are_skipped():
    """T10"""
    layers = {"c1", "c2", "g1", "g2"}
    assert quantized(recorded(chain())) & layers == {"c2", "g1"}
    assert quantized(recorded(chain(), **EVERY_LAYER)) >= layers


@pytest.mark.parametrize("channel_wise", [False, True])
def test_a_bias_is_a_multiple_of_both_scales_and_is_not_clamped_to_int8(channel_wise):
    """T11"""
    source = chain()
    result = exported(network := recorded(source, channel_wise=channel_wise)).model
    steps = weights(result)[node(result, "c2").input[2]] / (operand(result, "c2", 0)[1] * operand(result, "c2", 1)[1])
    assert np.array_equal(steps, np.rint(steps)) and np.abs(steps).max() > 127
    assert operand(result, "c2", 1)[1].shape == ((8,) if channel_wise else ())
    assert_agree(network, source)
    plain = exported(recorded(source, skip_bias=True)).model
    assert np.array_equal(weights(plain)[node(plain, "c2").input[2]], weights(source)["bias"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision_mode": "QNN"}, "The exported engine is the form that uses integers"),
        ({"precision_mode": "MIXED_QNN"}, "is 'SIM_QNN'"),
        ({"zero_point": True}, "no zero points"),
        ({"recorder_weight": "Mean"}, "Choose from MinMaxMinMax"),
        ({"record_layers": ["Convolution"]}, "not an ONNX operator"),
    ],
)
def test_settings_that_cannot_be_had_are_errors(settings, message):
    """T12"""
    with pytest.raises(InputError, match=message):
        Config(**settings)


def test_weights_get_the_straight_through_gradient_and_scales_none():
    """T12, T13"""
    source = model("(float[N,4] x) => (float[N,3] y) { [layer] y = MatMul(x, w) }", w=normal(4, 3))
    network, x = recorded(source), torch.tensor(normal(5, 4, scale=10), requires_grad=True)
    network(x).sum().backward()
    result = exported(network).model
    (_, step), (integers, scale) = operand(result, "layer", 0), operand(result, "layer", 1)
    assert ops(result) == {"QuantizeLinear": 1, "DequantizeLinear": 2, "MatMul": 1}
    rounded = np.clip(np.rint(x.detach().numpy() / step), -128, 127) * step
    np.testing.assert_allclose(network.weights[0].values.grad, rounded.T @ np.ones((5, 3)), 1e-5)
    np.testing.assert_allclose(x.grad, np.ones((5, 3)) @ (integers * scale).T, 1e-5)
    assert all(each.grad is None for each in network.quantizers.parameters())


def test_the_learning_rate_is_scaled_once():
    """T14"""
    network = prepared(mlp())
    optimizer = torch.optim.SGD(network.parameters(), 0.5)
    scheduler = Scheduler(network, optimizer, optimizer)
    assert [scheduler.step() and optimizer.param_groups[0]["lr"] for _ in range(4)] == [0.5, 0.05, 0.05, 0.05]


def test_the_evaluation_graph_shares_all_changes_no_record_and_is_what_is_saved():
    """T15"""
    text = "(float[N,32] x) => (float[N,32] y) { h = MatMul(x, a)  d = Dropout(h, ratio, yes)  y = MatMul(d, b) }"
    source = model(text, a=weight(32, 32), b=weight(32, 32), ratio=0.5, yes=True)
    network, x = prepared(source), normal(8, 32)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    scheduler = Scheduler(network, optimizer)
    scheduler.step()
    assert not torch.equal(network(x), network(x))
    records = copy.deepcopy(network.state_dict())
    assert torch.equal(network.eval()(x * 100), network(x * 100))
    assert all(torch.equal(each, records[name]) for name, each in network.state_dict().items())
    scheduler.step()
    before = network(x)
    learn(network.train(), optimizer, source)
    assert not torch.equal(network.eval()(x), before) and "Dropout" not in ops(exported(network).model)
    assert_agree(network, source)


def test_a_loop_resumes_from_its_state():
    network, other = recorded(source := convnet()), prepared(source)
    other.load_state_dict(network.state_dict())
    scheduler = Scheduler(other)
    scheduler.load_state_dict({"iteration": 2})
    assert scheduler.step() is State.TRAINING and torch.equal(network(x := normal(2, 16, 8, 8)), other(x))


def uneven():
    """Channels of very different size, after an activation that balancing cannot fold across."""
    return model(
        """(float[N,64] x) => (float[N,64] y) {
            [first] h = MatMul(x, a)  s = Add(h, bias)  g = HardSwish(s)  [second] y = Gemm(g, b) }""",
        a=weight(64, 64) * (sizes := np.geomspace(0.1, 30, 64)),
        b=weight(64, 64) / sizes[:, None],
        bias=normal(64),
    )


@pytest.mark.parametrize("dtype", ["int8", "fp8", "int4"])
@pytest.mark.parametrize("make", [convnet, uneven])
def test_training_starts_at_the_post_training_result_and_exports_what_it_learned(dtype, make):
    source = make()
    data, feed = noise(source, 128), noise(source)
    start = trtamp.compile(source, precision=dtype, data=data, level="O0", tolerance="none", engine=False)
    network = qat.prepare(source, Config.from_post_training(dtype=dtype), data=data, level="O0")
    assert types(exported(network)) == types(start) and ops(exported(network).model) == ops(start.model)
    assert sqnr(run(start.model, feed)[0], network(**feed).detach().numpy()) > 50
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(3):
        learn(network, optimizer, source)
    assert sqnr(run(start.model, feed)[0], network(**feed).detach().numpy()) < 40
    assert_agree(network, source)


def test_a_trained_layer_can_fall_back_in_its_plan():
    source = uneven()
    network, feed = qat.prepare(source, Config.from_post_training(), data=noise(source, 128)), noise(source)
    assert network.factors_at
    plan = qat.trained_plan(network)
    wide = plan.replace(nodes={name: each.replace(type="fp32") for name, each in plan.nodes.items()})
    assert (
        sqnr(
            run(source, feed)[0], run(trtamp.compile(source, plan=wide, tolerance="none", engine=False).model, feed)[0]
        )
        > 35
    )


@pytest.mark.rtx
def test_the_engine_builds_with_the_learned_scales_unchanged():
    network = qat.prepare(source := convnet(), Config.from_post_training(), data=noise(source))
    before = {place: each.scale().detach() for place, each in network.quantizer_at.items()}
    learn(network, torch.optim.Adam(network.parameters(), 0.02), source)
    result = qat.export(network, backend="rtx", gpu="sm89")
    assert sum(each.eight_bit for each in result.manifest.engine.layers) >= 3
    for place, quantizer in network.quantizer_at.items():
        assert not torch.equal(quantizer.scale(), before[place])
        assert operand(result.model, *place)[1].ravel().tolist() == quantizer.scale().ravel().tolist()


@pytest.mark.parametrize(
    ("text", "fused"),
    [
        ("d = Div(x, root)  e = Erf(d)  g = Add(e, one)  m = Mul(x, g)  y = Mul(m, half)", True),
        ("d = Div(x, root)  e = Erf(d)  g = Add(one, e)  m = Mul(half, x)  y = Mul(m, g)", True),
        ("d = Div(x, half)  e = Erf(d)  g = Add(e, one)  m = Mul(x, g)  y = Mul(m, half)", False),
        ("d = Div(x, root)  e = Erf(d)  g = Add(e, one)  m = Mul(d, g)  y = Mul(m, half)", False),
    ],
)
def test_a_spelled_out_gelu_runs_as_one_operator(text, fused):
    source = model(f"(float[N,8] x) => (float[N,8] y) {{ {text} }}", root=2**0.5, one=1.0, half=0.5)
    network, feed = prepared(source, placement="fused"), noise(source)
    assert ([each.op for each in network.blueprint.student.nodes()] == ["Gelu"]) == fused
    np.testing.assert_allclose(network(**feed), run(source, feed)[0], 1e-5, 1e-6)
    assert_agree(recorded(source), source)


def test_wrong_inputs_are_named():
    network = prepared(mlp())
    with pytest.raises(InputError, match="takes the inputs 'x'"):
        network(image=normal(1, 32))
    with pytest.raises(InputError, match=r"MatMul 'first' fails on the shapes \[\[1, 31\]"):
        network(normal(1, 31))
