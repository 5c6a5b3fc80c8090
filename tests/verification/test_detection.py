import numpy as np
import pytest
from kit import model, normal, random, types, weight

import trtamp
from trtamp.verification.metrics.detection import Matches, find_layout


def detections(count=20):
    corners = np.float32(random.uniform(0, 500, (count, 2)))
    boxes = np.hstack([corners, corners + np.float32(random.uniform(40, 100, (count, 2)))])
    return boxes, np.float32(random.uniform(0.8, 1, count)), random.integers(0, 80, count)


FORMS = {
    "separate": lambda boxes, scores, classes: {"labels": classes, "boxes": boxes, "scores": scores},
    "packed": lambda *parts: {"out": np.float32(np.column_stack(parts))[None]},
    "batch index first": lambda boxes, scores, classes: {
        "out": np.float32(np.column_stack([0 * classes, boxes, classes, scores]))
    },
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_boxes_match_whatever_their_order_or_number(form):
    boxes, scores, classes = detections()
    reference = form(boxes, scores, classes)

    def share(*parts):
        matches = Matches(find_layout(reference, set(reference)))
        matches.add(reference, form(*parts))
        return matches.matched / matches.confident

    order = random.permutation(20)
    assert share(boxes[order] + 1, scores[order], classes[order]) == 1
    assert share(boxes[:10], scores[:10], classes[:10]) == 20 / 30
    assert share(boxes, scores, classes + 1) == share(boxes + 30, scores, classes) == 0


def test_other_outputs_are_not_taken_for_detections():
    assert find_layout({"y": normal(8, 6)}, set()) is None
    assert find_layout({"y": normal(8, 6)}, {"y"}) is None
    assert find_layout({"quaternion": normal(8, 4), "confidence": np.float32(random.random(8))}, set()) is None


def detector(tail, outputs, **options):
    return model(
        f"""(float[1,32,8,8] x) => ({outputs}) {{
            [body] c = Conv<pads=[1,1,1,1]>(x, a)  h = Relu(c)  b = Conv(h, wb)  l = Conv(h, wc)  f = Reshape(b, flat)
            t = Transpose<perm=[0,2,1]>(f)  o = Sigmoid(t)  [place] p = Add(o, anchors)  [scale] boxes = Mul(p, stride)
            r = Reshape(l, one_class)  [score] scores = Sigmoid(r)  {tail} }}""",
        **{"a": weight(32, 32, 3, 3), "wb": weight(4, 32, 1, 1), "wc": weight(1, 32, 1, 1, gain=3), "stride": 8.0},
        **{"flat": np.int64([1, 4, 64]), "one_class": np.int64([1, 1, 64]), "most": np.int64([64]), "two": np.int64(2)},
        **{
            "anchors": np.float32(np.arange(64)[:, None] * 9 + [0, 0, 6, 6]),
            "iou": [0.5],
            "least": [0.3],
            "zero": np.int64(0),
        },
        **options,
    )


def test_a_detector_with_nms_keeps_its_tail_wide_and_is_judged_by_its_boxes():
    source = detector(
        """n = NonMaxSuppression(boxes, scores, most, iou, least)  i = Gather<axis=1>(n, two)  all = Gather(boxes, zero)
           found = Gather(all, i)  s1 = Gather(scores, zero)  s2 = Gather(s1, zero)  sure = Gather(s2, i)""",
        "float[K,4] found, float[K] sure",
    )
    result = trtamp.compile(source, precision="int8", data=normal(64, 32, 8, 8), engine=False)
    assert [types(result)[name] for name in ("body", "place", "scale", "score")] == ["int8", "fp32", "fp32", "fp32"]
    assert {each.kind for each in result.verification.outputs.values()} == {"detections"}
    assert result.verification.outputs["found"].agreement >= 0.98


@pytest.mark.parametrize("domain", ["", "TRT."])
def test_a_model_that_ends_in_a_plugin_is_calibrated_and_verified_up_to_it(domain):
    source = detector(
        f"[nms] count, found = {domain}EfficientNMS_TRT<max_output_boxes=10>(boxes, scores)",
        "int32[1,1] count, float[1,10,4] found",
        domains=', "TRT" : 1',
    )
    result = trtamp.compile(source, precision="int8", data=normal(64, 32, 8, 8), engine=False)
    assert [types(result)[name] for name in ("body", "scale", "nms")] == ["int8", "fp32", "fp32"]
    assert set(result.verification.outputs) == {"boxes", "scores"} and result.verification.passed
    assert result.plan.opset == 19 and result.model.graph.node[-1].domain == domain.rstrip(".")
    assert [each.name for each in result.model.graph.output] == ["count", "found"]
    assert list(result.model.graph.node[-1].input) == ["boxes", "scores"]
