"""Shapes and optimization profiles, as plans, calibrations and manifests store them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from trtamp.artifacts.document import Record
from trtamp.errors import InputError

Shape = tuple[Annotated[int, Field(ge=0, lt=2**31)], ...]


class ShapeRange(Record):
    min: Shape
    opt: Shape
    max: Shape

    def __str__(self) -> str:
        return ",".join(shape_text(shape) for shape in (self.min, self.opt, self.max))


Profile = dict[str, ShapeRange]


ShapeValues = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
"""The min, opt and max values of an input that sets a shape."""


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


SeenShapes = dict[str, tuple[Shape, Shape]]
"""The smallest and largest size seen along each axis of each input."""


def merge_shapes(tables: Iterable[SeenShapes]) -> SeenShapes:
    merged: SeenShapes = {}
    for name, (low, high) in (entry for table in tables for entry in table.items()):
        least, most = merged.get(name, (low, high))
        if len(least) != len(low):
            raise InputError(f"The data gives {name!r} different numbers of axes. An engine takes only one.")
        merged[name] = tuple(map(min, least, low)), tuple(map(max, most, high))
    return merged


def size_ranges(profiles: Iterable[Profile], seen: SeenShapes) -> SeenShapes:
    """Of the inputs that the profiles name: all that the engine takes, and all that it is verified on."""
    taken = merge_shapes({name: (span.min, span.max) for name, span in each.items()} for each in profiles)
    return merge_shapes([taken, {name: seen[name] for name in taken.keys() & seen.keys()}])
