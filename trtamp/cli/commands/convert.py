"""Fold, prune, rebatch or transpose a model's graph, with no change of precision."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.arguments import MODEL, add_flags
from trtamp.cli.commands import Answer, Arguments, progress
from trtamp.options import ConvertOptions


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL)
    add("-o", "--output", metavar="FILE", required=True, help="the ONNX file to write")

    add = parser.add_argument_group("conversions, in the order in which they run").add_argument
    add("--test-mode", action="store_true", help="use BatchNormalization's stored statistics, and drop Dropout")
    add("--remove", metavar="OP", action="append", help="bypass every node of this operator")
    add("--fold-bn", action="store_true", help="fold BatchNormalization into the layer before or after it")
    add("--self-fold-bn", action="store_true", help="spell the BatchNormalization that is left as Mul and Add")
    add("--prune", metavar="T", help="zero output channels whose squared weights sum to at most T; or 2:4")
    add("--prune-op", dest="prune_ops", metavar="OP", action="append", help="prune only this operator")
    add("--channels-last", action="store_true", help="take and give images as NHWC")
    add("--channels-first", action="store_true", help="take and give images as NCHW")
    add("--layout-of", metavar="NAME", action="append", help="transpose only this input or output")
    add("--batch", metavar="N", help="a new batch size, or 'dynamic'")
    add("--fuse-bn", action="store_true", help="make BatchNormalization, Add and Relu one function call")

    add_flags(parser, ConvertOptions)


def run(arguments: Arguments) -> Answer:
    stages = progress()
    result = trtamp.convert(**arguments, progress=stages)
    facts = {
        "steps": [each.as_json() for each in result.steps],
        "checked_on": result.checked_on,
        "output": arguments["output"],
        "seconds": stages.seconds,
    }
    return facts, f"{result.summary()}\nWrote {facts['output']}"
