"""Describe a model, an output folder, a plan or a calibration."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.commands import Answer, Arguments


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("--nodes", action="store_true", help="list every node, with its type and reason")
    parser.add_argument("--layers", action="store_true", help="list the engine's layers")


def run(arguments: Arguments) -> Answer:
    from trtamp.cli.views import inspection_text

    facts = trtamp.inspect(arguments["path"])
    return facts, inspection_text(facts, arguments.get("nodes", False), arguments.get("layers", False))
