"""Loads a tokenizer from a file, a folder or a Hugging Face repository.

Transformers needs a release of `tokenizers` from before 1.0, whose interface differs. Both read the same JSON.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any

import tokenizers

from trtamp.errors import InputError, TrtampError, one_line
from trtamp.files import HUB, read_text
from trtamp.graph.hub import download

_WORD_PIECE_CLASSES = ("Bert", "DistilBert", "Electra", "MobileBert")
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")


class LoadedTokenizer:
    def __init__(self, text: str) -> None:
        own = tokenizers.Tokenizer.from_str(text)
        self._native = own.compile() if _COMPILES else own
        self.max_length: int | None = _setting(own.truncation, "max_length")
        self.pad_id: int | None = _setting(own.padding, "pad_id")
        self.pads_left = _setting(own.padding, "direction") == "left"
        self._cut_side = _setting(own.truncation, "direction") or "right"

    def token_to_id(self, token: str) -> int | None:
        return self._native.token_to_id(token)

    def encode(self, texts: list[Any], max_length: int) -> list[tokenizers.Encoding]:
        """With no padding."""
        if _COMPILES:
            truncation = tokenizers.Truncation(max_length, direction=self._cut_side)
            return self._native.encode_batch(texts, padding=None, truncation=truncation)
        self._native.no_padding()
        self._native.enable_truncation(max_length, direction=self._cut_side)
        return self._native.encode_batch_fast(texts)


def _setting(settings: Any, name: str) -> Any:
    return settings and (getattr(settings, name) if _COMPILES else settings[name])


def load_tokenizer(place: str) -> LoadedTokenizer:
    is_file = place.lower().endswith(".json") if place.startswith(HUB) else not os.path.isdir(place)
    try:
        return LoadedTokenizer(_text(place) if is_file else _from_folder(place.rstrip("/")))
    except (TrtampError, MemoryError):
        raise
    except Exception as error:  # the library raises plain Exceptions
        raise InputError(
            f"'{place}' is not a tokenizer: {one_line(error, 160)}. Give a tokenizer.json; Transformers writes one "
            "with save_pretrained."
        ) from error


def _from_folder(folder: str) -> str:
    try:
        return _text(f"{folder}/tokenizer.json")
    except TrtampError:
        with suppress(TrtampError):  # many BERT models are older than tokenizer.json
            return _word_pieces(_text(f"{folder}/vocab.txt"), json.loads(_text(f"{folder}/tokenizer_config.json")))
        raise


def _word_pieces(vocabulary: str, config: dict) -> str:
    """The tokenizer.json that BERT's files stand for."""
    kind = config.get("tokenizer_class", "Bert").partition("Tokenizer")[0]
    if kind not in _WORD_PIECE_CLASSES:
        raise ValueError(f"it has no tokenizer.json, and its vocab.txt is for {kind}")
    ids = {token: index for index, token in enumerate(vocabulary.removesuffix("\n").split("\n"))}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = (token for token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if token in ids)
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [{"id": ids[token], "content": token, "special": True, **plain} for token in special],
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
                "strip_accents": config.get("strip_accents"),
                "lowercase": config.get("do_lower_case", True),
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {"type": "WordPiece", "vocab": ids, **pieces},
            "post_processor": {
                "type": "BertProcessing",
                "cls": ["[CLS]", ids["[CLS]"]],
                "sep": ["[SEP]", ids["[SEP]"]],
            },
        }
    )


def _text(address: str) -> str:
    return read_text(download(address) if address.startswith(HUB) else address, "tokenizer")
