"""Train a model's quantized weights and scales, and compile it."""

from __future__ import annotations

from argparse import SUPPRESS, ArgumentParser

import trtamp
from trtamp.cli.arguments import compile_options
from trtamp.cli.commands import Answer, Arguments
from trtamp.cli.output_folder import make

_OTHERWISE_HERE = {
    "precision": "the narrowest type: int8 (default), fp8 or int4; with --sparsity also fp16, bf16 or fp32",
    "labels": "train on the class of each sample of --data, and not only on the FP32 model's answers",
    "plan": SUPPRESS,
}


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "training; the first limit ends it, by default 10 minutes or 200 epochs"
    ).add_argument
    add("--minutes", metavar="M", type=float, help="stop after this much training time")
    add("--epochs", metavar="E", type=float, help="stop after this many passes over the data")
    add("--steps", metavar="N", type=int, help="stop after this many batches")
    add("--batch-size", metavar="N", type=int, help="samples in a step; default 8")
    add("--rate", metavar="R", type=float, help="a factor on the learning rates; default 1")
    add("--sparsity", metavar="2:4", help="prune to 2:4 first, and learn from the dense model")
    add("--no-augment", dest="augment", action="store_false", help="do not warp, recolour and mix images")
    add("--eval-labels", metavar="L", help="with --labels, the classes of --eval-data")
    add("--checkpoint", metavar="FILE", help="save to this file and resume from it; default DIR.checkpoint.npz")
    add("--device", metavar="D", type=str.lower, help="cpu, cuda or cuda:N; default: a GPU if PyTorch has one")
    add("--seed", metavar="N", type=int, help="for the order and augmentation of the samples; default 0")
    compile_options(parser)
    for action in parser._actions:
        action.help = _OTHERWISE_HERE.get(action.dest, action.help)


def run(arguments: Arguments) -> Answer:
    return make(trtamp.finetune, arguments)
