import kit
import numpy as np
import pytest
from equivalence import all_ops, below, check, compiled, declines, feeds_for, graph
from kit import normal, weight

import trtamp

NUMBERS = {"zero": 0, "one": 1, "three": 3, "last": -1, "go": True, "w": weight(16, 16)}
LISTS = {"SequenceEmpty", "SequenceInsert", "SequenceAt", "SequenceConstruct", "SplitToSequence", "ConcatFromSequence"}


@pytest.mark.parametrize(
    ("rank", "nodes"),
    [
        (
            3,
            "e = SequenceEmpty()  a = SequenceInsert(e, x)  b = SequenceInsert(a, h, zero)  y = ConcatFromSequence<axis=-1>(b)",
        ),
        (
            4,
            "a = SequenceConstruct(x, h, x)  b = SequenceErase(a, zero)  y = ConcatFromSequence<axis=-1, new_axis=1>(b)",
        ),
        (3, "a = SplitToSequence<axis=2>(h, three)  p = SequenceAt(a, last)  q = SequenceAt(a, one)  y = Mul(p, q)"),
        (3, "a = SplitToSequence<axis=1>(h, three)  y = SequenceAt(a, last)"),
        (
            2,
            "a = SplitToSequence<axis=1, keepdims=0>(h)  n = SequenceLength(a)  i = Sub(n, three)  y = SequenceAt(a, i)",
        ),
        (3, "a = SplitToSequence<axis=1, keepdims=0>(h)  y = ConcatFromSequence<axis=2, new_axis=1>(a)"),
        (2, "a = SplitToSequence<axis=1, keepdims=0>(h)  y = ConcatFromSequence<axis=0>(a)"),
        (3, "a = SplitToSequence<axis=-1>(h, parts)  b = SequenceErase(a, one)  y = ConcatFromSequence<axis=2>(b)"),
        (
            3,
            "s = Shape<end=1>(x)  n = Squeeze(s)  i = Mod(n, three)  a = SequenceConstruct(x, h, x)  y = SequenceAt(a, i)",
        ),
        (3, "o = Optional(h)  y = OptionalGetElement(o)"),
    ],
)
def test_lists_become_their_tensors(rank, nodes):
    text = f"(float[N,L,16] x) => (float[{','.join('ABCD'[:rank])}] y) {{ h = MatMul(x, w)  {nodes} }}"
    check(graph(text, 17, parts=[4, 2, 10], **NUMBERS), LISTS)


def loop(
    start="kept = SequenceEmpty()", condition="go", again="Identity(more)", join="axis=1, new_axis=1", rank="A,B,C"
):
    return graph(
        f"""(float[N,L,16] x) => (float[{rank}] y) {{
            first = Gather<axis=1>(x, zero)  steps = SplitToSequence<axis=1, keepdims=0>(x)  n = SequenceLength(steps)  {start}
            [loop] all, end = Loop(n, {condition}, kept, first) <body = step (int64 i, bool more, seq(float[N,16]) before, float[N,16] state)
                => (bool again, seq(float[N,16]) after, float[N,16] next) {{
                    item = SequenceAt(steps, i)  p = MatMul(state, w)  s = Add(p, item)  next = Tanh(s)
                    peak = ReduceMax<keepdims=0>(next)  again = {again}  after = SequenceInsert(before, next) }}>
            y = ConcatFromSequence<{join}>(all) }}""",
        17,
        limit=2.0,
        **NUMBERS,
    )


@pytest.mark.parametrize(
    "settings", [{}, {"start": "kept = SequenceConstruct(first)"}, {"condition": ""}, {"join": "axis=1", "rank": "A,B"}]
)
def test_a_list_that_a_loop_appends_to_is_a_scan_output(settings):
    check(loop(**settings), LISTS)


def test_lists_whose_length_depends_on_values_are_refused():
    declines(loop(again="Less(peak, limit)"), r"'loop' \(Loop\).*may stop early")
    text = """(float[N,L,16] x, int64 i) => (float[A,B,16] y) {
        h = Concat<axis=1>(x, x)  a = SequenceConstruct(x, h)  [pick] y = SequenceAt(a, i) }"""
    assert declines(graph(text), r"'pick'.*may differ in shape", i=below(2)).endswith("--outputs h.")


def masked(work, mask="m = Greater(x, limit)", reading="m", spread="e = Expand(m, shape)"):
    """As PyTorch exports y[m] = work(y[m])."""
    return graph(
        f"""(float[N,L,16] x) => (float[N,L,16] y) {{
            h = MatMul(x, w)  {mask}  found = NonZero({reading})  places = Transpose<perm=[1,0]>(found)  p = GatherND(h, places)  {work}
            shape = Shape(h)  {spread}  again = NonZero(e)  targets = Transpose<perm=[1,0]>(again)
            flat = Reshape(new, minus)  extent = Shape(targets)  count = Gather(extent, zero)  end = Unsqueeze(count, first)
            updates = Slice(flat, first, end, first)  [assign] y = ScatterND(h, targets, updates) }}""",
        17,
        **{"limit": 0.3, "minus": [-1], "first": [0], "row": normal(16), "source": normal(900), **NUMBERS},
    )


ROWS = {
    "mask": "c = Gather<axis=2>(x, zero)  m = Greater(c, limit)",
    "spread": "u = Unsqueeze(m, minus)  e = Expand(u, shape)",
}


