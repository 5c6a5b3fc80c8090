"""Run an engine on data, and save its outputs."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.arguments import add_flags
from trtamp.cli.commands import Answer, Arguments, progress
from trtamp.cli.engine_common import FOLDER, running_options
from trtamp.errors import printable
from trtamp.options import DataOptions


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help=FOLDER)
    parser.add_argument("-o", "--output", metavar="FILE.npz", required=True, help="each output, with a row per sample")
    add_flags(parser, DataOptions, required="data")
    running_options(parser)


def run(arguments: Arguments) -> Answer:
    stages = progress()
    made = trtamp.run(**arguments, progress=stages)
    facts = {
        "output": arguments["output"],
        "arrays": made.names,
        "samples": made.samples,
        "runs_on": made.runs_on,
        "simulated": made.simulated,
        "notes": made.notes,
        "seconds": stages.seconds,
    }
    done = f"Wrote {', '.join(made.names)} for {made.samples:,} samples to {arguments['output']}, from {made.runs_on}"
    return facts, "\n".join(map(printable, (done, *made.notes)))
