"""What the commands that write an output folder share."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Callable
from typing import TYPE_CHECKING

from trtamp.cli.arguments import MODEL, TRTEXEC_SHAPES
from trtamp.cli.commands import Answer, Arguments, progress

if TYPE_CHECKING:
    from trtamp.reporting.result import Result


def make(function: Callable[..., Result], arguments: Arguments) -> Answer:
    from trtamp.data.profiles import from_trtexec
    from trtamp.reporting.summary import summary_rows
    from trtamp.reporting.text import as_text

    if specs := from_trtexec(*(arguments.pop(name, None) for name in TRTEXEC_SHAPES)):
        arguments["shapes"] = [*arguments.get("shapes", ()), *specs]
    manifest = function(**arguments, progress=progress()).manifest
    output = arguments["output"]
    return manifest.as_json() | {"output": output}, as_text([*summary_rows(manifest), ("Output", output)])


def model_and_folder(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="the output folder")