@pytest.mark.parametrize(
    ("work", "settings"),
    [
        ("a = Mul(p, limit)  new = Add(a, p)", {}),
        ("new = Log(p)", {"mask": "m = Greater(h, limit)  n = Greater(h, limit)", "reading": "n"}),
        ("new = Identity(source)", {}),
        ("a = MatMul(p, w)  new = Add(a, row)", ROWS),
        ("new = Gemm<transB=1>(p, w, row)", ROWS),
    ],
)
def test_assignment_through_a_mask_is_a_where(work, settings):
    check(masked(work, **settings), "NonZero")


@pytest.mark.parametrize(
    "value",
    ["u = Identity(limit)", "n = Shape<end=1>(places)  u = Expand(limit, n)", "p = GatherND(x, places)  u = Neg(p)"],
)
@pytest.mark.parametrize("reduction", ["none", "add"])
def test_a_scatter_to_a_masks_places(value, reduction):
    if "Identity" in value:
        value = "n = Shape<end=1>(places)  u = ConstantOfShape<value=float[1] {2.5}>(n)"
    text = f"""(float[N,L] x) => (float[N,L] y) {{ m = Less(x, limit)  found = NonZero(m)  places = Transpose(found)  {value}
        y = ScatterND<reduction="{reduction}">(x, places, u) }}"""
    check(graph(text, limit=0.5), "NonZero")


def test_work_across_the_picked_elements_is_left_to_the_backend_that_has_nonzero():
    source = masked("new = Softmax(p)")
    assert "--backend tensorrt" in declines(source, r"'assign' \(ScatterND\).*\(Softmax\) works across")
    assert "NonZero" in all_ops(compiled(source, feeds_for(source), backend=None).model)
    declines(
        masked("new = Neg(p)", "m = Greater(x, limit)  n = Less(x, limit)", "n"),
        "one mask and writes through another",
        [{"x": np.tile(np.float32([-1, 1]), (2, 3, 8))}],
    )


def test_compress_by_a_constant_mask():
    text = "(float[N,4] x) => (float[N,2] y) { %s y = Compress<axis=1>(x, m) }"
    check(graph(text % "", m=[True, False, False, True]), "Compress")
    declines(graph(text % "r = Gather(x, zero)  m = Equal(r, r)", zero=0), "condition input is not constant")


def squeezing(axis, tail="y = Relu(s)", rank="A,B"):
    """As PyTorch scripts x.squeeze(axis)."""
    return graph(
        f"""(float[N,16,L] x) => (float[{rank}] y) {{
            c = Conv(x, k)  shape = Shape(c)  size = Gather(shape, axis)  single = Equal(size, one)
            [squeeze] s = If(single) <then_branch = a () => (float[] less) {{ less = Squeeze(c, axis) }},
                                      else_branch = b () => (float[] same) {{ same = Identity(c) }}>  {tail} }}""",
        17,
        **{"k": weight(16, 16, 5), "axis": [axis], **NUMBERS},
    )


def test_an_if_on_a_size_is_decided_by_the_engines_shapes():
    feeds = [{"x": normal(count, 16, 5)} for count in (2, 3)]
    result = check(source := squeezing(2), "If", feeds)
    assert kit.convert(source, plan=result.plan).model.graph == result.model.graph
    check(squeezing(0, rank="A,B,C"), "If", feeds)


def test_an_if_is_decided_where_only_one_branch_fits_the_rest_of_the_model():
    result = kit.convert(squeezing(2, "y = Gemm(s, w)"), shapes="x:1x16x5,2x16x5,4x16x9")
    assert "If" not in all_ops(result.model)


@pytest.mark.rtx
def test_an_if_that_does_vary_is_refused_before_calibration_with_the_way_out():
    with pytest.raises(trtamp.BuildError, match=r"'squeeze' \(If\).*fix that size with --shape") as caught:
        compiled(squeezing(0, "y = Flatten<axis=0>(s)"), [{"x": normal(count, 16, 5)} for count in (1, 3)], engine=True)
    assert caught.value.result is None


@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max", "Min"])
def test_a_reduction_of_the_picked_elements(kind):
    text = f"""(float[N,L] x) => (float[N,L] y) {{ m = Greater(x, limit)  found = NonZero(m)  places = Transpose(found)
        p = GatherND(x, places)  l = Log(p)  r = Reduce{kind}<keepdims=0>(l)  y = Sub(x, r) }}"""
    check(graph(text, limit=0.1), "NonZero")


def test_places_that_were_taken_apart_and_put_together_again_in_order():
    text = """(float[N,N] x) => (float[N,N] y) { m = Less(x, limit)  found = NonZero(m)  table = Transpose(found)
        i, j = Split<axis=1, num_outputs=2>(table)  places = Concat<axis=-1>(%s)  p = GatherND(x, places)  u = Neg(p)  y = ScatterND(x, places, u) }"""
    check(graph(text % "i, j", limit=0.5), "NonZero")
    declines(graph(text % "j, i", limit=0.5), "it has no NonZero")


def test_a_loop_that_appends_twice_a_trip():
    text = """(float[N,16] x) => (float[N,48] y) { kept = SequenceEmpty()
        all = Loop(three, go, kept) <body = step (int64 i, bool more, seq(float[N,8]) before) => (bool again, seq(float[N,8]) after) {
            again = Identity(more)  f = Cast<to=1>(i)  m = Mul(x, f)  p, q = Split<axis=1>(m)
            between = SequenceInsert(before, p)  after = SequenceInsert(between, q) }>
        y = ConcatFromSequence<axis=1>(all) }"""
    check(graph(text, 17, **NUMBERS), LISTS)
