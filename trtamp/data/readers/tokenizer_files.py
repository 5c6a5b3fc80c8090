"""Loads a tokenizer from a file, a folder or a Hugging Face repository."""

from __future__ import annotations

import json
import os
from contextlib import suppress

from tokenizers import CompiledTokenizer, Tokenizer, models, normalizers, pre_tokenizers, processors

from trtamp.errors import InputError, TrtampError, one_line
from trtamp.files import HUB, read_text
from trtamp.graph.hub import download

_WORD_PIECE_CLASSES = ("Bert", "DistilBert", "Electra", "MobileBert")


def load_tokenizer(place: str) -> tuple[Tokenizer, CompiledTokenizer]:
    """The first has its settings, and the second encodes."""
    is_file = place.lower().endswith(".json") if place.startswith(HUB) else not os.path.isdir(place)
    try:
        tokenizer = Tokenizer.from_str(_text(place)) if is_file else _from_folder(place.rstrip("/"))
        return tokenizer, tokenizer.compile()
    except TrtampError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(
            f"'{place}' is not a tokenizer: {one_line(error, 160)}. Give a tokenizer.json; Transformers writes one "
            "with "
            "save_pretrained."
        ) from error


def _from_folder(folder: str) -> Tokenizer:
    try:
        return Tokenizer.from_str(_text(f"{folder}/tokenizer.json"))
    except TrtampError:
        with suppress(TrtampError):  # many BERT models are older than tokenizer.json
            return _word_pieces(_text(f"{folder}/vocab.txt"), json.loads(_text(f"{folder}/tokenizer_config.json")))
        raise


def _word_pieces(vocabulary: str, config: dict) -> Tokenizer:
    kind = config.get("tokenizer_class", "Bert").partition("Tokenizer")[0]
    if kind not in _WORD_PIECE_CLASSES:
        raise ValueError(f"it has no tokenizer.json, and its vocab.txt is for {kind}")
    ids = {token: index for index, token in enumerate(vocabulary.removesuffix("\n").split("\n"))}
    tokenizer = Tokenizer(models.WordPiece(ids))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    single: list[dict] = [{"ids": [ids["[CLS]"]]}, {"seq": "A"}, {"ids": [ids["[SEP]"]]}]
    second: list[dict] = [{"seq": "B", "type_id": 1}, {"ids": [ids["[SEP]"]], "type_id": 1}]
    tokenizer.post_processor = processors.TemplateProcessing(single, single + second)
    tokenizer.add_special_tokens([token for token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if token in ids])
    return tokenizer


def _text(address: str) -> str:
    return read_text(download(address) if address.startswith(HUB) else address, "tokenizer")
