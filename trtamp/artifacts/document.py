"""The base of every JSON file that trtamp stores: a schema with a format name and a version."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import PydanticSerializationError, to_json

from trtamp.errors import InputError, escaped, one_line
from trtamp.files import PathLike, read_text


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings", defer_build=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def as_json(self) -> dict[str, Any]:
        """Plain data that is valid JSON: infinities are the strings "Infinity" and "-Infinity"."""
        try:
            return json.loads(self.model_dump_json())
        except PydanticSerializationError:  # a file's name need not be UTF-8
            return json.loads(to_json(escaped(self.model_dump()), inf_nan_mode="strings"))


class Report(Record):
    """A record that only trtamp writes. A server may run an earlier release, so unknown fields are passed over."""

    model_config = ConfigDict(extra="ignore")


class Document(Record):
    kind: ClassVar[str]
    version: ClassVar[int] = 1

    def dumps(self) -> str:
        """JSON with one entry of each table on a line, so that people can search, edit and diff it."""
        fields = {"format": f"trtamp.{self.kind}", "format_version": self.version, **self.as_json()}
        return _layout(fields, depth=2) + "\n"

    @classmethod
    def load(cls, path: PathLike) -> Self:
        return cls.loads(read_text(path, cls.kind), path)

    @classmethod
    def loads(cls, text: str, origin: object) -> Self:
        where = f"The {cls.kind} '{origin}'"
        try:
            fields = json.loads(text, object_pairs_hook=_without_repeats)
            if "\\ud" in text.lower():  # half of a surrogate pair is valid JSON, and could not be written again
                json.dumps(fields, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where} is not valid JSON: {one_line(error)}. Repair it or make it again.") from error
        if not isinstance(fields, dict) or fields.pop("format", None) != f"trtamp.{cls.kind}":
            raise InputError(f"'{origin}' is not a trtamp {cls.kind}. Check the path.")
        if (version := fields.pop("format_version", None)) not in (cls.version, str(cls.version)):
            raise InputError(
                f"{where} has format version {version!r}, and this trtamp reads version {cls.version}. Upgrade trtamp."
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            place = " > ".join(str(part) for part in first["loc"] if part != "constrained-float")
            raise InputError(f"{where} is wrong at {place}: {one_line(first['msg'])}. Correct that entry.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return fields


def _layout(value: Any, depth: int, indent: str = "") -> str:
    if not (depth and value and isinstance(value, dict)):
        return json.dumps(value)
    inner = indent + "  "
    rows = (f"{inner}{json.dumps(key)}: {_layout(item, depth - 1, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
