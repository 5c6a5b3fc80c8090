"""Download a small real model and compile it."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.arguments import engine_options
from trtamp.cli.commands import Answer, Arguments
from trtamp.cli.output_folder import make


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", default="build/demo", help="default: build/demo")
    parser.add_argument("--precision", type=str.lower, help="default: int8")
    parser.add_argument("--no-engine", dest="engine", action="store_false", help="stop at the ONNX file")
    engine_options(parser)


def run(arguments: Arguments) -> Answer:
    return make(trtamp.demo, arguments)
