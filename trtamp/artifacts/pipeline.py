"""What an engine does before and after its model, with nothing left to guess, so that it can be written again."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from trtamp.artifacts.document import Report

MOST_CANDIDATES, MOST_ROUNDS = 3840, 256
"""The first is the limit of TensorRT's TopK."""

Count = Annotated[int, Field(gt=0, le=MOST_CANDIDATES)]
Index = Annotated[int, Field(ge=0)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Size = tuple[int, int]
"""Height and width."""
Kind = Literal["nms", "argmax", "topk", "mean-pool", "cls-pool", "normalize", "last-token"]


class Geometry(Report):
    """How a picture comes to the model's size. That stays with the caller."""

    resize: int | Size | None = None
    """A number is the length of the shorter side."""
    crop: Size | None = None
    letterbox: Size | None = None
    pad: int = 0
    filter: str = "bilinear"

    def __str__(self) -> str:
        """As `--preprocess` spells it."""
        sizes = {"resize": self.resize, "crop": self.crop, "letterbox": self.letterbox}
        steps = [
            f"{name}={size if isinstance(size, int) else 'x'.join(map(str, size))}"
            for name, size in sizes.items()
            if size
        ]
        return ",".join([*steps, *[f"pad={self.pad}"] * bool(self.letterbox or self.pad), f"filter={self.filter}"])


class RawInput(Report):
    """An input that takes uint8 pixels, with their channels last."""

    name: str
    mode: Literal["L", "RGB", "RGBA"]
    """The channels that the caller sends, as Pillow names them."""
    geometry: Geometry
    preprocess: str
    """What the user wrote."""
    inner: str
    """The name of the tensor that the source model had as this input."""
    channels_first: bool
    bgr: bool
    gain: tuple[Number, ...]
    offset: tuple[Number, ...]
    """The model reads pixel * gain + offset, in its own channel order."""

    @property
    def order(self) -> list[int]:
        """For each of the model's channels, the caller's. It is its own inverse."""
        return [2, 1, 0, 3][: len(self.mode)] if self.bgr and self.mode != "L" else list(range(len(self.mode)))


class Columns(Report):
    """A part of a tensor that is [images, anchors, columns], or [images, columns, anchors] if it is transposed."""

    name: str
    start: Index
    stop: Index
    transposed: bool = False


class DetectorHead(Report):
    boxes: Columns
    scores: Columns
    objectness: Columns | None = None
    riders: tuple[Columns, ...] = ()
    """What comes with each box, such as keypoints or a mask's coefficients."""
    centres: bool = False
    """Boxes are a centre and a size, and not two corners."""
    scaled_by: tuple[str, Index] | None = None
    """For boxes in shares of the image: its input, and the axis of its height, which that of its width follows."""
    squash: Literal["sigmoid", "softmax"] | None = None
    background: Index | None = None


class Suppression(Report):
    score: Number = 0.25
    iou: Number = 0.45
    max: Count = 300
    agnostic: bool = False
    """Boxes of different classes suppress each other too."""
    multilabel: bool = False
    """Each class of an anchor may give a box, and not only its best."""


class Bounds(Report):
    """What an NMS with fixed shapes can do. Within these, it equals greedy NMS."""

    candidates: Count = 1024
    """The best boxes that it looks at, for each image."""
    rounds: Annotated[int, Field(gt=0, le=MOST_ROUNDS)] = 8
    """Each settles one more link of a chain of boxes that overlap."""


class Step(Report):
    kind: Kind
    reads: tuple[str, ...]
    """The outputs that it replaces."""
    gives: tuple[str, ...]
    renamed: dict[str, str] = Field(default_factory=dict)
    """The tensors that give up their names to `gives`, and their new ones."""
    axis: int = -1
    k: Count = 1
    mask: str | None = None
    task: str | None = None
    """How its output is judged, where only what it reads shows that."""
    head: DetectorHead | None = None
    suppression: Suppression | None = None

    def inner(self, name: str) -> str:
        return self.renamed.get(name, name)

    @property
    def picks(self) -> bool:
        """Whether it chooses among scores, so that its outputs do not show how close the choice was."""
        return self.kind in ("nms", "argmax", "topk")


class Pipeline(Report):
    outputs: tuple[str, ...]
    """The source's tensors that it starts from."""
    raw_input: RawInput | None = None
    steps: tuple[Step, ...] = ()
    replaces_nms: bool = False
    """The source's own NMS nodes have the form with fixed shapes."""
    bounds: Bounds | None = None

    @property
    def inner_scores(self) -> list[str]:
        """The scores that steps choose among. Verification measures them beside the outputs."""
        return [step.inner(name) for step in self.steps if step.picks for name in step.reads]
