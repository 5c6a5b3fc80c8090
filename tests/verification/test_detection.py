import copy

import numpy as np
import pytest
from kit import model, normal, random, types, weight

import trtamp

IMAGES, ANCHORS, CLASSES = 48, 200, 6


class Scene:
    """Five objects in each image, with scores from 0.15 to 0.9, among anchors that hold none."""

    def __init__(self):
        corners = np.arange(ANCHORS)[:, None] * 90.0 + random.uniform(0, 30, (IMAGES, ANCHORS, 2))
        self.boxes = np.float32(np.concatenate([corners, corners + random.uniform(20, 50, corners.shape)], 2))
        self.logits = normal(IMAGES, ANCHORS) - 7
        self.logits[:, 3::40] = random.uniform(-1.7, 2.2, (IMAGES, 5))
        self.classes = random.integers(0, CLASSES, (IMAGES, ANCHORS))
        self.points = self.boxes[..., [0, 1] * 3] + 8 * normal(IMAGES, ANCHORS, 6)

    def with_(self, **changes):
        changed = copy.copy(self)
        vars(changed).update({name: getattr(self, name) + each for name, each in changes.items()})
        return changed

    @property
    def score(self):
        return 1 / (1 + np.exp(-self.logits[..., None]))

    @property
    def hot(self):
        return np.eye(CLASSES, dtype=np.float32)[self.classes % CLASSES]

    @property
    def centres(self):
        return np.concatenate(
            [(self.boxes[..., :2] + self.boxes[..., 2:]) / 2, self.boxes[..., 2:] - self.boxes[..., :2]], 2
        )

    def best(self, array):
        order = np.argsort(-self.logits, 1)[:, :10]
        return np.take_along_axis(np.atleast_3d(array), order[..., None], 1)


def join(*parts):
    return np.concatenate(parts, 2, dtype=np.float32)


FORMS = {
    "yolov8": lambda s: {"y": join(s.centres, s.score * s.hot).swapaxes(1, 2)},
    "yolov8 pose": lambda s: {"y": join(s.centres, s.score * s.hot, s.points).swapaxes(1, 2)},
    "yolov5": lambda s: {"y": join(s.centres, s.score, 0.02 + 0.97 * s.hot)},
    "ssd": lambda s: {"scores": join(1 - s.score, s.score * s.hot), "boxes": s.boxes, "points": s.points},
    "logits": lambda s: {"boxes": s.centres, "logits": np.where(s.hot > 0, s.logits[..., None], np.float32(-9))},
    "picked": lambda s: {
        "labels": s.best(s.classes)[..., 0],
        "boxes": s.best(s.boxes),
        "scores": s.best(s.score)[..., 0],
        "points": s.best(s.points),
    },
    "picked and packed": lambda s: {"y": s.best(join(s.boxes, s.score, s.classes[..., None], s.points))},
}


@pytest.fixture(params=FORMS)
def judged(request, verdict):
    scene, form = Scene(), FORMS[request.param]

    def judged(**changes):
        return verdict(
            form(scene),
            form(scene.with_(**changes)),
            {"pick": "picked", "logi": "head"}.get(request.param[:4], "plain"),
        )

    judged.has_points = request.param not in ("yolov8", "yolov5", "logits")
    return judged


def test_small_errors_pass_and_every_output_is_a_detectors(judged):
    found = judged(logits=normal(IMAGES, ANCHORS, scale=0.03), boxes=normal(IMAGES, ANCHORS, 4, scale=0.1))
    assert found.passed and {each.tasks for each in found.outputs.values()} == {("detection",)}


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"logits": -0.25}, "counts of detections"),
        ({"logits": 0.25}, "counts of detections"),
        ({"boxes": 1.5}, "mean IoU"),
        ({"classes": 1}, "both models have"),
    ],
)
def test_shifted_scores_moved_boxes_and_other_classes_fail(judged, changes, complaint):
    assert complaint in " ".join(judged(**changes).failures)


def test_what_comes_with_each_box_is_judged_beside_that_box(judged):
    assert judged(points=normal(IMAGES, ANCHORS, 6, scale=0.2)).passed
    assert judged(points=normal(IMAGES, ANCHORS, 6, scale=3)).passed != judged.has_points
    assert judged(points=np.float32(np.nan)).is_broken == judged.has_points


@pytest.mark.parametrize("form", ["yolov8", "yolov5", "picked"])
def test_a_sigmoid_that_overshoots_still_gives_scores(verdict, form):
    class Overshooting(Scene):
        score = property(lambda self: np.where(self.logits[..., None] > 2, np.float32(1.0000001), super().score))

    outputs = FORMS[form](Overshooting())
    found = verdict(outputs, outputs, "picked" if form == "picked" else "plain")
    assert {each.tasks for each in found.outputs.values()} == {("detection",)}


def test_other_outputs_are_not_taken_for_detections(verdict):
    tags = np.exp(normal(8, 40, 12, scale=5))
    for outputs in (
        {"y": normal(8, 40, 6)},
        {"quaternion": normal(8, 4), "confidence": np.float32(random.random(8))},
        {"tags": tags / tags.sum(2, keepdims=True)},
        {"tags": normal(8, 40, 4), "hidden": normal(8, 40, 32) + 9 * np.eye(32, dtype=np.float32)[0]},
    ):
        assert all("detection" not in each.tasks for each in verdict(outputs, outputs, "head").outputs.values())
    outputs = {"y": normal(8, 40, 6)}
    assert verdict(outputs, outputs, "picked").outputs["y"].tasks == ()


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
