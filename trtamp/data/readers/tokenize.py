"""Turns texts into a model's inputs, as `--tokenizer` says."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from tokenizers import Encoding

from trtamp.data.batch_layout import Table, batched_inputs, declared_text, lay_out
from trtamp.data.readers.spec_strings import parse_settings
from trtamp.data.readers.tokenizer_files import load_tokenizer
from trtamp.data.spool import Spool
from trtamp.errors import InputError, one_line
from trtamp.files import PathLike
from trtamp.graph.model import Variable

Text = str | tuple[str, ...]

DEFAULT_MAX_LENGTH = 512
MAX_LENGTH = 2**20

_SETTINGS = ("text", "pair", "label", "header", "max-length")
_FIRST_SETTING = re.compile(r",(?=[\w -]+=)")
_ROLES = {"mask": "mask", "type": "types", "segment": "types", "position": "positions"}
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")
_VALUES_PER_TABLE = 2**20


def parse_tokenizer(spec: PathLike) -> tuple[str, dict[str, str]]:
    """Where the tokenizer is, and the settings after it."""
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f"--tokenizer is the path of a tokenizer.json or hf://owner/repo, not {type(spec).__name__}.")
    place, *rest = [os.fspath(spec)] if os.path.exists(spec) else _FIRST_SETTING.split(os.fspath(spec), maxsplit=1)
    return place, parse_settings("".join(rest), _SETTINGS, "--tokenizer")


class Encoder:
    """Pads texts where the model can be told of it or fixes their length, and otherwise leaves each its own length."""

    def __init__(self, place: str, max_length: str | None, inputs: Sequence[Variable]) -> None:
        self._inputs, self._roles = inputs, input_roles(inputs)
        ids = next(each for each in inputs if self._roles[each.name] == "ids")
        self._mask = next((name for name, role in self._roles.items() if role == "mask"), None)
        shape = ids.shape or [None, None]
        self._fixed = shape[-1] if isinstance(shape[-1], int) else None
        self._batch = shape[0] if len(shape) == 2 and isinstance(shape[0], int) and shape[0] else 1
        if len(shape) == 2 and not isinstance(shape[0], int) and ids.name not in batched_inputs(inputs):
            raise InputError(
                f"Tokens need the axes [batch, tokens], and {ids.name!r} is {declared_text(ids)}. Give arrays."
            )
        self._tokenizer = own = load_tokenizer(place)
        usual = self._fixed or own.max_length or DEFAULT_MAX_LENGTH
        text, most = str(usual) if max_length is None else max_length, min(self._fixed or MAX_LENGTH, MAX_LENGTH)
        if not (re.fullmatch(r"\d{1,9}", text) and 0 < int(text) <= most):
            raise InputError(
                f"In --tokenizer, max-length is {text[:20]!r}. For this model, give a number from 1 to {most}."
            )
        self._max_length = int(text)
        known = (own.pad_id, *map(own.token_to_id, _PAD_TOKENS))
        self._pad = next((each for each in known if each is not None), 0)

    def tables(self, texts: Iterator[Text]) -> Iterator[Table]:
        spool = Spool()
        size = max(1, _VALUES_PER_TABLE // (self._fixed or self._max_length) // self._batch) * self._batch
        while chunk := list(itertools.islice(texts, size)):
            encoded = self._encoded(chunk)
            pads = self._fixed or self._batch > 1 or self._mask
            for group in [encoded] if pads else [list(same) for _, same in itertools.groupby(encoded, len)]:
                arrays = self._arrays(group)
                table = lay_out(self._inputs, spool.append(arrays), "The tokenized text", one_feed=False)
                if self._mask and not self._fixed:
                    table = replace(table, mask=self._mask, filled=float(arrays[self._mask].mean()))
                yield table

    def _encoded(self, texts: list[Text]) -> list[Encoding]:
        try:
            encoded = self._tokenizer.encode(texts, self._max_length)
        except Exception as error:  # the library raises plain Exceptions
            raise InputError(
                f"The tokenizer fails on the text: {one_line(error)}. Check both, and max-length."
            ) from error
        for text, each in zip(texts, encoded, strict=True):
            if not 0 < len(each) <= self._max_length:
                raise InputError(
                    f"The text {str(text)[:60]!r} gives {len(each)} tokens. Remove it, or check the tokenizer and "
                    "max-length."
                )
        return encoded

    def _arrays(self, encoded: list[Encoding]) -> dict[str, np.ndarray]:
        lengths = np.array([len(each) for each in encoded])
        mask = np.arange(self._fixed or lengths.max()) < lengths[:, None]
        mask = mask[:, ::-1] if self._tokenizer.pads_left else mask

        def padded(field: str, filler: int) -> np.ndarray:
            array = np.full(mask.shape, filler, np.int32)
            array[mask] = np.fromiter(itertools.chain.from_iterable(getattr(each, field) for each in encoded), np.int32)
            return array

        makers = {
            "ids": lambda: padded("ids", self._pad),
            "types": lambda: padded("type_ids", 0),
            "mask": lambda: mask,
            "positions": lambda: np.maximum(mask.cumsum(1, np.int32) - 1, 0),
        }
        arrays = [(each, makers[self._roles[each.name]]()) for each in self._inputs]
        # Keras models take their tokens as floats.
        return {each.name: array.astype(np.float32) if each.dtype.kind == "f" else array for each, array in arrays}


def input_roles(inputs: Sequence[Variable]) -> dict[str, str]:
    roles = {
        each.name: next((role for word, role in _ROLES.items() if word in each.name.lower()), "ids") for each in inputs
    }
    fit = all(each.dtype is not None and (each.shape is None or len(each.shape) in (1, 2)) for each in inputs)
    if not fit or "ids" not in roles.values() or len(set(roles.values())) < len(roles):
        found = ", ".join(f"{each.name!r} ({declared_text(each)})" for each in inputs[:6])
        raise InputError(
            "A tokenizer fills one input with token ids, and others named like attention_mask, token_type_ids and "
            f"position_ids. The model has {found or 'no inputs'}. Give arrays as --data."
        )
    return roles
