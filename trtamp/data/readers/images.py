"""Image files as a model's input. Each is decoded once, and kept on disk as bytes of the model's size."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from trtamp.data.batch_layout import declared_text, lay_out
from trtamp.data.catalog import Contents, stratified
from trtamp.data.readers.image_transforms import MAX_PIXELS, Preprocessing, parse_preprocessing, require_pixels
from trtamp.data.readers.listing import Listing
from trtamp.data.spool import Spool
from trtamp.errors import InputError, TrtampError, one_line
from trtamp.files import reading
from trtamp.graph.model import Variable
from trtamp.lazy_arrays import Array, Converted
from trtamp.numerics import FP32, is_float
from trtamp.parallel import in_parallel

# Pillow has more, and hands some of those to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
_FILES_PER_TASK = 8


def read_images(listing: Listing, inputs: Sequence[Variable], limit: int | None, preprocess: str) -> Contents:
    variable, masks = _roles(inputs)
    steps = parse_preprocessing(preprocess, variable)
    names, spool, tables = listing.names, Spool(), []
    places = stratified(len(names), limit)

    def decode(indices: np.ndarray) -> list[np.ndarray]:
        images = [_decoded(listing.root / names[index], steps) for index in indices]
        return [np.stack(list(same)) for _, same in itertools.groupby(images, np.shape)]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # about odd metadata, and sizes that are within our limit
        for stacks in in_parallel(decode, np.array_split(places, -(-len(places) // _FILES_PER_TASK))):
            for pixels in stacks:
                stored = spool.append({"pixels": pixels})["pixels"]
                arrays: dict[str, Array] = {
                    variable.name: Converted(stored, FP32, steps.normalized) if is_float(variable.dtype) else stored
                }
                size = pixels.shape[2:] if steps.channels_first else pixels.shape[1:3]
                arrays |= {name: np.broadcast_to(True, (len(pixels), *size)) for name in masks}
                tables.append(lay_out(inputs, arrays, "--preprocess", one_feed=False))
    return Contents(tables, listing.catalog(places))


def _roles(inputs: Sequence[Variable]) -> tuple[Variable, list[str]]:
    """The image input, and masks such as DETR's, in which every pixel counts."""
    masks = [each.name for each in inputs if each.name == "pixel_mask"]
    others = [each for each in inputs if each.name not in masks]
    if len(others) != 1:
        found = ", ".join(f"{each.name!r} ({declared_text(each)})" for each in others[:6])
        raise InputError(f"Images can fill one input, and the model has {found or 'none'}. Give arrays as --data.")
    return others[0], masks


def _decoded(path: Path, steps: Preprocessing) -> np.ndarray:
    with reading(path, "image"), open(path, "rb") as file:
        try:
            image = Image.open(file, formats=_FORMATS)
            require_pixels((image.height, image.width), f"The image '{path}'")
            ImageOps.exif_transpose(image, in_place=True)
            return steps.pixels(image)
        except (TrtampError, MemoryError):
            raise
        except Image.DecompressionBombError as error:
            raise InputError(
                f"The image '{path}' is past the limit of {MAX_PIXELS:,} pixels. Make it smaller."
            ) from error
        except Exception as error:  # Pillow's decoders share no base class
            known = not isinstance(error, Image.UnidentifiedImageError)
            cause = one_line(error, 160) if known else f"it is none of {', '.join(_FORMATS)}"
            raise InputError(f"Cannot decode the image '{path}': {cause}. Remove it, or save it again.") from error
