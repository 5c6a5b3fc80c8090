"""`trtamp.demo`."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import resources
from typing import Any

import numpy as np
from tokenizers import CompiledTokenizer, Tokenizer

from trtamp.files import PathLike
from trtamp.graph.loading import download
from trtamp.pipeline.compiling import compile
from trtamp.progress import Progress
from trtamp.reporting.folder import Result

REPOSITORY = "hf://Xenova/all-MiniLM-L6-v2"


def demo(output: PathLike | None = None, *, progress: bool | Progress = False, **options: Any) -> Result:
    """Download a small sentence encoder, and compile it to INT8 on the sentences that ship with trtamp."""
    stages = Progress.of(progress)
    with stages.stage("download"):
        tokenizer = Tokenizer.from_file(str(download(f"{REPOSITORY}/tokenizer.json"))).compile()
    defaults = {"precision": "int8", "data": _feeds(tokenizer)}
    return compile(f"{REPOSITORY}/onnx/model.onnx", output, progress=stages, **(defaults | options))


def _feeds(tokenizer: CompiledTokenizer) -> Iterator[dict[str, np.ndarray]]:
    for sentence in (resources.files(__package__) / "sentences.txt").read_text(encoding="utf-8").splitlines():
        encoded = tokenizer.encode(sentence, padding=None)
        columns = {
            "input_ids": encoded.ids,
            "attention_mask": encoded.attention_mask,
            "token_type_ids": encoded.type_ids,
        }
        yield {name: np.array([values], np.int64) for name, values in columns.items()}
