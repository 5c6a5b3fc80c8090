"""The command line: arguments in, exit status out."""

from __future__ import annotations

import atexit
import contextlib
import gc
import json
import os
import signal
import sys
import threading
from collections.abc import Sequence

from trtamp.cli.parser import make_parser
from trtamp.errors import MachineError, TrtampError, printable

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(make_parser().parse_args(argv))
    command, as_json = arguments.pop("command"), arguments.pop("json", False)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped job cleans up too
    gc.set_threshold(200_000)  # graphs are many long-lived objects, which the default would scan again and again
    atexit.register(gc.freeze)  # and they need not be taken apart one by one at the end
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what a library prints must not end up in the JSON
            facts, text = command(arguments)
    except KeyboardInterrupt:
        return _failed("Interrupted. Earlier output is untouched.", INTERRUPTED, as_json)
    except MemoryError:
        message = "There is too little memory. Free some, or use smaller inputs."
        return _failed(message, MachineError.exit_status, as_json)
    except OSError as error:  # from a library's own files, such as Numba's cache
        return _failed(f"{error}. Check the disk and its permissions.", MachineError.exit_status, as_json)
    except ImportError as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):  # extension modules wrap it
            return _failed("Interrupted. Earlier output is untouched.", INTERRUPTED, as_json)
        message = f"A library is missing or broken: {error}. Install trtamp again."
        return _failed(message, MachineError.exit_status, as_json)
    except TrtampError as error:
        if error.result is not None and not as_json:
            _print(error.result.summary())
        made = error.result.manifest.as_json() if error.result is not None else {}
        return _failed(" ".join([str(error), *getattr(error, "__notes__", ())]), error.exit_status, as_json, made)
    _print(json.dumps(facts, indent=2) if as_json else text)
    return facts.get("exit_status", 0)


def _failed(message: str, status: int, as_json: bool, facts: dict[str, object] | None = None) -> int:
    if as_json:
        _print(json.dumps({**(facts or {}), "error": message, "exit_status": status}, indent=2))
    print(f"trtamp: {printable(message)}", file=sys.stderr)
    return status


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
