"""What the commands that open an engine share."""

from __future__ import annotations

from argparse import ArgumentParser

from trtamp.cli.arguments import add_flags
from trtamp.options import EngineOptions

FOLDER = "an output folder, or a bare engine file"


def library_options(parser: ArgumentParser, simulate: str) -> None:
    parser.add_argument("--simulate", action="store_true", help=simulate)
    add_flags(parser, EngineOptions, "plugin_libraries", "ort_libraries")


def running_options(parser: ArgumentParser) -> None:
    add_flags(parser, EngineOptions)
