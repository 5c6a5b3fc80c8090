"""Gathers the commands into one parser."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import NoReturn

import trtamp
from trtamp.cli import commands
from trtamp.cli.arguments import TRTEXEC_SHAPES
from trtamp.cli.commands import Arguments
from trtamp.errors import InputError
from trtamp.options import CONFIGURABLE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def parse(words: Sequence[str]) -> tuple[Arguments, Callable[[Arguments], Arguments]]:
    """The arguments, and a function that adds those of `--config`. It loads the command's libraries to do that."""
    parser, needed = make_parser(), {}
    if words and words[0] in CONFIGURABLE and any(word.partition("=")[0] == "--config" for word in words):
        (choices,) = (each for each in parser._actions if isinstance(each, argparse._SubParsersAction))
        for action in (each for each in choices.choices[words[0]]._actions if each.required):
            action.required = False  # the file may have it
            needed[action.dest] = action.option_strings[-1] if action.option_strings else action.metavar

    def completed(arguments: Arguments) -> Arguments:
        if (path := arguments.pop("config", None)) is None:
            return arguments
        stored = getattr(trtamp, words[0].replace("-", "_")).from_config(path)
        if not arguments.keys().isdisjoint(TRTEXEC_SHAPES):
            stored.pop("shapes", None)
        arguments = stored | arguments
        if missing := [name for name in needed if name not in arguments]:
            raise InputError(
                f"{needed[missing[0]]} is missing. Give it on the command line, or as {missing[0]} in '{path}'."
            )
        return arguments

    return vars(parser.parse_args(words)), completed


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="trtamp",
        description="Compile FP32 ONNX models to verified TensorRT engines.",
        epilog="Start with: trtamp compile model.onnx --precision int8 --data samples.npz -o build/model",
    )
    parser.add_argument("--version", action="version", version=f"trtamp {trtamp.__version__}")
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
        if found.name.replace("_", "-") in CONFIGURABLE:
            command.add_argument("--config", metavar="FILE", help="options from a TOML file; the command line wins")
        command.set_defaults(command=module.run)
        module.add_options(command)
    return parser
