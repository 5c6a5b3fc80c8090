"""Download a small real model and compile it."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.commands import Answer, Arguments
from trtamp.cli.making import make
from trtamp.cli.options import engine_options


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", default="build/demo", help="default: build/demo")
    parser.add_argument("--precision", type=str.lower, help="default: int8")
    parser.add_argument("--no-engine", dest="engine", action="store_false", help="stop at the ONNX file")
    engine_options(parser)


def run(arguments: Arguments) -> Answer:
    return make(trtamp.demo, arguments)
