"""Gathers the commands into one parser."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
from typing import NoReturn

from trtamp import __version__
from trtamp.cli import commands


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="trtamp",
        description="Compile FP32 ONNX models to verified TensorRT engines.",
        epilog="Start with: trtamp compile model.onnx --precision int8 --data samples.npz -o build/model",
    )
    parser.add_argument("--version", action="version", version=f"trtamp {__version__}")
    choices = parser.add_subparsers(metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        summary = (module.__doc__ or "").strip()
        command = choices.add_parser(
            found.name.replace("_", "-"),
            help=summary,
            description=summary,
            argument_default=argparse.SUPPRESS,  # so that each default is stated once, in Python
            allow_abbrev=False,
        )
        command.add_argument("--json", action="store_true", help="print JSON instead of text")
        command.set_defaults(command=module.run)
        module.add_options(command)
    return parser
