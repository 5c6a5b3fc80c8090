"""Time engines: latency percentiles and throughput."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError

import trtamp
from trtamp.cli.arguments import add_flags
from trtamp.cli.commands import Answer, Arguments, progress
from trtamp.cli.engine_common import FOLDER, running_options
from trtamp.options import DataOptions


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="DIR", nargs="+", help=f"{FOLDER}; several are shown side by side")
    for flag, text in (
        ("--batch", "batch sizes; default: the min, opt and max"),
        ("--concurrency", "numbers of threads that call at once; default 1,2"),
    ):
        add(flag, metavar="N,N", action="extend", type=_numbers, help=text)
    add("--seconds", metavar="S", type=float, help="for each row; default 1")
    running_options(parser)
    add_flags(parser, DataOptions)


def run(arguments: Arguments) -> Answer:
    from trtamp.reporting.text import as_table, as_text

    facts = trtamp.bench(**arguments, progress=progress())
    several, simulated = len(facts["engines"]) > 1, facts["engines"][0]["simulated"]
    columns = {
        "Batch": lambda row: row["batch"],
        "Threads": lambda row: row["concurrency"],
        **({} if simulated else {"Transfers": lambda row: "yes" if row["transfers"] else "no"}),
        **({"Engine": lambda row: row["path"]} if several else {}),
        **{f"{name}, ms": lambda row, name=name: f"{row[f'{name}_ms']:.3f}" for name in ("p50", "p90", "p99")},
        "Samples/s": lambda row: f"{row['samples_per_second']:,.1f}",
        "Calls": lambda row: f"{row['calls']:,}",
        **({"Speed-up": lambda row: f"{row['speedup']:.2f}x"} if several else {}),
    }
    rows = sorted(facts["rows"], key=lambda row: (row["batch"], row["concurrency"], not row["transfers"]))
    heading = [(each["path"], each["runs_on"]) for each in facts["engines"]]
    heading += [("Note", "These times say nothing of an engine's speed on a GPU.")] * simulated
    table = as_table(list(columns), [[cell(row) for cell in columns.values()] for row in rows])
    return facts, f"{as_text(heading)}\n\n{table}"


def _numbers(text: str) -> list[int]:
    try:
        return list(map(int, text.replace(",", " ").split()))
    except ValueError:
        raise ArgumentTypeError(f"cannot read {text!r}; write whole numbers, as in 1,8,32") from None
