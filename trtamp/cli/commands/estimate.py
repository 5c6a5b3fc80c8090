"""Estimate a model's latency beside FP16's, with no GPU."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.arguments import add_flags
from trtamp.cli.commands import Answer, Arguments
from trtamp.options import BuildOptions

_SHOWN = 10


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="an output folder, or an ONNX file from any tool")
    add_flags(parser, BuildOptions, "shapes", "backend")
    parser.add_argument("--gpu", metavar="NAME", help="as in h100 or sm86; default: the folder's own, else rtx4090")


def run(arguments: Arguments) -> Answer:
    from trtamp.artifacts.estimate import Estimate
    from trtamp.reporting.summary import estimate_rows
    from trtamp.reporting.text import as_table, as_text
    from trtamp.runtime.targets import TITLES

    facts = trtamp.estimate(**arguments)
    found = Estimate.model_validate(facts)
    total = sum(each.ms for each in found.layers) or 1
    work = f"{found.launches} kernels that move {found.megabytes:,g} MB, with {TITLES[found.backend]}"
    rows = [
        (f"{each.ms / total:.1%}", f"{each.ms:.3g}", f"{each.megabytes:.3g}", each.type, each.op, each.name)
        for each in found.layers[:_SHOWN]
    ]
    table = as_table(["Share", "ms", "MB", "Type", "Operator", "Costliest layers"], rows)
    return facts, f"{as_text([('Work', work), *estimate_rows(found)])}\n\n{table}"
