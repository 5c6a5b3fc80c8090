"""The errors that trtamp raises. Each kind has the exit status that the command line gives it."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from typing import Any


class TrtampError(Exception):
    """A failure with a one-paragraph message that names the cause and the way out."""

    exit_status = 2
    result: Any = None
    """What a compile had made when it failed, if it got as far as a model."""


class ToleranceError(TrtampError):
    """The result is outside its tolerance, or a requirement is unmet."""

    exit_status = 1


class InputError(TrtampError, ValueError):
    """A model, data file or option is wrong."""


class MachineError(TrtampError):
    """The machine lacks a library, a GPU or disk space."""

    exit_status = 3


class BuildError(TrtampError):
    """TensorRT cannot build the model. `node` is the node at fault, where that is known."""

    exit_status = 4

    def __init__(self, message: str, node: str | None = None) -> None:
        super().__init__(message)
        self.node = node


class GpuFault(MachineError):
    """CUDA failed while an engine ran. That may be the engine's fault, where a lack of memory is not."""


class ShapeError(InputError):
    """The engine was not built for inputs of these shapes."""


def listed(names: Iterable[object], most: int = 6) -> str:
    """Quote the first few names for a message."""
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=3)
    return f" Did you mean {listed(close)}?" if close else ""


def one_line(text: object, most: int = 500) -> str:
    """Another library's message, made fit to quote inside ours."""
    line = " ".join(str(text).split()).rstrip(".")
    return line if len(line) <= most else line[:most] + "..."


def printable(text: str) -> str:
    """Names come from the model, and must not steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def escaped(value: Any) -> Any:
    """Plain data in which the bytes of a file's name that are not UTF-8 are spelled out, as in `caf\\xe9.onnx`."""
    if isinstance(value, str):
        return re.sub("[\ud800-\udfff]", lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", value)
    if isinstance(value, dict):
        return {escaped(key): escaped(each) for key, each in value.items()}
    return list(map(escaped, value)) if isinstance(value, list | tuple) else value


def require_choice(what: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise InputError(f"Unknown {what} {value!r}. Choose from {', '.join(choices)}.")
