"""How files that are not yet arrays become a model's inputs."""

from __future__ import annotations

from dataclasses import dataclass

from trtamp.files import PathLike


@dataclass(frozen=True)
class Decoding:
    preprocess: str | None = None
    tokenizer: PathLike | None = None
    must_apply: bool = True
    """False where the options may be meant for another set of data, and this one may be arrays."""
