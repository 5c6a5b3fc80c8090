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
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from trtamp.cli.failures import TRACEBACK, explain
from trtamp.cli.parser import parse
from trtamp.errors import TrtampError, escaped, printable


def main(argv: Sequence[str] | None = None, before_work: Callable[[bool], None] = lambda as_json: None) -> int:
    """`before_work` is told whether the answer will be JSON, once the arguments are known to be well formed."""
    arguments, completed = parse(sys.argv[1:] if argv is None else argv)
    command, as_json = arguments.pop("command"), arguments.pop("json", False)
    try:
        before_work(as_json)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped job cleans up too
        gc.set_threshold(200_000)  # graphs are many long-lived objects, which the default would scan again and again
        atexit.register(gc.freeze)  # and they need not be taken apart one by one at the end
        with contextlib.redirect_stdout(sys.stderr):  # what a library prints must not end up in the JSON
            facts, text = command(completed(arguments))
        _print(_json(facts) if as_json else escaped(text), sys.stdout)
        return facts.get("exit_status", 0)
    except BaseException as error:  # a library may raise SystemExit, and Rust's panics are no Exception either
        message, status = explain(error)
        with contextlib.suppress(Exception):  # the status matters more than the words
            _report(error, message, status, as_json)
        return status


def _report(error: BaseException, message: str, status: int, as_json: bool) -> None:
    result = error.result if isinstance(error, TrtampError) else None
    try:
        if as_json:
            made: dict[str, Any] = {} if result is None else result.manifest.as_json()
            _print(_json({**made, "error": message, "exit_status": status}), sys.stdout)
        elif result is not None:
            _print(result.summary(), sys.stdout)
    finally:
        if os.environ.get(TRACEBACK):
            sys.excepthook(type(error), error, error.__traceback__)
        _print(f"trtamp: {printable(escaped(message))}", sys.stderr)


def _json(facts: dict[str, Any]) -> str:
    return json.dumps(escaped(facts), indent=2)


def _print(text: str, stream: TextIO | None) -> None:
    if stream is None:  # it was closed before the program started
        return
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python would try again as it exits
        if not isinstance(error, BrokenPipeError):  # then the reader, such as `head`, has seen enough
            raise
