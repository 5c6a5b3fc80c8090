"""Add an output folder to a Triton model repository."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.commands import Answer, Arguments
from trtamp.cli.engine_common import library_options


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="DIR", help="an output folder")
    add("-o", "--output", metavar="REPOSITORY", required=True, help="new, or with other models in it")
    add("--name", help="the model's name in Triton; default: DIR's")
    add("--instances", metavar="N", type=int, help="for each GPU; default 2, or 1 with --simulate")
    add(
        "--max-batch",
        metavar="N",
        type=int,
        help="the most samples in a batch, or 0 for no batching; default: the engine's",
    )
    add("--queue-delay-us", metavar="N", type=int, help="how long a request waits for others to join it; default 100")
    library_options(parser, "serve the ONNX model on the CPU, to test clients with no GPU")


def run(arguments: Arguments) -> Answer:
    from trtamp.reporting.text import as_text

    facts = trtamp.export_triton(**arguments)
    most = facts["max_batch_size"]
    rows = [
        ("Output", facts["output"]),
        ("Backend", facts["backend"] + ", simulated on the CPU" * facts["simulated"]),
        ("Instances", str(facts["instances"])),
        ("Batching", f"up to {most} samples" if most else "none"),
        *([("Build", facts["build"])] if facts["build"] else []),
        ("Start", facts["command"]),
        *(("Note", text) for text in facts["notes"]),
    ]
    return facts, as_text(rows)
