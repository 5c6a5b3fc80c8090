"""`trtamp.demo`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trtamp.api.compile import compile
from trtamp.files import PathLike
from trtamp.graph.hub import download
from trtamp.progress import Progress
from trtamp.reporting.result import Result

REPOSITORY = "hf://Xenova/all-MiniLM-L6-v2"
SENTENCES = Path(__file__).with_name("sentences.txt")


def demo(output: PathLike | None = None, *, progress: bool | Progress = False, **options: Any) -> Result:
    """Download a small sentence encoder, and compile it to INT8 on the sentences that ship with trtamp."""
    stages = Progress.of(progress)
    with stages.stage("download"):
        tokenizer = download(f"{REPOSITORY}/tokenizer.json")
    defaults = {"precision": "int8", "data": SENTENCES, "tokenizer": tokenizer}
    return compile(f"{REPOSITORY}/onnx/model.onnx", output, progress=stages, **(defaults | options))
