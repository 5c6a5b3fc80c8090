import kit
import numpy as np
import onnx.version_converter
import pytest
from equivalence import HAS_BUILDER, all_ops, assert_same_values, below, check, compiled, declines, feeds_for, graph
from kit import normal, weight

import trtamp
from trtamp.runtime.targets import has_gpu


def image(node, results="float[A,B,C,D] y", shape="N,4,H,W", opset=20, **constants):
    return graph(f"(float[{shape}] x) => ({results}) {{ {node} }}", opset, **constants)


def test_group_norm_with_one_group_gets_an_engine_of_its_own():
    constants = {"a": normal(4), "b": normal(4)}
    result = check(
        source := image("y = GroupNormalization<num_groups=1>(x, a, b)", opset=21, **constants), "GroupNormalization"
    )
    other = image("y = InstanceNormalization(x, a, b)", opset=21, **constants)
    if result.engine:
        shapes = "x:1x4x8x8"
        assert (
            trtamp.build(source, shapes=shapes, gpu="sm89").engine
            != trtamp.build(other, shapes=shapes, gpu="sm89").engine
        )
    two = image("y = GroupNormalization<num_groups=2>(x, a, b)", opset=21, **constants)
    assert "GroupNormalization" in all_ops(compiled(two, feeds_for(two)).model)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
@pytest.mark.parametrize(
    "nodes",
    [
        'c = Slice(i, zero, one, one)  s = Shape(u)  e = Expand(c, s)  y = ScatterElements<reduction="%s">(x, e, u)',
        'y = ScatterElements<reduction="%s">(x, i, u)',
        'c = Slice(i, zero, two, one)  v = Slice(u, zero, two, one)  y = ScatterElements<reduction="%s">(x, c, v)',
        'c = Slice(i, zero, one, one)  y = ScatterND<reduction="%s">(x, c, u)',
        'c = Slice(i, zero, two, one)  v = Gather<axis=1>(u, first)  y = ScatterND<reduction="%s">(x, c, v)',
    ],
)
def test_scatters_that_reduce(reduction, nodes):
    text = f"(float[T,4] x, int64[L,4] i, float[L,4] u) => (float[T,4] y) {{ {nodes % reduction} }}"
    check(graph(text, zero=[0], one=[1], two=[2], first=0), ("ScatterElements", "ScatterND"), i=below(4, -4))


def test_a_scatter_says_what_it_costs_and_stays_where_a_plugin_does_it():
    text = '(float[%d,4] x, int64[%d,4] i, float[%d,4] u) => (float[A,4] y) { [sum] y = ScatterElements<reduction="add">(x, i, u) }'
    source = graph(text % (500, 9, 9))
    feeds = feeds_for(source, i=below(500))
    assert (
        "'sum' (ScatterElements) as it stands. Its exact equivalent does about 500 times"
        in compiled(source, feeds).summary()
    )
    assert "ScatterElements" in all_ops(compiled(source, feeds, backend="tensorrt").model)
    declines(graph(text % (90_000, 90_000, 90_000)), "comparisons. Use --backend tensorrt", i=below(500))


@pytest.mark.parametrize(
    "attributes",
    [
        'mode="linear", antialias=1',
        'mode="cubic", antialias=1, cubic_coeff_a=-0.5, exclude_outside=1',
        'mode="cubic", antialias=1, coordinate_transformation_mode="pytorch_half_pixel"',
        'mode="linear", antialias=1, coordinate_transformation_mode="align_corners"',
        'mode="linear", coordinate_transformation_mode="half_pixel_symmetric"',
        'mode="nearest", coordinate_transformation_mode="half_pixel_symmetric"',
    ],
)
@pytest.mark.parametrize("operands", ["(x, , down)", "(x, , mixed)", "(x, , , sizes)"])
@pytest.mark.parametrize("shape", ["N,4,H,W", "N,4,17,11"])
def test_resize_in_modes_that_tensorrt_lacks(attributes, operands, shape):
    nodes = f"s = Shape(x)  lead = Slice(s, zero, two)  sizes = Concat<axis=0>(lead, new)  y = Resize<{attributes}>{operands}"
    check(
        image(nodes, shape=shape, down=[1, 1, 0.4, 0.3], mixed=[1, 1, 1.7, 0.6], zero=[0], two=[2], new=[4, 5]),
        "Resize",
    )


