import json

import kit
import numpy as np
import pytest
from kit import model, normal, weight

import trtamp

APART = {
    "a layer": "y = MatMul(x, w)",
    "a maximum of each row": "m = ReduceMax<axes=[1]>(x)  y = Sub(x, m)",
    "rows merged with the batch": "f = Reshape(x, pairs)  r = Softmax(f)  s = Shape(x)  y = Reshape(r, s)",
}
TOGETHER = {
    "a clamp that these samples never reach": "m = ReduceMax<keepdims=0>(x)  floor = Sub(m, far)  y = Max(x, floor)",
    "a mean": "m = ReduceMean<axes=[0]>(x)  y = Sub(x, m)",
    "a softmax over the batch": "y = Softmax<axis=0>(x)",
    "a running sum": "y = CumSum<reverse=1>(x, zero)",
    "attention between samples": "t = Transpose(x)  s = MatMul(x, t)  y = MatMul(s, x)",
    "the batch's size": "n = Size(x)  f = Cast<to=1>(n)  y = Div(x, f)",
    "a branch on the whole batch": """m = ReduceMax<keepdims=0>(x)  c = Less(m, far)
        y = If(c) <then_branch = t () => (float[N,16] p) { p = Relu(x) }, else_branch = e () => (float[N,16] q) { q = Neg(x) }>""",
}


def source(body):
    return model(
        f"(float[N,16] x) => (float[N,16] y) {{ {body} }}",
        w=weight(16, 16),
        far=1e3,
        zero=np.int64(0),
        pairs=np.int64([-1, 2]),
    )


@pytest.mark.parametrize("data", [None, normal(16, 16)], ids=["generated", "real"])
@pytest.mark.parametrize("name", [*APART, *TOGETHER])
def test_rows_that_meet_are_recorded_and_never_joined(tmp_path, name, data):
    result = kit.convert(source((APART | TOGETHER)[name]), "fp32", data=data, output=tmp_path / "out")
    exported = trtamp.export_triton(tmp_path / "out", tmp_path / "repository", simulate=True)
    assert (result.manifest.batching.mixing is None) == (exported["max_batch_size"] > 0) == (name in APART)


def test_where_it_is_unknown_requests_are_joined_only_if_the_user_vouches(tmp_path):
    kit.convert(source(APART["a layer"]), output=(folder := tmp_path / "out"))
    fields = json.loads((folder / "manifest.json").read_text())
    del fields["batching"]
    (folder / "manifest.json").write_text(json.dumps(fields))
    exported = trtamp.export_triton(folder, tmp_path / "a", simulate=True)
    assert exported["max_batch_size"] == 0 and "not known" in exported["notes"][0]
    assert trtamp.export_triton(folder, tmp_path / "b", simulate=True, max_batch=4)["max_batch_size"] == 4
    assert "one at a time" in trtamp.run(folder, data=normal(4, 16), simulate=True).notes[0]


@pytest.mark.rtx
def test_build_records_it_too():
    for name in ("a layer", "a mean"):
        built = trtamp.build(source((APART | TOGETHER)[name]), backend="rtx", gpu="sm89")
        assert (built.manifest.batching.mixing is None) == (name in APART)
