"""Make an engine from a graph that already has its types."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.arguments import MODEL, data_options, engine_options
from trtamp.cli.commands import Answer, Arguments
from trtamp.cli.output_folder import make


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="the output folder")
    data_options(parser.add_argument_group("inputs whose shapes the engine must take"))
    engine_options(parser)


def run(arguments: Arguments) -> Answer:
    return make(trtamp.build, arguments)