@pytest.mark.parametrize(
    "node",
    [
        'Resize<mode="linear", axes=[2,3], keep_aspect_ratio_policy="not_larger">(x, , , sizes)',
        'Resize<mode="nearest", axes=[3,2], keep_aspect_ratio_policy="not_smaller">(x, , , sizes)',
        'Resize<mode="linear", axes=[2,3], coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=7.0>(x, region, , sizes)',
    ],
)
def test_resize_that_crops_or_keeps_the_aspect(node):
    check(image(f"y = {node}", sizes=[5, 8], region=[0.2, -0.1, 0.9, 1.2]), "Resize")


def test_resize_of_integers_declines_and_a_plain_one_stays():
    declines(
        graph(
            '(uint8[1,3,8,8] x) => (uint8[1,3,4,4] y) { y = Resize<mode="linear", antialias=1>(x, , s) }',
            s=[1, 1, 0.5, 0.5],
        ),
        "integers",
    )
    plain = image('y = Resize<mode="linear">(x, , s)', s=[1, 1, 0.5, 0.5])
    assert "Resize" in all_ops(compiled(plain, feeds_for(plain)).model)


@pytest.mark.parametrize("settings", ["dilations=[2,3]", "dilations=[2,2], strides=[2,3], pads=[2,1,1,0], ceil_mode=1"])
@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ", "LpPool<p=3, "])
def test_dilated_pools(pool, settings):
    check(image(f"y = {pool}kernel_shape=[3,2], {settings}>(x)"), pool.partition("<")[0])


@pytest.mark.parametrize(
    "settings",
    [
        "strides=[2,2]",
        "pads=[1,1,1,1], storage_order=1",
        'auto_pad="SAME_LOWER", strides=[2,1]',
        "dilations=[2,1], strides=[2,2], ceil_mode=1",
    ],
)
def test_a_pools_indices_with_ties_going_to_the_first(settings):
    source = image(f"y, i = MaxPool<kernel_shape=[3,2], {settings}>(x)", "float[A,B,C,D] y, int64[A,B,C,D] i")
    check(source, "MaxPool", x=below(3))


def test_unpooling():
    nodes = "p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  s = Shape(x)  y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i, s)"
    check(image(nodes), ("MaxPool", "MaxUnpool"))


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("shape", ["N,2,320,320", "N,1,700,400"])
def test_windows_of_100_000_and_more(pool, shape):
    check(image(f"y = {pool}<kernel_shape=[320,320], strides=[320,320]>(x)", shape=shape), pool, x=below(9))


@pytest.mark.parametrize(
    ("settings", "blocks"),
    [("<strides=[3,2]>", 12), ("<strides=[2,2], pads=[1,0,1,1], dilations=[1,2]>", 20), ("", 64)],
)
def test_col2im(settings, blocks):
    check(image(f"y = Col2Im{settings}(x, size, block)", shape=f"N,12,{blocks}", size=[10, 9], block=[3, 2]), "Col2Im")


def test_col2im_of_a_dynamic_image_and_not_of_a_dynamic_block():
    nodes = "c = Conv(x, w)  flat = Reshape(c, rows)  size = Shape<start=2>(x)  y = Col2Im(flat, size, %s)"
    constants = {"w": weight(12, 4, 3, 2), "rows": [0, 0, -1]}
    check(image(nodes % "block", block=[3, 2], **constants), "Col2Im")
    declines(image("s = Shape<start=2>(x)  b = Min(s, block) " + nodes % "b", block=[3, 2], **constants), "block_shape")


@pytest.mark.parametrize(
    ("shape", "node", "opset"),
    [
        ("N,L,1", "DFT<onesided=1>(x)", 17),
        ("N,L,T,2", "DFT<axis=2, inverse=1>(x)", 17),
        ("N,16,T,2", "DFT(x, eight, one)", 20),
        ("N,5,1", "DFT<onesided=1>(x, eight)", 20),
        ("N,5,2", "DFT<onesided=1, inverse=1>(x)", 20),
        ("N,40,2", "STFT<onesided=0>(x, eight, window)", 17),
    ],
)
def test_fourier_transforms(shape, node, opset):
    rank = "A,B,C,D" if "T," in shape or "STFT" in node else "A,B,C"
    check(image(f"y = {node}", f"float[{rank}] y", shape, opset, eight=8, one=1, window=normal(16)), ("DFT", "STFT"))


def test_a_transform_too_long_for_a_matrix_declines():
    declines(image("y = DFT(x)", "float[A,B,C] y", "1,65536,1"), "65,536 points")


