"""What the commands that write an output folder share."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import trtamp
from trtamp.cli.commands import Answer, Arguments, progress

if TYPE_CHECKING:
    from trtamp.reporting.result import Result


def make(function: Callable[..., Result], arguments: Arguments) -> Answer:
    from trtamp.data.profiles import from_trtexec
    from trtamp.reporting.summary import as_text, summary_rows

    if specs := from_trtexec(*(arguments.pop(f"{end}Shapes", None) for end in ("min", "opt", "max"))):
        arguments["shapes"] = [*arguments.get("shapes", ()), *specs]
    lists = [arguments.pop(name, None) for name in ("low_ops", "fp32_ops", "fp32_when")]
    if lists != [None] * 3:
        arguments["op_lists"] = trtamp.OpLists(*lists)
    manifest = function(**arguments, progress=progress()).manifest
    output = arguments["output"]
    return manifest.as_json() | {"output": output}, as_text([*summary_rows(manifest), ("Output", output)])
