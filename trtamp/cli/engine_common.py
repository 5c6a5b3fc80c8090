"""What the commands that open an engine share."""

from __future__ import annotations

from argparse import ArgumentParser

from trtamp.cli.arguments import add_flags
from trtamp.options import CompareOptions

FOLDER = "an output folder, or a bare engine file"


def library_options(parser: ArgumentParser, simulate: str) -> None:
    parser.add_argument("--simulate", action="store_true", help=simulate)
    add_flags(parser, CompareOptions, "plugin_libraries", "ort_libraries")


def running_options(parser: ArgumentParser) -> None:
    library_options(parser, "run the folder's ONNX model on the CPU, with the engine's rounding")
    add = parser.add_argument
    add("--device", metavar="N", type=int, help="the GPU's number; default 0")
    add("--no-graphs", dest="graphs", action="store_false", help="do not replay CUDA graphs")
    add("--allow-host-code", action="store_true", help="trust a bare engine that is version-compatible")
