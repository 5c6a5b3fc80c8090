"""Gives any exception a message and an exit status. Only a `ToleranceError` gets 1."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator

from trtamp.errors import MachineError, TrtampError, one_line

INTERRUPTED, UNEXPECTED = 130, 5
TRACEBACK = "TRTAMP_TRACEBACK"
"""The environment variable that asks for one."""

# How Python, the dynamic loader, C++, LLVM and PyTorch say it without a MemoryError.
_NO_MEMORY = (
    *("can't start new thread", "failed to map segment", "cannot map zero-fill pages", "cannot allocate memory"),
    *("bad_alloc", "pthread_create failed", "can't allocate memory"),
)


def explain(error: BaseException) -> tuple[str, int]:
    causes = list(_causes(error))
    if any(isinstance(each, KeyboardInterrupt) for each in causes):  # extension modules wrap it
        return "Interrupted. Earlier output is untouched.", INTERRUPTED
    if not isinstance(error, MachineError) and any(map(_lacks_memory, causes)):
        return (
            "There is too little memory. Free some, raise the limit, or use smaller inputs.",
            MachineError.exit_status,
        )
    if isinstance(error, TrtampError):
        return " ".join([str(error), *getattr(error, "__notes__", ())]), error.exit_status
    if isinstance(error, OSError):  # from a library's own files, such as Numba's cache
        return f"{one_line(error)}. Check the disk, its permissions and the memory limit.", MachineError.exit_status
    if isinstance(error, ImportError):
        return f"A library is missing or broken: {one_line(error)}. Install trtamp again.", MachineError.exit_status
    return (
        f"Unexpected {type(error).__name__}{_place(error)}: {one_line(error) or 'no message'}. This is a fault in "
        f"trtamp or in a library, and says nothing of the model's accuracy. Set {TRACEBACK}=1 to see where.",
        UNEXPECTED,
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _lacks_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    return not isinstance(error, TrtampError) and any(words in str(error).lower() for words in _NO_MEMORY)


def _place(error: BaseException) -> str:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return f" in {os.path.basename(last.tb_frame.f_code.co_filename)}, line {last.tb_lineno}" if last else ""
