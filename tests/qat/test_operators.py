import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import model, normal, run

torch = pytest.importorskip("torch")

from trtamp import InputError, numerics  # noqa: E402
from trtamp.graph.load import load_model  # noqa: E402
from trtamp.qat.augment import augmented  # noqa: E402
from trtamp.qat.fake_quant import Grid, fake_quantize  # noqa: E402
from trtamp.qat.network import run_node  # noqa: E402
from trtamp.qat.operators import OPERATORS  # noqa: E402
from trtamp.qat.operators.arithmetic import as_tensor  # noqa: E402

INT8 = Grid(-128, 127)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    return request.param


def in_pytorch(source, arrays, device="cpu"):
    tensors = (as_tensor(np.asarray(each)).to(device) for each in arrays)
    values = {each.name: tensor for each, tensor in zip(source.graph.input, tensors, strict=True)}
    names = [each.name for each in source.graph.output]
    for node in load_model(source).nodes():
        values |= run_node(node, [values.get(each.name) for each in node.inputs], names)
    return [values[name].numpy(force=True) for name in names]


def test_onnxs_own_cases_give_the_right_values_or_are_refused_by_name(device):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    right = []
    for case in cases:
        (inputs, outputs), nodes = case.data_sets[0], case.model.graph.node
        plain = all(getattr(each, "dtype", "") in ("float32", "int64", "int32", "bool") for each in (*inputs, *outputs))
        if len(nodes) > 1 or nodes[0].op_type not in OPERATORS or case.model.opset_import[0].version < 13 or not plain:
            continue
        try:
            found = in_pytorch(case.model, inputs, device)
        except InputError as error:
            assert nodes[0].op_type in str(error)
            with pytest.raises(InputError):  # a GPU refuses nothing that the CPU takes
                in_pytorch(case.model, inputs)
            continue
        for actual, expected in zip(found, outputs, strict=True):
            np.testing.assert_allclose(actual, expected, 1e-3, 1e-5, err_msg=case.name, strict=True)
        right.append(nodes[0].op_type)
    assert len(right) > 500 and len(set(OPERATORS) - set(right)) < 10


def test_operators_that_those_cases_leave_out():
    source = model(
        """(float[2,3] x, float[3,4] w) => (float[2,4] y) {
            p = Einsum<equation="ij,jk->ik">(x, w)  i = Cast<to=7>(p)  b = Cast<to=9>(i)  n = Not(b)  a = And(b, b)
            o = Or(a, n)  e = Xor(o, n)  f = CastLike(e, p)  y = Mul(f, p) }"""
    )
    x, w = normal(2, 3), normal(3, 4)
    np.testing.assert_allclose(in_pytorch(source, [x, w])[0], run(source, {"x": x, "w": w})[0], 1e-5)


@pytest.mark.parametrize("transposed", [False, True])
def test_large_products_have_the_gradients_of_small_ones(transposed):
    (node,) = load_model(
        model("(float[4,64,128] x, float[128,256] w) => (float[4,64,256] y) { y = MatMul(x, w) }")
    ).nodes()
    x, w = torch.tensor(normal(4, 64, 128)), torch.tensor(normal(256, 128)).T
    inputs = [x.requires_grad_(), (w if transposed else w.contiguous()).requires_grad_()]
    found, expected = run_node(node, inputs)["y"], inputs[0] @ inputs[1]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    for dy in (torch.ones(1).expand(4, 64, 256), torch.tensor(normal(4, 64, 256))):
        gradients = (torch.autograd.grad(each, inputs, dy, retain_graph=True) for each in (found, expected))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@given(st.lists(st.floats(-300, 300, width=32), min_size=6, max_size=6), st.sampled_from([1.0, 0.5, 0.37]))
def test_fake_quantization_is_onnxs_in_any_layout(values, scale):
    """T8"""
    x = np.float32(values).reshape(2, 3)
    for to in (numerics.INT8, numerics.FP8):
        grid, expected = Grid(to.least, to.limit, to is numerics.FP8), numerics.quantize(x, scale, to)
        for scales in (torch.tensor(scale), torch.full((1, 1), scale)):
            for view in (lambda each: each, lambda each: each.T, lambda each: each[:, ::2]):
                found = fake_quantize(view(torch.from_numpy(x)), scales, grid)
                assert np.array_equal(found.numpy(), view(numerics.dequantize(expected, scale)))


@given(st.sampled_from([(1, np.float32), (3, np.uint8), (1, np.float16)]), st.integers(0, 99))
def test_augmented_images_keep_their_shape_type_and_range(layout, seed):
    axis, dtype = layout
    random = np.random.default_rng(seed)
    images = np.moveaxis(random.uniform(10, 255, (2, 3, 6, 9)), 1, axis).astype(dtype)
    before, found = images.copy(), augmented({"x": images}, axis, random, torch.device("cpu"))["x"].numpy()
    assert (found.shape, found.dtype) == (
        images.shape,
        np.uint8 if dtype == np.uint8 else np.float32,
    ) and images.min() <= found.min() <= found.max() <= images.max()
    assert np.array_equal(images, before) and not np.array_equal(found, images)


def test_rounding_modes_and_ranges(device):
    """T8"""
    x, one = torch.tensor([0.49999997, 0.5, 1.5, 2.5, -2.5, -200, 200], device=device), torch.ones((), device=device)
    assert fake_quantize(x, one, INT8).tolist() == [0, 0, 2, 2, -2, -128, 127]
    assert fake_quantize(x, one, Grid(-127, 127, half_away=True)).tolist() == [0, 1, 2, 3, -3, -127, 127]


def test_a_pair_passes_the_gradient_unchanged_even_where_it_saturates():
    """T13"""
    x, dy = torch.tensor([0.3, -500.0, 500.0], requires_grad=True), torch.tensor([2.0, 3.0, 5.0])
    fake_quantize(x, torch.tensor(0.5), INT8).backward(dy)
    assert x.grad.tolist() == dy.tolist()


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_learned_scale_takes_the_gradient_of_saturated_values(shape):
    x, scale = torch.tensor([0.375, -500.0, 500.0], requires_grad=True), torch.full(shape, 0.5, requires_grad=True)
    fake_quantize(x, scale, INT8).backward(torch.tensor([2.0, 3.0, 5.0]))
    assert x.grad.tolist() == [2, 0, 0] and scale.grad.item() == 2 * (1 - 0.75) + 3 * -128 + 5 * 127
