"""Find the layers to blame for a model's error, and the flags that cure them."""

from __future__ import annotations

import shlex
from argparse import ArgumentParser
from collections.abc import Iterable
from typing import TYPE_CHECKING

import trtamp
from trtamp.cli.commands import Answer, Arguments, progress
from trtamp.cli.compare_common import decibel_text, pair_options, verdict_rows
from trtamp.errors import printable

if TYPE_CHECKING:
    from trtamp.debugging.diagnosis import Diagnosis
    from trtamp.verification.layerwise.tensor_stats import TensorRow


def add_options(parser: ArgumentParser) -> None:
    pair_options(parser, "an ONNX file from any tool, or an output folder")
    add = parser.add_argument
    add("--layers", action="store_true", help="list every tensor, FP32 beside the candidate")
    add("--abnormal", action="store_true", help="list only the tensors that overflow or whose extremes differ")
    add("-o", "--reproduce", metavar="DIR", help="write the worst layer of both models, with its inputs")
    add("--no-cure", dest="cure", action="store_false", help="do not search for --keep flags")


def run(arguments: Arguments) -> Answer:
    from trtamp.reporting.text import as_text

    every, abnormal = arguments.pop("layers", False), arguments.pop("abnormal", False)
    found = trtamp.debug(**arguments, progress=progress())
    listed = [row for row in found.layers if (row.abnormal if abnormal else every)]
    rows = [row for verdict in (found.verification, found.engine) if verdict for row in verdict_rows(verdict)]
    if first := found.first_non_finite:
        counts = f"{first.candidate.infinities:,} infinities and {first.candidate.nans:,} NaN"
        rows.append(("First non-finite", f"{first.tensor}, made by {first.node} ({first.op}): {counts}"))
    if fault := found.engine_fault:
        rows.append(
            ("TensorRT", f"the engine parts from its graph at {fault.node} ({fault.op}): {decibel_text(fault.sqnr_db)}")
        )
    rows += [("Traced on", ", ".join(found.traced_samples)), *(("Note", note) for note in found.notes)]
    rows += [("Reproduction", arguments["reproduce"])] if "reproduce" in arguments and found.suspects else []
    parts = [_table(listed)] * bool(every or abnormal) + [as_text(rows), _suspects(found)]
    parts += [_cure(found)] if found.verification.failures and arguments.get("cure", True) else []
    facts = found.replace(layers=tuple(listed)).as_json() | {"passed": found.passed}
    return facts, "\n\n".join(parts)


def _suspects(found: Diagnosis) -> str:
    if not found.suspects:
        return "No layer adds any error."
    lines = ["Layers to blame, worst first:" if found.verification.failures else "The layers that add the most error:"]
    for place, each in enumerate(found.suspects, 1):
        levels = {"its own error": each.own_db, "inherited": each.inherited_db, "alone, at the outputs": each.effect_db}
        lines += [
            f"{place}. {each.node} ({each.op}, {each.type})",
            f"   {each.cause}: {each.detail}",
            "   " + "; ".join(f"{what}: {decibel_text(level)}" for what, level in levels.items() if level is not None),
        ]
    return "\n".join(map(printable, lines))


def _cure(found: Diagnosis) -> str:
    from trtamp.reporting.accuracy import output_rows
    from trtamp.reporting.text import counted

    if found.cure is None:
        return "No set of layers cures it. Check that the candidate has the source's outputs, and types that hold them."
    nodes, verdict = counted(len(found.cure.keep), "node"), found.cure.verification
    lines = [
        f"Cure: with {nodes} taken from the source, it is within tolerance on {counted(verdict.samples, 'sample')}."
    ]
    return "\n".join(map(printable, [*lines, *output_rows(verdict), "", shlex.join(found.cure.flags)]))


def _table(rows: Iterable[TensorRow]) -> str:
    from trtamp.reporting.text import as_table

    def cells(row: TensorRow) -> list[object]:
        sides = (row.fp32, row.candidate)
        values = [" / ".join(f"{getattr(side, name):.4g}" for side in sides) for name in row.ratios]
        ratios = " ".join(
            f"{'-' if each is None else f'{each:.3f}'}{'*' * (name in row.marked)}" for name, each in row.ratios.items()
        )
        counts = [" / ".join(str(getattr(side, name)) for side in sides) for name in ("zeros", "nans", "infinities")]
        levels = map(decibel_text, (row.own_db, row.total_db))
        return ["!" * row.abnormal, row.tensor, row.op, row.type, row.size, *values, ratios, *counts, *levels]

    header = ["", "Tensor", "Op", "Type", "Size", "Min", "Max", "Mean", "Ratios", "Zeros", "NaN", "Inf", "Own", "Total"]
    key = "Pairs are FP32 / candidate. ! is abnormal; * is a ratio outside 0.95 to 1.05."
    return f"{as_table(header, list(map(cells, rows)))}\n{key}"
