"""How files that are not yet arrays become a model's inputs."""

from __future__ import annotations

from dataclasses import dataclass

from trtamp.files import PathLike


@dataclass(frozen=True)
class Decoding:
    preprocess: str | None = None
    tokenizer: PathLike | None = None
