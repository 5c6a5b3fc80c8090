"""Reads a text file of labels: one for each sample, one for each named file, or the model's class names."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from trtamp.data.catalog import LABEL_NAMES, Catalog
from trtamp.data.readers.listing import stem_of, suffix_of
from trtamp.data.readers.tables import Row, Sheet, is_number, plain_name, read_lines, read_sheet
from trtamp.errors import InputError, suggestion

_LABEL_COLUMNS = (*LABEL_NAMES, "class_index", "label_id", "category")
_LIST_TITLES = ("label", "labels", "class", "classes", "classname", "name", "names")


def class_number(text: str) -> int | None:
    """Programs write the class 3 as 3, 003, 3.0 or 3.000e+00. "1.000" may be a thousand, so it is none."""
    if not is_number(text) or "," in text or (len(text.partition(".")[2]) == 3 and text[-3:].isdigit()):
        return None
    value = float(text)
    return int(value) if value.is_integer() and 0 <= value < 2**31 else None


def read_label_file(path: Path, catalog: Catalog, widths: list[int]) -> tuple[np.ndarray, bool]:
    """The labels, and whether only their order ties them to the samples. `widths` are the model's class counts."""
    lines = _class_list(path)
    if lines is not None:
        labels = _by_class_name(path, lines, catalog)
        if any(widths) and len(lines) not in widths:  # one line too many or too few shifts all after it
            raise InputError(
                f"'{path}' lists {len(lines)} classes, and the model has {max(widths)}. List each once, with no title."
            )
        return labels, False
    sheet = read_sheet(path, _LABEL_COLUMNS, spaces=True)
    rows, head = list(sheet.rows()), sheet.head
    if len(rows) == 1 and sheet.header is None and all(map(is_number, rows[0].cells)):  # all on one line
        return _numbers(path, [Row(rows[0].line, [cell]) for cell in rows[0].cells], 0), True
    if not rows:
        raise InputError(f"'{path}' holds no labels. Give one class number for each sample.")
    column = _label_column(sheet)
    labels = _numbers(path, rows, column)
    others = [index for index in range(len(head)) if index != column]
    if catalog.files and any(sheet.header is None or sheet.header[index] for index in others):  # not just pandas' index
        return _by_file(path, rows, others, labels, catalog.files), False
    return labels, True


def _class_list(path: Path) -> list[str] | None:
    """The lines of a file in which most lines have no number."""
    sheet = read_sheet(path, ()) if suffix_of(path.name) == ".json" else read_lines(path)
    lines = [row.cells[0] for row in sheet.rows() if len(row.cells) == 1]
    cells = (line.translate(str.maketrans(',;|"{}:', "       ")).split() for line in lines)
    numbered = sum(any(map(is_number, each)) for each in cells)
    names = lines[1:] if lines and plain_name(lines[0]) in _LIST_TITLES else lines
    return names if 2 * numbered < len(lines) - 1 else None


def _label_column(sheet: Sheet) -> int:
    if (named := sheet.find(_LABEL_COLUMNS)) is not None:
        return named
    head = sheet.head
    numeric = [index for index, cells in enumerate(head) if is_number(cells[0])]
    if len(head) > 1 and len(numeric) != 1:
        raise InputError(
            f"It is not clear which column of '{sheet.path}' holds the class numbers: it has {sheet.columns_text}. "
            "Name it label in a first row."
        )
    return numeric[0] if numeric else 0


def _numbers(path: Path, rows: list[Row], column: int) -> np.ndarray:
    numbers = [class_number(row.cells[column]) for row in rows]
    if None in numbers:
        line, cells = rows[numbers.index(None)]
        raise InputError(
            f"Line {line} of '{path}' has the label {cells[column][:40]!r}. Give a class number from 0 up."
        )
    return np.array(numbers, np.int64)


def _by_file(path: Path, rows: list[Row], columns: list[int], labels: np.ndarray, files: Sequence[str]) -> np.ndarray:
    """Rows name files by their path, their name, or their name less its extension."""
    missing, depth = files[0], max(name.count("/") for name in files) + 1
    keys: list[Callable[[str], str]] = [lambda name: "/".join(name.split("/")[-depth:]), os.path.basename, stem_of]
    for key in keys:
        wanted = [key(_folded(name)) for name in files]
        for column in columns:
            table: dict[str, set[int]] = {}
            for row, label in zip(rows, labels.tolist(), strict=True):
                table.setdefault(key(_folded(row.cells[column])), set()).add(label)
            unlabelled = [name for name, each in zip(files, wanted, strict=True) if len(table.get(each, ())) != 1]
            if not unlabelled and len(set(wanted)) == len(wanted):
                return np.array([min(table[each]) for each in wanted], np.int64)
            missing = unlabelled[0] if 0 < len(unlabelled) < len(files) else missing
    raise InputError(
        f"'{path}' does not give the file {missing!r} exactly one label. Give each a row: its path, its class."
    )


def _by_class_name(path: Path, lines: list[str], catalog: Catalog) -> np.ndarray:
    """A class is named by its whole line, or by the first word, as in ImageNet's "n01440764 tench"."""
    own = catalog.classes.get("column", catalog.classes.get("folders"))
    if own is None or isinstance(own, np.ndarray) or not any(own):
        raise InputError(f"'{path}' holds names such as {lines[0][:40]!r}. Give one class number for each sample.")
    indices: dict[str, set[int]] = {}
    words: dict[str, set[int]] = {}
    for index, line in enumerate(lines):
        indices.setdefault(_folded(line).lower(), set()).add(index)
        words.setdefault(_folded(line).lower().partition(" ")[0].rstrip(",:"), set()).add(index)
    indices, found = words | indices, {}
    for name in dict.fromkeys(own):
        own_name = _folded(name).lower()
        matches = next((indices[part] for part in [own_name, *own_name.split("/")[::-1]] if part in indices), set())
        if len(matches) != 1:
            raise InputError(
                f"'{path}' has {len(matches)} lines for the class {name!r}. List each of the model's classes once, in "
                f"the order of its scores.{'' if matches else suggestion(name[:100], lines)}"
            )
        found[name] = min(matches)
    return np.array([found[name] for name in own], np.int64)


def _folded(name: str) -> str:
    """macOS stores accents apart from their letters, and Windows turns its slashes."""
    return unicodedata.normalize("NFC", name).replace("\\", "/")
