"""`--config FILE`: a command's options from a TOML file. Those that are given directly win."""

from __future__ import annotations

import argparse
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtamp.errors import InputError, one_line, suggestion
from trtamp.files import HUB, PathLike, read_text
from trtamp.flags import Declared, Options
from trtamp.options import CONFIGURABLE, TrainOptions

_DATA = ("data", "eval_data")
_PATHS = {"model", "source", "candidate", "path", "paths", "output", "merge", "reproduce"}
_PATHS |= {*_DATA, "tokenizer", "labels", "eval_labels"}
_NOT_PATHS = {"labels": ("folders", "filenames", "column"), "eval_labels": ("folders", "filenames", "column")}
_TABLES = ("shapes", "keep", "keep_op", "require", "task")
"""Those whose keyword takes a dict."""
_NOT_SETTINGS = ("config", "progress", "passes")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


@dataclass(frozen=True)
class _Setting:
    keyword: str
    flag: str
    kinds: tuple[type, ...]
    several: bool
    is_path: bool
    parse: Callable[[str], Any] = str
    extends: bool = False

    @classmethod
    def of_option(cls, option: Declared) -> _Setting:
        flag = option.flag
        numeric: dict[Any, tuple[type, ...]] = {int: (int,), float: (float, int)}
        kinds = (bool,) if flag.metavar is None else numeric.get(flag.parse, (str, int)[: 1 + (flag.metavar == "SIZE")])
        several = flag.action != "store" or option.keyword in _DATA
        is_path = flag.metavar in ("FILE", "DIR") or option.keyword in _PATHS
        return cls(option.keyword, option.name[2:], kinds, several, is_path, flag.parse, flag.action == "extend")

    @classmethod
    def of_parameter(cls, parameter: inspect.Parameter) -> _Setting:
        """A keyword of one function alone. Its annotation says what it takes."""
        name, words = parameter.name, set(re.findall(r"\w+", str(parameter.annotation)))
        words |= {"int"} if "float" in words else set()
        kinds = tuple(kind for kind in _KINDS if kind.__name__ in words) or (str,)
        flag = f"{'no-' * (parameter.default is True)}{name}"
        return cls(name, flag, kinds, not words.isdisjoint(("Iterable", "Collection")), name in _PATHS)

    def read(self, key: str, value: Any, folder: str) -> Any:
        """Raises ArgumentTypeError, as the flag's own parser does."""
        if isinstance(value, dict) and self.keyword in _TABLES:
            if any(isinstance(each, dict) for each in value.values()):
                raise argparse.ArgumentTypeError("a name with a dot in it needs quotes")
            return value
        items = value if isinstance(value, list) and self.several else [value]
        if wrong := [each for each in items if type(each) not in self.kinds]:
            wanted = _KINDS[self.kinds[0]] + ", or a list of those" * self.several
            raise argparse.ArgumentTypeError(f"it takes {wanted}, not {one_line(repr(wrong[0]), 60)}")
        if self.kinds == (bool,):  # `no-engine = true` says the same as `engine = false`
            return not value if _plain(key) != self.keyword else value
        items = [self._item(each, folder) if isinstance(each, str) else each for each in items]
        if self.extends:
            return [part for each in items for part in each]
        if not isinstance(value, list):
            return items[0]
        return list(map(Path, items)) if self.keyword in _DATA else items  # a list of strings would be the texts

    def _item(self, text: str, folder: str) -> Any:
        if not self.is_path or text.startswith(HUB) or text in _NOT_PATHS.get(self.keyword, ()):
            return self.parse(text)
        if not text or not text.isprintable():
            raise argparse.ArgumentTypeError(f"{text!r} is not a path; put one with backslashes in single quotes")
        return os.path.join(folder, os.path.expanduser(text))


