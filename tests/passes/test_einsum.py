import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import convert, model, noise, normal, ops, run, sqnr, types

import trtamp
from trtamp.graph.exporter import save_model
from trtamp.graph.load import load_model
from trtamp.passes.context import Context
from trtamp.passes.einsum import einsums_to_matmuls

SIZES = dict(zip("abcdef", (2, 3, 4, 5, 2, 3), strict=True))


def dense():
    """Keras's projections into heads and back."""
    return model(
        """(float[N,6,32] x) => (float[N,6,32] y) {
            [heads] h = Einsum<equation="abc,cde->abde">(x, w)  r = Relu(h)
            [merge] y = Einsum<equation="...de,dec->...c">(r, v) }""",
        w=normal(32, 4, 8, scale=0.2),
        v=normal(4, 8, 32, scale=0.2),
    )


@given(st.data())
def test_any_equation_keeps_its_values_and_a_plain_product_becomes_a_matmul(tmp_path_factory, drawn):
    own, theirs = (
        "".join(drawn.draw(st.lists(st.sampled_from("abcdef"), min_size=1, max_size=4, unique=True))) for _ in "xw"
    )
    plain = drawn.draw(st.booleans())
    axes = sorted(set(own) ^ set(theirs) if plain else set(own) | set(theirs))
    result = "".join(drawn.draw(st.permutations(axes)))
    terms, operands = drawn.draw(st.sampled_from([(f"{own},{theirs}", "x, w"), (f"{theirs},{own}", "w, x")]))
    x, w = (normal(*map(SIZES.get, each)) for each in (own, theirs))
    expected = np.einsum(f"{own},{theirs}->{result}", x, w)
    text = f"(float{list(x.shape)} x) => (float{list(expected.shape) or ''} y)"
    loaded = load_model(model(f'{text} {{ y = Einsum<equation="{terms}->{result}">({operands}) }}', w=w))
    overlap = set(own) & set(theirs)
    assert einsums_to_matmuls(loaded, Context()) == bool(
        plain and overlap and overlap < set(own) and overlap < set(theirs)
    )
    save_model(loaded, path := tmp_path_factory.mktemp("einsum") / "model.onnx")
    np.testing.assert_allclose(run(path, {"x": x})[0], expected, atol=1e-5, strict=True)


@pytest.mark.rtx
def test_its_layers_are_built_in_int8_and_the_plan_replays():
    source = dense()
    result = convert(source, "int8", data=(data := noise(source)), engine=True)
    assert result.manifest.multiply_adds == {"int8": 1.0} and "Einsum" not in ops(result.model)
    assert sqnr(run(source, data)[0], run(result.model, data)[0]) > 30
    assert convert(source, None, plan=result.plan).model == result.model


@pytest.mark.parametrize("options", [{"keep_op": ["Einsum"]}, {"deny": ["Einsum"]}, {"precision": "fp16"}])
def test_it_stays_where_nothing_is_gained(options):
    source = dense()
    result = convert(source, **{"precision": "int8", **options}, data=noise(source))
    assert ops(result.model)["Einsum"] == 2 and convert(source, None, plan=result.plan).model == result.model


def test_a_pin_and_a_cure_name_the_right_layer():
    source = dense()
    data = noise(source)
    result = convert(source, "int8", data=data, keep=["heads"])
    assert (types(result)["heads/MatMul"], types(result)["merge/MatMul"]) == ("fp32", "int8")
    found = trtamp.debug(source, result, data, tolerance="sqnr=50")
    assert (found.suspects[0].node, found.cure.keep) == ("merge/MatMul", {"merge/MatMul": "fp16"})