@pytest.mark.parametrize("settings", ["pads=[1,1,1,1]", "strides=[2,1], dilations=[1,2], pads=[0,2,1,0]"])
@pytest.mark.parametrize(("groups", "more"), [(1, ""), (2, ", b, mask")])
def test_deformable_convolutions(settings, groups, more):
    nodes = f"""offsets = Conv<{settings}>(x, shifter)  gate = Conv<{settings}>(x, gater)  mask = Sigmoid(gate)
        y = DeformConv<{settings}, group={groups}, offset_group={groups}>(x, w, offsets{more})"""
    constants = {"shifter": weight(12 * groups, 4, 3, 2, gain=2), "gater": weight(6 * groups, 4, 3, 2), "b": normal(6)}
    check(image(nodes, w=weight(6, 4 // groups, 3, 2), **constants), "DeformConv")


def roi_align(attributes):
    text = f"""(float[N,4,H,W] x, float[T,4] boxes, int64[T] images) => (float[T,4,3,2] y) {{
        [align] y = RoiAlign<output_height=3, output_width=2, {attributes}>(x, boxes, images) }}"""
    source = graph(text)
    return source, feeds_for(
        source, boxes=lambda shape, _: kit.random.uniform(-3, 8, shape) + np.array([0, 0, 9, 9]), images=below("N")
    )


@pytest.mark.parametrize(
    "attributes",
    ["sampling_ratio=2", 'sampling_ratio=1, spatial_scale=0.25, coordinate_transformation_mode="output_half_pixel"'],
)
def test_roi_align_with_boxes_over_the_edges_of_several_images(attributes):
    source, feeds = roi_align(attributes)
    check(source, "RoiAlign", feeds)


@pytest.mark.rtx
@pytest.mark.skipif(has_gpu(), reason="it builds with a driver")
def test_an_adaptive_roi_align_needs_only_a_driver():
    source, feeds = roi_align("sampling_ratio=0")
    assert "RoiAlign" in all_ops(compiled(source, feeds).model)
    with pytest.raises(trtamp.BuildError, match=r"'align' \(RoiAlign\): its plugin builds only with an NVIDIA driver"):
        compiled(source, feeds, engine=True)


@pytest.mark.parametrize("kind", [2, 12, 13])
@pytest.mark.parametrize(
    "node", ['BitShift<direction="LEFT">', 'BitShift<direction="RIGHT">', "BitwiseAnd", "BitwiseOr", "BitwiseXor"]
)
def test_bits_of_unsigned_types(kind, node):
    text = f"""(int64[N,8] x, int64[N,8] n) => (int64[N,8] y) {{
        a = Cast<to={kind}>(x)  b = Cast<to={kind}>(n)  c = {node}(a, b)  y = Cast<to=7>(c) }}"""
    check(
        graph(text),
        node.partition("<")[0],
        x=below(2**62, -(2**62)),
        n=below({2: 8, 12: 32, 13: 64}[kind]) if "Shift" in node else below(2**62, -(2**62)),
    )


@pytest.mark.parametrize("kind", ["int8", "int32", "int64"])
def test_bits_of_signed_types(kind):
    text = f"({kind}[N,8] x, {kind}[8] n) => ({kind}[N,8] y) {{ a = BitwiseXor(x, n)  b = BitwiseNot(a)  c = BitwiseAnd(low, b)  y = BitwiseOr(c, n) }}"
    check(graph(text, low=np.asarray(15, kind)), ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"))


def test_a_hash_in_uint32_builds_but_an_input_of_that_type_does_not():
    nodes = 'b = Mul(a, prime)  c = BitShift<direction="RIGHT">(b, five)  d = Div(c, five)  y = Cast<to=1>(d)'
    constants = {"prime": np.uint32(2654435761), "five": np.uint32(5)}
    source = graph(f"(int32[N,8] x) => (float[N,8] y) {{ a = Cast<to=12>(x)  {nodes} }}", **constants)
    assert_same_values(source, compiled(source, feeds := feeds_for(source), engine=HAS_BUILDER), feeds)
    declines(graph(f"(uint32[N,8] a) => (float[N,8] y) {{ {nodes} }}", **constants), "it has no uint32")


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    "nodes", ["k = Identity(most)", "s = Shape<start=1>(x)  both = Concat<axis=0>(s, most)  k = ReduceMin(both)"]
)
def test_top_k_beyond_3840_with_masked_scores(largest, nodes):
    source = image(f"{nodes}  y, i = TopK<largest={largest}>(x, k)", "float[N,K] y, int64[N,K] i", "N,S", most=[7800])
    feeds = [
        {"x": np.where(normal(2, size) > 0, -np.inf if largest else np.inf, normal(2, size))}
        for size in (9000, 8000 if "Identity" in nodes else 100)
    ]
    result = kit.convert(source, shapes=f"x:1x{feeds[1]['x'].shape[1]},2x9000,2x9000", gpu="sm89", engine=HAS_BUILDER)
    assert kit.ops(result.model)["TopK"] == 3
    assert_same_values(source, result, feeds)


@pytest.mark.parametrize("seed", range(6))
def test_any_permutation_of_ten_axes(seed):
    order = np.random.default_rng(seed).permutation(10).tolist()
    nodes = f"split = Reshape(x, ten)  moved = Transpose<perm={order}>(split)  y = Reshape(moved, flat)"
    check(image(nodes, "float[A,B] y", "N,L,384", ten=[0, -1, 2, 2, 3, 2, 2, 2, 2, 2], flat=[-1, 16]))


def test_nine_axes_with_sizes_from_the_input_and_not_with_arithmetic():
    nodes = """n = Shape<end=2>(x)  nine = Concat<axis=0>(n, seven)  split = Reshape(x, nine)  %s
        moved = Transpose<perm=[0,3,6,4,7,2,1,5,8]>(work)  y = Flatten<axis=4>(moved)"""
    check(image(nodes % "work = Identity(split)", "float[A,B] y", "N,L,128", seven=[2] * 7))
    declines(
        image(nodes % "[odd] work = Softmax(split)", "float[A,B] y", "N,L,128", seven=[2] * 7),
        "'odd'.*more than 8 axes",
    )


@pytest.mark.parametrize("equation", ["bId,bid->bIi", "...Ad,...ad->...aA", "bZd,bAd->bZA"])
def test_capitals_in_an_einsum(equation):
    result = check(image(f'h = Tanh(x)  y = Einsum<equation="{equation}">(h, x)', "float[N,L,L] y", "N,L,8"))
    assert next(each for each in result.model.graph.node if each.op_type == "Einsum").attribute[0].s.islower()


@pytest.mark.parametrize(
    ("kind", "gates", "settings"),
    [
        (
            "LSTM",
            4,
            'activations=["Sigmoid","Tanh","Tanh","HardSigmoid","LeakyRelu","Tanh"], activation_alpha=[0.3,0.1], activation_beta=[0.4]',
        ),
        ("LSTM", 4, "input_forget=1"),
        ("GRU", 3, 'activations=["Sigmoid","Tanh","Sigmoid","Softsign"], linear_before_reset=1'),
        ("RNN", 1, 'activations=["Tanh","Relu"]'),
    ],
)
def test_recurrent_layers_whose_directions_differ(kind, gates, settings):
    text = f"""(float[L,N,6] x, int32[N] n, float[2,N,8] h) => (float[L,2,N,8] y, float[2,N,8] last) {{
        y, last = {kind}<direction="bidirectional", hidden_size=8, {settings}>(x, w, r, b, n, h) }}"""
    source = graph(text, w=normal(2, 8 * gates, 6) / 4, r=normal(2, 8 * gates, 8) / 4, b=normal(2, 16 * gates))
    assert kit.ops(check(source, n=below("L", 1)).model)[kind] == 2


@pytest.mark.parametrize(
    ("nodes", "gone", "rank"),
    [
        ("y = LRN<size=17, alpha=0.5>(x)", "LRN", 4),
        ("y = ConvTranspose<strides=[2,1], dilations=[2,3], pads=[1,0,0,1], kernel_shape=[3,2]>(x, w)", (), 4),
        ("y = GlobalLpPool<p=3>(x)", "GlobalLpPool", 4),
        ("n, m, s = LayerNormalization<axis=2>(x, one)  t = Mul(m, s)  y = Add(n, t)", (), 4),
        ("m = Greater(x, one)  a = ReduceMax(m, last)  y = Cast<to=1>(a)", (), 4),
        ("t = Transpose<perm=[0,2,3,1]>(x)  y = CumProd<exclusive=1, reverse=1>(t, three)", "CumProd", 4),
        ("t = Transpose<perm=[0,2,3,1]>(x)  m = Reshape(t, square)  y = Det(m)", "Det", 3),
        ("y = CenterCropPad<axes=[2,3]>(x, size)", "CenterCropPad", 4),
        (
            "t = Slice(x, zero, affine, last2)  m = Gather<axis=1>(t, three)  s = Shape(x)  y = AffineGrid(m, s)",
            "AffineGrid",
            4,
        ),
        ("i = Cast<to=6>(x)  t = Transpose<perm=[0,1,3,2]>(i)  p = MatMul(i, t)  y = Cast<to=1>(p)", "MatMul", 4),
    ],
)
def test_smaller_gaps(nodes, gone, rank):
    constants = {
        "w": weight(4, 2, 3, 2),
        "one": np.ones(1, np.float32),
        "last": [-1],
        "three": 3,
        "square": [0, 0, 0, 2, 2],
        "size": [11, 11],
        "zero": [0, 0],
        "affine": [2, 3],
        "last2": [2, 3],
    }
    check(
        image(nodes, f"float[{','.join('ABCD'[:rank])}] y", opset=26 if "CumProd" in nodes else 20, **constants), gone
    )


@pytest.mark.parametrize(("direction", "count", "lengths"), [("forward", 1, ""), ("bidirectional", 2, "n")])
def test_a_recurrent_layer_in_a_branch_whose_steps_nothing_reads(direction, count, lengths):
    text = f"""(float[L,N,6] x, int32[N] n, float[{count},N,8] h, bool c) => (float[{count},N,8] y) {{
        y = If(c) <then_branch = a () => (float[] both) {{
                       steps, last, cell = LSTM<direction="{direction}", hidden_size=8>(x, w, r, , {lengths}, h)  both = Add(last, cell) }},
                   else_branch = b () => (float[] same) {{ same = Relu(h) }}> }}"""
    check(graph(text, w=normal(count, 32, 6) / 4, r=normal(count, 32, 8) / 4), n=below("L", 1), c=lambda *_: True)


@pytest.mark.rtx
def test_a_triangle_is_the_upper_one_by_default():
    engines = [
        trtamp.build(image(f"y = Trilu{each}(x)", shape="1,1,4,5"), gpu="sm89").engine
        for each in ("", "<upper=1>", "<upper=0>")
    ]
    assert engines[0] == engines[1] != engines[2]


def test_space_to_depth_in_the_order_that_the_parser_ignores():
    check(image('y = SpaceToDepth<blocksize=2, mode="CRD">(x)', shape="N,3,4,6", opset=28), "SpaceToDepth")


def test_an_operator_that_onnx_runtime_lacks_in_that_opset_is_verified_by_its_equivalent():
    source, feeds = roi_align("sampling_ratio=2")
    newer = onnx.version_converter.convert_version(source, 22)
    assert_same_values(source, compiled(newer, feeds, "fp32"), feeds)


@pytest.mark.parametrize(
    "node",
    [
        "y = MaxPool<kernel_shape=[2,2], dilations=[1,1]>(x)",
        "y = AveragePool<kernel_shape=[8,8]>(x)",
        "y, i = TopK(x, k)",
        'y = Einsum<equation="...hw->...wh">(x)',
        "y = ConvTranspose<dilations=[2,2]>(x, w)",
        "y = LRN<size=5>(x)",
    ],
)
def test_what_tensorrt_builds_as_it_stands_is_left_alone(node):
    source = image(node, k=[3], w=weight(4, 2, 3, 2))
    assert compiled(source, feeds_for(source), "fp32").model.graph.node[0].attribute == source.graph.node[0].attribute
    assert list(compiled(source, feeds_for(source)).plan.nodes) == [f"{source.graph.node[0].op_type}_y"]


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("shape", "node", "why"),
    [
        ("1,2,4,4,4", "y = DeformConv(x, w, x)", "two spatial axes"),
        ("1,2,4,4", 'y = RoiAlign<mode="max", sampling_ratio=2>(x, w, k)', "its mode is max"),
        (
            "2,2",
            'y = Einsum<equation="AB,cd,ef,gh,ij,kl,mn,op,qr,st,uv,wx,yz,aC->AB">(x,x,x,x,x,x,x,x,x,x,x,x,x,x)',
            "more than 26 labels",
        ),
        (
            "3,1,4",
            'y = LSTM<hidden_size=1, input_forget=1, activations=["Relu","Tanh","Tanh"]>(x, w, w)',
            "no sigmoids",
        ),
        ("5,5", "y = Det(x)", "more than 4 rows"),
        ("1,2,4", 'y = com.microsoft.FusedConv<activation="Twist">(x, w)', "'Twist' is unknown"),
        ("1,2,4", "y = com.microsoft.BiasGelu(x, w, w)", "no equivalent for its inputs"),
        ("1,2,4", "y, mean = com.microsoft.SkipSimplifiedLayerNormalization<novel=1>(x, x, w)", "novel"),
        ("1,2,4", "y = com.microsoft.EmbedLayerNormalization(k, k, w, w, , w, w)", "segments and no table"),
    ],
)
def test_a_rewrite_that_would_not_be_exact_declines(shape, node, why):
    if "RoiAlign" in node and has_gpu():
        pytest.skip("it builds with a driver")
    with pytest.raises(trtamp.BuildError, match=why):
        trtamp.build(
            image(node, "float[] y", shape, w=normal(1, 4, 4) if "Roi" not in node else normal(1, 4), k=[0]), gpu="sm89"
        )
