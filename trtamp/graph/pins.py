"""The user's pins: types that no rule and no search may change."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import cast

from trtamp.errors import InputError, require_choice, suggestion
from trtamp.graph.model import KEEP_MARK, Model, Node, walk
from trtamp.numerics import PRECISIONS, Precision

PinSpecs = str | Iterable[str] | Mapping[str, str]


@dataclass(frozen=True)
class Pin:
    pattern: str
    type: Precision
    option: str
    """`--keep`, `--keep-op`, or the key of a mark."""

    def __str__(self) -> str:
        return f"{self.option} {self.pattern}"

    def select(self, nodes: list[Node]) -> list[Node]:
        """The nodes that it names, and those in their bodies. An exact name is never read as a pattern."""
        if self.option == "--keep-op":
            found = [node for node in nodes if self.pattern in node.operators]
        else:
            found = [node for node in nodes if self.pattern in (node.name, *node.sources)] or [
                node
                for node in nodes
                if any(fnmatch.fnmatchcase(name, self.pattern) for name in (node.name, *node.sources))
            ]
        return _with_bodies(found)


def parse_pins(keep: PinSpecs = (), keep_op: PinSpecs = ()) -> tuple[Pin, ...]:
    """Read `PATTERN[=TYPE]` texts. The result is in rising order of priority: names beat operators."""
    return tuple(
        _parse(spec, option) for option, specs in (("--keep-op", keep_op), ("--keep", keep)) for spec in _texts(specs)
    )


def resolve_pins(model: Model, pins: Iterable[Pin]) -> list[tuple[Pin, list[Node]]]:
    """The model's own marks and then `pins`, each with its nodes. A pin that matches nothing is an error."""
    nodes = model.nodes()
    resolved = []
    for node in reversed(nodes):  # a block comes before the nodes in it, so that their own marks win
        if (mark := dict(node.metadata).get(KEEP_MARK)) is not None:
            require_choice(f"type in the {KEEP_MARK} mark of node {node.name!r}:", mark or "fp32", PRECISIONS)
            resolved.append((Pin(node.name, cast(Precision, mark or "fp32"), KEEP_MARK), _with_bodies([node])))
    chosen = [(pin, pin.select(nodes)) for pin in pins]
    if problems := [_unmatched(pin, nodes) for pin, found in chosen if not found]:
        raise InputError(" ".join(problems) + " `trtamp inspect MODEL --nodes` lists the nodes.")
    return resolved + chosen


def _texts(specs: PinSpecs) -> list[str]:
    if isinstance(specs, Mapping):
        return [f"{pattern}={kind}" for pattern, kind in specs.items()]
    texts = list(specs) if isinstance(specs, Iterable) and not isinstance(specs, str) else [specs]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"A pin is text such as '/head/*=fp32', not {specs!r}.")
    return texts


def _parse(spec: str, option: str) -> Pin:
    pattern, _, kind = spec.rpartition("=")
    if pattern and kind.strip().lower() in PRECISIONS:
        return Pin(pattern.strip(), cast(Precision, kind.strip().lower()), option)
    return Pin(spec, "fp32", option)


def _with_bodies(nodes: list[Node]) -> list[Node]:
    return nodes + [inner for node in nodes for body in node.bodies for inner in walk(body)]


def _unmatched(pin: Pin, nodes: list[Node]) -> str:
    known = {node.op if pin.option == "--keep-op" else node.name for node in nodes}
    hint = f" A type after '=' is one of {', '.join(PRECISIONS)}." if "=" in pin.pattern else ""
    return f"{pin.option} {pin.pattern!r} matches no node.{hint or suggestion(pin.pattern, known)}"
