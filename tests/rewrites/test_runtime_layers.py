import kit
import numpy as np
import onnx
import pytest
from equivalence import below, check, compiled, declines, feeds_for, graph
from kit import normal, weight


@pytest.mark.parametrize(
    ("outputs", "node"),
    [
        ("y", "com.microsoft.SkipLayerNormalization(h, x, a, b, c)"),
        ("y,  ,  , z", "com.microsoft.SkipLayerNormalization<epsilon=0.1>(h, x, a)"),
        ("y,  ,  , z", "com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-6>(h, x, a, b)"),
        ("y", "SimplifiedLayerNormalization<axis=-1, epsilon=1e-5>(h, a)"),
        ("y", "com.microsoft.BiasGelu(h, a)"),
        ("y", "com.microsoft.Gelu(h)"),
        ("y", "com.microsoft.FastGelu(h, a)"),
        ("y", "com.microsoft.QuickGelu(h)"),
        ("y", "com.microsoft.FusedMatMul<transB=1, alpha=0.5>(h, w)"),
        ("y", "com.microsoft.FusedMatMul<transA=1>(h, x)"),
        ("y", "com.microsoft.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(h, x)"),
    ],
)
@pytest.mark.parametrize("opset", [11, 21])
def test_fused_layers_come_apart(outputs, node, opset):
    more = ", float[N,L,32] z" * ("z" in outputs)
    text = f"(float[N,L,32] x) => (float[A,B,C] y{more}) {{ h = MatMul(x, w)  {outputs} = {node} }}"
    result = check(graph(text, opset, w=weight(32, 32), a=normal(32), b=normal(32), c=normal(32)))
    assert all(onnx.defs.has(each.op_type) and not each.domain for each in result.model.graph.node)


@pytest.mark.parametrize(
    "activation",
    [
        '"Relu"',
        '"LeakyRelu", activation_params=[0.2]',
        '"Clip", activation_params=[0.0,1.0]',
        '"HardSigmoid", activation_params=[0.3,0.4]',
    ],
)
def test_a_fused_conv_is_quantized_like_any_other(activation):
    text = f"(float[N,16,H,W] x) => (float[N,16,H,W] y) {{ y = com.microsoft.FusedConv<pads=[1,1,1,1], activation={activation}>(x, w, b, x) }}"
    check(source := graph(text, w=weight(16, 16, 3, 3), b=normal(16)), "FusedConv")
    assert compiled(source, feeds_for(source), "int8").manifest.multiply_adds == {"int8": 1}


def test_a_fused_gemm():
    text = '(float[N,32] x) => (float[N,16] y) { y = com.microsoft.FusedGemm<transB=1, activation="LeakyRelu", activation_alpha=0.3>(x, w, b) }'
    check(graph(text, w=weight(16, 32), b=normal(16)), "FusedGemm")


@pytest.mark.parametrize(
    "operands", ["ids, kinds, words, places, segments, a, b, mask", "ids, , words, places, , a, b, , kinds"]
)
def test_embeddings_with_their_norm(operands):
    text = f"""(int32[N,L] ids, int32[N,L] kinds, int32[N,L] mask) => (float[N,L,32] y, int32[N] n, float[N,L,32] total) {{
        y, n, total = com.microsoft.EmbedLayerNormalization({operands}) }}"""
    source = graph(
        text, words=normal(50, 32), places=normal(16, 32), segments=normal(2, 32), a=normal(32), b=normal(32)
    )
    check(source, "EmbedLayerNormalization", ids=below(50), kinds=below(2), mask=below(2))


def n_bits(bits, depth, zeros=None, more="", **constants):
    blocks = -(-depth // 32)
    constants |= {
        "packed": kit.random.integers(256, size=(48, blocks, 4 * bits), dtype=np.uint8),
        "scales": normal(48, blocks) / 2**bits,
    }
    if zeros == "packed":
        constants["z"] = kit.random.integers(256, size=(48, -(-blocks * bits // 8)), dtype=np.uint8)
    elif zeros:
        constants["z"] = normal(48, blocks) + 8
    text = f"""(float[N,L,{depth}] x) => (float[N,L,48] y) {{
        y = com.microsoft.MatMulNBits<K={depth}, N=48, bits={bits}, block_size=32>(x, packed, scales, {"z" * bool(zeros)}, {more}, b) }}"""
    return graph(text, 17, b=normal(48), **constants)


@pytest.mark.parametrize(
    ("bits", "depth", "zeros"),
    [(4, 96, None), (4, 96, "packed"), (4, 80, "float"), (8, 64, None), (8, 96, "packed"), (2, 128, None)],
)
def test_packed_weights_keep_their_integers(bits, depth, zeros):
    result = check(n_bits(bits, depth, zeros), "MatMulNBits")
    stored = max(kit.weights(result.model).values(), key=np.size)
    assert stored.dtype.name == ("int8" if bits == 8 else "int4")
    if bits == 4 and result.engine:  # with FP32 scales, a kernel of its own would first expand the whole weight
        assert any("MulCastFc" in each.name for each in result.manifest.engine.layers)


def test_packed_weights_in_activation_order():
    check(n_bits(4, 96, more="g", g=kit.random.permutation(np.arange(96, dtype=np.int32) // 32)), "MatMulNBits")
    declines(n_bits(4, 96, more="g", g=np.zeros(96, np.int32)), "its blocks differ in size")


def test_the_reference_ignores_the_runtimes_leave_to_round_its_input():
    source = n_bits(4, 96)
    source.graph.node[0].attribute.append(onnx.helper.make_attribute("accuracy_level", 4))
    assert kit.worst_db(compiled(source, feeds_for(source), "fp32")) > 100


def test_a_packed_embedding_table():
    text = "(int64[N,L] ids) => (float[N,L,64] y) { y = com.microsoft.GatherBlockQuantized<block_size=32>(table, ids, scales%s) }"
    constants = {"table": kit.random.integers(256, size=(50, 32), dtype=np.uint8), "scales": normal(50, 2)}
    check(graph(text % "", 21, **constants), "GatherBlockQuantized", ids=below(50))
    declines(graph(text % ", z", 21, z=np.ones((50, 1), np.uint8), **constants), "zero points", ids=below(50))
