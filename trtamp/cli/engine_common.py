"""What the commands that open an engine share."""

from __future__ import annotations

from argparse import ArgumentParser

FOLDER = "an output folder, or a bare engine file"


def library_options(parser: ArgumentParser, simulate: str) -> None:
    add = parser.add_argument
    add("--simulate", action="store_true", help=simulate)
    add("--plugin-library", dest="plugin_libraries", metavar="FILE", action="append", help="a TensorRT plugin library")
    add("--ort-library", dest="ort_libraries", metavar="FILE", action="append", help="the simulator's custom operators")


def running_options(parser: ArgumentParser) -> None:
    library_options(parser, "run the folder's ONNX model on the CPU, with the engine's rounding")
    add = parser.add_argument
    add("--device", metavar="N", type=int, help="the GPU's number; default 0")
    add("--no-graphs", dest="graphs", action="store_false", help="do not replay CUDA graphs")
    add("--allow-host-code", action="store_true", help="trust a bare engine that is version-compatible")
