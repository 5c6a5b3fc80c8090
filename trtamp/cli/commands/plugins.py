"""Compile the Multicast and Requantize plugin library."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.arguments import INCLUDE
from trtamp.cli.commands import Answer, Arguments, progress


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=["build"])
    parser.add_argument("--include", metavar="DIR", help=INCLUDE)
    parser.add_argument("--gpu", metavar="SM", action="append", help="as in sm89; default: every major architecture")


def run(arguments: Arguments) -> Answer:
    library = trtamp.build_plugins(arguments.get("include"), gpu=arguments.get("gpu"), progress=progress())
    return {"library": str(library.path), "tensorrt": library.tensorrt, "cached": library.cached}, str(library.path)
