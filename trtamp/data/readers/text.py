"""Text files as a model's input: finds the columns, and tokenizes the rows that are drawn."""

from __future__ import annotations

import array
import bisect
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtamp.data.catalog import LABEL_NAMES, Catalog, Contents, stratified
from trtamp.data.readers.listing import Listing, folder_of, suffix_of
from trtamp.data.readers.tables import Sheet, is_number, read_lines, read_sheet
from trtamp.data.readers.tokenize import Encoder, Text, parse_tokenizer
from trtamp.errors import InputError, require_choice
from trtamp.files import PathLike
from trtamp.graph.model import Variable

_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
_USUAL_COLUMNS = (
    *((f"{name}1", f"{name}2") for name in ("sentence", "question", "text")),
    *(("text_a", "text_b"), ("sentence_a", "sentence_b"), ("text", "text_pair"), ("premise", "hypothesis")),
    *(("question", "context"), ("question", "sentence"), ("question", "passage")),
    *(("query", "passage"), ("query", "document"), ("text",), ("sentence",)),
)


class _Columns(NamedTuple):
    sheet: Sheet
    text: list[int]
    """One, or two for a pair."""
    label: int | None


def read_texts(listing: Listing, inputs: Sequence[Variable], limit: int | None, tokenizer: PathLike) -> Contents:
    """One pass counts the rows, and a second takes those that are drawn."""
    place, settings = parse_tokenizer(tokenizer)
    encoder = Encoder(place, settings.get("max-length"), inputs)
    files = [_columns(listing.root / name, settings) for name in listing.names]
    lines, starts, labels, folders = array.array("q"), [], [], []
    for file_name, (sheet, text, label) in zip(listing.names, files, strict=True):
        starts.append(len(lines))
        for line, cells in sheet.rows():
            if not any(cells[column] for column in text):
                raise InputError(
                    f"Line {line} of '{sheet.path}' has no text in column {text[0] + 1}. Fill or remove it."
                )
            lines.append(line)
            labels.append("" if label is None else sys.intern(cells[label]))
        if len(lines) > starts[-1] and len(cells) > 1 and cells[0].lower() in ("total", "totals", "grand total"):
            raise InputError(f"Line {line} of '{sheet.path}', the last, looks like a row of totals. Remove or move it.")
        folders += [folder_of(file_name)] * (len(lines) - starts[-1])
    places = stratified(len(lines), limit)
    drawn = np.zeros(len(lines), bool)
    drawn[places] = True

    def texts() -> Iterator[Text]:
        for sheet, text, _ in files:
            yield from (
                cells[text[0]] if len(text) == 1 else (cells[text[0]], cells[text[1]]) for _, cells in sheet.rows()
            )

    def name(position: int) -> str:
        return f"{listing.names[bisect.bisect_right(starts, position) - 1]}, line {lines[position]}"

    classes = {"column": labels} if any(labels) else {"folders": folders}
    catalog = Catalog(len(lines), name, places, (), classes, listing.unordered, decoded=True)
    return Contents(list(encoder.tables(itertools.compress(texts(), drawn))), catalog)


def read_strings(texts: Sequence[Any], inputs: Sequence[Variable], limit: int | None, tokenizer: PathLike) -> Contents:
    """A list of texts, or of pairs of them."""
    place, settings = parse_tokenizer(tokenizer)
    places = stratified(len(texts), limit)
    tables = Encoder(place, settings.get("max-length"), inputs).tables(texts[index] for index in places)
    return Contents(list(tables), Catalog(len(texts), places=places, decoded=True))


def _columns(path: Path, settings: dict[str, str]) -> _Columns:
    named = [settings[key] for key in ("text", "pair", "label") if key in settings]
    require_choice("header setting", header := settings.get("header", "auto").lower(), ("yes", "no", "auto"))
    if suffix_of(path.name) not in _TABLES and not named and header != "yes":
        sheet = read_lines(path)
        if not (sheet.head and all("\t" in line for line in sheet.head[0])):  # a spreadsheet saves its TSV as .txt
            return _Columns(sheet, [0], None)
    known = [*itertools.chain(*_USUAL_COLUMNS), *LABEL_NAMES, *(name for name in named if not name.isdigit())]
    sheet = read_sheet(path, known, {"yes": True, "no": False}.get(header))
    if not sheet.head:
        return _Columns(sheet, [0], None)
    label = sheet.find(LABEL_NAMES)
    if "label" in settings:
        label = None if settings["label"].lower() == "none" else sheet.column(settings["label"])
    if "pair" in settings and "text" not in settings:
        raise InputError("--tokenizer has pair= and no text=. Name both columns.")
    text = [sheet.column(settings[key]) for key in ("text", "pair") if key in settings] or _text_columns(sheet, label)
    if label is None and "label" not in settings and len(others := set(range(len(sheet.head))) - set(text)) == 1:
        label = others.pop() if sheet.header is None else None
    return _Columns(sheet, text, label)


def _text_columns(sheet: Sheet, label: int | None) -> list[int]:
    for names in _USUAL_COLUMNS:
        found = [column for name in names if (column := sheet.find([name])) is not None]
        if len(found) == len(names):
            return found
    head = sheet.head
    words = [
        index for index, cells in enumerate(head) if index != label and not all(map(is_number, filter(None, cells)))
    ]
    prose = [index for index in words if 2 * sum(" " in cell for cell in head[index]) > len(head[index])]
    if len(prose or words) != 1:
        raise InputError(
            f"It is not clear which column of '{sheet.path}' is the text: it has {sheet.columns_text}. Say so after "
            "the "
            "tokenizer, as in --tokenizer tokenizer.json,text=1, and add pair=2 for pairs of sentences."
        )
    return prose or words
