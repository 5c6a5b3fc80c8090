"""Rows of text from lines, CSV, TSV, JSON Lines or a JSON list. They are streamed, each with its line number."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trtamp.data.readers.listing import suffix_of
from trtamp.errors import InputError, listed, one_line, suggestion
from trtamp.files import read_text, reading

_DELIMITERS = "\t,;|"
_HEAD = 200
_MOST_TITLES = 10
_NUMBER = re.compile(r"[-+]?(?:\d++[.,]?\d*+|\.\d++)(?:[eE][-+]?\d++)?")


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str] | None
    rows: Callable[[], Iterator[Row]]
    """All are equally wide. Blank ones and the header are left out."""

    @property
    def head(self) -> list[tuple[str, ...]]:
        """The first cells of each column."""
        return list(zip(*(row.cells for row in itertools.islice(self.rows(), _HEAD)), strict=True))

    def find(self, names: Iterable[str]) -> int | None:
        """The column with the first of these names that any has."""
        own = list(map(plain_name, self.header or ()))
        name = next((each for each in map(plain_name, names) if each in own), None)
        if own.count(name or "") > 1 and name:
            raise InputError(f"'{self.path}' has two columns named {name!r}. Rename or remove one.")
        return None if name is None else own.index(name)

    def column(self, wanted: str) -> int:
        """By its name, or its number from 1."""
        if (found := self.find([wanted])) is not None:
            return found
        if wanted in map(str, range(1, len(self.head) + 1)):
            return int(wanted) - 1
        hint = suggestion(wanted, self.header or ()) or f" It has {self.columns_text}."
        raise InputError(f"'{self.path}' has no column {wanted!r}.{hint}")

    @property
    def columns_text(self) -> str:
        return f"the columns {listed(self.header)}" if self.header else f"{len(self.head)} columns, numbered from 1"


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.lower())


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def read_lines(path: Path) -> Sheet:
    """One cell on each line."""
    return Sheet(path, None, lambda: _filled(Row(number, [line]) for number, line in enumerate(_lines(path), 1)))


def read_sheet(path: Path, known: Collection[str], has_header: bool | None = None, spaces: bool = False) -> Sheet:
    """A table. A row with one of the `known` column names is a header. With `spaces`, those may divide cells too."""
    suffix, known = suffix_of(path.name), set(map(plain_name, known))
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_sheet(path)
    dialects = [_Dialect(each, True) for each in _DELIMITERS + (" " if spaces else "")]
    if any(line.startswith('"') or '\t"' in line or '\t "' in line for line in _lines(path)):
        dialects.append(_Dialect("\t", False))
    dialect = _choose(path, dialects, known)
    head = list(itertools.islice(dialect.table(path, known), _HEAD))
    if has_header is None:
        has_header = bool(head) and _starts_with_header(path, head, known)
    header = head[0].cells if has_header and head else None
    return Sheet(path, header, lambda: itertools.islice(dialect.table(path, known), int(has_header), None))


class _Dialect(NamedTuple):
    delimiter: str
    quoted: bool
    """Spreadsheets quote cells. In a data set's own TSV files, a quote is a letter like any other."""

    def rows(self, path: Path) -> Iterator[Row]:
        lines = (line if line[:4] != "sep=" or number else "" for number, line in enumerate(_lines(path)))
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        reader = csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                yield Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"Cannot read line {line} of '{path}': {one_line(error)}. Check its quotes, or save it as JSON Lines."
            ) from error

    def table(self, path: Path, known: Collection[str]) -> Iterator[Row]:
        """From the header on, if a title stands above it. Empty cells at the end of a row are optional."""
        rows = _filled(self.rows(path))
        head = list(itertools.islice(rows, _MOST_TITLES))
        for index, row in enumerate(head):
            if sum(map(bool, row.cells)) > 1:
                head = head[index:] if _names_any(row, known) else head
                break
        width = len(_trimmed(head[0].cells)) if head else 0
        named = bool(head) and _names_any(head[0], known)
        for row in itertools.chain(head, rows):
            line, cells = row
            if len(cells) == width:
                yield row
                continue
            used = len(_trimmed(cells))
            if used > width or (len(cells) < width and not (named and used > 1)):
                raise InputError(
                    f"Line {line} of '{path}' has {used} cells divided by {self.delimiter!r}, and line {head[0].line} "
                    f"has {width}. Make them equal, and put quotes around text that holds that character."
                )
            yield Row(line, cells[:width] + [""] * (width - len(cells)))


