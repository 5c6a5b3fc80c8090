"""Audio files as a model's input. Each is decoded once, and kept on disk as the model takes it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
import soxr
from threadpoolctl import threadpool_limits

from trtamp.data.batch_layout import Feed, lay_out
from trtamp.data.catalog import Contents, stratified
from trtamp.data.readers.audio_transforms import parse_preprocessing
from trtamp.data.readers.listing import Listing
from trtamp.data.spool import Spool
from trtamp.errors import InputError, one_line
from trtamp.files import reading
from trtamp.graph.model import Variable
from trtamp.lazy_arrays import require_readable
from trtamp.parallel import in_parallel


def read_audio(listing: Listing, inputs: Sequence[Variable], limit: int | None, preprocess: str) -> Contents:
    steps, places, spool = parse_preprocessing(preprocess, inputs), stratified(len(listing.names), limit), Spool()

    def decode(place: int) -> Feed:
        feed = steps.feed(_clip(listing.root / listing.names[place], steps.rate, steps.longest))
        return {name: array[None] for name, array in feed.items()}

    with threadpool_limits(1, "blas"):  # each core has a clip of its own
        tables = [lay_out(inputs, spool.append(each), "--preprocess", False) for each in in_parallel(decode, places)]
    return Contents(tables, listing.catalog(places))


def _clip(path: Path, rate: int, longest: int) -> np.ndarray:
    """One channel at `rate`. No more of the file is decoded than gives `longest` samples."""
    try:
        with reading(path, "audio"), open(path, "rb") as file, soundfile.SoundFile(file) as sound:
            own, frames = sound.samplerate, min(sound.frames, math.ceil(longest * sound.samplerate / rate))
            require_readable(frames * sound.channels * 4, f"The audio '{path}'")
            clip = sound.read(frames, "float32", always_2d=True).mean(1)
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"Cannot decode the audio '{path}': {one_line(error.error_string, 160)}. Remove it, or convert it to WAV, "
            "FLAC, Ogg or MP3."
        ) from error
    if not np.isfinite(clip).all():
        raise InputError(f"The audio '{path}' holds NaN or an infinity. Remove it.")
    if not len(clip := clip if own == rate else soxr.resample(clip, own, rate)):
        raise InputError(f"The audio '{path}' is empty. Remove it.")
    return clip
