"""Starts the TensorRT child process and collects what it reports."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtamp.progress import Advance

_PREFIX = '{"trtamp"'


@dataclass(frozen=True)
class Transcript:
    events: list[dict[str, Any]]
    status: int
    noise: str
    """What it printed besides its events, such as the last words of an abort."""

    def all(self, key: str) -> list[Any]:
        return [event[key] for event in self.events if key in event]

    def last(self, key: str) -> Any:
        return (self.all(key) or [None])[-1]


def run_child(job: dict[str, Any], advance: Advance = lambda count: None) -> Transcript:
    command = [sys.executable, "-P", str(Path(__file__).with_name("builder_process.py"))]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT) as child:
        request: bytes | None = json.dumps(job).encode()
        try:
            while True:
                try:
                    output, _ = child.communicate(request, timeout=0.5)
                    break
                except subprocess.TimeoutExpired:
                    request = None
                    advance(0)
        finally:
            child.kill()
    lines = output.decode(errors="replace").split("\n")
    events = [json.loads(line)["trtamp"] for line in lines if line.startswith(_PREFIX) and line.rstrip().endswith("}}")]
    return Transcript(
        events, child.returncode, " ".join(line for line in lines if not line.startswith(_PREFIX)).strip()
    )
