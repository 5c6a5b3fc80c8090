"""Tells what kind of data the user gave, and hands it to its reader."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from trtamp.data.catalog import Contents
from trtamp.data.readers.array_folders import read_array_files, read_saved_feeds, read_test_sets
from trtamp.data.readers.audio_transforms import preset_of
from trtamp.data.readers.iterables import as_arrays, read_arrays, read_feeds
from trtamp.data.readers.listing import Listing, stem_of, suffix_of
from trtamp.data.readers.polygraphy_json import DEFAULT_FUNCTION, script_data
from trtamp.errors import InputError
from trtamp.files import reading
from trtamp.graph.model import Variable
from trtamp.lazy_arrays import open_arrays
from trtamp.options import DataOptions

ARRAYS = {".npy", ".npz"}
# HEIC cannot be decoded. It is listed so that it is refused, and not passed over.
_IMAGES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif", ".heic"}
_IMAGES |= {".ppm", ".pgm", ".pbm", ".pnm"}
_AUDIO = {".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph", ".w64"}
_AUDIO |= {".m4a", ".aac", ".wma"}  # refused, like HEIC
_TEXTS = {".txt", ".csv", ".tsv", ".jsonl", ".ndjson"}
_ARCHIVES = {".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar", ".zip"}
SCRIPT = re.compile(r"(.+\.py)(?::(\w+))?", re.DOTALL)


class Decoding(NamedTuple):
    """How files that are not yet arrays become a model's inputs."""

    options: DataOptions
    must_apply: bool = True
    """False where the options may be meant for another set of data, and this one may be arrays."""


def open_data(data: Any, inputs: Sequence[Variable], limit: int | None, decoding: Decoding) -> Contents:
    """Images, audio and text are decoded only for the `limit` samples that are drawn."""
    if decoding.options.preprocess is not None and decoding.options.tokenizer is not None:
        raise InputError("--preprocess is for images or audio, and --tokenizer for text. Give one, or prepare arrays.")
    if isinstance(data, str | os.PathLike):
        if not os.path.isdir(data) and (script := SCRIPT.fullmatch(os.fspath(data))):
            with script_data(Path(script[1]), script[2] or DEFAULT_FUNCTION) as loaded:
                return open_data(loaded, inputs, limit, decoding)
        return _open_path(Path(data), inputs, limit, decoding)
    items = data if isinstance(data, list | tuple) else ()
    if items and decoding.options.tokenizer is not None and all(map(_is_text, items)):
        from trtamp.data.readers.text import read_strings

        return read_strings(items, inputs, limit, decoding.options.tokenizer)
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        listing = Listing(Path(), [Path(item).as_posix() for item in items], ordered=True)
        if all(map(os.path.isfile, listing.names)) or decoding.options.preprocess is not None:
            return _open_files(listing, inputs, limit, decoding, "The list of files")
    _refuse_decoding(decoding, "The data")
    if isinstance(data, Mapping) or hasattr(data, "__array__"):
        return read_arrays(as_arrays(data, inputs), inputs, "The data")
    return read_feeds(data, inputs, limit)


def _open_path(path: Path, inputs: Sequence[Variable], limit: int | None, decoding: Decoding) -> Contents:
    with reading(path, "data"):
        path.stat()
    what, suffix = f"The data '{path}'", suffix_of(path.name)
    if path.is_dir():
        return _open_files(Listing.of_folder(path), inputs, limit, decoding, f"The folder '{path}'")
    if not path.is_file():
        raise InputError(f"{what} is a pipe or a device, and is read more than once. Save it to a file.")
    if suffix in _ARCHIVES:
        raise InputError(f"{what} is an archive. Unpack it, and give the folder.")
    alone = Listing(path.parent, [path.name])
    if decoding.options.tokenizer is not None and suffix not in ARRAYS:
        from trtamp.data.readers.text import read_texts

        return read_texts(alone, inputs, limit, decoding.options.tokenizer)
    if suffix in {*_IMAGES, *_AUDIO, *_TEXTS, ".json", ".pb"}:
        return _open_files(alone, inputs, limit, decoding, what)
    _refuse_decoding(decoding, what)
    return read_arrays(open_arrays(path), inputs, what)


def _open_files(
    listing: Listing, inputs: Sequence[Variable], limit: int | None, decoding: Decoding, what: str
) -> Contents:
    """The options say which kind of file is meant. Files of other kinds are strays."""
    images, audio, texts = map(listing.only, (_IMAGES, _AUDIO, _TEXTS))
    if (preprocess := decoding.options.preprocess) is not None:
        if images.names and not preset_of(preprocess):
            from trtamp.data.readers.images import read_images  # each library loads only where it is needed

            return read_images(images, inputs, limit, preprocess)
        if audio.names:
            from trtamp.data.readers.audio import read_audio

            return read_audio(audio, inputs, limit, preprocess)
    names = [name for name in texts.names if stem_of(name).lower() not in ("readme", "license", "licence")]
    if decoding.options.tokenizer is not None and names:
        from trtamp.data.readers.text import read_texts

        return read_texts(replace(listing, names=names), inputs, limit, decoding.options.tokenizer)
    _refuse_decoding(decoding, what)
    arrays = listing.only(ARRAYS)
    if any(stem_of(name) == "input_0" for name in listing.only({".pb"}).names):
        return read_test_sets(listing.only({".pb"}), inputs)
    if any(stem_of(name) != "labels" for name in arrays.names):
        return read_array_files(arrays, inputs)
    if len(audio.names) > len(images.names):
        raise InputError(
            f"{what} holds audio. Say how the model wants it with --preprocess: waveform, wav2vec2 or whisper."
        )
    if images.names:
        raise InputError(
            f"{what} holds images. Say how the model wants them with --preprocess: a preset such as imagenet, or steps "
            "such as resize=256,crop=224,mean=0.5,std=0.5."
        )
    if listing.only({".json"}).names:
        return read_saved_feeds(listing.only({".json"}), inputs)
    if names:
        raise InputError(f"{what} holds text. Give the model's --tokenizer: a tokenizer.json, or hf://owner/repo.")
    raise InputError(f"{what} holds no arrays, images, audio or text. Check the path, and unpack any archive.")


def _refuse_decoding(decoding: Decoding, what: str) -> None:
    """An option that had no effect would leave the user believing that it had."""
    for option, value, kind in (
        ("--preprocess", decoding.options.preprocess, "audio" if preset_of(decoding.options.preprocess) else "images"),
        ("--tokenizer", decoding.options.tokenizer, "text"),
    ):
        if value is not None and decoding.must_apply:
            raise InputError(f"{what} holds no {kind}, so {option} cannot apply. Arrays are used as they are: drop it.")


def _is_text(item: Any) -> bool:
    pair = isinstance(item, list | tuple) and len(item) == 2
    return all(isinstance(each, str) for each in (item if pair else [item]))


def is_text(data: Any) -> bool:
    """Whether `--tokenizer` would apply to it."""
    if isinstance(data, list | tuple):
        return bool(data) and all(_is_text(each) or isinstance(each, os.PathLike) for each in data)
    if not isinstance(data, str | os.PathLike) or SCRIPT.fullmatch(os.fspath(data)):
        return False
    return (
        bool(Listing.of_folder(Path(data)).only(_TEXTS).names)
        if os.path.isdir(data)
        else suffix_of(Path(data).name) not in ARRAYS
    )
