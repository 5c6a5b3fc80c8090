"""How an option is declared, and what follows from that: its flag, and the words that record it."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from trtamp.errors import InputError, suggestion


class Stage(enum.IntEnum):
    """The first step of a compile whose result an option changes."""

    CALIBRATION = enum.auto()
    """An earlier calibration is reused only if these options are the same."""
    PLAN = enum.auto()
    """These, and those before, have no effect beside `--plan`."""
    OTHER = enum.auto()


@dataclass(frozen=True)
class Flag:
    stage: Stage
    group: str | None
    """Its heading in the help."""
    help: str
    metavar: str | None = None
    """None for a switch, which gives the opposite of the default."""
    name: str | None = None
    """By default, the keyword with hyphens; and with "no-" before it, for a switch that turns something off."""
    parse: Callable[[str], Any] = str
    action: Literal["store", "append", "extend", "several"] = "store"
    """With "extend", `parse` gives a list. With "several", one flag takes any number of words."""
    spell: Callable[[Any], list[str]] | None = None
    """The reverse of `parse`, for a value that is not just text, a number, a path or a list of those."""


def option(default: Any, *details: Any, **more: Any) -> Any:
    """A field of an options class. The other arguments are those of `Flag`."""
    return field(default=default, metadata={"flag": Flag(*details, **more)})


@dataclass(frozen=True)
class Declared:
    keyword: str
    default: Any
    flag: Flag

    @property
    def name(self) -> str:
        return self.flag.name or f"--{'no-' * (self.default is True)}{self.keyword.replace('_', '-')}"

    def is_default(self, value: Any) -> bool:
        return isinstance(value, type(self.default)) and value == self.default

    def words(self, value: Any) -> list[str]:
        """What was given as a Python object appears as a word in capitals."""
        if self.flag.metavar is None:
            return [self.name] if bool(value) != self.default else []
        if value is None or self.is_default(value):
            return []
        if self.flag.spell:
            texts = self.flag.spell(value)
        elif self.flag.action == "store" or not isinstance(value, list | tuple | set | frozenset | Mapping):
            texts = [as_word(value, self.keyword)]
        elif isinstance(value, Mapping):
            texts = [f"{key}={item}" for key, item in value.items()]
        else:
            texts = [as_word(each, self.keyword) for each in value]
        return [f"{self.name}={text}" for text in texts]


def as_word(value: object, keyword: str) -> str:
    return str(value) if isinstance(value, str | int | float | os.PathLike) else keyword.upper()


@dataclass(frozen=True, kw_only=True)
class Options:
    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        known = [each.name for each in fields(cls)]
        if unknown := [name for name in keywords if name not in known]:
            raise InputError(f"There is no option {unknown[0]!r}.{suggestion(unknown[0], known)} See {cls.__name__}.")
        return cls(**keywords)

    @classmethod
    def declared(cls) -> list[Declared]:
        return [Declared(each.name, each.default, each.metadata["flag"]) for each in fields(cls) if each.metadata]

    def __post_init__(self) -> None:
        for each in self.declared():
            value = getattr(self, each.keyword)
            if each.flag.action == "store" or value is None:
                continue
            if isinstance(value, str | os.PathLike):
                object.__setattr__(self, each.keyword, (value,))
            elif isinstance(value, Iterator | list):  # each is read more than once
                object.__setattr__(self, each.keyword, tuple(value))

    def keywords(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def words(self, up_to: Stage = Stage.OTHER) -> list[str]:
        """The flags that give these options, or those of them that matter up to a stage."""
        chosen = (each for each in self.declared() if each.flag.stage <= up_to)
        return [word for each in chosen for word in each.words(getattr(self, each.keyword))]
