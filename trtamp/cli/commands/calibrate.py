"""Collect statistics and choose INT8 scales."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.arguments import MODEL, add_flags
from trtamp.cli.commands import Answer, Arguments, progress
from trtamp.options import CalibrateOptions


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help=f"{MODEL}; optional with --merge")
    add("-o", "--output", metavar="FILE", required=True, help="JSON, or TensorRT's cache if it ends in .cache")
    add_flags(parser, CalibrateOptions)
    add(
        "--merge",
        "--calibration",
        metavar="FILE",
        nargs="+",
        action="extend",
        help="join these calibrations, or convert one",
    )
    add("--format", dest="file_format", choices=("json", "tensorrt"), help="whatever the file's name")


def run(arguments: Arguments) -> Answer:
    stages = progress()
    calibration = trtamp.calibrate(**arguments, progress=stages)
    facts = calibration.describe() | {"output": arguments["output"], "seconds": stages.seconds}
    origin = f"{calibration.method}, {calibration.samples} samples" if calibration.samples else calibration.method
    return facts, f"Wrote {len(calibration.scales)} scales ({origin}) to {facts['output']}"
