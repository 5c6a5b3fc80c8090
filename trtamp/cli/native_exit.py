"""Keeps a native library that calls exit() from choosing the program's status.

OpenBLAS calls exit(1) when it cannot map memory, and no Python code runs after that. So the C library's own functions
are registered as exit handlers. They need neither memory nor the GIL, and they run last to first.
"""

from __future__ import annotations

import json
import os
from typing import Any

from trtamp.errors import MachineError

_MESSAGE = "A native library ended the process, most likely for lack of memory. Free some, or raise the memory limit."


class ExitGuard:
    def __init__(self) -> None:
        self._library: Any = None

    def arm(self, as_json: bool) -> None:
        if os.name != "posix":
            return
        import ctypes

        self._library = ctypes.CDLL(None)
        self._library.strdup.restype = ctypes.c_void_p  # a copy that outlives the interpreter
        self._at_exit("_exit", MachineError.exit_status)
        self._at_exit("warnx", self._library.strdup(f"trtamp: {_MESSAGE}".encode()))
        if as_json:
            self._at_exit("fflush", 0)
            facts = {"error": _MESSAGE, "exit_status": MachineError.exit_status}
            self._at_exit("puts", self._library.strdup(json.dumps(facts, indent=2).encode()))

    def release(self, status: int) -> int:
        """The command has ended by itself. A handler cannot be taken back, so a later one gets in ahead of it."""
        if self._library:
            self._at_exit("_exit", status)
            self._at_exit("fflush", 0)
        return status

    def _at_exit(self, function: str, argument: int) -> None:
        import ctypes

        self._library["__cxa_atexit"](self._library[function], ctypes.c_void_p(argument), None)
