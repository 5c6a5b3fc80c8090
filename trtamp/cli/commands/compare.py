"""Judge a model or engine from any tool against FP32."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.commands import Answer, Arguments, progress
from trtamp.cli.compare_common import decibel_text, pair_options, verdict_rows
from trtamp.errors import ToleranceError

_WORST_SHOWN = 5
_BLAME = {
    "rounding": "the graph's own types and scales; `trtamp debug` with the same arguments finds the layers",
    "TensorRT": "TensorRT: the engine is far worse than its graph; `trtamp debug` with the same arguments finds where",
}


def add_options(parser: ArgumentParser) -> None:
    pair_options(parser, "an ONNX file, an output folder, an engine, or Polygraphy's saved outputs")


def run(arguments: Arguments) -> Answer:
    from trtamp.reporting.text import as_text

    found = trtamp.compare(**arguments, progress=progress())
    rows = [("Result", "passed" if found.passed else "FAILED")]
    for verdict in found.verdicts:
        rows += verdict_rows(verdict)
    rows += [
        ("Worst samples", f"{found.sample_names[each.position]}: {decibel_text(each.sqnr_db)}")
        for each in found.verdicts[-1].worst_samples[:_WORST_SHOWN]
    ]
    rows += [("At fault", _BLAME[found.blame])] if found.blame and not found.passed else []
    status = {} if found.passed else {"exit_status": ToleranceError.exit_status}
    return found.as_json() | status, as_text([*rows, *(("Note", note) for note in found.notes)])
