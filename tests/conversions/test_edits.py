import json

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import (
    convnet,
    interface,
    mlp,
    model,
    noise,
    norm_parameters,
    normal,
    ops,
    reseed,
    run,
    standardised,
    weight,
    weights,
)

import trtamp
from trtamp import InputError, conversions
from trtamp.cli import main
from trtamp.graph.load import load_model
from trtamp.graph.sparsity import has_sparse_layers

STATISTICS = "gain, offset, mean, variance"


def converted(source, **options):
    onnx.checker.check_model(proto := trtamp.convert(source, **options).model, full_check=True)
    return proto


def sequence(proto):
    return [each.op_type for each in proto.graph.node]


def shapes(values):
    return [[dim.dim_param or dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in values]


def assert_close(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def test_test_mode_gives_the_network_built_for_inference():
    """G8"""
    constants = {"w": normal(4, 4, 1), "ratio": 0.5, "yes": True, **norm_parameters(4)}
    training = model(
        f"""(float[2,4,3] x) => (float[2,4,3] y, float[4] m) {{
            c = Conv(x, w)  n, m, v = BatchNormalization<training_mode=1>(c, {STATISTICS})
            d = Dropout(n, ratio, yes)  r = Relu(d)  y = Dropout(r, ratio, yes) }}""",
        **constants,
    )
    inference = model(
        "(float[2,4,3] x) => (float[2,4,3] y) "
        f"{{ c = Conv(x, w)  n = BatchNormalization(c, {STATISTICS})  y = Relu(n) }}",
        **constants,
    )
    result, feed = converted(training, test_mode=True), noise(training, 1)
    assert sequence(result) == sequence(inference) and interface(result) == interface(inference)
    assert_close(run(result, feed), run(inference, feed))
    folded = converted(training, test_mode=True, fold_bn=True)
    assert sequence(folded) == ["Conv", "Relu"]
    assert_close(run(folded, feed), run(inference, feed))
    assert sequence(converted(training, test_mode=True, remove="Relu")) == ["Conv", "BatchNormalization"]


def test_test_mode_drops_the_switch_and_keeps_a_mask_that_is_read():
    """G8"""
    source = model("(float[8] x, bool on) => (float[8] y, bool[8] kept) { y, kept = Dropout(x, ratio, on) }", ratio=0.5)
    values, kept = run(converted(source, test_mode=True), {"x": (x := normal(8))})
    assert np.array_equal(values, x) and kept.all()


def test_removed_nodes_are_bypassed_at_the_ends_too():
    """G9"""
    source = model(
        f"""(float[2,4,3] x) => (float[2,4,3] y) {{
            a = Mul(two, x)  c = Conv(a, w)  n = BatchNormalization(c, {STATISTICS})  r = Relu(n)  y = Mul(r, two) }}""",
        two=2.0,
        w=normal(4, 4, 1),
        **norm_parameters(4),
    )
    result, feed = converted(source, remove=["Mul", "BatchNormalization"]), noise(source, 1)
    assert sequence(result) == ["Conv", "Relu"] and interface(result) == interface(source)
    assert set(weights(result)) == {"w"}
    assert_close(run(result, feed), [np.maximum(weights(source)["w"][..., 0] @ feed["x"], 0)])
    assert sequence(converted(source, remove=list(ops(source)))) == ["Identity"]


@pytest.mark.parametrize(
    ("text", "op", "message"),
    [
        ("(float[2,4] x) => (float[2,6] y) { y = MatMul(x, w) }", "MatMul", r"shape \[2, 4\] into \[2, 6\]"),
        ("(float[2,4] x) => (int32[2,4] y) { y = Cast<to=6>(x) }", "Cast", "turns float32 into int32"),
        (
            "(float[1,1,?] x) => (float[1,1,?] y) { y = MaxPool<kernel_shape=[2]>(x) }",
            "MaxPool",
            "may change the shape",
        ),
        ("(float[2,4] x) => (float[2,4] y) { y = Relu(x) }", "relu", "matches no node. Did you mean 'Relu'"),
    ],
)
def test_removal_is_refused_where_a_shape_or_type_would_change(text, op, message):
    """G9"""
    with pytest.raises(InputError, match=message):
        trtamp.convert(model(text, w=normal(4, 6)), remove=op)


@pytest.mark.parametrize("places", [(5,), (5, 6), (5, 6, 7)])
def test_channels_last_gives_equal_results_on_transposed_input(places):
    """G10"""
    sizes = ",".join(map(str, places))
    source = model(
        f"""(float[N,3,{sizes}] x, float[N,2,2,2] other) => (float[N,8,{sizes}] map, float[N,2] y, float[N,2,2,2] z) {{
            c = Conv(x, w)  n = BatchNormalization(c, {STATISTICS})  map = Concat<axis=1>(n, c)
            f = Flatten(map)  y = Gemm(f, g)  z = MatMul(other, other) }}""",
        w=normal(4, 3, *[1] * len(places)),
        g=weight(8 * np.prod(places), 2),
        **norm_parameters(4),
    )
    last, feed = converted(source, channels_last=True), noise(source, 2)
    assert shapes(last.graph.input) == [["N", *places, 3], ["N", 2, 2, 2]]
    assert sequence(last) == ["Transpose", *sequence(source), "Transpose"]
    expected = run(source, feed)
    assert_close(
        run(last, feed | {"x": np.moveaxis(feed["x"], 1, -1)}), [np.moveaxis(expected[0], 1, -1), *expected[1:]]
    )
    assert trtamp.convert(last, channels_last=True).steps[0].changes == 0
    back = converted(last, channels_first=True)
    assert sequence(back) == sequence(source) and interface(back) == interface(source)
    assert_close(run(back, feed), expected)


def test_only_the_named_tensors_change_layout():
    """G10"""
    result = converted(convnet(), channels_last=True, layout_of="x")
    assert shapes([*result.graph.input, *result.graph.output]) == [["N", 8, 8, 16], ["N", 16, 8, 8]]
    with pytest.raises(InputError, match="'image' is not an input or output"):
        trtamp.convert(convnet(), channels_last=True, layout_of="image")
    with pytest.raises(InputError, match="looks like an image"):
        trtamp.convert(mlp(), channels_first=True)


def test_a_copy_has_equal_structure_and_values():
    """G11"""
    source = convnet()
    copy, feed = converted(source), noise(source, 2)
    assert list(map(onnx.printer.to_text, copy.graph.node)) == list(map(onnx.printer.to_text, source.graph.node))
    assert interface(copy) == interface(source)
    assert np.array_equal(run(copy, feed)[0], run(source, feed)[0])


def baked(kind, b):
    """Graphs as exporters write them for a fixed batch `b`."""
    ints = lambda *values: np.int64(values)  # noqa: E731
    body, constants = {
        "flatten": ("f = Reshape(x, s)  y = MatMul(f, w)", {"s": ints(b, -1), "w": normal(24, 6)}),
        "heads": (
            """h = Reshape(x, split)  t = Transpose<perm=[0,2,1,3]>(h)  m = Reshape(t, merged)  s = Softmax(m)
               y = Reshape(s, whole)""",
            {"split": ints(b, 4, 2, 3), "merged": ints(2 * b, -1, 3), "whole": ints(b, 24)},
        ),
        "tokens first": (
            """t = Transpose<perm=[1,0,2]>(x)  r = Reshape(t, rows)  m = MatMul(r, w)  h = Reshape(m, heads)
               s = Softmax<axis=0>(h)  u = Reshape(s, back)  v = Transpose<perm=[1,0,2]>(u)  y = Flatten(v)""",
            {"rows": ints(4 * b, 6), "w": normal(6, 6), "heads": ints(4, 2 * b, 3), "back": ints(4, b, 6)},
        ),
        "class token": (
            "c = Concat<axis=1>(token, x)  a = Add(c, places)  y = Flatten(a)",
            {"token": normal(1, 1, 6).repeat(b, 0), "places": normal(1, 5, 6).repeat(b, 0)},
        ),
        "expanded": (
            "s = Shape(x)  e = Expand(rows, s)  a = Mul(x, e)  y = Flatten(a)",
            {"rows": normal(1, 4, 1).repeat(b, 0)},
        ),
        "resize": ("r = Resize(x, , , sizes)  y = Flatten(r)", {"sizes": ints(b, 4, 12)}),
        "computed": (
            "s = Shape<start=2>(x)  c = Concat<axis=0>(lead, s)  r = Reshape(x, c)  y = Flatten(r)",
            {"lead": ints(b, 2, 2)},
        ),
        "first state": (
            """t = Transpose<perm=[1,0,2]>(x)  e = Expand(one, state)  all, h = RNN<hidden_size=2>(t, w, r, , , e)
               y = Reshape(h, rows)""",
            {"one": normal(2), "state": ints(1, b, 2), "w": normal(1, 2, 6), "r": normal(1, 2, 2), "rows": ints(b, 2)},
        ),
    }[kind]
    return model(f"(float[{b},4,6] x) => (float[{b},?] y) {{ {body} }}", **constants)


@pytest.mark.parametrize(
    "kind", ["flatten", "heads", "tokens first", "class token", "expanded", "resize", "computed", "first state"]
)
@pytest.mark.parametrize("old", [1, 2, 4])
@pytest.mark.parametrize("new", [128, "dynamic"])
def test_rebatching_repairs_baked_constants(kind, old, new):
    """G11"""
    source, x = baked(kind, old), normal(128, 4, 6)
    result = converted(source, batch=new)
    assert [each[0] for each in shapes([*result.graph.input, *result.graph.output])] == [
        new if new == 128 else "batch"
    ] * 2
    assert_close(
        run(result, {"x": x}), [np.concatenate([run(source, {"x": part})[0] for part in x.reshape(-1, old, 4, 6)])]
    )
    assert all(np.array_equal(weights(result)[name], each) for name, each in weights(source).items() if name in "wr")


def test_an_axis_with_a_name_of_its_own_is_not_the_batch():
    """G11"""
    text = """(float[N,4] x, float[classes,4] w, float[unk__7,4] z) => (float[N,classes] y) {
        s = Add(x, z)  y = Gemm<transB=1>(s, w) }"""
    result = converted(model(text), batch=3, data=[{"x": normal(2, 4), "w": normal(5, 4), "z": normal(2, 4)}])
    assert shapes([*result.graph.input, *result.graph.output]) == [[3, 4], ["classes", 4], [3, 4], [3, "classes"]]


def test_a_dynamic_batch_can_be_fixed_and_old_data_is_then_an_error():
    """G11"""
    result = converted(mlp(), batch=1)
    assert shapes([*result.graph.input, *result.graph.output]) == [[1, 32], [1, 32]]
    with pytest.raises(InputError, match=r"the shape \[8, 31\]"):
        trtamp.convert(result, batch=4, data=normal(8, 31))


@pytest.mark.parametrize("new", [3, 1000, "dynamic"])
@pytest.mark.parametrize(
    ("old", "body"),
    [(2, "y = Add(x, each)"), (1, "y = Softmax<axis=0>(x)"), (1, "m = ReduceMax<axes=[0]>(x)  y = Sub(x, m)")],
)
def test_a_model_that_mixes_samples_is_not_rebatched(new, old, body):
    """G11"""
    source = model(f"(float[{old},4] x) => (float[{old},4] y) {{ {body} }}", each=normal(2, 4))
    with pytest.raises(InputError, match=r"Cannot change the batch.*'y' would change"):
        trtamp.convert(source, batch=new)


@pytest.mark.parametrize(
    ("shapes", "layer", "kernel", "channel"),
    [
        ("float[2,4,5,5] x) => (float[2,6,4,4]", "y = Conv(x, w, b)", (6, 4, 2, 2), np.s_[4]),
        ("float[2,6,5,5] x) => (float[2,6,4,4]", "y = Conv<group=6>(x, w, b)", (6, 1, 2, 2), np.s_[4]),
        ("float[2,4,3,3] x) => (float[2,6,4,4]", "y = ConvTranspose(x, w, b)", (4, 6, 2, 2), np.s_[:, 4]),
        ("float[2,4,3,3] x) => (float[2,6,4,4]", "y = ConvTranspose<group=2>(x, w, b)", (4, 3, 2, 2), np.s_[2:, 1]),
        ("float[2,6,3,3] x) => (float[2,6,4,4]", "y = ConvTranspose<group=6>(x, w, b)", (6, 1, 2, 2), np.s_[4]),
        ("float[2,4] x) => (float[2,6]", "y = Gemm<transB=1>(x, w, b)", (6, 4), np.s_[4]),
        ("float[2,4] x) => (float[2,6]", "m = MatMul(x, w)  y = Add(m, b)", (4, 6), np.s_[:, 4]),
    ],
)
def test_pruning_matches_hand_pruning(shapes, layer, kernel, channel):
    """G12"""
    w, b, text = np.abs(normal(*kernel)) + 1, normal(6), f"({shapes} y) {{ {layer} }}"
    w[channel] = 0.25
    source, energy = model(text, w=w, b=b), w[channel].size / 16
    assert np.array_equal(weights(converted(source, prune=energy * 0.999))["w"], w)
    assert np.array_equal(
        weights(converted(source, prune=energy, prune_ops="Gemm" if "Conv" in layer else "Conv"))["w"], w
    )
    result, feed = converted(source, prune=energy), noise(source, 1)
    w[channel] = b[4] = 0
    assert np.array_equal(weights(result)["w"], w) and np.array_equal(weights(result)["b"], b)
    np.testing.assert_allclose(run(result, feed)[0], run(model(text, w=w, b=b), feed)[0], rtol=2e-6, atol=3e-8)


@given(st.integers(0, 99))
def test_two_of_four_keeps_the_largest_weights(seed):
    reseed(str(seed))
    source = convnet()
    result = converted(source, prune="2:4")
    assert has_sparse_layers(load_model(result))
    for name in "abw":
        before, after = (np.moveaxis(weights(each)[name], 1, -1).reshape(-1, 4) for each in (source, result))
        assert np.array_equal(after, np.where(np.abs(before) >= np.sort(np.abs(before))[:, 2:3], before, 0))


def test_two_of_four_leaves_layers_that_sparse_kernels_cannot_run():
    source = model("(float[1,12,3,3] x) => (float[1,16,1,1] y) { y = Conv(x, w) }", w=normal(16, 12, 3, 3))
    assert trtamp.convert(source, prune="2:4").steps[0].changes == 0


def test_a_users_pass_composes_and_is_held_to_the_values():
    def relu_as_clip(graph):
        for node in [each for each in graph.nodes() if each.op == "Relu"]:
            node.op = "Clip"
            node.inputs.append(conversions.Builder(graph).constant("zero", np.float32(0)))

    def relu_as_tanh(graph):
        graph.nodes()[1].op = "Tanh"

    result = trtamp.convert(mlp(), passes=[conversions.rebatch(2), relu_as_tanh, relu_as_clip])
    assert sequence(result.model) == ["MatMul", "Clip", "MatMul"]
    assert [bool(step.declined) for step in result.steps] == [False, True, False]
    on_purpose = conversions.Conversion("tanh", relu_as_tanh, keeps_values=False)
    assert "Tanh" in sequence(converted(mlp(), passes=[on_purpose, conversions.rebatch(2)]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 0}, "Cannot read --batch"),
        ({"batch": "2.5"}, "Cannot read --batch"),
        ({"prune": "nan"}, "Cannot read --prune"),
        ({"prune": -1}, "Cannot read --prune"),
        ({"prune": 1, "prune_ops": "Relu"}, "Unknown operator to prune"),
        ({"prune_ops": "Conv"}, "Add --prune"),
        ({"samples": 4}, "Add --data"),
        ({"layout_of": "x"}, "Add --channels-last"),
        ({"channels_last": True, "channels_first": True}, "Choose one"),
        ({"passes": [conversions.fold_bn]}, r"Call it: fold_bn\(\)"),
        ({"passes": ["fold"]}, "not str"),
    ],
)
def test_bad_options_name_the_way_out(options, message):
    with pytest.raises(InputError, match=message):
        trtamp.convert(mlp(), **options)


