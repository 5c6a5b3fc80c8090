import subprocess
import sys

import numpy as np
import onnx
import pytest
from kit import convert, model, worst_db
from onnx import helper

import trtamp
from trtamp.graph.load import load_model
from trtamp.passes.fold_constants import fold_constants


def nested(depth):
    source = model("(float[2] x, bool c) => (float[2] y0) { y0 = Neg(x) }")
    graph = source.graph
    for level in range(depth):
        other = onnx.parser.parse_graph(f"other () => (float[2] e{level}) {{ e{level} = Relu(x) }}")
        graph.node[0].CopyFrom(helper.make_node("If", ["c"], [f"y{level}"], else_branch=other))
        graph = graph.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.CopyFrom(onnx.parser.parse_graph(f"then () => (float[2] y{level + 1}) {{ y{level + 1} = Neg(x) }}"))
    return source


def test_subgraphs_nest_up_to_the_limit():
    assert worst_db(convert(nested(28))) > 40


@pytest.mark.parametrize("depth", [29, 32, 40, 500])
def test_deeper_subgraphs_are_refused_by_name(tmp_path, depth):
    (tmp_path / "deep.onnx").write_bytes(nested(depth).SerializeToString())
    for source in (nested(depth), tmp_path / "deep.onnx"):
        with pytest.raises(trtamp.InputError, match="limit of 28 nested subgraphs"):
            load_model(source)


def doubling_functions():
    header = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    bodies = ["b = Relu(a)", *(f"h = local.F{level}(a)  b = local.F{level}(h)" for level in range(40))]
    functions = " ".join(f"{header} F{level} (a) => (b) {{ {body} }}" for level, body in enumerate(bodies))
    return model("(float[2] x) => (float[2] y) { y = local.F40(x) }", domains=', "local" : 1', functions=functions)


def doubling_constants(count):
    steps = " ".join(f"c{step + 1} = Concat<axis=0>(c{step}, c{step})" for step in range(count))
    return model(f"(float[1] x) => (float[M] y) {{ {steps}  y = Add(x, c{count}) }}", c0=np.float32([1]))


def sparse_weights():
    source = model("(float[1] x) => (float[M] y) { y = Sum(x, s0, s1, s2) }")
    for name in ("s0", "s1", "s2"):
        values, indices = helper.make_tensor(name, 2, [1], [1]), helper.make_tensor("", 7, [1], [0])
        source.graph.sparse_initializer.append(
            helper.make_sparse_tensor(values, indices, [2**31 - 1 if name == "s1" else 2])
        )
    return source


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_DATA")
def test_small_files_that_declare_too_much_are_refused_under_a_memory_cap(tmp_path):
    sources = [
        doubling_functions(),
        doubling_constants(40),
        sparse_weights(),
        model("(float[N,100000,100000] x) => (float[N,100000,100000] y) { y = Relu(x) }"),
        model("(float[1] x) => (float[A,B] y) { c = ConstantOfShape(s)  y = Add(x, c) }", s=np.int64([2**20, 2**20])),
    ]
    for index, source in enumerate(sources):
        onnx.save(source, tmp_path / f"{index}.onnx")
    code = """
import pathlib, resource, trtamp
compile, used = trtamp.compile, int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**28,) * 2)
for path in pathlib.Path().glob("*.onnx"):
    try:
        compile(path, engine=False)
    except trtamp.InputError as error:
        print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True, timeout=120)
    assert printed.count("past the limit") == len(sources)


def test_an_input_too_large_to_generate_is_not_generated():
    source = model("(float[1,60000,60000] x) => (float[1,60000,60000] y) { y = Relu(x) }")
    assert convert(source).verification is None


def test_folding_stops_before_the_results_outgrow_the_model():
    loaded = load_model(doubling_constants(32))
    assert 20 <= fold_constants(loaded) <= 26


def test_a_broadcast_whose_size_is_known_only_once_it_is_folded_is_left():
    source = model(
        """(float[1] x) => (float[A,B] y) {
            t = Abs(tall)  w = Abs(wide)  a = Reshape(v, t)  b = Reshape(v, w)  [square] c = Add(a, b)  y = Add(x, c) }""",
        v=np.ones(2**16, np.float32),
        tall=np.int64([2**16, 1]),
        wide=np.int64([1, 2**16]),
    )
    loaded = load_model(source)
    assert fold_constants(loaded) == 4 and loaded.nodes()[0].name == "square"
