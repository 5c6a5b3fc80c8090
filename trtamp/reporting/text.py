"""Lays out rows, tables and numbers for a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from trtamp.errors import printable

Row = tuple[str, str]
"""A label and its text."""


def as_text(rows: Iterable[Row]) -> str:
    rows = list(rows)
    width = max(len(label) for label, _ in rows) + 2
    lines = (
        f"{'' if index and label == rows[index - 1][0] else label:{width}}{text}"
        for index, (label, text) in enumerate(rows)
    )
    return "\n".join(map(printable, lines))


def as_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def size_text(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 100_000 else f"{count / 1e3:.1f} kB"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def names_text(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1} more"
