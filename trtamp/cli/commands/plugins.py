"""Compile the Multicast and Requantize plugin library."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.arguments import add_flags
from trtamp.cli.commands import Answer, Arguments, progress
from trtamp.options import BuildOptions


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=["build"])
    add_flags(parser, BuildOptions, "include", "gpu")


def run(arguments: Arguments) -> Answer:
    library = trtamp.build_plugins(arguments.get("include"), gpu=arguments.get("gpu"), progress=progress())
    return {"library": str(library.path), "tensorrt": library.tensorrt, "cached": library.cached}, str(library.path)
