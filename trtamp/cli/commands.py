"""Each command: calls its Python function, and gives the answer as plain data and as text."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import trtamp
from trtamp.progress import Progress

Arguments = dict[str, Any]
Answer = tuple[dict[str, Any], str]


def _progress() -> Progress:
    return Progress(show=sys.stderr.isatty())


def _making(function: str) -> Callable[[Arguments], Answer]:
    def command(arguments: Arguments) -> Answer:
        from trtamp.data.profiles import from_trtexec
        from trtamp.reporting.summary import as_text, summary_rows

        if specs := from_trtexec(*(arguments.pop(f"{end}Shapes", None) for end in ("min", "opt", "max"))):
            arguments["shapes"] = [*arguments.get("shapes", ()), *specs]
        lists = [arguments.pop(name, None) for name in ("low_ops", "fp32_ops", "fp32_when")]
        if lists != [None] * 3:
            arguments["op_lists"] = trtamp.OpLists(*lists)
        manifest = getattr(trtamp, function)(**arguments, progress=_progress()).manifest
        output = arguments["output"]
        return manifest.as_json() | {"output": output}, as_text([*summary_rows(manifest), ("Output", output)])

    return command


def _calibrate(arguments: Arguments) -> Answer:
    progress = _progress()
    calibration = trtamp.calibrate(**arguments, progress=progress)
    facts = calibration.describe() | {"output": arguments["output"], "seconds": progress.seconds}
    origin = f"{calibration.method}, {calibration.samples} samples" if calibration.samples else calibration.method
    return facts, f"Wrote {len(calibration.scales)} scales ({origin}) to {facts['output']}"


def _inspect(arguments: Arguments) -> Answer:
    from trtamp.cli.views import inspection_text

    facts = trtamp.inspect(arguments["path"])
    return facts, inspection_text(facts, arguments.get("nodes", False), arguments.get("layers", False))


def _plugins(arguments: Arguments) -> Answer:
    library = trtamp.build_plugins(arguments.get("include"), gpu=arguments.get("gpu"), progress=_progress())
    return {"library": str(library.path), "tensorrt": library.tensorrt, "cached": library.cached}, str(library.path)


def _doctor(_: Arguments) -> Answer:
    from trtamp.cli.views import doctor_text

    facts = trtamp.doctor()
    return facts, doctor_text(facts)


COMMANDS: dict[str, Callable[[Arguments], Answer]] = {
    **{name: _making(name) for name in ("compile", "build", "demo")},
    "calibrate": _calibrate,
    "inspect": _inspect,
    "doctor": _doctor,
    "plugins": _plugins,
}
