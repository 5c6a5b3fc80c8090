"""The `trtamp` program. Python and native libraries exit with 1 on any failure, and here 1 means out of tolerance."""

import contextlib
import sys


def main() -> int:
    try:
        from trtamp import cli
        from trtamp.cli.native_exit import ExitGuard

        guard = ExitGuard()
        return guard.release(cli.main(before_work=guard.arm))
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # the command line itself cannot be loaded
        with contextlib.suppress(Exception):  # there may be no memory even for that
            sys.stderr.write(f"trtamp: Cannot start: {error!r}. Check the memory limit, or install trtamp again.\n")
        return 3


if __name__ == "__main__":
    raise SystemExit(main())