def _choose(path: Path, dialects: list[_Dialect], known: Collection[str], most: int | None = _HEAD) -> _Dialect:
    """The one that divides every row into the same cells. All rows are read only if the first `most` leave a choice."""
    scores, errors, is_tsv = {}, [], suffix_of(path.name) == ".tsv"
    for dialect in dialects:
        first = None
        try:
            first = next(_filled(dialect.rows(path)), None)  # kept for the message, if the next line fails
            rows = itertools.islice(dialect.table(path, known), most)
            first = next(rows, None)
            if first and len(first.cells) > 1:
                scores[dialect] = (_names_any(first, known), dialect.delimiter == "\t", sum(1 for _ in rows))
        except InputError as error:
            if dialect.delimiter == "\t" or not is_tsv:
                errors.append((bool(first and len(first.cells) > 1), bool(first and _names_any(first, known)), error))
    if errors and not scores:
        divided, _, complaint = max(errors, key=lambda each: each[:2])
        if divided or suffix_of(path.name) == ".csv":
            raise complaint
    if not scores:  # one column; reading it with the usual delimiter will show any row that has more
        return _Dialect("\t", False) if errors or is_tsv else _Dialect(",", True)
    if most and len(scores) > 1:
        return _choose(path, list(scores), known, None)
    best = [dialect for dialect, score in scores.items() if score == max(scores.values())]
    if len(rivals := {each.delimiter for each in best} - {" "}) > 1:
        raise InputError(
            f"The cells of '{path}' may be divided by any of {listed(sorted(rivals))}. Add a first row that names the "
            "columns, such as text and label."
        )
    return best[0]


def _starts_with_header(path: Path, head: list[Row], known: Collection[str]) -> bool:
    first, *others = head
    if _names_any(first, known):
        return True
    columns = zip(first.cells, *(row.cells for row in others), strict=True)
    if tops := [top for top, *cells in columns if any(cells) and all(map(is_number, filter(None, cells)))]:
        return not any(map(is_number, tops))
    if any(is_number(cell) or "." in cell or len(cell.split()) > 3 for cell in first.cells):
        return False
    advice = "Name them text and label, or add header=yes or header=no to --tokenizer"
    raise InputError(
        f"Line {first.line} of '{path}' may be data or the columns' names: {listed(first.cells)}. "
        f"{advice if 'text' in known else 'Give one class number in each row, under the name label'}."
    )


def _names_any(row: Row, known: Collection[str]) -> bool:
    return any(plain_name(cell) in known for cell in row.cells if len(cell) < 100)


def _trimmed(cells: list[str]) -> list[str]:
    return cells if cells[-1] else cells[: max(index for index, cell in enumerate(cells) if cell) + 1]


def _filled(rows: Iterable[Row]) -> Iterator[Row]:
    for line, cells in rows:
        if any(stripped := list(map(str.strip, cells))):
            yield Row(line, stripped)


def _lines(path: Path) -> Iterator[str]:
    with reading(path, "file"), open(path, encoding="utf-8-sig") as file:
        try:
            for line in file:
                if "\0" in line:
                    raise UnicodeError
                yield line
        except UnicodeError as error:
            raise InputError(f"'{path}' is not UTF-8 text. Check the path, or save it as UTF-8.") from error


def _json_sheet(path: Path) -> Sheet:
    """Each value is an object, a list of cells or one cell. In a JSON list, an entry's number stands for its line."""
    lines = read_lines(path)
    first = next((text for _, (text,) in lines.rows()), "")
    is_list = first == "[" or first.startswith("[" if suffix_of(path.name) == ".json" else "[{")
    entries = list(enumerate(_parsed(read_text(path, "file"), f"'{path}'"), 1)) if is_list else []

    def values() -> Iterator[tuple[int, Any]]:
        streamed = ((line, _parsed(text, f"Line {line} of '{path}'")) for line, (text,) in lines.rows())
        return iter(entries) if is_list else streamed

    head = [value for _, value in itertools.islice(values(), _HEAD)]
    header = list(dict.fromkeys(key for value in head if isinstance(value, dict) for key in value))
    width = len(header) or (len(head[0]) if head and isinstance(head[0], list) else 1)

    def row(line: int, value: Any) -> Row:
        cells = (
            list(map(value.get, header)) if isinstance(value, dict) else value if isinstance(value, list) else [value]
        )
        if isinstance(value, dict) != bool(header) or len(cells) != width:
            raise InputError(f"Line {line} of '{path}' is not like the others. Give each the same fields.")
        return Row(line, [str(each).strip() if isinstance(each, str | int | float) else "" for each in cells])

    return Sheet(path, header or None, lambda: itertools.starmap(row, values()))


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where} is not valid JSON: {one_line(error, 120)}. Give one JSON value on each line."
        ) from error
