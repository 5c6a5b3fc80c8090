"""One module for each command, named after it.

Its docstring is the command's summary. `add_options(parser)` declares the options, whose `dest` is the keyword of the
Python function behind them, and `run(arguments)` calls that function. Heavy imports belong inside `run`.
"""

from __future__ import annotations

import sys
from typing import Any

from trtamp.progress import Progress

Arguments = dict[str, Any]
Answer = tuple[dict[str, Any], str]
"""What was found or made, as plain data and as text."""


def progress() -> Progress:
    return Progress(show=sys.stderr.isatty())
