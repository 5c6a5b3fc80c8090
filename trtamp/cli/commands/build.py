"""Make an engine from a graph that already has its types."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.arguments import add_flags
from trtamp.cli.commands import Answer, Arguments
from trtamp.cli.output_folder import make, model_and_folder
from trtamp.options import BuildOptions


def add_options(parser: ArgumentParser) -> None:
    model_and_folder(parser)
    add_flags(parser, BuildOptions)


def run(arguments: Arguments) -> Answer:
    return make(trtamp.build, arguments)
