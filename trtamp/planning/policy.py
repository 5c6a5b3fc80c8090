"""The user's choice of how 16-bit types are decided."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from trtamp.errors import InputError, listed, require_choice, suggestion
from trtamp.graph.model import Node
from trtamp.graph.op_table import OPERATORS
from trtamp.options import OpLists

LEVELS = ("measured", "classes", "O0", "OD", "O1", "O2")


@dataclass(frozen=True)
class Policy:
    level: str = "measured"
    promote: bool = True
    allow: Collection[str] = ()
    deny: Collection[str] = ()
    lists: OpLists | None = None
    narrow_weights: bool = True

    def denies(self, node: Node) -> str | None:
        """The name by which --deny has the node's operator, or the one that it helps to replace."""
        return next((each for each in (node.kind, node.origin) if each in self.deny), None)

    def check(self, custom_operators: Collection[str]) -> None:
        require_choice("level", self.level, LEVELS)
        if not self.promote and self.level != "O2":
            raise InputError(f"--no-promote applies only at level O2, not {self.level}. Add --level O2, or drop it.")
        if self.lists and self.level != "classes":
            raise InputError(
                f"Operator lists replace those of level 'classes'. At {self.level}, use --allow and --deny."
            )
        lists = self.lists or OpLists()
        conditional = {op for op, _, _ in lists.conditional or ()}
        known = {*OPERATORS, *custom_operators}
        for groups in ((self.allow, self.deny), (lists.low or (), lists.fp32 or (), conditional)):
            counts = Counter(op for group in groups for op in set(group))
            if unknown := sorted(set(counts) - known):
                raise InputError(f"{listed(unknown)} is not an ONNX operator.{suggestion(unknown[0], known)}")
            if twice := sorted(op for op, count in counts.items() if count > 1):
                raise InputError(f"{listed(twice)} is in two lists. Put each operator in one.")
