"""Download a small real model and compile it."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.arguments import add_flags
from trtamp.cli.commands import Answer, Arguments
from trtamp.cli.output_folder import make
from trtamp.options import ENGINE, BuildOptions, CompileOptions


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", default="build/demo", help="default: build/demo")
    parser.add_argument("--precision", type=str.lower, help="default: int8")
    add_flags(
        parser,
        CompileOptions,
        "engine",
        *(each.keyword for each in BuildOptions.declared() if each.flag.group == ENGINE),
    )


def run(arguments: Arguments) -> Answer:
    return make(trtamp.demo, arguments)
