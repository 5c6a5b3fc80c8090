"""The command that repeats a compile, for its manifest and report."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from trtamp.compiler.options import CompileOptions
from trtamp.data.profiles import shapes_text
from trtamp.graph.load import ModelSource

_FLAGS = {
    "shapes": "--shape",
    "ort_libraries": "--ort-library",
    "plugin_libraries": "--plugin-library",
    "engine": "--no-engine",
    "promote": "--no-promote",
    "narrow_weights": "--fp32-weights",
}
_OBJECTS = ("data", "eval_data", "labels", "calibration", "plan")


def command_line(model: ModelSource, options: CompileOptions) -> tuple[str, ...]:
    """What was given as a Python object appears as a word in capitals."""
    path = _word(model, "model")
    words = ["trtamp", "compile", f"./{path}" if path.startswith("-") else path, "-o", "build/again"]
    for field in fields(options):
        name, value = field.name, getattr(options, field.name)
        flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
        if value is None or (isinstance(value, str | bool) and value == field.default):
            continue
        if isinstance(value, bool):
            words.append(flag)
        elif name == "op_lists":
            words += _op_lists(value)
        else:
            words += [f"{flag}={text}" for text in _texts(name, value)]
    return tuple(words)


def _texts(name: str, value: Any) -> list[str]:
    if name == "shapes" and isinstance(value, Mapping):
        return [f"{key}:{shapes_text(item)}" for key, item in value.items()]
    if isinstance(value, Mapping) and name not in _OBJECTS:
        return [f"{key}={item}" for key, item in value.items()]
    several = isinstance(value, list | tuple | set | frozenset) and name not in _OBJECTS
    return [_word(each, name) for each in (value if several else [value])]


def _word(value: object, name: str) -> str:
    return str(value) if isinstance(value, str | int | float | os.PathLike) else name.upper()


def _op_lists(lists: Any) -> Iterator[str]:
    for flag, operators in (("--low-ops", lists.low), ("--fp32-ops", lists.fp32)):
        if operators is not None:
            yield f"{flag}={','.join(operators)}"
    for op, attribute, values in lists.conditional or ():
        yield f"--fp32-when={op}:{attribute}={','.join(map(str, values))}"