def test_the_command_writes_a_file_and_never_over_its_source(tmp_path, capsys):
    onnx.save(convnet(), source := tmp_path / "source.onnx")
    before, output = source.read_bytes(), tmp_path / "new/out.onnx"
    assert main(["convert", str(source), "-o", str(output), "--channels-last", "--batch", "4", "--json"]) == 0
    assert [each["largest_error"] < 1e-4 for each in json.loads(capsys.readouterr().out)["steps"]] == [True, True]
    assert shapes(onnx.load(output).graph.input) == [[4, 8, 8, 16]] and list(output.parent.iterdir()) == [output]
    assert main(["convert", str(source), "-o", str(source), "--prune", "2:4"]) == 2
    assert "would be lost" in capsys.readouterr().err and source.read_bytes() == before


@pytest.mark.rtx
def test_converted_models_build():
    """G10, G11"""
    result = trtamp.convert(convnet(), channels_last=True, batch=8, prune="2:4")
    assert trtamp.compile(result.model, tolerance="none", backend="rtx", gpu="sm89").engine


def test_test_mode_leaves_the_standardisation_of_a_weight():
    source = standardised()
    feed = noise(source)
    np.testing.assert_array_equal(run(converted(source, test_mode=True), feed)[0], run(source, feed)[0])


def test_running_a_training_graph_never_changes_its_stored_statistics():
    stored = norm_parameters(2048)  # large enough to be lent to ONNX Runtime, and not copied
    source = model(
        f"(float[N,2048] x) => (float[N,2048] y) {{ y, m, v = BatchNormalization<training_mode=1>(x, {STATISTICS}) }}",
        **stored,
    )
    found = weights(converted(source, test_mode=True, batch=2))
    for name in ("mean", "variance"):
        np.testing.assert_array_equal(found[name], stored[name])
