"""A run's state in one NumPy archive, with no pickle in it."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from trtamp.artifacts.document import Document
from trtamp.errors import InputError
from trtamp.files import PathLike, reading, replacing

_HEADER = "checkpoint.json"
_WAY_OUT = "Delete it to start again, or name another file with --checkpoint."


class Standing(Document):
    """How far a run has come."""

    kind: ClassVar[str] = "checkpoint"

    run: str
    """A hash of the model, the data, the starting plan and the settings."""
    step: int = 0
    samples: int = 0
    seconds: float = 0.0
    judged_at: int = 0
    """How many samples had been seen at the last evaluation."""
    best_score: float
    best_step: int = 0


def save_checkpoint(path: PathLike, standing: Standing, tensors: Mapping[str, Tensor]) -> None:
    arrays = {name: each.numpy(force=True) for name, each in tensors.items()}
    with replacing(path) as draft, open(draft, "wb") as file:
        np.savez(file, allow_pickle=False, **{_HEADER: np.frombuffer(standing.dumps().encode(), np.uint8)}, **arrays)


def load_checkpoint(path: PathLike, run: str) -> tuple[Standing, dict[str, Tensor]]:
    try:
        with reading(path, "checkpoint"), np.load(path, allow_pickle=False) as arrays:
            standing = Standing.loads(arrays[_HEADER].tobytes().decode(), path)
            if standing.run != run:
                raise InputError(
                    f"The checkpoint '{path}' is from a run with another model, data or options. {_WAY_OUT}"
                )
            return standing, {name: torch.from_numpy(arrays[name]) for name in arrays.files if name != _HEADER}
    except InputError:
        raise
    except (ValueError, EOFError, TypeError, LookupError, zipfile.BadZipFile) as error:
        raise InputError(
            f"'{path}' is damaged, or is not a trtamp checkpoint ({type(error).__name__}). {_WAY_OUT}"
        ) from error
