"""Train a model's quantized weights and scales, and compile it."""

from __future__ import annotations

from argparse import ArgumentParser

import trtamp
from trtamp.cli.arguments import add_flags
from trtamp.cli.commands import Answer, Arguments
from trtamp.cli.output_folder import make, model_and_folder
from trtamp.options import TrainOptions


def add_options(parser: ArgumentParser) -> None:
    model_and_folder(parser)
    add_flags(parser, TrainOptions)


def run(arguments: Arguments) -> Answer:
    return make(trtamp.finetune, arguments)
