"""Make a verified engine from an FP32 model."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.arguments import compile_options
from trtamp.cli.commands import Answer, Arguments
from trtamp.cli.output_folder import make


def add_options(parser: ArgumentParser) -> None:
    compile_options(parser)


def run(arguments: Arguments) -> Answer:
    return make(trtamp.compile, arguments)
