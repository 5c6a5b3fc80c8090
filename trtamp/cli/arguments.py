"""Turns declared options into argparse arguments."""

from __future__ import annotations

from argparse import ArgumentParser
from typing import Any

from trtamp.flags import Declared, Options
from trtamp.options import ENGINE

MODEL = "an ONNX file, or hf://owner/repo[/file.onnx]"
TRTEXEC_SHAPES = ("minShapes", "optShapes", "maxShapes")


def add_flags(parser: ArgumentParser, options: type[Options], *only: str, required: str | None = None) -> None:
    """Those of the keywords in `only`, or all."""
    groups: dict[str | None, Any] = {None: parser}
    for each in (each for each in options.declared() if not only or each.keyword in only):
        if each.flag.group not in groups:
            groups[each.flag.group] = parser.add_argument_group(each.flag.group)
        groups[each.flag.group].add_argument(
            each.name, dest=each.keyword, help=each.flag.help, required=each.keyword == required, **_behaviour(each)
        )
        for name in TRTEXEC_SHAPES if each.keyword == "shapes" else ():
            aliases = ["--shapes"] * (name == "optShapes")
            groups[ENGINE].add_argument(f"--{name}", *aliases, metavar="SPEC", help="as in trtexec")


def _behaviour(option: Declared) -> dict[str, Any]:
    flag = option.flag
    if flag.metavar is None:
        return {"action": "store_false" if option.default else "store_true"}
    action = {"action": "extend", "nargs": "+"} if flag.action == "several" else {"action": flag.action}
    return {"metavar": flag.metavar, "type": flag.parse, **action}