def configurable[**Parameters, Made](
    options: type[Options] | None = None,
) -> Callable[[Callable[Parameters, Made]], Callable[Parameters, Made]]:
    """Give a command's function the keyword `config`. Its `**options` are the fields of `options`."""

    def decorate(function: Callable[Parameters, Made]) -> Callable[Parameters, Made]:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]

        def from_config(path: PathLike) -> dict[str, Any]:
            settings = {each.name: _Setting.of_parameter(each) for each in own}
            shared = {each.keyword: each for each in TrainOptions.declared() if each.keyword in settings}
            shared |= {each.keyword: each for each in (options.declared() if options else ())}
            settings |= {name: _Setting.of_option(each) for name, each in shared.items()}
            usable = [each for name, each in settings.items() if name not in _NOT_SETTINGS]
            return _read(path, function.__name__.replace("_", "-"), usable)

        @functools.wraps(function)
        def configured(*arguments: Any, config: PathLike | None = None, **keywords: Any) -> Any:
            call: Callable[..., Made] = function
            if config is None:
                return call(*arguments, **keywords)
            signature.bind_partial(*arguments, **keywords)
            given = dict(zip(signature.parameters, arguments, strict=False)) | keywords
            stored = from_config(config)
            return call(**(given | {name: value for name, value in stored.items() if given.get(name) is None}))

        configured.from_config = from_config  # type: ignore[attr-defined]
        return configured  # type: ignore[return-value]

    return decorate


def _read(path: PathLike, command: str, settings: list[_Setting]) -> dict[str, Any]:
    """The keys at the top, and then those of the command's own table."""
    document, folder = _document(path), os.path.dirname(path)
    tables = {key: each for key, each in document.items() if key.replace("_", "-") in CONFIGURABLE}
    if plain := [key for key, each in tables.items() if not isinstance(each, dict)]:
        raise InputError(f"In '{path}', {plain[0]} names a command. Write [{plain[0]}], with its options below it.")
    top = {key: each for key, each in document.items() if key not in tables}
    # One file may serve several commands, so at the top the options of `compile` and `finetune` are never unknown.
    names = (name for each in TrainOptions.declared() for name in (each.keyword, each.name[2:]))
    shared = {"model", "output", *map(_plain, names)}
    found = dict(_values(top, settings, shared, folder, f"'{path}'", command))
    for key, table in tables.items():
        if _plain(key) == _plain(command):
            found.update(_values(table, settings, set(), folder, f"[{key}] of '{path}'", command))
    return found


def _values(
    table: Mapping[str, Any], settings: list[_Setting], passed_over: set[str], folder: str, where: str, command: str
) -> Iterator[tuple[str, Any]]:
    by_key = {_plain(name): each for each in settings for name in (each.keyword, each.flag)}
    spellings: dict[str, str] = {}
    for key, value in table.items():
        if (setting := by_key.get(_plain(key))) is None:
            if _plain(key) in passed_over:
                continue
            known = [name.replace("_", "-") for name in by_key] + [*CONFIGURABLE] * isinstance(value, dict)
            hint = suggestion(_plain(key).strip("_").replace("_", "-").lower(), known)
            raise InputError(
                f"In {where}, {key!r} is not an option of {command}.{hint or f' See `trtamp {command} --help`.'}"
            )
        if (other := spellings.setdefault(setting.keyword, key)) != key:
            raise InputError(f"In {where}, {other!r} and {key!r} are the same option. Give it once.")
        try:
            yield setting.keyword, setting.read(key, value, folder)
        except argparse.ArgumentTypeError as error:
            raise InputError(f"In {where}, {key!r} is wrong: {error}.") from error


def _document(path: PathLike) -> dict[str, Any]:
    import tomllib

    if not isinstance(path, str | os.PathLike):
        raise InputError(f"config is the path of a TOML file, not {type(path).__name__}.")
    try:
        document = tomllib.loads(read_text(path, "configuration"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"'{path}' is not valid TOML: {one_line(error)}. Write lines such as precision = \"int8\", and put a path "
            "with backslashes in single quotes."
        ) from error
    if os.path.basename(path) != "pyproject.toml":
        return document
    tools = document.get("tool")
    if not (isinstance(tools, dict) and isinstance(tools.get("trtamp"), dict)):
        raise InputError(f"'{path}' has no [tool.trtamp] table. Put the options there.")
    return tools["trtamp"]


def _plain(key: str) -> str:
    return key.replace("-", "_")
